//! Generation: a loop of steps over some sequences, each of which draws its next token.

use rayon::prelude::*;

use super::sampling::Sampling;
use crate::{
    Activations, Model, Purpose, Result, Site,
    engine::{
        pass::{Sequence, begin_alike},
        run::{Hook, Intervention, Logits, Past},
    },
    error::ensure,
    random::Random,
};

/// So many rows make a product nearly as fast as it gets, and more would only take memory.
const MOST_AT_ONCE: usize = 128;
/// The most memory for their keys and values, however large the budget.
const MOST_BYTES: usize = 2 << 30;
/// Common beginnings have to save this many rows, since they cost one more pass over the weights.
const LEAST_ROWS_SAVED: usize = 16;

/// The tokens that a model goes on with. See [`Model::generate`], and for many at once,
/// [`Model::generate_all`].
///
/// ```
/// use residuum::{Model, Result, Sampling};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let tokens = model.generate(&[5, 17], 3, &[], Sampling::greedy())?.collect::<Result<Vec<_>>>()?;
/// assert!(tokens.len() <= 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    sequence: Sequence<'a>,
    /// The tokens that the next step runs: the prompt at first, and then the one that was drawn.
    pending: Vec<u32>,
    sampling: Sampling,
    random: Random,
    steps_left: usize,
    stops: bool,
}

/// What one [`Generation`] of [`Model::generate_all`] came to.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Generated {
    /// The new tokens, with any that ended the text.
    pub tokens: Vec<u32>,
    /// For each site that was read, a row for each token of the prompt and each new one.
    pub reads: Vec<Activations>,
}

/// A generation among others, with what it has given so far.
struct Member<'a> {
    index: usize,
    generation: Generation<'a>,
    /// The most memory that it will take.
    bytes: usize,
    tokens: Vec<u32>,
    /// By step, then site.
    tables: Vec<Vec<Activations>>,
}

impl Model {
    /// Continues a prompt by at most `count` tokens, stopping after an end-of-text token.
    ///
    /// Each step has the logits of a full pass over the text so far with the same interventions.
    /// One without positions applies to the generated tokens too. Negative positions count from
    /// the end of the prompt.
    ///
    /// # Errors
    /// If the prompt and the new tokens do not fit the context, or an intervention does not fit
    /// them. A step fails if its logits are not finite.
    pub fn generate<'a>(
        &self,
        prompt: &[u32],
        count: usize,
        interventions: &[Intervention<'a>],
        sampling: Sampling,
    ) -> Result<Generation<'a>> {
        self.check_tokens(prompt)?;
        sampling.check()?;
        let mut generation = Generation {
            sequence: self.sequence(),
            pending: prompt.to_vec(),
            random: sampling.draws(),
            sampling,
            steps_left: count,
            stops: true,
        };
        interventions.iter().for_each(|own| generation.sequence.intervene(own.clone()));
        // The last token is never run.
        generation.begin(count.saturating_sub(1), &[])?;
        Ok(generation)
    }

    /// Takes some generations to their ends, many to a batch. Each gives the tokens that it would alone.
    /// They may be of this model under other changes, and a beginning that several have in common is
    /// computed once.
    ///
    /// The sites in `reads` are reported, for which each text's last token is run too. A hook sees every
    /// generation at each step: its prompt first, then one position, and no row once it has ended.
    /// `progress` is told how many of the tokens that were asked for are drawn or no longer wanted.
    ///
    /// ```
    /// use residuum::{Model, Sampling};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let samples = (0..4).map(|seed| model.generate(&[5, 17], 8, &[], Sampling::random(1.0, seed)));
    /// assert_eq!(model.generate_all(samples, &[], None, |_| ())?.len(), 4);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// The first among the generations, and as for [`step`](Self::step). Also if one that has begun is
    /// to be read.
    pub fn generate_all<'a>(
        &self,
        generations: impl IntoIterator<Item = Result<Generation<'a>>>,
        reads: &[Site],
        hook: Option<Hook>,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<Generated>> {
        reads.iter().try_for_each(|&site| self.check_site(site))?;
        let hook = hook.filter(|hook| !hook.sites.is_empty());
        let member = |(index, generation)| Member::new(index, generation, reads);
        let mut waiting = generations.into_iter().enumerate().map(member).peekable();
        let room = self.room_for(Purpose::Traces, 0).min(MOST_BYTES);
        let (mut members, mut finished): (Vec<Member>, Vec<Generated>) = Default::default();
        let (mut most_members, mut done) = (0, 0);
        loop {
            // Others join when half have ended, so that enough come together to share their beginnings.
            if 2 * members.len() <= most_members {
                let mut bytes: usize = members.iter().map(|member| member.bytes).sum();
                while let Some(next) = waiting.next_if(|next| {
                    let fits =
                        |next: &Member| bytes + next.bytes <= room && members.len() < MOST_AT_ONCE;
                    hook.is_some() || members.is_empty() || next.as_ref().is_ok_and(fits)
                }) {
                    let next = next?;
                    bytes = bytes.saturating_add(next.bytes);
                    members.push(next);
                    finished.push(Generated::default());
                }
                most_members = members.len();
                if hook.is_none() && reads.is_empty() {
                    self.share_beginnings(&mut members)?;
                }
            }
            if members.is_empty() {
                return Ok(finished);
            }
            done += self.step_members(&mut members, reads, hook)?;
            progress(done);
            let has_ended = |member: &Member| member.generation.pending.is_empty();
            // A hook's tables keep their places, so under one, all end together.
            if hook.is_none() || members.iter().all(has_ended) {
                for member in members.extract_if(.., |member| has_ended(member)) {
                    let index = member.index;
                    finished[index] = member.finish(self, reads);
                }
            }
        }
    }

    /// Runs what is pending, and draws the next tokens. Returns how many fewer are left to draw.
    fn step_members(
        &self,
        members: &mut [Member],
        reads: &[Site],
        hook: Option<Hook>,
    ) -> Result<usize> {
        let is_wanted = |member: &Member| member.generation.steps_left > 0 || !reads.is_empty();
        if !members.iter().any(is_wanted) {
            members.iter_mut().for_each(|member| member.generation.pending.clear());
            return Ok(0);
        }
        let generations = members.iter_mut().map(|member| &mut member.generation);
        let (mut sequences, pending): (Vec<_>, Vec<_>) =
            generations.map(|own| (&mut own.sequence, &own.pending[..])).unzip();
        let outputs = self.step_with(&mut sequences, &pending, reads, Logits::Last, hook)?;
        let drawn = members.par_iter_mut().zip(outputs).map(|(member, output)| {
            let generation = &mut member.generation;
            let (logits, tables) = output.into_tables();
            member.tables.extend((!reads.is_empty()).then_some(tables));
            let before = generation.steps_left;
            member.tokens.extend(generation.draw(logits.as_slice())?);
            if generation.steps_left == 0 && reads.is_empty() {
                generation.pending.clear();
            }
            Ok(before - generation.steps_left)
        });
        drawn.collect::<Vec<Result<usize>>>().into_iter().sum()
    }

    /// Has one of each group of new members that begin alike run that beginning, and the others take it.
    fn share_beginnings(&self, members: &mut [Member]) -> Result<()> {
        let start = |member: usize| {
            let Generation { sequence, pending, .. } = &members[member].generation;
            // Each has to run its last token itself, for the logits.
            (sequence, &pending[..pending.len().saturating_sub(1)])
        };
        let is_new = |&member: &usize| {
            let Generation { sequence, steps_left, .. } = &members[member].generation;
            sequence.is_empty() && *steps_left > 0
        };
        let in_common = |a, b| Sequence::in_common([start(a), start(b)]);
        let mut groups =
            begin_alike((0..members.len()).filter(is_new), |one| start(one).1, in_common);
        if groups.iter().map(|(len, group)| len * (group.len() - 1)).sum::<usize>()
            < LEAST_ROWS_SAVED
        {
            return Ok(());
        }
        groups.sort_by_key(|(_, group)| group[0]);
        let mut leading = groups.iter().peekable();
        let (mut leaders, beginnings): (Vec<_>, Vec<_>) = (members.iter_mut().enumerate())
            .filter_map(|(index, Member { generation, .. })| {
                let (len, _) = leading.next_if(|(_, group)| group[0] == index)?;
                Some((&mut generation.sequence, &generation.pending[..*len]))
            })
            .unzip();
        self.step_with(&mut leaders, &beginnings, &[], Logits::None, None)?;
        for (len, group) in groups {
            let leader = members[group[0]].generation.sequence.fork();
            for member in group {
                members[member].generation.sequence.adopt(&leader);
                members[member].generation.pending.drain(..len);
            }
        }
        Ok(())
    }
}

impl Generation<'_> {
    /// Goes on after an end-of-text token, so that there are as many tokens as were asked for.
    pub fn past_stop_tokens(self) -> Self {
        Self { stops: false, ..self }
    }

    /// Prepares for running so many tokens after the prompt, and reading some sites.
    fn begin(&mut self, after: usize, reads: &[Site]) -> Result<()> {
        let (model, prompt_len) = (self.sequence.model(), self.pending.len());
        let (len, context) = (prompt_len.saturating_add(after), model.dims().context);
        ensure!(
            len <= context,
            "{prompt_len} tokens of prompt and {} new ones do not fit the model's context of {context}",
            self.steps_left
        );
        let logit_bytes = model.dims().vocab * size_of::<f32>();
        let bytes = bytes_for(model, len, reads) + logit_bytes + model.memory_for_pass(prompt_len);
        model.check_memory(format_args!("generating up to {len} tokens"), bytes)?;
        self.sequence.begin(&self.pending, Some(len))?;
        self.sequence.check()
    }

    /// Draws a token from the logits of the step that has just run, unless no more is wanted.
    fn draw(&mut self, logits: &[f32]) -> Result<Option<u32>> {
        self.pending.clear();
        let Some(steps_left) = self.steps_left.checked_sub(1) else { return Ok(None) };
        let model = self.sequence.model();
        let token = self.sampling.choose(model.kernels(), logits, &mut self.random)?;
        let ends_text = self.stops && model.stop_tokens().contains(&token);
        self.steps_left = if ends_text { 0 } else { steps_left };
        self.pending.push(token);
        Ok(Some(token))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        if self.steps_left == 0 {
            return None;
        }
        let output = self.sequence.append(&self.pending);
        let token = output.and_then(|output| self.draw(output.logits().as_slice()));
        token.inspect_err(|_| self.steps_left = 0).transpose()
    }
}

/// The memory of a text's keys and values, and of what is read of it.
fn bytes_for(model: &Model, len: usize, reads: &[Site]) -> usize {
    let widths = reads.iter().map(|site| site.width(model.dims(), len));
    // What is read is held twice while its steps are joined.
    let read = widths.sum::<usize>().saturating_mul(2 * len * size_of::<f32>());
    Past::bytes_for(model, len).saturating_add(read)
}

impl<'a> Member<'a> {
    fn new(index: usize, generation: Result<Generation<'a>>, reads: &[Site]) -> Result<Self> {
        let mut generation = generation?;
        if !reads.is_empty() {
            ensure!(generation.sequence.is_empty(), "a generation that has begun cannot be read");
            generation.begin(generation.steps_left, reads)?;
        }
        if generation.steps_left == 0 && !generation.sequence.is_empty() {
            // It has ended already, and its last token is never run.
            generation.pending.clear();
        }
        let Generation { sequence, pending, steps_left, .. } = &generation;
        let len = sequence.len() + pending.len() + steps_left;
        let bytes = bytes_for(sequence.model(), len, reads);
        Ok(Self { index, generation, bytes, tokens: Vec::new(), tables: Vec::new() })
    }

    /// Joins each site's tables. An early step's scores and weights have fewer keys than the last's.
    fn finish(self, model: &Model, reads: &[Site]) -> Generated {
        let (dims, len) = (model.dims(), self.generation.sequence.len());
        let join = |(index, site): (usize, &Site)| {
            let rows: Vec<&[f32]> =
                self.tables.iter().flat_map(|step| step[index].rows()).collect();
            let parts = site.heads(dims).filter(|_| site.kind.has_keys()).unwrap_or(1);
            let masked = if site.kind == crate::SiteKind::Scores { f32::NEG_INFINITY } else { 0.0 };
            Activations::from_fn(len, site.width(dims, len), &|position, out| {
                let old = rows[position].chunks(rows[position].len() / parts);
                for (out, old) in out.chunks_mut(out.len() / parts).zip(old) {
                    out[..old.len()].copy_from_slice(old);
                    out[old.len()..].fill(masked);
                }
            })
        };
        Generated { reads: reads.iter().enumerate().map(join).collect(), tokens: self.tokens }
    }
}

#[cfg(test)]
#[test]
fn a_common_start_is_left_to_run_only_from_where_prompts_or_changes_differ() {
    let model = Model::load("tests/reference/tiny/gpt2-relu").unwrap();
    let ablation = [Intervention::zero(crate::SiteKind::MlpOut.at(0)).at([12])];
    let start = Vec::from_iter(0..20);
    let cases: [(&[u32], &[Intervention]); 3] = [(&[1, 2], &[]), (&[3], &[]), (&[4], &ablation)];
    let mut members = cases.map(|(end, changes)| {
        let generation = model.generate(&[&start, end].concat(), 1, changes, Sampling::greedy());
        Member::new(0, generation, &[]).unwrap()
    });
    model.share_beginnings(&mut members).unwrap();
    let done = members.map(|member| member.generation.sequence.len());
    assert!(done[0] >= 12 && done[1] >= 12 && done[2] == 12, "{done:?}");
}

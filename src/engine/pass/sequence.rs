//! Texts that grow: each step runs only the new tokens, on the keys and values of the earlier ones.

use std::{
    borrow::BorrowMut,
    fmt,
    sync::{Mutex, PoisonError},
};

use crate::{
    Model, Result, Site,
    engine::run::{Hook, Intervention, Logits, Output, Past, Run, shared_prefix},
    error::ensure,
};

/// A text that can be appended to, cut and forked. It holds its keys and values, and nothing else.
///
/// Every position has the bits of a full pass with the same changes, however the text was put together
/// and whatever else was in its batches. A change applies to each position once, when that is run.
///
/// The tokens of its first step are its *prompt*. Negative positions count from the prompt's end, and
/// the place `generated` is all that comes after it.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let mut chat = model.sequence();
/// chat.append(&[5, 17, 42])?;
/// let mut other = chat.fork();
/// other.truncate(1);
/// let outputs = model.step(&mut [&mut chat, &mut other], &[&[9], &[5, 8]], &[])?;
/// assert_eq!(outputs[0].logits().as_slice(), model.logits(&[5, 17, 42, 9])?);
/// assert_eq!(outputs[1].logits().as_slice(), model.logits(&[5, 5, 8])?);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Sequence<'a> {
    model: Model,
    tokens: Vec<u32>,
    past: Past,
    /// The model's own changes, and then the caller's.
    interventions: Vec<Intervention<'a>>,
    /// Zero until there is a prompt.
    prompt_len: usize,
    /// The length that it will have in the end, if that is known.
    final_len: Option<usize>,
}

impl Model {
    /// An empty sequence, under this model's [changes](Self::under).
    pub fn sequence<'a>(&self) -> Sequence<'a> {
        Sequence {
            model: self.clone(),
            tokens: Vec::new(),
            past: Past::new(self),
            interventions: Vec::new(),
            prompt_len: 0,
            final_len: None,
        }
    }

    /// Appends some tokens to each of some sequences, whose rows share each matrix product. Each keeps
    /// the changes of the model that made it. They may be given by value, or as `&mut`.
    ///
    /// An output has the logits of its sequence's last position, and the sites in `reads` at its new
    /// positions. One that was given no tokens has no rows. For the logits of every position, read
    /// [`Final`](crate::SiteKind::Final) and [`unembed`](Self::unembed) that.
    ///
    /// # Errors
    /// If there is not one list of tokens for each sequence, a sequence is of other weights, would be
    /// empty or would outgrow the context, or a site or a change does not fit. Every sequence then
    /// stays as it was.
    pub fn step<'a>(
        &self,
        sequences: &mut [impl BorrowMut<Sequence<'a>>],
        tokens: &[&[u32]],
        reads: &[Site],
    ) -> Result<Vec<Output>> {
        let mut sequences: Vec<_> = sequences.iter_mut().map(BorrowMut::borrow_mut).collect();
        self.step_with(&mut sequences, tokens, reads, Logits::Last, None)
    }

    /// [`step`](Self::step) with a hook, and perhaps without logits.
    pub(in crate::engine) fn step_with(
        &self,
        sequences: &mut [&mut Sequence],
        tokens: &[&[u32]],
        reads: &[Site],
        logits: Logits,
        hook: Option<Hook>,
    ) -> Result<Vec<Output>> {
        let count = sequences.len();
        let lists = tokens.len();
        ensure!(count == lists, "{count} sequences need as many lists of tokens, not {lists}");
        reads.iter().try_for_each(|&site| self.check_site(site))?;
        let had_prompts = sequences.iter().map(|one| one.prompt_len > 0).collect();
        let step = Step { sequences, had_prompts };
        self.take_in(step.sequences, tokens)?;
        let runs = step.sequences.iter().map(|sequence| sequence.run(reads, logits));
        let outputs = match hook {
            Some(hook) => self.unchanged().run_hooked(runs, hook)?,
            None => self.unchanged().run_all(runs)?,
        };
        step.sequences.iter_mut().for_each(|one| one.past.len = one.tokens.len());
        Ok(outputs)
    }

    /// Adds the new tokens to their sequences, checks them, and keeps room for their keys and values.
    fn take_in(&self, sequences: &mut [&mut Sequence], tokens: &[&[u32]]) -> Result<()> {
        let mut bytes = self.memory_for_pass(tokens.iter().map(|new| new.len()).max().unwrap_or(0));
        for (sequence, &new) in sequences.iter_mut().zip(tokens) {
            ensure!(sequence.model.shares_weights_with(self), "the sequence is another model's");
            if sequence.prompt_len == 0 {
                sequence.begin(new, None)?;
            }
            sequence.tokens.extend(new);
            sequence.check()?;
            bytes = bytes.saturating_add(sequence.past.bytes_to_reach(self, sequence.len()));
        }
        let len: usize = tokens.iter().map(|new| new.len()).sum();
        self.check_memory(
            format_args!("a step of {len} tokens, with their keys and values,"),
            bytes,
        )?;
        sequences.iter_mut().for_each(|one| one.past.make_room(self, one.tokens.len()));
        Ok(())
    }
}

/// A step under way. However it ends, even by a closure's panic, the tokens that were not run are taken back.
struct Step<'s, 'r, 'a> {
    sequences: &'s mut [&'r mut Sequence<'a>],
    had_prompts: Vec<bool>,
}

impl Drop for Step<'_, '_, '_> {
    fn drop(&mut self) {
        for (sequence, &had_prompt) in self.sequences.iter_mut().zip(&self.had_prompts) {
            match sequence.past.len {
                0 if !had_prompt => sequence.truncate(0),
                len if len < sequence.len() => sequence.cut(len),
                _ => {}
            }
        }
    }
}

impl<'a> Sequence<'a> {
    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Their number.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The memory of its keys and values, with any that it shares with a fork.
    pub fn bytes(&self) -> usize {
        Past::bytes_for(&self.model, self.len())
    }

    /// Runs some more tokens, and gives the logits of the last: a [`step`](Model::step) of its own.
    ///
    /// # Errors
    /// As for [`Model::step`].
    pub fn append(&mut self, tokens: &[u32]) -> Result<Output> {
        Ok(self.model.clone().step(&mut [self], &[tokens], &[])?.swap_remove(0))
    }

    /// Another sequence with the same tokens and changes. The two share the keys and values so far, and
    /// the state of any closure.
    pub fn fork(&self) -> Self {
        self.clone()
    }

    /// Forgets every position from `len` on. Where the prompt ends stays as it was, unless no token is
    /// left: then the next are a new prompt.
    pub fn truncate(&mut self, len: usize) {
        self.cut(len);
        if len == 0 {
            self.prompt_len = 0;
            self.interventions.retain(|intervention| !intervention.is_standing);
        }
    }

    fn cut(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.past.truncate(len);
    }

    /// Adds a change to the positions that are run from now on. It may name some that are still to come.
    pub fn intervene(&mut self, intervention: Intervention<'a>) {
        self.interventions.push(intervention);
    }

    /// Has a closure see, and perhaps change, a site's row at each position that is run from now on.
    ///
    /// It is called once for each position, in their order, from any thread. At scores or a pattern it
    /// is called for each head, as that of [`Intervention::custom`] is, a key-value head at a time.
    pub fn on_each(&mut self, site: Site, change: impl FnMut(usize, &mut [f32]) + Send + 'a) {
        let change = Mutex::new(change);
        self.intervene(Intervention::custom(site, move |position, values| {
            change.lock().unwrap_or_else(PoisonError::into_inner)(position, values);
        }));
    }

    /// Ends the changes of [`intervene`](Self::intervene) and [`on_each`](Self::on_each). The positions
    /// that they changed stay so, and the model's own changes go on.
    pub fn stop_intervening(&mut self) {
        self.interventions.retain(|intervention| intervention.is_standing);
    }

    pub(in crate::engine) fn model(&self) -> &Model {
        &self.model
    }

    /// Settles what the model's changes come to after a prompt, which is not run yet.
    pub(in crate::engine) fn begin(
        &mut self,
        prompt: &[u32],
        final_len: Option<usize>,
    ) -> Result<()> {
        self.model.check_tokens(prompt)?;
        let len = final_len.unwrap_or(self.model.dims().context);
        let standing = self.model.changes_on(prompt, prompt.len(), None, len)?;
        self.interventions.retain(|intervention| !intervention.is_standing);
        self.interventions.splice(..0, standing);
        (self.prompt_len, self.final_len) = (prompt.len(), final_len);
        Ok(())
    }

    /// Refuses tokens or changes that do not fit. Positions may still be to come, and values may not.
    pub(in crate::engine) fn check(&self) -> Result<()> {
        let Self { model, prompt_len, final_len, .. } = self;
        let context = model.dims().context;
        let len = self.len();
        ensure!(len <= context, "{len} tokens do not fit the model's context of {context}");
        model.check_ids(&self.tokens[self.past.len..])?;
        for intervention in &self.interventions {
            intervention.check_places(model, *prompt_len, final_len.unwrap_or(context))?;
            intervention.check_action(model.dims(), *prompt_len, final_len.unwrap_or(len))?;
        }
        Ok(())
    }

    /// The run of the tokens that have no keys and values yet.
    fn run(&self, reads: &[Site], logits: Logits) -> Run<'_> {
        let new = self.past.len..self.len();
        let run = Run {
            past: Some(&self.past),
            inherited: &self.interventions,
            is_trusted: true,
            ..Run::new(&self.tokens).prompt_len(self.prompt_len)
        };
        let run = run.logits(if new.is_empty() { Logits::None } else { logits });
        reads.iter().fold(run, |run, &site| run.read_at(site, new.clone()))
    }

    /// How many positions two empty sequences would have alike, if each were given some tokens.
    pub(in crate::engine) fn in_common(
        [(a, a_tokens), (b, b_tokens)]: [(&Self, &[u32]); 2],
    ) -> usize {
        let count = a.interventions.len().max(b.interventions.len());
        let first_difference = |index: usize| {
            let pair =
                [a, b].map(|one| one.interventions.get(index).map(|own| (own, one.prompt_len)));
            let are_alike = matches!(pair, [Some((a, _)), Some((b, _))] if a.acts_like(b));
            (0..a_tokens.len()).find(|&position| {
                let [in_a, in_b] = pair
                    .map(|one| one.is_some_and(|(own, len)| own.positions.contains(position, len)));
                if are_alike { in_a != in_b } else { in_a || in_b }
            })
        };
        (0..count).filter_map(first_difference).fold(shared_prefix(a_tokens, b_tokens), usize::min)
    }

    /// Takes over the positions of a sequence with which it has all of those [in common](Self::in_common).
    pub(in crate::engine) fn adopt(&mut self, other: &Self) {
        self.tokens.clone_from(&other.tokens);
        self.past = other.past.clone();
    }
}

impl fmt::Debug for Sequence<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Sequence").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}

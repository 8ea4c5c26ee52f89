//! Tracing a task, as many prompts at a time as may be in memory together.

use std::{borrow::Cow, cell::OnceCell, collections::BTreeMap, sync::Arc};

use super::{
    chunk::Chunk,
    fit::Fit,
    needs::Needs,
    prompt::{Means, TracedPrompt},
    settings::Experiment,
    source::Source,
};
use crate::{
    Example, Model, Result, SiteKind,
    engine::{
        measure::{
            fast::{Guide, Guided, Reach},
            mean,
            metric::Metric,
            prediction::Prediction,
            scorer::{Formula, Scorer},
        },
        run::{Keep, Run, Trace, shared_prefix},
    },
};

/// Reading the weights once more takes about as long as computing this many rows.
const ROWS_FOR_A_PASS: usize = 32;

/// A prompt that is still to be traced, followed by the tokens that its scorer needs.
struct Sequence<'a> {
    example_index: usize,
    completes_example: bool,
    scorer: Scorer<'a>,
    tokens: Vec<u32>,
    donor: Option<Vec<u32>>,
    /// The example as it is for the prompt, and for its donor.
    examples: [Cow<'a, Example>; 2],
}

/// Makes the chunks of one experiment.
pub(super) struct Tracer<'e, 'a> {
    experiment: &'e Experiment<'a>,
    model: &'a Model,
    /// What the prompts' guides cover, if runs are to skip.
    reach: Option<Reach>,
    /// The means of the whole task, which every pass over it needs.
    task_means: OnceCell<Means>,
    needs: &'e Needs,
    fit: Fit,
    donor_keeps: Keep,
    /// The tokens that every prompt starts with, such as a system prompt, if they are worth a pass.
    common_start: Option<Trace>,
}

impl<'e, 'a> Tracer<'e, 'a> {
    pub fn new(
        experiment: &'e Experiment<'a>,
        needs: &'e Needs,
        reach: Option<Reach>,
    ) -> Result<Self> {
        let model = experiment.model;
        let mut donor_keeps = Keep::only(needs.source_sites.iter().copied());
        if experiment.source == Source::Clean
            && experiment.chosen_metric().is_some_and(Metric::is_kl)
        {
            donor_keeps = donor_keeps.and([SiteKind::Final.at(0)]);
        }
        let fit = Fit::find(experiment, needs, &donor_keeps, reach.as_ref())?;
        let task_means = OnceCell::new();
        let mut tracer = Self {
            experiment,
            model,
            reach,
            task_means,
            needs,
            fit,
            donor_keeps,
            common_start: None,
        };
        tracer.common_start = tracer.trace_common_start()?;
        Ok(tracer)
    }

    fn trace_common_start(&self) -> Result<Option<Trace>> {
        let examples = 0..self.experiment.task.len();
        let first = self.prompt_and_donor(0).0;
        let len = examples
            .clone()
            .map(|index| shared_prefix(first, self.prompt_and_donor(index).0))
            .min();
        let start = &first[..len.unwrap_or(0)];
        let rows_saved = start.len() * (examples.len() - 1);
        let keeps = &self.fit.trace_keeps;
        // It is held beside every chunk, so it must be small beside what those leave free.
        let fits = self.model.has_room_for(6 * keeps.bytes(self.model, start.len()));
        if rows_saved < 2 * ROWS_FOR_A_PASS || !keeps.for_resuming || !fits {
            return Ok(None);
        }
        // The model's own changes depend on the whole prompt, so each run adds them itself.
        self.model.unchanged().record(Run::new(start), keeps).map(Some)
    }

    /// Traces some examples a chunk at a time, with their `guides` or without. `each` gets every chunk,
    /// and whether it is the only one.
    pub fn for_each_chunk(
        &self,
        examples: &[usize],
        guides: bool,
        mut each: impl FnMut(Chunk<'a>, bool) -> Result<()>,
    ) -> Result<()> {
        let Fit { most_tokens, most_sequences, .. } = self.fit;
        let groups = self.groups();
        for group in &groups {
            let wanted: Vec<_> =
                group.iter().filter(|one| examples.binary_search(one).is_ok()).collect();
            if wanted.is_empty() {
                continue;
            }
            let means = match self.task_means.get() {
                Some(means) => means.clone(),
                None => self.means(group)?,
            };
            if groups.len() == 1 {
                self.task_means.get_or_init(|| means.clone());
            }
            let mut is_only = wanted.len() == examples.len();
            let mut waiting: Vec<Sequence> = Vec::new();
            let mut tokens = 0;
            for &index in wanted {
                for sequence in self.sequences(index)? {
                    tokens += sequence.tokens.len();
                    if !waiting.is_empty()
                        && (tokens > most_tokens || waiting.len() >= most_sequences)
                    {
                        is_only = false;
                        each(self.record(std::mem::take(&mut waiting), &means, guides)?, false)?;
                        tokens = sequence.tokens.len();
                    }
                    waiting.push(sequence);
                }
            }
            each(self.record(waiting, &means, guides)?, is_only)?;
        }
        Ok(())
    }

    /// Whether a chunk has whatever guides its runs can use.
    pub fn has_guided(&self, chunk: &Chunk) -> bool {
        self.reach.is_none() || chunk.prompts.iter().all(|prompt| prompt.guide.is_some())
    }

    /// The examples, by index, in the sets that share their means.
    fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (index, example) in self.experiment.task.iter().enumerate() {
            let group_or_length = example.group.as_ref().ok_or(example.clean.len());
            let key = (self.experiment.source == Source::CorruptMean).then_some(group_or_length);
            groups.entry(key).or_default().push(index);
        }
        groups.into_values().collect()
    }

    fn means(&self, group: &[usize]) -> Result<Means> {
        let Experiment { model, task, source, .. } = *self.experiment;
        let sites = &self.needs.source_sites;
        let examples = group.iter().map(|&index| &task[index]);
        let tables = match source {
            Source::Mean => {
                let prompts: Vec<_> = examples.map(Run::of).collect();
                mean::over_tokens(model, sites, &prompts)?
            }
            Source::CorruptMean => {
                let corrupt = |example: &'a Example| {
                    Some(Run::new(example.corrupt.as_ref()?).example(example))
                };
                let prompts: Vec<_> = examples.filter_map(corrupt).collect();
                mean::by_position(model, sites, &prompts)?
            }
            Source::Zero | Source::Corrupt | Source::Clean | Source::Other => Vec::new(),
        };
        Ok(sites.iter().copied().zip(tables).collect())
    }

    /// The prompt that is changed, and the one that values come from.
    fn prompt_and_donor(&self, index: usize) -> (&'a [u32], Option<&'a [u32]>) {
        let example = &self.experiment.task[index];
        let corrupt = example.corrupt.as_deref().unwrap_or_default();
        match self.experiment.source {
            Source::Corrupt => (&example.clean, Some(corrupt)),
            Source::Clean => (corrupt, Some(&example.clean)),
            Source::Other if self.experiment.has_donors(self.needs) => {
                (&example.clean, Some(&example.clean))
            }
            _ => (&example.clean, None),
        }
    }

    fn sequences(&self, example_index: usize) -> Result<Vec<Sequence<'a>>> {
        let (prompt, donor) = self.prompt_and_donor(example_index);
        let example = &self.experiment.task[example_index];
        let scorers = self.experiment.scorers(example)?;
        let is_from_corrupt = self.experiment.source == Source::Corrupt;
        let of_donor = if is_from_corrupt { example.of_corrupt()? } else { Cow::Borrowed(example) };
        let examples = [self.experiment.run_example(example)?, of_donor];
        let count = scorers.len();
        let sequence = |(number, scorer): (usize, Scorer<'a>)| Sequence {
            example_index,
            completes_example: number + 1 == count,
            tokens: [prompt, scorer.continuation()].concat(),
            donor: donor.map(|donor| [donor, scorer.continuation()].concat()),
            examples: examples.clone(),
            scorer,
        };
        Ok(scorers.into_iter().enumerate().map(sequence).collect())
    }

    fn record(
        &self,
        sequences: Vec<Sequence<'a>>,
        means: &Means,
        guides: bool,
    ) -> Result<Chunk<'a>> {
        let (traces, donors) = self.traces_and_donors(&sequences)?;
        let mut donors = donors.into_iter();
        let prompt = |(index, (sequence, trace)): (usize, (Sequence<'a>, Trace))| TracedPrompt {
            index,
            example: &self.experiment.task[sequence.example_index],
            run_example: sequence.examples[0].clone(),
            example_index: sequence.example_index,
            completes_example: sequence.completes_example,
            scorer: sequence.scorer,
            trace,
            source: self.experiment.source,
            donor: donors.next(),
            other: self.experiment.other,
            means: means.clone(),
            baseline: 0.0,
            guide: None,
        };
        let mut prompts: Vec<_> =
            sequences.into_iter().zip(traces).enumerate().map(prompt).collect();
        if self.experiment.chosen_metric().is_some_and(Metric::is_kl) {
            self.add_clean_predictions(&mut prompts)?;
        }
        match self.reach.as_ref().filter(|_| guides) {
            Some(reach) => self.add_guides(reach, &mut prompts)?,
            None => {
                let unchanged = prompts.iter().map(|prompt| (prompt.run(), prompt.scorer()));
                let baselines = self.model.score_all(unchanged)?;
                prompts.iter_mut().zip(baselines).for_each(|(prompt, own)| prompt.baseline = own);
            }
        }
        Ok(Chunk { model: self.model.clone(), prompts })
    }

    fn add_guides(&self, reach: &Reach, prompts: &mut [TracedPrompt]) -> Result<()> {
        let is_flat = self.experiment.chosen_metric().is_some_and(Metric::is_kl)
            && self.experiment.source != Source::Clean;
        let guided = prompts.iter().map(|prompt| Guided {
            trace: &prompt.trace,
            scorer: &prompt.scorer,
            first_position: self.needs.first_position(self.experiment, prompt.example),
            flat: is_flat.then_some(prompt.example_index as u64),
        });
        let guides = Guide::all(self.model, reach, &guided.collect::<Vec<_>>())?;
        for (prompt, guide) in prompts.iter_mut().zip(guides) {
            prompt.baseline = guide.baseline;
            prompt.guide = Some(Arc::new(guide));
        }
        Ok(())
    }

    /// A trace of each sequence, and one of each donor if there are donors.
    fn traces_and_donors(&self, sequences: &[Sequence]) -> Result<(Vec<Trace>, Vec<Trace>)> {
        let model = self.model;
        let runs = sequences.iter().map(|sequence| {
            let run = match &self.common_start {
                Some(start) => Run::resume_on(start, &sequence.tokens),
                None => Run::new(&sequence.tokens),
            };
            run.example(&sequence.examples[0])
        });
        let donors = sequences.iter().filter_map(|sequence| sequence.donor.as_deref());
        fn afresh<'r>((donor, own): (&'r [u32], &'r Sequence)) -> Run<'r> {
            Run::new(donor).example(&own.examples[1])
        }
        if let Some(other) =
            self.experiment.other.filter(|_| self.experiment.source == Source::Other)
        {
            let traces = model.record_all(runs, &self.fit.trace_keeps)?;
            let donors = donors.zip(sequences).map(afresh);
            return Ok((
                traces,
                model.with_weights_of(other)?.record_all(donors, &self.donor_keeps)?,
            ));
        }
        let shared =
            donors.clone().zip(sequences).map(|(donor, own)| shared_prefix(donor, &own.tokens));
        // Donors either wait, to take their leading rows from the traces, or join the same batch.
        // They would inherit the model's changes at the positions that those have in the other prompt.
        let is_aligned = |own: &Sequence| self.experiment.task[own.example_index].is_aligned();
        let can_resume = model.changes().is_empty() || sequences.iter().all(is_aligned);
        if can_resume && shared.sum::<usize>() >= ROWS_FOR_A_PASS {
            let traces = model.record_all(runs, &self.fit.trace_keeps)?;
            let donors =
                traces.iter().zip(donors).map(|(trace, donor)| Run::resume_on(trace, donor));
            let donors = model.record_all(donors, &self.donor_keeps)?;
            return Ok((traces, donors));
        }
        let runs = runs.map(|run| (run, &self.fit.trace_keeps));
        let donors = donors.zip(sequences).map(|donor| (afresh(donor), &self.donor_keeps));
        let mut traces = model.record_each(runs.chain(donors))?;
        let donors = traces.split_off(sequences.len());
        Ok((traces, donors))
    }

    /// Gives each divergence the prediction that it is measured from.
    fn add_clean_predictions(&self, prompts: &mut [TracedPrompt]) -> Result<()> {
        let model = self.model;
        let mut rows = Vec::new();
        for prompt in prompts.iter() {
            let clean =
                prompt.donor().filter(|_| prompt.source == Source::Clean).unwrap_or(&prompt.trace);
            let stream = clean.activations(SiteKind::Final.at(0))?;
            // The prompts may differ in length, and then only their last positions are compared.
            let from_end = |position: usize| prompt.trace.tokens().len() - position;
            rows.extend(
                prompt
                    .scorer
                    .positions
                    .iter()
                    .map(|&own| &stream[stream.positions() - from_end(own)]),
            );
        }
        let mut predictions = model.unembed(&rows, |_, logits| Prediction::new(model, logits))?;
        for prompt in prompts.iter_mut().rev() {
            let own = predictions.split_off(predictions.len() - prompt.scorer.positions.len());
            prompt.scorer.formula = Formula::Divergence(own.into());
        }
        Ok(())
    }
}

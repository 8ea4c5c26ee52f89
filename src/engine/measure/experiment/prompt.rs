//! One traced prompt of an experiment, and what a cell's targets mean on it.

use std::{borrow::Cow, fmt, sync::Arc};

use super::source::Source;
use crate::{
    At, Error, Example, Model, Result, Site, Target, Verb,
    engine::{
        measure::{fast::Guide, scorer::Scorer},
        run::{Activations, Intervention, Run, Trace, shared_prefix},
    },
};

/// For each site that takes its values from a mean, that mean.
pub(super) type Means = Arc<[(Site, Activations)]>;

/// One prompt of an [`Experiment`](crate::Experiment), traced, with whatever its metric needs to
/// follow it. An example whose answers need several sequences has one of these for each.
///
/// See [`Experiment::measure_with`](crate::Experiment::measure_with) for the whole picture.
///
/// ```
/// use residuum::{Intervention, Run, SiteKind, experiments::TracedPrompt};
///
/// fn with_first_mlp_doubled<'a>(prompt: &'a TracedPrompt) -> Run<'a> {
///     prompt.run().with(Intervention::scale(SiteKind::MlpOut.at(0), 2.0))
/// }
/// ```
#[derive(Clone)]
pub struct TracedPrompt<'a> {
    pub(super) index: usize,
    pub(super) example: &'a Example,
    /// The same, with the marks where they lie in the prompt that is run.
    pub(super) run_example: Cow<'a, Example>,
    /// The example's index in the task.
    pub(super) example_index: usize,
    /// Whether this is the example's last sequence.
    pub(super) completes_example: bool,
    pub(super) scorer: Scorer<'a>,
    pub(super) trace: Trace,
    pub(super) source: Source,
    pub(super) donor: Option<Trace>,
    pub(super) other: Option<&'a Model>,
    pub(super) means: Means,
    /// The scorer's figure on the trace.
    pub(super) baseline: f64,
    pub(super) guide: Option<Arc<Guide>>,
}

impl<'a> TracedPrompt<'a> {
    /// Its place among its chunk's prompts.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The example that it comes from.
    pub fn example(&self) -> &'a Example {
        self.example
    }

    /// The experiment's metric, bound to it.
    pub fn scorer(&self) -> &Scorer<'a> {
        &self.scorer
    }

    /// The unchanged run: of the corrupt prompt for [`Source::Clean`], and else of the clean one.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The run of the other prompt if the source is a prompt, or that of the other model.
    pub fn donor(&self) -> Option<&Trace> {
        self.donor.as_ref()
    }

    /// The number of leading tokens that it has in common with its donor. A patch changes nothing there.
    pub fn shared_with_donor(&self) -> usize {
        let donor = self.donor().filter(|_| self.source.is_a_prompt());
        donor.map_or(0, |donor| shared_prefix(self.trace.tokens(), donor.tokens()))
    }

    /// The positions that `at` stands for, rising. [`At::All`], [`At::Except`] and a range
    /// without an end take in any tokens that follow the prompt.
    ///
    /// # Errors
    /// If the prompt has no such position, or the example no such mark.
    pub fn positions(&self, at: &At) -> Result<Vec<usize>> {
        at.positions(&self.run_example, self.trace.tokens().len())
    }

    /// A run that resumes from the trace, with no change yet.
    pub fn run(&self) -> Run<'_> {
        Run::resume(&self.trace)
    }

    /// A run under a cell's targets.
    ///
    /// # Errors
    /// As for [`interventions`](Self::interventions).
    pub fn run_with<'s>(&'s self, cell: &'s [Target]) -> Result<Run<'s>> {
        Ok(self.run().with_all(self.interventions(cell)?))
    }

    /// What a cell's targets mean on this prompt. Those that can change nothing here are left out.
    ///
    /// # Errors
    /// If a target does not fit, or takes a mean that the experiment's [`Needs`](crate::Needs) did
    /// not name.
    pub fn interventions<'s>(&'s self, cell: &'s [Target]) -> Result<Vec<Intervention<'s>>> {
        // Where two prompts are the same so far, a patch changes nothing, unless it undoes steering.
        let only_patches =
            cell.iter().all(|target| matches!(target.verb, Verb::Source | Verb::Freeze));
        let first = if only_patches { self.shared_with_donor() } else { 0 };
        let len = self.trace.tokens().len();
        let mut interventions = Vec::with_capacity(cell.len());
        let is_paired = self.source.is_a_prompt() && !self.example.is_aligned();
        for target in cell {
            if let Some(donor) = self.donor().filter(|_| is_paired && target.verb == Verb::Source) {
                let mut pairs = self.example.pairs(&target.at, self.scorer.continuation().len())?;
                pairs.retain(|&[clean, corrupt]| clean != corrupt || clean >= first);
                pairs
                    .iter_mut()
                    .filter(|_| self.source == Source::Clean)
                    .for_each(|pair| pair.reverse());
                interventions.extend(target.on_pairs(donor.activations(target.site)?, pairs));
                continue;
            }
            // Another target may have changed a position that the two prompts share.
            let first = if is_paired { 0 } else { first };
            // The corrupt prompts have no mean at an answer's tokens.
            let has_only_prompt = self.source == Source::CorruptMean && target.verb == Verb::Source;
            let end = if has_only_prompt { self.example.clean.len() } else { len };
            let new_values = || self.new_values(target);
            interventions.extend(target.on_prompt(
                &self.run_example,
                len,
                first..end,
                new_values,
            )?);
        }
        Ok(interventions)
    }

    /// Sets the whole site of a target that is frozen, or takes the source's values or other weights.
    fn new_values(&self, target: &Target) -> Result<Intervention<'_>> {
        let site = target.site;
        Ok(match (&self.donor, self.source) {
            _ if target.is_frozen() => Intervention::patch(site, self.trace.activations(site)?),
            _ if target.verb == Verb::SwapWeights => {
                let missing = || Error::Input("the experiment has no other model".into());
                Intervention::swap_weights(site, self.other.ok_or_else(missing)?)
            }
            (Some(donor), Source::Other) => {
                let mut values = donor.activations(site)?.clone();
                let [own, other] = [&self.trace, donor].map(|trace| &*trace.model().parts);
                if own.orders_differently(other, site) {
                    own.reorder_from(other, site, values.as_mut_slice());
                }
                Intervention::patch(site, &values).to_owned(self.example.clean.len())
            }
            (None, Source::Other) => {
                return Err(Error::Input(format!("{site} was not among the needs")));
            }
            (Some(donor), _) => Intervention::patch(site, donor.activations(site)?),
            (None, Source::Mean) => Intervention::averaged(site, self.mean(site)?.clone()),
            (None, Source::CorruptMean) => Intervention::patch(site, self.mean(site)?),
            (None, Source::Zero | Source::Corrupt | Source::Clean) => Intervention::zero(site),
        })
    }

    fn mean(&self, site: Site) -> Result<&Activations> {
        let mean = self.means.iter().find(|(known, _)| *known == site).map(|(_, mean)| mean);
        mean.ok_or_else(|| Error::Input(format!("the mean of {site} was not among the needs")))
    }
}

impl fmt::Debug for TracedPrompt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("TracedPrompt").field("trace", &self.trace).finish_non_exhaustive()
    }
}

//! What some cells need of each prompt. It is all checked before the model runs.

use std::collections::{BTreeSet, HashSet};

use super::{settings::Experiment, source::Source};
use crate::{
    At, Error, Example, Keep, Metric, Result, Site, Target, Verb, engine::run::shared_prefix,
    error::ensure, limits, model::Part,
};

/// What the cells of [`Experiment::measure_with`] need: how many there are, what has to be checked
/// beforehand, and what each prompt's traces have to keep.
///
/// ```
/// use residuum::{Keep, SiteKind, Target, experiments::Needs};
///
/// let targets = [Target::new(SiteKind::Z.at(0)).head(1)];
/// let needs = Needs::new(1).targets(&targets).keep(Keep::for_resuming().and_for_gradients());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Needs {
    pub(super) cells: usize,
    /// In the order in which they were first given, so that an error names the first bad one.
    pub(super) parts: Vec<(Site, Part)>,
    /// Whether every target takes its values from the source.
    are_all_patches: bool,
    pub(super) can_skip: bool,
    /// What the cells' runs come to, in full passes over the task.
    pub(super) passes: f64,
    places: BTreeSet<At>,
    /// Those of the places at which the source's values are taken.
    patched_places: BTreeSet<At>,
    /// Whether the cells pair the two prompts' positions themselves.
    reads_donor: bool,
    pub(super) source_sites: Vec<Site>,
    frozen_sites: Vec<Site>,
    swaps_weights: bool,
    pub(super) keep: Keep,
    pub(super) held: Vec<Keep>,
    pub(super) held_bytes: usize,
}

impl Needs {
    /// So many cells, which need nothing yet but a trace of each prompt to resume from.
    pub fn new(cells: usize) -> Self {
        Self {
            cells,
            parts: Vec::new(),
            are_all_patches: true,
            can_skip: false,
            passes: cells as f64,
            places: BTreeSet::new(),
            patched_places: BTreeSet::new(),
            reads_donor: false,
            source_sites: Vec::new(),
            frozen_sites: Vec::new(),
            swaps_weights: false,
            keep: Keep::for_resuming(),
            held: Vec::new(),
            held_bytes: 0,
        }
    }

    /// The cells may apply these targets, with
    /// [`TracedPrompt::run_with`](crate::TracedPrompt::run_with).
    pub fn targets<'t>(mut self, targets: impl IntoIterator<Item = &'t Target>) -> Self {
        let mut seen = HashSet::new();
        for target in targets {
            if seen.insert((target.site, target.part)) {
                self.parts.push((target.site, target.part));
            }
            for at in target.places() {
                if !self.places.contains(at) {
                    self.places.insert(at.clone());
                }
            }
            self.are_all_patches &= target.verb == Verb::Source;
            match target.verb {
                Verb::Source => {
                    add_once(&mut self.source_sites, target.site);
                    if !self.patched_places.contains(&target.at) {
                        self.patched_places.insert(target.at.clone());
                    }
                }
                Verb::Freeze => add_once(&mut self.frozen_sites, target.site),
                Verb::SwapWeights => self.swaps_weights = true,
                _ => {}
            }
        }
        self
    }

    /// Each run resumes from its prompt's trace, and changes nothing beyond the [`targets`](Self::targets).
    /// Under [`fast`](Experiment::fast), it may then leave small changes to the gradient.
    pub fn skipping(self) -> Self {
        Self { can_skip: true, ..self }
    }

    /// The first position of an example that a target can change.
    pub(super) fn first_position(&self, experiment: &Experiment, example: &Example) -> usize {
        if experiment.source.is_a_prompt() && !example.is_aligned() {
            return experiment.first_paired(self, example).unwrap_or(0);
        }
        let len = example.clean.len() + experiment.tokens_after(example);
        let firsts = self.places.iter().map(|at| at.positions(example, len).ok()?.first().copied());
        // Where two prompts are the same so far, a patch changes nothing.
        let is_patch = self.are_all_patches && experiment.source.is_a_prompt();
        let corrupt = example.corrupt.as_deref().filter(|_| is_patch).unwrap_or_default();
        firsts.flatten().min().unwrap_or(0).max(shared_prefix(&example.clean, corrupt))
    }

    /// The cells read these sites of [`TracedPrompt::donor`](crate::TracedPrompt::donor) too, position
    /// by position. So an example's two prompts must have one length.
    pub fn source_sites(mut self, sites: impl IntoIterator<Item = Site>) -> Self {
        self.reads_donor = true;
        sites.into_iter().for_each(|site| add_once(&mut self.source_sites, site));
        self
    }

    /// Chooses what [`TracedPrompt::trace`](crate::TracedPrompt::trace) keeps.
    pub fn keep(self, keep: Keep) -> Self {
        Self { keep, ..self }
    }

    /// The cells hold, for each prompt of a chunk, as much as another trace that keeps this. Under a
    /// [budget](crate::Model::with_memory), chunks leave room for it.
    pub fn holding(mut self, keep: Keep) -> Self {
        self.held.push(keep);
        self
    }

    /// Likewise for so many bytes, whatever the chunk.
    pub fn holding_bytes(self, bytes: usize) -> Self {
        Self { held_bytes: self.held_bytes.saturating_add(bytes), ..self }
    }

    pub(super) fn trace_keeps(&self) -> Keep {
        self.keep.clone().and(self.frozen_sites.iter().copied())
    }
}

fn add_once(sites: &mut Vec<Site>, site: Site) {
    // A sweep's targets come a site at a time, so the last one is usually the match.
    if !sites.iter().rev().any(|&known| known == site) {
        sites.push(site);
    }
}

impl Experiment<'_> {
    /// Checks that some cells can be measured, without running the model.
    ///
    /// # Errors
    /// If the task is empty, an example lacks what the source or the metric needs, or a prompt,
    /// target or position does not fit.
    pub fn check(&self, needs: &Needs) -> Result<()> {
        ensure!(!self.task.is_empty(), "the task has no prompts");
        limits::check("the number of cells", needs.cells, limits::CELLS)?;
        if self.per_prompt {
            let figures = needs.cells.saturating_mul(self.task.len());
            let what = "the number of figures for single prompts";
            limits::check(what, figures, limits::PER_PROMPT_FIGURES)?;
        }
        needs.parts.iter().try_for_each(|&(site, part)| self.model.check_part(site, part))?;
        needs.source_sites.iter().try_for_each(|&site| self.model.check_site(site))?;
        match self.other {
            Some(other) => self.model.parts.check_comparable(&other.parts)?,
            None => ensure!(
                self.source != Source::Other && !needs.swaps_weights,
                "there is no other model to take values or weights from"
            ),
        }
        for (index, example) in self.task.iter().enumerate() {
            let name_example = |error| Error::Input(format!("{}: {error}", example.name(index)));
            self.check_example(example, needs).map_err(name_example)?;
        }
        if self.source.is_a_prompt() {
            Example::check_pairs(self.task, &Vec::from_iter(&needs.patched_places))?;
        }
        if self.chosen_metric() == Some(&Metric::Accuracy) {
            Example::check_alike(self.task)?;
        }
        // A range may be empty in some prompts, but one that is empty in all is a slip.
        let of_model = self.model.changes().iter().flat_map(Target::places);
        let mut places = needs.places.iter().chain(of_model);
        places.try_for_each(|at| at.check_reaches(self.task, |example| self.tokens_after(example)))
    }

    /// How many tokens are run after an example's prompt, for the metric to score.
    pub fn tokens_after(&self, example: &Example) -> usize {
        self.chosen_metric().map_or(0, |metric| metric.tokens_after(example))
    }

    /// The first position that cells which only patch can change, in prompts that are not aligned.
    fn first_paired(&self, needs: &Needs, example: &Example) -> Option<usize> {
        let shared = shared_prefix(
            &example.clean,
            example.corrupt.as_ref().filter(|_| needs.are_all_patches)?,
        );
        let pairs = needs
            .patched_places
            .iter()
            .flat_map(|at| example.pairs(at, self.tokens_after(example)).unwrap_or_default());
        let changing = pairs.filter(|&[clean, corrupt]| clean != corrupt || clean >= shared);
        changing.map(|pair| pair[usize::from(self.source == Source::Clean)]).min()
    }

    /// Whether each prompt has a second trace, which values are taken from.
    pub(super) fn has_donors(&self, needs: &Needs) -> bool {
        self.source.is_a_prompt() || self.source == Source::Other && !needs.source_sites.is_empty()
    }

    fn check_example(&self, example: &Example, needs: &Needs) -> Result<()> {
        self.model.check_tokens(&example.clean)?;
        if let Some(other) = self.other.filter(|_| self.has_donors(needs)) {
            let of_other = |error| Error::Input(format!("in the other model, {error}"));
            other.check_tokens(&example.clean).map_err(of_other)?;
        }
        let changes = self.model.changes();
        let takes_corrupt = changes.iter().any(|target| target.verb == Verb::Source);
        if self.source.is_a_prompt() || self.source == Source::CorruptMean || takes_corrupt {
            self.model.check_tokens(example.checked_corrupt()?)?;
        }
        let compares_positions =
            self.source == Source::Clean && matches!(self.chosen_metric(), Some(Metric::KlAt(_)));
        if self.source == Source::CorruptMean
            || self.source.is_a_prompt() && needs.reads_donor
            || compares_positions
        {
            example.check_one_length()?;
        }
        if let Some(metric) = self.chosen_metric().filter(|_| self.source == Source::Clean) {
            metric.check(self.model, &*example.of_corrupt()?)?;
        }
        let mut places = needs.places.iter().chain(changes.iter().flat_map(Target::places));
        places.try_for_each(|at| at.positions(example, example.clean.len()).map(drop))?;
        self.chosen_metric().map_or(Ok(()), |metric: &Metric| metric.check(self.model, example))
    }
}

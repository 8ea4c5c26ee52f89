//! What an experiment changes, in terms that fit every prompt of a task.

use std::sync::Arc;

use super::{example::Example, part::Part, places::At, subspace::Subspace};
use crate::{
    Result,
    error::ensure,
    model::site::{Site, SiteKind},
};

/// A site, or one head or neuron of it, that an [`Experiment`](crate::Experiment) changes in every
/// prompt, or that [`Model::under`](crate::Model::under) changes in every run. By default it is
/// changed at every position, to the values of the experiment's source.
///
/// ```
/// use residuum::{At, SiteKind, Target};
///
/// // Head 9.9 is patched at the last token, while the next layer's heads stay as they were.
/// let cell = vec![
///     Target::new(SiteKind::Z.at(9)).head(9).at(At::last()),
///     Target::new(SiteKind::Z.at(10)).freeze(),
/// ];
/// assert!(cell[1].is_frozen());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Target {
    pub(crate) site: Site,
    pub(crate) part: Part,
    pub(crate) at: At,
    pub(crate) verb: Verb,
    pub(crate) subspace: Option<Subspace>,
}

/// What is done to a [`Target`].
///
/// ```
/// use residuum::{SiteKind, Target, targets::Verb};
///
/// assert_eq!(*Target::new(SiteKind::MlpOut.at(3)).scale(2.0).verb(), Verb::Scale(2.0));
/// ```
// Stored shares of sweeps hold a hash of these names.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Verb {
    /// It takes the values of the experiment's source, or outside one those of the corrupt prompt.
    Source,
    /// It keeps the values of the unchanged run.
    Freeze,
    /// A vector is added.
    Add(Arc<[f32]>),
    /// The part along a direction is removed.
    ProjectOut(Arc<[f32]>),
    /// It is set to zero.
    Zero,
    /// It is multiplied by a factor.
    Scale(f32),
    /// It is set to one vector at each position.
    Replace(Arc<[f32]>),
    /// It is set to its mean over some prompts that are still to be given.
    Mean,
    /// It is set to a mean that has been taken: a row of the whole site for the first position, and
    /// one for all the others.
    Averaged(Arc<[Vec<f32>]>),
    /// Its queries cannot attend to these keys.
    Knockout(At),
    /// It is computed from the weights of the experiment's other model.
    SwapWeights,
    /// Each prompt of a task has its own [`Add`](Self::Add), [`Replace`](Self::Replace),
    /// [`ProjectOut`](Self::ProjectOut) or [`Scale`](Self::Scale).
    ByPrompt(Arc<[Verb]>),
}

impl Target {
    /// A whole site.
    pub fn new(site: Site) -> Self {
        Self { site, part: Part::Whole, at: At::All, verb: Verb::Source, subspace: None }
    }

    /// A layer's attention, in which the queries at the target's positions cannot attend to some
    /// keys. See [`Intervention::knockout`](crate::Intervention::knockout).
    pub fn knockout(layer: usize, keys: At) -> Self {
        Self { verb: Verb::Knockout(keys), ..Self::new(SiteKind::Scores.at(layer)) }
    }

    /// Only one head: a key-value head, for keys and values. A second call replaces the first: each
    /// head takes a target of its own.
    pub fn head(self, head: usize) -> Self {
        Self { part: Part::Head(head), ..self }
    }

    /// Only one neuron of an MLP's `MlpPre`, `MlpLinear` or `MlpPost`.
    pub fn neuron(self, neuron: usize) -> Self {
        Self { part: Part::Neuron(neuron), ..self }
    }

    /// Only these positions.
    pub fn at(self, at: At) -> Self {
        Self { at, ..self }
    }

    /// Sets the values to zero, whatever the source.
    pub fn zero(self) -> Self {
        Self { verb: Verb::Zero, ..self }
    }

    /// Multiplies the values by a factor.
    pub fn scale(self, factor: f32) -> Self {
        Self { verb: Verb::Scale(factor), ..self }
    }

    /// Sets the values to one vector, as [`Intervention::replace`](crate::Intervention::replace) does.
    pub fn replace(self, vector: impl Into<Arc<[f32]>>) -> Self {
        Self { verb: Verb::Replace(vector.into()), ..self }
    }

    /// Sets the values to their mean over a task's clean prompts, as [`Source::Mean`](crate::Source::Mean) does.
    /// [`Model::on_task`](crate::Model::on_task) or [`Model::take_means`](crate::Model::take_means)
    /// has to find that before the target is used.
    pub fn mean(self) -> Self {
        Self { verb: Verb::Mean, ..self }
    }

    /// Adds a vector, as [`Intervention::add`](crate::Intervention::add) does, in place of taking
    /// the source's values.
    pub fn steer(self, vector: impl Into<Arc<[f32]>>) -> Self {
        Self { verb: Verb::Add(vector.into()), ..self }
    }

    /// Removes the part along a direction, as
    /// [`Intervention::project_out`](crate::Intervention::project_out) does.
    pub fn project_out(self, direction: impl Into<Arc<[f32]>>) -> Self {
        Self { verb: Verb::ProjectOut(direction.into()), ..self }
    }

    /// Gives each prompt of a task a change of its own, such as its own vector to add. A prompt is known
    /// by its [`number`](Example#structfield.number), which those of a task file have.
    pub fn by_prompt(self, verbs: impl IntoIterator<Item = Verb>) -> Self {
        Self { verb: Verb::ByPrompt(verbs.into_iter().collect()), ..self }
    }

    /// Changes only the values' part in a subspace, which is as wide as the chosen head or else the site.
    /// So [`zero`](Self::zero) projects the subspace out, and the source's values make an *interchange
    /// intervention* (Geiger et al. 2024).
    pub fn within(self, subspace: Subspace) -> Self {
        Self { subspace: Some(subspace), ..self }
    }

    /// The subspace that is changed, if [`within`](Self::within) chose one.
    pub fn chosen_subspace(&self) -> Option<&Subspace> {
        self.subspace.as_ref()
    }

    /// Takes the matrix whose output this site is from the experiment's
    /// [`other`](crate::Experiment::other) model, as
    /// [`Intervention::swap_weights`](crate::Intervention::swap_weights) does.
    pub fn swap_weights(self) -> Self {
        Self { verb: Verb::SwapWeights, ..self }
    }

    /// Holds the values that the unchanged run has, whatever the cell's other targets do.
    pub fn freeze(self) -> Self {
        Self { verb: Verb::Freeze, ..self }
    }

    /// The site that is changed.
    pub fn site(&self) -> Site {
        self.site
    }

    /// What is done to it.
    pub fn verb(&self) -> &Verb {
        &self.verb
    }

    /// The one head that is changed, if [`head`](Self::head) chose one.
    pub fn chosen_head(&self) -> Option<usize> {
        if let Part::Head(head) = self.part { Some(head) } else { None }
    }

    /// The one neuron that is changed, if [`neuron`](Self::neuron) chose one.
    pub fn chosen_neuron(&self) -> Option<usize> {
        if let Part::Neuron(neuron) = self.part { Some(neuron) } else { None }
    }

    /// The positions that are changed.
    pub fn positions(&self) -> &At {
        &self.at
    }

    /// Whether this holds its values, as after [`freeze`](Self::freeze).
    pub fn is_frozen(&self) -> bool {
        self.verb == Verb::Freeze
    }

    /// Its positions, and a knockout's keys.
    pub fn places(&self) -> impl Iterator<Item = &At> {
        let keys = if let Verb::Knockout(keys) = &self.verb { Some(keys) } else { None };
        [&self.at].into_iter().chain(keys)
    }

    /// Refuses a target that can change nothing in any example, since its figure would pass for
    /// "no effect". `tokens_after` says how many tokens follow an example's prompt.
    ///
    /// # Errors
    /// As for [`At::check_reaches`], or for a knockout [`At::check_sees`], or for a patch [`Example::pairs`].
    pub fn check_reaches(
        &self,
        task: &[Example],
        tokens_after: impl Fn(&Example) -> usize,
    ) -> Result<()> {
        match &self.verb {
            Verb::Knockout(keys) => return self.at.check_sees(keys, task, tokens_after),
            Verb::Source => Example::check_pairs(task, &[&self.at])?,
            // A method may take a task's prompts one at a time.
            Verb::ByPrompt(_) if task.len() > 1 => self.check_count(task)?,
            _ => {}
        }
        self.at.check_reaches(task, tokens_after)
    }

    /// Refuses a change [for each prompt](Self::by_prompt) of another number of prompts than a whole task has.
    ///
    /// # Errors
    /// If it is one.
    pub fn check_count(&self, task: &[Example]) -> Result<()> {
        let Verb::ByPrompt(verbs) = &self.verb else { return Ok(()) };
        let (site, own, given) = (self.site, verbs.len(), task.len());
        ensure!(
            own == given,
            "the change at {site} has a vector for each of {own} prompts, and the task has {given}"
        );
        Ok(())
    }

    /// Both of those checks, for a whole task after whose prompts so many tokens are generated and run.
    ///
    /// # Errors
    /// As for those, and if it patches only generated tokens, for which no other prompt has values.
    pub fn check_generation(&self, task: &[Example], tokens: usize) -> Result<()> {
        self.check_count(task)?;
        self.check_reaches(task, |_| tokens)?;
        ensure!(
            self.verb != Verb::Source || self.at.check_reaches(task, |_| 0).is_ok(),
            "the corrupt prompt has no values for tokens that are still to be generated, so a patch at {} \
             would change nothing; patch the prompt's own positions, or a --prefill",
            self.at
        );
        Ok(())
    }
}

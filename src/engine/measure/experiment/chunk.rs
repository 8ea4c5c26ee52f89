//! The prompts that are in memory together.

use super::prompt::TracedPrompt;
use crate::Model;

/// Some prompts of an [`Experiment`](crate::Experiment) whose traces are in memory together.
///
/// See [`Experiment::measure_with`](crate::Experiment::measure_with) for the whole picture.
///
/// ```
/// fn tokens_in(chunk: &residuum::experiments::Chunk) -> usize {
///     chunk.prompts().iter().map(|prompt| prompt.trace().tokens().len()).sum()
/// }
/// ```
#[derive(Debug)]
pub struct Chunk<'a> {
    pub(super) model: Model,
    pub(super) prompts: Vec<TracedPrompt<'a>>,
}

impl<'a> Chunk<'a> {
    /// The experiment's model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The prompts. There is at least one.
    pub fn prompts(&self) -> &[TracedPrompt<'a>] {
        &self.prompts
    }
}

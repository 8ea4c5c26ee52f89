//! The model under `--do`.

use super::{Models, Workspace};
use crate::{
    Corpus, Example, Model, Result,
    analysis::{changes::Instruction, graph},
    error::ensure,
};

/// Of a corpus or of sentences, so many stand for all in a change's mean.
const AVERAGED_SEQUENCES: usize = 64;

impl Workspace {
    /// The same, with further changes that hold in every run. Any file that they name is read now.
    ///
    /// A mean is taken over `task`, or without one over the prompts of each later call. Likewise, a
    /// transcoder's feature takes its activation from the one prompt of either.
    ///
    /// # Errors
    /// As for [`Instruction::targets`].
    pub fn under(&self, changes: &[Instruction], task: Option<&[Example]>) -> Result<Self> {
        if changes.is_empty() {
            return Ok(self.clone());
        }
        let mut workspace = self.clone();
        for change in changes {
            workspace.opening.r#do.push(change.settled(self.weights()?, task)?);
        }
        workspace.with_models(self.weights()?.clone())
    }

    /// The same, with only those of its changes that `keeps` is true of.
    ///
    /// # Errors
    /// If it has no model.
    pub fn retaining(&self, keeps: impl Fn(&Instruction) -> bool) -> Result<Self> {
        let mut workspace = self.clone();
        workspace.opening.r#do.retain(keeps);
        workspace.with_models(self.weights()?.clone())
    }

    pub(super) fn with_models(mut self, weights: Model) -> Result<Self> {
        let is_settled = self.changes().iter().all(Instruction::is_settled);
        let changed = is_settled.then(|| self.apply_changes(&weights, &[])).transpose()?;
        self.models = Some(Models { weights, changed });
        Ok(self)
    }

    fn apply_changes(&self, weights: &Model, task: &[Example]) -> Result<Model> {
        let mut targets = Vec::new();
        for change in self.changes() {
            targets.extend(change.clone().on_task(task).targets(weights)?);
        }
        weights.under(targets)
    }

    /// The changes that hold in every run.
    pub fn changes(&self) -> &[Instruction] {
        &self.opening.r#do
    }

    /// Refuses a change to a graph's nodes on prompts that have been run already, unless they start
    /// as a graph's do. The position in each node's name would be that of another token.
    ///
    /// # Errors
    /// If one does not, or there is no model.
    pub fn check_start(&self, change: &Instruction, prompts: &[Example]) -> Result<()> {
        for Example { clean, .. } in prompts.iter().filter(|_| change.names_nodes()) {
            let started = graph::with_first_token(self.weights()?, self.tokenizer().ok(), clean);
            ensure!(
                started.len() <= clean.len(),
                "\"{change}\" counts the token that a graph's prompt starts with, and this trace's \
                 has none; record it with `prepend_bos=True`"
            );
        }
        Ok(())
    }

    /// The model under its changes, for some prompts. Its means are still to be taken, which
    /// [`model_for`](Self::model_for) does too.
    ///
    /// # Errors
    /// If a change scales a transcoder's feature, and that is not active on one lone prompt.
    pub fn changed_for(&self, task: &[Example]) -> Result<Model> {
        match self.models.as_ref().and_then(|models| models.changed.as_ref()) {
            Some(changed) => Ok(changed.clone()),
            None => self.apply_changes(self.weights()?, task),
        }
    }

    /// The model that runs some prompts: under the changes, with any means taken over those prompts.
    ///
    /// # Errors
    /// As for [`changed_for`](Self::changed_for), and if a change reaches no position of any prompt.
    pub fn model_for(&self, task: &[Example]) -> Result<Model> {
        let model = self.changed_for(task)?;
        // A method that runs less of the answers makes the check again.
        let longest_answer =
            |example: &Example| example.answers.iter().chain(&example.foils).map(Vec::len).max();
        for target in model.changes() {
            target.check_count(task)?;
            target.check_reaches(task, |example| longest_answer(example).unwrap_or(0))?;
        }
        model.on_task(task)
    }

    /// The same for a corpus, whose first sequences stand for all.
    ///
    /// # Errors
    /// As for [`model_for`](Self::model_for), and if the corpus cannot be read.
    pub fn model_for_corpus(&self, corpus: &dyn Corpus) -> Result<Model> {
        self.model_for_first(corpus.sequences())
    }

    /// The same for any sequences.
    ///
    /// # Errors
    /// As for [`model_for_corpus`](Self::model_for_corpus).
    pub fn model_for_first(
        &self,
        sequences: impl Iterator<Item = Result<Vec<u32>>>,
    ) -> Result<Model> {
        if self.changes().is_empty() {
            return self.weights().cloned();
        }
        let first = sequences.take(AVERAGED_SEQUENCES).map(|tokens| tokens.map(Example::new));
        self.model_for(&first.collect::<Result<Vec<_>>>()?)
    }
}

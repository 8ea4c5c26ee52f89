//! The model under `--do`.

use anyhow::Result;
use residuum::{Corpus, Example, Model, analysis::changes::Instruction, report::PromptLabels};

use super::Context;
use crate::args::Prompt;

impl Context {
    /// The model that a command runs, with the changes of `--do`. Their means, and the marks of a
    /// lone prompt, are known only once the prompts are read, so ask for it after that.
    pub fn model(&self) -> Result<&Model> {
        if let Some(model) = self.on_prompts.get().or(self.changed.get()) {
            return Ok(model);
        }
        let model = self.unchanged_model()?;
        let mut targets = Vec::new();
        for instruction in self.standing_changes() {
            targets.extend(instruction.targets(model)?);
        }
        let model = model.under(targets)?;
        Ok(self.changed.get_or_init(|| model))
    }

    /// For a command that applies the changes of `--do` itself. The model then stays without them.
    pub fn take_changes(&self, prompt: &Prompt) -> Result<&[Instruction]> {
        self.changes_are_taken.set(true);
        if prompt.is_given() && self.global.changes.iter().any(|any| any.transcoders().is_some()) {
            self.put_changes_on(&self.lone_example(prompt)?);
        }
        Ok(self.changes())
    }

    /// Likewise for only the changes to a graph's nodes.
    pub fn take_changes_of_nodes(&self) -> impl Iterator<Item = &Instruction> {
        self.nodes_are_taken.set(true);
        self.global.changes.iter().filter(|change| !change.features().is_empty())
    }

    fn changes(&self) -> &[Instruction] {
        self.changes_on_prompt.get().unwrap_or(&self.global.changes)
    }

    fn put_changes_on(&self, example: &Example) {
        let on_prompt = |change: &Instruction| change.clone().on_prompt(&example.clean);
        self.changes_on_prompt.get_or_init(|| self.global.changes.iter().map(on_prompt).collect());
    }

    fn standing_changes(&self) -> Vec<&Instruction> {
        let is_taken = |change: &Instruction| {
            self.changes_are_taken.get()
                || self.nodes_are_taken.get() && !change.features().is_empty()
        };
        self.changes().iter().filter(|change| !is_taken(change)).collect()
    }

    /// Makes the changes ready for some prompts. The first that a command reads give the means.
    pub fn prepare_for(&self, task: &[Example]) -> Result<&Model> {
        if let Some(model) = self.on_prompts.get() {
            return Ok(model);
        }
        if let [example] = task {
            self.put_changes_on(example);
        }
        let model = self.model()?;
        // A method that runs less of the answers makes the check again.
        let longest_answer =
            |example: &Example| example.answers.iter().chain(&example.foils).map(Vec::len).max();
        for target in model.changes() {
            target.check_reaches(task, |example| longest_answer(example).unwrap_or(0))?;
        }
        let model = model.on_task(task)?;
        if self.global.html.is_some() {
            self.prompt_labels.get_or_init(|| PromptLabels::new(task, self.tokenizer().ok()));
        }
        Ok(self.on_prompts.get_or_init(|| model))
    }

    /// The same for a corpus.
    pub fn prepare_for_corpus(&self, corpus: &dyn Corpus) -> Result<()> {
        self.prepare_for_first(corpus.sequences())
    }

    /// The same for sentences that the library will tokenize itself.
    pub fn prepare_for_texts<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Result<()> {
        let tokenizer = self.tokenizer()?;
        self.prepare_for_first(texts.map(|text| tokenizer.encode(text, self.global.bos)))
    }

    /// The first sequences stand for all.
    fn prepare_for_first(
        &self,
        sequences: impl Iterator<Item = residuum::Result<Vec<u32>>>,
    ) -> Result<()> {
        const SEQUENCES: usize = 64;
        if self.standing_changes().is_empty() {
            return Ok(());
        }
        let first = sequences.take(SEQUENCES).map(|tokens| tokens.map(Example::new));
        self.prepare_for(&first.collect::<Result<Vec<_>, _>>()?).map(drop)
    }
}

//! A task's prompts, as token ids.

use std::{collections::BTreeMap, ops::Range};

use super::pairs::Shown;
use crate::{Error, Result};

/// One prompt of a task, with what a metric or a patch needs beside it. A task is a slice of these.
///
/// ```
/// let example = residuum::Example::new([5, 17, 42]).corrupt([6, 18, 42]).answer([8]).foil([9]);
/// assert_eq!(example.answers, [[8]]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Example {
    /// The prompt on which the model does the job.
    pub clean: Vec<u32>,
    /// A prompt on which it does not. [`pairs`](Self::pairs) says how their positions correspond.
    pub corrupt: Option<Vec<u32>>,
    /// The corrupt prompt as an example of its own, if it has marks that may lie elsewhere.
    pub marked_corrupt: Option<Box<Example>>,
    /// The right continuations, each as its tokens.
    pub answers: Vec<Vec<u32>>,
    /// The wrong continuations that the right ones are compared with.
    pub foils: Vec<Vec<u32>>,
    /// Named positions; negative ones count from the prompt's end.
    pub marks: BTreeMap<String, isize>,
    /// Named runs of tokens, such as a subject's. They serve wherever a mark does.
    pub spans: BTreeMap<String, Range<usize>>,
    /// The positions of a chat's last assistant turn, which are the mark `reply`. If the prompt leaves
    /// that turn open, they end at `usize::MAX`.
    pub reply: Option<Range<usize>>,
    /// The positions of the clean prompt's tokens that a chat template wrote, rising. No loss counts them.
    pub template: Vec<usize>,
    /// The template that the pair was made from.
    pub group: Option<String>,
    /// Where the example came from, such as `ioi.jsonl, line 3`. Errors quote it.
    pub origin: Option<String>,
    /// Its place in its task, by which a change [for each prompt](crate::Target::by_prompt) knows it.
    pub number: Option<usize>,
    pub(crate) shown: Option<Box<Shown>>,
}

impl Example {
    /// An example with only a clean prompt.
    pub fn new(clean: impl Into<Vec<u32>>) -> Self {
        Self { clean: clean.into(), ..Self::default() }
    }

    /// What errors call this example, given its index in the task.
    pub fn name(&self, index: usize) -> String {
        self.origin.clone().unwrap_or_else(|| format!("example {index}"))
    }

    /// Sets the corrupt prompt.
    #[must_use]
    pub fn corrupt(mut self, tokens: impl Into<Vec<u32>>) -> Self {
        self.corrupt = Some(tokens.into());
        self
    }

    /// Sets the corrupt prompt to another example's clean one, with its marks.
    #[must_use]
    pub fn marked_corrupt(mut self, other: Self) -> Self {
        self.corrupt = Some(other.clean.clone());
        self.marked_corrupt = Some(other.into());
        self
    }

    /// Sets its [`number`](#structfield.number).
    #[must_use]
    pub fn number(self, number: usize) -> Self {
        Self { number: Some(number), ..self }
    }

    /// Adds a right continuation.
    #[must_use]
    pub fn answer(mut self, tokens: impl Into<Vec<u32>>) -> Self {
        self.answers.push(tokens.into());
        self
    }

    /// Adds a wrong continuation.
    #[must_use]
    pub fn foil(mut self, tokens: impl Into<Vec<u32>>) -> Self {
        self.foils.push(tokens.into());
        self
    }

    /// Names some tokens in a row.
    #[must_use]
    pub fn span(mut self, name: &str, positions: Range<usize>) -> Self {
        self.spans.insert(name.into(), positions);
        self
    }

    /// Whether the clean prompt has a token at this position, which no chat template wrote.
    pub fn is_own(&self, position: usize) -> bool {
        position < self.clean.len() && self.template.binary_search(&position).is_err()
    }

    /// The tokens that follow the prompt when its longest answer or foil is scored.
    pub fn longest_continuation(&self) -> usize {
        let lengths = self.answers.iter().chain(&self.foils).map(Vec::len);
        lengths.max().unwrap_or(0).saturating_sub(1)
    }

    /// Refuses a task in which only some examples have answers, or foils. A figure that makes use of
    /// whichever an example has would then be the mean of two different ones.
    ///
    /// # Errors
    /// At the first example that lacks what another has.
    pub fn check_alike(task: &[Self]) -> Result<()> {
        for (index, key) in ["answer", "foil"].into_iter().enumerate() {
            let lacks = |example: &Self| [&example.answers, &example.foils][index].is_empty();
            if let Some(first) = task.iter().position(lacks).filter(|_| !task.iter().all(lacks)) {
                let name = task[first].name(first);
                return Err(Error::Input(format!(
                    "{name}: there is no `{key}`, though other rows have one"
                )));
            }
        }
        Ok(())
    }

    /// The corrupt prompt, if there is one that values can be taken from.
    pub(crate) fn checked_corrupt(&self) -> Result<&[u32]> {
        let problem = "there is no `corrupt` prompt, which only zero and mean do without";
        self.corrupt.as_deref().ok_or_else(|| Error::Input(problem.into()))
    }
}

//! What the methods that read a task's clean prompts share.

use crate::{At, Error, Example, Logits, Model, Place, Result, Run, error::ensure};

/// Does something for each example, and names the example in an error.
pub(super) fn for_each_example<T>(
    task: &[Example],
    mut each: impl FnMut(&Example) -> Result<T>,
) -> Result<Vec<T>> {
    ensure!(!task.is_empty(), "the task has no prompts");
    let named = |(index, example): (usize, &Example)| {
        each(example).map_err(|error| match error {
            Error::Input(problem) if task.len() > 1 || example.origin.is_some() => {
                Error::Input(format!("{}: {problem}", example.name(index)))
            }
            other => other,
        })
    };
    task.iter().enumerate().map(named).collect()
}

/// The tokens that are run for each example, so that all of some positions can be read: its clean
/// prompt, and then as much of its answer as they reach.
///
/// An answer of one token is predicted and not read, and none of a prompt's several answers is its
/// reply. So such a task is run without them, unless the positions say `generated`.
pub(super) fn texts(model: &Model, task: &[Example], places: &[&At]) -> Result<Vec<Vec<u32>>> {
    let has_replies = task.iter().all(|example| example.answers.len() <= 1)
        && task.iter().flat_map(|example| &example.answers).any(|one| one.len() > 1);
    let is_asked = places.iter().any(|at| at.names_generated());
    texts_with_answers_if(has_replies || is_asked, model, task, places)
}

/// [`texts`], for a caller that decides whether the positions may reach into the answers.
pub(super) fn texts_with_answers_if(
    runs_answers: bool,
    model: &Model,
    task: &[Example],
    places: &[&At],
) -> Result<Vec<Vec<u32>>> {
    let texts = for_each_example(task, |example| {
        let answer = example.answers.iter().filter(|_| runs_answers).max_by_key(|one| one.len());
        let mut tokens = [&example.clean[..], answer.map_or(&[][..], Vec::as_slice)].concat();
        let mut end = example.clean.len();
        for at in places {
            end = end.max(read_at(at, example, tokens.len())?.last().map_or(0, |last| last + 1));
        }
        ensure!(
            end == example.clean.len() || example.answers.len() == 1,
            "it has several answers, so the tokens after its prompt could be any of them; keep \
             one, or name only the prompt's positions, as `..generated` does"
        );
        tokens.truncate(end);
        model.check_tokens(&tokens).map(|()| tokens)
    })?;
    let after = texts.iter().zip(task).map(|(text, example)| text.len() - example.clean.len());
    let after = after.max().unwrap_or(0);
    model.changes().iter().try_for_each(|target| target.check_reaches(task, |_| after))?;
    Ok(texts)
}

/// The positions that are read in a text of `len` tokens. A range such as `-2..` is the end of the
/// prompt, and takes in an answer only beside `generated`.
fn read_at(at: &At, example: &Example, len: usize) -> Result<Vec<usize>> {
    let is_tail = |place: &Place| match place {
        Place::Range(Some(start), None) => matches!(**start, Place::Index(..0)),
        _ => false,
    };
    let ends_with_prompt =
        matches!(at, At::Places(places) if places.iter().any(is_tail)) && !at.names_generated();
    at.positions(example, if ends_with_prompt { example.clean.len() } else { len })
}

/// The positions that `at` stands for in each of some [`texts`]. Each has at least one.
pub(super) fn positions_in_each(
    task: &[Example],
    texts: &[Vec<u32>],
    at: &At,
) -> Result<Vec<Vec<usize>>> {
    let mut lengths = texts.iter().map(Vec::len);
    for_each_example(task, |example| {
        let len = lengths.next().unwrap_or(0);
        let positions = read_at(at, example, len)?;
        let hint = if at.names_generated() { "; it needs an `answer`" } else { "" };
        ensure!(!positions.is_empty(), "{at} holds none of the prompt's {len} positions{hint}");
        Ok(positions)
    })
}

/// A run of each of some [`texts`], which reports nothing yet.
pub(super) fn runs<'a>(
    task: &'a [Example],
    texts: &'a [Vec<u32>],
) -> impl Iterator<Item = Run<'a>> {
    let run = |(example, text): (_, &'a Vec<u32>)| Run::new(text).example(example);
    task.iter().zip(texts).map(run).map(|run| run.logits(Logits::None))
}

/// The range from the first of some rising positions to the last.
pub(super) fn covering(positions: &[usize]) -> std::ops::Range<usize> {
    positions.first().zip(positions.last()).map_or(0..0, |(&first, &last)| first..last + 1)
}

/// The mean of a figure over prompts and its standard error, without keeping each prompt's.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RunningMean {
    count: f64,
    pub mean: f64,
    /// The sum of squared distances from the mean, which Welford's method keeps without cancellation.
    squares: f64,
}

impl RunningMean {
    pub fn add(&mut self, value: f64) {
        self.count += 1.0;
        let distance = value - self.mean;
        self.mean += distance / self.count;
        self.squares += distance * (value - self.mean);
    }

    /// `None` unless there were at least two values.
    pub fn error(&self) -> Option<f64> {
        (self.count > 1.0).then(|| (self.squares / (self.count - 1.0) / self.count).sqrt())
    }

    pub fn figure(&self) -> crate::Figure {
        let mut figure = crate::Figure::new(self.mean, Vec::new());
        figure.error = self.error();
        figure
    }
}

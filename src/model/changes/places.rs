//! Positions, in terms that fit every prompt of a task.

use std::{fmt, ops::Range, str::FromStr};

use super::example::Example;
use crate::{Error, Result, error::ensure};

/// The positions of each prompt that are changed or measured.
///
/// It parses from `all`, or from a list of [places](Place) such as `0,-1,S2,3..7`, which `except:`
/// may precede.
///
/// ```
/// use residuum::{At, Example};
///
/// let at: At = "except:0,-1".parse()?;
/// assert_eq!(at.positions(&Example::new([5, 17, 42, 8]), 4)?, [1, 2]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum At {
    /// Every position.
    #[default]
    All,
    /// These positions.
    Places(Vec<Place>),
    /// Every position but these.
    Except(Vec<Place>),
}

/// One position of each prompt, or several in a row.
///
/// ```
/// use residuum::{Example, Place};
///
/// let example = Example::new([5, 17, 42, 8, 9]).span("subject", 1..3);
/// let positions = |text: &str| text.parse::<Place>()?.positions(&example, 7);
/// assert_eq!(positions("subject")?, 1..3);
/// assert_eq!(positions("subject.last..-1")?, 2..4);
/// assert_eq!(positions("generated")?, 5..7);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Place {
    /// Counted from 0, or from the prompt's end if negative. `last` parses as −1.
    Index(isize),
    /// Named in each example's `marks` or `spans`. `NAME.first` and `NAME.last` are its ends, and
    /// `NAME+1` and `NAME.last-2` lie so many positions from it. A chat also has the mark `reply`.
    Mark(String),
    /// From where one place begins up to where another does, cut at the ends of the text. Without
    /// an end, it goes on through any tokens after the prompt.
    Range(Option<Box<Place>>, Option<Box<Place>>),
    /// The tokens after the prompt: those that are generated, or those of an answer that is scored.
    Generated,
}

impl At {
    /// Each prompt's own last token.
    pub fn last() -> Self {
        Self::index(-1)
    }

    /// One position: counted from 0, or from the prompt's end if negative.
    pub fn index(position: isize) -> Self {
        Self::Places(vec![Place::Index(position)])
    }

    /// The positions in a text of `len` tokens that begins with an example's prompt, rising and
    /// each once.
    ///
    /// # Errors
    /// If the text has no such position, or the example no such mark.
    pub fn positions(&self, example: &Example, len: usize) -> Result<Vec<usize>> {
        let (Self::Places(places) | Self::Except(places)) = self else {
            return Ok((0..len).collect());
        };
        let mut positions = Vec::new();
        for place in places {
            positions.extend(place.positions(example, len)?);
        }
        positions.sort_unstable();
        positions.dedup();
        if matches!(self, Self::Except(_)) {
            return Ok((0..len).filter(|any| positions.binary_search(any).is_err()).collect());
        }
        Ok(positions)
    }

    /// Whether it takes in the tokens after the prompt by their name: `generated`, or a chat's `reply`.
    pub fn names_generated(&self) -> bool {
        fn is_named(place: &Place) -> bool {
            match place {
                Place::Range(start, _) => start.as_deref().is_some_and(is_named),
                Place::Mark(name) => name.split(['.', '+', '-']).next() == Some(REPLY),
                place => *place == Place::Generated,
            }
        }
        matches!(self, Self::Places(places) if places.iter().any(is_named))
    }

    /// Refuses places that hold no position in any example, as a range past every prompt's end
    /// does. `tokens_after` says how many tokens follow an example's prompt.
    ///
    /// # Errors
    /// If they hold none, or as for [`positions`](Self::positions).
    pub fn check_reaches(
        &self,
        task: &[Example],
        tokens_after: impl Fn(&Example) -> usize,
    ) -> Result<()> {
        let (Self::Places(places) | Self::Except(places)) = self else { return Ok(()) };
        for example in task {
            let len = example.clean.len() + tokens_after(example);
            if places.is_empty() || !self.positions(example, len)?.is_empty() {
                return Ok(());
            }
        }
        let hint = match self {
            Self::Except(_) => "it leaves out every one",
            _ if self.names_generated() => "nothing is generated here",
            _ => "a range leaves out its end",
        };
        ensure!(task.is_empty(), "{self} holds no position of any prompt; {hint}");
        Ok(())
    }

    /// Takes these places for queries, and refuses keys that come after all of them in every
    /// example. No query attends to those, so the two were probably swapped.
    ///
    /// # Errors
    /// If they all do, or as for [`check_reaches`](Self::check_reaches).
    pub fn check_sees(
        &self,
        keys: &Self,
        task: &[Example],
        tokens_after: impl Fn(&Example) -> usize,
    ) -> Result<()> {
        self.check_reaches(task, &tokens_after)?;
        keys.check_reaches(task, &tokens_after)?;
        for example in task {
            let len = example.clean.len() + tokens_after(example);
            let last_query = self.positions(example, len)?.into_iter().max();
            let first_key = keys.positions(example, len)?.into_iter().min();
            if first_key.is_some() && first_key <= last_query {
                return Ok(());
            }
        }
        ensure!(
            task.is_empty(),
            "the keys {keys} come after the queries {self}, and a query attends only backward; \
             are the two swapped?"
        );
        Ok(())
    }
}

impl Place {
    /// The positions in a text of `len` tokens that begins with an example's prompt.
    ///
    /// # Errors
    /// If the text has no such position, or the example no such mark.
    pub fn positions(&self, example: &Example, len: usize) -> Result<Range<usize>> {
        let prompt_len = example.clean.len();
        match self {
            Self::Index(index) => resolve_position(*index, prompt_len, len).map(|one| one..one + 1),
            Self::Mark(name) => marked(example, name, len),
            // A task may have used this word for a mark of its own.
            Self::Generated => Ok(marked(example, GENERATED, len).unwrap_or(prompt_len..len)),
            Self::Range(start, end) => {
                let bound = |place: &Option<Box<Self>>, open: usize| match place.as_deref() {
                    None => Ok(open),
                    Some(Self::Index(index)) => Ok(absolute(*index, prompt_len).unwrap_or(0)),
                    Some(place) => place.positions(example, len).map(|range| range.start),
                };
                Ok(bound(start, 0)?.min(len)..bound(end, len)?.min(len))
            }
        }
    }
}

const GENERATED: &str = "generated";
const REPLY: &str = "reply";

/// The positions of a mark, of one of its ends, or at an offset from either, in a text of `len` tokens.
fn marked(example: &Example, name: &str, len: usize) -> Result<Range<usize>> {
    let prompt_len = example.clean.len();
    if let Some(&position) = example.marks.get(name) {
        return resolve_position(position, prompt_len, prompt_len).map(|one| one..one + 1);
    }
    if let Some(span) = example.spans.get(name) {
        ensure!(
            !span.is_empty() && span.end <= prompt_len,
            "the mark {name:?} covers {span:?}, which is not among {prompt_len} tokens"
        );
        return Ok(span.clone());
    }
    if let Some(reply) = example.reply.as_ref().filter(|_| name == REPLY) {
        return Ok(reply.start.min(len)..reply.end.min(len));
    }
    let own = example.marks.keys().chain(example.spans.keys()).map(String::as_str);
    let known = Vec::from_iter(own.chain(example.reply.as_ref().map(|_| REPLY)));
    let is_known = |name: &str| known.contains(&name);
    // The task's own names came first, since auto-circuit has such names as `S1+1`.
    if let Some((base, offset)) = name.rfind(['+', '-']).map(|sign| name.split_at(sign))
        && let Ok(offset) = offset.parse::<isize>()
        && (is_known(base)
            || base
                .rsplit_once('.')
                .is_some_and(|(whole, end)| is_known(whole) && ["first", "last"].contains(&end)))
    {
        // A reply's first token may be still to come, and a position before it is there all the same.
        let ahead = if base.ends_with(".first") { offset.unsigned_abs() } else { 0 };
        let span = marked(example, base, len.saturating_add(ahead))?;
        let [start, end] = [span.start, span.end].map(|end| end.checked_add_signed(offset));
        // A reply may still be growing, so what lies past the text is left for later.
        let may_grow =
            base.starts_with(REPLY) && example.reply.as_ref().is_some_and(|it| it.end > len);
        let moved = start.zip(end).filter(|&(_, end)| may_grow || end <= len);
        let outside = || Error::Input(format!("{name} lies outside the {len} tokens"));
        return moved.map(|(start, end)| start.min(len)..end.min(len)).ok_or_else(outside);
    }
    let span_of = |whole| marked(example, whole, len);
    match name.rsplit_once('.').filter(|(whole, _)| is_known(whole)) {
        Some((whole, "first")) => {
            span_of(whole).map(|span| span.start..span.end.min(span.start + 1))
        }
        Some((whole, "last")) => {
            span_of(whole).map(|span| span.start.max(span.end.saturating_sub(1))..span.end)
        }
        _ => Err(Error::Input(format!("there is no mark {name:?}; the marks are {known:?}"))),
    }
}

/// A position counted from the start. A negative one counts from the end of the prompt.
pub(crate) fn absolute(position: isize, prompt_len: usize) -> Option<usize> {
    if position < 0 {
        prompt_len.checked_add_signed(position)
    } else {
        Some(position.unsigned_abs())
    }
}

/// A position counted from the start, in a run of `len` tokens.
pub(crate) fn resolve_position(position: isize, prompt_len: usize, len: usize) -> Result<usize> {
    absolute(position, prompt_len)
        .filter(|&position| position < len)
        .ok_or_else(|| Error::Input(format!("there is no position {position} among {len} tokens")))
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let single = |word: &str| {
            ensure!(
                !["", "all", "each"].contains(&word) && !word.contains(".."),
                "expected `all`, `last`, or positions, ranges and marks such as 0,-1,3..7,subject"
            );
            Ok(match word {
                "last" => Self::Index(-1),
                GENERATED => Self::Generated,
                _ => word.parse().map_or_else(|_| Self::Mark(word.into()), Self::Index),
            })
        };
        let bound = |word: &str| (!word.is_empty()).then(|| single(word).map(Box::new)).transpose();
        match text.split_once("..") {
            Some((start, end)) => Ok(Self::Range(bound(start.trim())?, bound(end.trim())?)),
            None => single(text.trim()),
        }
    }
}

impl FromStr for At {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim() == "all" {
            return Ok(Self::All);
        }
        let places = |list: &str| list.split(',').map(str::parse).collect::<Result<_>>();
        match text.trim().strip_prefix("except:") {
            Some(list) => places(list).map(Self::Except),
            None => places(text).map(Self::Places),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bound =
            |end: &Option<Box<Self>>| end.as_ref().map(|end| end.to_string()).unwrap_or_default();
        match self {
            Self::Index(index) => f.pad(&index.to_string()),
            Self::Mark(name) => f.pad(name),
            Self::Range(start, end) => f.pad(&format!("{}..{}", bound(start), bound(end))),
            Self::Generated => f.pad(GENERATED),
        }
    }
}

impl fmt::Display for At {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Places(places) | Self::Except(places)) = self else { return f.pad("all") };
        let prefix = if matches!(self, Self::Except(_)) { "except:" } else { "" };
        let words: Vec<String> = places.iter().map(Place::to_string).collect();
        f.pad(&format!("{prefix}{}", words.join(",")))
    }
}

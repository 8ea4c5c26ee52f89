//! Which position of a corrupt prompt stands for which of the clean one.

use std::{borrow::Cow, ops::Range};

use super::{
    example::Example,
    places::{At, Place},
};
use crate::{Error, Result, error::ensure};

impl Example {
    /// The positions `at` in the clean prompt, each with the position of the corrupt prompt that
    /// stands for it. Both prompts are followed by the same `after` tokens.
    ///
    /// A mark, an offset from one, or a position from the end is found in each prompt on its own. Any
    /// other position counts in the clean prompt. If the two differ in length, it has a counterpart
    /// only in the tokens that they start or end with in common, and a range leaves out the others.
    ///
    /// ```
    /// let example = residuum::Example::new([5, 17, 42]).corrupt([5, 18, 19, 42]);
    /// assert_eq!(example.pairs(&residuum::At::All, 0)?, [[0, 0], [2, 3]]);
    /// assert_eq!(example.pairs(&"-2".parse()?, 0)?, [[1, 2]]);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no corrupt prompt, either lacks a place, or a place has another length in each.
    pub fn pairs(&self, at: &At, after: usize) -> Result<Vec<[usize; 2]>> {
        Ok(self.pairs_and_left_out(at, after)?.0)
    }

    fn pairs_and_left_out(&self, at: &At, after: usize) -> Result<(Vec<[usize; 2]>, bool)> {
        let (corrupt, ends) = (self.of_corrupt()?, self.common_ends()?);
        let len = self.clean.len() + after;
        let (mut pairs, mut counted) = (Vec::new(), Vec::new());
        let At::Places(places) = at else {
            let all = at.positions(self, len)?;
            pairs.extend(all.iter().filter_map(|&own| Some([own, ends.counterpart(own)?])));
            let left_out = pairs.len() < all.len();
            return Ok((pairs, left_out));
        };
        for place in places {
            let own = place.positions(self, len)?;
            if counts_from_start(place) {
                // Its figure would pass for "no effect".
                ensure!(
                    !matches!(place, Place::Index(_)) || ends.counterpart(own.start).is_some(),
                    "position {place} lies where the two prompts differ in length, so it has no counterpart; \
                     name a mark, or a position from the end{}",
                    self.both_prompts()
                );
                counted.extend(own);
                continue;
            }
            let other =
                place.positions(&corrupt, corrupt.clean.len() + after).map_err(|error| {
                    let hint = "a task can say where a mark lies there, under `corrupt_marks`";
                    Error::Input(format!(
                        "in the corrupt prompt, {error}; {hint}{}",
                        self.both_prompts()
                    ))
                })?;
            ensure!(
                own.len() == other.len(),
                "{place} has {} of the clean prompt's tokens and {} of the corrupt one's; patch one \
                 end of it, as a mark's `.last` is{}",
                own.len(),
                other.len(),
                self.both_prompts()
            );
            pairs.extend(own.zip(other).map(<[usize; 2]>::from));
        }
        pairs.extend(counted.iter().filter_map(|&own| Some([own, ends.counterpart(own)?])));
        pairs.sort_by_key(|&[own, _]| own);
        pairs.dedup_by_key(|&mut [own, _]| own);
        let is_left_out = |own: &usize| pairs.binary_search_by_key(own, |pair| pair[0]).is_err();
        let left_out = counted.iter().any(is_left_out);
        Ok((pairs, left_out))
    }

    /// Whether each position of the clean prompt, and each of its marks, is the same in the corrupt one.
    pub(crate) fn is_aligned(&self) -> bool {
        let has_own_marks =
            |own: &Self| own.reply != self.reply || !own.marks.is_empty() || !own.spans.is_empty();
        self.corrupt.as_ref().is_none_or(|corrupt| corrupt.len() == self.clean.len())
            && !self.marked_corrupt.as_deref().is_some_and(has_own_marks)
    }

    /// The example that a run of the corrupt prompt is of. A mark that the task did not find there
    /// follows its tokens, if they have counterparts or are just those in which the prompts differ.
    pub(crate) fn of_corrupt(&self) -> Result<Cow<'_, Self>> {
        let (tokens, ends) = (self.checked_corrupt()?, self.common_ends()?);
        if self.is_aligned() {
            return Ok(Cow::Borrowed(self));
        }
        let marked = self.marked_corrupt.as_deref().filter(|own| own.clean == tokens);
        let mut other = marked.cloned().unwrap_or_else(|| Self::new(tokens));
        for name in self.marks.keys().chain(self.spans.keys()) {
            if other.marks.contains_key(name) || other.spans.contains_key(name) {
                continue;
            }
            if let Some(&from_end @ ..0) = self.marks.get(name) {
                other.marks.insert(name.clone(), from_end);
            } else if let Ok(span) = Place::Mark(name.clone()).positions(self, self.clean.len()) {
                other.spans.extend(ends.follow(span).map(|span| (name.clone(), span)));
            }
        }
        let Self { answers, foils, group, origin, number, .. } = self.clone();
        Ok(Cow::Owned(Self {
            corrupt: Some(tokens.into()),
            answers,
            foils,
            group,
            origin,
            number,
            ..other
        }))
    }

    pub(crate) fn common_ends(&self) -> Result<CommonEnds> {
        Ok(CommonEnds::of(&self.clean, self.checked_corrupt()?))
    }

    /// Refuses two prompts that differ in length, for a method that pairs all their positions.
    pub(crate) fn check_one_length(&self) -> Result<()> {
        let [clean, corrupt] = [&self.clean, self.checked_corrupt()?].map(<[u32]>::len);
        ensure!(
            clean == corrupt,
            "the clean prompt has {clean} tokens and the corrupt one {corrupt}, and they must have \
             the same length for edges, integrated gradients (--steps above 1), features, and means or divergences by position{}",
            self.both_prompts()
        );
        Ok(())
    }

    /// Lines for the end of a message.
    fn both_prompts(&self) -> String {
        let ids = || {
            [&self.clean, self.corrupt.as_ref().unwrap_or(&self.clean)]
                .map(|ids| format!("{ids:?}"))
        };
        let [clean, corrupt] = self.shown.as_ref().map_or_else(ids, |shown| shown.whole.clone());
        format!("\n  clean:   {clean}\n  corrupt: {corrupt}")
    }

    /// Refuses places that cannot be paired in some example, or that all lie where no patch changes
    /// anything. Logs a warning if positions are left out.
    pub(crate) fn check_pairs(task: &[Self], places: &[&At]) -> Result<()> {
        let (mut partial, mut is_idle) = (Vec::new(), !places.is_empty());
        for (index, example) in task.iter().enumerate() {
            if example.is_aligned() {
                is_idle = false;
                continue;
            }
            let (start, mut leaves_out) = (example.common_ends()?.start, false);
            for at in places {
                // One token after the prompt stands for any.
                let after = usize::from(at.names_generated());
                let (pairs, left_out) = example
                    .pairs_and_left_out(at, after)
                    .map_err(|error| Error::Input(format!("{}: {error}", example.name(index))))?;
                is_idle &= !pairs.iter().any(|&[own, other]| own >= start || own != other);
                leaves_out |= left_out;
            }
            partial.extend(leaves_out.then_some(index));
        }
        let Some(&first) = partial.first() else { return Ok(()) };
        let (example, name) = (&task[first], task[first].name(first));
        ensure!(
            !is_idle,
            "{name}: the two prompts differ in length, and where they differ these positions have no \
             counterparts; name a mark, or a position from the end{}",
            example.both_prompts()
        );
        let [clean, corrupt] = example.common_ends()?.middles();
        let tokens =
            example.shown.as_ref().map(|shown| format!(": {}", shown.middles.join(" against ")));
        log::warn!(
            "in {} of {} pairs the prompts differ in length, so only their common start and end are \
             aligned. In {name}, that leaves out positions {clean:?} of the clean prompt and \
             {corrupt:?} of the corrupt one{}",
            partial.len(),
            task.len(),
            tokens.unwrap_or_default()
        );
        Ok(())
    }
}

/// Two prompts of different lengths as text, the clean one first, for messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Shown {
    pub whole: [String; 2],
    /// The tokens between their common ends.
    pub middles: [String; 2],
}

fn counts_from_start(place: &Place) -> bool {
    match place {
        Place::Index(index) => *index >= 0,
        Place::Range(start, end) => {
            start.as_deref().is_none_or(counts_from_start)
                || end.as_deref().is_some_and(counts_from_start)
        }
        Place::Mark(_) | Place::Generated => false,
    }
}

/// How many tokens two prompts start and end with in common. No token counts for both.
pub(crate) struct CommonEnds {
    start: usize,
    end: usize,
    lengths: [usize; 2],
}

impl CommonEnds {
    fn of(clean: &[u32], corrupt: &[u32]) -> Self {
        let start = clean.iter().zip(corrupt).take_while(|(a, b)| a == b).count();
        let ends = clean[start..].iter().rev().zip(corrupt[start..].iter().rev());
        Self {
            start,
            end: ends.take_while(|(a, b)| a == b).count(),
            lengths: [clean.len(), corrupt.len()],
        }
    }

    pub fn middles(&self) -> [Range<usize>; 2] {
        self.lengths.map(|len| self.start..len - self.end)
    }

    fn counterpart(&self, position: usize) -> Option<usize> {
        let [clean, corrupt] = self.middles();
        match position {
            _ if position < clean.start || clean.end == corrupt.end => Some(position),
            _ => Some(position.checked_sub(clean.end)? + corrupt.end),
        }
    }

    fn follow(&self, span: Range<usize>) -> Option<Range<usize>> {
        let [clean, corrupt] = self.middles();
        let start =
            self.counterpart(span.start).or((span.start == clean.start).then_some(corrupt.start))?;
        let last = self.counterpart(span.end - 1).map(|last| last + 1);
        let end = last.or((span.end == clean.end).then_some(corrupt.end))?;
        (start < end).then_some(start..end)
    }
}

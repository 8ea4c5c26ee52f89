//! The places in a corpus where a neuron or a feature is most active.

use std::collections::BTreeMap;

use crate::{Error, Result};

/// Tokens that are kept before a peak, and after it.
const AROUND: (usize, usize) = (14, 5);

/// A stretch of one sequence.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Context {
    /// The tokens.
    pub tokens: Vec<u32>,
    /// The activation at each.
    pub values: Vec<f32>,
    /// Which of them has the sequence's highest.
    pub peak: usize,
}

/// What a corpus does to one neuron or feature. Each sequence's first position is left out: its
/// stream is many times larger than any other's.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Triggers {
    /// The strongest contexts, strongest first, and at most one from a sequence.
    pub contexts: Vec<Context>,
    /// The positions that were seen.
    pub positions: u64,
    /// For each quarter of an octave, by the bits of its lower edge: the activations that fell in it.
    bins: BTreeMap<u32, u64>,
}

impl Triggers {
    /// The positive activations in bins, four to a doubling: each one's lower edge and its count.
    pub fn histogram(&self) -> Vec<(f32, u64)> {
        let (first, last) = (self.bins.keys().next(), self.bins.keys().next_back());
        let bins = first.zip(last).into_iter().flat_map(|(&first, &last)| first..=last);
        bins.map(|bin| (f32::from_bits(bin << 21), self.bins.get(&bin).copied().unwrap_or(0)))
            .collect()
    }

    /// Takes a sequence with the activation at each token, and keeps `count` contexts.
    pub(super) fn see(&mut self, tokens: &[u32], values: &[f32], count: usize) -> Result<()> {
        if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite("an activation".into()));
        }
        self.positions += values.len() as u64 - 1;
        for value in values[1..].iter().filter(|&&value| value > 0.0) {
            *self.bins.entry(value.to_bits() >> 21).or_default() += 1;
        }
        let peak =
            (1..values.len()).reduce(|best, at| if values[at] > values[best] { at } else { best });
        let Some(peak) = peak.filter(|&peak| values[peak] != 0.0) else { return Ok(()) };
        let place = self.contexts.partition_point(|known| known.values[known.peak] >= values[peak]);
        if place < count {
            let kept = peak.saturating_sub(AROUND.0).max(1)..tokens.len().min(peak + 1 + AROUND.1);
            let (tokens, values) = (tokens[kept.clone()].to_vec(), values[kept.clone()].to_vec());
            self.contexts.insert(place, Context { tokens, values, peak: peak - kept.start });
            self.contexts.truncate(count);
        }
        Ok(())
    }
}

//! Ranking logits, and choosing a token from them.

use crate::{Error, Result, error::ensure, kernels::Kernels, random::Random};

/// The `count` tokens with the highest logits, best first, each with its logit. Of equal ones, the
/// lower id comes first.
///
/// # Errors
/// If any logit is NaN or infinite: there is then no honest ranking.
pub fn top_tokens(logits: &[f32], count: usize) -> Result<Vec<(u32, f32)>> {
    if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
        return Err(Error::NotFinite("a logit".into()));
    }
    let tokens = (0..).zip(logits.iter().copied());
    if count == 1 {
        return Ok(tokens
            .reduce(|best, next| if next.1 > best.1 { next } else { best })
            .into_iter()
            .collect());
    }
    // Whole numbers sort several times as fast as pairs do. The upper half of one falls as the logit
    // rises, and the lower half is the id. Adding zero makes −0 and 0 equal.
    let key = |(id, logit): (u32, f32)| {
        let bits = (logit + 0.0).to_bits();
        let falling = if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits };
        u64::from(falling) << 32 | u64::from(id)
    };
    let mut keys: Vec<u64> = tokens.map(key).collect();
    if count < keys.len() {
        keys.select_nth_unstable(count);
        keys.truncate(count);
    }
    keys.sort_unstable();
    Ok(keys.iter().map(|&key| (key as u32, logits[key as u32 as usize])).collect())
}

/// How [`Model::generate`](crate::Model::generate) chooses each token. A seed gives the same text
/// on every machine.
///
/// ```
/// let nucleus = residuum::Sampling::random(0.8, 42).top_p(0.95);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f64,
    seed: u64,
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self::random(0.0, 0)
    }

    /// Draws from `softmax(logits / temperature)`. A temperature of 0 is greedy.
    pub fn random(temperature: f32, seed: u64) -> Self {
        Self { temperature, top_k: usize::MAX, top_p: 1.0, seed }
    }

    /// Draws only among the `top_k` likeliest tokens.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws only among the fewest of those whose share of the probability reaches `top_p`.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature is {temperature}; expected 0 or more"
        );
        ensure!(top_k > 0, "top-k is 0; expected at least 1");
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            "top-p is {top_p}; expected more than 0 and at most 1"
        );
        Ok(())
    }

    /// The random numbers that this sampling's seed gives.
    pub fn draws(&self) -> Random {
        Random::new(self.seed)
    }

    /// Draws one token, for a loop of your own. With [`draws`](Self::draws) kept from step to step,
    /// the tokens are those of [`Model::generate`](crate::Model::generate).
    ///
    /// # Errors
    /// If a setting is out of range, or the logits are none or not finite.
    pub fn choose(&self, kernels: &Kernels, logits: &[f32], random: &mut Random) -> Result<u32> {
        self.check()?;
        ensure!(!logits.is_empty(), "there are no logits to choose from");
        let ranked = top_tokens(logits, if self.temperature == 0.0 { 1 } else { self.top_k })?;
        if let [(only, _)] = ranked[..] {
            return Ok(only);
        }
        let scaled: Vec<f32> =
            ranked.iter().map(|(_, logit)| (logit - ranked[0].1) / self.temperature).collect();
        let mut total = 0.0;
        let running = kernels.distribution(&scaled).1.into_iter().map(|weight| {
            total += f64::from(weight);
            total
        });
        let running: Vec<f64> = running.collect();
        let last = running.partition_point(|&sum| sum < self.top_p * total);
        let draw = random.uniform() * running[last];
        Ok(ranked[running[..last].partition_point(|&sum| sum <= draw)].0)
    }
}

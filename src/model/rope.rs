//! The frequencies of a rotary position embedding.

use std::f64::consts::TAU;

use crate::kernels::Rotary;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    pub theta: f64,
    /// How many of a head's dimensions are turned; an even number.
    pub dims: usize,
    pub scaling: Scaling,
    /// What the turned dimensions are multiplied by: the *attention factor* of YaRN and LongRoPE.
    pub amplitude: f64,
    /// Whether a pair is two neighbours, rather than one dimension from each half.
    pub interleaved: bool,
}

/// How the waves are slowed, so that the context can be longer than it was in training.
#[derive(Clone, Debug)]
pub(crate) enum Scaling {
    None,
    /// Every wave by one factor.
    Linear {
        factor: f64,
    },
    /// The long waves by `factor`, and the short ones not at all. The blend runs from `low` to
    /// `high` waves in the original context.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
    /// Likewise, but the blend runs over the pairs of dimensions, from `first` to `last`.
    Yarn {
        factor: f64,
        first: f64,
        last: f64,
    },
    /// The first `pairs` by `factor`, while the others do not turn at all.
    First {
        pairs: usize,
        factor: f64,
    },
    /// Each pair by a factor of its own, as LongRoPE has it.
    EachPair {
        factors: Vec<f64>,
    },
}

impl Rope {
    pub fn plain(theta: f64, dims: usize) -> Self {
        Self { theta, dims, scaling: Scaling::None, amplitude: 1.0, interleaved: false }
    }

    /// Radians per position, for each pair of dimensions.
    pub fn frequencies(&self) -> Vec<f64> {
        let of_pair = |pair: usize| {
            let frequency = Rotary::frequency(self.theta, self.dims, pair);
            let blend = |kept: f64, factor: f64| {
                let kept = kept.clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            match self.scaling {
                Scaling::None => frequency,
                Scaling::Linear { factor } => frequency / factor,
                Scaling::Llama3 { factor, low, high, original_context } => {
                    blend((original_context * frequency / TAU - low) / (high - low), factor)
                }
                Scaling::Yarn { factor, first, last } => {
                    blend((last - pair as f64) / (last - first), factor)
                }
                Scaling::First { pairs, .. } if pair >= pairs => 0.0,
                Scaling::First { factor, .. } => frequency / factor,
                Scaling::EachPair { ref factors } => frequency / factors[pair],
            }
        };
        (0..self.dims / 2).map(of_pair).collect()
    }
}

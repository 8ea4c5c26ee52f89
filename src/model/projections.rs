//! The weights of one feed-forward network: a dense MLP, or one expert.

use std::ops::Range;

use super::linear::Linear;

/// `(activation(x · input) ⊙ (x · linear)) · output`. Only a gated MLP has `linear`.
#[derive(Clone, Debug)]
pub(crate) struct Projections {
    pub input: Linear,
    pub linear: Option<Linear>,
    pub output: Linear,
}

impl Projections {
    /// Where one of some networks lies in a row of all their neurons. Only the last may have another
    /// width than the first.
    pub fn neurons_among(all: &[Self], index: usize) -> Range<usize> {
        let start = index * all[0].output.shape.inputs;
        start..start + all[index].output.shape.inputs
    }

    /// An expert's `linear`.
    pub fn gate(&self) -> &Linear {
        self.linear.as_ref().expect("every family's experts are gated")
    }
}

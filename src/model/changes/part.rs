//! Which columns of a site a change applies to.

use std::ops::Range;

use crate::model::{dims::Dims, site::Site};

/// Some columns of a site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    Whole,
    Head(usize),
    Neuron(usize),
}

impl Part {
    /// Where this part lies in a row of any site but scores or a pattern.
    pub fn columns(self, site: Site, dims: &Dims) -> Range<usize> {
        match self {
            Self::Whole => 0..site.width(dims, 0),
            Self::Head(head) => site.columns(dims, head),
            Self::Neuron(neuron) => neuron..neuron + 1,
        }
    }

    pub fn covers_head(self, head: usize) -> bool {
        self == Self::Whole || self == Self::Head(head)
    }
}

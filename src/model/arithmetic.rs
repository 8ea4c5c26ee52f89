//! The choice of arithmetic for the projections of resumed runs.

use std::fmt;

use super::{dims::Dims, site::SiteKind};

/// How a run that resumes from a trace computes its projections. Norms, attention and activation
/// functions are always `f32`, and so is every trace.
///
/// In int8, only the *change* of a projection's input is multiplied, and the result is added to the
/// trace's output. That is an approximation, whose error is in proportion to the change. Nothing
/// checks it here; [`Fast`](crate::Fast) does.
///
/// ```
/// use residuum::{Intervention, Model, Run, SiteKind, experiments::Arithmetic};
///
/// # let exact = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let model = exact.with_arithmetic(Arithmetic::Int8);
/// let trace = model.trace(&[5, 17, 42])?;
/// let run = Run::resume(&trace).with(Intervention::zero(SiteKind::Z.at(0)).head(1));
/// let error = model.run(run.clone())?.logits()[0][0] - exact.run(run)?.logits()[0][0];
/// assert!(error.abs() < 0.1);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Arithmetic {
    /// Every projection's change in int8.
    Int8,
    /// The MLPs' in int8, and attention's projections in `f32`. It is for models whose attention
    /// scores are so large that a small error in a query moves the pattern.
    Int8Mlp,
    /// Everything in `f32`, with the bits of a full pass.
    #[default]
    F32,
}

impl Arithmetic {
    /// Whether the projection that fills a kind of site is computed in int8.
    pub(crate) fn rounds(self, product: SiteKind) -> bool {
        match self {
            Self::Int8 => true,
            Self::Int8Mlp => product > SiteKind::MlpIn,
            Self::F32 => false,
        }
    }

    /// The next more exact arithmetic in a model of this shape.
    pub(crate) fn wider(self, dims: &Dims) -> Self {
        match self {
            Self::Int8 if dims.d_mlp > 0 => Self::Int8Mlp,
            Self::Int8 | Self::Int8Mlp | Self::F32 => Self::F32,
        }
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::Int8Mlp => "int8-mlp",
            Self::F32 => "f32",
        })
    }
}

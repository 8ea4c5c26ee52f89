//! The choice of arithmetic for the projections of resumed runs.

use std::fmt;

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
    /// Everything in `f32`, with the bits of a full pass.
    #[default]
    F32,
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::F32 => "f32",
        })
    }
}

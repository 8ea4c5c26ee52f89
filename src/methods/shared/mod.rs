//! Parameters and views that several methods have.

mod changes;
pub(super) mod circuit;
mod circuit_view;
pub(super) mod grid;
mod head;
pub(super) mod ranked;

pub use self::{
    changes::Changing,
    circuit::{CircuitFiles, Effort},
    circuit_view::CircuitReport,
    head::HeadChoice,
};
pub(super) mod mib;

//! A transformer as the engine sees it, whatever its family.
//!
//! A layer is described in two places only: [`Block`] says which weights it has, and the table in
//! `site.rs` says which site feeds which.

mod arithmetic;
mod attention;
mod block;
mod budget;
mod cancel;
mod changes;
mod description;
mod dims;
mod experts;
#[cfg(feature = "analysis")]
mod fingerprint;
mod folded;
mod ledger;
mod linear;
mod mlp;
mod other;
mod overlay;
mod planner;
mod ple;
mod projections;
mod rope;
mod scratch;
mod site;
mod sites_of_model;
mod transformer;
mod ungrouped;
mod warnings;

pub use arithmetic::Arithmetic;
pub use attention::{Attention, Qkv};
pub(crate) use attention::{DeltaNet, Gate, Reader, Rotation};
pub use block::Block;
pub use cancel::Cancel;
#[cfg(feature = "text")]
pub(crate) use changes::Shown;
pub use changes::{At, Example, Indices, Place, Selection, Subspace, Target, Verb};
pub(crate) use changes::{Part, Standing, absolute, resolve_position};
pub(crate) use dims::DeltaKeys;
pub use dims::Dims;
pub(crate) use experts::{Branch, Clamp, Experts, Router, Shared};
pub use ledger::Reservation;
pub use linear::Linear;
pub(crate) use linear::{Bytes, LowRank};
pub use mlp::Mlp;
pub(crate) use mlp::Network;
pub use planner::Purpose;
pub(crate) use ple::PerLayerEmbedding;
pub(crate) use projections::Projections;
pub(crate) use rope::{Rope, Scaling};
pub(crate) use scratch::Borrowed;
pub(crate) use site::{Kept, Kinds};
pub use site::{Site, SiteKind};
pub use transformer::Model;
pub(crate) use transformer::{Parts, SpecialTokens};
pub use warnings::Warnings;

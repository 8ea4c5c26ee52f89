//! The library, through its public interface, on small models. Nothing here needs a network.

#[path = "../common/mod.rs"]
mod common;

mod changes;
mod checkpoints;
mod cone;
mod experiments;
mod generation;
mod properties;
mod refusals;
mod same_bits;

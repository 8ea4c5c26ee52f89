//! The library, through its public interface, on small models. Nothing here needs a network.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/precise.rs"]
mod precise;

mod checkpoints;
mod cone;
mod exact;
mod experiments;
mod families;
mod fast;
mod generation;
mod gradients;
mod pickles;
mod properties;
mod refusals;
mod repos;
mod same_bits;
mod sites;
mod traces;
mod verification;

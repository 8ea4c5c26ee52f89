//! The library, through its public interface, on small models. Nothing here needs a network.

#[path = "../../examples/chat.rs"]
#[expect(dead_code, reason = "the example's `main`")]
mod chat;
#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/layer.rs"]
mod layer;
#[path = "../common/precise.rs"]
mod precise;

mod checkpoints;
mod cone;
mod exact;
mod experiments;
mod families;
mod fast;
mod generation;
mod gguf;
mod gradients;
mod other_models;
mod pickles;
mod properties;
mod refusals;
mod repos;
mod same_bits;
mod sequences;
mod sites;
mod traces;
mod unlike_layers;
mod verdicts;
mod verification;

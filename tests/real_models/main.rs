//! Published models against transformers in `f64`, and against published results. These tests
//! download about 1 GB:
//!
//!     cargo test --test real_models -- --ignored --nocapture
//!
//! A test fails without its model. One that needs another than GPT-2 small has that model in its
//! name, by which `scripts/served_models.sh` leaves it out where a mirror refuses the model.
#![cfg(all(feature = "hub", feature = "analysis"))]

#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/induction.rs"]
#[expect(dead_code, reason = "the example's `main`")]
mod induction;
#[path = "../../examples/ioi.rs"]
#[expect(dead_code, reason = "the example's `main`")]
mod ioi;

mod defaults;
mod engine;
mod graphs;
mod inputs;
mod methods;
mod published;
mod speed;

use residuum::{Model, Repo, text::Tokenizer};

/// Each model's id, its folder of `tests/reference`, and its tolerances for logits and for cells.
const MODELS: [(&str, &str, f64, f64); 3] = [
    ("openai-community/gpt2", "gpt2", 5e-4, 1e-4),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m", 5e-4, 1e-4),
    ("EleutherAI/pythia-70m", "pythia-70m", 3e-2, 2e-2),
];

fn open(id: &str) -> (Model, Tokenizer) {
    let repo = Repo::open(id).unwrap();
    (Model::from_repo(&repo).unwrap(), Tokenizer::load(&repo).unwrap())
}

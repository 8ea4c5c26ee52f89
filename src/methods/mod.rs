//! Each method, once: a request, a function that runs it in a [`Workspace`](crate::workspace::Workspace),
//! and an [`Outcome`](crate::report::Outcome). The shell's commands and Python's calls are both made
//! from these.
//!
//! ```
//! use residuum::methods::{Method, loss::LossRequest};
//! use residuum::workspace::Workspace;
//!
//! let workspace = Workspace::load("tests/reference/tiny/gpt2-relu")?;
//! let mut request = LossRequest::default();
//! request.prompts.one.tokens = vec![5, 17, 42];
//!
//! let outcome = request.run(&workspace)?;
//! assert_eq!(outcome.to_json()["loss"].as_array().map(Vec::len), Some(2));
//! assert!(outcome.view.to_csv().starts_with("position,token,loss\n"));
//! # Ok::<(), residuum::Error>(())
//! ```
//!
//! The mathematics that several methods or other programs use is in [`analysis`](crate::analysis).
//! `docs/architecture.md` says how to add a method.

// A method needs only its line here.
pub mod activations;
pub mod attention;
pub mod attribute;
pub mod bigram;
pub mod compose;
pub mod direction;
pub mod discover;
pub mod edit;
pub mod eval;
pub mod generate;
pub mod graph;
pub mod heads;
pub mod info;
pub mod intervene;
pub mod jacobian;
pub mod judge;
pub mod lens;
pub mod logits;
pub mod loss;
pub mod merge;
pub mod neuron;
pub mod ov;
pub mod paths;
pub mod probe;
pub mod qk;
pub mod sae;
pub mod sweep;
pub mod task;
pub mod trace;
pub mod trigrams;
pub mod verify;

mod call;
mod command;
mod places;
pub mod shared;

pub use self::{
    call::{Call, Forms},
    command::{Command, Method, Question, commands, shared_parameters, takes},
};

/// What nearly every method's file uses.
mod prelude {
    pub(super) use serde_json::{Value, json};

    pub(super) use super::{command::method, takes::*};
    pub(super) use crate::{
        At, Error, Result,
        error::ensure,
        report::{Field, Figures, Outcome, View, tokens::*, words::*},
        request::*,
        text::Tokenizer,
        workspace::*,
    };
}

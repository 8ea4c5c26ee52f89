//! Take transformers apart on a CPU.
//!
//! A transformer's residual stream is a sum: the embedding, plus what each head and MLP adds. This
//! crate runs a prompt once, keeps the terms, and answers "what if this one were different?" by
//! recomputing only what the change can reach. The answer has the same bits as a full pass, on
//! every CPU and with any number of threads.
//!
//! ```
//! use residuum::{Intervention, Model, Run, SiteKind};
//!
//! # let folder = "tests/reference/tiny/gpt2-relu";
//! let model = Model::load(folder)?; // or an id, such as "openai-community/gpt2"
//! let trace = model.trace(&[5, 17, 42, 8])?;
//! let ablation = Intervention::zero(SiteKind::Z.at(1)).head(3).at([-1]);
//!
//! let changed = model.run(Run::resume(&trace).with(ablation.clone()))?;
//! let in_full = model.run(Run::new(trace.tokens()).with(ablation))?;
//! assert_eq!(changed.logits(), in_full.logits());
//! assert_eq!((changed.work().rows, in_full.work().rows), (1, 8));
//! # Ok::<(), residuum::Error>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | open a checkpoint, or make a model in memory | [`Model::load`], [`Model::read`], [`Model::from_tensors`] |
//! | read activations and the terms of the sum | [`Trace`], [`Site`], [`Term`] |
//! | change a pass | [`Intervention`], [`Run`] |
//! | hold some changes in every run of any method | [`Model::under`], [`Target`], [`At`] |
//! | measure changes over a task, or sweep them | [`Experiment`], [`experiments`] |
//! | measure them faster and approximately, with a check | [`Fast`], [`Arithmetic`] |
//! | generate text under changes | [`Model::generate`], [`Model::generate_all`] |
//! | continue, cut and fork many texts | [`Sequence`], [`Model::step`] |
//! | measure something of your own | [`CustomMetric`], [`Experiment::measure_with`], [`Model::run_each`] |
//! | take gradients | [`Model::gradients`], [`Model::backward`], [`gradients`] |
//! | read the weights | [`Model::block`], [`weights`] |
//! | patch single edges | [`edges`] |
//! | bound memory, or stop early | [`Keep`], [`Model::with_memory`], [`Cancel`] |
//! | attribute, find circuits, edit facts, probe | the module `analysis` |
//! | do all that a command does | the modules `methods` and `workspace` |
//! | show a result as a page, or as CSV | the module `report` |
//! | check another implementation | [`mod@reference`] |
//! | run the products, attention and norms on your own slices | [`kernels`] |
//! | write a method of your own | `examples/tuned_lens.rs`, [`random`], [`config`], the modules `tensors` and `files` |
//!
//! Work runs in the current rayon pool, so `pool.install(|| model.logits(&tokens))` uses yours.
//! Without default features the crate takes token ids and gives slices; `text` adds the tokenizer
//! and task files, `hub` downloads, `analysis` the methods, and `svg` their pictures without a browser.

// Some of the core's code is reached only through `files`, `tensors` and `text`, which are optional.
#![cfg_attr(not(feature = "analysis"), allow(dead_code))]

#[cfg(feature = "analysis")]
pub mod analysis;
mod checkpoint;
pub mod config;
mod engine;
mod error;
#[cfg(feature = "analysis")]
pub mod files;
pub mod kernels;
pub mod limits;
mod macros;
#[cfg(feature = "analysis")]
pub mod methods;
mod model;
pub mod random;
mod read;
pub mod reference;
#[cfg(feature = "analysis")]
pub mod report;
#[cfg(feature = "analysis")]
pub mod request;
#[cfg(feature = "analysis")]
pub mod tensors;
#[cfg(feature = "text")]
pub mod text;
#[cfg(feature = "analysis")]
pub mod workspace;

pub use checkpoint::Repo;
pub use engine::{
    Activations, Corpus, Experiment, Fast, Figure, Generated, Generation, Hook, Intervention, Keep,
    Logits, Measurements, Metric, Output, Run, Sampling, Sequence, Source, Sweep, Term, Trace,
    top_tokens,
};
pub use error::{Error, Result};
pub use model::{At, Dims, Example, Model, Place, Site, SiteKind, Target};

// The root has only what most programs need, but inside the crate all of these are in common use.
#[cfg(feature = "analysis")]
use self::gradients::*;
use self::{control::*, experiments::*, targets::*};

/// Stopping work, and counting its memory, its rows and its warnings.
pub mod control {
    pub use crate::{
        engine::Work,
        model::{Cancel, Purpose, Reservation, Warnings},
    };
}

/// The parts of an [`Experiment`]: grids of cells, metrics of your own, and what [`Fast`] reports.
pub mod experiments {
    pub use crate::{
        engine::{
            Attempt, Axis, Chunk, Columns, CustomMetric, FastReport, Grid, GridLayout, Guide,
            Needs, Scorer, Scores, TracedPrompt, Widened,
        },
        model::Arithmetic,
    };
}

/// What the backward pass takes and gives. Start from [`Model::gradients`].
pub mod gradients {
    pub use crate::engine::{
        BatchGradient, GradientHook, Gradients, MetricGradient, Objective, Rule, Seed,
        SiteGradients,
    };
}

/// The parts of a [`Target`] or an [`Intervention`]: which layers and heads, and what is done there.
pub mod targets {
    pub use crate::{
        engine::RowChange,
        model::{Indices, Selection, Subspace, Verb},
    };
}

/// Patching single edges between the terms of the residual sum and their readers.
pub mod edges {
    pub use crate::engine::{EdgeGraph, EdgePatch, Receiver, Sender};
}

/// Read-only views of a model's layers, from [`Model::block`], and the tensors of
/// [`Model::from_tensors`].
pub mod weights {
    pub use crate::{
        checkpoint::Tensor,
        model::{Attention, Block, Linear, Mlp, Qkv},
    };
}

/// The compiler and the target that this crate was built with, for reports.
pub const BUILD: &str = env!("RESIDUUM_BUILD");

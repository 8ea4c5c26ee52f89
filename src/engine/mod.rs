//! The engine, in four folders. Each uses only those above it.
//!
//! | folder | job |
//! |---|---|
//! | `run` | what is asked of a pass and what comes back: interventions, runs, traces |
//! | `pass` | the forward pass; start at `pass/forward.rs` |
//! | `backward` | the backward pass, over a trace |
//! | `measure` | what is built on those: metrics, experiments, generation |

mod backward;
mod measure;
mod pass;
mod run;

pub use backward::{BatchGradient, GradientHook, Objective, Rule, Seed, SiteGradients};
pub use measure::{
    Attempt, Axis, Chunk, Columns, Corpus, CustomMetric, Experiment, Fast, FastReport, Figure,
    Generated, Generation, Gradients, Grid, GridLayout, Guide, Measurements, Metric,
    MetricGradient, Needs, Sampling, Scorer, Scores, Source, Sweep, TracedPrompt, Widened,
    top_tokens,
};
pub use pass::{RowChange, Sequence, Term};
pub use run::{
    Activations, EdgeGraph, EdgePatch, Hook, Intervention, Keep, Logits, Output, Receiver, Run,
    Sender, Trace, Work,
};

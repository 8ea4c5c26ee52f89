//! Traces, interventions, the forward pass, metrics and sweeps.
//!
//! Start at `forward.rs`. Everything else here either describes work for it, or reads its results.

mod activations;
mod attend;
mod backward;
mod batch;
mod corpus;
mod example;
mod experiment;
mod forward;
mod generate;
mod graph;
mod head;
mod intervention;
mod mean;
mod metric;
mod pass;
mod plan;
mod rewire;
mod run;
mod sampling;
mod sheet;
mod target;
mod terms;
mod trace;

pub use activations::Activations;
pub use backward::Gradients;
pub use corpus::Corpus;
pub use example::Example;
pub use experiment::{Experiment, Figure, Grid, Measurements, Source, Sweep};
pub use generate::Generation;
pub use intervention::Intervention;
pub use metric::Metric;
pub use run::{Logits, Output, Run, Work};
pub use sampling::{Sampling, top_tokens};
pub use target::{At, Place, Target};
pub use terms::Term;
pub use trace::Trace;

// What the methods in `analysis` build on.
#[cfg(feature = "analysis")]
pub(crate) use self::{
    backward::{Found, Slope, Wanted},
    corpus::fingerprint as corpus_fingerprint,
    experiment::Chunk,
    intervention::Part,
    metric::{Probe, direction, score},
};
pub(crate) use self::{batch::Engine, graph::Graph, rewire::Wiring};
#[cfg(feature = "analysis")]
pub(crate) use graph::Node;

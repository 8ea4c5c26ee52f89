//! Traces, interventions, the forward pass, metrics and sweeps.
//!
//! Start at `forward.rs`. Everything else here either describes work for it, or reads its results.

mod activations;
mod attend;
mod batch;
mod example;
mod experiment;
mod forward;
mod generate;
mod head;
mod intervention;
mod mean;
mod metric;
mod pass;
mod plan;
mod run;
mod sampling;
mod sheet;
mod target;
mod terms;
mod trace;

pub use activations::Activations;
pub use example::Example;
pub use experiment::{Experiment, Figure, Measurements, Source, Sweep};
pub use generate::Generation;
pub use intervention::Intervention;
pub use metric::Metric;
pub use run::{Logits, Output, Run, Work};
pub use sampling::{Sampling, top_tokens};
pub use target::{At, Place, Target};
pub use terms::Term;
pub use trace::Trace;

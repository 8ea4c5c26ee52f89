//! Traces, interventions, the forward pass, metrics and sweeps.

mod example;

pub use example::Example;

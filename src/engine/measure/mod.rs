//! What is built on the two passes: metrics, experiments over tasks, corpora and generation.

mod corpus;
mod experiment;
mod fast;
mod generate;
mod gradients;
mod mean;
mod metric;
mod prediction;
mod sampling;
mod scorer;
mod scoring;

pub use corpus::Corpus;
pub use experiment::{
    Axis, Chunk, Columns, Experiment, Figure, Grid, GridLayout, Measurements, Needs, Scores,
    Source, Sweep, TracedPrompt,
};
pub use fast::{Attempt, Fast, FastReport, Guide, Widened};
pub use generate::{Generated, Generation};
pub use gradients::{Gradients, MetricGradient};
pub use metric::Metric;
pub use sampling::{Sampling, top_tokens};
pub use scorer::{CustomMetric, Scorer};

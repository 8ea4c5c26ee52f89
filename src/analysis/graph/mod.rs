//! Attribution graphs: which features, at which tokens, lead to one prediction (Ameisen et al. 2025).
//!
//! Hold every attention pattern, every norm's scale and every MLP's output at its value on one
//! prompt. What is left is linear, so each node's value is a sum of what earlier nodes write. A
//! *link* is one term of that sum. The features are those of some [`Transcoders`](super::sae::Transcoders), or else the
//! model's own neurons (Arora et al. 2026).
//!
//! ```
//! use residuum::analysis::graph::{self, Kind, Settings};
//!
//! # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
//! let graph = graph::attribute(&model, &[5, 17, 42, 8], None, &Settings::default(), &|_, _| ())?;
//! for ablation in graph.ablations() {
//!     let node = &graph.nodes()[ablation.node];
//!     assert!(matches!(node.kind, Kind::Feature(_)));
//!     println!("{}: {} predicted, {} measured", node.id, ablation.predicted, ablation.measured);
//! }
//! # Ok::<(), residuum::Error>(())
//! ```

// Each file uses only those above it:
//
//   node            what the graph is made of
//   start           the special token that a prompt begins with
//   basis           what a feature is: a neuron, or a transcoder's
//   settings        what is asked
//   scaling         the model in which some features are scaled
//   prompt          the run, its active features and its errors
//   links           the links into some targets, from the engine's backward pass
//   memory          what all the work will take
//   influence       influence, the two scores, and pruning
//   choose          the most influential features, where not all can be nodes
//   ablate          what the graph predicts, beside what the model does
//   build           the graph, and the order of the work
//   paths, features, file   the strongest paths, what features stand for, and the field's JSON
mod ablate;
mod basis;
mod build;
mod choose;
mod features;
mod file;
mod influence;
mod links;
mod memory;
mod node;
mod paths;
mod prompt;
mod scaling;
mod settings;
mod start;

pub use ablate::Ablation;
pub use build::{Graph, attribute};
pub use file::GraphFile;
pub use influence::GraphScores;
pub use node::{Feature, Kind, Link, Node};
pub use paths::Path;
pub use scaling::scale;
pub use settings::Settings;
pub use start::{prompt_options, with_first_token};

//! The field's methods. None has a forward pass of its own: each hands runs to the engine.
//! They use only what the crate exports, so each is also an example of how to write your own.
//!
//! | question | use |
//! |---|---|
//! | how well does the model do a task? | [`evaluate`], [`token_losses`] |
//! | and under a change that was typed as text? | [`changes`] |
//! | what does each term add to the answer? | [`attribute`], [`lens`], [`track`], [`jacobian`] |
//! | where does a head attend? | [`attention_patterns`], [`attention_between`] |
//! | what does the model know without its layers? | [`bigram`] |
//! | what does a head look for, and write? | [`heads`], [`Factored`] |
//! | which heads and MLPs feed which? | [`paths`], [`PathPatching`] |
//! | what would a sweep show, quickly? | [`estimate`], [`top_cells`] |
//! | which parts do the job? | [`circuit`] |
//! | which features, at which tokens, lead to one prediction? | [`graph`] |
//! | what does an MLP store, and where is a fact? | [`neurons`], [`causal_trace`], [`edit`] |
//! | what does the stream encode? | [`Direction`], [`probe`], [`sae`], [`save_activations`] |
//!
//! These give numbers, and show nothing. The module `methods` has each as a command does it, with its
//! checks, its JSON and its page.

mod activations;
mod adam;
mod attention;
mod attribute;
pub mod bigram;
mod causal;
pub mod changes;
pub mod circuit;
mod contexts;
mod direction;
pub mod edit;
mod estimate;
mod evaluate;
mod factored;
mod fingerprint;
pub mod graph;
pub mod heads;
mod hooks;
pub mod jacobian;
mod lens;
mod linalg;
mod loss;
mod moments;
pub mod neurons;
mod paths;
pub mod probe;
mod prompts;
mod readout;
pub mod sae;
pub mod shards;
mod share;
mod symmetric;
mod tokens;
mod top;
mod track;
mod vectors;

pub use activations::{save_activations, save_prompt_activations};
pub use attention::{AttentionShares, Patterns, attention_between, attention_patterns};
pub use attribute::{Attribution, AttributionErrors, Detail, attribute};
pub use causal::{
    AverageTrace, CausalTrace, TokenGroup, Tracing, average_causal_trace, causal_trace, knows,
};
pub use contexts::{Context, Triggers};
pub use direction::Direction;
pub use estimate::{estimate, largest_effects};
pub use evaluate::{Evaluation, Performance, default_metric, evaluate};
pub use factored::Factored;
pub use hooks::{Hooked, run_with_hooks};
pub use lens::{Prediction, lens};
pub use linalg::Svd;
pub use loss::{TokenLosses, perplexity, token_losses};
pub use paths::{PathPatching, Receivers, Senders, paths};
pub use readout::{all_logits, next_token_losses};
pub use share::Share;
pub use tokens::{Embedding, Extremes, Ranked};
pub use top::{Top, TopCells, top_cells};
pub use track::{Tracked, track};

/// Told now and then how much is done, and how much there is in all. `&|_, _| ()` ignores it.
///
/// ```
/// use residuum::analysis::{Progress, bigram};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let progress: Progress = &|done, total| eprintln!("{done} of {total}");
/// bigram::strongest(&model, bigram::DirectPath::Bare, 5, progress)?;
/// # Ok::<(), residuum::Error>(())
/// ```
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

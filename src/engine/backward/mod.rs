//! The backward pass: gradients of activations, from a trace. Weights get none. Start at `layers.rs`.
//!
//! | file | job |
//! |---|---|
//! | `objective` | what is differentiated, under which rule, and what comes back |
//! | `hook` | a caller's own look at the gradients, while the pass has them |
//! | `state` | a batch of objectives, and what happens at every site |
//! | `attention` | back through attention |
//! | `recurrence` | back through a DeltaNet |
//! | `experts` | back through a mixture of experts |
//! | `layers` | the transformer in reverse |
//! | `execute` | the public calls |

mod attention;
mod execute;
mod experts;
mod hook;
mod layers;
mod objective;
mod recurrence;
mod state;

pub use hook::{BatchGradient, GradientHook};
pub use objective::{Objective, Rule, Seed, SiteGradients};

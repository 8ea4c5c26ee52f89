//! What is asked of the forward pass, and what comes back. Nothing here computes a layer.

mod activations;
mod edge_patch;
mod graph;
mod guide;
mod hook;
mod intervention;
mod keep;
mod output;
mod past;
mod positions;
mod request;
mod targets;
mod trace;

pub use activations::Activations;
pub(super) use activations::{COPY_TASK, same_bits};
pub use edge_patch::EdgePatch;
pub(super) use edge_patch::ReceiverInput;
pub use graph::{EdgeGraph, Receiver, Sender};
pub(super) use guide::{GATES, Gate, Gradients, Ledger, Skipping};
pub use hook::Hook;
pub use intervention::Intervention;
pub use keep::Keep;
pub use output::{Output, Work};
pub(super) use past::Past;
pub use request::{Logits, Run};
pub(super) use request::{Read, shared_prefix};
pub use trace::Trace;

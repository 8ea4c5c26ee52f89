//! Take transformers apart on a CPU.

mod checkpoint;
mod engine;
mod error;
pub mod kernels;
pub mod limits;
#[cfg(feature = "text")]
pub mod text;

pub use checkpoint::Repo;
pub use engine::Example;
pub use error::{Error, Result};

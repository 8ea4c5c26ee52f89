//! Take transformers apart on a CPU.

mod checkpoint;
mod engine;
mod error;
pub mod limits;

pub use checkpoint::Repo;
pub use engine::Example;
pub use error::{Error, Result};

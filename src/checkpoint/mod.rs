//! Builds a model from a Hugging Face checkpoint, or from a GGUF file.
//!
//! A [`Repo`] finds the files, in a folder, in the `cache` or on the `hub`. Then `formats` lists
//! their tensors, and a file of `family` makes layers of those.

mod adapter;
mod cache;
#[cfg(not(feature = "hub"))]
mod cache_only;
mod config;
mod family;
pub(crate) mod formats;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod in_memory;
mod load;
mod repo;
mod rope;
#[cfg(feature = "analysis")]
pub(crate) mod save;
mod tensors;
mod unread;
mod weight_files;

pub use in_memory::Tensor;
pub use repo::Repo;

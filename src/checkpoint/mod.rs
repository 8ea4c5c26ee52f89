//! Builds a model from files.

#[cfg(feature = "hub")]
mod hub;
mod repo;

pub use repo::Repo;

//! Builds a model from files.

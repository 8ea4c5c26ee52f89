//! A vector in a file, for steering.

use std::path::Path;

use crate::{Error, Result, limits};

/// Reads a JSON list of numbers.
///
/// # Errors
/// If the file holds anything else, or is larger than a task file may be.
pub fn read_vector(path: impl AsRef<Path>) -> Result<Vec<f32>> {
    let path = path.as_ref();
    serde_json::from_str(&limits::read_text(path, limits::TASK_BYTES)?).map_err(|error| {
        Error::file(path, format!("expected a JSON list of numbers, such as [0.5, -1]: {error}"))
    })
}

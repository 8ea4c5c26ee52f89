//! Vectors in files.

use std::path::Path;

use crate::{Activations, Error, Result, limits, read};

/// Reads a JSON list of numbers.
///
/// # Errors
/// If the file holds anything else, or is larger than a task file may be.
pub fn read_vector(path: impl AsRef<Path>) -> Result<Vec<f32>> {
    let path = path.as_ref();
    serde_json::from_str(&read::text(path, limits::TASK_BYTES)?).map_err(|error| {
        Error::file(path, format!("expected a JSON list of numbers, such as [0.5, -1]: {error}"))
    })
}

/// Reads a JSON list of vectors of one length.
///
/// # Errors
/// If the file holds anything else, or is larger than a task file may be.
pub fn read_vectors(path: impl AsRef<Path>) -> Result<Activations> {
    let path = path.as_ref();
    let rows: Vec<Vec<f32>> = serde_json::from_str(&read::text(path, limits::TASK_BYTES)?)
        .map_err(|error| {
            Error::file(
                path,
                format!("expected a JSON list of vectors, such as [[0.5, -1]]: {error}"),
            )
        })?;
    let width = rows.first().map_or(0, Vec::len);
    let problem = match rows.iter().position(|row| row.len() != width) {
        Some(odd) => {
            format!("vector {odd} has {} numbers, and the first has {width}", rows[odd].len())
        }
        None if width == 0 => "holds no numbers".into(),
        None => return Activations::new(rows.concat(), width),
    };
    Err(Error::file(path, problem))
}

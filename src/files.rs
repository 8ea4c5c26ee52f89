//! Reading within a limit, and writing so that a reader finds either the whole of a result or none of it.
//!
//! ```
//! use residuum::files;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let path = folder.path().join("result.json");
//! files::write(&path, b"[1, 2]")?;
//! assert_eq!(files::read_json::<Vec<u32>>(&path, 100)?, [1, 2]);
//! assert!(files::read_text(&path, 3).is_err());
//! # Ok::<(), residuum::Error>(())
//! ```

mod destination;
mod scratch;

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use safetensors::tensor::TensorView;

pub(crate) use self::destination::{check_writable, file_destination, folder_destination};
pub use self::{destination::Claim, scratch::abandon_all_and_exit};
use self::{destination::folder_of, scratch::Scratch};
pub use crate::read::{check_format, json as read_json, text as read_text};
use crate::{Error, Result};

/// Fills a temporary file, and renames it to `path`, or to its target if `path` is a link.
///
/// # Errors
/// As for [`write()`], and if `fill` fails.
pub fn write_with<T>(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<&File>) -> Result<T>,
) -> Result<T> {
    let destination = file_destination(path)?;
    let (file, temporary) = Scratch::file(folder_of(&destination)).map_err(Error::io(path))?;
    let mut out = BufWriter::new(&file);
    let result = fill(&mut out)?;
    out.flush().and_then(|()| file.sync_all()).map_err(Error::io(path))?;
    temporary.rename(&destination).map_err(Error::io(path))?;
    Ok(result)
}

/// Writes a file atomically.
///
/// # Errors
/// If it cannot be written. An older file of that name is then as it was.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    write_with(path, |out| out.write_all(contents).map_err(Error::io(path)))
}

/// Fills a temporary folder, and renames it to `path`, which must be new or empty.
///
/// # Errors
/// If it is neither or cannot be written, or `fill` fails.
pub fn write_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let destination = folder_destination(path)?;
    let temporary = Scratch::folder(folder_of(&destination)).map_err(Error::io(path))?;
    fill(temporary.path())?;
    temporary.rename(&destination).map_err(Error::io(path))
}

/// Writes a safetensors file atomically, with one entry of metadata.
pub(crate) fn write_tensors<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (impl Into<String>, TensorView<'a>)>,
    (key, value): (&str, &str),
) -> Result<()> {
    let tensors: Vec<(String, _)> =
        tensors.into_iter().map(|(name, view)| (name.into(), view)).collect();
    let layout =
        tensors.iter().map(|(name, view)| (name.clone(), view.dtype(), view.shape().to_vec()));
    let (header, _) = tensors_header(layout, (key, value));
    write_with(path, |out| {
        let mut parts =
            [&header[..]].into_iter().chain(tensors.iter().map(|(_, view)| view.data()));
        parts.try_for_each(|part| out.write_all(part)).map_err(Error::io(path))
    })
}

/// The start of a safetensors file whose tensors follow in order, and the offset of each in the file,
/// and then of its end.
/// The `safetensors` crate writes only tensors that are whole in memory, and only in place.
pub(crate) fn tensors_header(
    tensors: impl Iterator<Item = (String, safetensors::Dtype, Vec<usize>)>,
    (key, value): (&str, &str),
) -> (Vec<u8>, Vec<u64>) {
    let mut header = serde_json::json!({"__metadata__": {key: value}});
    let mut offsets = vec![0];
    for (name, dtype, shape) in tensors {
        let start = offsets[offsets.len() - 1];
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        header[name] =
            serde_json::json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        offsets.push(end);
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    let bytes = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    let places = offsets.iter().map(|offset| (bytes.len() + offset) as u64).collect();
    (bytes, places)
}

/// Writes something as JSON, as [`write()`] would.
///
/// # Errors
/// As for that.
pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write_with(path, |out| {
        serde_json::to_writer(out, value).map_err(|error| Error::io(path)(error.into()))
    })
}

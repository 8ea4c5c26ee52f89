//! Reading small files, within a limit.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use crate::{Error, Result, limits::check};

/// The key of a safetensors file's metadata under which a file of our own describes itself.
pub(crate) const ABOUT: &str = "residuum";

/// Reads a file of at most `limit` bytes.
pub(crate) fn bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let what = format!("the size of {} in bytes", path.display());
    let file = File::open(path).map_err(Error::io(path))?;
    check(&what, file.metadata().map_err(Error::io(path))?.len() as usize, limit)?;
    // A pipe states no size, so the read is bounded as well.
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes).map_err(Error::io(path))?;
    check(&what, bytes.len(), limit)?;
    Ok(bytes)
}

/// Reads a text file of at most `limit` bytes: UTF-8, or UTF-16 with its byte-order mark.
///
/// # Errors
/// If it is unreadable, longer, or not such text.
pub fn text(path: &Path, limit: usize) -> Result<String> {
    decode(path, &bytes(path, limit)?).map(Into::into)
}

/// A file's bytes as text. A byte-order mark is dropped, and may say that they are UTF-16, which is
/// what PowerShell and Excel's "Unicode Text" write.
pub(crate) fn decode<'a>(path: &Path, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => {
            Err(Error::file(path, format!("not {} text; save it as UTF-8", encoding.name())))
        }
    }
}

/// A clone made without Git LFS holds a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::file(
            path,
            "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
        ));
    }
    Ok(())
}

/// Reads a JSON file of at most `limit` bytes.
///
/// # Errors
/// If it is unreadable, longer, or does not hold a `T`.
pub fn json<T: serde::de::DeserializeOwned>(path: &Path, limit: usize) -> Result<T> {
    serde_json::from_str(&text(path, limit)?).map_err(|error| Error::file(path, error))
}

/// Checks the keys `format` and `version` of the JSON that was `stored` at `path`.
///
/// # Errors
/// If the format is another, or the version is not from 1 to `latest`.
pub fn check_format(
    path: &Path,
    stored: &serde_json::Value,
    format: &str,
    latest: u32,
) -> Result<()> {
    let problem = match stored["version"].as_u64().filter(|_| stored["format"] == format) {
        Some(version) if (1..=latest.into()).contains(&version) => return Ok(()),
        Some(version) => format!(
            "is of version {version}, and this release reads up to {latest}; update residuum"
        ),
        None => format!("expected \"format\": \"{format}\" and \"version\": {latest}"),
    };
    Err(Error::file(path, problem))
}

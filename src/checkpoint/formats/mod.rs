//! Files of tensors, with a file here for each format. A tensor stays in its file's map if it can.

mod copies;
pub(crate) mod gguf;
pub(super) mod mapped;
#[cfg(feature = "analysis")]
pub(crate) mod npz;
mod safetensors;
mod stored;
mod strided;
pub(crate) mod torch;
mod zip;

use std::path::Path;

pub(crate) use self::stored::Stored;
use self::stored::Tensors;
use crate::{Result, model::Bytes, read};

/// A way to list a file's tensors: [`open`] or [`copy`].
pub(crate) type Open = fn(&Path) -> Result<Tensors>;

/// Maps a file and lists its tensors by name. The file is in the safetensors format, unless its
/// extension says that it is from `torch.save`. No tensor that can stay in the map is read.
pub(crate) fn open(path: &Path) -> Result<Tensors> {
    list(path, &mapped::map(path)?)
}

/// Like [`open`], with a copy of the whole file in place of a map.
pub(crate) fn copy(path: &Path) -> Result<Tensors> {
    list(path, &mapped::copy(path)?)
}

/// The tensors in a file's bytes.
pub(crate) fn list(path: &Path, file: &Bytes) -> Result<Tensors> {
    // A safetensors file may have any name, and is known by its JSON header.
    let has_json_header = file.get().get(size_of::<u64>()) == Some(&b'{');
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("bin" | "pth" | "pt") if !has_json_header => torch::open(path, file),
        _ => Ok(safetensors::open(path, file)?.1),
    }
}

/// Opens a file of our own in some format, and returns its metadata too.
pub(crate) fn open_own(
    path: &Path,
    format: &str,
    latest: u32,
) -> Result<(serde_json::Value, Tensors)> {
    let (about, tensors) = safetensors::open(path, &mapped::map(path)?)?;
    let about = about.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
    read::check_format(path, &about, format, latest)?;
    Ok((about, tensors))
}

/// The same, or else the nested dict of a file from `torch.save`.
#[cfg(feature = "analysis")]
pub(crate) fn open_own_or_saved(
    path: &Path,
    format: &str,
    latest: u32,
) -> Result<(serde_json::Value, Tensors)> {
    let file = mapped::map(path)?;
    if torch::is_saved(file.get()) {
        torch::open_nested(path, &file)
    } else {
        open_own(path, format, latest)
    }
}

/// Lists a safetensors file of which only scattered rows will be read.
pub(crate) fn open_for_rows(path: &Path) -> Result<Tensors> {
    Ok(safetensors::open(path, &mapped::map_in_small_pages(path)?)?.1)
}

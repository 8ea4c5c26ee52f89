//! Files in the safetensors format: a JSON header, and then the tensors' bytes.

use std::{path::Path, sync::Arc};

use safetensors::{SafeTensorError, SafeTensors};

use super::stored::{Stored, Tensors, cut_off};
use crate::{Error, Result, limits, model::Bytes, read};

/// The metadata that this crate writes into its own files, and the tensors.
pub(super) fn open(path: &Path, file: &Bytes) -> Result<(Option<String>, Tensors)> {
    if let Some(&[a, b, c, d, 0, 0, 0, 0, b'{']) = file.get().first_chunk() {
        let header_size = u32::from_le_bytes([a, b, c, d]) as usize;
        let shown = path.display();
        let what = format_args!("the header of {shown}, in bytes,");
        limits::check(what, header_size, limits::HEADER_BYTES)?;
    }
    let explain = |error| match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            let size = file.range.len();
            cut_off(path, format_args!("its {size} bytes are not as many as its header says"))
        }
        other => Error::file(path, format!("not a safetensors file ({other})")),
    };
    let (header_size, header) = SafeTensors::read_metadata(file.get()).map_err(explain)?;
    let data_start = size_of::<u64>() + header_size;
    let path = Arc::<Path>::from(path);
    let mut tensors = Tensors::new();
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let tensor = Stored {
            quantized: None,
            path: path.clone(),
            name: name.clone(),
            shape: info.shape.clone(),
            dtype: info.dtype,
            bytes: Bytes { owner: file.owner.clone(), range: data_start + start..data_start + end },
        };
        tensors.insert(name, tensor);
    }
    let about = header.metadata().as_ref().and_then(|all| all.get(read::ABOUT).cloned());
    Ok((about, tensors))
}

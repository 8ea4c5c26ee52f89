//! One safetensors file, mapped into memory.

use std::{collections::BTreeMap, fs::File, path::Path, sync::Arc};

use memmap2::Mmap;
use safetensors::{SafeTensorError, SafeTensors};

use crate::{
    Error, Result,
    kernels::{Dtype, Matrix},
    limits,
    model::Bytes,
    read,
};

/// A tensor that has not been looked at yet.
#[derive(Clone)]
pub(crate) struct Stored {
    pub path: Arc<Path>,
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: safetensors::Dtype,
    pub bytes: Bytes,
}

impl Stored {
    pub fn float_type(&self) -> Result<Dtype> {
        match self.dtype {
            safetensors::Dtype::F32 => Ok(Dtype::F32),
            safetensors::Dtype::F16 => Ok(Dtype::F16),
            safetensors::Dtype::BF16 => Ok(Dtype::Bf16),
            other => Err(Error::Unsupported {
                path: self.path.to_path_buf(),
                setting: self.name.clone(),
                value: format!("stored as {other}"),
                supported: "tensors must be F32, F16 or BF16".into(),
            }),
        }
    }

    /// Every element, widened.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let (dtype, bytes) = (self.float_type()?, self.bytes.get());
        Ok((0..bytes.len() / dtype.bytes()).map(|index| dtype.get(bytes, index)).collect())
    }

    /// The tensor, if it is a matrix of floats with some columns.
    pub fn to_matrix(&self) -> Option<Matrix> {
        let [_, columns @ (1..)] = self.shape[..] else { return None };
        Some(Matrix::from_rows(columns, self.to_vec().ok()?.chunks(columns)))
    }
}

type Tensors = BTreeMap<String, Stored>;

/// Opens a file of our own in some format, and returns its metadata too.
pub(crate) fn open_own(
    path: &Path,
    format: &str,
    latest: u32,
) -> Result<(serde_json::Value, Tensors)> {
    let (about, tensors) = map(path)?;
    let about = about.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
    read::check_format(path, &about, format, latest)?;
    Ok((about, tensors))
}

/// Maps a file and lists its tensors by name. No tensor's data is read.
pub(crate) fn open(path: &Path) -> Result<Tensors> {
    Ok(map(path)?.1)
}

fn map(path: &Path) -> Result<(Option<String>, Tensors)> {
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::file(path, "not a regular file; expected a safetensors file"));
    }
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: the map is read-only. That the file is not changed or cut short while it is mapped
    // cannot be checked here; `Model::load` states it as the caller's side of the contract.
    #[allow(unsafe_code)]
    let map = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
    // A stored column crosses a small page for each row. Where the kernel can, this makes it read
    // the file into huge pages; where it cannot, it refuses, and nothing is lost.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    super::refuse_lfs_pointer(path, &map)?;
    let unreadable = |error: &dyn std::fmt::Display| {
        Error::file(path, format!("not a safetensors file ({error})"))
    };
    if let Some(&[a, b, c, d, 0, 0, 0, 0, b'{']) = map.first_chunk() {
        let header = u32::from_le_bytes([a, b, c, d]) as usize;
        limits::check(
            format_args!("the header of {}, in bytes,", path.display()),
            header,
            limits::HEADER_BYTES,
        )?;
    }
    let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| match error {
        SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength | SafeTensorError::MetadataIncompleteBuffer => {
            let problem = format!(
                "its {} bytes are not as many as its header says: the download was cut off or the file is damaged; \
                 delete it and download it again",
                map.len()
            );
            Error::file(path, problem)
        }
        other => unreadable(&other),
    })?;
    let (start, owner, path) = (size_of::<u64>() + header, Arc::new(map), Arc::<Path>::from(path));
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let bytes = Bytes {
            owner: owner.clone(),
            range: start + info.data_offsets.0..start + info.data_offsets.1,
        };
        (
            name.clone(),
            Stored {
                path: path.clone(),
                name,
                shape: info.shape.clone(),
                dtype: info.dtype,
                bytes,
            },
        )
    });
    Ok((
        metadata.metadata().as_ref().and_then(|all| all.get(read::ABOUT).cloned()),
        tensors.collect(),
    ))
}

//! Files that `numpy.savez` wrote: zip archives with one `.npy` file for each array.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use npyz::NpyHeader;
use safetensors::Dtype;

use super::{copies::CopyBudget, mapped, stored::Stored, strided::View, zip::Archive};
use crate::{Error, Result, model::Bytes};

/// Lists the arrays by name. Those that are in C order and not compressed stay in the file's map.
pub(crate) fn open(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let file = mapped::map(path)?;
    let budget = &mut CopyBudget::for_file(&file);
    let archive = Archive::open(path, &file)?;
    let shared_path = Arc::<Path>::from(path);
    let mut tensors = BTreeMap::new();
    for entry in archive.names() {
        let name = entry.strip_suffix(".npy").unwrap_or(entry);
        let array = read_header(&archive.read(entry, budget)?);
        let Some((view, data)) = array.filter(|_| !name.contains(char::is_control)) else {
            let problem = format!("its entry {entry:?} is not an array of little-endian floats");
            return Err(Error::file(path, problem));
        };
        let tensor = Stored {
            quantized: None,
            path: shared_path.clone(),
            name: name.into(),
            bytes: view.contiguous(path, name, &data, budget)?,
            shape: view.shape,
            dtype: view.dtype,
        };
        tensors.insert(name.into(), tensor);
    }
    Ok(tensors)
}

/// How a `.npy` file lays out its elements, and the bytes that follow its header.
fn read_header(npy: &Bytes) -> Option<(View, Bytes)> {
    let mut rest = Some(npy.get()).filter(|bytes| is_safe_to_parse(bytes))?;
    let header = NpyHeader::from_reader(&mut rest).ok()?;
    let dtype = match header.dtype().descr().trim_matches('\'') {
        "<f2" => Dtype::F16,
        "<f4" => Dtype::F32,
        "<f8" => Dtype::F64,
        _ => return None,
    };
    let sizes =
        |sizes: &[u64]| sizes.iter().map(|&size| size.try_into().ok()).collect::<Option<_>>();
    let view =
        View { dtype, offset: 0, shape: sizes(header.shape())?, strides: sizes(header.strides())? };
    Some((view, npy.part(npy.range.len() - rest.len(), rest.len())?))
}

/// The header's parser recurses at each bracket and multiplies the sizes unchecked. A plain array's
/// header is short, opens one dict and one tuple, and has too few decimal digits to overflow.
fn is_safe_to_parse(npy: &[u8]) -> bool {
    let Some([1, 0, length, 0, rest @ ..]) = npy.strip_prefix(b"\x93NUMPY") else { return false };
    let count =
        |set: &[u8]| rest.iter().take((*length).into()).filter(|byte| set.contains(byte)).count();
    count(b"{[(") == 2 && count(b"0123456789") < 20 && count(b"xX*") == 0
}

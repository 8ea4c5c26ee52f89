//! Files that `torch.save` wrote, such as `pytorch_model.bin`.
//!
//! Such a file holds a pickle, which describes each tensor as a view of a storage, and the bytes of
//! those storages. Since PyTorch 1.6 they are entries of a zip archive:
//!
//! ```text
//! NAME/data.pkl    NAME/byteorder    NAME/data/KEY for each storage
//! ```
//!
//! Before that they simply followed each other:
//!
//! ```text
//! pickles of: a magic number, a version, facts about the machine, the object, the storages' keys
//! for each of those keys: the number of elements in 8 bytes, then the elements
//! ```

mod pickle;
mod state_dict;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::Path,
    sync::Arc,
};

use self::{
    pickle::{Object, Pickle},
    state_dict::{Storage, Tensor, is_known},
};
use super::{
    copies::CopyBudget,
    stored::{Stored, cut_off},
    zip::{self, Archive},
};
use crate::{Error, Result, model::Bytes};

/// The number that opens the older format, as its pickle holds it.
const MAGIC_NUMBER: [u8; 10] = [0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19];

/// Finds a pickle's tensors, and names them.
type Listing<'l> =
    &'l mut dyn for<'a> FnMut(&Path, &Pickle<'a>) -> Result<Vec<(String, Tensor<'a>)>>;

/// Whether some bytes begin as a file from `torch.save` does.
pub(crate) fn is_saved(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(32)];
    start.starts_with(zip::MAGIC)
        || start.windows(MAGIC_NUMBER.len()).any(|any| any == MAGIC_NUMBER)
}

/// Lists the tensors of a state dict. Those that are contiguous and not compressed stay in `file`.
pub(super) fn open(path: &Path, file: &Bytes) -> Result<BTreeMap<String, Stored>> {
    open_with(path, file, &mut |path, pickle| {
        let tensors = state_dict::tensors(path, pickle)?;
        Ok(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    })
}

/// Lists a lone tensor, or those of a list or a dict, each under its index or key.
pub(crate) fn open_plain(path: &Path, file: &Bytes) -> Result<BTreeMap<String, Stored>> {
    open_with(path, file, &mut state_dict::plain_tensors)
}

/// Lists the integers and texts of a dict, and its tensors, with those of the dicts in it under `OUTER.INNER`.
#[cfg(feature = "analysis")]
pub(super) fn open_nested(
    path: &Path,
    file: &Bytes,
) -> Result<(serde_json::Value, BTreeMap<String, Stored>)> {
    let mut plain = serde_json::Map::new();
    let tensors =
        open_with(path, file, &mut |path, pickle| state_dict::nested(path, pickle, &mut plain))?;
    Ok((plain.into(), tensors))
}

fn open_with(path: &Path, file: &Bytes, list: Listing) -> Result<BTreeMap<String, Stored>> {
    let budget = &mut CopyBudget::for_file(file);
    if file.get().starts_with(zip::MAGIC) {
        open_archive(path, file, list, budget)
    } else if is_saved(file.get()) {
        open_sequence(path, file, list, budget)
    } else {
        Err(cut_off(path, "it does not begin as a file from `torch.save` does"))
    }
}

fn open_archive(
    path: &Path,
    file: &Bytes,
    list: Listing,
    budget: &mut CopyBudget,
) -> Result<BTreeMap<String, Stored>> {
    let archive = Archive::open(path, file)?;
    let mut folders = archive.names().filter_map(|name| name.strip_suffix("/data.pkl"));
    let Some(folder) = folders.find(|folder| !folder.contains('/')) else {
        return Err(Error::file(
            path,
            "the archive has no data.pkl; expected a file from `torch.save`",
        ));
    };
    let byte_order = format!("{folder}/byteorder");
    if archive.names().any(|name| name == byte_order)
        && archive.read(&byte_order, budget)?.get() != b"little"
    {
        return Err(Error::file(
            path,
            "its tensors are not little-endian, and no other order is read",
        ));
    }
    let pickled = archive.read(&format!("{folder}/data.pkl"), budget)?;
    let pickle = Pickle::read(path, &mut pickled.get(), is_known)?;
    resolve(path, list(path, &pickle)?, budget, |key, budget| {
        archive.read(&format!("{folder}/data/{key}"), budget)
    })
}

fn open_sequence(
    path: &Path,
    file: &Bytes,
    list: Listing,
    budget: &mut CopyBudget,
) -> Result<BTreeMap<String, Stored>> {
    let mut input = file.get();
    let mut next_pickle = || Pickle::read(path, &mut input, is_known);
    // The magic number has been seen, and there has only ever been one version.
    next_pickle()?;
    next_pickle()?;
    // The storages are little-endian whatever the third pickle says of the machine.
    next_pickle()?;
    let pickle = next_pickle()?;
    let keys = next_pickle()?;
    let data_start = file.range.len() - input.len();
    let missing = || cut_off(path, "it does not hold the data of all its tensors");
    let storages = storages_in_sequence(&pickle, &keys, file, data_start).ok_or_else(missing)?;
    resolve(path, list(path, &pickle)?, budget, |key, _| {
        storages.get(key).cloned().ok_or_else(missing)
    })
}

/// The storages that follow the pickles, from byte `position` of the file.
fn storages_in_sequence<'a>(
    pickle: &Pickle,
    keys: &Pickle<'a>,
    file: &Bytes,
    mut position: usize,
) -> Option<BTreeMap<&'a str, Bytes>> {
    // Only the references say how wide a storage's elements are. They may be anywhere in the
    // pickle, such as in an optimiser's state.
    let mut widths = BTreeMap::new();
    for object in pickle.objects() {
        if let Object::Persistent(reference) = object {
            let storage = Storage::from_reference(pickle, *reference)?;
            widths.entry(storage.key).or_insert(storage.dtype.bitsize() / 8);
        }
    }
    let mut storages = BTreeMap::new();
    for &key in keys.sequence(keys.root)? {
        let key = keys.text(key)?;
        let elements = u64::from_le_bytes(*file.get().get(position..)?.first_chunk()?);
        let size = usize::try_from(elements).ok()?.checked_mul(widths.remove(key)?)?;
        position += size_of::<u64>();
        storages.insert(key, file.part(position, size)?);
        position += size;
    }
    Some(storages)
}

/// Gives each tensor of the state dict its bytes. Each storage is read once, and tensors that are
/// the same view of the same storage, as tied embeddings are, share their bytes.
fn resolve(
    path: &Path,
    listed: Vec<(String, Tensor)>,
    budget: &mut CopyBudget,
    read_storage: impl Fn(&str, &mut CopyBudget) -> Result<Bytes>,
) -> Result<BTreeMap<String, Stored>> {
    let shared_path = Arc::<Path>::from(path);
    let mut storages = BTreeMap::new();
    let mut views: BTreeMap<_, Bytes> = BTreeMap::new();
    let mut tensors = BTreeMap::new();
    for (name, (key, view)) in listed {
        let storage = match storages.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(read_storage(key, budget)?),
        };
        let bytes = match views.entry((key, view.clone())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(view.contiguous(path, &name, storage, budget)?),
        };
        let tensor = Stored {
            quantized: None,
            path: shared_path.clone(),
            name: name.as_str().into(),
            shape: view.shape,
            dtype: view.dtype,
            bytes: bytes.clone(),
        };
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

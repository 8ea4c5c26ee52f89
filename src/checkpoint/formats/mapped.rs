//! One file, mapped into memory.

use std::{fs::File, path::Path};

use memmap2::Mmap;

use crate::{Error, Result, model::Bytes, read};

/// Maps a file of which most will be read.
pub(super) fn map(path: &Path) -> Result<Bytes> {
    let map = map_read_only(path)?;
    // A stored column crosses a small page for each row. Where the kernel can, this makes it read
    // the file into huge pages; where it cannot, it refuses, and nothing is lost.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    read::refuse_lfs_pointer(path, &map)?;
    Ok(Bytes::owning(map))
}

/// Maps a file of which little will be read, so that huge pages would be a waste.
pub(super) fn map_in_small_pages(path: &Path) -> Result<Bytes> {
    let map = map_read_only(path)?;
    read::refuse_lfs_pointer(path, &map)?;
    Ok(Bytes::owning(map))
}

fn map_read_only(path: &Path) -> Result<Mmap> {
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::file(path, "not a regular file; expected a file of tensors"));
    }
    let file = File::open(path).map_err(Error::io(path))?;
    // SAFETY: the map is read-only. That the file is not changed or cut short while it is mapped
    // cannot be checked here; `Model::load` states it as the caller's side of the contract.
    #[allow(unsafe_code)]
    let map = unsafe { Mmap::map(&file) };
    map.map_err(Error::io(path))
}

//! One file in memory: mapped, or else copied.

use std::{fs::File, io::Read, path::Path};

use memmap2::{Mmap, MmapMut};

use crate::{Error, Result, model::Bytes, read};

/// Maps a file of which most will be read.
pub(in crate::checkpoint) fn map(path: &Path) -> Result<Bytes> {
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

/// Reads a whole file into memory of our own, in huge pages where the system has them.
pub(in crate::checkpoint) fn copy(path: &Path) -> Result<Bytes> {
    let mut file = open_regular(path)?;
    let read_all = |file: &mut File| {
        let mut copy = MmapMut::map_anon(file.metadata()?.len().try_into().unwrap_or(usize::MAX))?;
        #[cfg(target_os = "linux")]
        let _ = copy.advise(memmap2::Advice::HugePage);
        file.read_exact(&mut copy).map(|()| copy)
    };
    let copy = read_all(&mut file).map_err(Error::io(path))?;
    read::refuse_lfs_pointer(path, &copy)?;
    Ok(Bytes::owning(copy))
}

fn open_regular(path: &Path) -> Result<File> {
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::file(path, "not a regular file; expected a file of tensors"));
    }
    File::open(path).map_err(Error::io(path))
}

fn map_read_only(path: &Path) -> Result<Mmap> {
    let file = open_regular(path)?;
    // SAFETY: the map is read-only. That the file is not changed or cut short while it is mapped
    // cannot be checked here; `Model::load` states it as the caller's side of the contract.
    #[allow(unsafe_code)]
    let map = unsafe { Mmap::map(&file) };
    map.map_err(Error::io(path))
}

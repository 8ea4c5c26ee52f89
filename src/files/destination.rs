//! Where an output really goes, and whether it can be written there.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use same_file::Handle;
use xxhash_rust::xxh3::xxh3_64;

use super::scratch::Scratch;
use crate::{Error, Result};

/// As many links as Linux follows.
const LINKS: usize = 40;

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// The real path of a file that is to be written, which need not exist yet.
///
/// # Errors
/// If the path names a folder or a device, its folder does not exist, or it leads into the hub's
/// cache.
pub fn file_destination(path: &Path) -> Result<PathBuf> {
    // `file_name` overlooks a final `/` or `/.`, which the operating system does not.
    let typed = path.as_os_str().as_encoded_bytes();
    if !path.file_name().is_some_and(|name| typed.ends_with(name.as_encoded_bytes())) {
        return Err(Error::file(path, "names a folder, and a file is to be written; add its name"));
    }
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(Error::file(path, "is not a regular file"));
    }
    follow_links(path)
}

/// The real path of a folder that is to be written, which must be new or empty.
///
/// # Errors
/// If it holds anything, the folder above it does not exist, or it cannot be replaced.
pub fn folder_destination(path: &Path) -> Result<PathBuf> {
    let destination = follow_links(path)?;
    if !is_new_or_empty(&destination) {
        return Err(occupied(path));
    }
    #[cfg(unix)]
    if let (Ok(folder), Ok(parent)) = (destination.metadata(), folder_of(&destination).metadata()) {
        use std::os::unix::fs::MetadataExt;
        if folder.dev() != parent.dev() {
            return Err(Error::file(path, "is a mount point; name a new folder inside it"));
        }
    }
    Ok(destination)
}

fn is_new_or_empty(path: &Path) -> bool {
    !path.exists() || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

fn occupied(path: &Path) -> Error {
    Error::file(path, "exists already and is left as it is; remove it or name another folder")
}

/// Like `canonicalize`, but the last link may point to something that does not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut current = path.to_owned();
    for _ in 0..LINKS {
        // Only a folder, such as `.`, has no name.
        let Some(name) = current.file_name() else {
            return current.canonicalize().map_err(Error::io(path));
        };
        let folder = match folder_of(&current).canonicalize() {
            Ok(folder) if folder.is_dir() => folder,
            Ok(_) => {
                let error = io::Error::new(ErrorKind::NotADirectory, "its folder is a file");
                return Err(unwritable(path, &error));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let error = io::Error::new(error.kind(), "its folder does not exist");
                return Err(unwritable(path, &error));
            }
            Err(error) => return Err(unwritable(path, &error)),
        };
        current = folder.join(name);
        let existing = match current.symlink_metadata() {
            Ok(existing) => existing,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(current),
            Err(error) => return Err(unwritable(path, &error)),
        };
        if !existing.is_dir() && is_in_hub_cache(&folder) {
            let problem = "would overwrite an input in the hub's cache; name another file";
            return Err(Error::file(path, problem));
        }
        if !existing.is_symlink() {
            return Ok(current);
        }
        current = folder.join(fs::read_link(&current).map_err(Error::io(path))?);
    }
    Err(Error::file(path, "cannot be written: its links go round in a circle"))
}

/// Every revision of a model, and every program that uses the cache, trusts a blob not to change.
fn is_in_hub_cache(folder: &Path) -> bool {
    let is_repository =
        |name: &[u8]| name.starts_with(b"models--") || name.starts_with(b"datasets--");
    folder.iter().any(|part| is_repository(part.as_encoded_bytes()))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::io(path)(io::Error::new(error.kind(), format!("cannot be written: {error}")))
}

/// Shows that files can be made in a folder, by making one.
///
/// # Errors
/// If they cannot.
pub fn check_writable(folder: &Path) -> Result<()> {
    // The error names the temporary file, which would mean nothing to the user.
    Scratch::file(folder).map(drop).map_err(|error| unwritable(folder, &error.kind().into()))
}

/// One process's right to write a destination, which lasts until this is dropped.
///
/// It is a lock on a hidden file beside the destination. The operating system lifts the lock when
/// its process dies, so a file that `kill -9` leaves behind keeps nobody out.
#[derive(Debug)]
pub struct Claim {
    // The file is removed before it is unlocked, which is the order of these fields.
    _path: Scratch,
    _lock: File,
}

impl Claim {
    /// Claims a path from [`file_destination`] or [`folder_destination`].
    ///
    /// # Errors
    /// If its folder cannot be written, or another process has claimed it.
    pub(crate) fn new(destination: &Path) -> Result<Self> {
        let folder = folder_of(destination);
        check_writable(folder)?;
        // The name is hashed, because it may already be as long as a name can be.
        let name = xxh3_64(destination.file_name().unwrap_or_default().as_encoded_bytes());
        let path = folder.join(format!(".residuum-lock-{name:016x}"));
        match Scratch::new(|| Ok((lock(&path)?, path))) {
            Ok((lock, path)) => Ok(Self { _path: path, _lock: lock }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let problem = "another run is writing this; wait for it, or name another output";
                Err(Error::file(destination, problem))
            }
            Err(error) => Err(unwritable(destination, &error)),
        }
    }
}

fn lock(path: &Path) -> io::Result<File> {
    loop {
        // Another user's lock file may be read-only to us.
        let file = File::options().create(true).append(true).open(path);
        let file = file.or_else(|error| File::open(path).map_err(|_| error))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(ErrorKind::WouldBlock.into()),
            // A file system without locks must still be usable.
            Err(TryLockError::Error(_)) => return Ok(file),
        }
        // The last holder may have removed the file after we opened it. A lock on that file would
        // keep nobody out, so we start again.
        match Handle::from_path(path) {
            Ok(current) if current == Handle::from_file(file.try_clone()?)? => return Ok(file),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

//! Writing to the cache that Python shares. A file appears there whole or not at all.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

use crate::checkpoint::cache::Cache;

/// Whether `text` is safe as a blob's name.
pub fn is_etag(text: &str) -> bool {
    (1..=200).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_=+".contains(&byte))
}

/// Keeps other downloads of a blob waiting while it lives, as far as the file system allows.
pub struct Lock {
    _file: File,
    /// Whether the lock was seen to keep others on this host out. Nothing can show that it keeps
    /// other hosts out, and on Lustre it often does not.
    pub works_on_this_host: bool,
}

impl Cache {
    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.ref_path(revision);
        let mut file = temporary(&path, ".tmp")?;
        file.write_all(commit.as_bytes())?;
        finish(file, &path)
    }

    pub fn set_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        let path = self.absence(commit, name);
        make_parent(&path)?;
        File::create(path).map(drop)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder().join("blobs").join(etag)
    }

    /// Waits until nobody else is downloading this blob, and keeps them out while the result lives.
    pub fn lock(&self, etag: &str) -> io::Result<Lock> {
        let repository = self.folder().file_name().unwrap_or_default();
        let locks = self.folder().with_file_name(".locks").join(repository);
        fs::create_dir_all(&locks)?;
        let path = locks.join(format!("{etag}.lock"));
        // In a cache that several users share, another's lock file may be read-only to us.
        let file = File::options().create(true).append(true).open(&path);
        let file = file.or_else(|error| File::open(&path).map_err(|_| error))?;
        // Some network file systems refuse every lock, and others grant every lock.
        let is_refused_to_others = || {
            let second = File::options().append(true).open(&path).or_else(|_| File::open(&path));
            second.is_ok_and(|second| matches!(second.try_lock(), Err(TryLockError::WouldBlock)))
        };
        let works_on_this_host = file.lock().is_ok() && is_refused_to_others();
        Ok(Lock { _file: file, works_on_this_host })
    }

    /// Makes a finished blob appear in a snapshot.
    pub fn link(&self, etag: &str, commit: &str, name: &str) -> io::Result<()> {
        let (blob, path) = (self.blob(etag), self.snapshot(commit, name));
        make_parent(&path)?;
        if path.is_file() {
            return Ok(());
        }
        if path.is_symlink() {
            fs::remove_file(&path)?;
        }
        #[cfg(unix)]
        {
            let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
            if std::os::unix::fs::symlink(target, &path).is_ok() {
                return Ok(());
            }
        }
        if fs::hard_link(&blob, &path).is_ok() || path.is_file() {
            return Ok(());
        }
        let mut copy = temporary(&path, ".tmp")?;
        io::copy(&mut File::open(blob)?, &mut copy)?;
        finish(copy, &path)
    }
}

pub fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent).map(|()| parent)
}

/// A new file beside `path` that is deleted unless it is [`finish`]ed.
pub fn temporary(path: &Path, suffix: &str) -> io::Result<NamedTempFile> {
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".");
    // Opened here so that the umask decides who may read it, as for any other file.
    let create = |path: &Path| File::create_new(path);
    tempfile::Builder::new().prefix(&prefix).suffix(suffix).make_in(make_parent(path)?, create)
}

/// Moves a temporary file to `path` once its bytes are on the disk.
pub fn finish(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

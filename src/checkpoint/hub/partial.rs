//! A blob while it is being downloaded.
//!
//! A cache may be shared by many hosts, on a file system whose locks hold only within one host, or
//! not at all. So an `.incomplete` file that we find may belong to a live download, and we touch
//! only one that cannot:
//!
//! - Where locks work on this host, the file is named after the host. Whoever holds the blob's lock
//!   is its only user, so it can outlive a run that fails or is killed, and the next run resumes it.
//! - Elsewhere the file has a random name, and is deleted if the download fails.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use ring::digest::{Context, SHA256, digest};

use super::writing;
use crate::checkpoint::cache;

/// The start of a blob, in a file that no other process uses.
pub struct Partial {
    file: File,
    path: PathBuf,
    len: u64,
    is_resumable: bool,
}

impl Partial {
    /// The caller holds the blob's lock.
    pub fn open(blob: &Path, lock_works: bool) -> io::Result<Self> {
        writing::make_parent(blob)?;
        // In a cache that several users share, this host's file may be another user's.
        if lock_works && let Ok(partial) = Self::resume(blob) {
            return Ok(partial);
        }
        let (file, path) = writing::temporary(blob, ".incomplete")?.keep()?;
        Ok(Self { file, path, len: 0, is_resumable: false })
    }

    fn resume(blob: &Path) -> io::Result<Self> {
        // The host's name is hashed, since it may be long or hold any character.
        let host = hex(digest(&SHA256, hostname::get()?.as_encoded_bytes()).as_ref());
        let path = blob.with_extension(format!("host-{}.incomplete", &host[..16]));
        let mut file =
            File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        let len = file.seek(io::SeekFrom::End(0))?;
        Ok(Self { file, path, len, is_resumable: true })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.len = 0;
        self.file.rewind()
    }

    /// Whether the bytes on the disk fit the etag, if that is a SHA-256.
    ///
    /// A large file's etag is the hash of its contents. A small file's is the name that Git gives
    /// it, which is also a SHA-256 in a repository whose commits have 64 digits.
    pub fn has_hash(&mut self, etag: &str) -> io::Result<bool> {
        if etag.len() != 64 || !cache::is_hex(etag) {
            return Ok(true);
        }
        let git_header = format!("blob {}\0", self.len);
        Ok(self.sha256("")? == etag || self.sha256(&git_header)? == etag)
    }

    fn sha256(&mut self, header: &str) -> io::Result<String> {
        let mut hash = Context::new(&SHA256);
        hash.update(header.as_bytes());
        let mut buffer = vec![0; 1 << 20];
        self.file.rewind()?;
        loop {
            match self.file.read(&mut buffer)? {
                0 => return Ok(hex(hash.finish().as_ref())),
                count => hash.update(&buffer[..count]),
            }
        }
    }

    /// Makes this the blob, once its bytes are on the disk.
    pub fn finish(self, blob: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, blob)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.is_resumable || self.len == 0 {
            // After `finish` there is nothing to remove.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

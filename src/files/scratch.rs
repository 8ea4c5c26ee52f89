//! The hidden files and folders that this process has made, so that a signal can remove them all.
//!
//! Nothing can tidy up after `kill -9`. So each is locked while it is being written, and a process
//! that is about to write first removes those in the folder whose lock has died with their owner.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

/// Held whenever a scratch path is made, renamed or removed, so that the list is always true.
static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn paths() -> MutexGuard<'static, Vec<PathBuf>> {
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What this process's temporary files start with.
pub(super) fn prefix() -> String {
    format!(".residuum-{}-", std::process::id())
}

/// A file or folder that is removed when this is dropped, unless it has been renamed.
#[derive(Debug)]
pub(super) struct Scratch(PathBuf, Option<fs::File>);

impl Scratch {
    /// Takes charge of the path that `create` makes.
    pub fn new<T>(create: impl FnOnce() -> io::Result<(T, PathBuf)>) -> io::Result<(T, Self)> {
        let mut paths = paths();
        let (created, path) = create()?;
        paths.push(path.clone());
        Ok((created, Self(path, None)))
    }

    /// A new file in `folder`.
    pub fn file(folder: &Path) -> io::Result<(fs::File, Self)> {
        // It is created as any file is, so that the user's umask decides who may read it.
        let create = |path: &Path| fs::File::create_new(path);
        Self::locked(folder, || {
            Ok(tempfile::Builder::new().prefix(&prefix()).make_in(folder, create)?.keep()?)
        })
    }

    /// A new folder in `parent`.
    pub fn folder(parent: &Path) -> io::Result<Self> {
        let create =
            || Ok(((), tempfile::Builder::new().prefix(&prefix()).tempdir_in(parent)?.keep()));
        Self::locked(parent, create).map(|((), scratch)| scratch)
    }

    fn locked<T>(
        folder: &Path,
        create: impl Fn() -> io::Result<(T, PathBuf)>,
    ) -> io::Result<(T, Self)> {
        remove_abandoned(folder);
        loop {
            let (created, mut scratch) = Self::new(&create)?;
            // A file system without locks must still be usable. Nothing there is taken for abandoned.
            scratch.1 = open_to_lock(&scratch.0).ok().filter(|file| file.lock().is_ok());
            // Another process may have removed it before it was locked.
            if scratch.0.exists() {
                return Ok((created, scratch));
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn rename(self, destination: &Path) -> io::Result<()> {
        let mut paths = paths();
        fs::rename(&self.0, destination)?;
        paths.retain(|path| *path != self.0);
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut paths = paths();
        if let Some(index) = paths.iter().position(|path| *path == self.0) {
            remove(&paths.swap_remove(index));
        }
    }
}

/// A network file system locks only what is open for writing, which a folder cannot be.
fn open_to_lock(path: &Path) -> io::Result<fs::File> {
    fs::File::options().write(true).open(path).or_else(|_| fs::File::open(path))
}

fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let rest = name.to_str().and_then(|name| name.strip_prefix(".residuum-"));
        let has_owner = rest
            .and_then(|rest| rest.split_once('-'))
            .is_some_and(|(id, _)| id.parse::<u32>().is_ok());
        // Some file systems grant a process a lock that it holds already, so our own are passed over.
        let is_of_another = has_owner && !paths().iter().any(|own| own.file_name() == Some(&name));
        if is_of_another
            && entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir())
            && let Ok(file) = open_to_lock(&entry.path())
            && file.try_lock().is_ok()
        {
            remove(&entry.path());
        }
    }
}

pub(super) fn remove(path: &Path) {
    // Nothing more can be done about a path that cannot be removed.
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

/// Removes every temporary file, folder and lock of this process, and ends it with `status`.
/// Until it has ended, other threads can neither start a file nor finish one.
pub fn abandon_all_and_exit(status: i32) -> ! {
    let paths = paths();
    paths.iter().for_each(|path| remove(path));
    std::process::exit(status)
}

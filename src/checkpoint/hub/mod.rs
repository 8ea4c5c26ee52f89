//! Files from the Hugging Face hub, through the cache that Python shares.

mod cache;
mod client;
mod failure;
#[cfg(test)]
mod mock;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    path::PathBuf,
    sync::{Mutex, OnceLock, PoisonError},
};

pub(super) use self::settings::Settings;
use self::{
    cache::Cache,
    client::{Client, Entry, Lookup},
    failure::Failure,
};
use super::repo::Progress;
use crate::{Error, Result};

/// One revision of one repository.
pub(super) struct Hub {
    id: String,
    revision: String,
    cache: Cache,
    client: Client,
    /// The commit that every file comes from: the cached one, or else the first that the hub names.
    commit: OnceLock<String>,
    /// Held while asking by revision, so that two threads cannot be told different commits.
    asking: Mutex<()>,
}

impl Hub {
    pub fn new(id: &str, revision: &str, settings: Settings) -> Self {
        let cache = Cache::new(&settings.cache, id);
        let commit = cache.commit(revision).map(OnceLock::from).unwrap_or_default();
        let client = Client::new(settings);
        Self {
            id: id.into(),
            revision: revision.into(),
            cache,
            client,
            commit,
            asking: Mutex::new(()),
        }
    }

    pub fn find(&self, names: &[&str], progress: &Progress) -> Result<Option<(usize, PathBuf)>> {
        let cached = |(index, name): (usize, &&str)| Some((index, self.cached(name)?));
        if let Some(found) = names.iter().enumerate().find_map(cached) {
            return Ok(Some(found));
        }
        for (index, name) in names.iter().enumerate() {
            let explain = |failure| self.error(name, failure);
            if let Some(entry) = self.lookup(name).map_err(explain)? {
                return Ok(Some((index, self.fetch(name, &entry, progress).map_err(explain)?)));
            }
        }
        // A mirror may answer a bare 404 for a missing file and a missing model alike.
        let config = "config.json";
        if self.commit.get().is_none() {
            self.lookup(config).map_err(|failure| self.error(config, failure))?;
        }
        match self.commit.get() {
            Some(_) => Ok(None),
            None if self.revision == "main" => Err(self.error(config, Failure::UnknownId)),
            None => Err(self.error(config, Failure::UnknownRevision)),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.cached(name).is_some() || matches!(self.lookup(name), Ok(Some(_)))
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.cache.snapshot(self.commit.get()?, name)).filter(|path| path.is_file())
    }

    fn lookup(&self, name: &str) -> Result<Option<Entry>, Failure> {
        let asking = self.asking.lock().unwrap_or_else(PoisonError::into_inner);
        let pinned = self.commit.get();
        let _asking = pinned.is_none().then_some(asking);
        if pinned.is_some_and(|commit| self.cache.is_absent(commit, name)) {
            return Ok(None);
        }
        let answer = match self.client.lookup(&self.id, pinned.unwrap_or(&self.revision), name) {
            Err(Failure::UnknownRevision) if pinned.is_some_and(|c| *c != self.revision) => {
                let path = self.cache.ref_path(&self.revision);
                return Err(Failure::StaleCommit(path.display().to_string()));
            }
            answer => answer?,
        };
        match answer {
            Lookup::Found(entry) => self.pin(&entry.commit).map(|()| Some(entry)),
            Lookup::Absent(None) => Ok(None),
            Lookup::Absent(Some(commit)) => {
                self.pin(&commit)?;
                // This only saves a request next time, so a read-only cache is no fault.
                let _ = self.cache.set_absent(&commit, name);
                Ok(None)
            }
        }
    }

    fn pin(&self, commit: &str) -> Result<(), Failure> {
        if self.commit.get().is_none() {
            self.cache.set_commit(&self.revision, commit)?;
        }
        if self.commit.get_or_init(|| commit.into()) != commit {
            return Err(Failure::Protocol("answers for another commit than the one asked for"));
        }
        Ok(())
    }

    fn fetch(&self, name: &str, entry: &Entry, progress: &Progress) -> Result<PathBuf, Failure> {
        let _lock = self.cache.lock(&entry.etag)?;
        let blob = self.cache.blob(&entry.etag);
        let whole = blob.metadata().is_ok_and(|b| entry.size.is_none_or(|size| size == b.len()));
        if !whole {
            let mut file = cache::temporary(&blob, ".incomplete")?;
            let report = |done, total| progress(name, done, total);
            self.client.download(&self.id, name, entry, &mut file, report)?;
            cache::finish(file, &blob)?;
        }
        self.cache.link(&entry.etag, &entry.commit, name)?;
        Ok(self.cache.snapshot(&entry.commit, name))
    }

    fn error(&self, name: &str, failure: Failure) -> Error {
        let id = match &*self.revision {
            "main" => self.id.clone(),
            revision => format!("{}@{revision}", self.id),
        };
        let problem = match failure {
            Failure::Disk(_) => {
                format!("cannot save {name} in {}: {failure}", self.cache.folder().display())
            }
            _ => format!("cannot get {name}: {failure}"),
        };
        Error::Download { id, problem }
    }
}

//! Files from the Hugging Face hub, through the cache that Python shares.

mod address;
mod client;
mod failure;
#[cfg(test)]
mod mock;
mod partial;
mod proxy;
mod retry;
mod settings;
#[cfg(test)]
mod tests;
mod writing;

use std::{
    path::PathBuf,
    sync::{
        Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ring::digest::{SHA256, digest};

use self::{
    client::{Client, Entry, Lookup},
    failure::Failure,
    partial::Partial,
    retry::Retries,
    settings::Settings,
};
use super::cache::{self, Cache, Variables};
use crate::{Error, Result};

/// Told a file's name, the bytes downloaded so far and its size.
type Progress<'a> = &'a dyn Fn(&str, u64, u64);

/// Every model has this file, so asking about it shows whether a model exists.
const CONFIG: &str = "config.json";
/// The longest that a run on cached files waits to hear about a file that it can do without.
const OPTIONAL_TIMEOUT: Duration = Duration::from_secs(5);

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
    /// Whether the hub has answered in this run.
    has_answered: AtomicBool,
    /// Whether the last look-up failed for good. The next is then tried only once, so that a hub
    /// that is down costs one series of pauses, and not one for each file.
    is_down: AtomicBool,
}

impl Hub {
    pub fn open(id: &str, revision: &str, variables: Variables) -> Result<Self> {
        Ok(Self::new(id, revision, Settings::from_variables(variables)?))
    }

    fn new(id: &str, revision: &str, settings: Settings) -> Self {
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
            has_answered: AtomicBool::new(false),
            is_down: AtomicBool::new(false),
        }
    }

    /// The same revision at the commit that the hub names now, which the cache then remembers.
    pub fn refreshed(&self) -> Result<Self> {
        let mut hub = Self::new(&self.id, &self.revision, self.client.settings.clone());
        if !cache::is_commit(&self.revision) {
            hub.commit.take();
            hub.check_exists()?;
        }
        Ok(hub)
    }

    pub fn find(&self, names: &[&str], progress: Progress) -> Result<Option<(usize, PathBuf)>> {
        if let Some(found) = self.commit.get().and_then(|commit| self.cache.first_of(commit, names))
        {
            return Ok(Some(found));
        }
        for (index, name) in names.iter().enumerate() {
            let explain = |failure| self.error(name, failure);
            if let Some(entry) = self.lookup(name).map_err(explain)? {
                return Ok(Some((index, self.fetch(name, &entry, progress).map_err(explain)?)));
            }
        }
        // A mirror may answer a bare 404 for a missing file and a missing model alike.
        self.check_exists().map(|()| None)
    }

    /// [`Hub::find`] for a file that a run can do without. A model that is in the cache must keep
    /// working with no network, so a hub that cannot be asked is taken not to have the file.
    pub fn find_optional(&self, name: &str, progress: Progress) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        let absence = self.absence_at_endpoint(name);
        let is_downloading = self.has_answered.load(Relaxed);
        let answer = if is_downloading {
            self.lookup(name)
        } else if self.commit.get().is_some_and(|commit| self.cache.is_absent(commit, &absence)) {
            return Ok(None);
        } else {
            let mut settings = self.client.settings.clone();
            settings.lookup_timeout = settings.lookup_timeout.min(OPTIONAL_TIMEOUT);
            self.lookup_once(&Client::new(settings), name)
        };
        if let (Ok(None), Some(commit)) = (&answer, self.commit.get())
            && !self.cache.is_absent(commit, name)
        {
            // This only saves a request next time, so a read-only cache is no fault.
            let _ = self.cache.set_absent(commit, &absence);
        }
        match answer {
            // A file that is known to exist may change the results, so the run needs it after all.
            Ok(Some(entry)) => {
                self.fetch(name, &entry, progress).map(Some).map_err(|why| self.error(name, why))
            }
            Ok(None) => Ok(None),
            Err(Failure::Offline) => Ok(None),
            // A line that fails in the middle of a download is no sign that the file is absent.
            Err(failure) if is_downloading && failure.is_transient() => {
                Err(self.error(name, failure))
            }
            Err(failure) => {
                log::warn!("{}. Going on without that file", self.error(name, failure));
                Ok(None)
            }
        }
    }

    /// The name under which a mirror's bare 404 for an optional file is remembered. Such an answer
    /// does not show that the commit lacks the file, so it holds for that mirror alone.
    fn absence_at_endpoint(&self, name: &str) -> String {
        // The address is hashed because it may hold a password.
        let hash = digest(&SHA256, self.client.settings.endpoint.as_bytes());
        let hex: String = hash.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{name}.at-{hex}")
    }

    /// Succeeds once the revision is known to have a commit.
    fn check_exists(&self) -> Result<()> {
        if self.commit.get().is_none() {
            self.lookup(CONFIG).map_err(|failure| self.error(CONFIG, failure))?;
        }
        match self.commit.get() {
            Some(_) => Ok(()),
            None if self.revision == "main" => Err(self.error(CONFIG, Failure::UnknownId)),
            None => Err(self.error(CONFIG, Failure::UnknownRevision)),
        }
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        Some(self.cache.first_of(self.commit.get()?, &[name])?.1)
    }

    fn lookup(&self, name: &str) -> Result<Option<Entry>, Failure> {
        let mut retries = Retries::new(&self.client.settings, name);
        loop {
            let failure = match self.lookup_once(&self.client, name) {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            if self.is_down.load(Relaxed) || !retries.pause_after(&failure) {
                self.is_down.store(failure.is_transient(), Relaxed);
                return Err(failure);
            }
        }
    }

    fn lookup_once(&self, client: &Client, name: &str) -> Result<Option<Entry>, Failure> {
        let asking = self.asking.lock().unwrap_or_else(PoisonError::into_inner);
        let pinned = self.commit.get();
        let _asking = pinned.is_none().then_some(asking);
        if pinned.is_some_and(|commit| self.cache.is_absent(commit, name)) {
            return Ok(None);
        }
        let answer = match client.lookup(&self.id, pinned.unwrap_or(&self.revision), name) {
            Err(Failure::UnknownRevision) if pinned.is_some_and(|c| *c != self.revision) => {
                return Err(Failure::StaleCommit);
            }
            answer => answer?,
        };
        self.has_answered.store(true, Relaxed);
        self.is_down.store(false, Relaxed);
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

    fn fetch(&self, name: &str, entry: &Entry, progress: Progress) -> Result<PathBuf, Failure> {
        let lock = self.cache.lock(&entry.etag)?;
        let blob = self.cache.blob(&entry.etag);
        let is_whole = (blob.metadata())
            .is_ok_and(|stored| entry.size.is_none_or(|size| size == stored.len()));
        if !is_whole {
            let mut partial = Partial::open(&blob, lock.works_on_this_host)?;
            self.download_and_verify(name, entry, &mut partial, progress)?;
            partial.finish(&blob)?;
        }
        self.cache.link(&entry.etag, &entry.commit, name)?;
        Ok(self.cache.snapshot(&entry.commit, name))
    }

    /// A wrong hash earns one more download, since the fault may be in what an earlier run left.
    fn download_and_verify(
        &self,
        name: &str,
        entry: &Entry,
        partial: &mut Partial,
        progress: Progress,
    ) -> Result<(), Failure> {
        for is_last_try in [false, true] {
            self.download(name, entry, partial, progress)?;
            if partial.has_hash(&entry.etag)? {
                return Ok(());
            }
            partial.clear()?;
            if !is_last_try {
                log::warn!("{name} has the wrong SHA-256; downloading it once more");
            }
        }
        Err(Failure::WrongHash)
    }

    /// Fills `partial`, through any number of failures as long as the file keeps growing.
    fn download(
        &self,
        name: &str,
        entry: &Entry,
        partial: &mut Partial,
        progress: Progress,
    ) -> Result<(), Failure> {
        let report = |done, total| progress(name, done, total);
        let mut retries = Retries::new(&self.client.settings, name);
        let mut furthest = partial.len();
        report(furthest, entry.size.unwrap_or(0));
        while entry.size != Some(partial.len()) {
            let Err(failure) = self.client.download(&self.id, name, entry, partial, report) else {
                break;
            };
            // Bytes that are sent again are no progress, or a server that ignores ranges and always
            // fails halfway would be asked for ever.
            if partial.len() > furthest {
                furthest = partial.len();
                retries = Retries::new(&self.client.settings, name);
            }
            if !retries.pause_after(&failure) {
                return Err(failure);
            }
        }
        Ok(())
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

//! What stands in for the hub in a build without the feature `hub`: the cache alone.

use std::path::PathBuf;

use super::cache::{self, Cache, Variables};
use crate::{Error, Result};

/// Nothing is downloaded, so there is never any progress to report.
type Progress<'a> = &'a dyn Fn(&str, u64, u64);

/// One revision of one repository, as far as it is cached.
#[derive(Clone)]
pub(super) struct Hub {
    id: String,
    revision: String,
    cache: Cache,
    commit: String,
}

impl Hub {
    pub fn open(id: &str, revision: &str, variables: Variables) -> Result<Self> {
        let cache = Cache::new(&cache::root(variables)?, id);
        let Some(commit) = cache.commit(revision) else {
            let problem = format!(
                "there is no such folder, and the revision {revision} is not in the cache, {}",
                cache.folder().display()
            );
            return Err(needs_the_feature(id, &problem));
        };
        Ok(Self { id: id.into(), revision: revision.into(), cache, commit })
    }

    pub fn refreshed(&self) -> Result<Self> {
        if cache::is_commit(&self.revision) {
            return Ok(self.clone());
        }
        Err(needs_the_feature(&self.id, "only the hub knows its newest commit"))
    }

    /// A file that is not cached may still be on the hub, so it counts as absent only if the cache
    /// says that it is.
    pub fn find(&self, names: &[&str], _: Progress) -> Result<Option<(usize, PathBuf)>> {
        if let Some(found) = self.cache.first_of(&self.commit, names) {
            return Ok(Some(found));
        }
        match names.iter().find(|name| !self.cache.is_absent(&self.commit, name)) {
            Some(name) => Err(needs_the_feature(&self.id, &format!("{name} is not in the cache"))),
            None => Ok(None),
        }
    }

    pub fn find_optional(&self, name: &str, _: Progress) -> Result<Option<PathBuf>> {
        Ok(self.cache.first_of(&self.commit, &[name]).map(|(_, path)| path))
    }
}

fn needs_the_feature(id: &str, problem: &str) -> Error {
    let problem = format!("{problem}; downloading needs the `hub` feature");
    Error::Download { id: id.into(), problem }
}

//! Reading the cache that Python's hub client shares. This needs no network, and writes nothing.
//!
//! ```text
//! models--ORG--NAME/refs/REVISION             the commit that a branch or a tag was last seen at
//!                   snapshots/COMMIT/FILE     a link to the file's blob
//!                   .no_exist/COMMIT/FILE     an empty file, if the commit is known to lack it
//! ```

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use crate::{Error, Result};

/// Gives the value of an environment variable. Tests have their own.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// The folder that holds the cache and the token, unless those are placed elsewhere.
pub fn home(variables: Variables) -> Option<PathBuf> {
    path_in("HF_HOME", variables).or_else(|| {
        let usual = std::env::home_dir().map(|home| home.join(".cache"));
        Some(path_in("XDG_CACHE_HOME", variables).or(usual)?.join("huggingface"))
    })
}

/// The folder that holds every cached repository.
pub fn root(variables: Variables) -> Result<PathBuf> {
    path_in("HF_HUB_CACHE", variables)
        .or_else(|| path_in("HUGGINGFACE_HUB_CACHE", variables))
        .or_else(|| Some(home(variables)?.join("hub")))
        .ok_or_else(|| Error::Input("there is no home folder for downloads; set HF_HOME".into()))
}

/// The path in a variable that is not empty, with a leading `~`, `$NAME` and `${NAME}` expanded. A
/// name that is not set stays as it is written, as it does in Python, so that both programs arrive
/// at the same cache.
pub fn path_in(name: &str, variables: Variables) -> Option<PathBuf> {
    let path = PathBuf::from(variables(name).filter(|value| !value.is_empty())?);
    let path = match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    };
    let Some(text) = path.to_str() else { return Some(path) };
    let lookup = |name: &str| variables(name)?.into_string().ok();
    Some(shellexpand::env_with_context_no_errors(text, lookup).into_owned().into())
}

/// Whether `text` is a full commit hash, SHA-1 or SHA-256, and so safe as a folder's name.
pub fn is_commit(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && is_hex(text)
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// One repository's part of the cache. Callers pass only commits, revisions and names that they
/// have checked.
#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        Self { folder: root.join(format!("models--{}", id.replace('/', "--"))) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    /// The commit that `revision` was last seen at.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.ref_path(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    pub fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// The index and path of the first of `names` that is cached for a commit.
    pub fn first_of(&self, commit: &str, names: &[&str]) -> Option<(usize, PathBuf)> {
        let paths = names.iter().map(|name| self.snapshot(commit, name));
        paths.enumerate().find(|(_, path)| path.is_file())
    }

    pub fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).is_file()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root_under(variables: &[(&str, &str)]) -> PathBuf {
        root(&|name| variables.iter().find(|v| v.0 == name).map(|v| v.1.into())).unwrap()
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let all = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
        for (skip, cache) in ["/a", "/b/hub", "/c/huggingface/hub"].into_iter().enumerate() {
            assert_eq!(root_under(&all[skip..]), Path::new(cache));
        }
    }

    #[test]
    fn variables_are_expanded_in_paths() {
        for (name, path, cache) in [
            ("HF_HOME", "$SCRATCH/hf", "/scratch/hf/hub"),
            ("HF_HUB_CACHE", "${SCRATCH}2", "/scratch2"),
            ("XDG_CACHE_HOME", "$SCRATCH", "/scratch/huggingface/hub"),
            ("HF_HOME", "/a/$UNSET", "/a/$UNSET/hub"),
        ] {
            assert_eq!(root_under(&[(name, path), ("SCRATCH", "/scratch")]), Path::new(cache));
        }
    }
}

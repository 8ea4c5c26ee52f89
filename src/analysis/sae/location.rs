//! Where a dictionary's files are: a folder, or a folder within a repository of the hub.

use std::path::{Path, PathBuf};

use crate::{Error, Repo, Result};

#[derive(Clone)]
pub(super) struct Location {
    /// As the user wrote it, with any folders that have been entered since.
    pub given: PathBuf,
    pub repo: Repo,
    /// The folder within `repo`, without a slash at its end.
    inner: Option<String>,
}

impl Location {
    /// Opens a folder, `org/name` or `org/name:folder`.
    pub fn open(given: &Path) -> Result<Self> {
        let parts = given.to_str().filter(|_| !given.exists()).and_then(|id| id.split_once(':'));
        let repo = Repo::open(parts.map_or(given, |(id, _)| Path::new(id)))?;
        let inner = parts.map(|(_, folder)| folder.trim_end_matches('/').to_owned());
        Ok(Self { given: given.into(), repo, inner })
    }

    /// A folder within this one.
    pub fn enter(&self, folder: &str) -> Self {
        let inner = Some(self.within(folder));
        Self { given: self.given.join(folder), repo: self.repo.clone(), inner }
    }

    /// A file's name from the top of the repository.
    fn within(&self, name: &str) -> String {
        self.inner.as_ref().map_or(name.into(), |folder| format!("{folder}/{name}"))
    }

    /// The first of some files that exists, with its index, if any does.
    pub fn look_for(&self, names: &[&str]) -> Result<Option<(usize, PathBuf)>> {
        let paths: Vec<_> = names.iter().map(|name| self.within(name)).collect();
        self.repo.find(&paths.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// The same, where one of them must exist.
    pub fn find(&self, names: &[&str]) -> Result<(usize, PathBuf)> {
        let missing = || Error::file(&self.given, format!("there is no {}", names.join(" or ")));
        self.look_for(names)?.ok_or_else(missing)
    }

    /// A file that the dictionary can do without.
    pub fn find_optional(&self, name: &str) -> Result<Option<PathBuf>> {
        self.repo.find_optional(&self.within(name))
    }

    /// The name of the folder itself, also when it is given as `.`.
    pub fn name(&self) -> Option<String> {
        let folder = self.inner.as_ref().map_or(&*self.given, Path::new);
        let name = folder.file_name().map(ToOwned::to_owned);
        let name = name.or_else(|| Some(folder.canonicalize().ok()?.file_name()?.to_owned()));
        name?.into_string().ok()
    }

    /// The `config.json` of a whole run of sparsify, which lies beside its dictionaries' folders.
    /// Unless it `is_needed`, a cached dictionary does without one that cannot be fetched.
    pub fn run_config(&self, is_needed: bool) -> Result<Option<PathBuf>> {
        const NAME: &str = "config.json";
        let Some(folder) = &self.inner else {
            return Ok(Some(self.given.join("..").join(NAME)).filter(|path| path.is_file()));
        };
        let name = folder.rsplit_once('/').map_or(NAME.into(), |(run, _)| format!("{run}/{NAME}"));
        if !is_needed {
            return self.repo.find_optional(&name);
        }
        Ok(self.repo.find(&[&name])?.map(|(_, path)| path))
    }
}

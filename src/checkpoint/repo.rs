//! Where a model's files come from.

use std::{
    fmt,
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

#[cfg(not(feature = "hub"))]
use super::cache_only::Hub;
#[cfg(feature = "hub")]
use super::hub::Hub;
use super::{cache::Variables, gguf::files::names_on_hub};
use crate::{Error, Result, error::ensure};

/// Told a file's name, the bytes downloaded so far and its size.
type Progress = dyn Fn(&str, u64, u64) + Send + Sync;

/// A model's files: a folder, a repository on the Hugging Face hub, or one GGUF file in either.
///
/// Hub files are downloaded on first use into the cache that Python's client uses. All files of
/// one `Repo` and its clones come from one commit. A download that fails is retried and resumed,
/// and each retry is reported as a warning through the `log` crate. Without the `hub` feature,
/// only what is in that cache can be opened.
///
/// ```
/// use residuum::{Model, Repo};
///
/// let repo = Repo::open("tests/reference/tiny/gpt2-relu")?; // or "openai-community/gpt2"
/// assert_eq!(Model::from_repo(&repo)?.dims().layers, 2);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Repo {
    location: PathBuf,
    hub: Option<Arc<Hub>>,
    /// If the model is a GGUF, the names that it may have. No file beside it is then the model's.
    gguf_names: Option<Vec<String>>,
    progress: Arc<Progress>,
    /// One that was given apart from the model's own files.
    pub(super) adapter: Option<Arc<Self>>,
}

impl Repo {
    /// Opens a folder or a GGUF file if there is one of this name, and otherwise a hub id: `name` or
    /// `org/name`, with an optional `@revision`. A GGUF on the hub is named after a colon, by its type
    /// or its file: `org/name:Q4_K_M`. This does not use the network.
    ///
    /// # Errors
    /// If the argument is neither a folder nor a valid id, or, without the `hub` feature, is an id
    /// that is not in the cache.
    pub fn open(id_or_dir: impl AsRef<Path>) -> Result<Self> {
        Self::open_under(id_or_dir.as_ref(), &|name| std::env::var_os(name))
    }

    fn open_under(path: &Path, variables: Variables) -> Result<Self> {
        ensure!(!path.as_os_str().is_empty(), "no model is named: give a folder or a hub id");
        let progress = Arc::new(|_: &str, _, _| ());
        let repo =
            Self { location: path.into(), hub: None, gguf_names: None, progress, adapter: None };
        match path.metadata() {
            Ok(found) if found.is_dir() => return Ok(repo),
            Ok(found) if found.is_file() && is_gguf(path) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                return Ok(Self { gguf_names: Some(vec![name.into()]), ..repo });
            }
            Ok(_) => {
                let problem = "is a file, and no GGUF; give the folder that holds config.json and \
                               the weights";
                return Err(Error::file(path, problem));
            }
            Err(error) if is_absent(&error) => {}
            Err(error) => return Err(Error::io(path)(error)),
        }
        let problem =
            "no such folder, and not a hub id (`name`, `org/name` or `org/name@revision`)";
        let text = path.to_str().unwrap_or_default();
        let (text, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
        if tag.is_none() && text.ends_with(".gguf") {
            return Err(Error::file(path, "no such file"));
        }
        let (id, revision) = (split_id(text).filter(|_| tag.is_none_or(stays_inside)))
            .ok_or_else(|| Error::file(path, problem))?;
        let hub = Some(Arc::new(Hub::open(id, revision, variables)?));
        Ok(Self { hub, gguf_names: tag.map(|tag| names_on_hub(id, tag)), ..repo })
    }

    /// Opens a repository that one of this one's files names. Its downloads are reported alike.
    pub(super) fn open_another(&self, name: &str) -> Result<Self> {
        Ok(Self { progress: self.progress.clone(), ..Self::open(name)? })
    }

    pub(super) fn is_folder(&self) -> bool {
        self.hub.is_none()
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.gguf_names.is_some()
    }

    pub(super) fn gguf_names(&self) -> Option<&[String]> {
        self.gguf_names.as_deref()
    }

    /// The GGUF that this names, if it names one.
    #[cfg(feature = "text")]
    pub(crate) fn gguf(&self) -> Result<Option<super::formats::gguf::Gguf>> {
        self.open_gguf(super::formats::mapped::map)
    }

    /// Calls `report(file, done, total)`, in bytes, during each download. A finished download ends
    /// with `done == total`; until then `total` is 0 if the server states no size. Calls for
    /// different files may come from several threads at once.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(report), ..self }
    }

    /// Moves a cached branch or tag on to the commit that the hub names now. Without this it stays
    /// at the commit that was first downloaded. A folder or a commit is returned as it is.
    ///
    /// The cache remembers the new commit, for later runs and for Python. Files that have not
    /// changed are not downloaded again, and clones made before this call keep the old commit.
    ///
    /// ```no_run
    /// use residuum::{Model, Repo};
    ///
    /// let model = Model::from_repo(&Repo::open("openai-community/gpt2")?.refresh()?)?;
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the hub cannot be asked, or has no such model or revision. The cache is then unchanged.
    pub fn refresh(self) -> Result<Self> {
        if let Some(hub) = &self.hub {
            return Ok(Self { hub: Some(Arc::new(hub.refreshed()?)), ..self });
        }
        Ok(self)
    }

    /// The repository that holds this model's tokenizer: an adapter's if that has one, and else the
    /// model's own. If that has none, its config may have a `tokenizer_name`, as those of
    /// TransformerLens's toy models do.
    #[cfg(feature = "text")]
    pub(crate) fn of_tokenizer(&self) -> Result<Self> {
        let has_tokenizer = |repo: &Self| -> Result<bool> {
            Ok(repo.find_optional("tokenizer.json")?.is_some()
                || repo.find_optional("vocab.json")?.is_some())
        };
        // An adapter or a config that cannot be read is the model's to report.
        let (base, adapter) = self.base_and_adapter().unwrap_or_else(|_| (self.clone(), None));
        if let Some(adapter) = adapter
            && has_tokenizer(&adapter)?
        {
            return Ok(adapter);
        }
        let config = base.find_optional("config.json").ok().flatten();
        let config = config.and_then(|path| crate::config::Config::read(path).ok());
        let name = config.as_ref().and_then(|config| config.value("tokenizer_name").as_str());
        match name.filter(|name| !name.is_empty()) {
            Some(name) if !has_tokenizer(&base)? => self.open_another(name),
            _ => Ok(base),
        }
    }

    /// The local path of a file that a run can do without. Unlike [`Repo::find`], this gives `None`
    /// if the file is not cached and the hub cannot be asked.
    ///
    /// # Errors
    /// Otherwise as for [`Repo::find`].
    pub fn find_optional(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(hub) = self.hub.as_ref().filter(|_| stays_inside(name) && !self.is_gguf()) {
            return hub.find_optional(name, &*self.progress);
        }
        Ok(self.find(&[name])?.map(|(_, path)| path))
    }

    /// The index and local path of the first of `names` that the repository has, downloaded if
    /// need be. A cached file wins over an earlier name that would take the network to look up.
    ///
    /// # Errors
    /// If a name leads out of the repository, or a download fails.
    pub fn find(&self, names: &[&str]) -> Result<Option<(usize, PathBuf)>> {
        if self.is_gguf() { Ok(None) } else { self.find_any(names) }
    }

    /// [`find`](Self::find), also among the files beside a GGUF.
    pub(super) fn find_any(&self, names: &[&str]) -> Result<Option<(usize, PathBuf)>> {
        if let Some(name) = names.iter().find(|name| !stays_inside(name)) {
            let problem = format!("{name:?} is not the name of a file inside the model's folder");
            return Err(Error::file(&self.location, problem));
        }
        if let Some(hub) = &self.hub {
            return hub.find(names, &*self.progress);
        }
        for (index, name) in names.iter().enumerate() {
            let path = if self.is_gguf() {
                self.location.with_file_name(name)
            } else {
                self.location.join(name)
            };
            // A dangling link counts, so that reading it reports the real fault.
            match path.symlink_metadata() {
                Ok(_) => return Ok(Some((index, path))),
                Err(error) if is_absent(&error) => {}
                Err(error) => return Err(Error::io(&path)(error)),
            }
        }
        Ok(None)
    }

    /// The names in the folder, sorted. The hub is asked only about files by name, so it lists none.
    pub(crate) fn names_in_folder(&self) -> Result<Vec<String>> {
        if self.hub.is_some() {
            return Ok(Vec::new());
        }
        let mut names = Vec::new();
        for entry in self.location.read_dir().map_err(Error::io(&self.location))? {
            names.extend(entry.map_err(Error::io(&self.location))?.file_name().into_string());
        }
        names.sort();
        Ok(names)
    }

    /// The folder or id as it was given.
    pub fn location(&self) -> &Path {
        &self.location
    }
}

impl fmt::Debug for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Repo").field(&self.location).finish()
    }
}

/// Ollama and the hub's cache keep such files under their hashes, so the first bytes count too.
fn is_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    let read = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start));
    path.extension().is_some_and(|end| end == "gguf") || read.is_ok() && start == *b"GGUF"
}

fn is_absent(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Whether joining `name` to a folder gives a path below that folder, on every platform.
fn stays_inside(name: &str) -> bool {
    !name.contains(|c: char| c == '\\' || c == ':' || c.is_control())
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// The repository and revision of a well-formed hub id.
fn split_id(text: &str) -> Option<(&str, &str)> {
    let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
    let is_name = |part: &str| {
        (1..=96).contains(&part.len())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && part.trim_matches(['-', '.']) == part
    };
    // The cache spells the slash as `--`, so an id with one could pose as another.
    let valid = id.splitn(2, '/').all(is_name) && !id.contains("--") && !id.contains("..");
    (valid && stays_inside(revision)).then_some((id, revision))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_gives_the_first_file_that_it_has() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let repo = Repo::open(root).unwrap();
        let found = repo.find(&["absent", "src/lib.rs", "Cargo.toml"]).unwrap();
        assert_eq!(found, Some((1, root.join("src/lib.rs"))));
        assert_eq!(repo.find(&["absent"]).unwrap(), None);
    }

    #[test]
    fn a_name_cannot_leave_the_folder() {
        let repo = Repo::open(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap();
        let absolute = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        for name in ["../Cargo.toml", "text/../../Cargo.toml", absolute, "..\\x", "C:x", ""] {
            assert!(repo.find(&[name]).is_err(), "{name}");
        }
    }

    /// CI runs this with the feature `hub` and without it.
    #[test]
    fn a_cached_id_opens_without_the_network() {
        let (root, commit) = (tempfile::tempdir().unwrap(), "a".repeat(40));
        let put = |name: &str, bytes: &[u8]| {
            let path = root.path().join("models--org--model").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bytes).unwrap();
        };
        put("refs/main", commit.as_bytes());
        put(&format!(".no_exist/{commit}/absent"), b"");
        let folder = Path::new("tests/reference/tiny/gpt2-relu");
        for name in ["config.json", "model.safetensors"] {
            put(&format!("snapshots/{commit}/{name}"), &std::fs::read(folder.join(name)).unwrap());
        }
        let variables = |name: &str| match name {
            "HF_HUB_CACHE" => Some(root.path().into()),
            "HF_HUB_OFFLINE" => Some("1".into()),
            _ => None,
        };
        let open = |id: &str| Repo::open_under(id.as_ref(), &variables);

        let expected = crate::Model::load(folder).unwrap().logits(&[5, 17]).unwrap();
        for id in ["org/model".into(), format!("org/model@{commit}")] {
            let model = crate::Model::from_repo(&open(&id).unwrap()).unwrap();
            assert_eq!(model.logits(&[5, 17]).unwrap(), expected);
        }
        let gguf = "tests/fixtures/gguf/llama.gguf";
        put(&format!("snapshots/{commit}/model.q8_0.gguf"), &std::fs::read(gguf).unwrap());
        let expected = crate::Model::load(gguf).unwrap().logits(&[5, 7]).unwrap();
        for id in ["org/model:Q8_0", "org/model@main:model.q8_0.gguf"] {
            let model = crate::Model::from_repo(&open(id).unwrap()).unwrap();
            assert_eq!(model.logits(&[5, 7]).unwrap(), expected);
        }
        let repo = open("org/model").unwrap();
        assert_eq!(repo.find(&["absent"]).unwrap(), None);
        assert_eq!(repo.find_optional("unknown").unwrap(), None);

        let remedy = if cfg!(feature = "hub") { "HF_HUB_OFFLINE" } else { "the `hub` feature" };
        for error in [
            repo.find(&["absent", "unknown"]).unwrap_err(),
            repo.refresh().unwrap_err(),
            open("org/model@v2").and_then(|other| other.find(&["config.json"])).unwrap_err(),
        ] {
            assert!(error.to_string().contains(remedy), "{error}");
        }
    }

    #[test]
    fn an_id_may_name_a_revision() {
        assert_eq!(split_id("gpt2"), Some(("gpt2", "main")));
        assert_eq!(split_id("org/m-1.4b@step1000"), Some(("org/m-1.4b", "step1000")));
        assert_eq!(split_id("org/m@refs/pr/1"), Some(("org/m", "refs/pr/1")));
    }
}

//! Builds a model from a Hugging Face checkpoint.

mod config;
mod family;
#[cfg(feature = "hub")]
mod hub;
pub(crate) mod mapped;
#[cfg(feature = "analysis")]
pub(crate) mod npz;
mod repo;
mod rope;
#[cfg(feature = "analysis")]
pub(crate) mod save;
mod strided;
mod tensors;
pub(crate) mod torch;
mod unread;
mod weight_files;
mod zip;

use std::path::Path;

pub use repo::Repo;

use crate::{Error, Model, Result, config::Config};

impl Model {
    /// Opens a checkpoint: a folder or, with the `hub` feature, a Hugging Face id.
    ///
    /// The weights are safetensors or, failing those, `pytorch_model.bin`, its shards or a `.pth`
    /// file. A pickle is read as data: nothing that it names is run.
    ///
    /// The weights are mapped, not read, so this takes milliseconds. Only a pickled tensor that is
    /// compressed or not contiguous is copied. **The files must not be changed in place while the
    /// model lives**: reading a mapped file that was cut short ends the process with `SIGBUS`.
    /// Deleting a file, or renaming another over it, is safe.
    ///
    /// # Errors
    /// If a file is missing or damaged, a tensor does not fit the config, a setting that changes
    /// the arithmetic is not implemented, or an adapter lies beside the weights.
    pub fn load(id_or_folder: impl AsRef<Path>) -> Result<Self> {
        Self::from_repo(&Repo::open(id_or_folder)?)
    }

    /// [`Model::load`], from a [`Repo`] that may report a download's progress.
    ///
    /// # Errors
    /// As for [`Model::load`].
    pub fn from_repo(repo: &Repo) -> Result<Self> {
        let config = read_config(repo)?;
        let mut parts = family::build(&config, repo)?;
        if config.has_remote_code() {
            log::warn!(
                "{}: the code that `auto_map` names is not run. The model is read as its \
                 `model_type` says, as transformers reads it without `trust_remote_code`",
                config.path.display()
            );
        }
        if let Some(stop_tokens) = stop_tokens(repo)? {
            parts.special.ends = stop_tokens;
        }
        Ok(Self::new(parts))
    }
}

/// The stop tokens of `generation_config.json`. In transformers that file takes the place of
/// `config.json` during generation, unless it is missing or cannot be read. Its other keys are
/// defaults for transformers' sampler, and so cannot matter under a [`Sampling`](crate::Sampling).
fn stop_tokens(repo: &Repo) -> Result<Option<Vec<u32>>> {
    let Some(path) = repo.find_optional("generation_config.json")? else { return Ok(None) };
    match Config::read(path) {
        Ok(generation) => Ok(Some(generation.special_tokens().ends)),
        Err(error) => {
            log::warn!("{error}. Generation stops at the tokens of config.json instead");
            Ok(None)
        }
    }
}

/// `config.json`, if it describes the whole model. transformers applies an adapter that lies beside
/// it, or in its place.
fn read_config(repo: &Repo) -> Result<Config> {
    let config = repo.find(&["config.json"])?;
    if let Some(path) = repo.find_optional("adapter_config.json")? {
        let problem = "this is an adapter, such as a LoRA, and adapters are not supported. Merge it \
                       with peft's `merge_and_unload` and save that model, or for the base model \
                       give a folder without this file";
        return Err(Error::file(&path, problem));
    }
    let problem = "there is no config.json; expected a Hugging Face checkpoint";
    Config::read(config.ok_or_else(|| Error::file(repo.location(), problem))?.1)
}

/// A clone made without Git LFS holds a few lines of text in place of each large file.
pub(crate) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::file(
            path,
            "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
        ));
    }
    Ok(())
}

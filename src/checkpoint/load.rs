//! From a repository to a model.

use std::path::Path;

use super::{
    config::{Config, read_config},
    family,
    repo::Repo,
};
use crate::{Model, Result};

impl Model {
    /// Opens a checkpoint: a folder or a Hugging Face id. Without the `hub` feature, an id must be
    /// in the cache already.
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

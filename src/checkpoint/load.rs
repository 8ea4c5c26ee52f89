//! From a repository to a model.

use std::{path::Path, rc::Rc};

use super::{
    adapter::Adapter,
    config::{Config, read_config},
    family,
    formats::{self, mapped},
    gguf,
    in_memory::Tensor,
    repo::Repo,
    tensors::Origin,
};
use crate::{
    Model, Result,
    error::ensure,
    model::{Bytes, Parts},
};

impl Model {
    /// Opens a checkpoint: a folder, a GGUF file or a Hugging Face id. Without the `hub` feature, an id must be
    /// in the cache already.
    ///
    /// The weights are safetensors or, failing those, `pytorch_model.bin`, its shards or a `.pth`
    /// file. A pickle is read as data: nothing that it names is run.
    ///
    /// A LoRA adapter that lies beside the weights is applied. One that lies alone is applied to the
    /// model that it names. For any other, see [`Repo::with_adapter`].
    ///
    /// The weights are mapped, not read, so this takes milliseconds. Only a pickled tensor that is
    /// compressed or not contiguous is copied. **The files must not be changed in place while the
    /// model lives**: reading a mapped file that was cut short ends the process with `SIGBUS`.
    /// Deleting a file, or renaming another over it, is safe. [`Model::read`] has no such condition.
    ///
    /// # Errors
    /// If a file is missing or damaged, a tensor does not fit the config, or a setting that changes
    /// the arithmetic is not implemented.
    pub fn load(id_or_folder: impl AsRef<Path>) -> Result<Self> {
        Self::from_repo(&Repo::open(id_or_folder)?)
    }

    /// [`Model::load`], from a [`Repo`] that may report a download's progress.
    ///
    /// # Errors
    /// As for [`Model::load`].
    pub fn from_repo(repo: &Repo) -> Result<Self> {
        Self::of_files(repo, mapped::map, formats::open)
    }

    /// Like [`Model::load`], with a copy of the weights in private memory. No file is mapped, so any
    /// may be changed afterwards.
    ///
    /// # Errors
    /// As for [`Model::load`], and if there is no memory for the copy.
    pub fn read(id_or_folder: impl AsRef<Path>) -> Result<Self> {
        Self::of_files(&Repo::open(id_or_folder)?, mapped::copy, formats::copy)
    }

    /// A model from the text of a `config.json`, and its tensors under the names that a checkpoint
    /// gives them. It reads no file, and copies no matrix.
    ///
    /// ```
    /// use residuum::{Model, weights::Tensor};
    ///
    /// # let folder = std::path::Path::new("tests/reference/tiny/gpt2-relu");
    /// # let config = std::fs::read_to_string(folder.join("config.json")).unwrap();
    /// # let safetensors = std::fs::read(folder.join("model.safetensors")).unwrap();
    /// let model = Model::from_tensors(&config, Tensor::all_in(safetensors)?)?;
    /// # assert_eq!(model.logits(&[5, 17])?, Model::load(folder)?.logits(&[5, 17])?);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the config is not a JSON object, a tensor is missing, left over or of another shape, or a
    /// setting that changes the arithmetic is not implemented.
    pub fn from_tensors(
        config_json: &str,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<Self> {
        let config = Config::parse(Path::new("the config"), config_json)?;
        let tensors = tensors.into_iter().map(|(name, tensor)| tensor.named(name.into()));
        Ok(Self::new(build(&config, &Origin::InMemory(tensors.collect()))?))
    }

    /// The two functions either map a file or copy it, and the second lists its tensors too.
    fn of_files(
        repo: &Repo,
        bytes: fn(&Path) -> Result<Bytes>,
        open: formats::Open,
    ) -> Result<Self> {
        let (repo, adapter) = &repo.base_and_adapter()?;
        if let Some(file) = repo.open_gguf(bytes)? {
            ensure!(adapter.is_none(), "an adapter needs its model's checkpoint, and not a GGUF");
            return Ok(Self::new(gguf::build(file)?));
        }
        let mut config = read_config(repo)?;
        let adapter = adapter.as_ref().map(|repo| Adapter::read(repo, open)).transpose()?;
        if let Some(vocab) = adapter.as_ref().and_then(Adapter::vocabulary) {
            config.values.insert("vocab_size".into(), vocab.into());
        }
        let mut parts = build(&config, &Origin::Files(repo, open, adapter.map(Rc::new)))?;
        if let Some(stop_tokens) = stop_tokens(repo)? {
            parts.special.ends = stop_tokens;
        }
        Ok(Self::new(parts))
    }
}

fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let parts = family::build(config, origin)?;
    if config.has_remote_code() {
        log::warn!(
            "{}: the code that `auto_map` names is not run. The model is read as its \
             `model_type` says, as transformers reads it without `trust_remote_code`",
            config.path.display()
        );
    }
    Ok(parts)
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

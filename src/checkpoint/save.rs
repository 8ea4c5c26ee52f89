//! Writes a checkpoint that transformers loads.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use safetensors::tensor::TensorView;
use serde_json::Value;

use super::{
    config::read_config,
    formats,
    repo::Repo,
    weight_files::{NAMED_FILE, weight_files},
};
use crate::{Error, Model, Result, error::ensure, files};

/// The files beside the weights that are carried over from another checkpoint.
const COMPANIONS: [&str; 9] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];

/// The companion files that `source` has.
fn companions(source: &Repo) -> Result<Vec<(&'static str, PathBuf)>> {
    let mut files = Vec::new();
    for name in COMPANIONS {
        let is_spare = matches!(name, "vocab.json" | "merges.txt")
            && files.iter().any(|(name, _)| *name == "tokenizer.json");
        match source.find_optional(name) {
            Ok(path) => files.extend(path.map(|path| (name, path))),
            Err(_) if is_spare => {}
            Err(error) => return Err(error),
        }
    }
    if !files.iter().any(|(name, _)| matches!(*name, "tokenizer.json" | "vocab.json")) {
        let source = source.location().display();
        log::warn!("no tokenizer.json of {source} is at hand, so the checkpoint has none");
    }
    Ok(files)
}

/// Writes a new folder, with the tokenizer of `source` if there is one.
pub(crate) fn save(
    folder: &Path,
    mut config: Value,
    source: Option<&Repo>,
    write_weights: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    // Otherwise transformers would round what was computed here to the source's type.
    config["dtype"] = "float32".into();
    config["torch_dtype"] = "float32".into();
    config.as_object_mut().map(|config| config.remove(NAMED_FILE));
    let companions = source.map(companions).transpose()?.unwrap_or_default();
    files::write_folder(folder, |folder| {
        for (name, path) in &companions {
            files::write(&folder.join(name), &std::fs::read(path).map_err(Error::io(path))?)?;
        }
        files::write(&folder.join("config.json"), format!("{config:#}\n").as_bytes())?;
        write_weights(&folder.join("model.safetensors"))
    })
}

impl Repo {
    /// Refuses a model that [`Model::save`] could not write.
    pub(crate) fn check_can_be_saved(&self) -> Result<()> {
        let problem = if self.is_gguf() {
            "a new checkpoint cannot be made from a GGUF file; give the model's folder or id"
        } else if self.base_and_adapter()?.1.is_some() {
            "a new checkpoint cannot be made under an adapter; merge that first, with peft's \
             `merge_and_unload`"
        } else if read_config(self)?.has("quantization_config") {
            "a new checkpoint cannot be made from quantised weights"
        } else {
            return Ok(());
        };
        Err(Error::file(self.location(), problem))
    }
}

impl Model {
    /// Writes this model into a new folder as a complete checkpoint, with its tokenizer. `source` is
    /// where it was loaded from. Matrices that [`with_mlp_update`](Self::with_mlp_update) changed are
    /// stored as `f32`, and the rest as they were.
    ///
    /// # Errors
    /// If the folder holds anything or cannot be written, or `source` is another model's.
    pub fn save(&self, source: &Repo, folder: impl AsRef<Path>) -> Result<()> {
        source.check_can_be_saved()?;
        let mut rebuilt = (*Self::from_repo(source)?.parts).clone();
        let mut changed = BTreeMap::<&str, Cow<[u8]>>::new();
        for (stored, block) in rebuilt.blocks.iter_mut().zip(self.blocks()) {
            let Some((stored, mlp)) = stored.mlp.as_mut().zip(block.mlp()) else { continue };
            for (stored, part) in stored.network.parts_mut().iter_mut().zip(mlp.network.parts()) {
                stored.output = part.output.clone();
                if part.output.copied.is_some() {
                    // Experts that share a tensor lie one after another in it.
                    let bytes = part.output.bytes.get();
                    let tensor = changed.entry(&part.output.name);
                    tensor.and_modify(|known| known.to_mut().extend(bytes)).or_insert(bytes.into());
                }
            }
        }
        ensure!(
            Self::new(rebuilt).fingerprint() == self.fingerprint(),
            "the model was not loaded from {source:?}"
        );
        save_changed(folder.as_ref(), source, &changed)
    }
}

/// Writes a copy of a checkpoint in which some tensors hold other `f32` bytes.
fn save_changed(folder: &Path, source: &Repo, changed: &BTreeMap<&str, Cow<[u8]>>) -> Result<()> {
    let config = read_config(source)?;
    let mut stored = Vec::new();
    for file in weight_files(&config, source)?.1 {
        stored.extend(formats::open(&file)?.into_values());
    }
    let mut tensors = Vec::new();
    for tensor in &stored {
        let (dtype, bytes) = match changed.get(&*tensor.name) {
            Some(bytes) => (safetensors::Dtype::F32, &**bytes),
            None => (tensor.dtype, tensor.bytes.get()),
        };
        let view = TensorView::new(dtype, tensor.shape.clone(), bytes);
        tensors
            .push((tensor.name.clone(), view.map_err(|error| Error::file(&tensor.path, error))?));
    }
    // Wide types first, so that every tensor is aligned.
    tensors.sort_by_key(|(_, view)| std::cmp::Reverse(view.dtype().bitsize()));
    save(folder, config.values.into(), Some(source), |path| {
        files::write_tensors(path, tensors, ("format", "pt"))
    })
}

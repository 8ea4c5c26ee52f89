//! The model that an autoencoder or a set of transcoders was trained on.

use std::path::{Path, PathBuf};

use super::{formats::Description, location::Location, origin::Origin, transcoder};
use crate::{Error, Result};

/// The folder or hub id of the model that an autoencoder or some transcoders were trained on, if
/// their files name one. No weights are read.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// let config = r#"{"d_in": 512, "d_sae": 16, "model_name": "pythia-70m-deduped"}"#;
/// residuum::files::write(&folder.path().join("cfg.json"), config.as_bytes())?;
/// let model = residuum::analysis::sae::model_of(folder.path())?;
/// assert_eq!(model, Some("EleutherAI/pythia-70m-deduped".into()));
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If the files cannot be read, or their name for the model is neither a hub id, nor a folder, nor a
/// short name of TransformerLens's that is known here.
pub fn model_of(folder_or_id: impl AsRef<Path>) -> Result<Option<PathBuf>> {
    let given = folder_or_id.as_ref();
    let origin = match transcoder::origin_of_set(given)? {
        Some(origin) => origin,
        None => Description::read(&Location::open(given)?)?.origin,
    };
    let Some(name) = &origin.model else { return Ok(None) };
    let unknown = |what: &str| {
        let problem = format!("it was trained on {name:?}, {what}; name the model with --model");
        Error::file(given, problem)
    };
    if !origin.options["checkpoint_index"].is_null() {
        return Err(unknown("at a `checkpoint_index` whose revision is not known here"));
    }
    let id = match hub_id(name) {
        Some(id) => id,
        None if Path::new(name).is_dir() => return Ok(Some(name.into())),
        None if name.split('/').count() == 2 && !name.starts_with(['.', '/']) => name.clone(),
        None => return Err(unknown("which is no folder here and no known model of the hub")),
    };
    Ok(Some(with_revision(id, &origin).into()))
}

/// How a file that is saved names a model: a folder in a way that holds from anywhere.
pub(super) fn to_record(folder_or_id: &Path) -> String {
    let path = folder_or_id.canonicalize().unwrap_or_else(|_| folder_or_id.into());
    path.to_string_lossy().into_owned()
}

fn with_revision(id: String, origin: &Origin) -> String {
    let prefix = if id.starts_with("stanford-crfm/") { "checkpoint-" } else { "step" };
    match (origin.options["revision"].as_str(), origin.options["checkpoint_value"].as_u64()) {
        (Some(revision), _) => format!("{id}@{revision}"),
        (None, Some(step)) => format!("{id}@{prefix}{step}"),
        (None, None) => id,
    }
}

/// The hub's id for one of TransformerLens's short names, whose case does not count.
fn hub_id(name: &str) -> Option<String> {
    let name = name.to_lowercase();
    let name = name
        .strip_prefix("eleutherai/")
        .filter(|rest| rest.starts_with("pythia-"))
        .unwrap_or(&name);
    if name.contains('/') {
        return None;
    }
    let words: Vec<&str> = name.split('-').collect();
    let from = |first: usize| words[first..].join("-");
    // The hub's names have capitals, as in `Qwen2.5-0.5B-Instruct`.
    let titled = |words: &[&str]| {
        let title = |word: &&str| match word.split_at_checked(1) {
            Some((first, rest)) if !first.starts_with(|c: char| c.is_ascii_digit()) => {
                first.to_uppercase() + rest
            }
            _ => word.to_uppercase(),
        };
        words.iter().map(title).collect::<Vec<_>>().join("-")
    };
    let is_size = |word: &str| word.starts_with(|c: char| c.is_ascii_digit());
    Some(match words[..] {
        ["gpt2"] | ["gpt2", "small"] => "openai-community/gpt2".into(),
        ["gpt2", "medium" | "large" | "xl"] => format!("openai-community/{name}"),
        ["distilgpt2" | "distillgpt2"] | ["distil" | "distill", "gpt2"] => {
            "distilbert/distilgpt2".into()
        }
        ["pythia", size, ..] if is_size(size) => {
            // The models were renamed once, to count their embeddings.
            let renamed = [
                ("19m", "70m"),
                ("125m", "160m"),
                ("350m", "410m"),
                ("800m", "1b"),
                ("1.3b", "1.4b"),
                ("2.7b", "2.8b"),
                ("6.7b", "6.9b"),
                ("13b", "12b"),
            ];
            let now = renamed.iter().find(|(then, _)| *then == size).map_or(size, |(_, now)| now);
            format!("EleutherAI/{}", name.replacen(size, now, 1))
        }
        ["gpt", "neo", "125m"] | ["gpt", "neox", "20b"] | ["gpt", "j", "6b"] => {
            format!("EleutherAI/{name}")
        }
        ["gpt", "neo", size] if is_size(size) => format!("EleutherAI/gpt-neo-{}", titled(&[size])),
        ["opt", size] if is_size(size) => format!("facebook/{name}"),
        ["gemma" | "medgemma", _, ..] => format!("google/{name}"),
        ["phi", "3"] => "microsoft/Phi-3-mini-4k-instruct".into(),
        ["phi", _] => format!("microsoft/{name}"),
        ["qwen1.5" | "qwen2" | "qwen2.5" | "qwen3", _, ..] => format!("Qwen/{}", titled(&words)),
        ["llama", "2", _] | ["llama", "2", _, "chat"] => format!("meta-llama/Llama-{}-hf", from(1)),
        ["mistral", "7b"] | ["mistral", "7b", "instruct"] => {
            format!("mistralai/{}-v0.1", titled(&words))
        }
        ["tiny", "stories", "1l", "21m"] => "roneneldan/TinyStories-1Layer-21M".into(),
        ["tiny", "stories", "2l", "33m"] => "roneneldan/TinyStories-2Layers-33M".into(),
        ["tiny", "stories", _] | ["tiny", "stories", "instruct", _] => {
            format!("roneneldan/TinyStories-{}", titled(&words[2..]))
        }
        ["gelu", depth] => format!("NeelNanda/GELU_{}512W_C4_Code", titled(&[depth])),
        ["attn", "only", depth] if is_size(depth) => {
            format!("NeelNanda/Attn_Only_{}512W_C4_Code", titled(&[depth]))
        }
        _ => return None,
    })
}

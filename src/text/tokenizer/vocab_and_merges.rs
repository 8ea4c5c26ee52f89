//! `vocab.json` and `merges.txt`, which hold a tokenizer's model and nothing of the steps around it.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::read_text;
use crate::{Error, Repo, Result};

/// What `tokenizer.json` would hold of them.
pub(super) fn tokenizer_json(repo: &Repo, vocab_path: &Path) -> Result<String> {
    let vocab: Map<String, Value> = serde_json::from_str(&read_text(vocab_path)?)
        .map_err(|error| Error::file(vocab_path, format!("not a JSON object: {error}")))?;
    let Some((_, merges_path)) = repo.find(&["merges.txt"])? else {
        return Err(Error::file(repo.location(), "has vocab.json, but not its merges.txt"));
    };
    let merges_text = read_text(&merges_path)?;
    let mut merges = Vec::new();
    for (index, line) in merges_text.lines().enumerate() {
        if line.is_empty() || line.starts_with("#version") {
            continue;
        }
        let is_merge = |(first, second): &(&str, &str)| {
            [first, second, &*format!("{first}{second}")]
                .iter()
                .all(|token| vocab.contains_key(*token))
        };
        merges.push(line.split_once(' ').filter(is_merge).ok_or_else(|| {
            let problem = format!(
                "line {}: expected two tokens of vocab.json that together make a third",
                index + 1
            );
            Error::file(&merges_path, problem)
        })?);
    }
    Ok(json!({"model": {"type": "BPE", "vocab": vocab, "merges": merges}}).to_string())
}

//! Where a repository keeps its chat template.

use std::path::PathBuf;

use serde_json::Value;

use crate::{Error, Repo, Result, config::Config, limits, read, text::printable::excerpt};

/// The template's file and its source. As in transformers, a file of its own wins over the
/// tokenizer's config. `chat_template.json` is where older multimodal models keep theirs.
pub fn read(repo: &Repo) -> Result<(PathBuf, String)> {
    if let Some(gguf) = repo.gguf()? {
        let problem = "has no chat template; give plain text without `--chat`, or use a chat model";
        let source = gguf.setting("tokenizer.chat_template").as_str();
        let source = source.ok_or_else(|| Error::file(&gguf.path, problem))?;
        limits::check("the bytes of a chat template", source.len(), limits::CONFIG_BYTES)?;
        return Ok((gguf.path.to_path_buf(), source.into()));
    }
    if let Some(path) = repo.find_optional("chat_template.jinja")? {
        let source = read::text(&path, limits::CONFIG_BYTES)?;
        read::refuse_lfs_pointer(&path, source.as_bytes())?;
        return Ok((path, source));
    }
    for name in ["tokenizer_config.json", "chat_template.json"] {
        let Some(path) = repo.find_optional(name)? else { continue };
        let config = Config::read(&path)?;
        let source = match config.value("chat_template") {
            Value::Null => continue,
            Value::String(source) => Ok(source.clone()),
            several => default_of(several),
        };
        let source = source.map_err(|problem| Error::file(&path, problem))?;
        return Ok((path, source));
    }
    let problem = "has no chat template in chat_template.jinja, tokenizer_config.json or \
                   chat_template.json; give plain text without `--chat`, or use a chat model";
    Err(Error::file(repo.location(), problem))
}

/// The template named `default`, of a list of `{name, template}` or an object of templates.
fn default_of(several: &Value) -> Result<String, String> {
    let named: Vec<(&str, &Value)> = match several {
        Value::Array(list) => list
            .iter()
            .filter_map(|item| Some((item["name"].as_str()?, &item["template"])))
            .collect(),
        Value::Object(by_name) => by_name.iter().map(|(name, source)| (&**name, source)).collect(),
        _ => return Err("`chat_template` must be text, or a list of {name, template}".into()),
    };
    let default = named.iter().find(|(name, _)| *name == "default");
    default.and_then(|(_, source)| source.as_str()).map(Into::into).ok_or_else(|| {
        let names: Vec<_> = named.iter().map(|(name, _)| *name).collect();
        format!(
            "no chat template is named `default`; the names are [{}]",
            excerpt(&names.join(", "))
        )
    })
}

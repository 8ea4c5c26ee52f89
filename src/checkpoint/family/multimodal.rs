//! The text model in a checkpoint that also reads images or sound.

use crate::{
    Result,
    checkpoint::{
        config::Config,
        tensors::{Origin, Tensors},
    },
};

/// The modules that text alone never reaches. The last drafts tokens for speculative decoding.
const LEFT_OUT: [&str; 7] = [
    "vision_tower",
    "multi_modal_projector",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "visual",
    "mtp",
];

/// The text model's settings, with those that it takes from the whole. A text model's are its own.
pub(super) fn text_config(config: &Config, model_type: &str) -> Result<Config> {
    if config.value("model_type") == model_type {
        return Ok(config.clone());
    }
    if !config.has("text_config") {
        return Err(config.invalid("expected `text_config` to be an object".into()));
    }
    let mut text = config.inner("text_config")?;
    text.values.insert("model_type".into(), model_type.into());
    for name in ["bos_token_id", "eos_token_id", "tie_word_embeddings", "auto_map"] {
        text.values.extend(config.get(&[name])?.map(|(_, value)| (name.into(), value.clone())));
    }
    Ok(text)
}

/// Its tensors, under the names that they would have alone. All of `text` must have been read.
pub(super) fn text_tensors(config: &Config, text: &Config, origin: &Origin) -> Result<Tensors> {
    text.finish_model()?;
    Tensors::open(config, origin, "model.")?.rename(|name| {
        let is_left_out = name.split('.').next().is_some_and(|module| LEFT_OUT.contains(&module));
        let name = name.strip_prefix("language_model.").unwrap_or(name);
        (!is_left_out).then(|| name.strip_prefix("model.").unwrap_or(name))
    })
}

//! From a repository's files to the tokenizer that transformers 5 makes of them.

use std::{collections::BTreeMap, path::Path};

use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use tokenizers::{
    DecoderWrapper, Normalizer, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    Tokenizer, TokenizerImpl, models::bpe::BPE, processors::template::TemplateProcessing,
};

use super::{class::Class, guarded, read_text, settings::Settings, vocab_and_merges};
use crate::{Error, Repo, Result};

/// Reading this skips the library's detour through a JSON tree to find the kind of model.
type BpeTokenizer = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// A JSON object whose values stay text, since a vocabulary is slow to parse.
type Parts = BTreeMap<String, Box<RawValue>>;

/// `path` is that of `tokenizer.json` or of `vocab.json`.
pub(super) fn build(repo: &Repo, path: &Path) -> Result<(Tokenizer, Settings)> {
    let invalid = |error: &dyn std::fmt::Display| {
        Error::file(path, format!("not a valid tokenizer: {error}"))
    };
    let is_whole = !path.ends_with("vocab.json");
    let mut settings = Settings::load(repo)?;
    if !is_whole {
        settings.require_byte_level_class()?;
    }
    let json =
        if is_whole { read_text(path)? } else { vocab_and_merges::tokenizer_json(repo, path)? };
    let parse = |json: &str| serde_json::from_str::<Parts>(json).map_err(|error| invalid(&error));
    let mut parts = parse(&json)?;
    drop(json);
    let mut model = parse(parts.remove("model").as_ref().map_or("{}", |model| model.get()))?;
    let mentions =
        |part: &str, text: &str| parts.get(part).is_some_and(|raw| raw.get().contains(text));

    // A class's steps would make nonsense of another kind of vocabulary. Many files of Llama 3's kind
    // name Llama 2's class, and transformers takes those as they are too.
    let is_byte_level = mentions("pre_tokenizer", "ByteLevel") || mentions("decoder", "ByteLevel");
    let fits = model.contains_key("merges") && is_byte_level == settings.class.is_byte_level();
    // This key was meant for a loader, and has that effect wherever it was saved by mistake.
    let trusts_file = settings.config.value("trust_remote_code") == true;
    if is_whole && (trusts_file || !fits) && settings.class != Class::Other {
        settings.class = Class::Generic;
    }
    // This asks for a pattern that parts upper case from lower, which a file saved under it has.
    if settings.is_for("mistral") && !mentions("pre_tokenizer", r"\\p{Lu}") {
        settings.config.only(&json!({"fix_mistral_regex": false}))?;
    }
    let named = settings.named_tokens();
    let [steps, of_model] =
        settings.class.steps(&settings.config, named.get("unk_token").map(|text| &**text))?;
    // With `tokenizer.json`, the settings count for nothing here, and only two classes overrule it.
    let surrounding = match settings.class {
        _ if !is_whole => Some([
            settings.config.flag("add_bos_token", false)?,
            settings.config.flag("add_eos_token", false)?,
        ]),
        Class::GptNeoX => Some([false, false]),
        Class::CodeLlama => Some([true, false]),
        _ => None,
    };
    let splits_special_tokens = settings.config.flag("split_special_tokens", false)?;

    let tokenizer = guarded(|| {
        lay_over(&mut model, &of_model)?;
        lay_over(&mut parts, &steps)?;
        parts.insert("model".into(), to_raw_value(&std::mem::take(&mut model))?);
        let json = serde_json::to_string(&std::mem::take(&mut parts))?;
        let mut tokenizer: Tokenizer = match serde_json::from_str::<BpeTokenizer>(&json) {
            Ok(bpe) => bpe.into(),
            Err(_) => json.parse()?,
        };
        tokenizer.with_padding(None).with_truncation(None)?;
        tokenizer.set_encode_special_tokens(splits_special_tokens);
        let new_tokens = settings.new_tokens(&tokenizer);
        if !new_tokens.is_empty() {
            tokenizer.add_tokens(new_tokens)?;
        }
        if let Some(wanted) = surrounding {
            surround(&mut tokenizer, &named, wanted)?;
        }
        Ok(tokenizer)
    });
    let tokenizer = tokenizer.map_err(|error| invalid(&error))?;
    if settings.class == Class::Other {
        // These pass if they only repeat what `tokenizer.json` does.
        let pieces = guarded(|| Ok(tokenizer.encode("a", false)?.get_tokens().concat()));
        let adds_space = pieces.is_ok_and(|pieces| pieces.starts_with(['Ġ', '▁']));
        let done =
            json!({"do_lower_case": lowers_case(&tokenizer), "add_prefix_space": adds_space});
        settings.config.only(&done)?;
    }
    settings.finish()?;
    Ok((tokenizer, settings))
}

fn lay_over(parts: &mut Parts, replacements: &Value) -> serde_json::Result<()> {
    for (name, value) in replacements.as_object().into_iter().flatten() {
        parts.insert(name.clone(), to_raw_value(value)?);
    }
    Ok(())
}

/// Puts the beginning-of-text token before each prompt, or the end-of-text token after it, or both.
pub(super) fn surround(
    tokenizer: &mut Tokenizer,
    named: &BTreeMap<String, String>,
    [before, after]: [bool; 2],
) -> tokenizers::Result<()> {
    let token = |key: &'static str, is_wanted: bool| {
        Some((key, tokenizer.token_to_id(named.get(key).filter(|_| is_wanted)?)?))
    };
    let [first, last] = [token("bos_token", before), token("eos_token", after)];
    let template = [first.map(|(key, _)| key), Some("$A"), last.map(|(key, _)| key)];
    let mut builder = TemplateProcessing::builder();
    builder.try_single(template.into_iter().flatten().collect::<Vec<_>>())?;
    builder.special_tokens(first.into_iter().chain(last).collect::<Vec<_>>());
    tokenizer.with_post_processor(Some(builder.build()?));
    Ok(())
}

fn lowers_case(tokenizer: &Tokenizer) -> bool {
    let mut text = "A".into();
    let normalized = tokenizer.get_normalizer().map(|step| guarded(|| step.normalize(&mut text)));
    normalized.is_some() && text.get().contains('a')
}

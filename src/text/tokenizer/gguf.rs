//! The tokenizer in a GGUF's header.
//!
//! The header has the tokens, and either their merges or SentencePiece's scores. Of the steps before
//! those it has only a name, for which llama.cpp knows a pattern.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer,
    models::bpe::{BPE, Vocab},
};

use super::{build::surround, guarded};
use crate::{Error, Result, checkpoint::formats::gguf::Gguf};

const ADVICE: &str = "give token ids in place of text (`--tokens`, or lists of ids in a task file)";

/// What comes before and after the merges.
struct Steps {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    /// Whether a word that is a token is taken whole, and a text starts with the beginning-of-text
    /// token unless the header says otherwise.
    is_like_llama3: bool,
}

fn byte_level_steps(name: &str) -> Option<Steps> {
    const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
    // Qwen3.5 counts a combining mark as a letter.
    let letters = if name == "qwen35" { r"\p{L}\p{M}" } else { r"\p{L}" };
    let split = |word: &str, digits: usize, after_signs: &str| {
        let signs = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*");
        let pattern = format!(r"{word}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+");
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        vec![split, bytes(false)]
    };
    let word = format!(r"{CONTRACTION}|{LEAD}[{letters}]+");
    let cased_word = |ending: &str| {
        let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}")
    };
    let splitters = match name {
        "gpt-2" | "phi-2" | "olmo" | "mpt" => vec![bytes(true)],
        "smollm" => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        "llama-bpe" | "llama3" | "llama-v3" | "dbrx" | "smaug-bpe" => split(&word, 3, ""),
        "qwen2" | "qwen35" | "deepseek-r1-qwen" => split(&word, 1, ""),
        "tekken" => split(&cased_word(""), 1, "/"),
        "gpt-4o" => split(&cased_word(&format!("{CONTRACTION}?")), 3, "/"),
        _ => return None,
    };
    let composes = matches!(name, "olmo" | "mpt" | "qwen2" | "qwen35" | "deepseek-r1-qwen");
    Some(Steps {
        normalizer: if composes { json!({"type": "NFC"}) } else { Value::Null },
        pre_tokenizer: json!({"type": "Sequence", "pretokenizers": splitters}),
        decoder: bytes(true),
        is_like_llama3: name.starts_with("llama") || name == "tekken",
    })
}

fn sentence_piece_steps(prepends_space: bool) -> Steps {
    let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders =
        vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if prepends_space {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    Steps {
        normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
        pre_tokenizer: Value::Null,
        decoder: json!({"type": "Sequence", "decoders": decoders}),
        is_like_llama3: false,
    }
}

/// SentencePiece joins the two neighbours that make the token with the best score.
fn merges_by_score<'a>(tokens: &[&'a str], scores: &[Value]) -> Vec<(&'a str, &'a str)> {
    let scores = scores.iter().map(|score| score.as_f64().unwrap_or(f64::NEG_INFINITY));
    let mut ranked = Vec::from_iter(tokens.iter().zip(scores));
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    // No piece is long, and cutting a damaged one everywhere would take long.
    let cuts =
        |token: &'a str| token.char_indices().skip(1).take(256).map(|(at, _)| token.split_at(at));
    ranked.into_iter().flat_map(|(token, _)| cuts(token)).collect()
}

/// The tokenizer, and the text of each special token that has a name, such as `eos_token`.
pub(super) fn build(gguf: &Gguf) -> Result<(Tokenizer, BTreeMap<String, String>)> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let refuse = |name: &str| {
        let supported = format!("that tokenizer is not known; {ADVICE}");
        Error::unsupported(&gguf.path, &key(name), gguf.setting(&key(name)), &supported)
    };
    let flag = |name: &str, default: bool| gguf.setting(&key(name)).as_bool().unwrap_or(default);
    let texts = |name| gguf.list(&key(name)).iter().map(|text| text.as_str().unwrap_or_default());
    let tokens: Vec<&str> = texts("tokens").collect();
    if tokens.is_empty() {
        return Err(Error::file(&gguf.path, format!("has no tokenizer; {ADVICE}")));
    }
    let architecture = gguf.setting("general.architecture").as_str().unwrap_or_default();
    let is_gemma4 = gguf.setting(&key("model")) == "gemma4";
    let is_sentence_piece = is_gemma4 || gguf.setting(&key("model")) == "llama";
    let listed_merges = || texts("merges").filter_map(|merge| merge.split_once(' ')).collect();
    let (steps, mut merges) = if is_gemma4 {
        (sentence_piece_steps(false), listed_merges())
    } else if is_sentence_piece {
        let merges = merges_by_score(&tokens, gguf.list(&key("scores")));
        (sentence_piece_steps(flag("add_space_prefix", true)), merges)
    } else if gguf.setting(&key("model")) == "gpt2" {
        // Older files name no pattern. These architectures have only ever had one.
        let usual = [("gpt2", "gpt-2"), ("phi2", "gpt-2"), ("gptneox", "olmo"), ("qwen2", "qwen2")];
        let usual = usual.iter().find(|(own, _)| *own == architecture).map(|(_, name)| *name);
        let steps = gguf.setting(&key("pre")).as_str().or(usual).and_then(byte_level_steps);
        (steps.ok_or_else(|| refuse("pre"))?, listed_merges())
    } else {
        return Err(refuse("model"));
    };
    let ids: HashMap<&str, u32> = tokens.iter().copied().zip(0..).collect();
    merges.retain(|&(a, b)| {
        ids.contains_key(a) && ids.contains_key(b) && ids.contains_key(&*[a, b].concat())
    });
    let names = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
    let named = BTreeMap::from_iter(names.into_iter().filter_map(|(own, theirs)| {
        Some((format!("{own}_token"), tokens.get(gguf.token_id(theirs)? as usize)?.to_string()))
    }));

    let tokenizer = guarded(|| {
        let vocab: Vocab = ids.iter().map(|(&text, &id)| (text.to_owned(), id)).collect();
        let merges = merges.iter().map(|&(a, b)| (a.into(), b.into())).collect();
        let mut model = BPE::builder().vocab_and_merges(vocab, merges);
        model = model.byte_fallback(is_sentence_piece).ignore_merges(steps.is_like_llama3);
        if let Some(unknown) = named.get("unk_token").filter(|_| is_sentence_piece) {
            model = model.unk_token(unknown.clone()).fuse_unk(true);
        }
        let mut tokenizer = Tokenizer::new(model.build()?);
        // The library's steps borrow their names from the text that they are read from.
        let text = json!([steps.normalizer, steps.pre_tokenizer, steps.decoder]).to_string();
        let steps_read: (Option<NormalizerWrapper>, Option<PreTokenizerWrapper>, DecoderWrapper) =
            serde_json::from_str(&text)?;
        tokenizer.with_normalizer(steps_read.0)?;
        tokenizer.with_pre_tokenizer(steps_read.1).with_decoder(Some(steps_read.2));

        // The types 2 and 3 are special tokens, and 4 is text that is matched before any other step.
        let added = tokens.iter().zip(gguf.list(&key("token_type"))).filter_map(|(&text, kind)| {
            let kind = kind.as_u64().filter(|kind| (2..=4).contains(kind))?;
            // The header does not say that Phi-3's special tokens take the white space after them.
            let strips = architecture == "phi3"
                && is_sentence_piece
                && !["<unk>", "<s>", "<|endoftext|>"].contains(&text);
            Some(AddedToken::from(text, kind != 4).normalized(false).rstrip(strips))
        });
        tokenizer.add_tokens(added.collect::<Vec<_>>())?;
        let adds_bos = flag("add_bos_token", is_sentence_piece || steps.is_like_llama3);
        surround(&mut tokenizer, &named, [adds_bos, flag("add_eos_token", false)])?;
        Ok(tokenizer)
    });
    let invalid = |error| Error::file(&gguf.path, format!("not a valid tokenizer: {error}"));
    Ok((tokenizer.map_err(invalid)?, named))
}

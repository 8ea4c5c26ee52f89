//! The files beside `tokenizer.json`, read as transformers 5 reads them.
//!
//! `tokenizer_config.json` names the tokenizer's class and its settings, and can add tokens. If it
//! has no `added_tokens_decoder`, it is of an older kind, and `special_tokens_map.json` and
//! `added_tokens.json` are read as well.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

use super::class::Class;
use crate::{Error, Repo, Result, config::Config};

/// The keys that name one special token each, in the order in which new ones get their ids.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// These are about padding, cutting, decoding or where the files came from, or else set up a slow
/// tokenizer, whose work `tokenizer.json` holds. Special tokens and chat templates are honoured
/// elsewhere.
const IDLE: &str = "
    _* *_token *_token_id *_file added_tokens_decoder chat_template auto_map
    additional_special_tokens extra_special_tokens model_specific_special_tokens
    spaces_between_special_tokens
    backend is_local local_files_only name_or_path processor_class from_slow use_fast
    unsloth_* vocab_size model_input_names return_token_type_ids
    model_max_length max_len max_length stride truncation* padding* pad_to_multiple_of pad_token_type_id
    clean_up_tokenization_spaces errors use_default_system_prompt fix_mistral_regex
    add_prefix_space trim_offsets legacy sp_model_kwargs extra_ids do_basic_tokenize
    tokenize_chinese_chars strip_accents keep_accents remove_space
";

pub(super) struct Settings {
    /// `tokenizer_config.json`, with any `special_tokens_map.json` laid over it.
    pub config: Config,
    pub class: Class,
    /// `added_tokens.json`: each token's id.
    older_added_tokens: Config,
    /// The model's `config.json`.
    model: Config,
}

impl Settings {
    /// Each file may be absent. One that cannot be read is an error, since the ids depend on it.
    pub fn load(repo: &Repo) -> Result<Self> {
        let absent = |name: &str| Config::new(repo.location().join(name), json!({}));
        let read =
            |name: &str| repo.find_optional(name)?.map_or_else(|| absent(name), Config::read);
        let mut config = read("tokenizer_config.json")?;
        let mut older_added_tokens = absent("added_tokens.json")?;
        if !config.has("added_tokens_decoder") {
            let mut older = read("special_tokens_map.json")?.values;
            older.retain(|key, _| key != "additional_special_tokens" || !config.has(key));
            config.values.extend(older);
            older_added_tokens = read("added_tokens.json")?;
        }
        let model = read("config.json")?;
        let named = config.text_if_any(&["tokenizer_class"])?;
        let named = named.or(model.text_if_any(&["tokenizer_class"])?);
        let class = Class::of(named, model.value("model_type").as_str());
        Ok(Self { config, class, older_added_tokens, model })
    }

    pub fn is_for(&self, model_type: &str) -> bool {
        self.model.value("model_type") == model_type
    }

    /// Other classes keep a `vocab.json` too and split text otherwise, so none is guessed.
    pub fn require_byte_level_class(&mut self) -> Result<()> {
        let named = [&self.config, &self.model].map(|file| file.value("tokenizer_class").as_str());
        let named = named.into_iter().flatten().next();
        // The types whose class is overruled have it overruled in favour of `tokenizer.json`.
        if self.class == Class::Generic {
            self.class = Class::of(named, None);
        }
        if self.class.is_byte_level() {
            return Ok(());
        }
        let named = named.map_or("not given".into(), |class| format!("{class:?}"));
        let supported = "without tokenizer.json, tokenizer_config.json must name GPT2Tokenizer, \
                         CodeGenTokenizer, GPTNeoXTokenizer, Qwen2Tokenizer or Qwen3_5Tokenizer";
        Err(Error::unsupported(&self.config.path, "tokenizer_class", named, supported))
    }

    /// Accounts for the keys that are left. A class that is known here reads no others.
    pub fn finish(&self) -> Result<()> {
        self.config.only(&json!({"fast_tokenizer_files": [], "init_inputs": []}))?;
        let is_known = self.class != Class::Other && !self.config.has("auto_map");
        self.config.ignore(if is_known { "*" } else { IDLE });
        self.config.finish(
            "the tokenizer's own class may read it, and only its tokenizer.json is run. If that \
             file is enough, remove this key from a copy of the config",
        )
    }

    /// The model's `bos_token_id`.
    pub fn bos_of_model(&self) -> Option<u32> {
        self.model.value("bos_token_id").as_u64()?.try_into().ok()
    }

    /// The text of each special token that has a name, such as `eos_token`.
    pub fn named_tokens(&self) -> BTreeMap<String, String> {
        self.named().into_iter().map(|(name, token)| (name, token.content)).collect()
    }

    /// The special tokens that have a name, in the order in which new ones get their ids.
    fn named(&self) -> Vec<(String, AddedToken)> {
        let settings = self.config.with_defaults(&self.class.special_tokens()).values;
        let usual = NAMED_TOKENS.iter().filter_map(|&name| settings.get_key_value(name));
        let is_own = |name: &str| name.ends_with("_token") && !NAMED_TOKENS.contains(&name);
        let own = settings.iter().filter(|(name, _)| is_own(name));
        let grouped = ["extra_special_tokens", "model_specific_special_tokens"];
        let grouped = grouped.iter().filter_map(|key| settings.get(*key)?.as_object()).flatten();
        let named = usual.chain(own).chain(grouped);
        named.filter_map(|(name, token)| Some((name.clone(), special_token(token)?))).collect()
    }

    /// The tokens that `tokenizer` lacks or treats otherwise, in the order in which they get ids.
    pub fn new_tokens(&self, tokenizer: &Tokenizer) -> Vec<AddedToken> {
        let present = tokenizer.get_added_vocabulary();
        let is_present = |token: &AddedToken| present.get_vocab().contains_key(&token.content);
        let special_tokens = self.special_tokens();

        let mut by_id = BTreeMap::new();
        for (content, id) in &self.older_added_tokens.values {
            let is_special = special_tokens.iter().any(|token| token.content == *content);
            let token = AddedToken::from(content.as_str(), is_special);
            if let Some(id) = id.as_u64().filter(|_| !is_present(&token)) {
                by_id.insert(id, token);
            }
        }
        let listed = self.config.value("added_tokens_decoder").as_object();
        for (id, token) in listed.into_iter().flatten() {
            let (Ok(id), Some(token)) = (id.parse::<u32>(), added_token(token, false)) else {
                continue;
            };
            if present.get_added_tokens_decoder().get(&id) != Some(&token) {
                by_id.insert(id.into(), token);
            }
        }

        let mut tokens: Vec<AddedToken> = by_id.into_values().collect();
        for token in special_tokens {
            if !is_present(&token) && !tokens.iter().any(|other| other.content == token.content) {
                tokens.push(token);
            }
        }
        tokens
    }

    fn special_tokens(&self) -> Vec<AddedToken> {
        let named = self.named().into_iter().map(|(_, token)| token);
        let lists = ["extra_special_tokens", "additional_special_tokens"];
        let mut lists = lists.iter().filter_map(|key| self.config.value(key).as_array());
        // The second is the older name of the first.
        let listed = lists.find(|list| !list.is_empty()).into_iter().flatten();
        named.chain(listed.filter_map(special_token)).collect()
    }
}

fn special_token(value: &Value) -> Option<AddedToken> {
    added_token(value, true)
}

/// A token that is written as its text, or as an object with its text and some of its flags.
fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str())?;
    let flag = |key: &str, default: bool| value[key].as_bool().unwrap_or(default);
    let special = is_special || flag("special", false);
    let token = AddedToken::from(content, special)
        .single_word(flag("single_word", false))
        .lstrip(flag("lstrip", false))
        .rstrip(flag("rstrip", false))
        .normalized(flag("normalized", !special));
    Some(token)
}

//! What a tokenizer's class in transformers 5 decides.
//!
//! The classes of our families take only the vocabulary, the merges, the added tokens and the
//! post-processor from `tokenizer.json`. They put their own steps around those, whatever it says.

use serde_json::{Value, json};

use crate::{Result, config::Config};

const END_OF_TEXT: &str = "<|endoftext|>";
/// What Qwen's tokenizers take for a word. Unlike GPT-2's pattern, it splits numbers into digits.
const QWEN_WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Qwen3.5's, in which a combining mark belongs to its word.
const QWEN_3_5_WORD: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Gpt2,
    GptNeoX,
    /// It has a pattern for a word.
    Qwen(&'static str),
    Llama,
    CodeLlama,
    Gemma,
    /// It takes `tokenizer.json` as it is.
    Generic,
    /// A class of another family, such as BERT's. Its `tokenizer.json` is taken as it is too, but
    /// what it makes of a setting is not known.
    Other,
}

impl Class {
    /// The class that `AutoTokenizer` picks, given the one that the files name.
    pub fn of(named: Option<&str>, model_type: Option<&str>) -> Self {
        match (named.map(|class| class.trim_end_matches("Fast")), model_type) {
            // For these types transformers overrules the files.
            (_, Some("mistral" | "mixtral" | "olmo2" | "olmo3" | "phi3")) => Self::Generic,
            (_, Some("qwen2")) => Self::Qwen(QWEN_WORD),
            (_, Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text"))
            | (Some("Qwen3_5Tokenizer"), _)
            | (None, Some("qwen3_5_text")) => Self::Qwen(QWEN_3_5_WORD),
            (Some("GPT2Tokenizer" | "CodeGenTokenizer"), _)
            | (None, Some("gpt2" | "gpt_neo" | "gptj" | "opt" | "phi")) => Self::Gpt2,
            (Some("GPTNeoXTokenizer"), _) | (None, Some("gpt_neox" | "olmoe")) => Self::GptNeoX,
            (Some("Qwen2Tokenizer"), _) | (None, Some("qwen3" | "qwen3_moe")) => {
                Self::Qwen(QWEN_WORD)
            }
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("CodeLlamaTokenizer"), _) => Self::CodeLlama,
            (Some("GemmaTokenizer"), _)
            | (None, Some("gemma" | "gemma2" | "gemma3" | "gemma3_text")) => Self::Gemma,
            (Some("PreTrainedTokenizer" | "TokenizersBackend" | "PythonBackend") | None, _) => {
                Self::Generic
            }
            _ => Self::Other,
        }
    }

    pub fn is_byte_level(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeoX | Self::Qwen(_))
    }

    /// The special tokens that it has unless the files name others.
    pub fn special_tokens(self) -> Value {
        let end = END_OF_TEXT;
        match self {
            Self::Gpt2 => json!({"bos_token": end, "eos_token": end, "unk_token": end}),
            Self::GptNeoX => {
                json!({"bos_token": end, "eos_token": end, "unk_token": end, "pad_token": "<|padding|>"})
            }
            Self::Qwen(_) => json!({"eos_token": end, "unk_token": end, "pad_token": end}),
            Self::Llama => json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
            Self::CodeLlama => json!({
                "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "eot_token": "▁<EOT>",
                "prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>",
            }),
            Self::Gemma => json!({
                "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>",
                "pad_token": "<pad>", "mask_token": "<mask>",
            }),
            Self::Generic | Self::Other => json!({}),
        }
    }

    /// What it puts in place of parts of `tokenizer.json`, and then of parts of that file's `model`.
    pub fn steps(self, settings: &Config, unknown_token: Option<&str>) -> Result<[Value; 2]> {
        // Dropout would make the ids random.
        let mut model = json!({"dropout": null});
        if matches!(self, Self::Generic | Self::Other) {
            return Ok([json!({}), model]);
        }
        model["ignore_merges"] = false.into();
        // A whole byte-level vocabulary never meets an unknown character. One that is cut down keeps
        // its token for those, so that no text is lost.
        if !self.is_byte_level() {
            model["byte_fallback"] = true.into();
            model["fuse_unk"] = true.into();
            model["unk_token"] = unknown_token.filter(|_| self != Self::Llama).into();
        }
        let adds_space = settings.flag("add_prefix_space", !self.is_byte_level())?;
        let byte_level = |splits_words: bool| {
            json!({
                "type": "ByteLevel", "use_regex": splits_words, "trim_offsets": false,
                "add_prefix_space": adds_space,
            })
        };
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let from_pieces = |strips_space: bool| {
            json!({"type": "Sequence", "decoders": [
                replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": usize::from(strips_space), "stop": 0},
            ]})
        };
        let composed = json!({"type": "NFC"});
        let [normalizer, pre_tokenizer, decoder] = match self {
            Self::Gpt2 => [Value::Null, byte_level(true), byte_level(true)],
            Self::GptNeoX => [composed, byte_level(true), byte_level(true)],
            Self::Qwen(word) => {
                let words = json!({"type": "Sequence", "pretokenizers": [
                    {"type": "Split", "pattern": {"Regex": word}, "behavior": "Isolated", "invert": false},
                    byte_level(false),
                ]});
                [composed, words, byte_level(true)]
            }
            Self::Gemma => [replace(" ", "▁"), Value::Null, from_pieces(false)],
            _ => {
                // Under `legacy`, the text after each special token gains a space too.
                let is_legacy = self == Self::Llama && settings.flag("legacy", false)?;
                let scheme = match (adds_space, is_legacy) {
                    (false, _) => "never",
                    (true, false) => "first",
                    (true, true) => "always",
                };
                let spaces = json!({
                    "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false,
                });
                [Value::Null, spaces, from_pieces(adds_space)]
            }
        };
        let steps =
            json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder});
        Ok([steps, model])
    }
}

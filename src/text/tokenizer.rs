//! Text to token ids and back.

use std::{
    fmt,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
};

use serde_json::Value;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
    models::bpe::BPE,
};

use super::piece;
use crate::{Error, Repo, Result, limits, read};

/// Reading this skips the library's detour through a JSON tree to find the kind of model.
type BpeTokenizer = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// A model's `tokenizer.json`. It never truncates or pads, whatever that file says.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    /// The beginning-of-text token, or why there is none.
    bos: Result<u32, String>,
    byte_level: bool,
    /// Whether a space is put before every text, as SentencePiece does.
    prepends_space: bool,
}

impl Tokenizer {
    /// Loads the repository's tokenizer.
    ///
    /// # Errors
    /// If `tokenizer.json` is absent, malformed or cannot be downloaded.
    pub fn load(repo: &Repo) -> Result<Self> {
        let Some((_, path)) = repo.find(&["tokenizer.json"])? else {
            let problem = "has no tokenizer.json; add one, or give token ids in place of text \
                           (`--tokens`, or lists of ids in a task file)";
            return Err(Error::file(repo.location(), problem));
        };
        let json = read::text(&path, limits::TOKENIZER_BYTES)?;
        if json.starts_with("version https://git-lfs") {
            return Err(Error::file(&path, "is a Git LFS pointer; run `git lfs pull`"));
        }
        let inner = guarded(|| {
            let mut inner: tokenizers::Tokenizer = match serde_json::from_str::<BpeTokenizer>(&json)
            {
                Ok(bpe) => bpe.into(),
                Err(_) => json.parse()?,
            };
            inner.with_padding(None).with_truncation(None)?;
            Ok(inner)
        })
        .map_err(|error| Error::file(&path, format!("not a valid tokenizer: {error}")))?;

        // Most runs need no such token, so failing to find it matters only once it is asked for.
        let bos = find_bos(repo, &inner).map_err(|error| error.to_string());
        let byte_level = inner.get_decoder().is_some_and(piece::is_byte_level);
        let mut tokenizer = Self { inner, path, bos, byte_level, prepends_space: false };
        let probe = tokenizer.ids("a", false).unwrap_or_default();
        tokenizer.prepends_space =
            probe.first().is_some_and(|&id| tokenizer.token(id).starts_with(' '));
        Ok(tokenizer)
    }

    /// The beginning-of-text token: `bos_token_id` of `config.json`, or else `bos_token` of
    /// `tokenizer_config.json`.
    pub fn bos(&self) -> Option<u32> {
        self.bos.as_ref().ok().copied()
    }

    /// Tokenizes a prompt as Hugging Face does, with any special tokens that the tokenizer adds.
    /// With `bos`, the result starts with exactly one beginning-of-text token.
    ///
    /// # Errors
    /// If `bos` is set and the model has no such token, or the text is past
    /// [`PROMPT_BYTES`](limits::PROMPT_BYTES).
    pub fn encode(&self, text: &str, bos: bool) -> Result<Vec<u32>> {
        limits::check("a prompt's size in bytes", text.len(), limits::PROMPT_BYTES)?;
        let mut ids = self.ids(text, true)?;
        if bos {
            let missing =
                |why| Error::Input(format!("cannot add a beginning-of-text token: {why}"));
            start_with(self.bos.clone().map_err(missing)?, &mut ids);
        }
        Ok(ids)
    }

    /// [`encode`](Self::encode), with the positions of the tokens that overlap each of some spans
    /// of the text's bytes.
    ///
    /// # Errors
    /// As for `encode`, and if a span lies outside the text or has no token.
    pub fn encode_spans(
        &self,
        text: &str,
        bos: bool,
        spans: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let ids = self.encode(text, bos)?;
        let found = guarded(|| self.inner.encode(text, true))
            .map_err(|error| Error::file(&self.path, error))?;
        // `bos` adds or removes tokens only at the start.
        let shift = ids.len().cast_signed() - found.len().cast_signed();
        let tokens = |span: Range<usize>| {
            text.get(span.clone()).filter(|part| !part.is_empty())?;
            let overlaps = |&(start, end): &(usize, usize)| start < span.end && end > span.start;
            let (first, last) = (
                found.get_offsets().iter().position(overlaps)?,
                found.get_offsets().iter().rposition(overlaps)?,
            );
            Some(first.saturating_add_signed(shift)..last.saturating_add_signed(shift) + 1)
        };
        let find = |span: Range<usize>| {
            tokens(span.clone())
                .ok_or_else(|| Error::Input(format!("no token of {text:?} lies in bytes {span:?}")))
        };
        Ok((ids, spans.into_iter().map(find).collect::<Result<_>>()?))
    }

    /// Tokenizes text that follows a prompt, such as an answer: no special tokens are added, and
    /// no space either, so `" Mary"` and `"Mary"` mean what they say under every tokenizer.
    ///
    /// # Errors
    /// If the text is past [`PROMPT_BYTES`](limits::PROMPT_BYTES), or the tokenizer fails on it.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        limits::check("a continuation's size in bytes", text.len(), limits::PROMPT_BYTES)?;
        if !self.prepends_space {
            return self.ids(text, false);
        }
        // A character in front takes the added space. It serves if it does not merge with the text.
        for lead in ["\u{2603}", "\n", "0"] {
            let whole = self.ids(&format!("{lead}{text}"), false)?;
            if let Some(rest) = whole.strip_prefix(&*self.ids(lead, false)?)
                && rest.is_empty() == text.is_empty()
            {
                return Ok(rest.into());
            }
        }
        Err(Error::Input(format!("{text:?} cannot be tokenized as a continuation; give its ids")))
    }

    /// The text of a sequence, special tokens included. Broken UTF-8 becomes U+FFFD, and an id
    /// past the vocabulary the placeholder of [`token`](Self::token).
    pub fn decode(&self, ids: &[u32]) -> String {
        let known = |id: &u32| self.inner.id_to_token(*id).is_some();
        let decode = |run: &[u32]| {
            let text = known(&run[0]).then(|| guarded(|| self.inner.decode(run, false)).ok());
            text.flatten().unwrap_or_else(|| run.iter().map(|&id| self.token(id)).collect())
        };
        ids.chunk_by(|a, b| known(a) == known(b)).map(decode).collect()
    }

    /// One token as text, with its leading space. Part of a UTF-8 character reads `\xE6`, and an
    /// id past the vocabulary, which padded models have, `<id 50300>`. Pass the result through
    /// [`printable`](super::printable) for a terminal.
    pub fn token(&self, id: u32) -> String {
        if let Some(added) = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            return added.content.clone();
        }
        match self.inner.id_to_token(id) {
            Some(spelling) => piece::text(&spelling, self.byte_level),
            None => format!("<id {id}>"),
        }
    }

    fn ids(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        guarded(|| Ok(self.inner.encode_fast(text, special)?.get_ids().to_vec()))
            .map_err(|error| Error::file(&self.path, format!("cannot tokenize the text: {error}")))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.path).finish()
    }
}

/// Makes `ids` start with exactly one `bos`.
pub(super) fn start_with(bos: u32, ids: &mut Vec<u32>) {
    let present = ids.iter().take_while(|&&id| id == bos).count();
    ids.splice(..present, [bos]);
}

/// The library panics on some files whose parts contradict each other.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("its parts do not agree".into()))
}

fn find_bos(repo: &Repo, tokenizer: &tokenizers::Tokenizer) -> Result<u32> {
    let setting = |file: &str, key: &str| -> Result<Value> {
        let Some((_, path)) = repo.find(&[file])? else { return Ok(Value::Null) };
        let json: Value = serde_json::from_str(&read::text(&path, limits::CONFIG_BYTES)?)
            .map_err(|error| Error::file(&path, error))?;
        Ok(json[key].clone())
    };
    let id = setting("config.json", "bos_token_id")?.as_u64();
    if let Some(id) = id.and_then(|id| u32::try_from(id).ok()) {
        return Ok(id);
    }
    let token = setting("tokenizer_config.json", "bos_token")?;
    let id = token.as_str().or(token["content"].as_str()).and_then(|t| tokenizer.token_to_id(t));
    let problem = "neither config.json nor tokenizer_config.json names one; leave out `--bos`";
    id.ok_or_else(|| Error::file(repo.location(), problem))
}

//! Text to token ids and back.

mod build;
mod class;
mod gguf;
mod settings;
mod vocab_and_merges;

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use super::{chat::ChatTemplate, piece};
use crate::{Error, Repo, Result, limits, read};

/// A model's `tokenizer.json`, or else its `vocab.json` and `merges.txt`, under the class and the
/// settings of its `tokenizer_config.json`, as in transformers 5. It never truncates or pads,
/// whatever those files say. A GGUF has its tokenizer in its header.
///
/// ```
/// use residuum::{Repo, text::Tokenizer};
///
/// let tokenizer = Tokenizer::load(&Repo::open("tests/fixtures/tokenizer")?)?;
/// assert_eq!(tokenizer.decode(&tokenizer.encode("When Mary went", false)?), "When Mary went");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    path: PathBuf,
    bos: Option<u32>,
    /// The token that the tokenizer itself puts before every prompt.
    added_bos: Option<u32>,
    /// Whether that token is taken off again.
    drops_added_bos: bool,
    byte_level: bool,
    /// Whether a space is put before every text, as SentencePiece does.
    prepends_space: bool,
    /// This is written once and whole, so a panic cannot leave it half changed.
    chat: Arc<AssertUnwindSafe<LazyTemplate>>,
}

/// The chat template is read on first use, so that plain text needs none of its files.
struct LazyTemplate {
    repo: Repo,
    special_tokens: BTreeMap<String, String>,
    template: OnceLock<ChatTemplate>,
}

impl Tokenizer {
    /// Loads the repository's tokenizer.
    ///
    /// # Errors
    /// If its files are absent, malformed or cannot be downloaded, or have a setting that may
    /// change the ids and is not implemented.
    pub fn load(repo: &Repo) -> Result<Self> {
        let repo = &repo.of_tokenizer()?;
        let (path, (inner, special_tokens), bos_of_model) = if let Some(file) = repo.gguf()? {
            (file.path.to_path_buf(), gguf::build(&file)?, None)
        } else {
            let path = main_file(repo)?;
            let (inner, settings) = build::build(repo, &path)?;
            (path, (inner, settings.named_tokens()), settings.bos_of_model())
        };
        let added_bos = added_bos(&inner);
        let named_bos = special_tokens.get("bos_token").and_then(|text| inner.token_to_id(text));
        let mut tokenizer = Self {
            bos: added_bos.or(named_bos).or(bos_of_model),
            added_bos,
            byte_level: inner.get_decoder().is_some_and(piece::is_byte_level),
            prepends_space: false,
            drops_added_bos: false,
            chat: Arc::new(AssertUnwindSafe(LazyTemplate {
                repo: repo.clone(),
                special_tokens,
                template: OnceLock::new(),
            })),
            inner: Arc::new(inner),
            path,
        };
        let sample = tokenizer.ids("a", false).unwrap_or_default();
        tokenizer.prepends_space =
            sample.first().is_some_and(|&id| tokenizer.token(id).starts_with(' '));
        Ok(tokenizer)
    }

    /// The beginning-of-text token: the one that the tokenizer puts before every prompt, or else
    /// its `bos_token`. Only if it has neither is it `bos_token_id` of `config.json`.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The ids of the tokens that stand for no text, such as those that open a chat's turns.
    pub fn special_tokens(&self) -> impl Iterator<Item = u32> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id)
    }

    /// The special token that has a name such as `eos_token` or `pad_token`, if there is one.
    pub fn special_token(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.chat.special_tokens.get(name)?)
    }

    /// The beginning-of-text token, if the tokenizer adds it unasked, as Llama's do.
    pub(super) fn added_bos(&self) -> Option<u32> {
        self.added_bos.filter(|_| !self.drops_added_bos)
    }

    /// The same tokenizer, less any beginning-of-text token that it adds unasked.
    #[must_use]
    pub fn without_added_bos(&self) -> Self {
        Self { drops_added_bos: self.added_bos.is_some(), ..self.clone() }
    }

    /// [`bos`](Self::bos), for a caller that cannot do without it.
    pub(super) fn require_bos(&self) -> Result<u32> {
        self.bos.ok_or_else(|| {
            let problem = "cannot add a beginning-of-text token: neither the tokenizer nor \
                           config.json names one; leave out `--bos`";
            Error::Input(problem.into())
        })
    }

    pub(super) fn chat_template(&self) -> Result<&ChatTemplate> {
        let LazyTemplate { repo, special_tokens, template } = &**self.chat;
        if let Some(template) = template.get() {
            return Ok(template);
        }
        let loaded = ChatTemplate::load(repo, special_tokens)?;
        Ok(template.get_or_init(|| loaded))
    }

    /// Whether a word that follows these tokens of a chat template has no space before it. Most
    /// templates end in a newline. After a special token, only SentencePiece writes a space.
    pub(super) fn opens_reply(&self, prompt: &[u32]) -> bool {
        let added_tokens = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        prompt.last().is_some_and(|last| {
            self.token(*last).ends_with(char::is_whitespace)
                || added_tokens.contains_key(last) && !self.prepends_space
        })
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
            start_with(self.require_bos()?, &mut ids);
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
        let offsets = self.offsets(text, true)?;
        // `bos` adds or removes tokens only at the start.
        let shift = ids.len().cast_signed() - offsets.len().cast_signed();
        let tokens = |span: Range<usize>| {
            text.get(span.clone()).filter(|part| !part.is_empty())?;
            let Range { start, end } = overlapping(&offsets, &span)?;
            Some(start.saturating_add_signed(shift)..(end - 1).saturating_add_signed(shift) + 1)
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

    /// The bytes of the text that each token stands for. `special` is as for [`ids`](Self::ids).
    pub(super) fn offsets(&self, text: &str, special: bool) -> Result<Vec<Range<usize>>> {
        let encoding = guarded(|| self.inner.encode(text, special))
            .map_err(|error| Error::file(&self.path, error))?;
        let dropped = usize::from(special && self.drops_added_bos);
        Ok(encoding.get_offsets().iter().skip(dropped).map(|&(start, end)| start..end).collect())
    }

    /// The text's tokens, and with `special` those that the tokenizer puts around it.
    pub(super) fn ids(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let dropped = usize::from(special && self.drops_added_bos);
        guarded(|| Ok(self.inner.encode_fast(text, special)?.get_ids()[dropped..].to_vec()))
            .map_err(|error| Error::file(&self.path, format!("cannot tokenize the text: {error}")))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.path).finish()
    }
}

/// `tokenizer.json`, or else `vocab.json`.
fn main_file(repo: &Repo) -> Result<PathBuf> {
    let file = match repo.find(&["tokenizer.json"]) {
        Ok(None) => repo.find(&["vocab.json"])?,
        // Not every cache records that a file is absent, and a cached model must run offline.
        Err(error @ Error::Download { .. }) => {
            let Ok(Some(path)) = repo.find_optional("vocab.json") else { return Err(error) };
            log::warn!("{error}. Going on with vocab.json and merges.txt");
            return Ok(path);
        }
        answer => answer?,
    };
    let problem = "has no tokenizer.json, nor vocab.json and merges.txt; add them, or give token \
                   ids in place of text (`--tokens`, or lists of ids in a task file)";
    Ok(file.ok_or_else(|| Error::file(repo.location(), problem))?.1)
}

fn read_text(path: &Path) -> Result<String> {
    let text = read::text(path, limits::TOKENIZER_BYTES)?;
    read::refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

/// The positions of the tokens that overlap some bytes, given the bytes of each token.
pub(super) fn overlapping(offsets: &[Range<usize>], bytes: &Range<usize>) -> Option<Range<usize>> {
    let overlaps = |token: &Range<usize>| token.start < bytes.end && token.end > bytes.start;
    Some(offsets.iter().position(overlaps)?..offsets.iter().rposition(overlaps)? + 1)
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

/// The special token that the post-processor puts before a text, if it puts one there.
fn added_bos(tokenizer: &tokenizers::Tokenizer) -> Option<u32> {
    let encoding = guarded(|| tokenizer.encode_fast("a", true)).ok()?;
    let mask = encoding.get_special_tokens_mask();
    // Without a token of the text itself, one that is added at the end would look like the start.
    (mask.first() == Some(&1) && mask.contains(&0)).then(|| encoding.get_ids()[0])
}

//! A text file as a stream of token sequences.

mod passages;
mod reader;

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use self::reader::Reader;
use super::Tokenizer;
use crate::{Corpus, Error, Result, error::ensure};

/// A UTF-8 file, tokenized as it is read and cut into sequences of one length. The last may be shorter.
///
/// ```
/// use residuum::text::TextCorpus;
///
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("text.txt");
/// std::fs::write(&path, "When Mary and John went to the park. ".repeat(20)).unwrap();
/// let (training, test) = TextCorpus::open(&path, &tokenizer, 16, None)?.tokens(0..100).hold_out(10)?;
/// assert_eq!((training.count_tokens()?, test.count_tokens()?), (90, 10));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct TextCorpus<'a> {
    path: PathBuf,
    tokenizer: &'a Tokenizer,
    len: usize,
    bos: Option<u32>,
    tokens: std::ops::Range<usize>,
    /// The seed of the passages' order, if they are shuffled.
    seed: Option<u64>,
    progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> TextCorpus<'a> {
    /// Sequences of `len` tokens. Each starts with `bos` if that is given, or else with any
    /// beginning-of-text token that the tokenizer puts before a prompt.
    ///
    /// # Errors
    /// If there is no such regular file, its name says that it holds records, or `len` is below 2.
    pub fn open(
        path: impl AsRef<Path>,
        tokenizer: &'a Tokenizer,
        len: usize,
        bos: Option<u32>,
    ) -> Result<Self> {
        let path = path.as_ref();
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::file(
                path,
                "a corpus is read several times, so it must be a regular file",
            ));
        }
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if matches!(
            extension.to_str(),
            Some("json" | "jsonl" | "ndjson" | "csv" | "tsv" | "conllu")
        ) {
            let problem = "a corpus is plain text, and this file's keys and punctuation would be read \
                   with the rest; save its text alone, or name it `.txt` if they are meant";
            return Err(Error::file(path, problem));
        }
        ensure!(len > 1, "a corpus's sequences need at least 2 tokens");
        Ok(Self {
            path: path.into(),
            tokenizer,
            len,
            bos: bos.or(tokenizer.added_bos()),
            tokens: 0..usize::MAX,
            seed: None,
            progress: &|_, _| (),
        })
    }

    /// Whether each sequence starts with the tokenizer's beginning-of-text token, whatever
    /// [`open`](Self::open) chose. An autoencoder's `prepend_bos` says which it was trained on.
    ///
    /// # Errors
    /// If one is asked for, none was given to `open`, and the tokenizer has none.
    pub fn prepend_bos(self, prepend: bool) -> Result<Self> {
        let bos = prepend.then(|| self.bos.map_or_else(|| self.tokenizer.require_bos(), Ok));
        Ok(Self { bos: bos.transpose()?, ..self })
    }

    /// How many of the text's tokens the sequences hold. Those put before each do not count.
    ///
    /// # Errors
    /// If the file cannot be read or tokenized.
    pub fn count_tokens(&self) -> Result<usize> {
        let added = usize::from(self.bos.is_some());
        self.sequences().map(|sequence| Ok(sequence?.len() - added)).sum()
    }

    /// A warning if the file looks like records, whose keys and punctuation would be read as text.
    pub fn warning(&self) -> Option<String> {
        opens_with_json_key(&self.path).then(|| {
            format!(
                "{} looks like JSON, but a corpus is plain text: its keys and punctuation are \
     tokenized with the rest",
                self.path.display()
            )
        })
    }

    /// Reads the text's passages in an order that the seed chooses, so that its first
    /// [`tokens`](Self::tokens) are a sample of the whole file. Only what is drawn is read.
    ///
    /// A passage is about eight bytes for each token of a sequence, and ends with a word. Each comes
    /// once. No sequence spans two, so a passage's last sequence may be shorter.
    ///
    /// ```
    /// # use residuum::text::TextCorpus;
    /// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
    /// let sample = TextCorpus::open("README.md", &tokenizer, 16, None)?.shuffled(7).tokens(0..100);
    /// assert_eq!(sample.count_tokens()?, 100);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Only these of the text's tokens, counted in the order in which they are read.
    pub fn tokens(self, tokens: std::ops::Range<usize>) -> Self {
        Self { tokens, ..self }
    }

    /// Cuts the text in two: all but its last tokens, and those. The second part has `most` tokens,
    /// or a quarter of the text if that is less.
    ///
    /// # Errors
    /// If the file cannot be read or tokenized.
    pub fn hold_out(self, most: usize) -> Result<(Self, Self)> {
        let count = self.count_tokens()?;
        let start = self.tokens.start;
        let end = start + count;
        let cut = end - most.min(count / 4);
        Ok((self.clone().tokens(start..cut), self.tokens(cut..end)))
    }

    /// Reports how far each pass has come, in thousandths.
    pub fn on_progress(self, progress: &'a (dyn Fn(u64, u64) + Sync)) -> Self {
        Self { progress, ..self }
    }
}

/// Whether a file starts as a JSON object or a list of them does. Prose may start with a bracket,
/// but not with a brace and a quote.
fn opens_with_json_key(path: &Path) -> bool {
    let mut start = Vec::new();
    let was_read = File::open(path).and_then(|file| file.take(256).read_to_end(&mut start)).is_ok();
    start.retain(u8::is_ascii_graphic);
    was_read && (start.starts_with(b"{\"") || start.starts_with(b"[{\""))
}

impl Corpus for TextCorpus<'_> {
    fn sequences(&self) -> Box<dyn Iterator<Item = Result<Vec<u32>>> + '_> {
        match Reader::open(self) {
            Ok(mut reader) => Box::new(std::iter::from_fn(move || reader.sequence().transpose())),
            Err(error) => Box::new([Err(Error::io(&self.path)(error))].into_iter()),
        }
    }
}

impl std::fmt::Debug for TextCorpus<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TextCorpus")
            .field("path", &self.path)
            .field("tokens", &self.tokens)
            .field("seed", &self.seed)
            .finish_non_exhaustive()
    }
}

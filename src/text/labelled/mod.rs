//! Sentences with labels on their words, on spans or on the whole: CoNLL-U, JSON Lines or CSV.

mod conllu;
mod table;

use std::{collections::HashMap, ops::Range, path::Path};

use super::{
    Spellings,
    records::{self, Keys},
    slips,
};
use crate::{Error, Result, error::ensure};

/// A sentence, and labels on parts of it.
///
/// ```
/// use residuum::text::Labelled;
///
/// let mut sentence = Labelled::default();
/// sentence.push("The", None);
/// sentence.push("keys", Some("plural".into()));
/// assert_eq!(sentence.spans, [(4..8, "plural".to_owned())]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Labelled {
    /// The sentence.
    pub text: String,
    /// The bytes of each part, and its label.
    pub spans: Vec<(Range<usize>, String)>,
    /// Where it came from. Errors quote it.
    pub origin: String,
}

impl Labelled {
    /// Adds a word at the end, after a space, with its label if it has one.
    pub fn push(&mut self, word: &str, label: Option<String>) {
        self.text.push_str(if self.text.is_empty() { "" } else { " " });
        let start = self.text.len();
        self.text.push_str(word);
        self.spans.extend(label.map(|label| (start..self.text.len(), label)));
    }

    /// Reads the sentences that have `label`: a column or a morphological feature of CoNLL-U, or
    /// else a key or a column. `keys` may rename `label` only if that is the name asked for.
    ///
    /// # Errors
    /// If the file is unreadable or malformed, nothing in it has that label, or `keys` does not fit it.
    pub fn read(path: impl AsRef<Path>, label: &str, keys: &Keys) -> Result<Vec<Self>> {
        let path = path.as_ref();
        Self::parse(&records::read_text(path)?, path, label, keys)
    }

    /// Sentences from objects in memory, with the keys of a file's records. Messages call them
    /// `name`, and count them as lines, from 1.
    ///
    /// # Errors
    /// If `keys` does not fit them, one is malformed, or none has that label.
    pub fn from_values(
        values: &[serde_json::Value],
        name: &Path,
        label: &str,
        keys: &Keys,
    ) -> Result<Vec<Self>> {
        Self::parse(&records::lines_of(values)?, name, label, keys)
    }

    fn parse(text: &str, path: &Path, label: &str, keys: &Keys) -> Result<Vec<Self>> {
        let is_conllu = conllu::is_conllu(path, text);
        let mut sentences = if is_conllu {
            ensure!(keys.is_empty(), "CoNLL-U has fixed columns, so `--key` does not apply to it");
            conllu::read(path, text, label)?
        } else if keys.renamed("label").is_some() {
            ensure!(label == "label", "both `--label` and `--key label=` name the label; keep one");
            table::read(path, text, keys)?
        } else {
            table::read(path, text, &keys.clone().rename("label", label))?
        };
        sentences.retain(|sentence| !sentence.spans.is_empty());
        sentences.iter().try_for_each(Self::check_one_label_to_a_span)?;
        if sentences.is_empty() {
            let hint =
                if is_conllu { "; try upos, xpos, deprel or a feature such as Number" } else { "" };
            return Err(Error::file(path, format!("nothing has the label `{label}`{hint}")));
        }
        Ok(sentences)
    }

    /// What looks like a slip in some sentences, but runs as typed: one message for each kind.
    pub fn warnings<'a>(sentences: impl IntoIterator<Item = &'a Self>) -> Vec<String> {
        let sentences: Vec<&Self> = sentences.into_iter().collect();
        let texts = sentences.iter().map(|sentence| (&*sentence.origin, &*sentence.text));
        slips::of_characters(texts)
    }

    fn check_one_label_to_a_span(&self) -> Result<()> {
        let mut labels = HashMap::new();
        let mut spellings = Spellings::default();
        for (span, label) in &self.spans {
            let label = spellings.first(label).to_owned();
            let earlier = labels.entry(span).or_insert(label.clone());
            ensure!(
                *earlier == label,
                "{}: {:?} has two labels, {earlier:?} and {label:?}; a span is `start` and `end`, \
                 or `span`",
                self.origin,
                &self.text[span.clone()]
            );
        }
        Ok(())
    }
}

//! The user's word on what a file calls each of our keys.

use super::{Schema, record::quoted};
use crate::{Result, error::ensure, text::printable::excerpt};

/// Says which key or column of a file holds each of ours, as `--key OURS=THEIRS` does.
///
/// Names match in any case. Dots reach into a value: `choices.0` is the first of the list `choices`.
///
/// ```
/// use residuum::text::{Keys, TaskFile, TaskOptions};
///
/// let keys = Keys::new().rename("clean", "input").rename("correct_idx", "choices.0");
/// let text = r#"{"input": [5, 6], "choices": [7, 8]}"#;
/// let file = TaskFile::parse(text, "ids.jsonl".as_ref(), &keys)?;
/// let task = file.tokenize(None, &TaskOptions::default())?;
/// assert_eq!(task.examples[0].answers, [[7]]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    renamed: Vec<(String, String)>,
}

impl Keys {
    /// No renaming: the file's keys are ours, or those of a published format that is known here.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads `our_key` from the file's `name_in_file`. The reader refuses a key that its kind of file
    /// does not have, one that is renamed twice, and a name that no record has.
    #[must_use]
    pub fn rename(mut self, our_key: &str, name_in_file: &str) -> Self {
        self.renamed.push((our_key.trim().to_lowercase(), name_in_file.trim().into()));
        self
    }

    /// The file's name for one of our keys, if the user gave one.
    pub(in crate::text) fn renamed(&self, our_key: &str) -> Option<&str> {
        self.pairs().find(|&(key, _)| key == our_key).map(|(_, name_in_file)| name_in_file)
    }

    /// The file's name for one of our keys, which is ours unless the user gave another.
    pub(super) fn name_of<'a>(&'a self, our_key: &'a str) -> &'a str {
        self.renamed(our_key).unwrap_or(our_key)
    }

    pub(super) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.renamed.iter().map(|(our_key, name_in_file)| (&**our_key, &**name_in_file))
    }

    pub(in crate::text) fn is_empty(&self) -> bool {
        self.renamed.is_empty()
    }

    pub(super) fn check(&self, schema: &Schema) -> Result<()> {
        for (index, (our_key, _)) in self.pairs().enumerate() {
            ensure!(
                schema.keys.contains(&our_key),
                "`{}` is not a key of {}; in `--key OURS=THEIRS`, OURS is one of {}",
                excerpt(our_key),
                schema.kind,
                quoted(schema.keys)
            );
            let is_repeat = self.pairs().take(index).any(|(earlier, _)| earlier == our_key);
            ensure!(!is_repeat, "`--key` names `{our_key}` twice; keep one");
        }
        Ok(())
    }
}

impl<OurKey: AsRef<str>, NameInFile: AsRef<str>> FromIterator<(OurKey, NameInFile)> for Keys {
    fn from_iter<I: IntoIterator<Item = (OurKey, NameInFile)>>(pairs: I) -> Self {
        let rename = |keys: Self, (our_key, name_in_file): (OurKey, NameInFile)| {
            keys.rename(our_key.as_ref(), name_in_file.as_ref())
        };
        pairs.into_iter().fold(Self::new(), rename)
    }
}

//! From a request's corpus to sequences of tokens.

use super::Workspace;
use crate::{
    Corpus, Example, Result,
    analysis::Progress,
    error::ensure,
    limits,
    request::{Argument, Given, PromptText, Records, request},
    text::TextCorpus,
};

/// The tokens in a sequence, unless the caller or the model's context says fewer.
const USUAL_CONTEXT: usize = 128;

request! {
    /// How the file of a request's `corpus` becomes sequences.
    pub struct Cutting {
        /// Tokens in each of the corpus's sequences [default: 128, or the model's context if less]
        #[flag(within(2..), needs(&["corpus"]))]
        context: Option<usize>,
        /// Read only this many of the corpus's tokens
        #[flag(within(1..), needs(&["corpus"]))]
        max_tokens: Option<usize>,
        /// Read the corpus's passages in this seed's order, so that --max-tokens samples all of it
        #[flag(value("SEED"), needs(&["corpus"]))]
        shuffle: Option<u64>,
    }
}

/// A corpus that has been opened.
#[derive(Debug)]
pub enum Sequences<'a> {
    /// A text, which is cut as it is read.
    File(TextCorpus<'a>),
    /// Sequences that the caller gave one by one.
    Given(Vec<Vec<u32>>),
}

impl Corpus for Sequences<'_> {
    fn sequences(&self) -> Box<dyn Iterator<Item = Result<Vec<u32>>> + '_> {
        match self {
            Self::File(text) => text.sequences(),
            Self::Given(sequences) => sequences.sequences(),
        }
    }
}

impl Workspace {
    /// Opens a corpus. [`model_for_corpus`](Self::model_for_corpus) then gives the model to run on it.
    ///
    /// # Errors
    /// If it cannot be read, or the cutting does not fit it or the model.
    pub fn corpus<'a>(
        &'a self,
        corpus: &Records,
        cutting: &Cutting,
        progress: Progress<'a>,
    ) -> Result<Sequences<'a>> {
        let Cutting { context, max_tokens, shuffle } = *cutting;
        let path = match corpus {
            Records::File(path) => path,
            Records::Values(values) => {
                ensure!(
                    context.or(max_tokens).is_none() && shuffle.is_none(),
                    "--context, --max-tokens and --shuffle go with a file, and this corpus is sequences already"
                );
                let tokens = |value| self.encode(&PromptText::read(Given::Json(value))?);
                return values
                    .iter()
                    .cloned()
                    .map(tokens)
                    .collect::<Result<_>>()
                    .map(Sequences::Given);
            }
        };
        let most = self.weights()?.dims().context;
        let len = context.unwrap_or(most.min(USUAL_CONTEXT));
        ensure!(len <= most, "--context is {len}, and the model's is {most}");
        let mut text = TextCorpus::open(path, self.tokenizer()?, len, self.bos()?)?;
        self.warn(text.warning());
        if let Some(seed) = shuffle {
            text = text.shuffled(seed);
        }
        Ok(Sequences::File(text.tokens(0..max_tokens.unwrap_or(usize::MAX)).on_progress(progress)))
    }

    /// Each sequence of a corpus as a prompt. An experiment counts its prompts alike, so a short one
    /// would weigh too much. Those that the end of a file or of a passage cut short are left out.
    pub(super) fn corpus_as_task(
        &self,
        corpus: &Records,
        cutting: &Cutting,
    ) -> Result<Vec<Example>> {
        let sequences = self.corpus(corpus, cutting, &|_, _| ())?;
        let (mut task, mut tokens) = (Vec::new(), 0);
        for sequence in sequences.sequences() {
            let example = Example::new(sequence?);
            tokens += example.clean.len();
            ensure!(
                tokens <= limits::EXPERIMENT_TOKENS && task.len() < limits::PROMPTS,
                "an experiment takes at most {} tokens of a corpus, in {} sequences; give --max-tokens",
                limits::EXPERIMENT_TOKENS,
                limits::PROMPTS
            );
            task.push(example);
        }
        ensure!(!task.is_empty(), "the corpus has no tokens");
        if let Sequences::File(_) = sequences {
            let (count, whole) =
                (task.len(), task.iter().map(|one| one.clean.len()).max().unwrap_or(0));
            task.retain(|example| example.clean.len() == whole);
            let short = count - task.len();
            let warning = || {
                format!(
                    "{short} of the corpus's {count} sequences have under {whole} tokens, and are left out"
                )
            };
            self.warn((short > 1).then(warning));
        }
        Ok(task)
    }
}

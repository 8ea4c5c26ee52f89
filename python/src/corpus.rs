//! The text that statistics are taken over: a file, or prompts from Python.

use std::path::PathBuf;

use pyo3::prelude::*;
use residuum::{Corpus, Error, Result, text::TextCorpus};

use crate::{
    model::{Job, Start},
    options::Options,
};

/// The length of a file's sequences, unless the model's context is shorter.
const USUAL_CONTEXT: usize = 128;

pub enum Text {
    Sequences(Vec<Vec<u32>>),
    File(File),
}

pub struct File {
    path: PathBuf,
    context: Option<usize>,
    pub max_tokens: Option<usize>,
    shuffle: Option<u64>,
    start: Start,
}

impl File {
    pub fn open<'a>(&self, job: &'a Job) -> Result<TextCorpus<'a>> {
        let most = job.model.dims().context;
        let len = self.context.unwrap_or(most.min(USUAL_CONTEXT));
        if len > most {
            return Err(Error::Input(format!("`context` is {len}, and the model's is {most}")));
        }
        let bos = job.bos(self.start)?;
        let mut corpus = TextCorpus::open(&self.path, job.tokenizer()?, len, bos)?;
        job.link.warn(corpus.warning())?;
        if let Some(seed) = self.shuffle {
            corpus = corpus.shuffled(seed);
        }
        Ok(corpus.tokens(0..self.max_tokens.unwrap_or(usize::MAX)).on_progress(job.reading))
    }
}

impl Text {
    pub fn of(options: &Options) -> PyResult<Self> {
        if let Some(sequences) = options.get("sequences")? {
            return Ok(Self::Sequences(sequences));
        }
        Ok(Self::File(File {
            path: options.get("corpus")?,
            context: options.get("context")?,
            max_tokens: options.get("max_tokens")?,
            shuffle: options.get("shuffle")?,
            start: Start::of(options)?,
        }))
    }

    pub fn open<'a>(self, job: &'a Job) -> Result<Box<dyn Corpus + 'a>> {
        Ok(match self {
            Self::Sequences(sequences) => Box::new(sequences),
            Self::File(file) => Box::new(file.open(job)?),
        })
    }
}

//! How a text file becomes sequences.

use std::path::Path;

use anyhow::Result;
use clap::Args;
use residuum::{analysis::Progress, text::TextCorpus};

use crate::context::Context;

#[derive(Args)]
pub struct Cutting {
    /// Tokens in each of the corpus's sequences [default: 128, or the model's context if less]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Read only this many of the corpus's tokens
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
}

impl Cutting {
    pub fn open<'a>(
        &self,
        context: &'a Context,
        path: &Path,
        progress: Progress<'a>,
    ) -> Result<TextCorpus<'a>> {
        let len = self.context.unwrap_or(context.model()?.dims().context.min(128));
        let corpus = TextCorpus::open(path, context.tokenizer()?, len, context.bos()?)?;
        Ok(corpus.tokens(0..self.max_tokens.unwrap_or(usize::MAX)).on_progress(progress))
    }
}

//! Activations over more text than fits in memory.

use super::{Activations, Run, batch::Engine};
use crate::{Model, Result, Site, error::ensure};

/// Token sequences that can be gone through any number of times, in the same order.
///
/// A `Vec<Vec<u32>>` is one. With the `text` feature, so is a text file.
pub trait Corpus: Sync {
    /// Starts again from the first sequence.
    fn sequences(&self) -> Box<dyn Iterator<Item = Result<Vec<u32>>> + '_>;
}

impl Corpus for Vec<Vec<u32>> {
    fn sequences(&self) -> Box<dyn Iterator<Item = Result<Vec<u32>>> + '_> {
        Box::new(self.iter().cloned().map(Ok))
    }
}

/// Tokens that are taken from a corpus at a time.
const BLOCK_TOKENS: usize = 1 << 13;

/// A hash of a corpus's sequences.
#[cfg(feature = "analysis")]
pub(crate) fn fingerprint(corpus: &dyn Corpus) -> Result<u128> {
    let mut hash = xxhash_rust::xxh3::Xxh3::new();
    for sequence in corpus.sequences() {
        hash.update(bytemuck::cast_slice(&sequence?));
        hash.update(&[0xff; 4]);
    }
    Ok(hash.digest128())
}

impl Model {
    /// Runs a corpus as far as the deepest of `sites`, in bounded memory. `each` is given every
    /// sequence in order, with a table for each site.
    ///
    /// # Errors
    /// If the corpus is empty or unreadable, a sequence or site does not fit the model, or `each` fails.
    pub fn collect(
        &self,
        corpus: &dyn Corpus,
        sites: &[Site],
        mut each: impl FnMut(&[u32], &[Activations]) -> Result<()>,
    ) -> Result<()> {
        sites.iter().try_for_each(|&site| self.check_site(site))?;
        let (mut engine, mut sequences) = (Engine::new(self), corpus.sequences().peekable());
        ensure!(sequences.peek().is_some(), "the corpus has no tokens");
        while sequences.peek().is_some() {
            let (mut block, mut tokens) = (Vec::new(), 0);
            while tokens < BLOCK_TOKENS
                && let Some(sequence) = sequences.next().transpose()?
            {
                tokens += sequence.len().max(1);
                block.push(sequence);
            }
            let mut outcome = Ok(());
            let runs =
                block.iter().map(|tokens| (Run::new(tokens).read_all(sites.iter().copied()), ()));
            engine.stream(runs, |_, batch| {
                if outcome.is_ok() {
                    outcome = batch.iter().try_for_each(|done| each(done.run.tokens, &done.tables));
                }
            })?;
            outcome?;
        }
        Ok(())
    }
}

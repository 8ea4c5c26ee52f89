//! Generation, a token at a time, with a key-value cache.

use super::{Intervention, Run, Sampling, Trace, batch::Engine};
use crate::{Model, Result, SiteKind, error::ensure, random::Random};

/// The tokens that a model goes on with. See [`Model::generate`].
#[must_use]
pub struct Generation<'a> {
    model: &'a Model,
    engine: Engine<'a>,
    edits: &'a [Intervention<'a>],
    sampling: Sampling,
    random: Random,
    tokens: Vec<u32>,
    prompt: usize,
    left: usize,
    /// A trace of only the keys and values, with the interventions in them.
    cache: Trace,
}

impl Model {
    /// Continues a prompt by at most `count` tokens, stopping after an end-of-text token.
    ///
    /// Each step has the logits of a full pass over the text so far with the same interventions.
    /// One without positions applies to the generated tokens too. Negative positions count from
    /// the end of the prompt.
    ///
    /// # Errors
    /// If the prompt and the new tokens do not fit the context, or an intervention does not fit
    /// them. A step fails if its logits are not finite.
    pub fn generate<'a>(
        &'a self,
        prompt: &[u32],
        count: usize,
        interventions: &'a [Intervention<'a>],
        sampling: Sampling,
    ) -> Result<Generation<'a>> {
        self.check_tokens(prompt)?;
        sampling.check()?;
        // The last token is never run.
        let (len, context) =
            (prompt.len().saturating_add(count.saturating_sub(1)), self.dims().context);
        ensure!(
            len <= context,
            "{} tokens of prompt and {count} new ones do not fit the model's context of {context}",
            prompt.len()
        );
        interventions.iter().try_for_each(|edit| edit.check(self, prompt.len(), len))?;
        Ok(Generation {
            model: self,
            engine: Engine::new(self),
            edits: interventions,
            random: Random::new(sampling.seed),
            sampling,
            tokens: prompt.to_vec(),
            prompt: prompt.len(),
            left: count,
            cache: Trace::empty(self),
        })
    }
}

impl Generation<'_> {
    fn step(&mut self) -> Result<u32> {
        let new = self.cache.tokens().len()..self.tokens.len();
        let sites = (0..self.model.dims().layers)
            .flat_map(|layer| [SiteKind::K.at(layer), SiteKind::V.at(layer)]);
        let run = Run {
            base: Some(&self.cache),
            edits: self.edits.to_vec(),
            prompt: self.prompt,
            settled: new.start,
            reads: sites.clone().map(|site| (site, new.clone())).collect(),
            checked: true,
            ..Run::new(&self.tokens)
        };
        let mut tables = self.engine.read([run.read_final(new.end - 1..new.end)])?.swap_remove(0);
        let (last, mut logits) = (tables.pop().unwrap_or_default(), [Vec::new()]);
        self.cache.append(&self.tokens[new], sites.zip(tables));
        self.engine
            .head
            .logits(&[last.as_slice()], &mut logits, |place, logits| place.extend(logits));
        self.sampling.choose(&self.model.kernels, &logits[0], &mut self.random)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.left = self.left.checked_sub(1)?;
        let token = self.step();
        match token {
            Ok(token) if !self.model.parts.special.ends.contains(&token) => self.tokens.push(token),
            _ => self.left = 0,
        }
        Some(token)
    }
}

impl std::fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generation").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}

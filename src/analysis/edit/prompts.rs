//! The prompts that a fact is learned from.

use super::Editing;
use crate::{
    Error, Model, Result, Sampling,
    error::ensure,
    text::{Fact, Tokenizer},
};

/// The model goes on from each of these, and the result is put before a fact's prompt, so that the
/// edit does not depend on the subject's place in the text.
const OPENINGS: [&str; 5] = ["The", "Therefore", "Because", "I", "You"];
const PREFIX_TOKENS: usize = 9;

pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// The position of the subject's last token.
    pub subject: usize,
}

pub(super) struct Request {
    /// The fact's prompt, bare and then after each prefix.
    pub prompts: Vec<Prompt>,
    /// "{subject} is a", whose prediction should stay as it is.
    pub essence: Prompt,
    pub target: Vec<u32>,
}

/// A text's first position has activations of its own, many times larger than any other's. No key
/// that is found elsewhere matches them, so an edit of a subject that ends there cannot take.
pub(super) fn check_subject(tokenizer: &Tokenizer, fact: &Fact, bos: bool) -> Result<()> {
    let bytes = fact.before.len()..fact.before.len() + fact.subject.len();
    ensure!(
        tokenizer.encode_spans(&fact.prompt(), bos, [bytes])?.1[0].end > 1,
        "the subject {:?} is just its prompt's first token, whose activations are unlike any \
         other's, so the edit could not take; put a word before it, or give `--bos` now and \
         whenever the edited model runs",
        fact.subject
    );
    Ok(())
}

pub(super) fn requests(
    model: &Model,
    tokenizer: &Tokenizer,
    facts: &[Fact],
    settings: &Editing,
) -> Result<Vec<Request>> {
    facts.iter().try_for_each(|fact| check_subject(tokenizer, fact, settings.bos))?;
    let mut prefixes = vec![String::new()];
    for (seed, opening) in (settings.seed..=u64::MAX).chain(0..).zip(OPENINGS) {
        let tokens = tokenizer.encode(opening, settings.bos)?;
        let sampling = Sampling::random(1.0, seed).top_k(5);
        let mut prefix = opening.to_owned();
        for token in model.generate(&tokens, PREFIX_TOKENS, &[], sampling)? {
            let token = token?;
            if !model.stop_tokens().contains(&token) {
                prefix += &tokenizer.token(token);
            }
        }
        prefixes.push(prefix + ". ");
    }
    let request = |fact: &Fact| {
        let prompt = |before: &str, after: &str| {
            let text = format!("{before}{}{after}", fact.subject);
            let (tokens, spans) = tokenizer.encode_spans(
                &text,
                settings.bos,
                Some(before.len()..text.len() - after.len()),
            )?;
            let named = |error| {
                Error::Input(format!(
                    "the fact about {:?}, with a short text before it: {error}",
                    fact.subject
                ))
            };
            model.check_tokens(&tokens).map_err(named)?;
            Ok(Prompt { tokens, subject: spans[0].end - 1 })
        };
        let prompts =
            prefixes.iter().map(|prefix| prompt(&format!("{prefix}{}", fact.before), &fact.after));
        Ok(Request {
            prompts: prompts.collect::<Result<_>>()?,
            essence: prompt("", " is a")?,
            target: tokenizer.encode_continuation(&fact.new)?,
        })
    };
    facts.iter().map(request).collect()
}

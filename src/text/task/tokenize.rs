//! From a row to an example.

use super::{
    Need, TaskOptions,
    row::{Part, Role, Row},
};
use crate::{
    Error, Example, Result,
    error::ensure,
    text::{Tokenizer, printable, slips},
};

/// The most tokens of one sequence that a message lists.
const SHOWN: usize = 200;

/// Turns rows into tokens.
pub struct Encoder<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub options: &'a TaskOptions,
}

/// An example, and the faults of any [unused](Need::Unused) roles, which were left out of it.
pub struct Encoded {
    pub example: Example,
    pub left_out: Vec<(Role, Error)>,
    /// A warning about an answer that starts with a space where a chat's reply has none.
    pub spaced_reply: Option<String>,
}

impl<'a> Encoder<'a> {
    pub fn example(&self, row: &Row) -> Result<Encoded> {
        let prompt = self.marked_prompt("clean", row)?;
        let is_chat = self.options.chat || !row.clean.messages().is_empty();
        let opens_reply =
            is_chat && self.tokenizer.is_some_and(|tokenizer| tokenizer.opens_reply(&prompt.clean));

        let mut left_out = Vec::new();
        let mut sequences = |role: Role| match self.sequences(row, role, &prompt.clean, opens_reply)
        {
            Err(error) if matches!(self.options.need(role), Need::Unused | Need::Incidental) => {
                left_out.push((role, error));
                Ok(Vec::new())
            }
            sequences => sequences,
        };
        let corrupt = sequences(Role::Corrupt)?.pop();
        let answers = sequences(Role::Answer)?;
        let foils = sequences(Role::Foil)?;
        let group = row.group.clone();
        let example = Example { corrupt, answers, foils, group, ..prompt };
        let spaced_reply = row.continuations().find_map(|part| match part {
            Part::Text(text) if opens_reply => slips::space_before_reply(text),
            _ => None,
        });
        Ok(Encoded { example, left_out, spaced_reply })
    }

    /// The tokens of each of a role's parts.
    fn sequences(
        &self,
        row: &Row,
        role: Role,
        clean: &[u32],
        opens_reply: bool,
    ) -> Result<Vec<Vec<u32>>> {
        let parts =
            row.roles[role as usize].as_ref().map_err(|fault| Error::Input(fault.clone()))?;
        let sequence = |part: &Part| {
            if role != Role::Corrupt {
                return self.continuation(role.key(), part, opens_reply);
            }
            let corrupt = self.prompt(role.key(), part)?;
            ensure!(
                corrupt.len() == clean.len(),
                "the two prompts must have the same length\n  clean:   {}\n  corrupt: {}",
                self.pieces(clean),
                self.pieces(&corrupt)
            );
            Ok(corrupt)
        };
        parts.iter().map(sequence).collect()
    }

    fn continuation(&self, key: &str, part: &Part, opens_reply: bool) -> Result<Vec<u32>> {
        let encode = |text: &str| self.tokenizer_for(key)?.encode_continuation(text);
        let ids = match part {
            Part::Ids(ids) => ids.clone(),
            Part::Word(word) if opens_reply => encode(word.trim_start())?,
            Part::Text(text) | Part::Word(text) if !text.is_empty() => encode(text)?,
            _ => Vec::new(),
        };
        let ids = self.within_context(key, ids)?;
        ensure!(
            !self.options.single_token_answers || ids.len() == 1,
            "the {key} is {}, and a logit difference needs 1; use `--metric logprob`",
            self.pieces(&ids)
        );
        Ok(ids)
    }

    /// The tokenizer, which the text under `key` needs.
    pub fn tokenizer_for(&self, key: &str) -> Result<&'a Tokenizer> {
        self.tokenizer.ok_or_else(|| {
            Error::Input(format!("`{key}` is text, and there is no tokenizer; give ids"))
        })
    }

    pub fn within_context(&self, key: &str, ids: Vec<u32>) -> Result<Vec<u32>> {
        ensure!(!ids.is_empty(), "`{key}` has no tokens, and needs at least 1");
        let context = self.options.context.unwrap_or(usize::MAX);
        let length = ids.len();
        ensure!(
            length <= context,
            "`{key}` has {length} tokens, and the model's context is {context}"
        );
        Ok(ids)
    }

    /// Such as `2 tokens [" Mar", "ia"]`.
    pub fn pieces(&self, ids: &[u32]) -> String {
        let show = |&id: &u32| match self.tokenizer {
            Some(tokenizer) => format!("\"{}\"", printable(&tokenizer.token(id))),
            None => id.to_string(),
        };
        let list = ids.iter().take(SHOWN).map(show).collect::<Vec<_>>().join(", ");
        let more = if ids.len() > SHOWN { ", …" } else { "" };
        let plural = if ids.len() == 1 { "" } else { "s" };
        format!("{} token{plural} [{list}{more}]", ids.len())
    }
}

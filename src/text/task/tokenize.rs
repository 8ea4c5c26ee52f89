//! From a row to an example.

use super::{
    Need, TaskOptions,
    row::{Part, Role, Row},
};
use crate::{
    Error, Example, Result,
    error::ensure,
    model::Shown,
    text::{Tokenizer, printable, slips},
};

/// The most tokens of one sequence that a message lists.
const SHOWN: usize = 200;

/// Turns rows into tokens.
pub struct Encoder<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub options: &'a TaskOptions,
    /// Marks are looked for in a corrupt prompt even if it is as long as the clean one.
    pub seeks_marks: bool,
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
        let mut sequences = |role: Role| match self.of_role(row, role, &prompt, opens_reply) {
            Err(error) if matches!(self.options.need(role), Need::Unused | Need::Incidental) => {
                left_out.push((role, error));
                Ok(Vec::new())
            }
            sequences => sequences,
        };
        let corrupt = sequences(Role::Corrupt)?.pop();
        let tokens = |all: Vec<Example>| all.into_iter().map(|one| one.clean).collect();
        let (answers, foils) = (tokens(sequences(Role::Answer)?), tokens(sequences(Role::Foil)?));
        let mut example = Example { answers, foils, group: row.group.clone(), ..prompt };
        if let Some(corrupt) = corrupt {
            example = self.with_corrupt(example, corrupt)?;
        }
        let spaced_reply = row.continuations().find_map(|part| match part {
            Part::Text(text) if opens_reply => slips::space_before_reply(text),
            _ => None,
        });
        Ok(Encoded { example, left_out, spaced_reply })
    }

    /// Each of a role's parts, as the prompt of an example. Only a corrupt one has more than its tokens.
    fn of_role(
        &self,
        row: &Row,
        role: Role,
        clean: &Example,
        opens_reply: bool,
    ) -> Result<Vec<Example>> {
        let parts =
            row.roles[role as usize].as_ref().map_err(|fault| Error::Input(fault.clone()))?;
        let sequence = |part: &Part| match role {
            Role::Corrupt => self.corrupt_prompt(row, part, clean.clean.len()),
            _ => self.continuation(role.key(), part, opens_reply).map(Example::new),
        };
        parts.iter().map(sequence).collect()
    }

    fn with_corrupt(&self, example: Example, corrupt: Example) -> Result<Example> {
        let mut example = example.marked_corrupt(corrupt);
        if example.is_aligned() {
            return Ok(Example { marked_corrupt: None, ..example });
        }
        let (both, middles) =
            ([&example.clean, example.checked_corrupt()?], example.common_ends()?.middles());
        let middles = [0, 1].map(|side| self.pieces(&both[side][middles[side].clone()]));
        example.shown = Some(Shown { whole: both.map(|ids| self.pieces(ids)), middles }.into());
        Ok(example)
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

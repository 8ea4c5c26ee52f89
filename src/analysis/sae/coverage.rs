//! The positions that a dictionary was trained on. It has never seen rows like those of the others,
//! so they are neither counted nor replaced.

use serde_json::{Value, json};

use super::Active;
use crate::{Result, analysis::Triggers, config::Config, error::ensure, text::Tokenizer};

const EXCLUDED: &str = "exclude_special_tokens";
const SLICE: &str = "seqpos_slice";
const CONTEXT: &str = "context_size";

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Coverage {
    excluded: Vec<u32>,
    /// Whether the tokenizer's special tokens are excluded, and their ids are not known yet.
    awaits_tokenizer: bool,
    /// The start, stop and step of a Python slice of each sequence.
    slice: [Option<i64>; 3],
    /// The length of the sequences of training, from whose end a negative bound counts.
    context: Option<i64>,
}

impl Coverage {
    /// Every position but those of the tokens that a key lists.
    pub fn without_tokens(config: &Config, key: &str) -> Result<Self> {
        let excluded = config.list(key, "token ids", |id| id.as_u64()?.try_into().ok())?;
        Ok(Self { excluded: excluded.unwrap_or_default(), ..Self::default() })
    }

    pub fn of_saelens(config: &Config) -> Result<Self> {
        let mut coverage = match config.value(EXCLUDED).as_bool() {
            Some(awaits_tokenizer) => Self { awaits_tokenizer, ..Self::default() },
            None => Self::without_tokens(config, EXCLUDED)?,
        };
        let bound = |bound: &Value| bound.as_i64().map(Some).or(bound.is_null().then_some(None));
        coverage.slice = match config.list(SLICE, "whole numbers", bound)?.unwrap_or_default()[..] {
            [] => [None; 3],
            [stop] => [None, stop, None],
            [start, stop] => [start, stop, None],
            [start, stop, step @ (None | Some(1..))] => [start, stop, step],
            _ => return Err(config.refuse(SLICE, "expected a start, a stop and a step above 0")),
        };
        coverage.context = config.value(CONTEXT).as_i64();
        Ok(coverage)
    }

    /// Adds the settings from which [`of_saelens`](Self::of_saelens) gives this back.
    pub fn write(&self, metadata: &mut Value) {
        if self.awaits_tokenizer {
            metadata[EXCLUDED] = true.into();
        } else if !self.excluded.is_empty() {
            metadata[EXCLUDED] = json!(self.excluded);
        }
        if self.slice != [None; 3] {
            metadata[SLICE] = json!(self.slice);
        }
        if let Some(context) = self.context {
            metadata[CONTEXT] = context.into();
        }
    }

    /// Finds the tokens that SAELens takes to be special. A chat template's are not among them.
    pub fn resolve(&mut self, tokenizer: &Tokenizer) {
        if std::mem::take(&mut self.awaits_tokenizer) {
            let names = ["eos_token", "pad_token", "sep_token"];
            self.excluded.extend(tokenizer.bos());
            self.excluded
                .extend(names.into_iter().filter_map(|name| tokenizer.special_token(name)));
        }
    }

    /// For each position of a sequence, whether it is covered.
    pub fn of(&self, tokens: &[u32]) -> Result<Vec<bool>> {
        ensure!(
            !self.awaits_tokenizer,
            "`{EXCLUDED}` is true, and only the model's tokenizer knows those tokens; give it to \
             `for_tokenizer`, or list their ids under that key"
        );
        let len = self.context.unwrap_or(tokens.len() as i64);
        let place = |bound: i64| if bound < 0 { bound.saturating_add(len).max(0) } else { bound };
        let [start, stop, step] = self.slice;
        let range = start.map_or(0, place)..stop.map_or(i64::MAX, place);
        let covers = |(position, token): (i64, &u32)| {
            range.contains(&position)
                && (position - range.start) % step.unwrap_or(1) == 0
                && !self.excluded.contains(token)
        };
        Ok((0..).zip(tokens).map(covers).collect())
    }

    /// The positions that a measurement counts: those that are covered, less the first, whose huge
    /// norm would flatter every figure.
    pub fn counted(&self, tokens: &[u32]) -> Result<Vec<usize>> {
        let covered = self.of(tokens)?;
        Ok((1..tokens.len()).filter(|&position| covered[position]).collect())
    }

    /// Gives `triggers` a feature's values in one sequence, at the positions that are covered.
    pub fn show(
        &self,
        triggers: &mut Triggers,
        tokens: &[u32],
        rows: &[Active],
        feature: usize,
        contexts: usize,
    ) -> Result<()> {
        let covered = self.of(tokens)?;
        let value = |(row, &is_covered)| if is_covered { super::value(row, feature) } else { 0.0 };
        triggers.see(
            tokens,
            &rows.iter().zip(&covered).map(value).collect::<Vec<_>>(),
            contexts,
        )?;
        triggers.positions -=
            covered.iter().skip(1).filter(|is_covered| !**is_covered).count() as u64;
        Ok(())
    }
}

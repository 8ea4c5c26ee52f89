//! From a row to an example.

use super::{
    TaskOptions,
    row::{Fault, Part, Row, excerpt},
};
use crate::{
    Example,
    text::{Tokenizer, printable, tokenizer::start_with},
};

/// The most tokens of one sequence that a message lists.
const SHOWN: usize = 200;

pub fn example(
    row: &Row,
    tokenizer: Option<&Tokenizer>,
    options: &TaskOptions,
) -> Result<Example, Fault> {
    let encode = |name: &str, part: &Part, is_prompt: bool| -> Result<Vec<u32>, Fault> {
        let ids = match (part, tokenizer) {
            (Part::Ids(ids), _) => ids.clone(),
            (Part::Text(text), _) if text.is_empty() => Vec::new(),
            (Part::Text(text), Some(tokenizer)) if is_prompt => tokenizer.encode(text, false)?,
            (Part::Text(text), Some(tokenizer)) => tokenizer.encode_continuation(text)?,
            (Part::Text(_), None) => {
                return Err(format!("`{name}` is text, and there is no tokenizer; give ids").into());
            }
        };
        if ids.is_empty() {
            return Err(format!("`{name}` has no tokens, and needs at least 1").into());
        }
        if let Some(most) = options.context.filter(|&most| ids.len() > most) {
            let len = ids.len();
            return Err(
                format!("`{name}` has {len} tokens, and the model's context is {most}").into()
            );
        }
        if !is_prompt && options.single_token_answers && ids.len() > 1 {
            return Err(format!(
                "the {name} is {}, and a logit difference needs 1; use `--metric logprob`",
                pieces(&ids, tokenizer)
            )
            .into());
        }
        Ok(ids)
    };
    let prompt =
        |name, part: &Option<Part>| part.as_ref().map(|p| encode(name, p, true)).transpose();
    let continuations = |name, parts: &[Part]| -> Result<Vec<_>, Fault> {
        parts.iter().map(|part| encode(name, part, false)).collect()
    };

    let mut clean = prompt("clean", &row.clean)?.unwrap_or_default();
    let mut corrupt = prompt("corrupt", &row.corrupt)?;
    let typed = clean.len() as isize;
    if let Some((name, at)) = row.marks.iter().find(|(_, at)| !(-typed..typed).contains(at)) {
        let (name, clean) = (excerpt(name), pieces(&clean, tokenizer));
        return Err(format!("the mark `{name}` is {at}, outside its prompt of {clean}").into());
    }
    if let Some(bos) = options.bos {
        corrupt.iter_mut().chain([&mut clean]).for_each(|ids| start_with(bos, ids));
    }
    if let Some(corrupt) = corrupt.as_ref().filter(|corrupt| corrupt.len() != clean.len()) {
        return Err(format!(
            "the two prompts must have the same length\n  clean:   {}\n  corrupt: {}",
            pieces(&clean, tokenizer),
            pieces(corrupt, tokenizer)
        )
        .into());
    }
    // The prompt can also shrink, when several beginning-of-text tokens become one.
    let length = clean.len() as isize;
    let moved = |at: isize| if at < 0 { at.max(-length) } else { (at + length - typed).max(0) };
    Ok(Example {
        clean,
        corrupt,
        answers: continuations("answer", &row.answers)?,
        foils: continuations("foil", &row.foils)?,
        marks: row.marks.iter().map(|(name, &at)| (name.clone(), moved(at))).collect(),
        group: row.group.clone(),
        origin: None,
    })
}

/// Such as `2 tokens [" Mar", "ia"]`.
fn pieces(ids: &[u32], tokenizer: Option<&Tokenizer>) -> String {
    let show = |&id: &u32| match tokenizer {
        Some(tokenizer) => format!("\"{}\"", printable(&tokenizer.token(id))),
        None => id.to_string(),
    };
    let list = ids.iter().take(SHOWN).map(show).collect::<Vec<_>>().join(", ");
    let more = if ids.len() > SHOWN { ", …" } else { "" };
    let plural = if ids.len() == 1 { "" } else { "s" };
    format!("{} token{plural} [{list}{more}]", ids.len())
}

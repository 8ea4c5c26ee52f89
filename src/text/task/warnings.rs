//! What looks like a slip in a task file, but runs as typed.

use std::path::Path;

use super::row::{Part, Row};
use crate::text::{Tokenizer, printable, printable::excerpt, records::origin, slips};

/// One message for each kind of slip: its first row, and how many more have it.
pub fn of(
    rows: &[Row],
    path: &Path,
    tokenizer: Option<&Tokenizer>,
    options: &super::TaskOptions,
) -> Vec<String> {
    let chat = options.chat;
    let summarize = |check: &dyn Fn(&Row) -> Option<String>| {
        let slip = |row: &Row| check(row).map(|message| (origin(path, row.line), message));
        slips::summarize(rows.iter().filter_map(slip))
    };
    let strange_ids = |tokenizer| summarize(&|row| id_of_another_vocabulary(row, tokenizer));
    let trailing_space =
        |row: &Row| row.prompts().filter_map(Part::text).find_map(slips::trailing_space);
    // Prompts that all start with a space are meant to. One among others is rather a slip.
    let has_leading_space = |row: &Row| row.clean.text().is_some_and(|text| text.starts_with(' '));
    let leading_space = |row: &Row| {
        let message =
            "the prompt starts with a space, unlike others, which changes its first token";
        has_leading_space(row).then(|| message.into())
    };
    // Under a chat template an answer does not follow the prompt's last word.
    let warnings = [
        summarize(&trailing_space).filter(|_| !chat),
        summarize(&leading_space).filter(|_| !rows.iter().all(has_leading_space)),
        summarize(&missing_space).filter(|_| !chat),
        summarize(&ends_with_reply).filter(|_| !options.reads_reply),
        summarize(&unusual_role),
        summarize(&|row| {
            Some(format!("there is no mark `subject`, as {}", row.lost_subject.as_ref()?))
        }),
        summarize(&|row| row.prompts().filter_map(Part::text).find_map(slips::unfilled_template)),
        summarize(&|row| row.texts().find_map(slips::hidden_character)),
        summarize(&|row| row.texts().find_map(slips::separate_accents)),
        tokenizer.filter(|_| !chat).and_then(strange_ids),
    ];
    warnings.into_iter().flatten().collect()
}

fn ends_with_reply(row: &Row) -> Option<String> {
    (row.clean.messages().last()?.role == "assistant").then(|| {
        "the conversation ends with the assistant's turn, which is closed and not continued: the \
         model is asked for another reply. To continue one, use --prefill"
            .into()
    })
}

/// A template may print a role that it does not know, or drop the message, and says nothing of either.
fn unusual_role(row: &Row) -> Option<String> {
    const ROLES: [&str; 8] =
        ["system", "user", "assistant", "tool", "developer", "function", "ipython", "model"];
    let mut roles = row.prompts().flat_map(Part::messages).map(|message| &*message.role);
    let role = excerpt(roles.find(|role| !ROLES.contains(role))?);
    Some(format!("templates expect the role \"system\", \"user\" or \"assistant\", not \"{role}\""))
}

fn missing_space(row: &Row) -> Option<String> {
    let prompt = row.clean.text()?;
    row.continuations().filter_map(Part::text).find_map(|text| slips::missing_space(prompt, text))
}

/// Ids that were made with another tokenizer decode to arbitrary pieces, many of them word endings.
fn id_of_another_vocabulary(row: &Row, tokenizer: &Tokenizer) -> Option<String> {
    let prompt = row.clean.text()?;
    row.continuations().find_map(|part| {
        let Part::Ids(ids) = part else { return None };
        let id = *ids.first()?;
        let token = tokenizer.token(id);
        slips::joins_last_word(prompt, &token).then(|| {
            format!(
                "the id {id} is \"{}\", which joins the prompt's last word; are the file's numbers \
                 ids of this model's tokenizer?",
                printable(&token)
            )
        })
    })
}

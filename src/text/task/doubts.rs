//! Answers that published files write in one way and mean in two.

use super::row::{Part, Role, Row};
use crate::text::Keys;

/// How to say that a column holds the years of the greater-than task.
pub const YEAR_HINT: &str = "If a column holds the start year's last two digits, as in the \
                             greater-than task, say so with `--key year=THEIRS`";

/// Why a file's answers are ambiguous, if they are, with the `--key` for each reading. `names` are
/// the file's keys.
pub fn of_answers(rows: &[Row], names: &[String], keys: &Keys) -> Option<String> {
    let is_unexplained = |key: &str| {
        keys.renamed(key).is_none() && names.iter().any(|name| name.eq_ignore_ascii_case(key))
    };
    if is_unexplained("answers")
        && keys.renamed("answers_idx").is_none()
        && rows.iter().all(is_pair)
    {
        return Some(
            "`answers` has two entries and there is no foil. If the second is the wrong one, give \
             `--key answer=answers.0 --key foil=answers.1`; if both are right, give \
             `--key answers=answers`"
                .into(),
        );
    }
    (is_unexplained("correct_idx") && rows.iter().all(has_year_as_id)).then(|| {
        "`correct_idx` is the end of a year in each prompt. If this is the greater-than task, give \
         `--key year=correct_idx`; if these are token ids, give `--key correct_idx=correct_idx`"
            .into()
    })
}

/// Many tasks write `answers` as the right one and then the wrong one, beside a corrupt prompt.
fn is_pair(row: &Row) -> bool {
    Role::ALL.map(|role| row.parts(role).len()) == [1, 2, 0]
}

/// EAP-IG's files of the greater-than task keep a year where its other files keep an id.
fn has_year_as_id(row: &Row) -> bool {
    let ([Part::Ids(ids)], Some(text)) = (row.parts(Role::Answer), row.clean.text()) else {
        return false;
    };
    let mut years = text.split(|c: char| !c.is_ascii_digit()).filter(|number| number.len() == 4);
    row.ends_in_digit() && years.any(|year| year[2..].parse().is_ok_and(|end: u32| *ids == [end]))
}

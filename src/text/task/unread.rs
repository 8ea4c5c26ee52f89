//! Columns that nothing reads, and that may be the answers or the foils under another name.

use super::{
    columns,
    row::{Part, Role, Row},
};
use crate::text::records::{Record, fold, whole_number};

/// The most columns that are looked at in a record, and the most that are found in a file.
const MOST_COLUMNS: usize = 64;

/// The search for such columns, a record at a time. One cell that fits is enough, since the others
/// may be blank or unusual.
#[derive(Default)]
pub struct Unread {
    /// Those so far.
    pub found: Vec<String>,
    /// The keys of the latest record. In a table, every record has the same.
    names: Vec<String>,
    /// Those of them that nothing reads.
    candidates: Vec<String>,
}

impl Unread {
    /// Takes the record with this `index` in its file, and the row that it gave.
    pub fn see(&mut self, record: &Record, row: &Row, index: usize) {
        let names = record.names();
        if names != self.names {
            let unread = columns::unread(record).into_iter().filter(|name| !names_the_row(name));
            (self.names, self.candidates) = (names, unread.take(MOST_COLUMNS).collect());
        }
        for name in &self.candidates {
            let is_new = self.found.len() < MOST_COLUMNS && !self.found.contains(name);
            if is_new && could_be_answer(record, name, row, index) {
                self.found.push(name.clone());
            }
        }
    }
}

/// True of `id` and `case_id`, and of the index that pandas writes, but not of `wrong_id`.
fn names_the_row(name: &str) -> bool {
    const OF_ROWS: [&str; 6] = ["id", "idx", "index", "uid", "uuid", "row"];
    const OF_ANSWERS: [&str; 14] = [
        "answer",
        "bad",
        "correct",
        "distractor",
        "false",
        "foil",
        "gold",
        "good",
        "label",
        "right",
        "target",
        "token",
        "true",
        "wrong",
    ];
    let name = fold(name);
    let last_word = name.rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
    name.starts_with("unnamed:")
        || OF_ROWS.contains(&last_word) && !OF_ANSWERS.iter().any(|word| name.contains(word))
}

/// Anything but the row's own number could be an answer. Beside an answer, a foil is of its kind,
/// which a score or a long note is not.
fn could_be_answer(record: &Record, name: &str, row: &Row, index: usize) -> bool {
    const MOST_WORDS: usize = 8;
    let Ok(Some(field)) = record.field(name) else { return false };
    let Ok(text) = field.text() else { return field.list().is_some() };
    let counts_rows =
        whole_number(&text).is_some_and(|own: usize| own == index || own == index + 1);
    if counts_rows || text.trim().is_empty() {
        return false;
    }
    let Some(answer) = row.parts(Role::Answer).first().map(Part::text) else { return true };
    let is_number = |text: &str| text.trim().parse::<f64>().is_ok_and(f64::is_finite);
    let words = |text: &str| text.split_whitespace().count();
    match is_number(&text) {
        true => answer.is_none_or(is_number),
        false => words(&text) <= MOST_WORDS.max(4 * answer.map_or(0, words)),
    }
}

//! Which key of a record holds each part of an example: ours, and those of published task files.

use super::row::Role;
use crate::{
    Result, limits,
    text::records::{Field, Record, Schema, fold},
};

pub const SCHEMA: Schema = Schema {
    kind: "a task",
    keys: &[
        "clean",
        "corrupt",
        "answer",
        "foil",
        "answers",
        "foils",
        "correct_idx",
        "incorrect_idx",
        "answers_idx",
        "foils_idx",
        "answer_word",
        "foil_word",
        "year",
        "marks",
        "corrupt_marks",
        "subject",
        "group",
    ],
    headers: &[
        OUR_LAYOUT.header,
        PUBLISHED[0].header,
        PUBLISHED[1].header,
        PUBLISHED[2].header,
        PUBLISHED[3].header,
        PUBLISHED[4].header,
        PUBLISHED[5].header,
    ],
    list_key: Some("prompts"),
    most_records: limits::PROMPTS,
};

/// How a value gives its prompt, answers or foils.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Text, or a list of the ids of its tokens.
    One,
    /// A list of those.
    Several,
    /// Text that is to have one space before it.
    Word,
    /// Such a word as files of facts write it, where it may also be `{"str": "Rome"}`.
    Target,
    /// One token's id.
    Id,
    /// A list of ids, each of which is an answer of one token.
    Ids,
    /// The last two digits of a year. Later years are answers, and the others foils.
    Year,
}

type Column = (&'static str, Form);

/// The keys that can fill one role.
struct Columns {
    /// Ours, of which a record may have only one.
    exclusive: &'static [Column],
    /// Keys that are read only if the record has none of those, in this order.
    fallbacks: &'static [Column],
}

const CORRUPT: Columns =
    Columns { exclusive: &[("corrupt", Form::One), ("corrupted", Form::One)], fallbacks: &[] };

/// The last fallbacks are the columns of EAP-IG's gender bias, capitals and hypernymy.
const ANSWERS: Columns = Columns {
    exclusive: &[("answer", Form::One), ("answers", Form::Several), ("correct_idx", Form::Id)],
    fallbacks: &[
        ("answers_idx", Form::Ids),
        ("answer_word", Form::Word),
        ("clean_answer_idx", Form::Id),
        ("country_idx", Form::Id),
    ],
};

const FOILS: Columns = Columns {
    exclusive: &[
        ("foil", Form::One),
        ("foils", Form::Several),
        ("wrong_answers", Form::Several),
        ("incorrect_idx", Form::Id),
    ],
    fallbacks: &[
        ("foils_idx", Form::Ids),
        ("foil_word", Form::Word),
        ("corrupted_answer_idx", Form::Id),
        ("corrupted_country_idx", Form::Id),
        ("corrupted_answers_idx", Form::Ids),
    ],
};

/// A format with a name of its own for the clean prompt.
pub struct Layout {
    /// The keys by which it is known. The first is the clean prompt.
    header: &'static [&'static str],
    /// Its key for each [`Role`].
    roles: [Option<Column>; 3],
    /// Whether `{}` in the prompt stands for the subject.
    pub is_fact: bool,
}

const OUR_LAYOUT: Layout = Layout { header: &["clean"], roles: [None; 3], is_fact: false };

const PUBLISHED: [Layout; 6] = [
    // Sparse feature circuits (Marks et al. 2024).
    Layout {
        header: &["clean_prefix"],
        roles: [
            Some(("patch_prefix", Form::One)),
            Some(("clean_answer", Form::One)),
            Some(("patch_answer", Form::One)),
        ],
        is_fact: false,
    },
    // BLiMP (Warstadt et al. 2020): one prefix with two words, or two prefixes with one word.
    Layout {
        header: &["one_prefix_prefix"],
        roles: [
            None,
            Some(("one_prefix_word_good", Form::Word)),
            Some(("one_prefix_word_bad", Form::Word)),
        ],
        is_fact: false,
    },
    Layout {
        header: &["two_prefix_prefix_good"],
        roles: [
            Some(("two_prefix_prefix_bad", Form::One)),
            Some(("two_prefix_word", Form::Word)),
            None,
        ],
        is_fact: false,
    },
    // The known facts of ROME (Meng et al. 2022).
    Layout {
        header: &["prompt", "attribute"],
        roles: [None, Some(("attribute", Form::Word)), None],
        is_fact: true,
    },
    // Facts to edit, as a table and as CounterFact has them. The true target is the answer.
    Layout {
        header: &["prompt", "subject"],
        roles: [None, Some(("target_true", Form::Target)), Some(("target_new", Form::Target))],
        is_fact: true,
    },
    Layout {
        header: &["requested_rewrite.prompt"],
        roles: [
            None,
            Some(("requested_rewrite.target_true", Form::Target)),
            Some(("requested_rewrite.target_new", Form::Target)),
        ],
        is_fact: true,
    },
];

/// The keys of a record that mean nothing to a task. A published format has none, since all of its
/// keys are known not to be answers or foils.
pub fn unread(record: &Record) -> Vec<String> {
    if Layout::of(record).header != OUR_LAYOUT.header {
        return Vec::new();
    }
    let roles = [CORRUPT, ANSWERS, FOILS];
    let columns = roles.iter().flat_map(|role| role.exclusive.iter().chain(role.fallbacks));
    let ours = columns.map(|&(name, _)| name).chain(SCHEMA.keys.iter().copied());
    let read: Vec<String> = ours.map(|key| fold(record.keys.renamed(key).unwrap_or(key))).collect();
    let is_read = |name: &String| {
        read.iter().any(|own| own.split('.').next() == Some(&fold(name)) || *own == fold(name))
    };
    record.names().into_iter().filter(|name| !is_read(name)).collect()
}

impl Layout {
    pub fn of(record: &Record) -> &'static Self {
        let fits = |layout: &&Self| layout.header.iter().all(|name| record.has(name));
        [&OUR_LAYOUT].into_iter().chain(&PUBLISHED).find(fits).unwrap_or(&OUR_LAYOUT)
    }

    pub fn clean<'a>(&self, record: &Record<'a>) -> Result<Field<'a>> {
        record.require("clean", &self.header[..1])
    }

    /// The value that fills a role, and its form.
    pub fn find<'a>(&self, record: &Record<'a>, role: Role) -> Result<Option<(Field<'a>, Form)>> {
        let columns = match role {
            Role::Corrupt => &CORRUPT,
            Role::Answer => &ANSWERS,
            Role::Foil => &FOILS,
        };
        // What the user says wins over every other key of the role. A year is read only then,
        // since a column of that name is as often a note about the row.
        let year = (role != Role::Corrupt).then_some(("year", Form::Year));
        let our_keys = columns.exclusive.iter().chain(columns.fallbacks).chain(&year);
        let renamed: Vec<_> = our_keys
            .filter_map(|&(our_key, form)| Some((record.keys.renamed(our_key)?, form)))
            .collect();
        if !renamed.is_empty() {
            return only_one(record, &renamed);
        }

        let fallbacks = columns.fallbacks.iter().chain(&self.roles[role as usize]);
        match only_one(record, columns.exclusive)? {
            // Where a list of words stands beside their ids, the words have lost their spaces.
            Some(words @ (_, Form::Several)) => {
                let ids = first(record, fallbacks.filter(|(_, form)| *form == Form::Ids))?;
                Ok(ids.or(Some(words)))
            }
            Some(value) => Ok(Some(value)),
            None => first(record, fallbacks),
        }
    }
}

fn first<'a, 'c>(
    record: &Record<'a>,
    columns: impl Iterator<Item = &'c Column>,
) -> Result<Option<(Field<'a>, Form)>> {
    for &(name, form) in columns {
        if let Some(field) = record.field(name)? {
            return Ok(Some((field, form)));
        }
    }
    Ok(None)
}

fn only_one<'a>(
    record: &Record<'a>,
    columns: &[(&str, Form)],
) -> Result<Option<(Field<'a>, Form)>> {
    let mut only = None;
    for &(name, form) in columns {
        let Some(field) = record.field(name)? else { continue };
        if let Some((earlier, _)) = &only {
            return Err(Record::conflict(earlier, &field));
        }
        only = Some((field, form));
    }
    Ok(only)
}

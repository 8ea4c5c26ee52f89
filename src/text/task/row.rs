//! What every task file is read into.

use std::collections::BTreeMap;

use crate::text::Message;

/// A prompt or an answer, as the file gives it.
#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    /// An answer with the space before it, which it loses at the start of a chat's reply.
    Word(String),
    Ids(Vec<u32>),
    /// A prompt that is a conversation.
    Messages(Vec<Message>),
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Word(text) => Some(text),
            Self::Ids(_) | Self::Messages(_) => None,
        }
    }

    pub fn messages(&self) -> &[Message] {
        if let Self::Messages(messages) = self { messages } else { &[] }
    }
}

/// The parts of an example that only some metrics and patches use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Corrupt,
    Answer,
    Foil,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Corrupt, Self::Answer, Self::Foil];

    pub fn key(self) -> &'static str {
        match self {
            Self::Corrupt => "corrupt",
            Self::Answer => "answer",
            Self::Foil => "foil",
        }
    }
}

/// One example before tokenizing.
#[derive(Clone, Debug)]
pub struct Row {
    pub line: usize,
    pub clean: Part,
    /// For each [`Role`], its parts or why they cannot be read. Whether that is a reason to refuse
    /// the file depends on the metric, which is not known yet.
    pub roles: [Result<Vec<Part>, String>; 3],
    /// Positions among the prompt's tokens.
    pub marks: BTreeMap<String, isize>,
    /// Marks that are given as a piece of the prompt's text.
    pub text_marks: BTreeMap<String, String>,
    /// Both kinds of mark for the corrupt prompt, where the file gives it its own.
    pub corrupt_marks: (BTreeMap<String, isize>, BTreeMap<String, String>),
    /// auto-circuit's `word_idxs`. They count the text's tokens, without any that a tokenizer adds.
    pub word_marks: BTreeMap<String, isize>,
    /// Why the subject of a fact could not be marked.
    pub lost_subject: Option<String>,
    pub group: Option<String>,
}

impl Row {
    /// A row with only a clean prompt.
    pub fn new(line: usize, clean: Part) -> Self {
        Self {
            line,
            clean,
            roles: Role::ALL.map(|_| Ok(Vec::new())),
            marks: BTreeMap::new(),
            text_marks: BTreeMap::new(),
            corrupt_marks: Default::default(),
            word_marks: BTreeMap::new(),
            lost_subject: None,
            group: None,
        }
    }

    /// A role's parts, of which there are none if they cannot be read.
    pub fn parts(&self, role: Role) -> &[Part] {
        self.roles[role as usize].as_deref().unwrap_or_default()
    }

    pub fn prompts(&self) -> impl Iterator<Item = &Part> {
        [&self.clean].into_iter().chain(self.parts(Role::Corrupt))
    }

    /// The answers, and then the foils.
    pub fn continuations(&self) -> impl Iterator<Item = &Part> {
        self.parts(Role::Answer).iter().chain(self.parts(Role::Foil))
    }

    /// Every part that is text, and the text of every message.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let contents = self.prompts().flat_map(Part::messages).map(|message| &*message.content);
        self.prompts().chain(self.continuations()).filter_map(Part::text).chain(contents)
    }

    /// Whether the prompt stops inside a number, as those of the greater-than task do.
    pub fn ends_in_digit(&self) -> bool {
        self.clean.text().is_some_and(|text| text.ends_with(|c: char| c.is_ascii_digit()))
    }
}

//! From a prompt to its tokens, with or without a chat template, and where its marks then lie.

use std::{collections::BTreeMap, ops::Range};

use super::{
    TaskOptions,
    row::{Part, Row},
    tokenize::Encoder,
};
use crate::{
    At, Error, Example, Place, Result,
    error::ensure,
    limits,
    text::{
        Message, Tokenizer, chat::Conversation, find_once, printable::excerpt,
        tokenizer::overlapping,
    },
};

/// The most marks of one prompt that are searched for in its text. Each takes a pass over it.
const SEARCHED_MARKS: usize = 1024;

/// Some messages through the model's chat template, after any system text of the options.
pub fn conversation<'a>(
    tokenizer: &'a Tokenizer,
    messages: &[Message],
    options: &'a TaskOptions,
) -> Result<Conversation<'a>> {
    let template = tokenizer.chat_template()?;
    let (system, prefill) =
        (options.system.as_deref(), options.prefill.as_deref().unwrap_or_default());
    Conversation::new(template, &options.template_variables, system, messages, prefill)
}

impl<'a> Encoder<'a> {
    /// An example whose prompt is a row's corrupt one, with the marks that the row gives it. If it has
    /// another length than the clean one, it also has those of that one's marks that it can show too.
    pub fn corrupt_prompt(&self, row: &Row, part: &Part, clean_len: usize) -> Result<Example> {
        let options = TaskOptions { marks: BTreeMap::new(), ..self.options.clone() };
        let marked = |(marks, text_marks)| {
            let own = Row { marks, text_marks, ..Row::new(row.line, part.clone()) };
            Encoder { options: &options, ..*self }.marked_prompt("corrupt", &own)
        };
        let mut corrupt = marked(row.corrupt_marks.clone())?;
        if corrupt.clean.len() == clean_len && !self.seeks_marks {
            return Ok(corrupt);
        }
        let from_end = row.marks.clone().into_iter().filter(|&(_, position)| position < 0);
        let texts = self.options.marks.clone().into_iter().chain(row.text_marks.clone());
        let each = texts
            .map(|mark| ([].into(), [mark].into()))
            .chain(from_end.map(|mark| ([mark].into(), [].into())));
        for Example { marks, spans, .. } in each.filter_map(|mark| marked(mark).ok()) {
            let is_known = |name: &String| {
                corrupt.marks.contains_key(name) || corrupt.spans.contains_key(name)
            };
            if !marks.keys().chain(spans.keys()).any(is_known) {
                corrupt.marks.extend(marks);
                corrupt.spans.extend(spans);
            }
        }
        Ok(corrupt)
    }

    /// An example with only the row's clean prompt and its marks.
    pub fn marked_prompt(&self, key: &str, row: &Row) -> Result<Example> {
        let conversation = self.conversation(key, &row.clean)?;
        let typed = self.typed_tokens(key, &row.clean, conversation.as_ref())?;
        let mut example = Example::new(self.started(&row.clean, typed.clone()));
        let length = example.clean.len();

        let positions = match (&conversation, &row.clean) {
            (Some(conversation), Part::Text(text)) => {
                self.positions_in_template(row, text, conversation)?
            }
            _ => self.positions(row, &typed)?,
        };
        // Tokens come or go only at the start, where several beginning-of-text tokens become one.
        let shift = length.cast_signed() - typed.len().cast_signed();
        let moved = |position: isize| match position {
            ..0 => position.max(-length.cast_signed()),
            _ => (position + shift).max(0),
        };
        example.marks = positions.into_iter().map(|(name, at)| (name, moved(at))).collect();
        for (name, span) in self.spans(row, conversation.as_ref())? {
            let first = span.start.saturating_add_signed(shift);
            let last = (span.end - 1).saturating_add_signed(shift);
            example.marks.remove(&name);
            example.spans.insert(name, first..last + 1);
        }
        if let Some(conversation) = &conversation {
            let offsets = self.tokenizer_for(key)?.offsets(&conversation.text, false)?;
            let tokens_in =
                |bytes: Range<usize>| overlapping(&offsets, &bytes).filter(|_| !bytes.is_empty());
            let turns = Vec::from_iter(conversation.turns()?.into_iter().map(tokens_in));
            let moved = |typed: usize| typed.saturating_add_signed(shift);
            example.reply = match conversation.last_reply() {
                Some(message) => turns[message].clone().map(|own| moved(own.start)..moved(own.end)),
                None => Some(
                    turns[turns.len() - 1].as_ref().map_or(length, |own| moved(own.start))
                        ..usize::MAX,
                ),
            };
            let own = Vec::from_iter(turns.into_iter().flatten());
            let is_own = |position: usize| {
                position
                    .checked_add_signed(-shift)
                    .is_some_and(|typed| own.iter().any(|turn| turn.contains(&typed)))
            };
            example.template = (0..length).filter(|&position| !is_own(position)).collect();
        }
        Ok(example)
    }

    /// The token that the tokenizer itself puts before plain text gives way just as `bos` does.
    fn started(&self, part: &Part, mut typed: Vec<u32>) -> Vec<u32> {
        if self.options.ids_as_given && matches!(part, Part::Ids(_)) {
            return typed;
        }
        let is_plain = matches!(part, Part::Text(_)) && !self.options.chat;
        let added = self.tokenizer.and_then(Tokenizer::added_bos).filter(|_| is_plain);
        if added.is_some() && typed.get(1..).is_some_and(|own| self.options.spares_bos(own)) {
            typed.remove(0);
        }
        self.options.started(typed)
    }

    /// The prompt through the chat template, or `None` if it runs as it is.
    fn conversation(&self, key: &str, part: &Part) -> Result<Option<Conversation<'a>>> {
        let options = self.options;
        let render = |messages: &[Message]| {
            conversation(self.tokenizer_for(key)?, messages, options).map(Some)
        };
        match part {
            Part::Messages(messages) => render(messages),
            Part::Text(text) if options.chat => {
                ensure!(!text.is_empty(), "`{key}` is empty");
                render(&[Message::new("user", text)])
            }
            _ => {
                ensure!(
                    !options.chat,
                    "`{key}` is token ids, which no chat template takes; leave out `--chat`"
                );
                ensure!(
                    options.system.is_none()
                        && options.prefill.is_none()
                        && options.template_variables.is_empty(),
                    "a system text, a prefill or a template's variable needs `--chat`"
                );
                Ok(None)
            }
        }
    }

    /// The prompt's tokens before the option `bos` has had its say.
    fn typed_tokens(
        &self,
        key: &str,
        part: &Part,
        conversation: Option<&Conversation>,
    ) -> Result<Vec<u32>> {
        let ids = match (conversation, part) {
            (Some(conversation), _) => self.tokenizer_for(key)?.ids(&conversation.text, false)?,
            (None, Part::Ids(ids)) => ids.clone(),
            (None, Part::Text(text)) if !text.is_empty() => {
                self.tokenizer_for(key)?.encode(text, false)?
            }
            (None, _) => Vec::new(),
        };
        self.within_context(key, ids)
    }

    /// The row's marks that are numbers, as positions among the `typed` tokens.
    fn positions(&self, row: &Row, typed: &[u32]) -> Result<BTreeMap<String, isize>> {
        let length = typed.len().cast_signed();
        let is_inside = |position: isize| (-length..length).contains(&position);
        for (name, &position) in &row.marks {
            ensure!(
                is_inside(position),
                "the mark `{}` is {position}, outside its prompt of {}",
                excerpt(name),
                self.pieces(typed)
            );
        }
        let gained_bos =
            row.clean.text().is_some() && self.tokenizer.and_then(Tokenizer::added_bos).is_some();
        let word_marks = row.word_marks.iter().map(|(name, &position)| {
            (name.clone(), position.saturating_add(isize::from(gained_bos && position >= 0)))
        });
        // The file gives one set of word marks for all prompts, and a short prompt may lack some.
        let word_marks = word_marks.filter(|&(_, position)| is_inside(position));
        Ok(word_marks.chain(row.marks.clone()).collect())
    }

    /// The numbers count the tokens of the plain `text`. This follows those tokens into the template.
    fn positions_in_template(
        &self,
        row: &Row,
        text: &str,
        conversation: &Conversation,
    ) -> Result<BTreeMap<String, isize>> {
        let count = row.marks.len() + row.word_marks.len();
        if count == 0 {
            return Ok(BTreeMap::new());
        }
        limits::check("the number of marks under a chat template", count, SEARCHED_MARKS)?;
        let tokenizer = self.tokenizer_for("clean")?;
        let plain_offsets = tokenizer.offsets(text, true)?;
        let offsets = tokenizer.offsets(&conversation.text, false)?;
        let follow = |position: isize| {
            let index = position.rem_euclid(plain_offsets.len().cast_signed()).cast_unsigned();
            let bytes = plain_offsets[index].clone();
            let token = text.get(bytes.clone()).unwrap_or_default();
            ensure!(!token.trim().is_empty(), "it is a special token or a space");
            let start = bytes.end - token.trim_start().len();
            let bytes = conversation.follow_last(start..start + token.trim().len())?;
            Ok((tokens_of(&offsets, &bytes)?.end - 1).cast_signed())
        };
        let positions = self.positions(row, &tokenizer.encode(text, false)?)?;
        let follow_mark = |(name, position): (String, isize)| {
            let position = follow(position).map_err(|error| of_mark(&name, &error))?;
            Ok((name, position))
        };
        positions.into_iter().map(follow_mark).collect()
    }

    /// The typed tokens of each mark that is text. The options' marks win over the row's.
    fn spans(
        &self,
        row: &Row,
        conversation: Option<&Conversation>,
    ) -> Result<BTreeMap<String, Range<usize>>> {
        let marks: BTreeMap<_, _> = row.text_marks.iter().chain(&self.options.marks).collect();
        let Some(first_name) = marks.keys().next() else { return Ok(BTreeMap::new()) };
        limits::check("the number of marks that are text", marks.len(), SEARCHED_MARKS)?;
        let text = conversation.map(|conversation| &*conversation.text).or(row.clean.text());
        let text = text.ok_or_else(|| {
            let problem = "it is text, and the prompt is token ids; give a position";
            of_mark(first_name, &Error::Input(problem.into()))
        })?;
        let offsets = self.tokenizer_for("clean")?.offsets(text, conversation.is_none())?;
        let span = |name: &String, part: &str| {
            let is_mark = |at: At| at == At::Places(vec![Place::Mark(name.clone())]);
            ensure!(
                name.parse().is_ok_and(is_mark),
                "its name would be read as positions; name it with a word such as `subject`"
            );
            let bytes = match conversation {
                Some(conversation) => conversation.find(part)?,
                None => find_once(text, part)?,
            };
            tokens_of(&offsets, &bytes)
        };
        let named_span = |(name, part): (&String, &String)| {
            Ok((name.clone(), span(name, part).map_err(|error| of_mark(name, &error))?))
        };
        marks.into_iter().map(named_span).collect()
    }
}

fn tokens_of(offsets: &[Range<usize>], bytes: &Range<usize>) -> Result<Range<usize>> {
    overlapping(offsets, bytes).ok_or_else(|| Error::Input("the tokenizer drops its text".into()))
}

fn of_mark(name: &str, error: &Error) -> Error {
    Error::Input(format!("the mark `{}`: {error}", excerpt(name)))
}

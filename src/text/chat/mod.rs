//! Conversations, and the text that a model's chat template makes of them.

mod files;
mod jinja;
mod tojson;

use std::{collections::BTreeMap, io::Cursor, ops::Range, path::PathBuf};

use minijinja::{Environment, ErrorKind, Template, Value, value::Serde};

use super::{find_once, printable, printable::excerpt};
use crate::{Error, Repo, Result, error::ensure, limits};

/// Unicode sets this code point aside for a program's own use, so no message holds it.
const FENCE: char = '\u{fdd0}';

/// One turn of a conversation.
///
/// ```
/// let turn = residuum::text::Message::new("user", "Where is the Louvre?");
/// assert_eq!(turn.role, "user");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: usually `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// Any other keys that a task file gives, such as `tool_calls`, each with its value as JSON.
    pub(super) others: Vec<(String, String)>,
}

impl Message {
    /// A turn with a role and its text.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), others: Vec::new() }
    }

    /// The turn as a template sees it.
    fn value(&self) -> Result<Value> {
        let mut entries = vec![("role", Value::from(&*self.role))];
        entries.push(("content", Value::from(&*self.content)));
        for (key, json) in &self.others {
            let value = serde_json::from_str(json).map_err(|error| {
                Error::Input(format!("a message's `{}`: {error}", excerpt(key)))
            })?;
            entries.push((key, value));
        }
        // Templates know a turn's reasoning under different names, so transformers fills in two.
        let under = |name: &&str| entries.iter().find(|(key, _)| key == name).cloned();
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some((_, reasoning)) = names.iter().find_map(under) {
            let absent: Vec<_> = names[..2].iter().filter(|name| under(name).is_none()).collect();
            entries.extend(absent.into_iter().map(|name| (*name, reasoning.clone())));
        }
        Ok(Value::from_pairs(entries))
    }
}

/// What a template is told beside the messages, such as Qwen3's `enable_thinking`.
pub(super) type Variables = BTreeMap<String, serde_json::Value>;

/// A model's chat template, compiled.
pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    /// The file that holds it, for messages.
    path: PathBuf,
}

impl ChatTemplate {
    /// `special_tokens` has the text of `bos_token` and its like, which templates use by name.
    pub fn load(repo: &Repo, special_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let (path, source) = files::read(repo)?;
        let environment = jinja::compile(&source, special_tokens).map_err(|error| {
            Error::file(&path, format!("the chat template is not valid: {}", describe(&error)))
        })?;
        Ok(Self { environment, path })
    }

    /// The conversation as text, up to where the assistant's reply starts.
    pub fn render(&self, messages: &[Message], variables: &Variables) -> Result<String> {
        ensure!(!messages.is_empty(), "the conversation has no messages");
        let messages = messages.iter().map(Message::value).collect::<Result<Vec<_>>>()?;
        let mut context = BTreeMap::from([
            ("messages", Value::from(messages)),
            ("tools", Value::from(())),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(true)),
        ]);
        context.extend(variables.iter().map(|(name, value)| (&**name, Value::from(Serde(value)))));
        // A writer of a fixed size stops a template that prints without end.
        let mut text = Cursor::new(vec![0; limits::PROMPT_BYTES].into_boxed_slice());
        let render = |template: Template| {
            template.render_captured_to(Value::from_pairs(context), &mut text).map(drop)
        };
        self.environment.get_template(jinja::NAME).and_then(render).map_err(|error| {
            let problem = format!("the chat template stopped: {}", describe(&error));
            Error::file(&self.path, problem)
        })?;
        Ok(String::from_utf8_lossy(&text.get_ref()[..text.position() as usize]).into())
    }
}

fn describe(error: &minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfFuel => format!("it ran for more than {} steps", jinja::STEPS),
        ErrorKind::WriteFailure => {
            format!("its text is past a prompt's limit of {} bytes", limits::PROMPT_BYTES)
        }
        _ => printable(&error.to_string()),
    }
}

/// Some messages, with the text that a template made of them.
pub(super) struct Conversation<'a> {
    template: &'a ChatTemplate,
    variables: &'a Variables,
    messages: Vec<Message>,
    /// The first message of the prompt itself. One before it is the system text of every prompt.
    first_own: usize,
    /// The start of the reply, with which the text ends.
    prefill: &'a str,
    pub text: String,
}

impl<'a> Conversation<'a> {
    pub fn new(
        template: &'a ChatTemplate,
        variables: &'a Variables,
        system: Option<&str>,
        own_messages: &[Message],
        prefill: &'a str,
    ) -> Result<Self> {
        ensure!(!own_messages.is_empty(), "the conversation has no messages");
        ensure!(
            system.is_none() || own_messages[0].role != "system",
            "the conversation has a system message of its own; leave out `--system`"
        );
        let mut messages = Vec::from_iter(system.map(|text| Message::new("system", text)));
        let first_own = messages.len();
        messages.extend_from_slice(own_messages);
        let text = template.render(&messages, variables)? + prefill;
        Ok(Self { template, variables, messages, first_own, prefill, text })
    }

    /// Which message is the assistant's last turn. It is none if that turn is the one which the text opens.
    pub fn last_reply(&self) -> Option<usize> {
        let is_reply = |message: &Message| matches!(&*message.role, "assistant" | "model");
        self.messages.iter().rposition(is_reply).filter(|_| self.prefill.is_empty())
    }

    fn prefilled(&self) -> Range<usize> {
        self.text.len() - self.prefill.len()..self.text.len()
    }

    /// The bytes of the rendered text that hold `part`, which must appear once in the prompt's own
    /// messages, or else once in the prefill or the system text. The template's words are not searched.
    pub fn find(&self, part: &str) -> Result<Range<usize>> {
        const BETWEEN: &str = "\n";
        let holds_part = |message: &Message| message.content.contains(part.trim());
        let (system, own) = self.messages.split_at(self.first_own);
        if !own.iter().any(holds_part) && self.prefill.contains(part.trim()) {
            let (span, start) = (find_once(self.prefill, part)?, self.prefilled().start);
            return Ok(start + span.start..start + span.end);
        }
        let is_in_system = !own.iter().any(holds_part) && system.iter().any(holds_part);
        let (first, searched) = if is_in_system { (0, system) } else { (self.first_own, own) };
        let contents: Vec<&str> = searched.iter().map(|message| &*message.content).collect();
        let span = find_once(&contents.join(BETWEEN), part)?;

        let mut start = 0;
        for (index, content) in contents.iter().enumerate() {
            if start <= span.start && span.end <= start + content.len() {
                return self.follow(first + index, span.start - start..span.end - start);
            }
            start += content.len() + BETWEEN.len();
        }
        Err(Error::Input(format!("{part:?} does not lie within one message")))
    }

    /// For each message and then the prefill, the bytes of the rendered text that it wrote, as against the template. A
    /// template may trim or rewrite a message, so these are the bytes that change with its content.
    pub fn turns(&self) -> Result<Vec<Range<usize>>> {
        let turn = |message: usize| {
            let mut others = self.messages.clone();
            others[message].content = FENCE.into();
            let other = self.template.render(&others, self.variables)? + self.prefill;
            let same = |(ours, theirs): &(u8, u8)| ours == theirs;
            let start = self.text.bytes().zip(other.bytes()).take_while(same).count();
            let [ours, theirs] = [&self.text, &other].map(|text| text.bytes().skip(start).rev());
            Ok(start..self.text.len() - ours.zip(theirs).take_while(same).count())
        };
        (0..self.messages.len()).map(turn).chain([Ok(self.prefilled())]).collect()
    }

    /// Where some bytes of the last message lie in the rendered text.
    pub fn follow_last(&self, span: Range<usize>) -> Result<Range<usize>> {
        self.follow(self.messages.len() - 1, span)
    }

    /// Where some bytes of a message lie in the rendered text. A template may trim, move or drop a
    /// message, so the conversation is rendered again with a fence at each end of those bytes.
    fn follow(&self, message: usize, span: Range<usize>) -> Result<Range<usize>> {
        let mut fenced = self.messages.clone();
        fenced[message].content.insert(span.end, FENCE);
        fenced[message].content.insert(span.start, FENCE);
        let text = self.template.render(&fenced, self.variables)? + self.prefill;
        match text.split(FENCE).collect::<Vec<_>>()[..] {
            [before, inside, after] if [before, inside, after].concat() == self.text => {
                Ok(before.len()..before.len() + inside.len())
            }
            _ => Err(Error::Input(format!(
                "the chat template drops, repeats or rewrites \"{}\"",
                excerpt(&self.messages[message].content[span])
            ))),
        }
    }
}

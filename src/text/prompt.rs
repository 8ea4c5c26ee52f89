//! One prompt: from a file, through a chat template, and with its marks.

use std::path::Path;

use super::{
    Message, TaskOptions, Tokenizer, prompt_warnings, records, slips,
    task::{conversation, example_of_text},
};
use crate::{Error, Example, Result, limits, read};

/// Reads a file that holds one prompt, of any number of lines.
///
/// Editors end a file with a newline, so one final newline is not part of the prompt, and nor are
/// spaces before it, which nobody sees. A prompt
/// that should end in a newline needs two, and logs a warning. Windows' line ends are read as newlines.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("prompt.txt");
/// std::fs::write(&path, "Q: Where is the Louvre?\r\nA:\r\n").unwrap();
/// assert_eq!(residuum::text::read_prompt(&path)?, "Q: Where is the Louvre?\nA:");
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If the file is unreadable, empty or past [`PROMPT_BYTES`](limits::PROMPT_BYTES).
pub fn read_prompt(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text = records::normalize(&read::text(path, limits::PROMPT_BYTES)?);
    if text.ends_with("\n\n") {
        log::warn!("{} ends in a blank line, so its prompt ends in a newline", path.display());
    }
    match text.strip_suffix('\n').unwrap_or(&text).trim_end_matches([' ', '\t']) {
        "" => Err(Error::file(path, "is empty, and should hold a prompt")),
        prompt => Ok(prompt.into()),
    }
}

impl Tokenizer {
    /// One prompt as an example, tokenized as a task's would be: with the beginning-of-text token,
    /// the chat template and the marks of `options`.
    ///
    /// ```
    /// use residuum::{Repo, text::{TaskOptions, Tokenizer}};
    ///
    /// let tokenizer = Tokenizer::load(&Repo::open("tests/fixtures/tokenizer")?)?;
    /// let options = TaskOptions::default().mark("name", "Mary");
    /// let example = tokenizer.example("When Mary went", &options)?;
    /// assert_eq!(tokenizer.decode(&example.clean[example.spans["name"].clone()]), " Mary");
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the prompt is empty or too long, a mark's text does not appear once, or a chat template is
    /// asked for and the model has none.
    pub fn example(&self, prompt: &str, options: &TaskOptions) -> Result<Example> {
        example_of_text(self, prompt, options)
    }

    /// [`prompt_warnings`], for a prompt that `options` may put through the chat template. There
    /// the answer follows the template's last token, and not the prompt's last word.
    pub fn warnings(
        &self,
        prompt: &str,
        answer: Option<&str>,
        options: &TaskOptions,
    ) -> Vec<String> {
        if !options.chat {
            return prompt_warnings(prompt, answer);
        }
        let texts = || [prompt].into_iter().chain(answer);
        let opens_reply =
            || self.example(prompt, options).is_ok_and(|it| self.opens_reply(&it.clean));
        let warnings = [
            answer.and_then(slips::space_before_reply).filter(|_| opens_reply()),
            texts().find_map(slips::hidden_character),
            texts().find_map(slips::separate_accents),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// A conversation as the model's chat template writes it, up to where the reply starts. Of
    /// `options`, this reads the system text, the prefill and the template's variables.
    ///
    /// # Errors
    /// If the model has no chat template, or the template refuses the conversation.
    pub fn render_chat(&self, messages: &[Message], options: &TaskOptions) -> Result<String> {
        Ok(conversation(self, messages, options)?.text)
    }

    /// The tokens of [`render_chat`](Self::render_chat), which are those of transformers'
    /// `apply_chat_template(messages, add_generation_prompt=True)`. The template writes any special
    /// tokens itself, so the tokenizer adds none.
    ///
    /// ```
    /// use residuum::{Repo, text::{Message, TaskOptions, Tokenizer}};
    ///
    /// let tokenizer = Tokenizer::load(&Repo::open("tests/fixtures/chat")?)?;
    /// let ids = tokenizer.encode_chat(&[Message::new("user", "Mary")], &TaskOptions::default())?;
    /// assert!(tokenizer.decode(&ids).ends_with("Mary<|end|>\n<|assistant|>\n"));
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for `render_chat`.
    pub fn encode_chat(&self, messages: &[Message], options: &TaskOptions) -> Result<Vec<u32>> {
        Ok(options.started(self.ids(&self.render_chat(messages, options)?, false)?))
    }
}

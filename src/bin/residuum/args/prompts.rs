//! Which prompts a command runs, and how they are tokenized.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use residuum::text::TaskOptions;

use super::trimmed;

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Prompt {
    /// The prompt, as text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// The prompt, as the whole of a file but for a final newline
    #[arg(long, value_name = "FILE")]
    pub prompt_file: Option<PathBuf>,
    /// The prompt, as token ids; needs no tokenizer
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', value_parser = trimmed::<u32>)]
    pub tokens: Option<Vec<u32>>,
}

impl Prompt {
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.prompt_file.is_some() || self.tokens.is_some()
    }
}

/// The flags of [`Prompts`], of which one must be given.
pub const ANY_PROMPTS: &str = "prompts";

// One prompt, or a task.
#[derive(Args)]
#[command(mut_group("Prompt", |group| group.required(false)))]
#[command(group(ArgGroup::new(ANY_PROMPTS).args(["prompt", "prompt_file", "tokens", "task"]).required(true)))]
pub struct Prompts {
    #[command(flatten)]
    pub one: Prompt,
    /// A file of prompts, or a built-in task: @ioi, @induction or @greater-than, then :COUNT:SEED
    #[arg(long, value_name = "FILE")]
    pub task: Option<PathBuf>,
    /// For one prompt: a prompt of as many tokens to patch from
    #[arg(long, value_name = "TEXT", requires = "Prompt", conflicts_with = "task")]
    #[arg(allow_hyphen_values = true)]
    pub corrupt: Option<String>,
}

// What a task's row would say of one prompt.
#[derive(Args, Default)]
pub struct Answers {
    /// For one prompt: a right continuation, with any leading space; repeatable
    #[arg(long, value_name = "TEXT", requires = "Prompt", conflicts_with = "task")]
    #[arg(allow_hyphen_values = true)]
    pub answer: Vec<String>,
    /// A wrong continuation, to compare the answer with; repeatable
    #[arg(long, value_name = "TEXT", requires = "answer", allow_hyphen_values = true)]
    pub foil: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Tokenizing {
    /// Put each prompt through the model's chat template, as a user's turn and ready for the reply
    #[arg(long, global = true)]
    pub chat: bool,
    /// The system message of each conversation
    #[arg(long, global = true, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Tell the chat template something, such as enable_thinking=false; repeatable
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = named)]
    chat_option: Vec<(String, String)>,
    /// Name the tokens of a text that appears once in each prompt, such as subject="Eiffel Tower"; repeatable
    #[arg(long, global = true, value_name = "NAME=TEXT", value_parser = named)]
    mark: Vec<(String, String)>,
}

impl Tokenizing {
    /// Whether any of these flags is given.
    pub fn is_given(&self) -> bool {
        self.chat || self.system.is_some() || !self.chat_option.is_empty() || !self.mark.is_empty()
    }

    pub fn apply_to(&self, mut options: TaskOptions) -> anyhow::Result<TaskOptions> {
        for (flag, pairs) in [("mark", &self.mark), ("chat-option", &self.chat_option)] {
            for (index, (name, _)) in pairs.iter().enumerate() {
                let is_repeat = pairs[..index].iter().any(|(earlier, _)| earlier == name);
                anyhow::ensure!(!is_repeat, "--{flag} names `{name}` twice; keep one");
            }
        }
        options.chat = self.chat;
        options.system = self.system.clone();
        options.marks.extend(self.mark.iter().cloned());
        for (name, text) in &self.chat_option {
            // Python's spelling is taken too, because model cards use it.
            let json =
                if matches!(&**text, "True" | "False") { &text.to_lowercase() } else { text };
            let value = serde_json::from_str(json).unwrap_or_else(|_| text.as_str().into());
            options.template_variables.insert(name.clone(), value);
        }
        Ok(options)
    }
}

/// Parses `subject=Eiffel Tower`.
fn named(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').map(|(name, value)| (name.trim(), value));
    let (name, value) = parts
        .filter(|(name, value)| !name.is_empty() && !value.is_empty())
        .ok_or("expected a name, `=` and its text")?;
    Ok((name.into(), value.into()))
}

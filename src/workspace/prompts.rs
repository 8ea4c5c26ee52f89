//! From a request's prompts to tokens, and to the model that is ready for them.

use std::path::Path;

use serde_json::json;

use super::{Start, Wanted, Workspace};
use crate::{
    Error, Example, Model, Result,
    analysis::{changes::Instruction, graph},
    error::ensure,
    report::{Outcome, PromptLabels, tokens::quoted_all},
    request::{Argument, InputFile, PromptText, Records, Token, request},
    text::{BuiltIn, Keys, Need, TaskFile, TaskOptions, Tokenizer, prompt_warnings, read_prompt},
};

request! {
    /// One prompt.
    pub struct OnePrompt {
        /// The prompt, as text
        #[flag(excludes(&["prompt_file", "tokens"]))]
        prompt: Option<PromptText>,
        /// The prompt, as the whole of a file but for a final newline
        #[flag(excludes(&["tokens"]))]
        prompt_file: Option<InputFile>,
        /// The prompt, as token ids; needs no tokenizer
        #[flag(value("1,2,3"), commas())]
        tokens: Vec<u32>,
    }
}

impl OnePrompt {
    /// The names of its parameters, for a constraint.
    pub const NAMES: &[&str] = &["prompt", "prompt_file", "tokens"];

    /// Whether there is such a prompt.
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.prompt_file.is_some() || !self.tokens.is_empty()
    }
}

request! {
    /// One prompt, or a task.
    pub struct Prompts {
        one: OnePrompt,
        /// A file of prompts, or a built-in task: @ioi, @ioi-flip, @induction or @greater-than, then :COUNT:SEED
        #[flag(or(OnePrompt::NAMES))]
        task: Option<Records>,
        /// For one prompt: a prompt to patch from
        #[flag(excludes(&["task"]))]
        corrupt: Option<String>,
    }
}

request! {
    /// What a task's row would say of one prompt's continuations.
    pub struct Answers {
        /// For one prompt: a right continuation, with any leading space; repeatable
        #[flag(excludes(&["task"]))]
        answer: Vec<String>,
        /// A wrong continuation, to compare the answer with; repeatable
        #[flag(needs(&["answer"]))]
        foil: Vec<String>,
    }
}

request! {
    /// One token.
    pub struct OneToken {
        /// One token, as text, with any leading space
        #[flag(excludes(&["id"]))]
        token: Option<Token>,
        /// One token, as its id; needs no tokenizer
        id: Option<u32>,
    }
}

/// For a method that reads nothing of a task but its clean prompts.
pub fn only_prompts() -> TaskOptions {
    TaskOptions::default().corrupt(Need::Unused).answers(Need::Unused).foils(Need::Unused)
}

/// For a method that reads the logits of answers, and of any foils.
pub fn answer_logits() -> TaskOptions {
    only_prompts().single_token_answers(true).answers(Need::Required).foils(Need::Optional)
}

/// Some prompts as tokens, and where they came from.
#[derive(Debug)]
pub struct ReadPrompts {
    /// The prompts. There is at least one.
    pub examples: Vec<Example>,
    pub(super) file: Option<TaskFile>,
    /// The one prompt, if it was in a file.
    pub(super) text_of_file: Option<String>,
}

impl From<Vec<Example>> for ReadPrompts {
    fn from(examples: Vec<Example>) -> Self {
        Self { examples, file: None, text_of_file: None }
    }
}

/// Some prompts as tokens, and the model that is ready to run them.
pub struct Prepared {
    /// The prompts. There is at least one.
    pub examples: Vec<Example>,
    /// The model under the workspace's changes.
    pub model: Model,
    labels: Option<PromptLabels>,
    text_of_file: Option<String>,
}

impl Prepared {
    /// An empty outcome, whose page will say which prompts it is of.
    pub fn outcome(&self) -> Outcome {
        outcome_on(self.labels.as_ref(), self.text_of_file.as_ref())
    }
}

pub(super) fn outcome_on(labels: Option<&PromptLabels>, text_of_file: Option<&String>) -> Outcome {
    let mut outcome = Outcome::default();
    labels.iter().for_each(|labels| outcome.view.about_prompts(labels));
    // The file may be gone by the time that the result is read.
    text_of_file.iter().for_each(|text| outcome.resolve("prompt", text));
    outcome
}

impl Workspace {
    /// Reads the one prompt or the task, for a method that runs no answers.
    ///
    /// # Errors
    /// As for [`task`](Self::task).
    pub fn prompts(&self, prompts: &Prompts) -> Result<Prepared> {
        let prepared = self.task(prompts, &Answers::default(), only_prompts())?;
        for target in prepared.model.changes() {
            target.check_reaches(&prepared.examples, |_| 0)?;
        }
        Ok(prepared)
    }

    /// Reads the one prompt or the task, with what `needs` asks for beside each prompt.
    ///
    /// # Errors
    /// If that cannot be read or tokenized, or as for [`model_for`](Self::model_for).
    pub fn task(
        &self,
        prompts: &Prompts,
        answers: &Answers,
        needs: TaskOptions,
    ) -> Result<Prepared> {
        self.prepare(self.examples(prompts, answers, needs)?)
    }

    /// Reads the prompt of a method that studies only one.
    ///
    /// # Errors
    /// As for [`task`](Self::task).
    pub fn prompt(&self, prompt: &OnePrompt) -> Result<Prepared> {
        self.task(
            &Prompts { one: prompt.clone(), ..Prompts::default() },
            &Answers::default(),
            only_prompts(),
        )
    }

    /// Makes the model ready for prompts that are tokens already.
    ///
    /// # Errors
    /// As for [`model_for`](Self::model_for).
    pub fn prepare(&self, prompts: impl Into<ReadPrompts>) -> Result<Prepared> {
        let prompts = prompts.into();
        Ok(self.labelled(self.model_for(&prompts.examples)?, prompts))
    }

    /// Some prompts with a model that the method has made ready itself.
    pub fn labelled(
        &self,
        model: Model,
        ReadPrompts { examples, text_of_file, .. }: ReadPrompts,
    ) -> Prepared {
        let may_be_drawn = self.frontend().wants_page() > Wanted::No;
        let labels = may_be_drawn.then(|| PromptLabels::new(&examples, self.tokenizer().ok()));
        Prepared { examples, model, labels, text_of_file }
    }

    /// The examples alone: those of the one prompt if there is one, and else the task's.
    ///
    /// # Errors
    /// If they cannot be read or tokenized, or lack something that `needs` requires.
    pub fn examples(
        &self,
        prompts: &Prompts,
        answers: &Answers,
        needs: TaskOptions,
    ) -> Result<ReadPrompts> {
        if self.manner.prefill.as_ref().is_some_and(|text| text.ends_with(' ')) {
            self.warn([
                "--prefill ends in a space, which usually belongs at the start of the next token",
            ]);
        }
        if let Some(task) = prompts.task.as_ref().filter(|_| !prompts.one.is_given()) {
            let file = self.task_file(task, "task", &self.keys())?;
            return Ok(ReadPrompts {
                examples: self.tokenize(&file, needs)?,
                file: Some(file),
                text_of_file: None,
            });
        }
        ensure!(
            needs.answers != Need::Required || !answers.answer.is_empty(),
            "give the prompt's --answer, such as --answer ' Paris'"
        );
        ensure!(
            needs.foils != Need::Required || !answers.foil.is_empty(),
            "this metric compares the answer with a --foil; give one, or choose --metric prob or logprob"
        );
        ensure!(
            prompts.corrupt.is_some() || !self.needs_corrupt(),
            "the verb `corrupt` needs a prompt to patch from; give --corrupt TEXT"
        );
        if let Some(PromptText::Text(text)) = &prompts.one.prompt {
            ensure!(
                !names_task(text),
                "the prompt {text:?} is the name of a task; give that as --task, or to study this very text, \
                 put it in a --prompt-file"
            );
        }
        let text_of_file = prompts.one.prompt_file.as_ref().map(read_prompt).transpose()?;
        let prompt =
            text_of_file.clone().map(PromptText::Text).or_else(|| prompts.one.prompt.clone());
        let prompt = prompt.unwrap_or_else(|| PromptText::List(json!(prompts.one.tokens)));
        let is_chat = matches!(&prompt, PromptText::List(messages) if messages[0].is_object());
        let examples = if answers.answer.is_empty() && prompts.corrupt.is_none() && !is_chat {
            vec![self.lone_example(&prompt)?]
        } else {
            let [answers, foils] = [&answers.answer, &answers.foil]
                .map(|texts| Some(texts).filter(|texts| !texts.is_empty()));
            let row = json!({"clean": prompt.show(), "corrupt": prompts.corrupt, "answers": answers, "foils": foils});
            self.tokenize(
                &TaskFile::from_values(&[row], Path::new("--prompt"), &Keys::new())?,
                needs,
            )?
        };
        Ok(ReadPrompts { examples, file: None, text_of_file })
    }

    /// Reads and tokenizes a task. Messages call it by `name` if it is no file.
    ///
    /// # Errors
    /// As for [`examples`](Self::examples).
    pub fn examples_of(
        &self,
        task: &Records,
        name: &str,
        needs: TaskOptions,
    ) -> Result<Vec<Example>> {
        self.tokenize(&self.task_file(task, name, &self.keys())?, needs)
    }

    /// Reads a task, or generates that of `@name:count:seed`.
    ///
    /// # Errors
    /// As for [`TaskFile::open`].
    pub fn task_file(&self, task: &Records, name: &str, keys: &Keys) -> Result<TaskFile> {
        match task {
            Records::File(path) => TaskFile::open(path, keys, || self.tokenizer()),
            Records::Values(values) => TaskFile::from_values(values, Path::new(name), keys),
        }
    }

    /// Tokenizes a task for this model, and gives its warnings.
    ///
    /// # Errors
    /// As for [`TaskFile::tokenize`].
    pub fn tokenize(&self, file: &TaskFile, needs: TaskOptions) -> Result<Vec<Example>> {
        let mut options = self.task_options(needs)?.context(self.weights()?.dims().context);
        if self.needs_corrupt() {
            options.corrupt = Need::Required;
        }
        let tokenizer = file.needs_tokenizer().then(|| self.tokenizer()).transpose()?;
        let task = file.tokenize(tokenizer, &options)?;
        self.warn(&task.warnings);
        Ok(task.examples)
    }

    /// What the files of this call name our keys.
    pub fn keys(&self) -> Keys {
        self.manner.renamed_keys().collect()
    }

    /// The id of a token, if one is given.
    ///
    /// # Errors
    /// If its text is not one token.
    pub fn token(&self, token: &OneToken) -> Result<Option<u32>> {
        let text = match &token.token {
            Some(Token::Text(text)) => text,
            Some(Token::Id(id)) => return Ok(Some(*id)),
            None => return Ok(token.id),
        };
        let ids = self.tokenizer()?.encode_continuation(text)?;
        let pieces = quoted_all(self.tokenizer().ok(), &ids).join(" ");
        ensure!(ids.len() == 1, "{text:?} is {} tokens, not one: {pieces}", ids.len());
        Ok(Some(ids[0]))
    }

    /// How prompts start in this call.
    pub fn start(&self) -> Start {
        // The position in a node's name counts the token that a graph's prompt begins with.
        let names_nodes = self.changes().iter().any(Instruction::names_nodes);
        match self.manner.bos {
            Start::Usual if names_nodes => Start::AsGraph,
            Start::Usual => self.usual_start,
            asked => asked,
        }
    }

    /// The token that is put first in a sequence of plain text, beside any that the tokenizer puts.
    ///
    /// # Errors
    /// If one is asked for, and the model names none.
    pub fn bos(&self) -> Result<Option<u32>> {
        Ok(self.task_options(TaskOptions::default())?.bos)
    }

    /// Adds to some options how prompts start, the chat's settings and the marks.
    ///
    /// # Errors
    /// As for [`bos`](Self::bos), and if a mark or a chat's option is named twice.
    pub fn task_options(&self, options: TaskOptions) -> Result<TaskOptions> {
        let mut options = self.manner.apply_to(options)?;
        match self.start() {
            Start::Usual | Start::Never => {}
            Start::AsGraph => {
                options = graph::prompt_options(self.weights()?, self.tokenizer().ok(), options)
            }
            start @ (Start::Always | Start::BeforeText) => {
                let bos =
                    self.tokenizer().ok().and_then(Tokenizer::bos).or(self.weights()?.bos_token());
                let problem = "--bos was given, but this model names no beginning-of-text token";
                options.bos = Some(bos.ok_or_else(|| Error::Input(problem.into()))?);
                options.ids_as_given = start == Start::BeforeText;
            }
        }
        Ok(options)
    }

    /// The tokens of plain text or of token ids, started as this call asks. Neither is put through a
    /// chat template, and nothing is warned of.
    ///
    /// # Errors
    /// As for [`bos`](Self::bos), and if a list is not of token ids.
    pub fn encode(&self, prompt: &PromptText) -> Result<Vec<u32>> {
        let options = self.task_options(TaskOptions::default())?;
        match prompt {
            PromptText::Text(text) => Ok(options.started(self.tokenizer()?.encode(text, false)?)),
            PromptText::List(list) => {
                let ids = serde::Deserialize::deserialize(list);
                let ids =
                    ids.map_err(|_| Error::Input("expected text or a list of token ids".into()))?;
                Ok(if options.ids_as_given { ids } else { options.started(ids) })
            }
        }
    }

    fn needs_corrupt(&self) -> bool {
        self.changes().iter().any(Instruction::needs_corrupt)
    }

    fn lone_example(&self, prompt: &PromptText) -> Result<Example> {
        if let PromptText::Text(text) = prompt {
            return self.example_of_text(text, &self.task_options(TaskOptions::default())?);
        }
        ensure!(
            !self.manner.needs_text(),
            "--chat, --system and --mark need a prompt that is text, not --tokens"
        );
        self.encode(prompt).map(Example::new)
    }

    fn example_of_text(&self, text: &str, options: &TaskOptions) -> Result<Example> {
        let tokenizer = self.tokenizer()?;
        // A task may have no empty prompt, but a lone one may be just the beginning-of-text token.
        if text.is_empty() && !self.manner.needs_text() {
            self.warn(prompt_warnings(text, None));
            return Ok(Example::new(tokenizer.encode(text, options.bos.is_some())?));
        }
        self.warn(tokenizer.warnings(text, None, options));
        tokenizer.example(text, options)
    }
}

/// Whether a prompt was surely meant as a task. In Python, either may be a call's first argument.
fn names_task(text: &str) -> bool {
    let name = text.strip_prefix('@').and_then(|name| name.split(':').next());
    let is_table = [".jsonl", ".json", ".csv", ".tsv"].iter().any(|end| text.ends_with(end));
    name.is_some_and(|name| name.parse::<BuiltIn>().is_ok())
        || is_table && Path::new(text).is_file()
}

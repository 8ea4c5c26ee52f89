//! From a command's flags to its prompts, as tokens.

use std::{path::Path, time::Instant};

use anyhow::{Result, anyhow, ensure};
use residuum::{
    Example, Experiment, Source,
    analysis::{changes::Instruction, graph},
    report::PromptLabels,
    text::{Keys, Need, TaskFile, TaskOptions, Tokenizer, prompt_warnings, read_prompt},
};
use serde_json::json;

use super::{Context, warn};
use crate::args::{Answers, Prompt, Prompts, TaskArgs};

impl Context {
    /// For a command whose prompts begin with a special token, as a graph's do.
    pub fn with_bos(&self) -> &Self {
        self.forces_bos.set(true);
        self
    }

    /// The token that goes first in a sequence of plain text, if one does.
    pub fn bos(&self) -> Result<Option<u32>> {
        Ok(self.with_start(TaskOptions::default())?.bos)
    }

    /// Says how prompts start. `--bos` takes the tokenizer's token, or without one the config's.
    fn with_start(&self, options: TaskOptions) -> Result<TaskOptions> {
        // The position in a node's name counts the token that a graph's prompt begins with.
        let names_nodes = self.global.changes.iter().any(|change| !change.features().is_empty());
        if !self.global.bos && !self.forces_bos.get() && !names_nodes {
            return Ok(options);
        }
        let model = self.unchanged_model()?;
        let tokenizer = self.tokenizer().ok();
        if !self.global.bos {
            return Ok(graph::prompt_options(model, tokenizer, options));
        }
        let bos = tokenizer.and_then(Tokenizer::bos).or(model.bos_token());
        bos.map(|bos| options.bos(bos)).ok_or_else(|| {
            anyhow!("--bos was given, but this model names no beginning-of-text token")
        })
    }

    /// What `--key` says.
    pub fn keys(&self) -> Keys {
        self.global.key.iter().cloned().collect()
    }

    /// The tokens of a command's one prompt.
    pub fn prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let example = self.lone_example(prompt)?;
        self.prepare_for(std::slice::from_ref(&example))?;
        Ok(example.clean)
    }

    /// The one prompt or the task, for a command that reads no answers.
    pub fn prompts(&self, prompts: &Prompts) -> Result<Vec<Example>> {
        let task = self.answered_prompts(prompts, &Answers::default(), only_prompts())?;
        for target in self.model()?.changes() {
            target.check_reaches(&task, |_| 0)?;
        }
        Ok(task)
    }

    /// The one prompt or the task, with what `options` ask for beside each prompt.
    pub fn answered_prompts(
        &self,
        prompts: &Prompts,
        answers: &Answers,
        options: TaskOptions,
    ) -> Result<Vec<Example>> {
        let (task, _) = self.read_prompts(prompts, answers, options)?;
        self.prepare_for(&task)?;
        Ok(task)
    }

    /// Reads a task file, or generates the task of `@name:count:seed`.
    pub fn task_file(&self, path: &Path, keys: &Keys) -> Result<TaskFile> {
        TaskFile::open(path, keys, || self.tokenizer())
    }

    /// The examples of a file, for a command that patches nothing. With `single_token_answers` it
    /// reads the logits of answers and of any foils, and otherwise it reads only the prompts.
    pub fn examples(&self, file: &TaskFile, single_token_answers: bool) -> Result<Vec<Example>> {
        let options = if single_token_answers { answer_logits() } else { only_prompts() };
        let task = self.tokenize(file, options)?;
        self.prepare_for(&task)?;
        Ok(task)
    }

    /// Tokenizes a task for this model and prints its warnings. It leaves [`prepare_for`](Self::prepare_for)
    /// to the caller.
    pub fn tokenize(&self, file: &TaskFile, options: TaskOptions) -> Result<Vec<Example>> {
        let mut options = self.with_flags(options)?.context(self.unchanged_model()?.dims().context);
        if self.global.changes.iter().any(Instruction::needs_corrupt) {
            options.corrupt = Need::Required;
        }
        let tokenizer = file.needs_tokenizer().then(|| self.tokenizer()).transpose()?;
        let task = file.tokenize(tokenizer, &options)?;
        warn(&task.warnings);
        Ok(task.examples)
    }

    /// Runs an experiment under a progress bar. Returns its result, the task, and the seconds from
    /// the tokenized task to the result.
    pub fn experiment<T>(
        &self,
        args: &TaskArgs,
        source: Source,
        run: impl FnOnce(Experiment, &[Example]) -> residuum::Result<T>,
    ) -> Result<(T, Vec<Example>, f64)> {
        let metric = args.metric()?;
        let options = TaskOptions::default().for_metric(&metric).for_source(source);
        let (task, file) = self.read_prompts(&args.prompts, &args.answers, options)?;
        let report = self.progress_of_runs()?;
        let start = Instant::now();
        let mut experiment = Experiment::new(self.prepare_for(&task)?, &task)
            .source(source)
            .metric(metric)
            .per_prompt(args.per_prompt);
        if let Some(fast) = self.use_fast() {
            experiment = experiment.fast(fast);
        }
        let result = run(experiment.clone().on_progress(&report), &task).map_err(|error| {
            // Only the experiment knows whether its changes draw on the corrupt prompts, and only
            // the file knows what else they might be called.
            match (error.to_string().contains("no `corrupt`"), &file) {
                (true, Some(file)) => anyhow!("{error}; {}", file.key_hint("corrupt")),
                (true, None) => anyhow!("{error}; give --corrupt TEXT, or choose another --with"),
                (false, _) => error.into(),
            }
        })?;
        let seconds = start.elapsed().as_secs_f64();
        if self.global.html.is_some() {
            let labels = PromptLabels::of_experiment(&experiment, self.tokenizer().ok())?;
            self.experiment_labels.get_or_init(|| labels);
        }
        drop(experiment);
        Ok((result, task, seconds))
    }

    /// The examples, and the task's file unless they are one prompt.
    fn read_prompts(
        &self,
        prompts: &Prompts,
        answers: &Answers,
        options: TaskOptions,
    ) -> Result<(Vec<Example>, Option<TaskFile>)> {
        if let Some(path) = prompts.task.as_ref().filter(|_| !prompts.one.is_given()) {
            let file = self.task_file(path, &self.keys())?;
            return Ok((self.tokenize(&file, options)?, Some(file)));
        }
        ensure!(
            options.answers != Need::Required || !answers.answer.is_empty(),
            "give the prompt's --answer, such as --answer ' Paris'"
        );
        ensure!(
            options.foils != Need::Required || !answers.foil.is_empty(),
            "this metric compares the answer with a --foil; give one, or choose --metric prob or logprob"
        );
        ensure!(
            prompts.corrupt.is_some()
                || !self.global.changes.iter().any(Instruction::needs_corrupt),
            "the verb `corrupt` needs a prompt to patch from; give --corrupt TEXT"
        );
        if answers.answer.is_empty() {
            let mut example = self.lone_example(&prompts.one)?;
            example.corrupt =
                prompts.corrupt.as_ref().map(|text| self.unmarked(text)).transpose()?;
            return Ok((vec![example], None));
        }
        let text = self.text_of(&prompts.one)?;
        let clean = text.map_or_else(|| json!(prompts.one.tokens), |text| json!(text));
        let row = json!({
            "clean": clean,
            "corrupt": prompts.corrupt,
            "answers": answers.answer,
            "foils": (!answers.foil.is_empty()).then_some(&answers.foil),
        });
        let file = TaskFile::parse(&row.to_string(), Path::new("--prompt"))?;
        Ok((self.tokenize(&file, options)?, None))
    }

    fn text_of(&self, prompt: &Prompt) -> Result<Option<String>> {
        let Some(path) = &prompt.prompt_file else { return Ok(prompt.prompt.clone()) };
        let text = read_prompt(path)?;
        self.global.settings.resolve("prompt", &text);
        Ok(Some(text))
    }

    pub(super) fn lone_example(&self, prompt: &Prompt) -> Result<Example> {
        let text = self.text_of(prompt)?;
        self.unchanged_model()?;
        if let Some(text) = text {
            return self.example_of_text(&text, &self.task_options()?);
        }
        ensure!(
            !self.global.tokenizing.is_given(),
            "--chat, --system and --mark need a prompt that is text, not --tokens"
        );
        let tokens = prompt.tokens.iter().flatten().copied().collect();
        Ok(Example::new(self.task_options()?.started(tokens)))
    }

    /// A corrupt prompt's tokens. The marks are the clean prompt's, so they are not looked for.
    fn unmarked(&self, text: &str) -> Result<Vec<u32>> {
        let mut options = self.task_options()?;
        options.marks.clear();
        Ok(self.example_of_text(text, &options)?.clean)
    }

    fn example_of_text(&self, text: &str, options: &TaskOptions) -> Result<Example> {
        let tokenizer = self.tokenizer()?;
        // A task may have no empty prompt, but a lone one may be just the beginning-of-text token.
        if text.is_empty() && !self.global.tokenizing.is_given() {
            warn(prompt_warnings(text, None));
            return Ok(Example::new(tokenizer.encode(text, options.bos.is_some())?));
        }
        warn(tokenizer.warnings(text, None, options));
        Ok(tokenizer.example(text, options)?)
    }

    /// What `--bos`, `--chat` and `--mark` say.
    pub fn task_options(&self) -> Result<TaskOptions> {
        self.with_flags(TaskOptions::default())
    }

    fn with_flags(&self, options: TaskOptions) -> Result<TaskOptions> {
        self.global.tokenizing.apply_to(self.with_start(options)?)
    }
}

/// For a command that reads nothing of a task but its clean prompts.
pub fn only_prompts() -> TaskOptions {
    TaskOptions::default().corrupt(Need::Unused).answers(Need::Unused).foils(Need::Unused)
}

/// For a command that reads the logits of answers, and of any foils.
pub fn answer_logits() -> TaskOptions {
    only_prompts().single_token_answers(true).answers(Need::Required).foils(Need::Optional)
}

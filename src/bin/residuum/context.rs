//! What every command starts with: the model, its tokenizer when needed, and prompts as tokens.

use std::{cell::OnceCell, path::Path, sync::Mutex};

use anyhow::{Result, anyhow, bail};
use indicatif::ProgressBar;
use residuum::{
    Example, Experiment, Metric, Model, Repo,
    analysis::edit::Edit,
    kernels::Isa,
    text::{BuiltIn, TaskFile, TaskOptions, Tokenizer, printable},
};

use crate::{
    args::{Global, Prompt, TaskArgs, Token},
    output,
};

pub struct Context {
    pub global: Global,
    pub repo: Repo,
    model: OnceCell<Model>,
    tokenizer: OnceCell<residuum::Result<Tokenizer>>,
}

impl Context {
    pub fn open(global: Global) -> Result<Self> {
        if let Some(threads) = global.threads {
            rayon::ThreadPoolBuilder::new().num_threads(threads.into()).build_global()?;
        }
        if let Some(isa) = global.isa {
            residuum::kernels::Kernels::new(isa)?;
        }
        let repo = Repo::open(&global.model)?.on_progress(download_progress());
        Ok(Self { global, repo, model: OnceCell::new(), tokenizer: OnceCell::new() })
    }

    /// Loaded on first use, so that a mistyped file is reported before any download.
    pub fn model(&self) -> Result<&Model> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let edits = self.global.edit.iter().map(Edit::load).collect::<Result<Vec<_>, _>>()?;
        let mut model = Model::from_repo(&self.repo)?.with_isa(self.isa())?;
        for (edit, path) in edits.iter().zip(&self.global.edit) {
            model = edit.apply(&model).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        }
        Ok(self.model.get_or_init(|| model))
    }

    pub fn name(&self) -> String {
        self.global.model.display().to_string()
    }

    pub fn isa(&self) -> Isa {
        self.global.isa.unwrap_or_else(Isa::best)
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer
            .get_or_init(|| Tokenizer::load(&self.repo))
            .as_ref()
            .map_err(|error| anyhow!("{error}"))
    }

    /// A token's text, if the model has a tokenizer.
    pub fn token(&self, id: u32) -> Option<String> {
        self.tokenizer().ok().map(|tokenizer| tokenizer.token(id))
    }

    /// A token as a table shows it: quoted, or else its id.
    pub fn label(&self, id: u32) -> String {
        self.token(id).map_or_else(|| format!("#{id}"), |text| format!("\"{}\"", printable(&text)))
    }

    pub fn labels(&self, ids: &[u32]) -> Vec<String> {
        ids.iter().map(|&id| self.label(id)).collect()
    }

    /// The token of `--token` or `--id`, if either is given.
    pub fn one_token(&self, token: &Token) -> Result<Option<u32>> {
        let Some(text) = &token.token else { return Ok(token.id) };
        match self.tokenizer()?.encode_continuation(text)?[..] {
            [id] => Ok(Some(id)),
            ref ids => {
                bail!("{text:?} is {} tokens, not one: {}", ids.len(), self.labels(ids).join(" "))
            }
        }
    }

    /// The token that `--bos` puts first.
    pub fn bos(&self) -> Result<Option<u32>> {
        if !self.global.bos {
            return Ok(None);
        }
        let known = self.model()?.bos_token().or_else(|| self.tokenizer().ok()?.bos());
        known.map(Some).ok_or_else(|| {
            anyhow!("--bos was given, but this model names no beginning-of-text token")
        })
    }

    pub fn prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.model()?;
        if let Some(text) = &prompt.prompt {
            if text.ends_with(' ') {
                output::notice(
                    "warning",
                    "the prompt ends in a space, which is usually part of the next token; running it as typed",
                );
            }
            return Ok(self.tokenizer()?.encode(text, self.global.bos)?);
        }
        let (bos, tokens) = (self.bos()?, prompt.tokens.iter().flatten().copied());
        Ok(bos.into_iter().chain(tokens.skip_while(|&id| Some(id) == bos)).collect())
    }

    /// Reads a task file, or generates the task of `@name:count:seed`.
    pub fn task(&self, path: &Path, single_token_answers: bool) -> Result<Vec<Example>> {
        let built_in = path.to_str().and_then(|name| name.strip_prefix('@'));
        let Some(name) = built_in.filter(|_| !path.exists()) else {
            return self.examples(&TaskFile::read(path)?, single_token_answers);
        };
        let mut parts = name.splitn(3, ':');
        let kind: BuiltIn = parts.next().unwrap_or_default().parse()?;
        let numbers =
            parts.next().unwrap_or("16").parse().ok().zip(parts.next().unwrap_or("0").parse().ok());
        let (count, seed) =
            numbers.ok_or_else(|| anyhow!("expected a task such as @ioi, @ioi:64 or @ioi:64:1"))?;
        let text = kind.generate(self.tokenizer()?, count, seed)?;
        self.examples(&TaskFile::parse(&text, path)?, single_token_answers)
    }

    /// Tokenizes a task and prints its warnings.
    pub fn examples(&self, file: &TaskFile, single_token_answers: bool) -> Result<Vec<Example>> {
        let mut options = TaskOptions::default();
        options.context = Some(self.model()?.dims().context);
        (options.bos, options.single_token_answers) = (self.bos()?, single_token_answers);
        let tokenizer = file.needs_tokenizer().then(|| self.tokenizer()).transpose()?;
        let task = file.tokenize(tokenizer, &options)?;
        task.warnings.iter().for_each(|warning| output::notice("warning", warning));
        Ok(task.examples)
    }

    /// Runs an experiment under a progress bar. Returns its result, the task, and the seconds from
    /// the tokenized task to the result.
    pub fn experiment<T>(
        &self,
        args: &TaskArgs,
        source: residuum::Source,
        run: impl FnOnce(Experiment, &[Example]) -> residuum::Result<T>,
    ) -> Result<(T, Vec<Example>, f64)> {
        let metric = args.metric()?;
        let task = self.task(&args.task, metric == Metric::LogitDiff)?;
        let report = output::progress("running");
        let experiment = Experiment::new(self.model()?, &task)
            .source(source)
            .metric(metric)
            .per_prompt(args.per_prompt);
        let start = std::time::Instant::now();
        let result = run(experiment.on_progress(&report), &task)?;
        Ok((result, task, start.elapsed().as_secs_f64()))
    }
}

/// Shows a bar for the file that is being downloaded, or a line where there is no terminal.
fn download_progress() -> impl Fn(&str, u64, u64) + Send + Sync {
    let current: Mutex<Option<(String, ProgressBar)>> = Mutex::default();
    move |file, done, total| {
        let Ok(mut current) = current.lock() else { return };
        if current.as_ref().is_none_or(|(name, _)| name != file) {
            let bar = output::bar("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")
                .with_message(printable(file));
            if bar.is_hidden() {
                output::notice("downloading", file);
            }
            *current = Some((file.to_owned(), bar));
        }
        if let Some((_, bar)) = &*current {
            bar.set_length(total.max(done));
            bar.set_position(done);
            if total > 0 && done >= total {
                bar.finish_and_clear();
            }
        }
    }
}

//! What every command starts with: the model, its tokenizer when needed, and prompts as tokens.

mod changes;
mod prompts;

use std::{
    cell::{Cell, OnceCell},
    sync::{Arc, Mutex, Once},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use indicatif::ProgressBar;
use residuum::{
    Fast, Model, Repo, Reservation,
    analysis::changes::Instruction,
    analysis::edit::Edit,
    kernels::Isa,
    report::PromptLabels,
    text::{Tokenizer, printable},
};

pub use self::prompts::{answer_logits, only_prompts};
use crate::{
    args::{Global, Token},
    output,
};

/// About the memory that a tokenizer takes for each token of its vocabulary, with the merges.
const TOKEN_BYTES: usize = 768;
/// The memory of one figure of a result, and what it takes besides in a page and in a row of CSV.
const FIGURE_BYTES: usize = 16;
const PAGE_FIGURE_BYTES: usize = 16;
const CSV_ROW_BYTES: usize = 96;

/// The memory of a listed token, as JSON, as a row of a table and as figures.
const ENTRY_BYTES: usize = 1536;

pub struct Context {
    pub global: Global,
    pub repo: Repo,
    /// What a page says of the prompts, once they are read.
    pub prompt_labels: OnceCell<PromptLabels>,
    /// What it says in place of that, once an experiment has run on them.
    pub experiment_labels: OnceCell<PromptLabels>,
    fast: OnceCell<Arc<Fast>>,
    /// Under any `--edit`, and without `--do`.
    model: OnceCell<Model>,
    /// That model under `--do`, and then the same once the prompts are known.
    changed: OnceCell<Model>,
    on_prompts: OnceCell<Model>,
    changes_are_taken: Cell<bool>,
    /// The changes of `--do`, once they have the prompt that transcoders' features need.
    changes_on_prompt: OnceCell<Vec<Instruction>>,
    nodes_are_taken: Cell<bool>,
    forces_bos: Cell<bool>,
    tokenizer_memory: OnceCell<Reservation>,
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
        if let Some(kernel) = global.resources.int8 {
            residuum::kernels::Kernels::default().with_int8(kernel)?;
        }
        let repo = Repo::open(&global.model)?.on_progress(download_progress());
        Ok(Self {
            global,
            repo,
            prompt_labels: OnceCell::new(),
            experiment_labels: OnceCell::new(),
            fast: OnceCell::new(),
            model: OnceCell::new(),
            changed: OnceCell::new(),
            on_prompts: OnceCell::new(),
            changes_are_taken: Cell::new(false),
            changes_on_prompt: OnceCell::new(),
            nodes_are_taken: Cell::new(false),
            forces_bos: Cell::new(false),
            tokenizer_memory: OnceCell::new(),
            tokenizer: OnceCell::new(),
        })
    }

    /// Loaded on first use, so that a mistyped file is reported before any download.
    pub fn unchanged_model(&self) -> Result<&Model> {
        if let Some(model) = self.model.get() {
            return Ok(model);
        }
        let edits = self.global.edit.iter().map(Edit::load).collect::<Result<Vec<_>, _>>()?;
        let model =
            Model::from_repo(&self.repo)?.with_isa(self.isa())?.with_warnings(&output::WARNINGS);
        let mut model = self.global.resources.apply_to(&model)?;
        // The tokenizer may be loaded only later, to label a result, so its place is kept now.
        self.tokenizer_memory.get_or_init(|| model.count_memory(model.dims().vocab * TOKEN_BYTES));
        for (edit, path) in edits.iter().zip(&self.global.edit) {
            model = edit.apply(&model).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        }
        Ok(self.model.get_or_init(|| model))
    }

    /// Keeps a place in the budget for reporting a large table. Work that does not fit beside it
    /// is then refused before it starts.
    pub fn count_figures(&self, figures: usize) -> Result<Reservation> {
        let in_page = self.global.html.as_ref().map_or(0, |_| PAGE_FIGURE_BYTES);
        let in_csv = self.global.csv.as_ref().map_or(0, |_| CSV_ROW_BYTES);
        Ok(self.unchanged_model()?.count_memory(figures * (FIGURE_BYTES + in_page + in_csv)))
    }

    /// Likewise for a list of tokens, each with its text.
    pub fn count_list(&self, entries: usize) -> Result<Reservation> {
        Ok(self.unchanged_model()?.count_memory(entries.saturating_mul(ENTRY_BYTES).min(1 << 50)))
    }

    /// [`count_list`](Self::count_list), for some lists of the `top` tokens of the vocabulary.
    pub fn count_top(&self, lists: usize, top: usize) -> Result<Reservation> {
        self.count_list(lists.saturating_mul(top.min(self.unchanged_model()?.dims().vocab)))
    }

    /// What a command that honours `--fast` runs under, if that was given.
    pub fn use_fast(&self) -> Option<&Arc<Fast>> {
        let resources = &self.global.resources;
        let new = || if resources.int8.is_some() { Fast::new().on_any_cpu() } else { Fast::new() };
        resources.fast.then(|| self.fast.get_or_init(|| Arc::new(new())))
    }

    /// The same, once a command has used it.
    pub fn fast(&self) -> Option<&Arc<Fast>> {
        self.fast.get()
    }

    /// Takes the progress of work that `--fast` would speed up, and mentions that flag once if the
    /// work takes a while without it.
    pub fn progress_of_runs(&self) -> Result<impl Fn(u64, u64) + Sync + use<>> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let report = output::progress("running");
        let model = self.model()?;
        let is_exact = !self.global.resources.fast;
        let could_gain = model.kernels().int8().beats_f32() && model.runs_in_int8();
        let start = Instant::now();
        let mention = Once::new();
        Ok(move |done, total| {
            if is_exact && could_gain && start.elapsed() > PATIENCE {
                let hint = "--fast is often about twice as quick; it aims to be within 2% of the largest effect";
                mention.call_once(|| output::notice("note", hint));
            }
            report(done, total);
        })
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
}

/// Prints each of some warnings about the input.
pub fn warn(warnings: impl IntoIterator<Item = impl AsRef<str>>) {
    warnings.into_iter().for_each(|warning| output::warning(warning.as_ref()));
}

/// Shows a bar for the file that is being downloaded, or a line where there is no terminal.
pub fn download_progress() -> impl Fn(&str, u64, u64) + Send + Sync {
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

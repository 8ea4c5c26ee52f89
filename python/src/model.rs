//! A model with its tokenizer, and what a job on it is given.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use pyo3::{exceptions::PyMemoryError, prelude::*};
use residuum::{
    Error, Example, Model, Repo, Result,
    analysis::{Progress, graph},
    limits,
    text::{TaskOptions, Tokenizer},
};
use serde_json::json;

use crate::{
    errors,
    job::{self, Link},
    options::Options,
};

/// What a model shares with those that are made from it, by edits or standing changes.
pub struct Origin {
    pub name: String,
    pub repo: Repo,
    /// A model without one still runs on token ids.
    tokenizer: Result<Tokenizer>,
    /// The same for `prepend_bos=False`.
    bare_tokenizer: Option<Tokenizer>,
}

#[pyclass(frozen, module = "residuum._native")]
pub struct Handle {
    pub model: Model,
    origin: Arc<Origin>,
    /// The changes and edits that it is under, for the head of a page.
    changes: Option<String>,
    /// Whether a change names a graph's nodes, whose positions count a graph's first token.
    pub names_nodes: bool,
}

/// What `prepend_bos` comes to.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// It is not given, and the model has no default.
    Usual,
    /// It is not given, and the model's default holds for text.
    BeforeText,
    Always,
    Never,
}

impl Start {
    pub fn of(options: &Options) -> PyResult<Self> {
        Ok(match options.get("prepend_bos")? {
            Some(true) => Self::Always,
            Some(false) => Self::Never,
            None if options.or("default_prepend_bos", false)? => Self::BeforeText,
            None => Self::Usual,
        })
    }
}

pub struct Job<'a> {
    /// Its passes stop on Ctrl-C.
    pub model: Model,
    /// The same model for what outlives the job, which a later Ctrl-C must not stop.
    pub lasting: &'a Model,
    pub origin: &'a Origin,
    pub changes: Option<&'a str>,
    pub link: &'a Link,
    /// Takes the progress through a corpus.
    pub reading: Progress<'a>,
    names_nodes: bool,
    is_bare: AtomicBool,
}

impl Job<'_> {
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        match &self.origin.bare_tokenizer {
            Some(bare) if self.is_bare.load(Ordering::Relaxed) => Ok(bare),
            _ => self.origin.tokenizer.as_ref().map_err(|error| Error::Input(error.to_string())),
        }
    }

    /// The tokenizer, for results that show ids if there is none.
    pub fn any_tokenizer(&self) -> Option<&Tokenizer> {
        self.tokenizer().ok()
    }

    /// The model, with the means and marks of its changes made ready for a task.
    pub fn ready_for(&self, task: &[Example]) -> Result<Model> {
        // A method that runs less of the answers makes the check again.
        let longest_answer =
            |example: &Example| example.answers.iter().chain(&example.foils).map(Vec::len).max();
        for target in self.model.changes() {
            target.check_reaches(task, |example| longest_answer(example).unwrap_or(0))?;
        }
        self.model.on_task(task)
    }

    /// Refuses a standing change that reaches none of some prompts, or of the tokens `after` them.
    pub fn check_reach(&self, prompts: &[Example], after: usize) -> Result<()> {
        self.model.changes().iter().try_for_each(|target| target.check_reaches(prompts, |_| after))
    }

    /// What TransformerLens pads with.
    pub fn pad_token(&self) -> u32 {
        let named = |name| self.any_tokenizer()?.special_token(name);
        let token = named("pad_token").or(named("eos_token"));
        let token = token.or(self.model.stop_tokens().first().copied());
        token.filter(|&id| self.model.check_ids(&[id]).is_ok()).unwrap_or(0)
    }

    /// Says how this job's prompts start, and picks its tokenizer to match.
    pub fn start(&self, start: Start, mut options: TaskOptions) -> Result<TaskOptions> {
        self.is_bare.store(start == Start::Never, Ordering::Relaxed);
        if self.names_nodes && matches!(start, Start::Usual | Start::BeforeText) {
            return Ok(graph::prompt_options(&self.model, self.any_tokenizer(), options));
        }
        if matches!(start, Start::Always | Start::BeforeText) {
            let bos = self.any_tokenizer().and_then(Tokenizer::bos).or(self.model.bos_token());
            let problem = "`prepend_bos` is set, but this model names no beginning-of-text token";
            options.bos = Some(bos.ok_or_else(|| Error::Input(problem.into()))?);
            options.ids_as_given = start == Start::BeforeText;
        }
        Ok(options)
    }

    /// [`start`](Self::start), for a method that takes only plain text.
    pub fn bos(&self, start: Start) -> Result<Option<u32>> {
        Ok(self.start(start, TaskOptions::default())?.bos)
    }
}

impl Handle {
    /// Does some work on this model, without the GIL.
    pub fn work<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let model = self.model.clone();
        let origin = self.origin.clone();
        let (changes, names_nodes) = (self.changes.clone(), self.names_nodes);
        job::run(py, move |link| {
            work(&Job {
                model: model.with_cancel(&link.cancel).with_warnings(&link.warnings),
                names_nodes,
                is_bare: AtomicBool::new(false),
                lasting: &model,
                origin: &origin,
                changes: changes.as_deref(),
                link,
                reading: &link.progress("reading"),
            })
        })
    }

    /// The model that some change makes of this one, with the same tokenizer.
    pub fn with(&self, model: Model, change: &str) -> Self {
        let changes: Vec<_> = self.changes.as_deref().into_iter().chain([change]).collect();
        Self {
            model,
            origin: self.origin.clone(),
            changes: Some(changes.join("; ")),
            names_nodes: self.names_nodes,
        }
    }

    /// Refuses a result of so many values that it would pass the model's budget.
    pub fn check_room(&self, values: usize) -> PyResult<()> {
        // A batch's values are in memory twice while they are joined into one array.
        check_bytes(values.saturating_mul(2 * size_of::<f32>()), memory(self))
    }
}

/// Refuses a result that cannot fit, because Rust ends the process when an allocation fails.
pub fn check_bytes(bytes: usize, budget: usize) -> PyResult<()> {
    if bytes <= budget {
        return Ok(());
    }
    Err(PyMemoryError::new_err(format!(
        "this call needs {} MB, and the budget is {} MB; give fewer prompts, or where the call has \
         them, a narrower `names_filter` or return_type='last'",
        bytes >> 20,
        budget >> 20
    )))
}

#[pyfunction]
pub fn load(py: Python<'_>, name: PathBuf, options: Options) -> PyResult<Handle> {
    let memory: Option<usize> = options.get("memory")?;
    job::run(py, move |link| {
        link.report("loading", 0, 0);
        let repo = Repo::open(&name)?.on_progress(link.downloads());
        let model = Model::from_repo(&repo)?;
        let tokenizer = Tokenizer::load(&repo);
        let bare_tokenizer = tokenizer.as_ref().ok().map(Tokenizer::without_added_bos);
        Ok(Handle {
            model: model.with_memory(memory.unwrap_or_else(limits::default_memory)),
            origin: Arc::new(Origin {
                name: name.display().to_string(),
                repo,
                tokenizer,
                bare_tokenizer,
            }),
            names_nodes: false,
            changes: None,
        })
    })
}

/// The budget for private memory, in bytes.
#[pyfunction]
pub fn memory(handle: &Handle) -> usize {
    handle.model.memory().unwrap_or(usize::MAX)
}

/// The fields of `Config`, as JSON.
#[pyfunction]
pub fn config(handle: &Handle) -> String {
    let dims = handle.model.dims();
    let config = json!({
        "model_name": handle.origin.name,
        "n_layers": dims.layers,
        "n_heads": dims.heads,
        "n_key_value_heads": dims.kv_heads,
        "d_head": dims.d_head,
        "d_model": dims.d_model,
        "d_mlp": dims.d_mlp,
        "d_vocab": dims.vocab,
        "n_ctx": dims.context,
        "num_experts": dims.experts,
        "attn_only": handle.model.blocks().iter().all(|block| block.mlp().is_none()),
        "parallel_attn_mlp": handle.model.blocks().iter().any(|block| block.is_parallel()),
    });
    config.to_string()
}

/// Each site's name, and the shape of one position's values. `None` stands for the number of keys.
#[pyfunction]
pub fn sites(handle: &Handle) -> Vec<(String, Vec<Option<usize>>)> {
    let dims = handle.model.dims();
    let describe = |site: residuum::Site| {
        let kind = site.kind();
        let width = kind.width(dims, 1);
        let shape = match kind.heads(dims) {
            Some(heads) => vec![Some(heads), (!kind.has_keys()).then_some(width / heads)],
            None => vec![Some(width)],
        };
        (site.to_string(), shape)
    };
    handle.model.all_sites().into_iter().map(describe).collect()
}

/// Says why the model has no such site, if it has none.
#[pyfunction]
pub fn check_site(handle: &Handle, name: &str) -> PyResult<()> {
    name.parse().and_then(|site| handle.model.check_site(site)).map_err(errors::exception)
}

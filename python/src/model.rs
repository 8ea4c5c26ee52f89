//! A model with its tokenizer, and what a job on it is given.

use std::{path::PathBuf, sync::Arc};

use pyo3::{exceptions::PyMemoryError, prelude::*};
use residuum::{
    Example, Model, Result, Trace,
    request::{Bytes, InputFile},
    workspace::{Opening, Start, Workspace},
};
use serde_json::json;

use crate::{
    errors::{self, InputError},
    job::{self, Link},
    methods::Held,
    options::Options,
};

#[pyclass(frozen, module = "residuum._native")]
pub struct Handle {
    pub workspace: Workspace,
    /// Its weights.
    pub model: Model,
}

pub struct Job<'a> {
    /// It reports to Python's thread, and its passes stop on Ctrl-C.
    pub workspace: Workspace,
    /// Its weights, without its changes.
    pub model: Model,
    pub link: &'a Link,
}

impl Job<'_> {
    /// The model under its changes. One that reaches none of some prompts is refused.
    pub fn changed_for(&self, prompts: &[Example]) -> Result<Model> {
        let model = self.workspace.changed_for(prompts)?;
        model.changes().iter().try_for_each(|target| target.check_generation(prompts, 0))?;
        Ok(model)
    }

    /// The model that a trace was recorded on, for this job.
    pub fn model_of(&self, trace: &Trace) -> Model {
        trace.model().with_cancel(&self.link.feedback.cancel)
    }

    /// What TransformerLens pads with.
    pub fn pad_token(&self) -> u32 {
        let named = |name| self.workspace.tokenizer().ok()?.special_token(name);
        let token = named("pad_token").or(named("eos_token"));
        let token = token.or(self.model.stop_tokens().first().copied());
        token.filter(|&id| self.model.check_ids(&[id]).is_ok()).unwrap_or(0)
    }
}

impl Handle {
    pub fn new(workspace: Workspace) -> Result<Self> {
        Ok(Self { model: workspace.weights()?.clone(), workspace })
    }

    /// Does some work on this model, without the GIL.
    pub fn work<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Job) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let workspace = self.workspace.clone();
        job::run(py, move |link| {
            let workspace = workspace.reporting_to(&link.feedback);
            work(&Job { model: workspace.weights()?.clone(), workspace, link })
        })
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
    let start = if options.get("default_prepend_bos")? { Start::BeforeText } else { Start::Usual };
    let adapter = options.get::<Option<PathBuf>>("adapter")?.map(InputFile);
    let opening = Opening {
        model: Some(InputFile(name)),
        adapter,
        memory: memory.map(Bytes),
        ..Opening::default()
    };
    job::run(py, move |link| {
        link.report("loading", 0, 0);
        let workspace = Workspace::open(&opening, &link.feedback)?.starting(start);
        // Its download and its warnings belong to this call. A model without one still runs on token ids.
        let _ = workspace.tokenizer();
        Handle::new(workspace)
    })
}

/// The model's weights, as the `other` of another model's method.
#[pyfunction]
pub fn as_other(handle: &Handle) -> PyResult<Held> {
    if !handle.workspace.changes().is_empty() {
        return Err(InputError::new_err(
            "`other` runs under the first model's changes, and cannot have its own; put the first \
             model under them, and they hold in both",
        ));
    }
    let warnings = handle.workspace.feedback().warnings.clone();
    Ok(Held { value: Arc::new(handle.model.clone()), warnings })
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
        "model_name": handle.workspace.name().to_string_lossy(),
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
        let width = site.width(dims, 1);
        let shape = match site.heads(dims) {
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

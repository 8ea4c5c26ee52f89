//! What every method is given: a model, its tokenizer, the changes that hold in it, the way that
//! prompts are read, and a line to whoever is waiting.
//!
//! A [`Workspace`] never changes. Each function that would change it gives another, which shares the
//! weights. So a method can ask for things in any order.
//!
//! ```
//! use residuum::workspace::Workspace;
//!
//! let workspace = Workspace::load("tests/reference/tiny/gpt2-relu")?;
//! let ablated = workspace.under(&["zero head 1.3".parse()?], None)?;
//! assert_eq!((workspace.changes().len(), ablated.changes().len()), (0, 1));
//! # Ok::<(), residuum::Error>(())
//! ```

mod changes;
mod corpus;
mod experiment;
mod frontend;
mod prompts;
mod room;
mod settings;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

pub use self::{
    corpus::{Cutting, Sequences},
    experiment::{Measured, Measuring},
    frontend::{Feedback, Frontend, ProgressLine, Wanted},
    prompts::{
        Answers, OnePrompt, OneToken, Prepared, Prompts, ReadPrompts, answer_logits, only_prompts,
    },
    room::Stage,
    settings::{Manner, Opening, Start},
};
use crate::{
    Error, Fast, Model, Repo, Reservation, Result,
    analysis::edit::Edit,
    kernels::{Isa, Kernels},
    limits,
    request::{InputFile, Request, Setting},
    text::Tokenizer,
};

const DEFAULT_MODEL: &str = "openai-community/gpt2";

/// About the memory that a tokenizer takes for each token of its vocabulary, with the merges.
const TOKEN_BYTES: usize = 768;

/// A model, and all that methods share beside it.
#[derive(Clone)]
pub struct Workspace {
    files: Arc<ModelFiles>,
    /// A method that reads only a tokenizer or files of its own has none.
    models: Option<Models>,
    /// Its `do` and `edit` list every change and edit that has been made since.
    opening: Opening,
    manner: Manner,
    /// How prompts start unless the manner says.
    usual_start: Start,
    fast: Option<Arc<Fast>>,
    feedback: Feedback,
}

/// A tokenizer, and the same without the first token that it may add.
type Tokenizers = Result<[Tokenizer; 2]>;

struct ModelFiles {
    repo: Repo,
    /// It takes longer to load than the weights take to map, and some methods never use it.
    tokenizers: LazyLock<Tokenizers, Box<dyn FnOnce() -> Tokenizers + Send>>,
    _tokenizer_memory: Option<Reservation>,
}

#[derive(Clone)]
struct Models {
    /// With any edits, and without the changes.
    weights: Model,
    /// The same under the changes, unless one of them waits for a prompt.
    changed: Option<Model>,
}

impl Workspace {
    /// Opens a folder or a model on the hub, with every setting at its default.
    ///
    /// # Errors
    /// As for [`Model::load`].
    pub fn load(id_or_dir: impl Into<PathBuf>) -> Result<Self> {
        let model = Some(InputFile(id_or_dir.into()));
        Self::open(&Opening { model, ..Opening::default() }, &Feedback::default())
    }

    /// Opens a model, and makes its edits and changes.
    ///
    /// # Errors
    /// If a file cannot be read, a change does not fit the model, or the CPU lacks the back end.
    pub fn open(opening: &Opening, feedback: &Feedback) -> Result<Self> {
        // A damaged edit is reported before any download.
        let edits = opening.edit.iter().map(Edit::load).collect::<Result<Vec<_>>>()?;
        let repo = open_repo(opening, feedback)?;
        let model = Model::from_repo(&repo)?.with_isa(opening.isa.unwrap_or_else(Isa::best))?;
        let memory = opening.memory.map_or_else(limits::default_memory, |bytes| bytes.0);
        let (model, tokenizer_memory) = if feedback.frontend.owns_process() {
            let model = model.with_process_memory(memory);
            let tokenizer_memory = model.count_memory(model.dims().vocab * TOKEN_BYTES);
            (model, Some(tokenizer_memory))
        } else {
            (model.with_memory(memory), None)
        };
        let mut workspace = Self::new(repo, tokenizer_memory, opening, feedback);
        workspace.models = Some(Models { weights: model.clone(), changed: Some(model) });
        let mut workspace = workspace.reporting_to(feedback);
        for (edit, path) in edits.iter().zip(&opening.edit) {
            let edited = workspace.edited(edit, path);
            workspace = edited.map_err(|error| Error::file(path, error))?;
        }
        workspace.under(&opening.r#do, None)
    }

    /// For a method that reads no weights. None are downloaded, and the tokenizer only if it is used.
    ///
    /// # Errors
    /// If the model's name is neither a folder nor an id, or the CPU lacks the back end.
    pub fn without_weights(opening: &Opening, feedback: &Feedback) -> Result<Self> {
        Ok(Self::new(open_repo(opening, feedback)?, None, opening, feedback))
    }

    fn new(
        repo: Repo,
        tokenizer_memory: Option<Reservation>,
        opening: &Opening,
        feedback: &Feedback,
    ) -> Self {
        let (source, name) = (repo.clone(), InputFile(repo.location().into()));
        let load = move || {
            Tokenizer::load(&source).map(|usual| [usual.clone(), usual.without_added_bos()])
        };
        Self {
            files: Arc::new(ModelFiles {
                repo,
                tokenizers: LazyLock::new(Box::new(load)),
                _tokenizer_memory: tokenizer_memory,
            }),
            models: None,
            opening: Opening {
                model: Some(name),
                edit: Vec::new(),
                r#do: Vec::new(),
                ..opening.clone()
            },
            manner: Manner::default(),
            usual_start: Start::Usual,
            fast: None,
            feedback: feedback.clone(),
        }
    }

    /// The same, for work that reports to another front end or on another line. The warnings so far
    /// hold for that work too.
    #[must_use]
    pub fn reporting_to(&self, feedback: &Feedback) -> Self {
        feedback.inherit(&self.feedback.warnings);
        let link =
            |model: &Model| model.with_warnings(&feedback.warnings).with_cancel(&feedback.cancel);
        let models = self.models.as_ref().map(|Models { weights, changed }| Models {
            weights: link(weights),
            changed: changed.as_ref().map(link),
        });
        Self { models, feedback: feedback.clone(), ..self.clone() }
    }

    /// The same, with another way of reading prompts and running them.
    ///
    /// # Errors
    /// If the CPU lacks the kernel that it names.
    pub fn in_manner(&self, manner: &Manner) -> Result<Self> {
        let mut workspace = Self { manner: manner.clone(), ..self.clone() };
        if let (Some(kernel), Some(models)) = (manner.int8, &mut workspace.models) {
            models.weights = models.weights.with_int8(kernel)?;
            models.changed =
                models.changed.as_ref().map(|model| model.with_int8(kernel)).transpose()?;
        }
        let fast = || if manner.int8.is_some() { Fast::new().on_any_cpu() } else { Fast::new() };
        workspace.fast = manner.fast.then(|| Arc::new(fast()));
        Ok(workspace)
    }

    /// The same, in which prompts start in some way unless the [manner](Manner::bos) says otherwise.
    #[must_use]
    pub fn starting(&self, usual_start: Start) -> Self {
        Self { usual_start, ..self.clone() }
    }

    /// The same, with an edit of the weights. A result's settings call the edit by `name`.
    ///
    /// # Errors
    /// As for [`Edit::apply`].
    pub fn edited(&self, edit: &Edit, name: &Path) -> Result<Self> {
        let mut workspace = self.clone();
        workspace.opening.edit.push(InputFile(name.into()));
        workspace.with_models(edit.apply(self.weights()?)?)
    }

    /// The same, with the model [folded](Model::folded). A result's settings list that as an edit.
    ///
    /// # Errors
    /// As for that.
    pub fn folded(&self) -> Result<Self> {
        let mut workspace = self.clone();
        workspace.opening.edit.push(InputFile("folded norms".into()));
        workspace.with_models(self.weights()?.folded()?)
    }

    /// The model with any edits, and without the [changes](Self::changes). To run it under those, read
    /// the prompts or the corpus, which gives the model that is ready for them.
    ///
    /// # Errors
    /// If the workspace was opened [without weights](Self::without_weights).
    pub fn weights(&self) -> Result<&Model> {
        let missing = || Error::Input("this method needs a model, and none has been opened".into());
        self.models.as_ref().map(|models| &models.weights).ok_or_else(missing)
    }

    /// Maps a second model's weights, as they are published.
    fn load_other(&self, name: &Path) -> Result<Model> {
        Model::from_repo(&Repo::open(name)?.on_progress(self.downloads()))
    }

    /// The model's tokenizer, which is loaded on first use.
    ///
    /// # Errors
    /// If it has none. Most methods then still run on token ids.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let [usual, bare] =
            self.files.tokenizers.as_ref().map_err(|error| Error::Input(error.to_string()))?;
        Ok(if self.start() == Start::Never { bare } else { usual })
    }

    /// The model's id or folder.
    pub fn name(&self) -> &Path {
        self.repo().location()
    }

    /// Where the model's files are.
    pub fn repo(&self) -> &Repo {
        &self.files.repo
    }

    /// The back end that runs.
    pub fn isa(&self) -> Isa {
        self.opening.isa.unwrap_or_else(Isa::best)
    }

    /// How prompts are read and run.
    pub fn manner(&self) -> &Manner {
        &self.manner
    }

    /// What experiments run under, if the manner is `fast`.
    pub fn fast(&self) -> Option<&Arc<Fast>> {
        self.fast.as_ref()
    }

    /// The line to the front end.
    pub fn feedback(&self) -> &Feedback {
        &self.feedback
    }

    /// Who is waiting for the result.
    pub fn frontend(&self) -> &dyn Frontend {
        &*self.feedback.frontend
    }

    /// Shows each of some warnings, and keeps them for the result.
    pub fn warn(&self, warnings: impl IntoIterator<Item = impl AsRef<str>>) {
        warnings.into_iter().for_each(|warning| self.feedback.warn(warning.as_ref()));
    }

    /// Starts to show the progress of some work, such as `running`.
    pub fn progress(&self, what: &'static str) -> ProgressLine {
        self.frontend().progress(what)
    }

    /// Shows the progress of downloads, as [`Repo::on_progress`] wants it.
    pub fn downloads(&self) -> impl Fn(&str, u64, u64) + Send + Sync + use<> {
        downloads(&self.feedback)
    }

    /// What each parameter of its [`Opening`] and its [`Manner`] holds.
    pub fn settings(&self) -> Vec<Setting> {
        [self.opening.settings(), self.manner.settings()].concat()
    }
}

fn downloads(feedback: &Feedback) -> impl Fn(&str, u64, u64) + Send + Sync + use<> {
    let frontend = feedback.frontend.clone();
    move |file, done, total| frontend.download(file, done, total)
}

fn open_repo(opening: &Opening, feedback: &Feedback) -> Result<Repo> {
    opening.isa.map(Kernels::new).transpose()?;
    let open = |name: &Path| {
        let repo = Repo::open(name)?.on_progress(downloads(feedback));
        if opening.refresh { repo.refresh() } else { Ok(repo) }
    };
    let repo = match (opening.model.as_deref(), opening.adapter.as_deref()) {
        (Some(model), Some(adapter)) => open(model)?.with_adapter(open(adapter)?),
        (None, Some(adapter)) => open(adapter)?.on_its_base()?,
        (model, None) => open(model.unwrap_or(DEFAULT_MODEL.as_ref()))?,
    };
    if opening.refresh && repo.location().is_dir() && opening.adapter.is_none() {
        feedback.warn("--refresh has no effect on a folder");
    }
    Ok(repo)
}

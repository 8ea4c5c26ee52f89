//! Tasks and prompts, from a file or from Python's values, and experiments on them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Instant,
};

use pyo3::prelude::*;
use residuum::{
    Error, Example, Experiment, Fast, FastReport, Metric, Result, Source,
    report::PromptLabels,
    text::{Keys, Need, TaskFile, TaskOptions},
};
use serde_json::Value;

use crate::{
    errors::InputError,
    metric::Function,
    model::{Job, Start},
    options::Options,
};

/// The records of a task, of labelled sentences or of facts.
pub enum Records {
    File(PathBuf),
    /// Messages call them by the keyword that they were given under.
    Values(&'static str, Vec<Value>),
}

impl Records {
    /// Python gives a dictionary with a `path`, or with the `json` of a list.
    pub fn of(options: &Options, name: &'static str) -> PyResult<Self> {
        let given: Options = options.get(name)?;
        if let Some(path) = given.get("path")? {
            return Ok(Self::File(path));
        }
        let values = serde_json::from_str(&given.get::<String>("json")?)
            .map_err(|error| InputError::new_err(format!("`{name}` is not plain data: {error}")))?;
        Ok(Self::Values(name, values))
    }

    pub fn if_any(options: &Options, name: &'static str) -> PyResult<Option<Self>> {
        options.get::<Option<Options>>(name)?.map(|_| Self::of(options, name)).transpose()
    }

    pub fn name(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Values(_, values) => format!("a list of {}", values.len()),
        }
    }
}

/// How records become tokens.
pub struct Prompting {
    pub start: Start,
    pub keys: Keys,
    options: TaskOptions,
}

impl Prompting {
    pub fn of(given: &Options) -> PyResult<Self> {
        let mut options = TaskOptions::default().chat(given.or("chat", false)?);
        options.system = given.get("system")?;
        options.marks = given.or("marks", BTreeMap::new())?;
        let variables: Option<String> = given.get("chat_options")?;
        options.template_variables = serde_json::from_str(variables.as_deref().unwrap_or("{}"))
            .map_err(|error| InputError::new_err(format!("`chat_options`: {error}")))?;
        let keys: BTreeMap<String, String> = given.or("keys", BTreeMap::new())?;
        Ok(Self { start: Start::of(given)?, keys: keys.into_iter().collect(), options })
    }

    /// The options for a call that reads nothing but the clean prompts.
    pub fn options(&self, job: &Job) -> Result<TaskOptions> {
        let options =
            job.start(self.start, self.options.clone().context(job.model.dims().context))?;
        Ok(options.corrupt(Need::Unused).answers(Need::Unused).foils(Need::Unused))
    }

    pub fn file(&self, job: &Job, records: &Records) -> Result<TaskFile> {
        match records {
            Records::File(path) => TaskFile::open(path, &self.keys, || job.tokenizer()),
            Records::Values(name, values) => {
                TaskFile::from_values(values, Path::new(name), &self.keys)
            }
        }
    }

    pub fn prompts(&self, job: &Job, records: &Records) -> Result<Vec<Example>> {
        tokenize(job, &self.file(job, records)?, &self.options(job)?)
    }
}

/// Tokenizes a task, and issues its warnings.
pub fn tokenize(job: &Job, file: &TaskFile, options: &TaskOptions) -> Result<Vec<Example>> {
    let tokenizer =
        (file.needs_tokenizer() || options.chat).then(|| job.tokenizer()).transpose()?;
    let task = file.tokenize(tokenizer, options)?;
    job.link.warn(task.warnings)?;
    Ok(task.examples)
}

/// What is measured.
pub enum Measure {
    BuiltIn(Metric),
    Function(Function),
}

/// A task, and what is measured on it.
pub struct Setup {
    pub task: Records,
    pub source: Source,
    pub measure: Measure,
    pub per_prompt: bool,
    prompting: Prompting,
    is_fast: bool,
}

/// What is known of an experiment beside its result.
pub struct Outcome {
    pub labels: PromptLabels,
    /// From the tokenized task to the result, as the command line counts them.
    pub seconds: f64,
    pub fast: Option<FastReport>,
}

impl Setup {
    pub fn of(options: &Options) -> PyResult<Self> {
        let measure = match options.get::<Option<Py<PyAny>>>("function")? {
            Some(function) => Measure::Function(Function::new(function)),
            None => Measure::BuiltIn(options.parsed_if_any("metric")?.unwrap_or_default()),
        };
        let measure = match (measure, options.parsed_if_any("loss_at")?) {
            (measure, None) => measure,
            (Measure::BuiltIn(Metric::Loss(_)), Some(at)) => Measure::BuiltIn(Metric::Loss(at)),
            _ => return Err(InputError::new_err("`loss_at` needs metric='loss'")),
        };
        Ok(Self {
            task: Records::of(options, "task")?,
            source: options.parsed_if_any("source")?.unwrap_or_default(),
            measure,
            per_prompt: options.or("per_prompt", false)?,
            prompting: Prompting::of(options)?,
            is_fast: options.or("fast", false)?,
        })
    }

    pub fn metric_name(&self) -> String {
        match &self.measure {
            Measure::BuiltIn(metric) => metric.to_string(),
            Measure::Function(_) => "the metric".into(),
        }
    }

    /// The metric, for a call that cannot take a Python function.
    pub fn built_in_metric(&self) -> PyResult<Metric> {
        match &self.measure {
            Measure::BuiltIn(metric) => Ok(metric.clone()),
            Measure::Function(_) => Err(InputError::new_err(
                "this call takes a metric by its name, such as 'logit-diff', and not a function",
            )),
        }
    }

    fn read(&self, job: &Job) -> Result<(TaskFile, Vec<Example>)> {
        let options = self.prompting.options(job)?.corrupt(Need::Optional).for_source(self.source);
        let options = match &self.measure {
            Measure::BuiltIn(metric) => options.for_metric(metric),
            Measure::Function(_) => options.answers(Need::Optional).foils(Need::Optional),
        };
        let file = self.prompting.file(job, &self.task)?;
        let task = tokenize(job, &file, &options)?;
        Ok((file, task))
    }

    pub fn examples(&self, job: &Job) -> Result<Vec<Example>> {
        Ok(self.read(job)?.1)
    }

    pub fn run<T>(
        &self,
        job: &Job,
        run: impl FnOnce(&Experiment) -> Result<T>,
    ) -> Result<(T, Outcome)> {
        let (file, task) = self.read(job)?;
        let start = Instant::now();
        let model = job.ready_for(&task)?;
        let fast = Fast::new();
        let progress = job.link.progress("running");
        let function;
        let experiment = Experiment::new(&model, &task)
            .source(self.source)
            .per_prompt(self.per_prompt)
            .on_progress(&progress);
        let experiment = match &self.measure {
            Measure::BuiltIn(metric) => experiment.metric(metric.clone()),
            Measure::Function(given) => {
                function = given.on(job.link, &task);
                experiment.custom_metric(&function)
            }
        };
        let experiment = if self.is_fast { experiment.fast(&fast) } else { experiment };
        // Only the file knows what else the corrupt prompts might be called.
        let result = run(&experiment).map_err(|error| match error.to_string() {
            text if text.contains("no `corrupt`") => {
                Error::Input(format!("{text}; {}", file.key_hint("corrupt")))
            }
            _ => error,
        })?;
        let seconds = start.elapsed().as_secs_f64();
        let labels = PromptLabels::of_experiment(&experiment, job.any_tokenizer())?;
        drop(experiment);
        let fast = self.is_fast.then(|| fast.report());
        Ok((result, Outcome { labels, seconds, fast }))
    }
}

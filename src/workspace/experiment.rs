//! A task and a metric, as an experiment that a method can hand cells to.

use std::{
    sync::Once,
    time::{Duration, Instant},
};

use super::{Answers, Cutting, Prompts, ReadPrompts, Wanted, Workspace, prompts::outcome_on};
use crate::{
    At, Error, Example, Experiment, Figure, Metric, Model, Result, Source,
    error::ensure,
    report::{Outcome, PromptLabels},
    request::{Records, Scoring, Stored, ValueKind, request},
    text::{Need, TaskOptions},
};

request! {
    /// A task, and what is measured on it.
    pub struct Measuring {
        prompts: Prompts,
        answers: Answers,
        /// In place of a task: a text file, each of whose sequences is a prompt. --metric is then loss or kl
        #[flag(kind(ValueKind::Corpus), in_place_of("task"), excludes(&["corrupt", "answer", "chat", "system", "prefill", "chat_option", "mark"]))]
        corpus: Option<Records>,
        cutting: Cutting,
        /// Where the new values come from [default: corrupt, or other if there is an --other]
        with: Option<Source>,
        /// A second model of the same shape, such as a fine-tuned copy or a quantised file
        #[flag(kind(ValueKind::Model), value("ID|DIR"))]
        other: Option<Stored<Model>>,
        /// What is measured
        metric: Scoring = Scoring::Named(Metric::LogitDiff),
        /// For `--metric loss` or `kl`: the positions from which the next token is predicted [default: all, or for kl on a task the last]
        loss_at: Option<At>,
        /// Report each prompt's figures beside their mean
        per_prompt: bool,
    }
}

impl Measuring {
    /// Where the new values come from.
    pub fn source(&self) -> Source {
        let usual = if self.other.is_some() { Source::Other } else { Source::default() };
        self.with.unwrap_or(usual)
    }

    fn scoring(&self) -> Result<Scoring> {
        if self.corpus.is_none() {
            return self.metric.at(self.loss_at.as_ref());
        }
        ensure!(
            !matches!(&self.metric, Scoring::Named(metric) if !metric.needs_no_answer()),
            "a corpus has no answers to score; give --metric kl or --metric loss"
        );
        let is_named = matches!(self.metric, Scoring::Named(_));
        self.metric.at(self.loss_at.as_ref().or(is_named.then_some(&At::All)))
    }
}

/// What an experiment found.
pub struct Measured<T> {
    /// What the method made of it.
    pub found: T,
    /// The task.
    pub task: Vec<Example>,
    /// The time from the tokenized task to the result.
    pub seconds: f64,
    /// What a page says of the prompts, if one may be drawn.
    pub labels: Option<PromptLabels>,
    text_of_file: Option<String>,
}

impl<T> Measured<T> {
    /// An outcome that has the `seconds`, and whose page will say which prompts it is of.
    pub fn outcome(&self) -> Outcome {
        let mut outcome = outcome_on(self.labels.as_ref(), self.text_of_file.as_ref());
        outcome.set("seconds", self.seconds);
        outcome
    }
}

impl Workspace {
    /// Reads a task, and runs an experiment on it whose new values come from `source`.
    ///
    /// # Errors
    /// As for [`task`](Self::task), and if `run` fails.
    pub fn experiment<T>(
        &self,
        measuring: &Measuring,
        source: Source,
        run: impl FnOnce(&Experiment) -> Result<T>,
    ) -> Result<Measured<T>> {
        let metric = measuring.scoring()?;
        let needs = TaskOptions::default().for_source(source);
        let needs = match &metric {
            Scoring::Named(metric) => needs.for_metric(metric),
            Scoring::Own(_) => needs.answers(Need::Optional).foils(Need::Optional),
        };
        ensure!(
            measuring.other.is_some() || source != Source::Other,
            "give the second model as --other"
        );
        ensure!(
            measuring.other.is_none() || source == Source::Other,
            "nothing here would be taken from --other; it goes with --with other, or with a sweep's --site weights"
        );
        let ReadPrompts { examples: task, file, text_of_file } = match &measuring.corpus {
            Some(corpus) => {
                ensure!(
                    needs.corrupt == Need::Unused,
                    "a corpus has no corrupt prompts; take zeros, a mean or the values of an --other instead"
                );
                self.corpus_as_task(corpus, &measuring.cutting)?.into()
            }
            None => self.examples(&measuring.prompts, &measuring.answers, needs)?,
        };
        let other = measuring.other.as_ref().map(|other| other.get(|name| self.load_other(name)));
        let other = other.transpose()?;

        let progress = self.progress_of_runs()?;
        let start = Instant::now();
        let model = self.model_for(&task)?;
        let own_metric;
        let experiment =
            Experiment::new(&model, &task).source(source).per_prompt(measuring.per_prompt);
        let mut experiment = match &metric {
            Scoring::Named(metric) => experiment.metric(metric.clone()),
            Scoring::Own(score) => {
                own_metric = |example: &Example, logits: &[f32]| {
                    score(index_in(&task, example), example, logits)
                };
                experiment.custom_metric(&own_metric)
            }
        };
        if let Some(other) = &other {
            experiment = experiment.other(other);
        }
        if let Some(fast) = self.fast() {
            experiment = experiment.fast(fast);
        }
        let found = run(&experiment.clone().on_progress(&progress)).map_err(|error| {
            // Only the experiment knows whether its changes draw on the corrupt prompts, and only
            // the file knows what else they might be called.
            let hint = match (error.to_string().contains("no `corrupt`"), &file) {
                (true, Some(file)) => file.key_hint("corrupt"),
                (true, None) => "give --corrupt TEXT, or choose another --with".into(),
                (false, _) => return error,
            };
            Error::Input(format!("{error}; {hint}"))
        })?;
        let seconds = start.elapsed().as_secs_f64();

        let may_be_drawn = self.frontend().wants_page() > Wanted::No;
        let labels =
            may_be_drawn.then(|| PromptLabels::of_experiment(&experiment, self.tokenizer().ok()));
        let labels = labels.transpose()?;
        drop(experiment);
        Ok(Measured { found, task, seconds, labels, text_of_file })
    }

    /// Takes the progress of work that `--fast` would speed up, and mentions that flag once if the
    /// work takes a while without it.
    ///
    /// # Errors
    /// If there is no model.
    pub fn progress_of_runs(&self) -> Result<impl Fn(u64, u64) + Sync> {
        const PATIENCE: Duration = Duration::from_secs(5);
        const HINT: &str =
            "--fast is often several times as quick; it aims to be within 2% of the largest effect";
        let model = self.weights()?;
        let could_gain = !self.manner.fast && model.runs_in_int8();
        let (report, start, mention) = (self.progress("running"), Instant::now(), Once::new());
        Ok(move |done, total| {
            if could_gain && start.elapsed() > PATIENCE {
                mention.call_once(|| self.frontend().notice("note", HINT));
            }
            report(done, total);
        })
    }

    /// Refuses a baseline that is not a number, and warns of cells that are not.
    ///
    /// # Errors
    /// [`Error::NotFinite`].
    pub fn check_finite<'a>(
        &self,
        baseline: &Figure,
        cells: impl IntoIterator<Item = &'a Figure>,
    ) -> Result<()> {
        if !baseline.mean.is_finite() {
            return Err(Error::NotFinite("the baseline".into()));
        }
        let lost = cells.into_iter().filter(|cell| !cell.mean.is_finite()).count();
        let warning =
            || format!("{lost} of the figures are NaN or infinite; JSON shows them as null");
        self.warn((lost > 0).then(warning));
        Ok(())
    }
}

/// A search measures copies of some of the examples, and those are found by their contents.
fn index_in(task: &[Example], example: &Example) -> Option<usize> {
    let itself = task.iter().position(|own| std::ptr::eq(own, example));
    itself.or_else(|| task.iter().position(|own| own == example))
}

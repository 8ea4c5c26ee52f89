//! A sweep as figures, and as a view.

use super::{
    Figures, PromptLabels, View,
    drawings::by_magnitude,
    section::{Download, Heat, Section},
    words::with_error,
};
use crate::{Axis, Figure, Result, Sweep, error::ensure};

/// The neurons that a map shows in each layer.
const NEURONS_IN_A_LAYER: usize = 5;
/// The cells that are listed where there are too many to draw.
const LISTED_CELLS: usize = 20;

/// A [`Sweep`], with what its figures do not say of it.
///
/// ```
/// use residuum::{Example, Experiment, Model, SiteKind};
/// use residuum::report::{PromptLabels, SweepReport, View};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// let sweep = Experiment::new(&model, &task).sweep_each(SiteKind::ResidPre)?;
/// let labels = PromptLabels::new(&task, None);
///
/// let mut view = View::default();
/// view.sweep(&SweepReport::new(&sweep, "Change in logit-diff").prompts(&labels))?;
/// assert!(view.to_csv().starts_with("layer,position,token,metric,error,effect,"));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SweepReport<'a> {
    sweep: &'a Sweep,
    title: &'a str,
    prompts: Option<&'a PromptLabels>,
    top: Option<Partly<'a>>,
}

/// Which cells were measured and not estimated, and the largest of those in order.
#[derive(Clone, Copy, Debug)]
struct Partly<'a> {
    measured: &'a [bool],
    ranking: &'a [usize],
}

impl<'a> SweepReport<'a> {
    /// The title stands over the drawing of the effects.
    pub fn new(sweep: &'a Sweep, title: &'a str) -> Self {
        Self { sweep, title, prompts: None, top: None }
    }

    /// Says what the sweep was run on, which labels its positions.
    pub fn prompts(self, prompts: &'a PromptLabels) -> Self {
        Self { prompts: Some(prompts), ..self }
    }

    /// Says that only some cells were `measured`, and the others estimated. Those of the `ranking` are listed.
    pub fn partly_measured(self, measured: &'a [bool], ranking: &'a [usize]) -> Self {
        Self { top: Some(Partly { measured, ranking }), ..self }
    }

    /// The sweep.
    pub fn sweep(&self) -> &'a Sweep {
        self.sweep
    }

    /// For each cell: the `metric` and its `error`, the `effect` and its `effect_error`, the
    /// `baseline` and its `baseline_error`, and if only [some were](Self::partly_measured), whether it was `measured`.
    ///
    /// # Errors
    /// If the sweep's axes, or those flags, do not fit its cells.
    pub fn figures(&self) -> Result<Figures> {
        let measurements = &self.sweep.measurements;
        let (baseline, cells) = (&measurements.baseline, &measurements.cells);
        let figures = (self.add_axes(Figures::new(), self.prompts)?)
            .value("metric", cells.iter().map(|cell| cell.mean))?
            .value("error", cells.iter().map(|cell| cell.error))?
            .value("effect", measurements.effects())?
            .value("effect_error", cells.iter().map(|cell| cell.effect_error))?
            .value("baseline", cells.iter().map(|_| baseline.mean))?
            .value("baseline_error", cells.iter().map(|_| baseline.error))?;
        self.add_flags(figures)
    }

    /// Each prompt's `metric`, `effect` and `baseline`, with `prompt` as the first axis. That axis is
    /// empty unless the experiment was run [`per_prompt`](crate::Experiment::per_prompt).
    ///
    /// # Errors
    /// As for [`figures`](Self::figures).
    pub fn figures_by_prompt(&self) -> Result<Figures> {
        let prompts = 0..self.sweep.measurements.baseline.per_prompt.len();
        self.add_prompts(Figures::new().axis("prompt", prompts.clone()), prompts)
    }

    fn add_prompts(&self, figures: Figures, prompts: std::ops::Range<usize>) -> Result<Figures> {
        let measurements = &self.sweep.measurements;
        let cells = || {
            prompts
                .clone()
                .flat_map(|prompt| measurements.cells.iter().map(move |cell| (prompt, cell)))
        };
        let metric = |(prompt, cell): (usize, &Figure)| {
            cell.per_prompt.get(prompt).copied().unwrap_or(f64::NAN)
        };
        let baseline = |(prompt, _): (usize, &Figure)| measurements.baseline.per_prompt[prompt];
        // The first prompt's tokens would mislabel the others.
        let figures = (self.add_axes(figures, None)?)
            .value("metric", cells().map(metric))?
            .value("effect", cells().map(|cell| metric(cell) - baseline(cell)))?
            .value("baseline", cells().map(baseline))?;
        match self.top {
            Some(top) => figures.value("measured", top.measured.repeat(prompts.len())),
            None => Ok(figures),
        }
    }

    fn add_axes(&self, mut figures: Figures, labels: Option<&PromptLabels>) -> Result<Figures> {
        for axis in self.axes() {
            figures = figures.along(&axis);
            if let Some(labels) = labels.filter(|_| axis.name == "position") {
                figures = figures.label_positions(labels)?;
            }
        }
        Ok(figures)
    }

    fn add_flags(&self, figures: Figures) -> Result<Figures> {
        let Some(top) = self.top else { return Ok(figures) };
        let cells = figures.cells();
        ensure!(top.ranking.iter().all(|&cell| cell < cells), "the ranking is another sweep's");
        figures.value("measured", top.measured.iter().copied())
    }

    /// A sweep that [`Sweep::new`] made does not know what its axes stand for.
    fn axes(&self) -> Vec<Axis> {
        if !self.sweep.axes.is_empty() {
            return self.sweep.axes.clone();
        }
        let unnamed = |(index, &len)| Axis::numbered(&format!("axis_{index}"), 0..len);
        self.sweep.shape.iter().enumerate().map(unnamed).collect()
    }

    fn has_axis(&self, name: &str) -> bool {
        self.sweep.axes.iter().any(|axis| axis.name == name)
    }
}

impl View {
    /// Shows a sweep's baseline and effects, and adds its [figures](SweepReport::figures). If it kept
    /// each prompt's, those follow.
    ///
    /// # Errors
    /// As for [`SweepReport::figures`].
    pub fn sweep(&mut self, report: &SweepReport) -> Result<()> {
        let figures = report.figures()?;
        let baseline = &report.sweep.measurements.baseline;
        self.baseline(report);
        self.effects(report.title, &figures, report)?;
        if let Some(top) = report.top {
            self.list_cells("The largest measured changes", &figures, top.ranking)?;
        } else if report.has_axis("neuron") {
            let mut largest = by_magnitude(&figures.numbers("effect")?);
            largest.truncate(LISTED_CELLS);
            self.list_cells("The largest changes", &figures, &largest)?;
        }
        self.add_figures(figures);

        for (prompt, baseline) in baseline.per_prompt.iter().enumerate() {
            let figures = report.add_prompts(Figures::new(), prompt..prompt + 1)?;
            self.effects(&format!("Prompt {prompt}: baseline {baseline:.4}"), &figures, report)?;
        }
        if !baseline.per_prompt.is_empty() {
            self.add_figures(report.figures_by_prompt()?);
        }
        Ok(())
    }

    fn baseline(&mut self, report: &SweepReport) {
        let baseline = with_error(&report.sweep.measurements.baseline);
        let mut line = format!("Baseline {baseline}");
        let Some(labels) = report.prompts else { return self.text(line) };
        let is_one = labels.prompts() == 1;
        line +=
            &format!(", the mean of {} prompt{}", labels.prompts(), if is_one { "" } else { "s" });
        if report.has_axis("position") && !is_one {
            line += ". The tokens shown are the first prompt's";
        }
        self.about_prompts(labels);
        if let Some(kind) = labels.kind_of_baseline() {
            self.about(&format!("{kind} figure"), format!("{baseline}, the baseline"));
        }
        self.text(line);
    }

    /// Draws the effects in the way that suits the axes.
    fn effects(&mut self, title: &str, figures: &Figures, report: &SweepReport) -> Result<()> {
        if report.has_axis("neuron") {
            return self.strongest_neurons(title, figures);
        }
        if figures.axes.len() == 1 && report.top.is_none() {
            self.chart(title, figures, &["effect", "metric"], true)?;
        } else {
            self.heat_map(title, figures, "effect")?;
        }
        // Where some cells are estimates, a table of the measured cells takes this line's place.
        if report.top.is_none() { self.largest(figures, "effect") } else { Ok(()) }
    }

    /// A layer has too many neurons for a map of them all, so each row has only its strongest.
    fn strongest_neurons(&mut self, title: &str, figures: &Figures) -> Result<()> {
        let effects = figures.numbers("effect")?;
        let errors = figures.errors_of("effect");
        let measured = figures.measured();
        let layers = figures.axes[0].len();
        let in_a_layer = effects.len() / layers.max(1);
        let width = NEURONS_IN_A_LAYER.min(in_a_layer);

        let mut cells = Vec::new();
        for start in (0..layers).map(|layer| layer * in_a_layer) {
            let mut order: Vec<usize> = (start..start + in_a_layer).collect();
            order.sort_by(|&a, &b| effects[b].abs().total_cmp(&effects[a].abs()));
            cells.extend(&order[..width]);
        }
        let decimals = super::decimals(&effects).max(3);
        let label = |&cell: &usize| {
            let mark = if measured.get(cell) == Some(&false) { "~" } else { "" };
            let name = figures.full_name_of(cell);
            format!("{name} ({mark}{:+.decimals$})", effects[cell])
        };
        let shown = Figures { axes: figures.axes[..1].into(), values: Vec::new() }
            .axis("rank", 1..=width)
            .value("effect", cells.iter().map(|&cell| effects[cell]))?
            .value("effect_error", cells.iter().map(|&cell| errors.get(cell).copied()))?;
        let title = format!("{title}; each layer's strongest neurons");
        self.sections.push(Section::Heat(Heat {
            labels: cells.iter().map(label).collect(),
            measured: cells.iter().filter_map(|&cell| measured.get(cell).copied()).collect(),
            csv: Download::of(&figures.listed(&cells)),
            ..Heat::new(&title, &shown, "effect")?
        }));
        Ok(())
    }

    fn list_cells(&mut self, title: &str, figures: &Figures, cells: &[usize]) -> Result<()> {
        let effects = figures.numbers("effect")?;
        let errors = figures.errors_of("effect");
        let decimals = super::decimals(&effects).max(4);
        let row = |&cell: &usize| {
            let error = errors.get(cell).filter(|error| error.is_finite());
            let error = error.map(|error| format!(" ± {error:.decimals$}")).unwrap_or_default();
            [figures.full_name_of(cell), format!("{:+.decimals$}{error}", effects[cell])]
        };
        self.table_of(&figures.listed(cells), title, ["cell", "change"], cells.iter().map(row));
        Ok(())
    }
}

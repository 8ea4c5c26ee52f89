//! `sweep`: each head, neuron or layer in turn.

pub(super) mod share;

use std::{fmt, str::FromStr};

pub use self::share::Shard;
use super::{prelude::*, shared::grid};
use crate::{
    Columns, Example, Experiment, Grid, GridLayout, Indices, SiteKind, Source,
    analysis::{Top, TopCells, changes::SiteName, estimate, top_cells},
    limits,
    report::SweepReport,
};

method! {
    /// Change each head, neuron or layer in turn, and map the effects.
    ///
    /// It gives the `baseline`, and the `metric` with its `error` and `effect_error` by layer, by head
    /// for a site with heads or by tensor for weights, and by position if each has a column.
    #[command("sweep", Causes, takes(FOR_EXPERIMENT), example("--task @ioi --site head --with corrupt --at last"))]
    pub struct SweepRequest {
        measuring: Measuring,
        /// What is changed in each cell: head, q, k, v, pattern, attn, mlp, resid, neuron or a hook's name; or weights, for each matrix of --other [default: head]
        site: Option<Swept>,
        /// The positions: all, last, a list of positions, ranges and marks, `each` in turn, or each:A,B for a column each
        at: Columns = At::All.into(),
        /// Only these layers have cells
        layers: Indices = Indices::all(),
        /// Change this many layers together, centred on the cell's own
        #[flag(within(1..))]
        window: usize = 1,
        /// Keep the positions --at from attending to these, a layer at a time, or with --site head a head at a time
        #[flag(value("KEYS"), excludes(&["with", "other"]))]
        knockout: Option<At>,
        /// Estimate every cell from gradients, in place of running it
        #[flag(excludes(&["top", "fast"]))]
        estimate: bool,
        /// Measure the K largest cells exactly, and the others as under --fast
        #[flag(value("K"), within(1..))]
        top: Option<usize>,
        /// Steps of integrated gradients; 1 is plain attribution patching
        #[flag(within(1..=limits::STEPS), needs(&["estimate"]))]
        steps: usize = 1,
        /// Compute only share I of N, for `merge`. I runs from 0 to N-1, or from 1 to N
        #[flag(needs(&["out"]), excludes(&["estimate", "top", "html", "svg", "csv"]))]
        shard: Option<Shard>,
        /// The share's file. If it holds that share already, nothing is run
        #[flag(needs(&["shard"]), kept_if_there())]
        out: Option<OutputFile>,
    }
}

/// What a sweep's cells change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swept {
    /// The values of a kind of site.
    Site(SiteName),
    /// Each weight matrix, for that of a second model.
    Weights,
}

impl FromStr for Swept {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_lowercase() {
            "weight" | "weights" => Ok(Self::Weights),
            _ => text.parse().map(Self::Site),
        }
    }
}

impl fmt::Display for Swept {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Self::Site(site) = self { site.fmt(f) } else { f.pad("weights") }
    }
}

parsed_argument!(Swept, SiteKind, "SITE");

/// What a request comes to.
struct Plan<'a> {
    request: &'a SweepRequest,
    layout: GridLayout,
    source: Source,
    title: String,
    /// The defaults that hold only without a knockout.
    resolved: Vec<(&'static str, String)>,
}

impl<'a> Plan<'a> {
    fn of(request: &'a SweepRequest) -> Result<Self> {
        let SweepRequest { measuring, at, window, .. } = request;
        let (layout, source, change, resolved) = match request.knockout.clone() {
            Some(keys) => {
                let change = format!("knockout of {keys}");
                let layout = match request.site.unwrap_or(Swept::Site(SiteKind::AttnOut.into())) {
                    Swept::Site(site) if site.kind() == SiteKind::AttnOut => {
                        GridLayout::knockout(keys)
                    }
                    Swept::Site(site) if site.kind() == SiteKind::Z => {
                        GridLayout::knockout_by_head(keys)
                    }
                    _ => {
                        return Err(Error::Input(
                            "a knockout is of whole layers, or with --site head of each head"
                                .into(),
                        ));
                    }
                };
                // A knockout takes no values, and runs on the clean prompts.
                (layout, Source::Zero, change, Vec::new())
            }
            None => {
                let site = request.site.unwrap_or(Swept::Site(SiteName::default()));
                let source = measuring.source();
                let resolved = vec![("site", site.to_string()), ("with", source.to_string())];
                let (layout, change) = match site {
                    Swept::Site(name) => (name.layout(), format!("site {site}, with {source}")),
                    Swept::Weights => {
                        ensure!(
                            source == Source::Other,
                            "--site weights swaps in those of a second model; give an --other, and no --with"
                        );
                        (GridLayout::weights(), "each tensor from the other model".into())
                    }
                };
                (layout, source, change, resolved)
            }
        };
        let title = format!(
            "{} in {}: {change}, at {at}{}",
            if request.estimate { "Estimated change" } else { "Change" },
            measuring.metric,
            if *window > 1 { format!(", {window} layers at a time") } else { String::new() },
        );
        let layout = layout.at(at.clone()).layers(request.layers.clone()).window(*window);
        Ok(Self { request, layout, source, title, resolved })
    }

    /// For a sweep of weights, what differs between the models and has no cell.
    fn also_differs(&self, experiment: &Experiment) -> Option<Vec<String>> {
        let other =
            experiment.chosen_other().filter(|_| self.request.site == Some(Swept::Weights))?;
        Some(
            experiment
                .model()
                .differs_outside_matrices(other)
                .into_iter()
                .map(Into::into)
                .collect(),
        )
    }

    fn grid(&self, experiment: &Experiment) -> Result<Grid> {
        // A knockout that can change nothing is refused. Among several columns, the early ones may be such.
        if let (Some(keys), Columns::Together(queries)) = (&self.request.knockout, &self.request.at)
        {
            queries.check_sees(keys, experiment.task(), Example::longest_continuation)?;
        }
        experiment.grid(&self.layout)
    }
}

fn run(workspace: &Workspace, request: &SweepRequest) -> Result<Outcome> {
    let plan = Plan::of(request)?;
    let mut outcome = match request.shard.zip(request.out.as_ref()) {
        Some((shard, path)) => share::compute(workspace, &plan, shard, path)?,
        None => whole(workspace, &plan)?,
    };
    plan.resolved.iter().for_each(|(name, value)| outcome.resolve(name, value));
    Ok(outcome)
}

fn whole(workspace: &Workspace, plan: &Plan) -> Result<Outcome> {
    let request = plan.request;
    let mut top = None;
    let mut also_differs = None;
    let measured = workspace.experiment(&request.measuring, plan.source, |experiment| {
        also_differs = plan.also_differs(experiment);
        plan.grid(experiment)?.fill(|cells| {
            // `--fast` adds nothing to an estimate or a top, so their progress does not suggest it.
            let progress = workspace.progress("running");
            let without_hint = experiment.clone().on_progress(&progress);
            if request.estimate {
                return estimate(&without_hint, cells, request.steps);
            }
            let find = |count| top_cells(&without_hint, cells, &Top::new(count));
            top = request.top.map(find).transpose()?;
            top.as_ref()
                .map_or_else(|| experiment.measure(cells), |top| Ok(top.measurements.clone()))
        })
    })?;

    let (sweep, labels) = (&measured.found, grid::labels(workspace, &measured));
    let report = SweepReport::new(sweep, &plan.title).prompts(&labels);
    let report =
        top.as_ref().map_or(report, |top| report.partly_measured(&top.measured, &top.ranking));
    let mut outcome = measured.outcome();
    grid::fill(&mut outcome, workspace, &report, measured.task.len())?;
    outcome.set("estimate", request.estimate);
    top.iter().for_each(|top| describe_top(&mut outcome, top, &sweep.shape));
    show_other_differences(&mut outcome, also_differs.as_deref());
    grid::show_work(&mut outcome.view, workspace, sweep, Some(measured.seconds));
    Ok(outcome)
}

pub(super) fn show_other_differences(outcome: &mut Outcome, also_differs: Option<&[String]>) {
    let Some(names) = also_differs else { return };
    outcome.set("also_differs", json!(names));
    if !names.is_empty() {
        let names = names.join(", ");
        outcome.view.text(format!("No cell has these, in which the models differ too: {names}"));
    }
}

/// Says which cells are the largest, and which are exact.
fn describe_top(outcome: &mut Outcome, top: &TopCells, shape: &[usize]) {
    let indices = |&cell: &usize| {
        let index = |axis: usize| cell / shape[axis + 1..].iter().product::<usize>() % shape[axis];
        (0..shape.len()).map(index).collect::<Vec<_>>()
    };
    outcome.set("top", json!({"ranking": top.ranking.iter().map(indices).collect::<Vec<_>>()}));
    let exact = top.measured.iter().filter(|&&is_exact| is_exact).count();
    outcome.view.text(match top.measured.len() - exact {
        0 => "Every cell is exact.".into(),
        others => format!(
            "{exact} cells are exact. The other {others} are approximate, marked ~ where they are printed. Each is \
             expected, but not proved, to be within 2% of the largest effect."
        ),
    });
}

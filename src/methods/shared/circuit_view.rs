//! A circuit as figures, and as a view.

use crate::{
    Source,
    analysis::circuit::{Circuit, Discovery, Effect, Faithfulness, Judgement, Level, Mean},
    methods::prelude::*,
};

/// A [`Circuit`], with whatever has been measured of it.
///
/// ```
/// use residuum::analysis::circuit::{Goal, Level, Search, discover};
/// use residuum::{methods::shared::CircuitReport, report::View};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let discovery = discover(&experiment, &Search::new(Level::Heads, Goal::Size(3)))?;
///
/// let mut view = View::default();
/// view.circuit_report(&CircuitReport::of_discovery(&discovery, experiment.chosen_source()))?;
/// assert!(view.to_csv().starts_with("member,layer,head,kept,effect,"));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CircuitReport<'a> {
    circuit: &'a Circuit,
    whole: &'a Faithfulness,
    source: Source,
    discovery: Option<&'a Discovery>,
    judgement: Option<&'a Judgement>,
    edges: &'a [Effect],
}

impl<'a> CircuitReport<'a> {
    /// A circuit, and how it does on the whole task when all else is patched from `source`.
    pub fn new(circuit: &'a Circuit, whole: &'a Faithfulness, source: Source) -> Self {
        Self { circuit, whole, source, discovery: None, judgement: None, edges: &[] }
    }

    /// The circuit that a search found, with its members' effects.
    pub fn of_discovery(discovery: &'a Discovery, source: Source) -> Self {
        Self {
            discovery: Some(discovery),
            ..Self::new(&discovery.circuit, &discovery.whole, source)
        }
    }

    /// Adds completeness, necessity and the curve. Beside a discovery, they are taken to be of the
    /// prompts that it held out.
    pub fn judgement(self, judgement: Option<&'a Judgement>) -> Self {
        Self { judgement, ..self }
    }

    /// Adds the [strongest edges](Circuit::strongest_edges) of a circuit of heads.
    pub fn edges(self, edges: &'a [Effect]) -> Self {
        Self { edges, ..self }
    }

    /// A row for each member, as a `layer` and a `head` or as an `edge`, and then for each that a
    /// search rejected. A discovery adds `kept`, `effect` and `estimate`, and a judgement `necessity`.
    /// The circuit's `faithfulness` is in every row.
    ///
    /// # Errors
    /// If the discovery has not one effect for each member.
    pub fn figures(&self) -> Result<Figures> {
        let members = self.circuit.members().len();
        let rejected = self.discovery.iter().flat_map(|discovery| &discovery.rejected);
        let names = self.circuit.members().map(|(name, _)| name);
        let names: Vec<_> = names.chain(rejected.map(|effect| effect.name.clone())).collect();
        let rows = || 0..names.len();

        let mut figures = named(self.circuit.level(), names.iter())?;
        if let Some(discovery) = self.discovery {
            figures = figures.value("kept", rows().map(|row| row < members))?;
            figures = add_effects(figures, discovery.effects.iter().chain(&discovery.rejected))?;
        }
        if let Some(judgement) = self.judgement {
            let necessity = rows().map(|row| judgement.necessity.get(row).copied());
            figures = add_means(figures, "necessity", necessity)?;
        }
        add_means(figures, "faithfulness", rows().map(|_| Some(self.whole.faithfulness)))
    }

    fn unseen(&self) -> Option<&'a Faithfulness> {
        self.discovery?.unseen.as_ref()
    }

    /// Each member, and the change in the metric when it is patched. A file's scores may be
    /// estimates of either sign, so only what was measured is drawn.
    fn changes(&self) -> Vec<(String, f64)> {
        let change = |index: usize| match self.discovery {
            Some(discovery) => discovery.effects.get(index).map(|effect| effect.exact),
            None => self.judgement?.necessity.get(index).map(|gap| -gap.mean),
        };
        let members = self.circuit.members().enumerate();
        members.map(|(index, (name, _))| (name, change(index).unwrap_or(f64::NAN))).collect()
    }
}

/// A row for each of some heads or edges. A head is a `layer` and a `head`, since a spreadsheet would
/// read `9.10` as `9.1`.
fn named<'a>(level: Level, names: impl Iterator<Item = &'a String> + Clone) -> Result<Figures> {
    let figures = Figures::new().axis("member", 0..names.clone().count());
    let heads = || names.clone().filter_map(|name| parse_head(name));
    match level {
        Level::Heads => (figures.label("layer", heads().map(|(layer, _)| layer))?)
            .label("head", heads().map(|(_, head)| head)),
        Level::Edges => figures.label("edge", names),
    }
}

fn noun(level: Level) -> &'static str {
    if level == Level::Heads { "head" } else { "edge" }
}

fn parse_head(name: &str) -> Option<(usize, usize)> {
    let (layer, head) = name.split_once('.')?;
    Some((layer.parse().ok()?, head.parse().ok()?))
}

fn add_effects<'a>(
    figures: Figures,
    effects: impl Iterator<Item = &'a Effect> + Clone,
) -> Result<Figures> {
    (figures.value("effect", effects.clone().map(|effect| effect.exact))?)
        .value("effect_error", effects.clone().map(|effect| effect.error))?
        .value("estimate", effects.map(|effect| effect.estimate))
}

/// Adds the values `name` and `name_error`.
pub(super) fn add_means(
    figures: Figures,
    name: &str,
    means: impl Iterator<Item = Option<Mean>> + Clone,
) -> Result<Figures> {
    (figures.value(name, means.clone().map(|mean| Some(mean?.mean)))?)
        .value(&format!("{name}_error"), means.map(|mean| Some(mean?.error)))
}

impl View {
    /// Shows a circuit and all that has been measured of it, and adds its [figures](CircuitReport::figures).
    ///
    /// # Errors
    /// As for [`CircuitReport::figures`].
    pub fn circuit_report(&mut self, report: &CircuitReport) -> Result<()> {
        let figures = report.figures()?;
        show_faithfulness(self, report)?;

        let level = report.circuit.level();
        let edges = report.edges.iter().map(|edge| (edge.name.clone(), edge.exact)).collect();
        let drawn = [(level, report.changes()), (Level::Edges, edges)];
        let tables = drawn.iter().filter(|(_, parts)| !parts.is_empty()).map(|(level, parts)| {
            named(*level, parts.iter().map(|(name, _)| name))?
                .value("change", parts.iter().map(|&(_, change)| change))
        });
        let tables = tables.collect::<Result<_>>()?;
        self.diagram(drawn.into_iter().flat_map(|(_, parts)| parts).collect(), tables);

        if let Some(Discovery { effects, rejected, .. }) = report.discovery {
            let title = "Members, and the change in the metric when each alone is patched";
            list_effects(self, title, level, effects)?;
            if !rejected.is_empty() {
                let title = "Chosen by their estimates, and rejected by exact tests";
                list_effects(self, title, level, rejected)?;
            }
        }
        if !report.edges.is_empty() {
            let title =
                "The strongest edges, and the change in the metric when each alone is patched";
            list_effects(self, title, Level::Edges, report.edges)?;
        }
        self.add_figures(figures);
        if let Some(judgement) = report.judgement {
            show_judgement(self, report, judgement)?;
        }
        Ok(())
    }
}

/// The circuit beside the whole model, on all prompts and on any that were held out.
fn show_faithfulness(view: &mut View, report: &CircuitReport) -> Result<()> {
    let CircuitReport { whole, source, .. } = report;
    let noun = noun(report.circuit.level());
    let size = report.circuit.members().len();
    let is_recovered = whole.faithfulness.mean.to_bits() == whole.recovered.mean.to_bits();
    view.text(format!(
        "{size} {noun}{}. In every figure, each other {noun} is patched with {source}, and ± is a standard error over prompts.\n\
         The ratio is circuit / model, and recovered is (circuit − none) / (model − none). Faithfulness here means {}.",
        if size == 1 { "" } else { "s" },
        if is_recovered { "recovered" } else { "the ratio" },
    ));

    let unseen = report.unseen().map(|unseen| ("unseen", unseen));
    let sets: Vec<_> = [("all", *whole)].into_iter().chain(unseen).collect();
    let means = |of: &Faithfulness| [of.baseline, of.metric, of.empty, of.ratio, of.recovered];
    let columns = ["prompts", "model", "circuit", "none", "ratio", "recovered"];
    let mut figures = (Figures::new().axis("prompts", sets.iter().map(|&(name, _)| name)))
        .value("count", sets.iter().map(|(_, set)| set.prompts))?;
    for (index, name) in columns[1..].iter().enumerate() {
        figures = add_means(figures, name, sets.iter().map(|(_, set)| Some(means(set)[index])))?;
    }
    let cell =
        |mean: Mean| if mean.mean.is_finite() { mean.to_string() } else { "undefined".into() };
    let rows = sets.iter().map(|(name, set)| {
        [format!("{name} ({})", set.prompts)].into_iter().chain(means(set).map(cell))
    });
    view.table_of(&figures, "", columns, rows);
    Ok(())
}

fn list_effects(view: &mut View, title: &str, level: Level, effects: &[Effect]) -> Result<()> {
    let figures = named(level, effects.iter().map(|effect| &effect.name))?;
    let figures = add_effects(figures, effects.iter())?;
    let row = |effect: &Effect| {
        let error = effect.error.map(|error| format!(" ± {error:.4}")).unwrap_or_default();
        let estimate = effect.estimate.map_or("none".into(), |estimate| format!("{estimate:+.4}"));
        [effect.name.clone(), format!("{:+.4}{error}", effect.exact), estimate]
    };
    view.table_of(&figures, title, [noun(level), "exact", "estimate"], effects.iter().map(row));
    Ok(())
}

/// The curve, completeness and necessity.
fn show_judgement(
    view: &mut View,
    report: &CircuitReport,
    Judgement { curve, completeness, necessity, .. }: &Judgement,
) -> Result<()> {
    let prompts = if report.unseen().is_some() { "unseen prompts" } else { "all prompts" };

    let sizes = Figures::new().axis("size", curve.iter().map(|point| point.size));
    let sizes = add_means(sizes, "circuit", curve.iter().map(|point| Some(point.faithfulness)))?;
    let sizes = add_means(sizes, "random", curve.iter().map(|point| Some(point.random)))?;
    view.lines(format!("Faithfulness against size, on {prompts}"), &sizes, &["circuit", "random"])?;
    view.add_figures(sizes);

    let knocked_out = (0..completeness.len()).map(|draw| match draw {
        0 => "every member".to_owned(),
        draw => format!("random half {draw}"),
    });
    let gaps = Figures::new().axis("knocked_out", knocked_out.clone());
    let gaps = add_means(gaps, "gap", completeness.iter().copied().map(Some))?;
    let rows = knocked_out.zip(completeness).map(|(name, gap)| [name, gap.to_string()]);
    let columns = ["knocked out of both", "model − circuit"];
    view.table_of(&gaps, format!("Completeness, on {prompts}"), columns, rows);

    // A necessity is a loss. The table turns it round, so that it has the sign of every other change.
    let names: Vec<_> = report.circuit.members().map(|(name, _)| name).collect();
    let change = |index| necessity.get(index).map(|loss: &Mean| (0.0 - loss.mean, loss.error));
    let changes = || (0..names.len()).map(change);
    let figures = named(report.circuit.level(), names.iter())?
        .value("change", changes().map(|change| Some(change?.0)))?
        .value("change_error", changes().map(|change| Some(change?.1)))?;
    let rows = names.iter().zip(changes()).map(|(name, change)| {
        let text = match change {
            Some((change, error)) if error.is_finite() => format!("{change:+.3} ± {error:.3}"),
            Some((change, _)) => format!("{change:+.3}"),
            None => "not measured".into(),
        };
        [name.clone(), text]
    });
    let columns = [noun(report.circuit.level()), "circuit without it − circuit"];
    view.table_of(&figures, format!("Necessity, on {prompts}"), columns, rows);
    Ok(())
}

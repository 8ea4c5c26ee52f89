//! What `discover` and `judge` share: a circuit's files, figures and sections.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{
    Experiment, Measurements,
    analysis::circuit::{Circuit, Faithfulness, Judgement, Judging, Level, Mean},
};
use serde_json::{Value, json};

use crate::{
    args::{TaskArgs, With, counted, dotted, name},
    view::{Chart, Section, View},
};

#[derive(clap::Args)]
pub struct Files {
    /// Write the circuit file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write the EAP-IG library's graph JSON
    #[arg(long, value_name = "FILE")]
    eap: Option<PathBuf>,
    /// Write the graph for Graphviz
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
}

impl Files {
    pub fn write(&self, circuit: &Circuit) -> Result<()> {
        // First, since it cannot hold every circuit.
        self.eap.as_ref().map(|path| circuit.save_eap(path)).transpose()?;
        self.out.as_ref().map(|path| circuit.save(path)).transpose()?;
        self.dot
            .as_ref()
            .map(|path| residuum::files::write(path, circuit.to_dot().as_bytes()))
            .transpose()?;
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Effort {
    /// How many members, from the first, have their necessity measured
    #[arg(long, value_name = "N", default_value_t = Judging::default().members)]
    members: usize,
    /// Random halves that are knocked out, and random circuits at each size
    #[arg(long, value_name = "N", default_value_t = Judging::default().draws)]
    draws: usize,
    /// Chooses whatever is random
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl Effort {
    pub fn judging(&self) -> Judging {
        let mut judging = Judging::default();
        (judging.members, judging.draws, judging.seed) = (self.members, self.draws, self.seed);
        judging
    }
}

/// Each prompt's metric under the model and the circuit, if that was asked for.
pub fn per_prompt(
    circuit: &Circuit,
    experiment: &Experiment,
    task: &TaskArgs,
) -> residuum::Result<Option<Measurements>> {
    task.per_prompt.then(|| circuit.measure(experiment)).transpose()
}

pub fn json(
    circuit: &Circuit,
    with: With,
    whole: &Faithfulness,
    each: Option<&Measurements>,
    seconds: f64,
) -> Value {
    let (names, scores): (Vec<_>, Vec<_>) = circuit.members().unzip();
    json!({
        "per_prompt": each.map(|own| json!({"baseline": own.baseline.per_prompt, "metric": own.cells[0].per_prompt})),
        "heads": circuit.heads().into_iter().map(dotted).collect::<Vec<_>>(),
        "edges": (circuit.level() == Level::Edges).then_some(names),
        "scores": scores,
        "ablation": name(with),
        "faithfulness": whole.faithfulness.mean,
        "whole": whole,
        "seconds": seconds,
    })
}

fn with_error(figure: &Mean) -> String {
    let error = figure.error.is_finite().then(|| format!(" ± {:.3}", figure.error));
    format!("{:.3}{}", figure.mean, error.unwrap_or_default())
}

/// `figures` are on several sets of prompts. A `judgement` comes with the name of its own set.
pub fn show(
    view: &mut View,
    circuit: &Circuit,
    with: With,
    figures: &[(&str, &Faithfulness)],
    judgement: Option<(&str, &Judgement)>,
) {
    let (size, with) = (circuit.members().len(), name(with));
    let kind = if circuit.level() == Level::Heads { "head" } else { "edge" };
    let is_ratio = figures[0].1.faithfulness.mean != figures[0].1.recovered.mean;
    let share = if is_ratio { "circuit / model" } else { "(circuit − none) / (model − none)" };
    let size = counted(size, kind);
    view.text(format!(
        "{size}. In every figure, each other {kind} is patched with {with}.\nFaithfulness is {share}, and ± is a standard error over prompts."
    ));
    let rows = figures.iter().map(|(name, own)| {
        let all = [&own.baseline, &own.metric, &own.empty, &own.faithfulness];
        let [model, kept, none, share] = all.map(with_error);
        [format!("{name} ({})", own.prompts), model, kept, none, share]
    });
    view.table("", ["prompts", "model", "circuit", "none", "faithfulness"], rows);
    let mut members: Vec<_> = circuit.members().collect();
    if let Some((_, judgement)) = judgement.filter(|_| members.iter().all(|own| own.1 == 0.0)) {
        members.iter_mut().zip(&judgement.necessity).for_each(|(own, gap)| own.1 = -gap.mean);
    }
    view.add(Section::Graph { members });

    let Some((prompts, judgement)) = judgement else {
        let rows = circuit.members().map(|(name, score)| [name, format!("{score:+.4}")]);
        return view.table("Members", [kind, "score: the change when patched"], rows);
    };
    let curve = &judgement.curve;
    view.add(Section::Chart(Chart {
        title: format!("Faithfulness against size, on {prompts}"),
        axis: ("size", curve.iter().map(|point| point.size as f64).collect()),
        series: vec![
            ("circuit", curve.iter().map(|point| point.faithfulness.mean).collect()),
            ("random", curve.iter().map(|point| point.random.mean).collect()),
        ],
        bars: false,
    }));
    let rows = judgement.completeness.iter().enumerate().map(|(draw, gap)| {
        [
            if draw == 0 { "every member".into() } else { format!("random half {draw}") },
            with_error(gap),
        ]
    });
    view.table(
        format!("Completeness, on {prompts}"),
        ["knocked out of both", "model − circuit"],
        rows,
    );
    let rows = circuit.members().enumerate().map(|(index, (name, _))| {
        [name, judgement.necessity.get(index).map(with_error).unwrap_or_default()]
    });
    view.table(format!("Necessity, on {prompts}"), [kind, "circuit − circuit without it"], rows);
}

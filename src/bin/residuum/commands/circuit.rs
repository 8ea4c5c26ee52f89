//! What `discover` and `judge` share: a circuit's files, figures and sections.

use std::path::PathBuf;

use anyhow::Result;
use residuum::analysis::circuit::{Circuit, Faithfulness, Judgement, Judging, Level, Mean};
use serde_json::{Value, json};

use crate::{
    args::{With, dotted, name},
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
        self.out.as_ref().map(|path| circuit.save(path)).transpose()?;
        self.dot
            .as_ref()
            .map(|path| residuum::files::write(path, circuit.to_dot().as_bytes()))
            .transpose()?;
        self.eap.as_ref().map(|path| circuit.save_eap(path)).transpose()?;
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

pub fn json(circuit: &Circuit, with: With, whole: &Faithfulness, seconds: f64) -> Value {
    let (names, scores): (Vec<_>, Vec<_>) = circuit.members().unzip();
    json!({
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
    format!("{:.3} ± {:.3}", figure.mean, figure.error)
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
    let (kind, share) = match circuit.level() {
        Level::Heads => ("head", "circuit / model"),
        _ => ("edge", "(circuit − none) / (model − none)"),
    };
    view.text(format!(
        "{size} {kind}s. In every figure, each other {kind} is patched with {with}.\nFaithfulness is {share}, and ± is a standard error over prompts."
    ));
    let rows = figures.iter().map(|(name, own)| {
        let all = [&own.baseline, &own.metric, &own.empty, &own.faithfulness];
        let [model, kept, none, share] = all.map(with_error);
        [format!("{name} ({})", own.prompts), model, kept, none, share]
    });
    view.table("", ["prompts", "model", "circuit", "none", "faithfulness"], rows);
    view.add(Section::Graph { members: circuit.members().collect() });

    let Some((prompts, judgement)) = judgement else {
        let rows = circuit.members().map(|(name, score)| [name, format!("{score:+.4}")]);
        return view.table("Members", [kind, "change when patched"], rows);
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

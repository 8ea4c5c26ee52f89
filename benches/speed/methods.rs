//! The backward pass and the methods on it, each beside what it is held to.

use criterion::{BenchmarkGroup, measurement::WallTime};
use residuum::{
    At, Example, Experiment, Metric, SiteKind,
    analysis::{
        Receivers,
        circuit::{Goal, Level, Search, discover, rank},
        paths,
    },
};

use crate::setup::{Lazy, pairs, prompt};

/// Forward and then back to the embedding. Less `forward` at that length, it is the backward pass.
pub fn gradient(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    for len in [14, 128] {
        group.bench_function(len.to_string(), |b| {
            let example = Example::new(prompt(model, len, 0)).answer([0]).foil([1]);
            b.iter(|| {
                model
                    .gradients(&example, &Metric::LogitDiff, &[], &[SiteKind::Embed.at(0)])
                    .unwrap()
            });
        });
    }
}

/// On the pairs of `sweep/heads`.
pub fn circuits(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    type Job = fn(&Experiment) -> residuum::Result<()>;
    let jobs: [(&str, Job); 3] = [
        ("paths-to-logits", |own| paths(own, &Receivers::Logits, &At::All).map(drop)),
        ("eap", |own| rank(own, Level::Edges, 1).map(drop)),
        ("discover-26-heads", |own| {
            discover(own, &Search::new(Level::Heads, Goal::Size(26))).map(drop)
        }),
    ];
    for (name, job) in jobs {
        group.bench_function(name, |b| {
            let task = pairs(model, 8, 1..10);
            b.iter(|| job(&Experiment::new(model, &task)).unwrap());
        });
    }
    group.bench_function("forward-passes", |b| {
        let task = pairs(model, 8, 1..10);
        b.iter(|| model.run_all(task.iter().map(|pair| residuum::Run::new(&pair.clean))).unwrap());
    });
}

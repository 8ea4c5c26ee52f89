//! The backward pass and the methods on it, each beside what it is held to.

use residuum::{
    At, Example, Experiment, Metric, SiteKind,
    analysis::{
        Receivers,
        circuit::{Goal, Level, Search, discover, rank},
        paths,
    },
};

use crate::{
    group::{Group, Work},
    setup::{Lazy, pairs, prompt},
};

/// Forward and then back to the embedding. Less `forward` at that length, it is the backward pass.
pub fn gradient(group: &mut Group, model: &Lazy) {
    for len in [14, 128, 1024] {
        group.time(len, || {
            let example = Example::new(prompt(model, len, 0)).answer([0]).foil([1]);
            let sites = [SiteKind::Embed.at(0)];
            let call = move || model.gradients(&example, &Metric::LogitDiff, &[], &sites).unwrap();
            (Work::of(len, "tokens"), call)
        });
    }
}

/// On the pairs of `sweep/heads`.
pub fn circuits(group: &mut Group, model: &Lazy) {
    type Job = fn(&Experiment) -> residuum::Result<()>;
    let jobs: [(&str, Job); 3] = [
        ("paths-to-logits", |own| paths(own, &Receivers::Logits, &At::All).map(drop)),
        ("eap", |own| rank(own, Level::Edges, 1).map(drop)),
        ("discover-26-heads", |own| {
            discover(own, &Search::new(Level::Heads, Goal::Size(26))).map(drop)
        }),
    ];
    for (name, job) in jobs {
        group.time(name, || {
            let task = pairs(model, 8, 1..10);
            (Work::default(), move || job(&Experiment::new(model, &task)).unwrap())
        });
    }
    group.time("forward-passes", || {
        let task = pairs(model, 8, 1..10);
        (Work::default(), move || {
            model.run_all(task.iter().map(|pair| residuum::Run::new(&pair.clean))).unwrap()
        })
    });
}

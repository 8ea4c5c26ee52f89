//! Whole passes: forward, attention alone, generation, one intervention, and sweeps.

use std::{
    cell::LazyCell,
    time::{Duration, Instant},
};

use criterion::{BenchmarkGroup, Throughput, measurement::WallTime};
use residuum::{
    At, Experiment, Fast, Intervention, Logits, Run, Sampling, SiteKind, experiments::GridLayout,
};

use crate::setup::{Lazy, back_ends, pairs, prompt};

/// A full pass with the last position's logits. An element is a token.
pub fn forward(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    for (len, isa) in [14, 128, 1024]
        .into_iter()
        .flat_map(|len| back_ends().into_iter().map(move |k| (len, k.isa())))
    {
        group.throughput(Throughput::Elements(len as u64)).bench_function(
            format!("{len}/{isa}"),
            |b| {
                let (model, tokens) = (model.with_isa(isa).unwrap(), prompt(model, len, 0));
                b.iter(|| model.logits(&tokens).unwrap());
            },
        );
    }
}

/// One layer's attention for every query, with no projection. An element is a query and a key.
pub fn attention(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    let (len, trace) = (1024, LazyCell::new(|| model.trace(&prompt(model, 1024, 0)).unwrap()));
    for isa in back_ends().iter().map(|kernels| kernels.isa()) {
        group.throughput(Throughput::Elements(len * (len + 1) / 2)).bench_function(
            format!("{len}/{isa}"),
            |b| {
                let halve = Intervention::custom(SiteKind::Q.at(0), |_, query| {
                    query.iter_mut().for_each(|x| *x *= 0.5)
                });
                let run =
                    Run::resume(&trace).with(halve).read(SiteKind::Z.at(0)).logits(Logits::None);
                let model = model.with_isa(isa).unwrap();
                b.iter(|| model.run(run.clone()).unwrap());
            },
        );
    }
}

/// One token, with 15 to 46 before it.
pub fn generate(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    for isa in back_ends().iter().map(|kernels| kernels.isa()) {
        group.throughput(Throughput::Elements(1)).bench_function(format!("token/{isa}"), |b| {
            let model = &model.with_isa(isa).unwrap();
            b.iter_custom(|wanted| {
                let (mut done, mut spent) = (0, Duration::ZERO);
                for seed in 0.. {
                    let count = 1 + (wanted - done).min(32) as usize;
                    let mut tokens = model
                        .generate(&prompt(model, 14, seed), count, &[], Sampling::greedy())
                        .unwrap();
                    tokens.next();
                    let start = Instant::now();
                    done += tokens.count() as u64;
                    spent += start.elapsed();
                    if done == wanted {
                        break;
                    }
                }
                spent
            });
        });
    }
}

/// Zeroing one head at one of 128 positions, beside a full pass. Depths are twelfths of the layers.
pub fn intervention(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    let trace = LazyCell::new(|| model.trace(&prompt(model, 128, 0)).unwrap());
    group.bench_function("full", |b| {
        let tokens = trace.tokens();
        b.iter(|| model.logits(tokens).unwrap());
    });
    for (depth, position) in
        [0, 3, 6, 9, 11].into_iter().flat_map(|depth| [0, 32, 64, 96, 127].map(|at| (depth, at)))
    {
        group.bench_function(format!("depth-{depth}/position-{position}"), |b| {
            let site = SiteKind::Z.at(depth * model.dims().layers / 12);
            let run = Run::resume(&trace).with(Intervention::zero(site).head(0).at([position]));
            b.iter(|| model.run(run.clone()).unwrap());
        });
    }
}

/// Every head, patched from prompts that differ from the second token or only at the tenth. Under
/// `Fast` the gradients and the checks are included, and rounding the weights is not, since the model
/// keeps them. How much is skipped depends on the weights, so time that on a trained model.
pub fn sweep(group: &mut BenchmarkGroup<WallTime>, model: &Lazy, is_fast: bool) {
    for (name, count, differs, at) in [
        ("heads", 8, 1..10, Some(At::All)),
        ("heads-swap", 8, 9..10, Some(At::All)),
        ("heads-last", 8, 1..10, Some(At::last())),
        ("heads-each", 1, 1..10, None),
    ] {
        group.bench_function(name, |b| {
            let task = pairs(model, count, differs.clone());
            let experiment = Experiment::new(model, &task);
            let cells = experiment
                .grid(
                    &GridLayout::sites(SiteKind::Z)
                        .at(at.clone().map_or(residuum::experiments::Columns::Each, Into::into)),
                )
                .unwrap()
                .cells;
            b.iter(|| match is_fast {
                true => experiment.clone().fast(&Fast::new()).measure(&cells).unwrap(),
                false => experiment.measure(&cells).unwrap(),
            });
        });
    }
}

/// One pass of skipping over `heads`, in `f32` and unchecked, from computing nearly every row to none.
pub fn skipping(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    for threshold in [1e-5, 1e-4, 1e-3, f64::INFINITY] {
        group.bench_function(format!("heads/{threshold:e}"), |b| {
            let task = pairs(model, 8, 1..10);
            let fast = Fast::new().at_threshold(threshold);
            let experiment = Experiment::new(model, &task).fast(&fast);
            b.iter(|| experiment.sweep(SiteKind::Z, &At::All).unwrap());
        });
    }
}

/// The exact sweep of `heads`, on 1, 2, 4 and so on up to all the pool's threads.
pub fn threads(group: &mut BenchmarkGroup<WallTime>, model: &Lazy) {
    let most = rayon::current_num_threads();
    for threads in (0..).map(|power| 1 << power).take_while(|&threads| threads < most).chain([most])
    {
        group.bench_function(format!("heads/{threads}"), |b| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let task = pairs(model, 8, 1..10);
            let experiment = Experiment::new(model, &task);
            b.iter(|| pool.install(|| experiment.sweep(SiteKind::Z, &At::All).unwrap()));
        });
    }
}

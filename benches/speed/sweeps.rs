//! One intervention, and sweeps.

use std::{cell::LazyCell, ops::Range};

use residuum::{
    At, Example, Experiment, Fast, Intervention, Metric, Model, Run, SiteKind,
    experiments::{Columns, GridLayout},
};

use crate::{
    group::{Group, Work},
    setup::{Lazy, is_named, pairs, prompt, smaller_pools},
};

/// A name, the number of pairs, the positions at which they differ, and where a head is patched.
type Workload = (&'static str, u64, Range<usize>, Columns);

/// The first is the quickest.
fn workloads() -> [Workload; 4] {
    [
        ("heads-last", 8, 1..10, At::last().into()),
        ("heads", 8, 1..10, At::All.into()),
        ("heads-swap", 8, 9..10, At::All.into()),
        ("heads-each", 1, 1..10, Columns::Each),
    ]
}

/// A patch of every head, exactly or under some settings of `Fast`. A run is one cell on one pair.
fn sweep(
    model: &Model,
    (_, count, differs, at): Workload,
    fast: Option<fn() -> Fast>,
) -> (Work, impl FnMut() + Send) {
    let task = pairs(model, count, differs);
    let experiment = Experiment::new(model, &task);
    let cells = experiment.grid(&GridLayout::sites(SiteKind::Z).at(at)).unwrap().cells;
    // A pass that skips nothing counts its multiplications, which leave out the pairs' own traces.
    let flop = fast.is_none().then(|| {
        let counting = Fast::new().at_threshold(0.0);
        experiment.fast(&counting).measure(&cells).unwrap();
        2.0 * counting.report().multiplications
    });
    (Work { flop, ..Work::of(cells.len() * task.len(), "runs") }, move || {
        let experiment = Experiment::new(model, &task);
        match fast {
            Some(settings) => experiment.fast(&settings()).measure(&cells).unwrap(),
            None => experiment.measure(&cells).unwrap(),
        };
    })
}

pub fn exact(group: &mut Group, model: &Lazy) {
    for workload in workloads().into_iter().take(if is_named("sweep") { usize::MAX } else { 2 }) {
        group.time(workload.0, || sweep(model, workload, None));
    }
}

/// The gradients and the checks are included, and rounding the weights is not, since the model keeps
/// them. How much is skipped depends on the weights, so time this on a trained model.
pub fn fast(group: &mut Group, model: &Lazy) {
    for workload in workloads() {
        group.time(workload.0, || sweep(model, workload, Some(Fast::new)));
    }
}

/// The exact sweep of `heads`, on fewer threads.
pub fn by_threads(group: &mut Group, model: &Lazy) {
    for pool in smaller_pools().filter(|_| is_named("threads")) {
        let [_, heads, ..] = workloads();
        group.time(format!("heads/{}", pool.current_num_threads()), || {
            let (work, mut call) = sweep(model, heads, None);
            (work, move || pool.install(&mut call))
        });
    }
}

/// One pass of skipping over `heads`, in `f32` and unchecked, from computing nearly every row to none.
pub fn skipping(group: &mut Group, model: &Lazy) {
    for threshold in [1e-5, 1e-4, 1e-3, f64::INFINITY] {
        group.time(format!("heads/{threshold:e}"), || {
            let (task, fast) = (pairs(model, 8, 1..10), Fast::new().at_threshold(threshold));
            (Work::default(), move || {
                Experiment::new(model, &task).fast(&fast).sweep(SiteKind::Z, &At::All).unwrap()
            })
        });
    }
}

/// A sweep of a second model's matrices, beside the full pass that each would otherwise take. Both
/// measure the divergence on two prompts of 64 tokens, at the last token or at all of them.
pub fn weights(group: &mut Group, model: &Lazy, other: &Lazy) {
    for (at, metric) in [("last", Metric::Kl), ("all", Metric::KlAt(At::All))] {
        let task = || [0, 1].map(|seed| Example::new(prompt(model, 64, seed)));
        group.time(format!("{at}/full-pass"), || {
            let (task, other): (_, &Model) = (task(), other);
            let scorers = task.each_ref().map(|one| metric.scorers(model, one).unwrap().remove(0));
            (Work::of(1, "tensors"), move || {
                other.score_all(task.iter().map(Run::of).zip(&scorers)).unwrap()
            })
        });
        for (name, is_fast) in [("exact", false), ("fast", true)] {
            group.time(format!("{at}/{name}"), || {
                let (task, metric, [model, other]) =
                    (task(), metric.clone(), [&***model, &***other]);
                let cells =
                    Experiment::new(model, &task).grid(&GridLayout::weights()).unwrap().cells;
                (Work::of(cells.len(), "tensors"), move || {
                    let (exact, fast) = (Experiment::new(model, &task), Fast::new());
                    let exact = exact.other(other).metric(metric.clone());
                    if is_fast { exact.fast(&fast) } else { exact }.measure(&cells).unwrap()
                })
            });
        }
    }
}

/// Zeroing one head at one of 128 positions, beside a full pass. Depths are twelfths of the layers.
pub fn intervention(group: &mut Group, model: &Lazy) {
    let trace = LazyCell::new(|| model.trace(&prompt(model, 128, 0)).unwrap());
    group.time("full", || {
        let tokens = trace.tokens();
        (Work::default(), || model.logits(tokens).unwrap())
    });
    for (depth, position) in
        [0, 3, 6, 9, 11].into_iter().flat_map(|depth| [0, 32, 64, 96, 127].map(|at| (depth, at)))
    {
        group.time(format!("depth-{depth}/position-{position}"), || {
            let site = SiteKind::Z.at(depth * model.dims().layers / 12);
            let run = Run::resume(&trace).with(Intervention::zero(site).head(0).at([position]));
            (Work::default(), move || model.run(run.clone()).unwrap())
        });
    }
}

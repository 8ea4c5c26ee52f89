//! How fast this machine is, and how much of that the kernels and the engine use.
//!
//! Nothing here needs a network: the model is random, in GPT-2 small's shapes. To time a real one,
//! set `RESIDUUM_BENCH_MODEL` to its folder or id. `RAYON_NUM_THREADS` sets the threads.

#[path = "../../tests/common/mod.rs"]
mod common;

mod engine;
#[cfg(feature = "analysis")]
mod graphs;
mod int8;
mod kernels;
mod machine;
mod matmul;
#[cfg(feature = "analysis")]
mod methods;
mod setup;

use std::time::Duration;

use criterion::{BenchmarkGroup, Criterion, SamplingMode, measurement::WallTime};
use residuum::kernels::Isa;

use crate::setup::Lazy;

/// The groups that share one model.
fn on_a_model(criterion: &mut Criterion) {
    let model = setup::model();
    type Bench = fn(&mut BenchmarkGroup<WallTime>, &Lazy);
    let groups: &[(&str, Bench)] = &[
        ("forward", engine::forward),
        ("attention", engine::attention),
        ("generate", engine::generate),
        ("intervention", engine::intervention),
        ("sweep", |group, model| engine::sweep(group, model, false)),
        ("sweep-fast", |group, model| engine::sweep(group, model, true)),
        ("skipping", engine::skipping),
        ("threads", engine::threads),
        #[cfg(feature = "analysis")]
        ("gradient", methods::gradient),
        #[cfg(feature = "analysis")]
        ("circuits", methods::circuits),
        #[cfg(feature = "analysis")]
        ("graph", graphs::graphs),
    ];
    for &(name, bench) in groups {
        bench(criterion.benchmark_group(name).sampling_mode(SamplingMode::Flat), &model);
    }
}

fn main() {
    eprintln!(
        "{}; {} threads; widest back end {}",
        residuum::BUILD,
        rayon::current_num_threads(),
        Isa::best()
    );
    // On a thread of the pool, from where the engine calls the kernels.
    rayon::scope(|_| {
        let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300));
        let mut criterion = brief.measurement_time(Duration::from_secs(1)).configure_from_args();
        for bench in [machine::bench, matmul::bench, int8::bench, kernels::bench, on_a_model] {
            bench(&mut criterion);
        }
        criterion.final_summary();
    });
}

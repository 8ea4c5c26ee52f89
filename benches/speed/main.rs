//! How fast this machine is, and how much of that the kernels and the engine use.
//!
//! Nothing here needs a network: the models are random, in the shapes of GPT-2 small and of
//! SmolLM2-135M. `docs/performance.md` lists the groups, and the variables that change a run.

#[path = "../../tests/common/mod.rs"]
mod common;

#[cfg(feature = "analysis")]
mod graphs;
mod group;
mod host;
mod int8;
mod kernels;
mod machine;
mod matmul;
#[cfg(feature = "analysis")]
mod methods;
mod passes;
mod setup;
mod summary;
mod sweeps;

use std::time::Duration;

use criterion::Criterion;

use crate::{common::Spec, group::Group, setup::is_named};

fn run_groups(criterion: &mut Criterion, rows: &mut Vec<group::Row>) {
    let mut run = |name, is_wanted, bench: &dyn Fn(&mut Group)| {
        if is_wanted {
            bench(&mut Group::new(criterion, name, rows));
        }
    };
    run("machine", true, &machine::bench);
    run("matmul", true, &matmul::bench);
    run("int8", true, &int8::bench);
    run("rows", true, &kernels::rows);
    run("attention", true, &kernels::attention);

    let (gpt2, llama) = (setup::model(Spec::gpt2_small()), setup::model(setup::llama()));
    run("forward", true, &|group| passes::forward(group, &gpt2));
    run("generate", true, &|group| passes::generate(group, &gpt2));
    run("llama", true, &|group| passes::sequences(group, &llama));
    run("sweep", true, &|group| sweeps::exact(group, &gpt2));
    run("threads", true, &|group| {
        passes::by_threads(group, &llama);
        sweeps::by_threads(group, &gpt2);
    });

    // Together these would take many minutes, so each runs only if the filter names it.
    type Bench = fn(&mut Group, &setup::Lazy);
    let slow: &[(&str, Bench)] = &[
        ("intervention", sweeps::intervention),
        ("sweep-fast", sweeps::fast),
        ("skipping", sweeps::skipping),
        #[cfg(feature = "analysis")]
        ("gradient", methods::gradient),
        #[cfg(feature = "analysis")]
        ("circuits", methods::circuits),
        #[cfg(feature = "analysis")]
        ("graph", graphs::graphs),
    ];
    let other = setup::other(setup::llama());
    run("weights", is_named("weights"), &|group| sweeps::weights(group, &llama, &other));
    for &(name, bench) in slow {
        run(name, is_named(name), &|group| bench(group, &gpt2));
    }
}

fn main() {
    let mut rows = Vec::new();
    // On a thread of the pool, from where the engine calls the kernels.
    rayon::scope(|_| {
        let brief = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300));
        let mut criterion = brief.measurement_time(Duration::from_secs(1)).configure_from_args();
        run_groups(&mut criterion, &mut rows);
        criterion.final_summary();
    });
    summary::print_and_save(&rows);
}

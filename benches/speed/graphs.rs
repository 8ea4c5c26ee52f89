//! Attribution graphs of 11 tokens, with their ablations.

use residuum::{
    Model, SiteKind,
    analysis::{
        graph::{Settings, attribute},
        sae::Transcoders,
    },
};

use crate::{
    group::{Group, Work},
    setup::{Lazy, prompt, timed},
};

#[path = "../../tests/common/stand_ins.rs"]
mod stand_ins;

pub fn graphs(group: &mut Group, model: &Lazy) {
    // Under `cargo test` the graphs are small.
    let [neurons, features] = if timed() { [1000, 3000] } else { [32, 32] };
    group.time("neurons", || {
        let (tokens, settings) = (prompt(model, 11, 0), Settings::default().max_features(neurons));
        (Work::default(), move || attribute(model, &tokens, None, &settings, &|_, _| ()).unwrap())
    });
    let folder = tempfile::tempdir().unwrap();
    group.time("transcoders", || {
        let (tokens, settings) = (prompt(model, 11, 0), Settings::default());
        stand_ins::write(model, threshold_for(model, &tokens, features), folder.path());
        let transcoders = Transcoders::load(folder.path(), model, |_, _, _| ()).unwrap();
        (Work::default(), move || {
            attribute(model, &tokens, Some(&transcoders), &settings, &|_, _| ()).unwrap()
        })
    });
}

/// The threshold above which so many stand-ins are active.
fn threshold_for(model: &Model, tokens: &[u32], active: usize) -> f32 {
    let trace = model.trace(tokens).unwrap();
    let tables =
        (0..model.dims().layers).map(|layer| trace.activations(SiteKind::MlpPre.at(layer)));
    let mut values: Vec<f32> =
        tables.flat_map(|table| table.unwrap().rows().skip(1).flatten().copied()).collect();
    *values.select_nth_unstable_by(active, |a, b| b.total_cmp(a)).1
}

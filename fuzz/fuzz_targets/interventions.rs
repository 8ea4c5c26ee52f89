//! Random interventions on a random model: a resumed pass has the bits of a full one.
#![no_main]

use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::{Config, RngSeed, TestRunner},
};
use residuum::{Logits, Run};
use residuum_fuzz::common::{
    EVERY_FAMILY,
    strategies::{changes, models, pick, prompts},
};

/// Each part of a case has a seed of its own, so that a mutation changes one and keeps the rest.
fn draw<S: Strategy>(strategy: S, seed: u16) -> S::Value {
    let config = Config { rng_seed: RngSeed::Fixed(seed.into()), ..Config::default() };
    strategy.new_tree(&mut TestRunner::new(config)).unwrap().current()
}

libfuzzer_sys::fuzz_target!(|input: (u8, [u16; 3], Vec<u16>)| {
    let (family, [model, prompt, site], seeds) = input;
    let model =
        draw(models(&EVERY_FAMILY[usize::from(family) % EVERY_FAMILY.len()]), model).model();
    let [trace, donor] = draw(prompts(), prompt).traced_by(&model);
    let several = |&seed: &u16| draw(changes(), seed).fitted_to(&donor);
    let changes: Vec<_> = seeds.iter().take(4).flat_map(several).collect();
    let edits = || changes.iter().map(|change| change.intervention(&donor));

    // Reading every site leaves the full pass nothing to skip.
    let full = Run::new(trace.tokens()).with_all(edits()).read_all(model.all_sites());
    let full = model.run(full).unwrap();
    let site = draw(pick(), site).of(&model.all_sites());
    let resumed = Run::resume(&trace).with_all(edits());
    let both = model.run_all([resumed.clone(), resumed.read(site).logits(Logits::None)]).unwrap();
    assert_eq!(both[0].logits(), full.logits(), "{changes:?}");
    assert_eq!(both[1].activations(site), full.activations(site), "{site} under {changes:?}");
});

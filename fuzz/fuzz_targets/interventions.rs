//! Random interventions on a random model: a resumed pass has the bits of a full one.
#![no_main]

use residuum::{Logits, Run};
use residuum_fuzz::{
    changes::Change,
    common::{FAMILIES, Random, Spec},
};

libfuzzer_sys::fuzz_target!(|input: (u16, u8, u8, Vec<u16>)| {
    let (model, len, shared, seeds) = input;
    let mut random = Random::new(model.into());
    let model = Spec::random(random.pick(&FAMILIES), &mut random).model();
    let (len, vocab) = (1 + usize::from(len % 36), model.dims().vocab);
    let (tokens, shared) = (random.tokens(len, vocab), usize::from(shared) % (len + 1));
    let other = [&tokens[..shared], &random.tokens(len - shared, vocab)].concat();
    let (trace, donor) = (model.trace(&tokens).unwrap(), model.trace(&other).unwrap());
    let several = |&seed: &u16| Change::several(&donor, &mut Random::new(seed.into()));
    let changes: Vec<_> = seeds.iter().take(4).flat_map(several).collect();
    let edits = || changes.iter().map(|change| change.intervention(&donor));

    // Reading every site leaves the full pass nothing to skip.
    let full = model.run(Run::new(&tokens).with_all(edits()).read_all(model.sites())).unwrap();
    let site = random.pick(&model.sites());
    let resumed = Run::resume(&trace).with_all(edits());
    let both = model.run_all([resumed.clone(), resumed.read(site).logits(Logits::None)]).unwrap();
    assert_eq!(both[0].logits(), full.logits());
    assert_eq!(both[1].activations(site), full.activations(site));
});

//! Sequences have the bits of a full pass, however they are appended to, cut, forked and batched.

use std::sync::Mutex;

use proptest::collection::vec;
use residuum::{At, Intervention, Logits, Run, SiteKind::*, Target};

use crate::common::{
    Random, Spec, assert_mentions,
    changes::Action,
    refusal,
    strategies::{changes, for_any_model, pick},
};

#[test]
fn every_position_has_the_bits_of_a_full_pass_whatever_the_batch() {
    let steps = vec((pick(), pick(), pick()), 1..=5);
    for_any_model((changes(), pick(), steps), |model, trace, donor, (changes, site, steps)| {
        let (tokens, other_tokens) = (trace.tokens(), donor.tokens());
        let len = tokens.len();
        let mut changes = changes.fitted_to(donor);
        // A vector for each key would need the final length, which a sequence does not know.
        changes.retain(|change| {
            !change.site.kind().has_keys()
                || matches!(change.action, Action::Zero | Action::Closure)
        });
        // Negative positions would count from the end of the first step.
        for position in changes.iter_mut().filter_map(|own| own.positions.as_mut()).flatten() {
            *position = position.rem_euclid(len.cast_signed());
        }
        let interventions = || changes.iter().map(|change| change.intervention(donor));
        let site = site.of(&model.all_sites());
        let full = |tokens: &[u32], changes: Vec<Intervention>| {
            model.run(Run::new(tokens).with_all(changes).read(site).logits(Logits::All)).unwrap()
        };
        let expected = [full(tokens, interventions().collect()), full(other_tokens, Vec::new())];

        let mut sequences = [model.sequence(), model.sequence()];
        interventions().for_each(|intervention| sequences[0].intervene(intervention));
        for (own_end, other_end, cut) in steps {
            // Each goes down a wrong road first, in a fork or itself, which must leave no mark.
            if !sequences[0].is_empty() && sequences[0].len() < len {
                let before = sequences[0].len();
                sequences[0].fork().append(&[1]).unwrap();
                sequences[0].append(&[2]).unwrap();
                sequences[0].truncate(before);
            }
            let starts =
                [sequences[0].len().min(len - 1), cut.below(sequences[1].len() + 1).min(len - 1)];
            let new = [(0, own_end), (1, other_end)].map(|(which, end)| {
                sequences[which].truncate(starts[which]);
                starts[which]..starts[which] + 1 + end.below(len - starts[which])
            });
            let lists = [&tokens[new[0].clone()], &other_tokens[new[1].clone()]];
            let outputs = model.step(&mut sequences, &lists, &[site]).unwrap();
            for ((found, expected), new) in outputs.iter().zip(&expected).zip(new) {
                assert_eq!(found.logits().as_slice(), &expected.logits()[new.end - 1]);
                assert_eq!(found.reads()[0].positions(), new.len());
                // A step's scores and weights have fewer keys than the full pass's.
                let parts = if site.kind().has_keys() { model.dims().heads } else { 1 };
                for (found, position) in found.reads()[0].rows().zip(new) {
                    let expected = &expected.reads()[0][position];
                    let expected = expected.chunks(expected.len() / parts);
                    for (found, expected) in found.chunks(found.len() / parts).zip(expected) {
                        assert_eq!(found, &expected[..found.len()], "{site} at {position}");
                    }
                }
            }
        }
    });
}

#[test]
fn a_long_text_has_the_bits_of_a_full_pass_across_pages_and_windows() {
    for family in ["gpt2", "qwen3", "gemma2"] {
        let (model, tokens) = (Spec::tiny(family).model(), Random::new(1).tokens(300, 45));
        let mut sequence = model.sequence();
        for end in [15, 16, 17, 130, 131, 256, 299, 300] {
            let output = sequence.append(&tokens[sequence.len()..end]).unwrap();
            assert_eq!(output.logits().as_slice(), model.logits(&tokens[..end]).unwrap());
        }
    }
}

#[test]
fn a_sequence_takes_the_memory_of_its_keys_and_values_and_a_fork_takes_none() {
    let model = Spec { d_head: 64, ..Spec::tiny("llama") }.model().with_memory(1 << 30);
    let mut sequence = model.sequence();
    sequence.append(&[1; 160]).unwrap();
    let exact = 160 * model.dims().layers * 2 * model.dims().kv_heads * 64 * size_of::<f32>();
    assert!((exact..exact + exact / 50).contains(&sequence.bytes()));

    let (free, fork) = (model.free_memory(), sequence.fork());
    assert_eq!(model.free_memory(), free);
    drop((sequence, fork));
    assert!(model.free_memory() >= free + exact);
}

#[test]
fn a_closure_sees_each_position_once_and_in_order() {
    let (model, seen) = (Spec::tiny("llama").model(), &Mutex::new(Vec::new()));
    let tokens = Random::new(2).tokens(200, 45);
    let mut sequence = model.sequence();
    let mut total = 0.0;
    sequence.on_each(ResidPre.at(1), move |position, row| {
        seen.lock().unwrap().push(position);
        total += 0.01;
        row[0] += total;
    });
    sequence.append(&tokens[..150]).unwrap();
    sequence.append(&tokens[150..151]).unwrap();
    let found = sequence.append(&tokens[151..]).unwrap();
    assert!(seen.lock().unwrap().iter().copied().eq(0..200));

    let running = |at: usize, row: &mut [f32]| row[0] += (0..=at).fold(0.0, |sum, _| sum + 0.01);
    let full = model.run(Run::new(&tokens).with(Intervention::custom(ResidPre.at(1), running)));
    assert_eq!(found.logits(), full.unwrap().logits());
    sequence.stop_intervening();
    sequence.append(&[3]).unwrap();
    assert_eq!(seen.lock().unwrap().len(), 200);
}

#[test]
fn a_closure_at_a_pattern_may_do_parallel_work_and_has_a_fixed_order() {
    use rayon::prelude::*;

    let (model, tokens) = (Spec::tiny("llama").model(), Random::new(2).tokens(60, 45));
    let order_on = |threads| {
        let (mut seen, mut sequence) = (Vec::new(), model.sequence());
        sequence.on_each(Pattern.at(1), |position, _| {
            (0..64).into_par_iter().for_each(|_| std::thread::yield_now());
            seen.push(position);
        });
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| model.step(&mut vec![sequence; 3], &[&tokens[..]; 3], &[]).unwrap());
        seen
    };
    assert_eq!(order_on(16), order_on(1));
}

#[test]
fn a_closures_panic_leaves_its_sequence_as_it_was() {
    let model = Spec::tiny("llama").model();
    let mut sequence = model.sequence();
    sequence.append(&[1, 2]).unwrap();
    sequence.on_each(ResidPre.at(2), |_, _| panic!("on purpose"));
    let append = std::panic::AssertUnwindSafe(|| drop(sequence.append(&[3, 4])));
    assert!(std::panic::catch_unwind(append).is_err());
    sequence.stop_intervening();
    assert_eq!(
        sequence.append(&[5]).unwrap().logits().as_slice(),
        model.logits(&[1, 2, 5]).unwrap()
    );
}

#[test]
fn a_standing_change_applies_once_and_counts_from_the_prompts_end() {
    let model = Spec::tiny("gpt2").model();
    let (site, vector) = (ResidPre.at(1), Random::new(3).floats(48, 1.0));
    let steer = |at: At| Target::new(site).at(at).steer(&vector[..]);
    let steered = model.under([steer(At::last()), steer("generated".parse().unwrap())]).unwrap();
    let mut sequence = steered.sequence();
    sequence.append(&[5, 6, 7]).unwrap();
    sequence.append(&[8]).unwrap();
    let found = sequence.append(&[9, 10]).unwrap();
    let added = Intervention::add(site, &vector).at([2, 3, 4, 5]);
    assert_eq!(
        found.logits(),
        model.run(Run::new(&[5, 6, 7, 8, 9, 10]).with(added)).unwrap().logits()
    );
}

#[test]
fn a_step_that_is_refused_leaves_every_sequence_as_it_was() {
    let model = Spec { context: 8, ..Spec::tiny("llama") }.model();
    let mut sequences = [model.sequence(), model.sequence()];
    model.step(&mut sequences, &[&[1, 2], &[3]], &[]).unwrap();
    let mut refuse = |tokens: &[&[u32]]| refusal(model.step(&mut sequences, tokens, &[]));
    assert_mentions(&refuse(&[&[4]]), &["2 sequences"]);
    assert_mentions(&refuse(&[&[4], &[999]]), &["999"]);
    assert_mentions(&refuse(&[&[4], &[5; 8]]), &["context of 8"]);
    let stranger = Spec::tiny("llama").model().step(&mut sequences, &[&[4], &[5]], &[]);
    assert_mentions(&refusal(stranger), &["another model"]);

    let outputs = model.step(&mut sequences, &[&[4], &[]], &[]).unwrap();
    assert_eq!(outputs[0].logits().as_slice(), model.logits(&[1, 2, 4]).unwrap());
    assert_eq!((outputs[1].logits().positions(), sequences[1].tokens()), (0, &[3][..]));
}

#[test]
fn the_chat_example_steers_all_but_its_first_conversation() {
    let model = Spec::tiny("llama").model();
    let mut all = crate::chat::conversations(&model, &[5, 6]).unwrap();
    for turn in [&[7][..], &[8, 9]] {
        let prompt = [all[0].tokens(), turn].concat();
        let replies = crate::chat::answer(&model, &mut all, turn).unwrap();
        let plain = model.generate(&prompt, 16, &[], residuum::Sampling::greedy()).unwrap();
        assert_eq!(replies[0], plain.map(Result::unwrap).collect::<Vec<_>>());
    }
    let plain = model.logits(&[all[1].tokens(), &[3]].concat()).unwrap();
    assert_ne!(all[1].append(&[3]).unwrap().logits().as_slice(), plain);
}

#[test]
fn the_layer_example_has_the_same_bits_in_pieces() {
    crate::layer::main().unwrap();
}

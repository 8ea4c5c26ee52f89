//! Generation with the key-value cache.

use std::sync::Mutex;

use residuum::{Activations, Hook, Intervention, Model, Run, Sampling, SiteKind::*, top_tokens};

use crate::common::{Random, Spec, all_families};

fn generate(
    model: &Model,
    prompt: &[u32],
    count: usize,
    edits: &[Intervention],
    sampling: Sampling,
) -> Vec<u32> {
    model.generate(prompt, count, edits, sampling).unwrap().collect::<Result<_, _>>().unwrap()
}

#[test]
fn each_greedy_token_is_the_top_of_a_full_pass_under_the_same_interventions() {
    for family in all_families().filter(|&family| family != "toy") {
        let (model, mut random) = (Spec::tiny(family).model(), Random::new(5));
        let steer = Intervention::add(ResidPre.at(1), random.floats(48, 1.0));
        // So that the text does not settle on one token.
        let stir = Intervention::custom(MlpOut.at(0), |at, values| {
            values.copy_from_slice(&Random::new(at as u64).floats(48, 3.0))
        });
        let edits = |last| {
            [
                steer.clone(),
                stir.clone(),
                Intervention::zero(V.at(1)).head(0).at([last]),
                Intervention::zero(model.sites_of(Pattern).last().unwrap()).head(1),
            ]
        };
        let mut tokens = random.tokens(5, 45);
        for token in generate(&model, &tokens, 30, &edits(-1), Sampling::greedy()) {
            let full = model.run(Run::new(&tokens).with_all(edits(4))).unwrap();
            assert_eq!(token, top_tokens(full.logits().as_slice(), 1).unwrap()[0].0, "{family}");
            tokens.push(token);
        }
        assert_eq!(tokens.len(), 35);
    }
}

#[test]
fn samples_follow_the_tempered_and_truncated_distribution() {
    let model = Spec { layers: 0, vocab: 11, ..Spec::tiny("gpt2") }.model();
    let ranked = top_tokens(&model.logits(&[3]).unwrap(), 11).unwrap();
    let weights: Vec<f64> =
        ranked.iter().map(|(_, logit)| (f64::from(*logit) / 4.0).exp()).collect();
    // Just more than the first two of five have, so that the third is needed.
    let top_p = weights[..2].iter().sum::<f64>() / weights[..5].iter().sum::<f64>() + 0.01;
    for (top_k, top_p, kept) in [(99, 1.0, 11), (5, 1.0, 5), (5, top_p, 3)] {
        let draw = |seed| {
            generate(&model, &[3], 1, &[], Sampling::random(4.0, seed).top_k(top_k).top_p(top_p))[0]
        };
        let draws: Vec<u32> = (0..3000).map(draw).collect();
        for (rank, (token, _)) in ranked.iter().enumerate() {
            let expected =
                if rank < kept { weights[rank] / weights[..kept].iter().sum::<f64>() } else { 0.0 };
            let share = draws.iter().filter(|&drawn| drawn == token).count() as f64 / 3000.0;
            assert!(
                (share - expected).abs() <= 4.0 * (expected / 3000.0).sqrt(),
                "rank {rank}: {share} against {expected}"
            );
        }
    }
}

#[test]
fn generation_stops_after_an_end_of_text_token() {
    let mut checkpoint = Spec::tiny("llama").checkpoint();
    let free = generate(&checkpoint.load().unwrap(), &[1, 2], 20, &[], Sampling::random(3.0, 7));
    checkpoint.config["eos_token_id"] = serde_json::json!([999, free[4]]);
    let end = free.iter().position(|&token| token == free[4]).unwrap();
    assert_eq!(
        generate(&checkpoint.load().unwrap(), &[1, 2], 20, &[], Sampling::random(3.0, 7)),
        free[..=end]
    );
}

#[test]
fn the_stop_tokens_of_generation_config_take_the_place_of_the_configs() {
    let mut checkpoint = Spec::tiny("llama").checkpoint();
    let sample = |model: Model| generate(&model, &[1, 2], 20, &[], Sampling::random(3.0, 7));
    let free = sample(checkpoint.load().unwrap());
    let later = free.iter().position(|&token| token != free[0]).unwrap();
    checkpoint.config["eos_token_id"] = free[0].into();
    let folder = checkpoint.write();
    for (generation_config, length) in [
        (format!(r#"{{"eos_token_id": [999, {}]}}"#, free[later]), later + 1),
        (format!(r#"{{"eos_token_id": {}}}"#, free[later]), later + 1),
        // As in transformers, a file that names no stop token means that there is none.
        (r#"{"do_sample": true}"#.into(), 20),
        ("not JSON".into(), 1),
    ] {
        std::fs::write(folder.path().join("generation_config.json"), &generation_config).unwrap();
        let tokens = sample(Model::load(folder.path()).unwrap());
        assert_eq!(tokens, free[..length], "{generation_config}");
    }
}

#[test]
fn generations_in_a_batch_give_what_each_would_alone() {
    let mut checkpoint = Spec::tiny("mistral").checkpoint();
    checkpoint.config["eos_token_id"] = serde_json::json!([3, 4, 5]);
    let (model, mut random) = (checkpoint.load().unwrap(), Random::new(6));
    let (start, vector) = (random.tokens(40, 45), random.floats(48, 2.0));
    // They are more than one batch takes, begin alike, end at different steps, and differ in changes.
    let cases = Vec::from_iter((0..150).map(|seed| {
        let (shared, own) = (random.pick(&[0, 17, 40]), 1 + random.below(3));
        let prompt = [&start[..shared], &random.tokens(own, 45)].concat();
        let steer = Intervention::add(ResidPre.at(1), &vector);
        let edits =
            [vec![], vec![steer.clone()], vec![steer.clone().at([0])], vec![steer.at([-1])]];
        (prompt, random.below(12), edits[random.below(4)].clone(), Sampling::random(3.0, seed))
    }));
    let generations = cases
        .iter()
        .map(|(prompt, count, edits, sampling)| model.generate(prompt, *count, edits, *sampling));
    let mut done = 0;
    let found = model.generate_all(generations, &[], None, |now| done = now).unwrap();
    assert_eq!((found.len(), done), (cases.len(), cases.iter().map(|case| case.1).sum()));
    for ((prompt, count, edits, sampling), found) in cases.iter().zip(&found) {
        assert_eq!(found.tokens, generate(&model, prompt, *count, edits, *sampling));
    }
    assert!(cases.iter().zip(&found).any(|(case, found)| found.tokens.len() < case.1));
}

#[test]
fn a_closure_sees_a_common_start_in_each_generation() {
    let (model, rows) = (Spec::tiny("llama").model(), Mutex::new(0));
    let count = [Intervention::custom(MlpOut.at(0), |_, _| *rows.lock().unwrap() += 1)];
    let prompt = Random::new(7).tokens(50, 45);
    let samples =
        (0..4).map(|seed| model.generate(&prompt, 1, &count, Sampling::random(1.0, seed)));
    model.generate_all(samples, &[], None, |_| ()).unwrap();
    assert_eq!(*rows.lock().unwrap(), 4 * 50);
}

#[test]
fn a_hook_sees_the_prompts_and_then_one_position_and_reads_are_those_of_a_full_pass() {
    let (model, heights) = (Spec::tiny("gemma2").model(), Mutex::new(Vec::new()));
    let halve = |_, tables: &mut [Activations]| {
        heights.lock().unwrap().push([tables[0].positions(), tables[1].positions()]);
        tables.iter_mut().flat_map(Activations::as_mut_slice).for_each(|value| *value *= 0.5);
        Ok(())
    };
    let (hooked, reads) = ([MlpOut.at(0)], [Scores.at(1), Pattern.at(2), Final.at(0)]);
    let (cases, sampling) = ([(&[5, 6, 7][..], 3), (&[8], 1)], Sampling::random(1.0, 7));
    let generations = cases.map(|(prompt, count)| model.generate(prompt, count, &[], sampling));
    let hook = Some(Hook::new(&hooked, &halve));
    let found = model.generate_all(generations, &reads, hook, |_| ()).unwrap();
    assert_eq!(*heights.lock().unwrap(), [[3, 1], [1, 1], [1, 0], [1, 0]]);

    let halved = [Intervention::scale(hooked[0], 0.5)];
    for ((prompt, count), found) in cases.into_iter().zip(found) {
        assert_eq!(found.tokens, generate(&model, prompt, count, &halved, sampling));
        let text = [prompt, &found.tokens].concat();
        let full = model.run(Run::new(&text).with_all(halved.clone()).read_all(reads)).unwrap();
        assert_eq!(found.reads, full.reads());
    }
}

#[test]
fn a_hook_on_attention_does_not_repeat_a_closure_there() {
    let (model, sites) = (Spec::tiny("qwen3").model(), [Scores.at(0), Pattern.at(0)]);
    for (site, hooked) in
        sites.iter().flat_map(|&site| [0..1, 1..2, 0..2].map(|own| (site, &sites[own])))
    {
        let calls = Mutex::new(0);
        let halve = [Intervention::custom(site, |_, values| {
            *calls.lock().unwrap() += 1;
            values.iter_mut().for_each(|value| *value *= 0.5);
        })];
        let generate = |hook| {
            let generation = model.generate(&[1, 2, 3], 1, &halve, Sampling::greedy());
            model.generate_all([generation], &sites, hook, |_| ()).unwrap()
        };
        let found = generate(Some(Hook::new(hooked, &|_, _| Ok(()))));
        assert_eq!(*calls.lock().unwrap(), 4 * model.dims().heads, "{site} under {hooked:?}");
        assert_eq!(found, generate(None));
    }
}

#[test]
fn a_generation_that_has_ended_stands_still_in_a_batch() {
    let model = Spec { context: 4, ..Spec::tiny("llama") }.model();
    let begin = || model.generate(&[1, 2, 3], 2, &[], Sampling::greedy());
    let mut ended = begin().unwrap();
    let tokens: Vec<_> = ended.by_ref().map(Result::unwrap).collect();
    let found = model.generate_all([Ok(ended), begin()], &[], None, |_| ()).unwrap();
    assert_eq!([&found[0].tokens, &found[1].tokens], [&Vec::new(), &tokens]);
}

//! Logits and sweeps.

use residuum::{
    At, Experiment, Logits, Model, Run, SiteKind, Source,
    kernels::Kernels,
    reference::verify,
    text::{TaskFile, TaskOptions, Tokenizer},
    top_tokens,
};

use crate::{
    MODELS,
    common::{distance, ids, numbers, read_json},
    open,
};

/// Holds a model to the logits in its folder of `tests/reference`.
fn check_logits(model: &Model, tokenizer: &Tokenizer, id: &str, folder: &str, tolerance: f64) {
    for expected in read_json(format!("tests/reference/{folder}/logits.json")).as_array().unwrap() {
        let tokens = tokenizer.encode(expected["prompt"].as_str().unwrap(), false).unwrap();
        assert_eq!(tokens, ids(&expected["tokens"]));
        let output = model.run(Run::new(&tokens).logits(Logits::All)).unwrap();
        let sums: Vec<f64> =
            output.logits().rows().map(|row| Kernels::default().log_sum_exp(row)).collect();
        let mut errors = vec![distance(&sums, &numbers(&expected["logsumexp"]))];
        let last = output.logits().rows().next_back().unwrap();
        for top in expected["top"].as_array().unwrap() {
            errors.push(distance(
                &[last[top["id"].as_u64().unwrap() as usize]],
                &numbers(&top["logit"]),
            ));
        }
        let error = errors.into_iter().max_by(f64::total_cmp).unwrap();
        println!("{id}, logits of {} tokens: {error:.1e}", tokens.len());
        assert!(error < tolerance);
        assert_eq!(expected["top"][0]["id"], top_tokens(last, 1).unwrap()[0].0);
    }
}

/// Holds a model to the logits and sweeps in its folder of `tests/reference`.
fn check((id, folder, logit_tolerance, cell_tolerance): (&str, &str, f64, f64)) {
    let (model, tokenizer) = crate::open(id);
    check_logits(&model, &tokenizer, id, folder, logit_tolerance);
    let folder = std::path::Path::new("tests/reference").join(folder);
    let mut sweeps = 0;
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let ["sweep", site, with, at] = name.split('-').collect::<Vec<_>>()[..] else { continue };
        let file = TaskFile::read(if at == "each" {
            "tasks/bench-swap.jsonl"
        } else {
            "tasks/ioi-8.jsonl"
        })
        .unwrap();
        let task = file.tokenize(Some(&tokenizer), &TaskOptions::default()).unwrap().examples;
        let kinds = [
            ("head", SiteKind::Z),
            ("attn", SiteKind::AttnOut),
            ("mlp", SiteKind::MlpOut),
            ("resid", SiteKind::ResidPre),
        ];
        let sources = [
            ("zero", Source::Zero),
            ("mean", Source::Mean),
            ("corrupt", Source::Corrupt),
            ("clean", Source::Clean),
        ];
        let kind = kinds.iter().find(|(name, _)| *name == site).unwrap().1;
        let experiment = Experiment::new(&model, &task)
            .source(sources.iter().find(|(name, _)| *name == with).unwrap().1);
        let sweep = if at == "each" {
            experiment.sweep_each(kind)
        } else {
            experiment.sweep(kind, &at.parse::<At>().unwrap())
        };
        let found = sweep.unwrap().measurements;
        let figures: Vec<f64> =
            [&found.baseline].into_iter().chain(&found.cells).map(|figure| figure.mean).collect();
        let expected = read_json(&path);
        let error = distance(
            &figures,
            &[numbers(&expected["baseline"]), numbers(&expected["metric"])].concat(),
        );
        println!("{id}, {name}: {error:.1e}");
        assert!(error < cell_tolerance);
        sweeps += 1;
    }
    assert!(sweeps >= 2);
}

#[test]
#[ignore = "downloads a model"]
fn gpt2_matches_the_reference_values() {
    check(MODELS[0]);
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_matches_the_reference_values() {
    check(MODELS[1]);
}

#[test]
#[ignore = "downloads a model"]
fn pythia_matches_the_reference_values() {
    check(MODELS[2]);
}

#[test]
#[ignore = "downloads a model"]
fn gpt_neo_matches_the_reference_values() {
    let id = "EleutherAI/gpt-neo-125m";
    let (model, tokenizer) = crate::open(id);
    check_logits(&model, &tokenizer, id, "gpt-neo-125m", 5e-4);
}

#[test]
#[ignore = "downloads a model"]
fn in_pythia_a_later_token_changes_no_earlier_logit() {
    let (model, tokenizer) = crate::open(MODELS[2].0);
    let [a, b] = [" to", " from"].map(|end| {
        let tokens = tokenizer
            .encode(&format!("When Mary and John went to the store, John gave a drink{end}"), false)
            .unwrap();
        model.run(Run::new(&tokens).logits(Logits::All)).unwrap()
    });
    assert!(a.logits().rows().rev().skip(1).eq(b.logits().rows().rev().skip(1)));
    assert_ne!(a.logits(), b.logits());
}

#[test]
#[ignore = "downloads a model"]
fn gpt2_is_closer_to_f64_than_pytorch_is() {
    let (model, _) = open("openai-community/gpt2");
    for prompt in read_json("tests/reference/gpt2/logits.json").as_array().unwrap() {
        let report = verify(&model, &ids(&prompt["tokens"])).unwrap();
        let (logits, sum) = (report.logit_error().unwrap(), report.residual_error.unwrap());
        println!("GPT-2 against the plain model: logits {logits:.1e}, residual sum {sum:.1e}");
        assert!(report.ok() && logits < 3.2e-4);
    }
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_is_sound_on_ids_that_are_no_text() {
    let (model, _) = open("HuggingFaceTB/SmolLM2-135M-Instruct");
    let report = verify(&model, &Vec::from_iter((100..).step_by(7).take(512))).unwrap();
    assert!(report.ok(), "{report}");
}

#[test]
#[cfg(feature = "cli")]
#[ignore = "downloads a model"]
fn steering_all_but_the_first_position_steers_each_new_token_as_in_transformers() {
    let flags = "generate --model distilbert/distilgpt2 -n 8 --layers 3 --site resid \
        --add tests/fixtures/wedding.json --at except:0 --json --prompt";
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_residuum"))
        .args(flags.split(' '))
        .arg("My favourite thing about the weekend is")
        .output();
    let result: serde_json::Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    assert_eq!(ids(&result["generated"]), [10614; 8]);
}

//! `logits`, `sweep`, `intervene`, `generate` and `verify`, and what holds for every command.

use std::{fs, process::Stdio};

use residuum::{At, Experiment, Intervention, Sampling, SiteKind, Source, Target, kernels::Isa};
use serde_json::{Value, json};

use crate::{
    Folder,
    common::{
        Checkpoint, Spec, Tensor, assert_mentions, distance, numbers, read_json, safetensors,
    },
    ids_task,
};

#[test]
fn logits_of_token_ids_need_no_tokenizer_and_are_the_same_on_every_back_end() {
    let folder = Folder(Checkpoint::tiny("qwen3").write());
    let expected = read_json("tests/reference/tiny/qwen3/expected.json");
    let line = format!(
        "logits --all --top 2 --tokens {}",
        expected["tokens"].to_string().trim_matches(['[', ']'])
    );
    let found = folder.json(&line);
    assert!(distance(&numbers(&found["logits"]), &numbers(&expected["logits"])) < 3e-5);
    assert_eq!((&found["tokens"], &found["top"][1]["token"]), (&expected["tokens"], &Value::Null));
    assert_eq!(
        found["top"][0]["logit"],
        found["logits"][20][found["top"][0]["id"].as_u64().unwrap() as usize]
    );
    for isa in Isa::ALL {
        let line = format!("{line} --isa {isa} --threads 3");
        if Isa::available().contains(isa) {
            let forced = folder.json(&line);
            assert_eq!(
                (&forced["isa"], &forced["logits"]),
                (&json!(isa.to_string()), &found["logits"])
            );
        } else {
            assert_mentions(&folder.run(&line, 2).1, &["lacks", &isa.to_string()]);
        }
    }
}

#[test]
fn bos_puts_exactly_one_token_first() {
    let folder = Folder::new();
    for (prompt, tokens) in [
        ("--tokens 5,6", json!([0, 5, 6])),
        ("--tokens 0,5", json!([0, 5])),
        ("--prompt a", json!([0, 7])),
    ] {
        assert_eq!(folder.json(&format!("logits --bos {prompt}"))["tokens"], tokens);
    }
}

#[test]
fn a_sweeps_json_holds_the_librarys_figures_to_the_bit() {
    let folder = Folder::new();
    let found = folder.json("sweep --task ids.jsonl --site v --with clean --at each --per-prompt");
    let expected = Experiment::new(&folder.model(), &ids_task())
        .source(Source::Clean)
        .sweep_each(SiteKind::V)
        .unwrap();
    assert_eq!(found["baseline"], expected.measurements.baseline.mean);
    assert_eq!(found["metric"][1][3][1], expected.get(&[1, 3, 1]).unwrap().mean);
    assert_eq!(found["per_prompt"]["metric"], json!([found["metric"]]));
    assert!(found["seconds"].as_f64().unwrap() > 0.0);
    assert!(
        folder.json("sweep --task task.jsonl --site mlp --at -1,1 --metric kl")["metric"][1]
            .is_f64()
    );
    assert_eq!(
        Folder::of(&Checkpoint::tiny("gpt2-zero-layer")).json("sweep --task task.jsonl")["metric"],
        json!([])
    );
}

#[test]
fn the_heat_map_has_colour_only_where_it_is_wanted() {
    let folder = Folder::new();
    let plain = folder.run("sweep --task task.jsonl", 0).0;
    assert_mentions(&plain, &["Baseline", "Largest: ", "8 cells"]);
    assert!(!plain.contains('\x1b'));
    let forced =
        folder.command("sweep --task task.jsonl").env("CLICOLOR_FORCE", "1").output().unwrap();
    assert_eq!(String::from_utf8(forced.stdout).unwrap().matches("\x1b[48;5;").count(), 8);
}

#[test]
fn intervene_changes_heads_layers_and_neurons_together() {
    let folder = Folder::new();
    folder.write("vector.json", format!("\u{feff}{:?}\r\n", [0.5; 12]));
    let (z, at) = (|layer| Target::new(SiteKind::Z.at(layer)), At::index(-2));
    for (flags, source, cell) in [
        ("--heads 0.1,_1.3", Source::Corrupt, vec![z(0).head(1), z(1).head(3)]),
        (
            "--layers 1 --neurons 0.87 --with zero",
            Source::Zero,
            vec![z(1), Target::new(SiteKind::MlpPost.at(0)).neuron(87)],
        ),
        (
            "--heads 0.2,0.2 --add vector.json --scale -4 --at -2",
            Source::Zero,
            vec![z(0).head(2).at(at).steer([-2.0; 12])],
        ),
    ] {
        let expected =
            Experiment::new(&folder.model(), &ids_task()).source(source).measure(&[cell]).unwrap();
        let found = folder.json(&format!("intervene --task ids.jsonl {flags}"));
        assert_eq!(
            (&found["metric"], &found["rows"]),
            (&json!(expected.cells[0].mean), &json!(expected.work.rows))
        );
        assert_ne!(found["metric"], found["baseline"]);
    }
}

#[test]
fn generate_follows_its_seed_and_its_interventions() {
    let (folder, line) = (Folder::new(), "generate --tokens 5,6 -n 12 --temperature 1.5 --seed 3");
    let (model, edits) = (folder.model(), [Intervention::zero(SiteKind::MlpOut.at(0))]);
    let expected: Vec<u32> = model
        .generate(&[5, 6], 12, &edits, Sampling::random(1.5, 3))
        .unwrap()
        .map(Result::unwrap)
        .collect();
    assert_eq!(folder.json(&format!("{line} --site mlp --layers 0"))["generated"], json!(expected));
    assert_ne!(folder.json(line)["generated"], json!(expected));
    // Patching the whole of the first stream is running the other prompt.
    let patched = folder.json("generate --prompt ab --corrupt cd --site resid --layers 0");
    assert_eq!(patched["generated"], folder.json("generate --prompt cd")["generated"]);
}

#[test]
fn generate_at_all_but_some_positions_changes_the_new_tokens_too() {
    let folder = Folder::new();
    let vector = crate::common::Random::new(1).floats(48, 30.0);
    folder.write("vector.json", json!(vector).to_string());
    let model = folder.model();
    let steered = |positions: &[isize]| {
        let steering = Intervention::add(SiteKind::ResidPre.at(1), &vector[..]);
        let steering = [steering.at(positions.iter().copied())];
        let tokens = model.generate(&[5, 6, 7], 4, &steering, Sampling::greedy()).unwrap();
        json!(tokens.map(Result::unwrap).collect::<Vec<_>>())
    };
    assert_ne!(steered(&[1, 2, 3, 4, 5]), steered(&[1, 2]));
    let line = "generate --tokens 5,6,7 -n 4 --layers 1 --site resid --add vector.json --at";
    for (at, positions) in [("except:0", &[1, 2, 3, 4, 5][..]), ("except:-1,4", &[0, 1, 3, 5])] {
        assert_eq!(folder.json(&format!("{line} {at}"))["generated"], steered(positions));
    }
    assert_mentions(&folder.run(&format!("{line} except:6"), 2).1, &["no position 6"]);
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let folder = Folder::new();
    folder.write("long.jsonl", r#"{"clean": "When", "answer": " Maryam", "foil": " John"}"#);
    folder
        .write("joined.jsonl", format!("{{\"clean\": [1]}}\n\u{feff}{{\"clean\": {:?}}}", [1; 65]));
    folder.write("escape.jsonl", r#"{"clean": "a", "corrupt": "b", "marks": {"\u001b[2J": 0}}"#);
    for (line, parts) in [
        ("logits --tokens 97", ["97", "vocabulary"]),
        ("logits --prompt=", ["no tokens", "64"]),
        ("sweep --task joined.jsonl", ["line 2", "65 tokens"]),
        ("sweep --task nowhere.jsonl", ["nowhere.jsonl", "No such file"]),
        ("sweep --task long.jsonl --with zero", ["line 1", "--metric logprob"]),
        ("sweep --task task.jsonl --site pattern --with mean", ["pattern", "no mean"]),
        ("sweep --task task.jsonl --loss-at 1", ["--loss-at", "--metric loss"]),
        ("sweep --task escape.jsonl --metric kl --at S", ["escape.jsonl, line 1", "no mark"]),
        ("intervene --task task.jsonl --heads 2.0", ["no layer 2", "2 layers"]),
        ("intervene --task task.jsonl --heads 9", ["--heads", "9.6"]),
        ("intervene --task task.jsonl", ["--heads", "--neurons"]),
        ("generate --prompt a -n 65", ["65", "64"]),
    ] {
        let (stdout, stderr) = folder.run(line, 2);
        assert_mentions(&stderr, &parts);
        assert!(stdout.is_empty() && !stderr.contains('\x1b'), "{line}");
    }
}

#[test]
fn a_prompt_that_ends_in_a_space_runs_with_a_warning() {
    let (stdout, stderr) = Folder::new().run("logits --prompt When_ --json", 0);
    assert_eq!(
        serde_json::from_str::<Value>(&stdout).unwrap()["tokens"].as_array().unwrap().len(),
        2
    );
    assert_mentions(&stderr, &["warning", "ends in a space"]);
}

#[test]
fn odd_tokens_are_shown_as_text() {
    // A line break, and the first byte of a three-byte character.
    assert_mentions(&Folder::new().run("logits --tokens 3,49", 0).0, &[r#""\n" "\xE6""#]);
}

#[test]
fn nan_in_the_weights_is_an_error_in_every_command() {
    let mut checkpoint = Checkpoint::tiny("gpt2-relu");
    checkpoint.edit("transformer.h.1.mlp.c_fc.weight", |weights| weights[7] = f32::NAN);
    let folder = Folder::of(&checkpoint);
    for line in [
        "logits --prompt a",
        "sweep --task ids.jsonl",
        "intervene --task ids.jsonl --layers 0",
        "generate --prompt a",
        "attribute --task ids.jsonl",
        "lens --prompt a",
        "paths --task ids.jsonl",
        "discover --task ids.jsonl --max-edges 4",
        "trace --prompt a_b --subject a",
        "neuron 1.7 --corpus text.txt",
        "bigram --corpus text.txt",
        "edit --neuron 0.0 --scale 2 --corpus text.txt",
        "probe --train pairs.csv --test pairs.csv --label attribute",
        "sae train --corpus text.txt --site blocks.1.hook_mlp_out --steps 2 --out sae",
    ] {
        assert_mentions(&folder.run(line, 2).1, &["NaN"]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_closed_pipe_is_quiet_and_a_full_disk_is_an_error() {
    let folder = Folder::new();
    for line in ["logits --tokens 1 --json", "sweep --task ids.jsonl", "generate --tokens 1"] {
        let closed = Stdio::from(std::io::pipe().unwrap().1);
        let output = folder.command(line).stdout(closed).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]), "{line}");
        let full = || fs::File::options().write(true).open("/dev/full").unwrap();
        let output = folder.command(line).stdout(full()).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["cannot write", "No space"]);
        assert_eq!(
            folder.command(line).stdout(full()).stderr(full()).status().unwrap().code(),
            Some(2)
        );
    }
}

#[test]
fn verify_exits_with_1_and_names_the_site_when_a_dump_is_wrong() {
    let mut checkpoint = Checkpoint::tiny("gpt2-relu");
    let dump = fs::read("tests/fixtures/dumps/gpt2-relu-f32.safetensors").unwrap();
    let (sound, line) = (Folder::of(&checkpoint), "verify --tokens 3,14,15,9,26");
    sound.write("dump", &dump);
    for json in [sound.json(line), sound.json(&format!("{line} --against dump"))] {
        assert_eq!((&json["ok"], &json["first_divergence"]), (&json!(true), &Value::Null));
        assert!(numbers(&json["max_logit_error"])[0] < 3e-5);
        assert!(numbers(&json["max_residual_error"])[0] < 3e-5);
    }
    checkpoint.config["activation_function"] = "gelu".into();
    let other = Folder::of(&checkpoint);
    other.write("dump", &dump);
    let (json, _) = other.run(&format!("{line} --against dump --json"), 1);
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["first_divergence"], "blocks.0.mlp.hook_post");
    assert_eq!(json["causes"], json!(["The activation is ReLU, not the exact GELU"]));
    let json = other.json(&format!("{line} --layers 1 --at last"));
    assert_eq!(json["sites"][0]["position"], 4);
    assert_mentions(json["sites"][0]["site"].as_str().unwrap(), &["blocks.1."]);
    assert_mentions(&other.run("verify --tokens 3,14 --against dump", 2).1, &["dump", "2 tokens"]);
}

#[test]
fn verify_exits_with_3_when_a_dump_is_too_weak() {
    let checkpoint = Spec::tiny("gpt2").checkpoint();
    let (folder, model) = (Folder::of(&checkpoint), checkpoint.load().unwrap());
    let line = "verify --tokens 3,14,15 --against dump";
    let logits = model.logits(&[3, 14, 15]).unwrap().as_slice().to_vec();
    let tensor =
        Tensor::new("F32", vec![logits.len() / model.dims().vocab, model.dims().vocab], logits);
    folder.write("dump", safetensors(&[("logits".to_string(), tensor)].into(), 1));
    assert_mentions(&folder.run(line, 0).0, &["would have shown"]);
    assert_mentions(
        &folder.run(&format!("{line} --precision bf16"), 3).0,
        &["Inconclusive", "Add"],
    );
}

#[test]
fn each_sample_is_what_its_seed_gives_alone() {
    let (folder, line) = (Folder::new(), "generate --tokens 5,6 -n 9 --temperature 1.5");
    let replies = &folder.json(&format!("{line} --seed 3 --samples 3"))["replies"];
    for sample in 0..3 {
        let alone = folder.json(&format!("{line} --seed {}", 3 + sample));
        assert_eq!(replies[sample]["generated"], alone["generated"]);
        assert_eq!(replies[sample]["sample"], sample);
    }
}

#[test]
fn a_sweep_of_weights_finds_the_one_tensor_in_which_a_second_model_differs() {
    let mut checkpoint = Checkpoint::tiny("gpt2-relu");
    let folder = Folder::of(&checkpoint);
    let name = checkpoint.tensors.keys().find(|name| name.ends_with("h.1.mlp.c_fc.weight"));
    checkpoint.edit(&name.unwrap().clone(), |weights| weights.reverse());
    fs::create_dir(folder.path("tuned")).unwrap();
    folder.write("tuned/config.json", checkpoint.config.to_string());
    folder.write("tuned/model.safetensors", safetensors(&checkpoint.tensors, 0));

    let on_text = "--other tuned --corpus text.txt --context 16 --max-tokens 70 --metric kl";
    let found = folder.json(&format!("sweep --site weights {on_text}"));
    assert_eq!(found["ticks"]["tensor"], json!(["q", "k", "v", "o", "up", "down"]));
    assert_eq!((&found["prompts"], &found["also_differs"]), (&json!(4), &json!([])));
    let cells = numbers(&found["metric"]);
    assert!(cells.iter().enumerate().all(|(cell, &kl)| (kl > 0.0) == (cell == 10)), "{cells:?}");
    folder.run(&format!("sweep --site weights {on_text} --shard 1/1 --out share.json"), 0);
    let merged = folder.json("merge share.json");
    assert_eq!([&merged["metric"], &merged["also_differs"]], [&found["metric"], &json!([])]);
    // That tensor's MLP is all that differs, so its output carries the whole difference.
    let by_layer = numbers(&folder.json(&format!("sweep --site mlp {on_text}"))["metric"]);
    assert_eq!(by_layer, [0.0, cells[10]]);

    for (line, expected) in [
        ("sweep --task ids.jsonl --site weights", "--other"),
        ("sweep --task ids.jsonl --with other", "--other"),
        ("sweep --task ids.jsonl --other tuned --with zero", "nothing here"),
        ("sweep --task ids.jsonl --other tuned --site weights --estimate", "only be measured"),
        ("sweep --corpus text.txt --other tuned", "--metric kl"),
        ("sweep --corpus text.txt --metric loss", "no corrupt prompts"),
        ("sweep --corpus text.txt --task ids.jsonl", "cannot be used with"),
    ] {
        assert_mentions(&folder.run(line, 2).1, &[expected]);
    }
}

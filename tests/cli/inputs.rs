//! Files and prompts as people really save and type them.

use std::fs;

use serde_json::json;

use crate::{Folder, common::assert_mentions};

#[test]
fn key_renames_the_columns_of_tasks_labels_facts_and_pairs() {
    let folder = Folder::new();
    folder.write(
        "theirs.csv",
        "Batch 2\na;b;yes;no\nWhen Mary and John went to;When Dan and John went to; Mary; John\n",
    );
    folder.write("names.csv", "name,next,line\nMary,to,a Mary\nJohn,and,a John\nDan,to,Dan\n");
    let task = "--task theirs.csv --key clean=a --key corrupt=b --key answer=yes --key foil=no";
    let pairs = "--pairs names.csv --key subject=name --key attribute=next";
    for (theirs, ours, key) in [
        (format!("sweep {task}"), "sweep --task task.jsonl", "metric"),
        (
            format!("heads {task} {pairs} --template When_{{}}"),
            "heads --task task.jsonl --pairs pairs.csv --template When_{}",
            "lookup",
        ),
        (
            "probe --train names.csv --test names.csv --key text=line --key label=next".into(),
            "probe --train pairs.csv --test pairs.csv --label attribute",
            "accuracy",
        ),
    ] {
        let expected = &folder.json(ours)[key];
        assert!(expected.is_array() && folder.json(&theirs)[key] == *expected, "{theirs}");
    }
    let without_corrupt = format!("sweep {}", task.replace(" --key corrupt=b", ""));
    assert_mentions(
        &folder.run(&without_corrupt, 2).1,
        &["`a`, `b`, `yes`, `no`", "--key corrupt="],
    );

    folder.write("facts.csv", "line,name,target\nWhen {},Mary,to\nWhen {},John,and\n");
    let edit = "edit --facts facts.csv --key prompt=line --key subject=name --corpus text.txt --cache cache --steps 1";
    assert_eq!(folder.json(edit)["facts"], 2);
    assert_eq!(folder.json(&format!("{edit} --records 1.."))["facts"], 1);
}

#[test]
fn bos_is_the_tokenizers_token_for_text_ids_and_corpora() {
    let folder = Folder::new();
    folder.write("tokenizer_config.json", r#"{"bos_token": "<unk>"}"#);
    assert_eq!(folder.model().bos_token(), Some(0));
    for prompt in ["--prompt a", "--prompt <unk>a", "--tokens 7", "--tokens 1,7"] {
        assert_eq!(
            folder.json(&format!("logits --bos {prompt}"))["tokens"],
            json!([1, 7]),
            "{prompt}"
        );
    }
    folder.write("one.jsonl", r#"{"clean": [1, 5, 6, 7], "answer": [1], "foil": [2]}"#);
    assert_eq!(
        folder.json("attribute --bos --task ids.jsonl")["total"],
        folder.json("attribute --task one.jsonl")["total"]
    );
    folder.json("activations --bos --corpus text.txt --sites hook_embed --out rows");
    let bytes = fs::read(folder.path("rows")).unwrap();
    let rows = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(rows.tensor("tokens").unwrap().data()[..4], 1i32.to_le_bytes());
}

#[test]
fn slips_run_as_typed_with_a_warning() {
    let folder = Folder::new();
    folder.write("prompts.txt", fs::read(folder.path("task.jsonl")).unwrap());
    folder.write("cased.csv", "subject,attribute\nMary,to\nJohn,To\n");
    for (line, warning) in [
        ("heads --pairs cased.csv --template When_{}", "differ only in case"),
        ("trace --prompt When_Mary_went --subject Mary --answer to", "did you mean \" to\""),
        ("logits --prompt When\u{a0}Mary", "no-break space"),
        ("activations --corpus prompts.txt --sites hook_embed --out b", "looks like JSON"),
        ("heads --pairs pairs.csv --template When\u{a0}{}", "no-break space"),
    ] {
        assert_mentions(&folder.run(line, 0).1, &["warning", warning]);
    }
    let careful = "trace --prompt When_Mary_went --subject Mary --answer _to";
    assert_eq!(folder.run(careful, 0).1, "");
    folder.write("tokenizer_config.json", "{");
    assert_mentions(&folder.run(careful, 2).1, &["error", "tokenizer_config.json"]);
}

#[test]
fn a_bad_argument_is_refused_before_the_weights_are_read() {
    let folder = Folder::new();
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    let edit = "edit --facts pairs.csv --corpus text.txt";
    let trace = "trace --prompt When_Mary --subject Mary";
    let probe = "probe --train pairs.csv --test pairs.csv --label attribute";
    for (command, flag) in [
        (edit, "--steps 1001"),
        (edit, "--reach 0"),
        (edit, "--caution nan"),
        (edit, "--records 5..5"),
        (edit, "--context 1"),
        (edit, "--key prompt"),
        (trace, "--samples 1001"),
        (trace, "--window 0"),
        (trace, "--noise inf"),
        (probe, "--steps 1001"),
        (probe, "--penalty 0"),
        ("heads --pairs pairs.csv", "--template a"),
        ("neuron --agreement --corpus text.txt", "--sample 0"),
        ("task ioi", "--count 200001"),
    ] {
        let name = flag.split(' ').next().unwrap();
        assert_mentions(
            &folder.run(&format!("{command} {flag}"), 2).1,
            &[&format!("error: {name}")],
        );
    }
}

#[test]
fn too_many_facts_are_refused_with_a_way_to_take_some() {
    let folder = Folder::new();
    folder.write(
        "many.csv",
        format!("prompt,subject,target\n{}", "When {},Mary,to\n".repeat(10_001)),
    );
    let refusal = folder.run("edit --facts many.csv --corpus text.txt", 2).1;
    assert_mentions(&refusal, &["10001 facts", "--records"]);
}

#[test]
fn an_edit_that_does_not_fit_the_model_is_refused_before_the_corpus_is_read() {
    let folder = Folder::new();
    folder.write("text.txt", b"\xff");
    let edit = "edit --subject Mary --target to --corpus text.txt --cache cache";
    let long_prompt = format!("--prompt {{}}{}", "_a".repeat(400));
    for (flags, cause) in [
        ("--prompt {}_went --layers 1", "from layer 1 on"),
        ("--prompt {}_went --layers 0,1", "one layer"),
        (&long_prompt, "context"),
    ] {
        assert_mentions(&folder.run(&format!("{edit} {flags}"), 2).1, &[cause]);
    }
}

#[test]
fn a_checkpoint_is_saved_offline_without_the_optional_files_that_are_not_cached() {
    let folder = Folder::new();
    let commit = "a".repeat(40);
    let cached = folder.path("hub/models--org--tiny");
    let snapshot = cached.join("snapshots").join(&commit);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir(cached.join("refs")).unwrap();
    fs::write(cached.join("refs/main"), commit).unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::copy(folder.path(name), snapshot.join(name)).unwrap();
    }
    for (line, out) in [
        ("edit --neuron 0.1 --scale 0", "edited"),
        ("bigram fit --corpus text.txt --rank 4 --epochs 1", "fitted"),
    ] {
        let mut command = Folder::bare();
        command.args(line.split(' ')).args(["--model", "org/tiny", "--out", out]);
        command.env("HF_HUB_CACHE", folder.path("hub")).current_dir(folder.path(""));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert!(folder.path(out).join("tokenizer.json").is_file());
        residuum::Model::load(folder.path(out)).unwrap();
    }
}

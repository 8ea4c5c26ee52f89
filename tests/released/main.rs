//! Files that a release wrote still open, with the same results. See `README.md`.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use common::{Spec, read_json};
use safetensors::SafeTensors;
use serde_json::Value;
use tempfile::TempDir;

/// A temporary folder with the tiny models, the inputs and the released files.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        copy_folder("tests/reference/tiny".as_ref(), root);
        copy_folder("tests/released/inputs".as_ref(), root);
        copy_folder("tests/released/files".as_ref(), &root.join("files"));
        fs::copy("tests/fixtures/tokenizer/tokenizer.json", root.join("gpt2-relu/tokenizer.json"))
            .unwrap();
        Self(folder)
    }

    /// Runs a command, whose words are split at spaces, and returns its JSON.
    fn run(&self, command: &str) -> Value {
        let output = Command::new(env!("CARGO_BIN_EXE_residuum"))
            .args(command.split_whitespace())
            .arg("--json")
            .env("HF_HUB_OFFLINE", "1")
            .current_dir(self.0.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// The tensors of a safetensors file by name, each as its type, shape and bytes.
    fn tensors(&self, name: &str) -> BTreeMap<String, (safetensors::Dtype, Vec<usize>, Vec<u8>)> {
        let bytes = self.read(name);
        let file = SafeTensors::deserialize(&bytes).unwrap();
        file.iter()
            .map(|(name, view)| {
                (name.to_owned(), (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
            })
            .collect()
    }

    /// One entry of a safetensors file's metadata.
    fn metadata(&self, name: &str, key: &str) -> Value {
        let (_, header) = SafeTensors::read_metadata(&self.read(name)).unwrap();
        serde_json::from_str(&header.metadata().as_ref().unwrap()[key]).unwrap()
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap() {
        let entry = entry.unwrap();
        let copy = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &copy);
        } else {
            fs::copy(entry.path(), copy).unwrap();
        }
    }
}

/// Asserts that `current` holds exactly the values of `released`. An object may have gained keys.
fn assert_holds(current: &Value, released: &Value, place: &str) {
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => {
            for (key, released) in released {
                let place = format!("{place}.{key}");
                let current = current.get(key).unwrap_or_else(|| panic!("{place} is gone"));
                // These describe the machine, the flags and the work done, and are no part of the result.
                if !["isa", "seconds", "rows", "settings"].contains(&key.as_str()) {
                    assert_holds(current, released, &place);
                }
            }
        }
        (Value::Array(current), Value::Array(released)) => {
            assert_eq!(current.len(), released.len(), "the length of {place}");
            for (index, (current, released)) in current.iter().zip(released).enumerate() {
                assert_holds(current, released, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(current, released, "{place}"),
    }
}

fn released_result(name: &str) -> Value {
    read_json(format!("tests/released/results/{name}.json"))
}

#[test]
fn every_released_file_gives_the_result_that_it_gave_then() {
    let folder = Folder::new();
    let commands = include_str!("commands.txt");
    assert_eq!(commands.lines().count(), fs::read_dir("tests/released/results").unwrap().count());
    for line in commands.lines() {
        let (_release, line) = line.split_once(' ').unwrap();
        let (name, command) = line.split_once(' ').unwrap();
        let (released, mut command) = (released_result(name), command.to_owned());
        // A curve's sizes are a setting, whose default was another then.
        if let Some(curve) = released["judgement"]["curve"].as_array() {
            let sizes = Vec::from_iter(curve.iter().map(|point| point["size"].to_string()));
            command += &format!(" --sizes {}", sizes.join(","));
        }
        assert_holds(&folder.run(&command), &released, name);
    }
}

#[test]
fn a_released_share_merges_with_one_that_is_computed_now() {
    let folder = Folder::new();
    let report = folder.run(
        "sweep --task task.jsonl --per-prompt --at 1,last --shard 1/2 --out new.json \
         --model gpt2-relu",
    );
    assert_eq!(report["computed"], true);
    let merged = folder.run("merge files/share-0.json new.json");
    assert_holds(&merged, &released_result("shares-merge"), "merged");
}

/// The first release took one mean over all positions, so its shares under that source are of another sweep.
#[test]
fn a_released_share_under_the_mean_never_joins_one_that_is_computed_now() {
    let folder = Folder::new();
    folder.run(
        "sweep --task task.jsonl --site resid --with mean --metric loss --loss-at except:last,name \
         --shard 0/1 --out new.json --model gpt2-relu",
    );
    let paths = ["files/share-loss.json", "new.json"].map(|name| folder.0.path().join(name));
    let refusal = residuum::analysis::shards::merge(&paths).unwrap_err();
    assert!(refusal.to_string().contains("not of the same sweep"), "{refusal}");
}

/// Only other tools read activations, so what must not change is what is written.
#[test]
fn activations_are_written_as_the_release_wrote_them() {
    let folder = Folder::new();
    folder.run(
        "activations --corpus text.txt --max-tokens 20 --context 12 \
         --sites blocks.0.attn.hook_z,blocks.1.hook_resid_post --out new --model gpt2-relu",
    );
    let released = "files/activations.safetensors";
    assert!(folder.tensors("new") == folder.tensors(released));
    let key = "residuum-activations";
    assert_eq!(folder.metadata("new", key), folder.metadata(released, key));
}

#[test]
fn a_training_that_the_release_left_half_done_ends_with_the_bits_of_its_whole_run() {
    let weights_after_resuming = |state: &[u8]| {
        let folder = Folder::new();
        fs::write(folder.0.path().join("new.partial"), state).unwrap();
        folder.run(
            "sae train --corpus text.txt --site blocks.1.hook_resid_pre -k 4 --features 16 \
             --steps 2000 --batch 16 --rate 0.01 --save-every 1100 --out new --model gpt2-relu",
        );
        folder.tensors("new/sae_weights.safetensors")
    };
    let folder = Folder::new();
    assert_eq!(folder.metadata("files/half-done.partial", "residuum")["step"], 1100);
    let whole_run = folder.tensors("files/sae/sae_weights.safetensors");
    let mut state = folder.read("files/half-done.partial");
    assert!(weights_after_resuming(&state) == whole_run);

    // A run that ignored the state and started anew would pass the check above, but not this one,
    // in which the first stored number has the other sign.
    let (header_len, _) = SafeTensors::read_metadata(&state).unwrap();
    state[size_of::<u64>() + header_len + 3] ^= 0x80;
    assert!(weights_after_resuming(&state) != whole_run);
}

/// Edits, shares and training states name their model by this hash, and refuse any other.
#[test]
fn the_weights_fingerprint_is_the_released_one_in_every_family() {
    let folder = Folder::new();
    for (model, fingerprint) in [
        ("gpt2-relu", "7252629db0b85e79d6fb78231b1aa5e4"),
        ("llama3-sharded", "d60ab87c5176b5ade44d54cdd38fa8a5"),
        ("mistral-window", "dd60dd77d1910d9348580d02d6f3bd30"),
        ("neox-parallel", "f48125f770c774a6794948f55e1a997e"),
        ("neox-sequential", "02a1ab259a8dc3b4950513cd588449c3"),
        ("qwen2", "531376f989f597719a8839bd82e5759a"),
        ("qwen3", "d28eb8db8549a4c24606e92cbb13669f"),
    ] {
        folder.run(&format!("edit --model {model} --neuron 0.1 --scale 3 --save {model}.edit"));
        let saved = folder.metadata(&format!("{model}.edit"), "residuum");
        assert_eq!(saved["model"], fingerprint, "{model}");
    }
}

#[test]
fn the_weights_fingerprint_is_the_released_one_for_every_activation_function() {
    let fingerprints = ["relu", "gelu", "gelu_new", "silu", "tanh"].map(|activation| {
        let folder = Folder(Spec { activation, ..Spec::tiny("llama") }.checkpoint().write());
        folder.run("edit --model . --neuron 0.1 --scale 3 --save edit");
        folder.metadata("edit", "residuum")["model"].as_str().unwrap().to_owned()
    });
    assert_eq!(
        fingerprints,
        [
            "0f72f9010e4239d4105fd54648e94bbe",
            "881a88db5ec63850b7c9d7dbdb1c3b13",
            "7ed930cc56bbcbc26cd6a08022be89b1",
            "8637beefc4ffe5a1958f45bde1a27233",
            "1220b904cc48f7623e09940ef1f6621f"
        ]
    );
}

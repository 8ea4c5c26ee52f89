//! The binary, as scripts and people use it.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod browser;
mod circuits;
mod defaults;
mod engine;
mod graphs;
mod inputs;
mod memories;
mod memory;
mod methods;
mod outputs;
mod pages;
mod questions;
mod requests;
mod results;
mod speed;
mod tools;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use common::Checkpoint;
use residuum::{Example, Model};
use serde_json::Value;

/// A folder with a tiny model, the test tokenizer and a task, in which commands run.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self::of(&Checkpoint::tiny("gpt2-relu"))
    }

    fn of(checkpoint: &Checkpoint) -> Self {
        let folder = Self(checkpoint.write());
        folder
            .write("tokenizer.json", fs::read("tests/fixtures/tokenizer/tokenizer.json").unwrap());
        folder.write("task.jsonl", r#"{"clean": "When Mary and John went to", "corrupt": "When Dan and John went to", "answer": " Mary", "foil": " John"}"#);
        folder.write(
            "ids.jsonl",
            r#"{"clean": [5, 6, 7], "corrupt": [5, 8, 7], "answer": [1], "foil": [2]}"#,
        );
        folder.write(
            "text.txt",
            "When Mary and John went to the park, Dan gave 12 keys to Mark.\n".repeat(9),
        );
        folder.write(
            "pairs.csv",
            "subject,attribute,text\nMary,to,a Mary\nJohn,and,a John\nDan,to,Dan\n",
        );
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn bare() -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_residuum"));
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Arguments are split at spaces, and `_` stands for a space within one that is no site.
    fn command(&self, line: &str) -> Command {
        let spaced =
            |word: &str| if word.contains("hook_") { word.into() } else { word.replace('_', " ") };
        let mut command = Self::bare();
        command.args(line.split(' ').map(spaced)).current_dir(self.0.path());
        if !["merge", "completions"].iter().any(|name| line.starts_with(name)) {
            command.args(["--model", "."]);
        }
        command
    }

    fn run(&self, line: &str, status: i32) -> (String, String) {
        let Output { status: found, stdout, stderr } = self.command(line).output().unwrap();
        let (stdout, stderr) =
            (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
        assert_eq!(found.code(), Some(status), "{line}: {stderr}");
        (stdout, stderr)
    }

    /// A command's result without its `settings`, so that the results of two command lines can be equal.
    fn json(&self, line: &str) -> Value {
        let mut json: Value =
            serde_json::from_str(&self.run(&format!("{line} --json"), 0).0).unwrap();
        json.as_object_mut().unwrap().remove("settings");
        json
    }

    fn model(&self) -> Model {
        Model::load(self.0.path()).unwrap()
    }
}

fn ids_task() -> [Example; 1] {
    [Example::new([5, 6, 7]).corrupt([5, 8, 7]).answer([1]).foil([2])]
}

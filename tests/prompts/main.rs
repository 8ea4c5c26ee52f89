//! Text as users give it: tokenizers, task files, chat templates, marks, facts and corpora.
#![cfg(feature = "text")]

#[path = "../common/mod.rs"]
mod common;

mod chat;
mod corpus;
#[cfg(feature = "analysis")]
mod facts;
mod task_files;
mod tasks;
mod tokenizer;

use std::fs;

use residuum::{
    Repo, Result,
    text::{Keys, Task, TaskFile, TaskOptions, Tokenizer},
};
use tempfile::TempDir;

/// A tokenizer that adds a beginning-of-text token, with a template that also writes one.
const CHAT: &str = "tests/fixtures/chat";
const BOS: u32 = 85;

fn load(model: impl AsRef<std::path::Path>) -> Tokenizer {
    Tokenizer::load(&Repo::open(model.as_ref().to_str().unwrap()).unwrap()).unwrap()
}

/// The test tokenizer in a folder, with some files added or replaced.
fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(format!("{CHAT}/{name}"), folder.path().join(name)).unwrap();
    }
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn task(name: &str, text: &str, options: &TaskOptions) -> Result<Task> {
    TaskFile::parse(text, name.as_ref(), &Keys::new())?.tokenize(Some(&load(CHAT)), options)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

//! The one rule of the readers: a key is honoured, known not to matter, or refused by name.
//!
//! The folders of `tests/fixtures/cases` are small, in the shape of published ones. The figures are
//! those of transformers, SAELens, sparsify and circuit-tracer.
#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;

mod adapters;
mod checkpoints;
mod dictionaries;
mod tokenizers;

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;
use tempfile::TempDir;

fn case(name: &str) -> PathBuf {
    Path::new("tests/fixtures/cases").join(name)
}

/// A copy of a folder's files, in which one JSON file has some settings added or replaced.
fn altered(folder: &Path, file: &str, settings: &Value) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let mut json = common::read_json(folder.join(file));
    lay_over(&mut json, settings);
    fs::write(copy.path().join(file), json.to_string()).unwrap();
    copy
}

fn lay_over(json: &mut Value, settings: &Value) {
    for (key, value) in settings.as_object().unwrap() {
        match json[key].is_object() && value.is_object() {
            true => lay_over(&mut json[key], value),
            false => json[key] = value.clone(),
        }
    }
}

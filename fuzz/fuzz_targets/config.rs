//! Any `config.json`, beside the weights of each tiny checkpoint.
#![no_main]

use std::{path::PathBuf, sync::LazyLock};

use residuum_fuzz::{common, load_and_run, write};

static FOLDERS: LazyLock<[PathBuf; 8]> = LazyLock::new(|| {
    common::TINY.map(|name| {
        let weights = common::safetensors(&common::Checkpoint::tiny(name).tensors, 0);
        write(&format!("{name}/model.safetensors"), &weights).with_file_name("")
    })
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [which, config @ ..] = input {
        let folder = &FOLDERS[usize::from(*which) % FOLDERS.len()];
        std::fs::write(folder.join("config.json"), config).unwrap();
        load_and_run(folder);
    }
});

//! Any safetensors file, and any shard index.
#![no_main]

use std::sync::LazyLock;

use residuum_fuzz::{common::Checkpoint, framed, load_and_run, write};

static FILES: LazyLock<(String, Vec<u8>)> = LazyLock::new(|| {
    let weights = std::fs::read("tests/reference/tiny/gpt2-zero-layer/model.safetensors");
    (Checkpoint::tiny("gpt2-zero-layer").config.to_string(), weights.unwrap())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (config, weights) = &*FILES;
    if input.contains(&0) {
        write("single/model.safetensors", &framed(input));
        load_and_run(write("single/config.json", config.as_bytes()).parent().unwrap());
    } else {
        write("sharded/model.safetensors.index.json", input);
        write("sharded/a", weights);
        load_and_run(write("sharded/config.json", config.as_bytes()).parent().unwrap());
    }
});

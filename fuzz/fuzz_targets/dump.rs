//! Any dump of activations. What is read can be verified.
#![no_main]

use std::sync::LazyLock;

use residuum::{
    Model,
    reference::{Dump, Precision, verify_against},
};
use residuum_fuzz::{common::Spec, framed, write};

static MODEL: LazyLock<Model> = LazyLock::new(|| {
    Spec {
        layers: 1,
        heads: 2,
        kv_heads: 2,
        d_head: 1,
        d_model: 2,
        d_mlp: 2,
        vocab: 2,
        ..Spec::tiny("gpt2")
    }
    .model()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(dump) = Dump::read(&MODEL, &[0, 1], write("dump", &framed(input))) {
        assert!(!verify_against(&dump, Precision::F32).unwrap().checks.is_empty());
    }
});

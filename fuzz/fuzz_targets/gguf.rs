//! Any GGUF file: as a model, as a tokenizer and as a control vector.
#![no_main]

use residuum::{
    Repo,
    text::{Tokenizer, read_vectors_by_layer},
};
use residuum_fuzz::{load_and_run, write};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let path = write("model.gguf", input);
    load_and_run(&path);
    let _ = read_vectors_by_layer(&path);
    if let Ok(tokenizer) = Tokenizer::load(&Repo::open(&path).unwrap()) {
        let _ = tokenizer.encode("When Mary went", false);
    }
});

//! Any file of plain text: as one prompt, as a task of lines, and as a corpus that is sampled.
#![no_main]

use std::sync::LazyLock;

use residuum::{
    Corpus, Repo,
    text::{TaskFile, TaskOptions, TextCorpus, Tokenizer, read_prompt},
};

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::load(&Repo::open("tests/fixtures/chat").unwrap()).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = residuum_fuzz::write("text.txt", bytes);
    let options = TaskOptions::default().chat(bytes.len().is_multiple_of(2)).mark("name", "Mary");
    if let Ok(example) = read_prompt(&path).and_then(|text| TOKENIZER.example(&text, &options)) {
        assert!(!example.clean[example.spans["name"].clone()].is_empty());
    }
    drop(TaskFile::read(&path).and_then(|file| file.tokenize(Some(&TOKENIZER), &options)));

    let corpus = TextCorpus::open(&path, &TOKENIZER, 8, None).unwrap().shuffled(bytes.len() as u64);
    match corpus.sequences().collect::<Result<Vec<_>, _>>() {
        Ok(sequences) => assert!(sequences.iter().all(|tokens| (2..=8).contains(&tokens.len()))),
        // A passage must never start or end inside a character.
        Err(error) => assert!(std::str::from_utf8(bytes).is_err(), "{error}"),
    }
});

//! What the fuzz targets share. Run them with `fuzz/run`, from the top of the repository.

#[path = "../../tests/common/mod.rs"]
pub mod common;

use std::{fs, path::PathBuf, sync::LazyLock};

use residuum::{Logits, Model, Run};

/// Writes a file into this process's scratch folder.
pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
    let path = FOLDER.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

/// Whatever loads must also run.
pub fn load_and_run(folder: &std::path::Path) {
    if let Ok(model) = Model::load(folder) {
        let tokens = vec![0; model.dims().context.min(3)];
        let output = model.run(Run::new(&tokens).logits(Logits::All)).unwrap();
        assert_eq!(output.logits().as_slice().len(), tokens.len() * model.dims().vocab);
    }
}

/// Gives most inputs the length prefix of a safetensors file, so that mutations reach past it:
/// the input is a header, a zero byte and the data.
pub fn framed(input: &[u8]) -> Vec<u8> {
    match input.iter().position(|&byte| byte == 0).filter(|_| input.starts_with(b"{")) {
        Some(end) => [&(end as u64).to_le_bytes(), &input[..end], &input[end + 1..]].concat(),
        None => input.into(),
    }
}

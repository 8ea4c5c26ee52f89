//! Before any work: each output can be written, and none is an input or another output.
//! Ctrl-C then leaves no part of one behind.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::{ArgMatches, Command};

/// The flags that name something to be written. Every other path is an input.
const OUTPUTS: [&str; 5] = ["html", "out", "save", "eap", "dot"];

pub fn check(mut command: &Command, mut matches: &ArgMatches) -> Result<()> {
    while let Some((name, inner)) = matches.subcommand() {
        (command, matches) = (command.find_subcommand(name).unwrap_or(command), inner);
    }
    let paths = matches.ids().map(clap::Id::as_str).flat_map(|flag| {
        let values = matches.try_get_many::<PathBuf>(flag).ok().flatten();
        values.into_iter().flatten().map(move |path| (flag, path))
    });
    let (outputs, inputs): (Vec<_>, Vec<_>) = paths.partition(|(flag, _)| OUTPUTS.contains(flag));
    let inputs: Vec<_> = inputs.iter().filter_map(|(_, path)| path.canonicalize().ok()).collect();
    let mut taken: Vec<(&str, PathBuf)> = Vec::new();
    for (flag, path) in outputs {
        let (real, shown) = (resolve(path)?, path.display());
        let own = command.get_arguments().find(|arg| arg.get_id() == flag);
        if own.and_then(|arg| arg.get_value_names()).is_some_and(|names| names == ["DIR"]) {
            residuum::files::check_new_folder(path)?;
        } else {
            ensure!(!real.exists() || real.is_file(), "--{flag} {shown} is not a regular file");
        }
        // A share is never written over anything, and a rerun must find it.
        let is_share = matches.ids().any(|id| id == "shard");
        ensure!(
            is_share || !(inputs.contains(&real) || is_part_of_a_model(path, &real, &inputs)),
            "--{flag} {shown} would overwrite an input; name another file"
        );
        let overlaps = |other: &PathBuf| real.starts_with(other) || other.starts_with(&real);
        if let Some((other, _)) = taken.iter().find(|(_, other)| overlaps(other)) {
            return Err(anyhow!("--{flag} and --{other} need separate places"));
        }
        taken.push((flag, real));
    }
    if !taken.is_empty() {
        let paths: Vec<_> = taken.into_iter().map(|(_, path)| path).collect();
        ctrlc::set_handler(move || {
            paths.iter().for_each(|path| residuum::files::abandon(path));
            std::process::exit(130);
        })?;
    }
    Ok(())
}

/// Whether a file is in the hub's cache, or may be one of those that an input folder is read from.
fn is_part_of_a_model(path: &Path, real: &Path, inputs: &[PathBuf]) -> bool {
    let cached = real.iter().any(|part| part.as_encoded_bytes().starts_with(b"models--"));
    let folder = path.parent().and_then(|own| resolve(own).ok());
    let stored = path.extension().is_some_and(|end| end == "json" || end == "safetensors");
    real.is_file() && (cached || stored && folder.is_some_and(|own| inputs.contains(&own)))
}

/// The real path of something that need not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = Path::new(".").join(path);
    let new = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let found = path.canonicalize().ok().or_else(new);
    found.ok_or_else(|| anyhow!("{} cannot be written: its folder does not exist", path.display()))
}

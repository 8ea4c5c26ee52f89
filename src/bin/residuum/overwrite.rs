//! Before any work: each output can be written, and none is an input or another output.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use clap::ArgMatches;

/// The flags that name something to be written. Every other path is an input.
const OUTPUTS: [&str; 5] = ["html", "out", "save", "eap", "dot"];

pub fn check(mut matches: &ArgMatches) -> Result<()> {
    while let Some((_, inner)) = matches.subcommand() {
        matches = inner;
    }
    let paths = matches.ids().map(clap::Id::as_str).flat_map(|flag| {
        let values = matches.try_get_many::<PathBuf>(flag).ok().flatten();
        values.into_iter().flatten().map(move |path| (flag, path))
    });
    let (outputs, inputs): (Vec<_>, Vec<_>) = paths.partition(|(flag, _)| OUTPUTS.contains(flag));
    let mut taken: Vec<_> = (inputs.into_iter())
        .filter_map(|(flag, path)| Some((flag, path.canonicalize().ok()?)))
        .collect();
    for (flag, path) in outputs {
        let (real, shown) = (resolve(path)?, path.display());
        ensure!(
            !real.exists() || real.is_file() || real.is_dir(),
            "--{flag} {shown} is not a regular file"
        );
        // A file in an input's folder, such as a model's, may be a part of that input.
        let inside = |folder: &Path| {
            real.is_file()
                && path.parent().and_then(|own| resolve(own).ok()).is_some_and(|own| own == folder)
                && real.extension().is_some_and(|end| end == "json" || end == "safetensors")
        };
        if let Some((other, _)) = taken.iter().find(|(_, known)| real == *known || inside(known)) {
            bail!("--{flag} {shown} would overwrite the file of --{other}; name another");
        }
        taken.push((flag, real));
    }
    Ok(())
}

/// The real path of something that need not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = Path::new(".").join(path);
    let new = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let found = path.canonicalize().ok().or_else(new);
    found.ok_or_else(|| anyhow!("{} cannot be written: its folder does not exist", path.display()))
}

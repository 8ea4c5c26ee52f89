//! Each input can be read, each output can be written, and no output is an input or another output.
//!
//! The checks go by the kinds of a request's parameters, so a new method has them at once.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use same_file::Handle;

use super::Command;
use crate::{
    Error, Result,
    error::ensure,
    files::{self, Claim},
    request::{Parameter, Setting, ValueKind, flag},
};

/// Every path of a call, with its parameter.
pub(super) struct Places<'a>(Vec<(&'a Parameter, &'a Path)>);

/// An output's flag, and its real path.
type Destination = (String, PathBuf);

impl<'a> Places<'a> {
    pub fn new(command: &'a Command, settings: &'a [Setting]) -> Self {
        let paths = settings
            .iter()
            .flat_map(|setting| setting.paths.iter().map(|path| (setting.name, &**path)));
        Self(paths.filter_map(|(name, path)| Some((command.parameter(name)?, path))).collect())
    }

    pub fn has_outputs(&self) -> bool {
        self.outputs().next().is_some()
    }

    fn outputs(&self) -> impl Iterator<Item = (&'a Parameter, &'a Path)> {
        let is_written = |(parameter, path): &(&Parameter, &Path)| {
            parameter.kind.is_output() && !(parameter.is_kept_if_there && path.is_file())
        };
        self.0.iter().copied().filter(is_written)
    }

    pub fn claim(&self) -> Result<Vec<Claim>> {
        self.check_inputs()?;
        let destinations = self.destinations()?;
        for (_, cache) in self.0.iter().filter(|(parameter, _)| parameter.kind == ValueKind::Cache)
        {
            check_cache(cache, &destinations)?;
        }
        let claim =
            |(flag, destination): &Destination| Claim::new(destination).map_err(of_flag(flag));
        destinations.iter().map(claim).collect()
    }

    fn check_inputs(&self) -> Result<()> {
        use ValueKind::*;
        for (parameter, path) in &self.0 {
            let is_built_in = parameter.kind == Records && path.to_string_lossy().starts_with('@');
            if matches!(parameter.kind, InputFile | Stored | Records | Corpus | Change)
                && !is_built_in
            {
                check_readable(path).map_err(Error::io(path))?;
            }
        }
        Ok(())
    }

    fn destinations(&self) -> Result<Vec<Destination>> {
        let mut destinations: Vec<Destination> = Vec::new();
        for (parameter, path) in self.outputs() {
            let (flag, shown) = (flag(parameter.name), path.display());
            let destination = match parameter.kind {
                ValueKind::OutputFolder => files::folder_destination(path),
                _ => files::file_destination(path),
            };
            let destination = destination.map_err(of_flag(&flag))?;
            let mut inputs = self.0.iter().filter(|(parameter, _)| !parameter.kind.is_output());
            ensure!(
                !inputs.any(|(_, input)| files_read_from(input).contains(&destination)),
                "{flag} {shown} would overwrite an input; name another file"
            );
            ensure!(
                !is_standard_output(&destination),
                "{flag} {shown} is where standard output goes; name another file"
            );
            for (other_flag, other) in &destinations {
                let overlaps = destination.starts_with(other) || other.starts_with(&destination);
                ensure!(!overlaps, "{flag} and {other_flag} need separate places");
            }
            destinations.push((flag, destination));
        }
        Ok(destinations)
    }
}

fn of_flag(flag: &str) -> impl FnOnce(Error) -> Error {
    move |error| Error::Input(format!("{flag} {error}"))
}

/// The cache is a folder that is made when it is first needed, with any folders above it.
fn check_cache(cache: &Path, destinations: &[Destination]) -> Result<()> {
    let cache = Path::new(".").join(cache);
    let existing = cache.ancestors().find(|folder| folder.exists()).unwrap_or(&cache);
    let real = existing.canonicalize().map_err(Error::io(existing))?;
    let real = real.join(cache.strip_prefix(existing).unwrap_or(&cache));
    for (flag, output) in destinations {
        ensure!(!real.starts_with(output), "--cache and {flag} need separate places");
    }
    // A cache that somebody else has filled may be read-only, and still hold all that is needed.
    let is_filled = cache.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    if is_filled { Ok(()) } else { files::check_writable(existing).map_err(of_flag("--cache")) }
}

fn check_readable(path: &Path) -> std::io::Result<()> {
    let metadata = path.metadata()?;
    if metadata.is_dir() {
        return Err(std::io::ErrorKind::IsADirectory.into());
    }
    // A named pipe is not opened, because closing it again would end its writer.
    if metadata.is_file() { File::open(path).map(drop) } else { Ok(()) }
}

/// The real paths behind an input: the file itself, or what a model's or an autoencoder's folder
/// may be read from.
fn files_read_from(input: &Path) -> Vec<PathBuf> {
    let Ok(entries) = input.read_dir() else { return input.canonicalize().into_iter().collect() };
    let paths = entries.flatten().map(|entry| entry.path());
    paths.filter(|path| may_be_read(path)).filter_map(|path| path.canonicalize().ok()).collect()
}

fn may_be_read(path: &Path) -> bool {
    const EXTENSIONS: [&str; 10] =
        ["json", "yaml", "safetensors", "gguf", "bin", "pth", "pt", "npz", "model", "jinja"];
    path.ends_with("merges.txt")
        || path.extension().is_some_and(|end| EXTENSIONS.iter().any(|known| end == *known))
}

/// Whether standard output is redirected to this file, so that replacing it would lose the result.
fn is_standard_output(path: &Path) -> bool {
    matches!((Handle::from_path(path), Handle::stdout()), (Ok(file), Ok(stdout)) if file == stdout)
}

//! Which files make up a set of transcoders.

use std::{path::Path, sync::Arc};

use super::{Transcoder, circuit_tracer, folder::read as read_folder};
use crate::{
    Error, Model, Repo, Result,
    analysis::sae::{
        formats::{Description, MARKS, Role},
        location::Location,
        origin::Origin,
    },
};

/// Told of downloads: the file, the bytes so far, and its size.
pub(super) type Report = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

const CONFIG: &str = "config.yaml";
/// What stands for each layer's number in a name.
const LAYER: &str = "{layer}";
/// Gemma Scope nests deepest: `layer_7/width_16k/average_l0_70`.
const DEPTH: usize = 3;
/// The hub is asked for files by name only. These are the folders of our own sets and of sparsify's.
const USUAL_FOLDERS: [&str; 3] = ["layer_{layer}", "layers.{layer}.mlp", "h.{layer}.mlp"];

pub(super) fn reporting(repo: Repo, report: &Report) -> Repo {
    let report = report.clone();
    repo.on_progress(move |file, done, total| report(file, done, total))
}

/// Reads every transcoder that a name stands for.
pub(super) fn transcoders(given: &Path, model: &Model, report: Report) -> Result<Vec<Transcoder>> {
    let open = |given: &Path| {
        let mut location = Location::open(given)?;
        location.repo = reporting(location.repo, &report);
        Ok::<_, Error>(location)
    };
    let layers = 0..model.dims().layers;
    let numbered = |pattern: &str, layer: usize| pattern.replace(LAYER, &layer.to_string());
    if let Some(pattern) = given.to_str().filter(|name| name.contains(LAYER)) {
        let read = |layer| read_folder(&open(Path::new(&numbered(pattern, layer)))?, model);
        return layers.map(read).collect();
    }

    check_name(given)?;
    let location = open(given)?;
    match location.look_for(&top_files())? {
        Some((0, config)) => return circuit_tracer::read(&location, &config, model, &report),
        Some(_) => return Ok(vec![read_folder(&location, model)?]),
        None => {}
    }
    let folders = match usual_folder(&location)? {
        Some(pattern) => layers.map(|layer| location.enter(&numbered(pattern, layer))).collect(),
        None => folders_below(&location, DEPTH)?,
    };
    if folders.is_empty() {
        let problem = format!(
            "there is no {}, and no folder that has one. For folders on the hub, write \
             org/name:folder with {LAYER} in place of the layer's number",
            top_files().join(" or ")
        );
        return Err(Error::file(given, problem));
    }
    folders.iter().map(|folder| read_folder(folder, model)).collect()
}

/// Refuses two names that circuit-tracer's users are likely to give.
fn check_name(given: &Path) -> Result<()> {
    if given.is_file() {
        return Err(Error::file(given, "this is a file; give the folder that holds it"));
    }
    let name = given.to_string_lossy();
    let is_like_an_id = given.is_relative() && !name.starts_with('.') && !name.contains([':', '@']);
    if is_like_an_id && given.components().count() > 2 && !given.exists() {
        let problem = "there is no such folder. One on the hub is written org/name:folder";
        return Err(Error::file(given, problem));
    }
    Ok(())
}

/// Where the first transcoder that a name stands for is from, if it stands for any. It reads no weights.
pub(in crate::analysis::sae) fn origin_of_set(given: &Path) -> Result<Option<Origin>> {
    let pattern = given.to_str().filter(|name| name.contains(LAYER));
    let location = match pattern {
        Some(pattern) => Location::open(pattern.replace(LAYER, "0").as_ref())?,
        None => check_name(given).and_then(|()| Location::open(given))?,
    };
    let first = match location.look_for(&top_files())? {
        Some((0, config)) => return circuit_tracer::origin(&config).map(Some),
        Some(_) => Some(location),
        None => match usual_folder(&location)? {
            Some(pattern) => Some(location.enter(&pattern.replace(LAYER, "0"))),
            None => folders_below(&location, DEPTH)?.into_iter().next(),
        },
    };
    let first = first.as_ref().map(Description::read).transpose()?;
    let is_set =
        |first: &Description| pattern.is_some() || matches!(first.role, Role::Transcoder(_));
    Ok(first.filter(is_set).map(|first| first.origin))
}

fn top_files() -> Vec<&'static str> {
    [CONFIG].into_iter().chain(MARKS).collect()
}

/// How the layers' folders are named in a repository of the hub, if in one of the usual ways.
fn usual_folder(location: &Location) -> Result<Option<&'static str>> {
    if location.given.is_dir() {
        return Ok(None);
    }
    let configs = USUAL_FOLDERS.map(|pattern| format!("{}/cfg.json", pattern.replace(LAYER, "0")));
    let found = location.look_for(&configs.each_ref().map(String::as_str))?;
    Ok(found.map(|(index, _)| USUAL_FOLDERS[index]))
}

/// The folders on this machine that hold a dictionary, down to some depth below one.
fn folders_below(location: &Location, depth: usize) -> Result<Vec<Location>> {
    let path = &location.given;
    if depth == 0 || !path.is_dir() {
        return Ok(Vec::new());
    }
    let mut names = Vec::new();
    for entry in path.read_dir().map_err(Error::io(path))? {
        let entry = entry.map_err(Error::io(path))?;
        let name = entry.file_name().into_string().ok().filter(|name| !name.starts_with('.'));
        names.extend(name.filter(|_| entry.path().is_dir()));
    }
    names.sort();
    let mut folders = Vec::new();
    for name in names {
        let folder = Location::open(&path.join(name))?;
        match folder.look_for(&MARKS)? {
            Some(_) => folders.push(folder),
            None => folders.extend(folders_below(&folder, depth - 1)?),
        }
    }
    Ok(folders)
}

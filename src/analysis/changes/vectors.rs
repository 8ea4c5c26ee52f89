//! The file from which a change takes its vector.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::super::{Direction, probe::Probe};
use crate::{
    Activations, Dims, Error, Model, Result, Site, SiteKind,
    error::ensure,
    files, limits,
    text::{LayerVectors, read_vectors_by_layer},
};

/// What a file offers to steer with: a saved [`Direction`], one label's direction in a saved
/// [`Probe`], or as [`read_vectors_by_layer`] takes them, one plain vector or one for each of some
/// layers.
///
/// ```
/// use residuum::{SiteKind, analysis::changes::Vectors};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("vector.json");
/// std::fs::write(&path, "[0.5]").unwrap();
/// let vectors = Vectors::read(&path, None, &model)?;
/// assert_eq!(vectors.for_site(SiteKind::MlpPost.at(1), Some(7), None)?, [0.5]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Vectors {
    path: PathBuf,
    dims: Dims,
    /// Whether a head's result is added to the stream as it is, with no norm between.
    heads_write_directly: bool,
    contents: Contents,
}

#[derive(Clone, Debug)]
enum Contents {
    Plain(Activations),
    /// Plain vectors whose keys say which layers they are for.
    Keyed(LayerVectors),
    Direction(Direction),
    Probe {
        site: Site,
        label: String,
        direction: Vec<f32>,
    },
}

impl Vectors {
    /// Reads the file once. With a `label`, it is a probe.
    ///
    /// # Errors
    /// If it holds none of those, or a direction that was found in another model.
    pub fn read(path: impl AsRef<Path>, label: Option<&str>, model: &Model) -> Result<Self> {
        let path = path.as_ref();
        let dims = *model.dims();
        // A pipe can be read only once, so it is taken for plain vectors.
        let json =
            || path.is_file().then(|| files::read_json::<Value>(path, limits::TASK_BYTES).ok())?;
        let contents = if let Some(label) = label {
            let probe = Probe::load(path)?;
            Contents::Probe {
                site: probe.site(),
                label: label.into(),
                direction: probe.direction(label)?,
            }
        } else if let Some(json) = json().filter(|json| json.get("format").is_some()) {
            Contents::Direction(Direction::from_json(model, path, json)?)
        } else {
            let vectors = read_vectors_by_layer(path)?;
            if let Some((layer, _)) = vectors.keys.last().filter(|(last, _)| *last > dims.layers) {
                let layers = dims.layers;
                let problem = format!("has a vector for layer {layer}, and the model has {layers}");
                return Err(Error::file(path, problem));
            }
            match vectors.keys.is_empty() {
                true => Contents::Plain(vectors.rows),
                false => Contents::Keyed(vectors),
            }
        };
        // transformers' hidden states have one more, for the stream after the last layer.
        if let Contents::Plain(rows) = &contents
            && ![1, dims.layers, dims.layers + 1].contains(&rows.positions())
        {
            let (count, layers) = (rows.positions(), dims.layers);
            let problem =
                format!("holds {count} vectors; expected one, or one for each of {layers} layers");
            return Err(Error::file(path, problem));
        }
        let heads_write_directly = !model.has_site(SiteKind::AttnRaw.at(0));
        Ok(Self { path: path.into(), dims, heads_write_directly, contents })
    }

    /// The kind of site that the file is for: a direction's own, the one that its keys name, or the
    /// stream if the vectors are as wide as that.
    pub fn site(&self) -> Option<SiteKind> {
        let by_width =
            |rows: &Activations| (rows.width() == self.dims.d_model).then_some(SiteKind::ResidPre);
        match &self.contents {
            Contents::Plain(rows) => by_width(rows),
            Contents::Keyed(vectors) if vectors.are_control_vector() => Some(SiteKind::ResidPost),
            Contents::Keyed(LayerVectors { rows, keys, .. }) => {
                let mut kinds = keys.iter().map(|(_, key)| key.parse().ok().map(Site::kind));
                let first = kinds.next().flatten();
                first.filter(|_| kinds.all(|kind| kind == first)).or_else(|| by_width(rows))
            }
            Contents::Direction(direction) => Some(direction.site()),
            Contents::Probe { site, .. } => Some(site.kind()),
        }
    }

    /// The one site that they were found at, if they are a probe's.
    pub fn site_of_probe(&self) -> Option<Site> {
        if let Contents::Probe { site, .. } = self.contents { Some(site) } else { None }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// The vector for a site, or for one head or neuron of it. It is that of the site's own layer,
    /// unless `from` names another.
    ///
    /// # Errors
    /// If the file lacks that layer or part, or is a direction that was found at a site of another space.
    pub fn for_site(
        &self,
        site: Site,
        member: Option<usize>,
        from: Option<usize>,
    ) -> Result<&[f32]> {
        self.find(site, member, from).map_err(|error| Error::file(&self.path, error))
    }

    fn find(&self, site: Site, member: Option<usize>, from: Option<usize>) -> Result<&[f32]> {
        let kind = site.kind();
        let at_the_end = if kind == SiteKind::Final { self.dims.layers } else { 0 };
        let layer = from.or(site.layer());
        let vector = match &self.contents {
            Contents::Plain(rows) if rows.positions() == 1 => return only(rows.as_slice(), from),
            Contents::Probe { direction, .. } => return only(direction, from),
            Contents::Plain(rows) => {
                let layer = layer.unwrap_or(at_the_end.min(rows.positions() - 1));
                rows.get(layer).ok_or_else(|| Error::Input(format!("has no layer {layer}")))?
            }
            Contents::Keyed(vectors @ LayerVectors { rows, keys, .. }) => {
                let row_of = |layer| keys.iter().position(|(own, _)| *own == layer);
                let at_the_end =
                    row_of(at_the_end).map_or(at_the_end.saturating_sub(1), |_| at_the_end);
                // The stream before one layer is the stream after the layer before.
                let is_before = vectors.are_control_vector() && kind == SiteKind::ResidPre;
                let earlier = usize::from(is_before && from.is_none());
                let layer = layer.unwrap_or(at_the_end).saturating_sub(earlier);
                &rows[row_of(layer).ok_or_else(|| {
                    let layers: Vec<_> = keys.iter().map(|(own, _)| own.to_string()).collect();
                    Error::Input(format!(
                        "has no layer {layer}, only {}; `from` takes one layer's vector for another",
                        layers.join(", ")
                    ))
                })?]
            }
            Contents::Direction(direction) => {
                let writes =
                    kind == SiteKind::AttnResult && member.is_some() && self.heads_write_directly;
                let is_stream = direction.site().is_of_stream() && (kind.is_of_stream() || writes);
                let kind = if is_stream { direction.site() } else { kind };
                direction.at(layer.map_or(site, |layer| kind.at(layer)))?
            }
        };
        let width = site.width(&self.dims, 0);
        let Some(member) = member.filter(|_| vector.len() == width) else { return Ok(vector) };
        let part = vector.chunks(width / site.heads(&self.dims).unwrap_or(width)).nth(member);
        part.ok_or_else(|| Error::Input(format!("{site} has no part {member}")))
    }

    /// Refuses the vectors of some parts if all are zero, since their figure would pass for "no
    /// effect". A direction is zero in layer 0 if all its prompts end in one token, as a chat's do.
    ///
    /// # Errors
    /// If they are, or as for [`for_site`](Self::for_site).
    pub fn check_length(&self, parts: &[(Site, Option<usize>)], from: Option<usize>) -> Result<()> {
        for &(site, member) in parts {
            if self.for_site(site, member, from)?.iter().any(|&x| x != 0.0) {
                return Ok(());
            }
        }
        let problem = "the vector has a length of 0 there, so it would change nothing";
        Err(Error::file(&self.path, problem))
    }
}

/// The one vector of a file that has no others to choose `from`.
fn only(vector: &[f32], from: Option<usize>) -> Result<&[f32]> {
    ensure!(from.is_none(), "`from` chooses a layer's vector, and this file has only one");
    Ok(vector)
}

/// The keys that name them in an instruction.
impl fmt::Display for Vectors {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "file={}", self.path.display())?;
        if let Contents::Probe { label, .. } = &self.contents {
            write!(f, " label={label}")
        } else {
            Ok(())
        }
    }
}

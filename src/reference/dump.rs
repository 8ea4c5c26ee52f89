//! The activations of an implementation that is to be checked.

use std::{collections::HashMap, fs, path::Path};

use super::{
    given::Given,
    names,
    noise::readers,
    point::Point,
    precision::{Format, Precision},
};
use crate::{
    Error, Model, Result, Site, SiteKind,
    checkpoint::formats::{self, Stored},
    error::ensure,
    model::Bytes,
};

/// Some of the activations that an implementation computed for one prompt.
///
/// ```
/// use residuum::{SiteKind, reference::{Dump, Precision, verify_against}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let mut dump = Dump::new(&model, &[5, 17])?;
/// let site = SiteKind::MlpOut.at(1);
/// dump.insert(site, model.trace(&[5, 17])?.activations(site)?)?;
/// dump.insert_logits(model.logits(&[5, 17])?)?;
/// assert!(verify_against(&dump, Precision::F32)?.ok());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dump {
    pub(super) model: Model,
    pub(super) tokens: Vec<u32>,
    pub(super) tables: HashMap<Point, Given>,
    /// The layers that are checked, unless the whole model is.
    pub(super) layers: Option<Vec<usize>>,
    /// Whether each position is checked.
    pub(super) is_checked: Vec<bool>,
    is_from_llama_cpp: bool,
    warnings: Vec<String>,
}

impl Dump {
    /// An empty dump for a prompt.
    ///
    /// # Errors
    /// If the prompt does not fit the model.
    pub fn new(model: &Model, tokens: &[u32]) -> Result<Self> {
        model.check_tokens(tokens)?;
        Ok(Self {
            model: model.clone(),
            tokens: tokens.into(),
            tables: HashMap::new(),
            layers: None,
            is_checked: vec![true; tokens.len()],
            is_from_llama_cpp: false,
            warnings: Vec::new(),
        })
    }

    /// Maps a safetensors file, or the folder of them that transformers' debugger writes.
    ///
    /// Its tensors are named as sites are, as transformers' modules, or as llama.cpp's nodes. Each
    /// has positions first, after an optional batch axis of 1, or only the last position. Heads are
    /// an axis or joined, and a pattern may also be `[head, query, key]`. Other names give a warning.
    ///
    /// # Errors
    /// If the file is damaged, or a tensor does not fit the model and the prompt, or two names of one
    /// site have different values.
    pub fn read(model: &Model, tokens: &[u32], path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut dump) = (path.as_ref(), Self::new(model, tokens)?);
        let points: HashMap<String, Point> =
            Point::all(model).into_iter().map(|point| (point.to_string(), point)).collect();
        let (mut others, mut named) = (Vec::new(), HashMap::new());
        for tensor in tensors_in(path)? {
            let name = &tensor.name;
            let site = name.parse::<Site>().ok();
            site.map_or(Ok(()), |site| model.check_site(site)).map_err(|e| Error::file(path, e))?;
            let node = names::in_llama_cpp(model, name);
            dump.is_from_llama_cpp |= node.is_some();
            let point = (points.get(name).copied().or(site.map(Point::from)).or(node))
                .or_else(|| names::in_transformers(model, name))
                .filter(|point| point.site().is_none_or(|site| model.has_site(site)));
            let Some(point) = point else {
                others.push(tensor.name);
                continue;
            };
            let given = Given::of_tensor(model, tokens.len(), point, &tensor);
            let given = given.map_err(|error| Error::file(path, error))?;
            let kept = dump.tables.entry(point).or_insert_with(|| given.clone());
            if let Some(other) =
                named.insert(point, name.clone()).filter(|_| !kept.agrees_with(&given))
            {
                let problem =
                    format!("{other} and {name} are both {point}, but their values differ");
                return Err(Error::file(path, problem));
            }
            if given.positions.start < kept.positions.start {
                *kept = given;
            }
        }
        if dump.tables.is_empty() {
            let problem = "no tensor is named `logits`, as a site such as blocks.0.attn.hook_z, \
                as a module such as model.layers.0.mlp, or as a node of llama.cpp such as l_out-0";
            return Err(Error::file(path, problem));
        }
        if let Some(first) = others.first() {
            dump.warnings.push(format!(
                "tensors that name no site are not checked: {} in all, such as {first:?}",
                others.len()
            ));
        }
        Ok(dump)
    }

    /// Adds a site's values: a row for each position or only the last, shaped as
    /// [`SiteKind`](crate::SiteKind) says. A pattern is therefore `[query, head, key]`; only
    /// [`read`](Self::read) takes PyTorch's order too.
    ///
    /// # Errors
    /// If the model has no such site, or the number of values is wrong.
    pub fn insert(&mut self, site: Site, values: impl Into<Vec<f32>>) -> Result<()> {
        self.model.check_site(site)?;
        self.put(site.into(), values.into())
    }

    /// Adds every position's logits, or the last one's.
    ///
    /// # Errors
    /// If the number of values is wrong.
    pub fn insert_logits(&mut self, values: impl Into<Vec<f32>>) -> Result<()> {
        self.put(Point::Logits, values.into())
    }

    /// Checks only the sites of these layers. The verdict is then about them alone.
    ///
    /// # Errors
    /// If the model has no such layer.
    pub fn check_only_layers(&mut self, layers: &[usize]) -> Result<()> {
        layers.iter().try_for_each(|&layer| self.model.block(layer).map(drop))?;
        self.layers = Some(layers.into());
        Ok(())
    }

    /// Checks only these positions.
    ///
    /// # Errors
    /// If the prompt has no such position.
    pub fn check_only_positions(&mut self, positions: &[usize]) -> Result<()> {
        let len = self.tokens.len();
        ensure!(positions.iter().all(|&at| at < len), "the prompt has only {len} positions");
        self.is_checked.fill(false);
        positions.iter().for_each(|&position| self.is_checked[position] = true);
        Ok(())
    }

    /// The precision that the dump suggests: the coarsest that holds the values of some tensor.
    ///
    /// llama.cpp's nodes are all `f32`, but it rounds the inputs of a product to suit the weights,
    /// and keeps keys and values in `f16`.
    pub fn precision(&self) -> Precision {
        if self.is_from_llama_cpp {
            let points = Point::all(&self.model).into_iter();
            let weights = points.flat_map(|point| readers(&self.model, point));
            let formats = weights.map(|linear| Format::of(linear.shape.dtype));
            let products = formats.fold(Format::F16, Format::max);
            return Precision { products, cache: Format::F16, stream: Format::F32 };
        }
        let coarsest = |is_wanted: fn(&Point) -> bool| {
            // Embeddings have the format of the weights, whatever the precision.
            let is_computed = |point: Point| {
                point.stage(&self.model) > 0 && point != SiteKind::ResidPre.at(0).into()
            };
            let tables =
                self.tables.iter().filter(|(point, _)| is_wanted(point) && is_computed(**point));
            tables.map(|(_, given)| given.apparent_format()).max()
        };
        let products = coarsest(|_| true).unwrap_or_default();
        let stream = coarsest(|point| point.is_stream()).unwrap_or(products);
        Precision { stream, ..Precision::throughout(products) }
    }

    /// What a user should know about the file that was read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn put(&mut self, point: Point, values: Vec<f32>) -> Result<()> {
        let floats = Bytes::owning(Floats(values));
        self.tables.insert(point, Given::of_floats(&self.model, self.tokens.len(), point, floats)?);
        Ok(())
    }

    /// The number of positions up to the last that is checked.
    pub(super) fn checked_len(&self) -> usize {
        self.is_checked.iter().rposition(|&is_checked| is_checked).map_or(0, |at| at + 1)
    }

    /// Whether it has a point at every position.
    pub(super) fn has_whole(&self, point: Point) -> bool {
        self.tables.get(&point).is_some_and(|given| given.positions.start == 0)
    }

    /// Whether a point lies in what was asked to be checked.
    pub(super) fn covers(&self, point: Point) -> bool {
        let Some(layers) = &self.layers else { return true };
        // A layer's output may be known only as the next one's input, or after the final norm.
        let last = self.model.dims().layers.saturating_sub(1);
        let ends = [SiteKind::ResidPost.at(last).into(), SiteKind::Final.at(0).into()];
        let mut ends = ends.into_iter().chain([Point::FinalNormed, Point::Logits]);
        let is_input = point.is_input_of_stage()
            || point.layer().is_none()
                && ends.find(|end| self.tables.contains_key(end)) == Some(point);
        let layer = point.stage(&self.model).checked_sub(1 + usize::from(is_input));
        layer.is_some_and(|layer| layers.contains(&layer))
    }
}

/// The debugger writes a file for each tensor, and names the file.
fn tensors_in(path: &Path) -> Result<Vec<Stored>> {
    if !path.is_dir() {
        return Ok(formats::open(path)?.into_values().collect());
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
    let mut files: Vec<std::path::PathBuf> = entries.map_err(|error| Error::file(path, error))?;
    files.sort();
    let mut tensors = Vec::new();
    for file in files.iter().filter(|file| file.extension().is_some_and(|e| e == "safetensors")) {
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        let data = formats::open(file)?.remove("data");
        tensors.extend(data.map(|tensor| Stored { name: name.into(), ..tensor }));
    }
    Ok(tensors)
}

struct Floats(Vec<f32>);

impl AsRef<[u8]> for Floats {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

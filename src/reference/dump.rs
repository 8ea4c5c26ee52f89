//! The activations of an implementation that is to be checked.

use std::{collections::HashMap, path::Path};

use safetensors::Dtype;

use crate::{
    Error, Model, Result, Site, SiteKind,
    checkpoint::formats::{self, Stored},
    error::ensure,
    limits,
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
/// assert!(verify_against(&dump, Precision::F32)?.ok());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Dump {
    pub(super) model: Model,
    pub(super) tokens: Vec<u32>,
    /// Laid out as [`Activations`](crate::Activations) are. `None` stands for the logits.
    pub(super) tables: HashMap<Option<Site>, Vec<f32>>,
    warnings: Vec<String>,
}

impl Dump {
    /// An empty dump for a prompt.
    ///
    /// # Errors
    /// If the prompt does not fit the model.
    pub fn new(model: &Model, tokens: &[u32]) -> Result<Self> {
        model.check_tokens(tokens)?;
        let (tables, warnings) = Default::default();
        Ok(Self { model: model.clone(), tokens: tokens.into(), tables, warnings })
    }

    /// Reads a safetensors file whose tensors are named as sites are, or `logits`.
    ///
    /// Each has positions first, after an optional batch axis of 1, and its heads either as an axis
    /// or joined. A pattern may also be `[head, query, key]`. Other names give a warning.
    ///
    /// # Errors
    /// If the file is damaged or too large, or a tensor does not fit the model and the prompt.
    pub fn read(model: &Model, tokens: &[u32], path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut dump) = (path.as_ref(), Self::new(model, tokens)?);
        let (mut known, mut others) = (Vec::new(), Vec::new());
        for (name, tensor) in formats::open(path)? {
            match name.parse::<Site>() {
                Ok(site) if site.kind.is_main() => known.push((Some(site), tensor)),
                Err(_) if name == "logits" => known.push((None, tensor)),
                _ => others.push(name),
            }
        }
        let in_file = |error: Error| Error::file(path, error);
        dump.check_size(known.iter().map(|(site, _)| *site))?;
        if let Some((_, half)) = known.iter().find(|(_, tensor)| tensor.dtype.bitsize() == 16) {
            dump.warnings.push(format!(
                "{} is stored as {}, and passes only if that precision is stated",
                half.name, half.dtype
            ));
        }
        for (site, tensor) in &known {
            let values = dump.arrange(*site, tensor).map_err(in_file)?;
            dump.put(*site, values).map_err(in_file)?;
        }
        if known.is_empty() {
            let problem = "no tensor is named `logits`, or as a site such as blocks.0.attn.hook_z";
            return Err(Error::file(path, problem));
        }
        if let Some(first) = others.first() {
            dump.warnings.push(format!(
                "{} tensors, such as {first:?}, name no main site and are not checked",
                others.len()
            ));
        }
        Ok(dump)
    }

    /// Adds a site's values: a row for each position, shaped as [`SiteKind`] says. A pattern is
    /// therefore `[query, head, key]`; only [`read`](Self::read) takes PyTorch's order too.
    ///
    /// # Errors
    /// If the site is not among [`Model::sites`], or the number of values is wrong.
    pub fn insert(&mut self, site: Site, values: impl Into<Vec<f32>>) -> Result<()> {
        ensure!(
            site.kind.is_main(),
            "{site} is not one of the main sites, which are the ones that are checked"
        );
        self.put(Some(site), values.into())
    }

    /// Adds every position's logits.
    ///
    /// # Errors
    /// If the number of values is wrong.
    pub fn insert_logits(&mut self, values: impl Into<Vec<f32>>) -> Result<()> {
        self.put(None, values.into())
    }

    /// What a user should know about the file that was read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn put(&mut self, site: Option<Site>, values: Vec<f32>) -> Result<()> {
        site.map_or(Ok(()), |site| self.model.check_site(site))?;
        let (len, width) = (self.tokens.len(), self.width(site));
        ensure!(
            values.len() == len * width,
            "{} needs {len} rows of {width} values, not {} values",
            name(site),
            values.len()
        );
        self.tables.insert(site, values);
        Ok(())
    }

    fn width(&self, site: Option<Site>) -> usize {
        let dims = self.model.dims();
        site.map_or(dims.vocab, |site| site.kind.width(dims, self.tokens.len()))
    }

    /// Refuses to compare these sites if they, or the plain model's own tables, are too large.
    pub(super) fn check_size(&self, sites: impl Iterator<Item = Option<Site>>) -> Result<()> {
        // The plain model holds one pattern, and the logits twice over, in `f64`.
        let own = 2 * self.width(Some(SiteKind::Pattern.at(0))) + 4 * self.width(None);
        let width = sites.map(|site| 2 * self.width(site)).fold(own, usize::saturating_add);
        let len = self.tokens.len();
        let bytes = width.saturating_mul(len * size_of::<f32>());
        let what = "the memory in bytes that verifying this many tokens and sites needs";
        limits::check(what, bytes, limits::VERIFY_BYTES)?;
        // The plain model's rows within a layer are twice the engine's, whose scratch is still there.
        let working = 3 * self.model.memory_for_pass(len);
        self.model.check_memory(format_args!("verifying {len} tokens"), bytes + working)
    }

    /// A tensor's values, with positions first.
    fn arrange(&self, site: Option<Site>, tensor: &Stored) -> Result<Vec<f32>> {
        let (len, width) = (self.tokens.len(), self.width(site));
        let heads = site.and_then(|site| site.kind.heads(self.model.dims()));
        let is = |shape: &[usize]| tensor.shape == shape || tensor.shape == [&[1], shape].concat();
        let is_pattern = site.is_some_and(|site| site.kind == SiteKind::Pattern);
        let by_position = is(&[len, width]) || heads.is_some_and(|h| is(&[len, h, width / h]));
        let by_head = is_pattern && is(&[width / len, len, len]);
        ensure!(
            by_position || by_head,
            "{} has the shape {:?}; for {len} tokens it should be {:?}",
            tensor.name,
            tensor.shape,
            heads.map_or(vec![len, width], |heads| vec![len, heads, width / heads])
        );
        let values = if tensor.dtype == Dtype::F64 {
            tensor.bytes.get().as_chunks().0.iter().map(|&x| f64::from_le_bytes(x) as f32).collect()
        } else {
            tensor.to_vec()?
        };
        if !by_head {
            return Ok(values);
        }
        let rows = (0..len).flat_map(|query| values.chunks(len).skip(query).step_by(len));
        let swapped: Vec<f32> = rows.flatten().copied().collect();
        // With as many heads as tokens both readings fit, and the mask shows which is meant.
        let on_later_keys = |pattern: &[f32]| -> f32 {
            let later = |(at, _): &(usize, &f32)| at % len > at / width;
            pattern.iter().enumerate().filter(later).map(|(_, weight)| weight.abs()).sum()
        };
        let as_stored = by_position && on_later_keys(&values) < on_later_keys(&swapped);
        Ok(if as_stored { values } else { swapped })
    }
}

/// What a dump calls a site, or the logits.
pub(super) fn name(site: Option<Site>) -> String {
    site.map_or("logits".into(), |site| site.to_string())
}

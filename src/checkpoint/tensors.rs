//! A checkpoint's tensors, from one file or many, handed out by name with their shapes checked.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    config::Config,
    formats::{self, Stored},
    in_memory::PLACE,
    repo::Repo,
    weight_files::{NAMED_FILE, weight_files},
};
use crate::{
    Dims, Error, Result,
    kernels::{Activation, Layout, Norm, Shape},
    model::{Linear, Mlp},
};

/// Where a model's tensors come from.
pub(super) enum Origin<'a> {
    Mapped(&'a Repo),
    Copied(&'a Repo),
    InMemory(Vec<Stored>),
    /// A file's tensors, under a checkpoint's names.
    Gguf(Arc<Path>, Vec<Stored>),
}

impl Origin<'_> {
    /// What lists the tensors, and the tensors.
    fn open(&self, config: &Config) -> Result<(PathBuf, Vec<Stored>)> {
        let (repo, open): (_, fn(&Path) -> _) = match self {
            Self::Mapped(repo) => (repo, formats::open),
            Self::Copied(repo) => (repo, formats::copy),
            Self::InMemory(tensors) => return Ok((PLACE.into(), tensors.clone())),
            Self::Gguf(path, tensors) => return Ok((path.to_path_buf(), tensors.clone())),
        };
        let (listing, files) = weight_files(config, repo)?;
        let mut tensors = Vec::new();
        for file in files {
            tensors.extend(open(&file)?.into_iter().map(|(name, own)| Stored { name, ..own }));
        }
        Ok((listing, tensors))
    }
}

/// The tensors that have not been taken yet, under their names without the family's prefix.
pub(super) struct Tensors {
    /// The file, or the index, that a missing tensor should have been in.
    listing: PathBuf,
    prefix: &'static str,
    left: BTreeMap<String, Stored>,
    /// If so, every matrix is stored by output, and a fused one has all its queries first.
    pub are_of_gguf: bool,
}

/// A tensor's name without what `DistributedDataParallel` and `torch.compile` put before it when a
/// training script saves the wrapped model.
fn without_wrappers(mut name: &str) -> &str {
    while let Some(("module" | "_orig_mod", rest)) = name.split_once('.') {
        name = rest;
    }
    name
}

impl Tensors {
    /// `prefix` is what the family puts before a name when the model is saved with its head. The
    /// family must have read all that it wants of `config`, so that a refusal costs no download.
    pub fn open(config: &Config, origin: &Origin, prefix: &'static str) -> Result<Self> {
        config.value(NAMED_FILE);
        config.finish_model()?;
        let (listing, tensors) = origin.open(config)?;
        let mut left = BTreeMap::new();
        for tensor in tensors {
            let (name, file) = (tensor.name.clone(), tensor.path.clone());
            let own = without_wrappers(&name);
            let own = own.strip_prefix(prefix).unwrap_or(own);
            if let Some(twin) = left.insert(own.to_owned(), tensor) {
                let problem = format!(
                    "tensor `{name}` is also `{}` in {}; expected it once",
                    twin.name,
                    twin.path.display()
                );
                return Err(Error::file(&file, problem));
            }
        }
        Ok(Self { listing, prefix, left, are_of_gguf: matches!(origin, Origin::Gguf(..)) })
    }

    /// What messages call the settings.
    fn config_name(&self) -> &'static str {
        if self.are_of_gguf { "the header" } else { "config.json" }
    }

    /// Gives each tensor the name that `rename` returns, and drops those for which there is none.
    pub fn rename(mut self, rename: impl Fn(&str) -> Option<&str>) -> Result<Self> {
        for (name, tensor) in std::mem::take(&mut self.left) {
            let Some(new_name) = rename(&name) else { continue };
            if let Some(twin) = self.left.insert(new_name.to_owned(), tensor) {
                let problem = format!("tensor `{name}` is also `{}`; expected it once", twin.name);
                return Err(Error::file(&twin.path, problem));
            }
        }
        Ok(self)
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        let config = self.config_name();
        let Some(tensor) = self.left.remove(name) else {
            let problem = format!(
                "tensor `{name}` (or `{}{name}`) is missing; {config} calls for it, with shape {shape:?}. \
                 Check that the config and the weights belong together",
                self.prefix
            );
            return Err(Error::file(&self.listing, problem));
        };
        tensor.float_type()?;
        if tensor.shape != shape {
            let problem = format!(
                "tensor `{}` has shape {:?}, but {config} calls for {shape:?}. \
                 Check that the config and the weights belong together",
                tensor.name, tensor.shape
            );
            return Err(Error::file(&tensor.path, problem));
        }
        Ok(tensor)
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.take(name, &[len])?.to_vec()
    }

    pub fn linear(
        &mut self,
        name: &str,
        layout: Layout,
        [inputs, outputs]: [usize; 2],
        bias: bool,
    ) -> Result<Linear> {
        let layout = if self.are_of_gguf { Layout::OutIn } else { layout };
        let stored = if layout == Layout::InOut { [inputs, outputs] } else { [outputs, inputs] };
        let tensor = self.take(&format!("{name}.weight"), &stored)?;
        let shape = Shape::new(tensor.float_type()?, layout, inputs, outputs);
        let bias = bias.then(|| self.vector(&format!("{name}.bias"), outputs)).transpose()?;
        Ok(Linear::new(tensor.name.into(), tensor.bytes, shape, bias))
    }

    /// The matrices, stored `[outputs, inputs]`, that lie one after another in one tensor.
    pub fn stacked(
        &mut self,
        name: &str,
        stored: &[usize],
        [inputs, outputs]: [usize; 2],
    ) -> Result<Vec<Linear>> {
        let tensor = self.take(name, stored)?;
        let shape = Shape::new(tensor.float_type()?, Layout::OutIn, inputs, outputs);
        let size = shape.dtype.bytes_before(inputs * outputs);
        let parts = (0..).map_while(|index| tensor.bytes.part(index * size, size));
        Ok(parts
            .map(|bytes| Linear::new(tensor.name.as_str().into(), bytes, shape, None))
            .collect())
    }

    /// An MLP without a gate, from the norm before it and the names of its two projections.
    pub fn plain_mlp(
        &mut self,
        norm: Norm,
        activation: Activation,
        [input, output]: [&str; 2],
        layout: Layout,
        dims: &Dims,
        bias: bool,
    ) -> Result<Mlp> {
        let input = self.linear(input, layout, [dims.d_model, dims.d_mlp], bias)?;
        let output = self.linear(output, layout, [dims.d_mlp, dims.d_model], bias)?;
        Ok(Mlp::plain(norm, activation, input, output))
    }

    /// The projections `q_proj`, `k_proj` and `v_proj` of a module.
    pub fn separate_qkv(&mut self, module: &str, dims: &Dims, bias: bool) -> Result<[Linear; 3]> {
        let mut project = |part, heads: usize| {
            self.linear(
                &format!("{module}.{part}"),
                Layout::OutIn,
                [dims.d_model, heads * dims.d_head],
                bias,
            )
        };
        Ok([
            project("q_proj", dims.heads)?,
            project("k_proj", dims.kv_heads)?,
            project("v_proj", dims.kv_heads)?,
        ])
    }

    /// A table of `rows` embeddings.
    pub fn table(&mut self, name: &str, rows: usize, dims: &Dims) -> Result<Linear> {
        self.linear(name, Layout::OutIn, [dims.d_model, rows], false)
    }

    /// The embedding and the unembedding. If they are `tied`, a file may hold either alone.
    pub fn embeddings(&mut self, names: [&str; 2], tied: bool, dims: &Dims) -> Result<[Linear; 2]> {
        let [embed, unembed] = names.map(|name| self.has(&format!("{name}.weight")));
        if tied && embed != unembed {
            let table = self.table(names[usize::from(unembed)], dims.vocab, dims)?;
            return Ok([table.clone(), table]);
        }
        Ok([self.table(names[0], dims.vocab, dims)?, self.table(names[1], dims.vocab, dims)?])
    }

    pub fn layer_norm(&mut self, name: &str, width: usize, epsilon: f64) -> Result<Norm> {
        Norm::layer(
            self.vector(&format!("{name}.weight"), width)?,
            self.vector(&format!("{name}.bias"), width)?,
            epsilon,
        )
    }

    pub fn rms_norm(&mut self, name: &str, width: usize, epsilon: f64) -> Result<Norm> {
        Ok(Norm::rms(self.vector(&format!("{name}.weight"), width)?, epsilon))
    }

    /// Refuses a tensor that nothing took: it would be part of some arithmetic that was not done.
    ///
    /// Stored masks and rotary tables are let through, since they follow from the config. So are
    /// layers past the config's last, as in transformers: lowering the count is how one cuts a model.
    pub fn finish(&self, layers: usize) -> Result<()> {
        const BUFFERS: [&str; 8] = [
            ".attn.mask",
            ".attn.IGNORE",
            ".attn.bias",
            ".attention.bias",
            ".masked_bias",
            "rotary_emb.inv_freq",
            ".cos_cached",
            ".sin_cached",
        ];
        let cut = |name: &str| {
            let mut parts = name.split('.');
            matches!(parts.next(), Some("h" | "layers" | "blocks"))
                && parts.next().and_then(|n| n.parse::<usize>().ok()).is_some_and(|n| n >= layers)
        };
        match self
            .left
            .iter()
            .find(|(name, _)| !BUFFERS.iter().any(|end| name.ends_with(end)) && !cut(name))
        {
            Some((_, tensor)) => Err(Error::file(
                &tensor.path,
                format!(
                    "tensor `{}` has no place in the model that {} describes; correct the config or remove it",
                    tensor.name,
                    self.config_name()
                ),
            )),
            None => Ok(()),
        }
    }
}

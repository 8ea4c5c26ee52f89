//! A checkpoint's tensors, from one file or many, handed out by name with their shapes checked.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
};

use super::{
    adapter::Adapter,
    config::Config,
    formats::{self, Stored},
    in_memory::PLACE,
    repo::Repo,
    weight_files::{NAMED_FILE, weight_files},
};
use crate::{
    Dims, Error, Result,
    kernels::{Activation, Layout, Norm, Shape},
    model::{Linear, LowRank, Mlp},
};

/// Where a model's tensors come from.
pub(super) enum Origin<'a> {
    Files(&'a Repo, formats::Open, Option<Rc<Adapter>>),
    InMemory(Vec<Stored>),
    /// A file's tensors, under a checkpoint's names.
    Gguf(Arc<Path>, Vec<Stored>),
}

impl Origin<'_> {
    /// What lists the tensors, and the tensors.
    fn open(&self, config: &Config) -> Result<(PathBuf, Vec<Stored>)> {
        let (repo, open) = match self {
            Self::Files(repo, open, _) => (repo, open),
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
    adapter: Option<Rc<Adapter>>,
    /// The adapter's, under the same names. One that the model has too takes the place of that.
    of_adapter: BTreeMap<String, Stored>,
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

/// Some tensors under new names, without those that get none.
fn renamed(
    tensors: impl IntoIterator<Item = (String, Stored)>,
    rename: impl Fn(&str) -> Option<String>,
) -> Result<BTreeMap<String, Stored>> {
    let mut all = BTreeMap::new();
    for (name, tensor) in tensors {
        let (Some(new_name), file) = (rename(&name), tensor.path.clone()) else { continue };
        if let Some(Stored { name: twin, path, .. }) = all.insert(new_name, tensor) {
            let problem =
                format!("tensor `{name}` is also `{twin}` in {}; expected it once", path.display());
            return Err(Error::file(&file, problem));
        }
    }
    Ok(all)
}

impl Tensors {
    /// `prefix` is what the family puts before a name when the model is saved with its head. The
    /// family must have read all that it wants of `config`, so that a refusal costs no download.
    pub fn open(config: &Config, origin: &Origin, prefix: &'static str) -> Result<Self> {
        config.value(NAMED_FILE);
        config.finish_model()?;
        let (listing, tensors) = origin.open(config)?;
        let own_name = |name: &str| {
            let own = without_wrappers(name);
            Some(own.strip_prefix(prefix).unwrap_or(own).to_owned())
        };
        let adapter = if let Origin::Files(.., adapter) = origin { adapter.clone() } else { None };
        Ok(Self {
            listing,
            prefix,
            left: renamed(tensors.into_iter().map(|own| (own.name.clone(), own)), own_name)?,
            of_adapter: renamed(adapter.iter().flat_map(|adapter| adapter.tensors()), own_name)?,
            adapter,
            are_of_gguf: matches!(origin, Origin::Gguf(..)),
        })
    }

    /// What messages call the settings.
    fn config_name(&self) -> &'static str {
        if self.are_of_gguf { "the header" } else { "config.json" }
    }

    /// Gives each tensor the name that `rename` returns, and drops those for which there is none.
    pub fn rename(self, rename: impl Fn(&str) -> Option<&str>) -> Result<Self> {
        let rename = |name: &str| rename(name).map(str::to_owned);
        let (left, of_adapter) = (renamed(self.left, rename)?, renamed(self.of_adapter, rename)?);
        Ok(Self { left, of_adapter, ..self })
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.take_if(name, shape, |tensor| tensor.float_type().map(drop))
    }

    /// A tensor of bytes, in which a quantised type is packed.
    pub fn take_bytes(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.take_if(name, shape, |Stored { path, name, dtype, .. }| match dtype {
            safetensors::Dtype::U8 => Ok(()),
            _ => {
                Err(Error::file(path, format!("tensor `{name}` is stored as {dtype}; expected U8")))
            }
        })
    }

    fn take_if(
        &mut self,
        name: &str,
        shape: &[usize],
        check_type: fn(&Stored) -> Result<()>,
    ) -> Result<Stored> {
        let own = self.left.remove(name);
        let saved = self.of_adapter.remove(name);
        let config =
            if saved.is_some() { "the model under the adapter" } else { self.config_name() };
        let Some(tensor) = saved.or(own) else {
            let problem = format!(
                "tensor `{name}` (or `{}{name}`) is missing; {config} calls for it, with shape {shape:?}. \
                 Check that the config and the weights belong together",
                self.prefix
            );
            return Err(Error::file(&self.listing, problem));
        };
        check_type(&tensor)?;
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
        let update = self.update(name, [inputs, outputs])?;
        Ok(Linear { update, ..Linear::new(tensor.name.into(), tensor.bytes, shape, bias) })
    }

    /// What the adapter adds to a module's matrix, if anything.
    fn update(&mut self, module: &str, [inputs, outputs]: [usize; 2]) -> Result<Option<LowRank>> {
        let Some(adapter) = self.adapter.clone() else { return Ok(None) };
        let mut factors = |[a, b]: [&str; 2], [inputs, outputs]: [usize; 2]| -> Result<_> {
            let [a, b] = [a, b].map(|factor| format!("{module}.{factor}"));
            let Some(first) = self.of_adapter.get(&a) else { return Ok(None) };
            let rank = adapter.rank_of(first)?;
            let [a, b] = [self.take(&a, &[rank, inputs])?, self.take(&b, &[outputs, rank])?];
            adapter.update(&a, &b).map(Some)
        };
        // An embedding's factors go from the tokens to the stream, and its table the other way.
        let of_table = factors(["lora_embedding_A", "lora_embedding_B"], [outputs, inputs])?;
        let of_table = of_table.map(|LowRank { rank, of_inputs, of_outputs }| LowRank {
            rank,
            of_inputs: of_outputs,
            of_outputs: of_inputs,
        });
        Ok(factors(["lora_A.weight", "lora_B.weight"], [inputs, outputs])?.or(of_table))
    }

    /// The matrices that lie one after another in one tensor.
    pub fn stacked(
        &mut self,
        name: &str,
        stored: &[usize],
        layout: Layout,
        [inputs, outputs]: [usize; 2],
    ) -> Result<Vec<Linear>> {
        let tensor = self.take(name, stored)?;
        let shape = Shape::new(tensor.float_type()?, layout, inputs, outputs);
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
        let weights = names.map(|name| format!("{name}.weight"));
        let stored = Vec::from_iter(weights.iter().filter_map(|name| self.left.get(name)));
        if let (true, [shared]) = (tied, &stored[..]) {
            // An adapter changes each of the two apart, unless it saved the table that they share.
            let saved = weights.iter().filter_map(|name| self.of_adapter.get(name));
            let mut saved = saved.filter(|tensor| tensor.name.contains(".base_layer."));
            let shared = saved.next().unwrap_or(shared).clone();
            self.left.extend(weights.map(|name| (name, shared.clone())));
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
        let is_idle = |name: &str| BUFFERS.iter().any(|end| name.ends_with(end)) || cut(name);
        for (left, advice) in [
            (&self.left, "correct the config or remove it"),
            (&self.of_adapter, "the adapter may be another model's"),
        ] {
            if let Some((_, Stored { path, name, .. })) =
                left.iter().find(|(name, _)| !is_idle(name))
            {
                let config = self.config_name();
                let problem = format!(
                    "tensor `{name}` has no place in the model that {config} describes; {advice}"
                );
                return Err(Error::file(path, problem));
            }
        }
        Ok(())
    }
}

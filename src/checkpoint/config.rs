//! The settings of `config.json` that every family shares.

use serde_json::Value;

use super::repo::Repo;
pub(super) use crate::config::Config;
use crate::{Dims, Error, Result, kernels::Activation, limits, model::SpecialTokens};

pub(super) fn read_config(repo: &Repo) -> Result<Config> {
    let config = repo.find(&["config.json"])?;
    let problem = "there is no config.json; expected a Hugging Face checkpoint. For a GGUF, give \
                   the file itself, or on the hub its type, as in `org/name:Q4_K_M`";
    Config::read(config.ok_or_else(|| Error::file(repo.location(), problem))?.1)
}

impl Config {
    pub(super) fn positive_if_any(&self, names: &[&str]) -> Result<Option<f64>> {
        self.get(names)?.map(|_| self.positive(names, None)).transpose()
    }

    pub(super) fn activation(&self, name: &str, default: &str) -> Result<Activation> {
        Ok(match self.text(&[name], Some(default))? {
            "relu" => Activation::Relu,
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Activation::GeluTanh,
            "silu" | "swish" => Activation::Silu,
            "tanh" => Activation::Tanh,
            other => {
                let supported = "the activations are relu, gelu, gelu_new, gelu_pytorch_tanh, gelu_fast, silu and tanh";
                return Err(self.unsupported(name, other, supported));
            }
        })
    }

    /// The sizes of a model whose heads divide the stream and have their own keys and values,
    /// given the family's spellings for the layers, heads, width, neurons and context.
    pub(super) fn dims(
        &self,
        [layers, heads, width, neurons, context]: [&[&str]; 5],
    ) -> Result<Dims> {
        let heads = self.size(heads, None, limits::HEADS)?;
        let d_model = self.size(width, None, limits::WIDTH)?;
        Ok(Dims {
            layers: self.count(layers, None, limits::LAYERS)?,
            heads,
            kv_heads: heads,
            d_head: d_model / heads,
            d_model,
            d_mlp: self.size(neurons, Some(4 * d_model), limits::NEURONS)?,
            experts: 0,
            d_ple: 0,
            delta_keys: None,
            by_layer: None,
            vocab: self.size(&["vocab_size"], None, limits::VOCAB)?,
            context: self.size(context, None, limits::CONTEXT)?,
        })
    }

    /// Refuses sizes that must divide and do not.
    pub(super) fn divides(
        &self,
        (part_name, part): (&str, usize),
        (name, whole): (&str, usize),
    ) -> Result<()> {
        if whole.is_multiple_of(part) {
            return Ok(());
        }
        Err(self
            .invalid(format!("`{name}` is {whole}; expected a multiple of `{part_name}`, {part}")))
    }

    pub(super) fn special_tokens(&self) -> SpecialTokens {
        // Each is one id or a list.
        let ids = |name| {
            let one = self.value(name);
            let values = one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice);
            values.iter().filter_map(|id: &Value| id.as_u64()?.try_into().ok())
        };
        SpecialTokens { start: ids("bos_token_id").next(), ends: ids("eos_token_id").collect() }
    }
}

/// The spellings that most families have for [`Config::dims`].
pub(super) const USUAL_DIMS: [&[&str]; 5] = [
    &["num_hidden_layers"],
    &["num_attention_heads"],
    &["hidden_size"],
    &["intermediate_size"],
    &["max_position_embeddings"],
];

//! Reading the gated MLPs of Llama's relatives, alone or as a mixture of experts.

use crate::{
    Dims, Result,
    checkpoint::{config::Config, tensors::Tensors},
    kernels::Layout::OutIn,
    limits,
    model::{Experts, Linear, Projections, Router},
};

/// The spellings of the number of experts.
const EXPERT_COUNT: &[&str] = &["num_experts", "num_local_experts"];

/// The usual names of a gated MLP's input, linear and output projections.
pub(super) const GATED: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

pub(super) fn gated(
    tensors: &mut Tensors,
    module: &str,
    [input, linear, output]: [&str; 3],
    [d_model, d_mlp]: [usize; 2],
    bias: bool,
) -> Result<Projections> {
    let mut take = |part, shape| -> Result<Linear> {
        tensors.linear(&format!("{module}.{part}"), OutIn, shape, bias)
    };
    Ok(Projections {
        input: take(input, [d_model, d_mlp])?,
        linear: Some(take(linear, [d_model, d_mlp])?),
        output: take(output, [d_mlp, d_model])?,
    })
}

/// Reads one layer's experts, given the sizes that it would have with a dense MLP.
pub(super) type ReadLayer = dyn Fn(&Mixture, &mut Tensors, usize, &Dims) -> Result<Experts>;

/// A model's experts, as its config describes them.
pub(super) struct Mixture {
    pub count: usize,
    pub chosen: usize,
    /// The neurons of one expert.
    pub width: usize,
    pub renormalizes: bool,
    /// The layers that have an ordinary MLP.
    pub dense_layers: Vec<usize>,
    pub module: &'static str,
    /// The names of an expert's input, linear and output projections.
    pub names: [&'static str; 3],
    /// The neurons of an expert that runs at every position, if there is one.
    pub shared_width: Option<usize>,
    pub read_layer: Box<ReadLayer>,
}

impl Mixture {
    /// The two numbers are the family's defaults, for all the experts and for the chosen ones.
    pub fn read(config: &Config, [count, chosen]: [usize; 2], width: usize) -> Result<Self> {
        let count = config.size(EXPERT_COUNT, Some(count), limits::NEURONS)?;
        let chosen = config.size(&["num_experts_per_tok", "top_k_experts"], Some(chosen), count)?;
        let what = format!("{}: the number of neurons in a layer's experts", config.path.display());
        limits::check(what, count.saturating_mul(width), limits::NEURONS)?;
        let renormalizes = config.flag("norm_topk_prob", false)?;
        Ok(Self {
            count,
            chosen,
            width,
            renormalizes,
            dense_layers: Vec::new(),
            module: "mlp",
            names: GATED,
            shared_width: None,
            read_layer: Box::new(Self::usual_layer),
        })
    }

    /// The model's sizes, from those of a model whose MLPs are all dense.
    pub fn widen(&self, dense: Dims) -> Dims {
        let in_dense_layers = if self.dense_layers.is_empty() { 0 } else { dense.d_mlp };
        let neurons = self.count * self.width + self.shared_width.unwrap_or(0);
        let experts = self.count + usize::from(self.shared_width.is_some());
        Dims { d_mlp: neurons.max(in_dense_layers), experts, ..dense }
    }

    /// A layer's router and its routed experts, or its dense MLP.
    pub fn usual_layer(
        &self,
        tensors: &mut Tensors,
        layer: usize,
        dense: &Dims,
    ) -> Result<Experts> {
        let d_model = dense.d_model;
        // transformers 5 calls Mixtral's module `mlp` too, unless it saves in the published format.
        let usual = format!("layers.{layer}.mlp");
        let has_usual_name = tensors.has(&format!("{usual}.gate.weight"));
        let module = if has_usual_name { usual } else { format!("layers.{layer}.{}", self.module) };
        let (router, each) = if self.dense_layers.contains(&layer) {
            (None, vec![gated(tensors, &module, GATED, [d_model, dense.d_mlp], false)?])
        } else {
            let logits =
                tensors.linear(&format!("{module}.gate"), OutIn, [d_model, self.count], false)?;
            let router = Router::new(logits, self.chosen, self.renormalizes);
            (Some(router), self.experts(tensors, &format!("{module}.experts"), d_model)?)
        };
        Ok(Experts::new(router, each, self.widen(*dense).d_mlp))
    }

    /// The experts, from tensors of their own or from two tensors whose first axis is the expert.
    pub fn experts(
        &self,
        tensors: &mut Tensors,
        module: &str,
        d_model: usize,
    ) -> Result<Vec<Projections>> {
        let Self { count, width, names, .. } = *self;
        let fused = format!("{module}.gate_up_proj");
        if !tensors.has(&fused) {
            let expert = |index| {
                gated(tensors, &format!("{module}.{index}"), names, [d_model, width], false)
            };
            return (0..count).map(expert).collect();
        }
        // Each expert has its input projection, and then its linear one.
        let inputs =
            tensors.stacked(&fused, &[count, 2 * width, d_model], OutIn, [d_model, width])?;
        let outputs = format!("{module}.down_proj");
        let outputs =
            tensors.stacked(&outputs, &[count, d_model, width], OutIn, [width, d_model])?;
        let expert = |([input, linear], output): (&[Linear; 2], Linear)| Projections {
            input: input.clone(),
            linear: Some(linear.clone()),
            output,
        };
        Ok(inputs.as_chunks().0.iter().zip(outputs).map(expert).collect())
    }
}

//! gpt-oss: Llama's layout, with a sink in each head's softmax, a window in every other layer, and
//! experts that have biases and a clamped gate. Their weights are published in MXFP4.

use serde_json::json;

use super::{
    gated::Mixture,
    llama_like::{Design, stated_window, windows},
};
use crate::{
    Dims, Error, Result,
    checkpoint::{
        config::Config,
        formats::Stored,
        rope::Defaults,
        tensors::{Origin, Tensors},
    },
    kernels::{Activation, Dtype, Layout, Shape},
    model::{Clamp, Experts, Linear, Parts, Projections, Router},
};

pub(super) fn build(config: &Config, origin: &Origin) -> Result<Parts> {
    let mut config = config.with_defaults(&json!({
        "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
        "attention_bias": true,
    }));
    if !config.has("rope_parameters") && !config.has("rope_scaling") {
        let yarn = json!({
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
        });
        config.values.insert("rope_scaling".into(), yarn);
    }
    // The tensors' names show which of them are quantised.
    config.inner("quantization_config")?.only(&json!({"quant_method": "mxfp4"}))?;
    let mut design = Design::read(&config, Defaults { theta: 150_000.0, share: None })?;
    design.windows =
        windows(&config, &design.dims, stated_window(&config)?, |layer| layer % 2 == 0)?;
    design.has_sinks = true;
    design.activation = Activation::Silu;
    let clamp = Clamp {
        limit: config.positive(&["swiglu_limit"], Some(7.0))? as f32,
        steepness: config.positive(&["swiglu_alpha"], Some(1.702))? as f32,
    };
    let mixture = Mixture::read(&config, [128, 4], design.dims.d_mlp)?;
    let read_layer =
        Box::new(move |mixture: &Mixture, tensors: &mut Tensors, layer, dims: &Dims| {
            Ok(Experts { clamp: Some(clamp), ..experts(mixture, tensors, layer, dims)? })
        });
    design.mixture = Some(Mixture { read_layer, ..mixture });
    design.build(origin)
}

/// One layer's experts.
fn experts(mixture: &Mixture, tensors: &mut Tensors, layer: usize, dims: &Dims) -> Result<Experts> {
    let (&Mixture { count, chosen, width, .. }, d_model) = (mixture, dims.d_model);
    let name = |part: &str| format!("layers.{layer}.mlp.{part}");
    let logits = tensors.linear(&name("router"), Layout::OutIn, [d_model, count], true)?;
    let read = if tensors.are_of_gguf { apart } else { fused };
    let each = read(tensors, &name("experts"), count, [d_model, width])?;
    let biases = name("experts.down_proj_bias");
    let mut biases =
        tensors.stacked(&biases, &[count, d_model], Layout::InOut, [count, d_model])?;
    let experts = Experts::new(Some(Router::new(logits, chosen, true)), each, count * width);
    Ok(Experts { output_biases: biases.pop(), ..experts })
}

/// A checkpoint has an expert's two inputs in one matrix, whose outputs alternate.
fn fused(
    tensors: &mut Tensors,
    module: &str,
    count: usize,
    [d_model, width]: [usize; 2],
) -> Result<Vec<Projections>> {
    let name = |part: &str| format!("{module}.{part}");
    let inputs = matrices(tensors, &name("gate_up_proj"), count, [d_model, 2 * width])?;
    let outputs = matrices(tensors, &name("down_proj"), count, [width, d_model])?;
    let biases = tensors.take(&name("gate_up_proj_bias"), &[count, 2 * width])?.to_vec()?;
    let expert = |((both, bias), output): ((Linear, &[f32]), Linear)| {
        let [input, linear] = Linear { bias: Some(bias.into()), ..both }.alternate_outputs();
        Projections { input, linear: Some(linear), output }
    };
    Ok(inputs.into_iter().zip(biases.chunks(2 * width)).zip(outputs).map(expert).collect())
}

/// A GGUF has them apart.
fn apart(
    tensors: &mut Tensors,
    module: &str,
    count: usize,
    [d_model, width]: [usize; 2],
) -> Result<Vec<Projections>> {
    let expert = |index: usize| {
        let mut take = |part: &str, sizes, bias| {
            tensors.linear(&format!("{module}.{index}.{part}_proj"), Layout::OutIn, sizes, bias)
        };
        Ok(Projections {
            input: take("gate", [d_model, width], true)?,
            linear: Some(take("up", [d_model, width], true)?),
            output: take("down", [width, d_model], false)?,
        })
    };
    (0..count).map(expert).collect()
}

/// Each expert's matrix. In floats it is stored by input, and in MXFP4 by output.
fn matrices(
    tensors: &mut Tensors,
    name: &str,
    count: usize,
    sizes: [usize; 2],
) -> Result<Vec<Linear>> {
    let ([inputs, outputs], blocks) = (sizes, format!("{name}_blocks"));
    if !tensors.has(&blocks) {
        return tensors.stacked(name, &[count, inputs, outputs], Layout::InOut, sizes);
    }
    let (dtype, in_a_row) = (Dtype::Mxfp4, inputs / Dtype::Mxfp4.block_len());
    let blocks = tensors.take_bytes(&blocks, &[count, outputs, in_a_row, dtype.block_bytes()])?;
    let scales = tensors.take_bytes(&format!("{name}_scales"), &[count, outputs, in_a_row])?;
    if !inputs.is_multiple_of(dtype.block_len()) {
        let problem =
            format!("`{}` cannot hold rows of {inputs} weights in blocks of 32", blocks.name);
        return Err(Error::file(&blocks.path, problem));
    }
    let expert = |index: usize| {
        let part = |tensor: &Stored| {
            let size = tensor.bytes.range.len() / count;
            tensor.bytes.part(index * size, size)
        };
        let shape = Shape::new(dtype, Layout::OutIn, inputs, outputs);
        let linear = Linear::new(blocks.name.as_str().into(), part(&blocks)?, shape, None);
        Some(Linear { scales: Some(part(&scales)?), ..linear })
    };
    Ok((0..count).filter_map(expert).collect())
}

//! Direct logit attribution.

use super::tokens::fold;
use crate::{
    Activations, Error, Example, Model, Result, Run,
    SiteKind::*,
    engine::{Engine, direction},
    error::ensure,
    kernels::Matrix,
};

/// What each term of the residual sum adds to the logit difference, as means over the prompts.
/// `embed`, `heads`, `mlps` and `bias` sum to `total`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Attribution {
    /// The answers' mean logit minus the foils'.
    pub total: f64,
    /// The token's and the position's embeddings.
    pub embed: f64,
    /// By layer, then head.
    pub heads: Vec<Vec<f64>>,
    /// By layer, each with its output bias.
    pub mlps: Vec<f64>,
    /// The biases of the attention outputs and of the final norm.
    pub bias: f64,
    /// For each [`Detail`] that was asked for, its parts. They sum to the head's or the MLP's figure.
    pub details: Vec<Vec<f64>>,
    /// For each [`Detail`], what its parts were weighted by: the attention, or the neurons' values.
    pub weights: Vec<Vec<f64>>,
}

/// A term to be taken apart further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// A layer's head, by the position that it reads from.
    Sources(usize, usize),
    /// A layer's MLP, by neuron. The output bias comes last.
    Neurons(usize),
}

/// Splits the logit difference at each clean prompt's last token among the terms of the residual
/// sum. The final norm's scale is held at the run's own value. Without foils, the answers' mean
/// logit is split.
///
/// # Errors
/// If the task is empty, an answer is missing or has several tokens, or something does not fit the model.
pub fn attribute(model: &Model, task: &[Example], details: &[Detail]) -> Result<Attribution> {
    check(model, task, details)?;
    let (dims, parts) = (model.dims(), &model.parts);
    let longest = task.iter().map(|example| example.clean.len()).max().unwrap_or(0);
    let size = |detail: &Detail| {
        if matches!(detail, Detail::Sources(..)) { longest } else { dims.d_mlp + 1 }
    };
    let zeros: Vec<_> = details.iter().map(|detail| vec![0.0; size(detail)]).collect();
    let mut sum = Attribution {
        heads: vec![vec![0.0; dims.heads]; dims.layers],
        mlps: vec![0.0; dims.layers],
        details: zeros.clone(),
        weights: zeros,
        ..Attribution::default()
    };
    let share = 1.0 / task.len() as f64;
    let dot = |a: &[f32], b: &[f32]| -> f64 {
        share * a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };

    let runs = task.iter().map(|example| (reading(model, &example.clean, details), example));
    Engine::new(model).stream(runs, |head, batch| {
        // For each prompt, the direction in the stream that the logit difference reads.
        let mut reads = Matrix::zeros(batch.len(), dims.d_model);
        for (done, read) in batch.iter().zip(reads.rows_mut()) {
            let (norm, last) = (&parts.final_norm, done.tables[0].as_slice());
            read.iter_mut().zip(direction(model, done.tag)).for_each(|(out, d)| *out = d as f32);
            sum.total += dot(read, head.kernels.normalized(1, |_| last, norm).row(0));
            let mut bias = dot(read, &norm.bias);
            fold(norm, read);
            let scale = head.kernels.norm_scale(norm, last);
            read.iter_mut().for_each(|x| *x *= scale);
            sum.embed += dot(read, done.tables[1].as_slice());
            for block in &parts.blocks {
                bias += dot(read, block.attn_out.bias.as_deref().unwrap_or_default());
            }
            sum.bias += bias;
        }
        for (layer, block) in parts.blocks.iter().enumerate() {
            let by_z = head.kernels.times(&reads, block.attn_out.weights().transposed());
            for ((done, read), by_z) in batch.iter().zip(reads.iter()).zip(by_z.iter()) {
                let z = done.tables[2 + 2 * layer].as_slice();
                for (index, effect) in sum.heads[layer].iter_mut().enumerate() {
                    *effect += dot(&z[dims.columns(index)], &by_z[dims.columns(index)]);
                }
                sum.mlps[layer] += dot(read, done.tables[3 + 2 * layer].as_slice());
            }
        }
        for (index, detail) in details.iter().enumerate() {
            let back = head.kernels.times(
                &reads,
                match *detail {
                    Detail::Sources(layer, own) => {
                        parts.blocks[layer].attn_out.rows(dims.columns(own))
                    }
                    Detail::Neurons(layer) => parts.blocks[layer].mlp_out.weights(),
                }
                .transposed(),
            );
            for ((done, read), back) in batch.iter().zip(reads.iter()).zip(back.iter()) {
                let [weights, values]: &[Activations; 2] =
                    &done.tables[2 + 2 * dims.layers..].as_chunks().0[index];
                let mut add = |place: usize, weight: f32, effect: f64| {
                    sum.details[index][place] += f64::from(weight) * effect;
                    sum.weights[index][place] += f64::from(weight) * share;
                };
                match *detail {
                    Detail::Sources(_, own) => {
                        let weights = &weights.as_slice()[own * values.positions()..];
                        for (key, (value, &weight)) in values.rows().zip(weights).enumerate() {
                            add(key, weight, dot(&value[dims.columns(dims.kv_head(own))], back));
                        }
                    }
                    Detail::Neurons(layer) => {
                        for (neuron, (&value, &back)) in
                            weights.as_slice().iter().zip(back).enumerate()
                        {
                            add(neuron, value, share * f64::from(back));
                        }
                        let bias = parts.blocks[layer].mlp_out.bias.as_deref();
                        add(dims.d_mlp, 1.0, dot(read, bias.unwrap_or_default()));
                    }
                }
            }
        }
    })?;
    sum.total
        .is_finite()
        .then_some(sum)
        .ok_or_else(|| Error::NotFinite("the logit difference".into()))
}

/// Reads, at the last position: the final stream, the embedding, each layer's `z` and MLP, and
/// then each detail's weights and what they weigh.
fn reading<'a>(model: &Model, tokens: &'a [u32], details: &[Detail]) -> Run<'a> {
    let last = || tokens.len() - 1..tokens.len();
    let layers = (0..model.dims().layers).flat_map(|layer| [Z.at(layer), MlpOut.at(layer)]);
    let terms = [Final.at(0), model.stream(0)].into_iter().chain(layers).map(|site| (site, last()));
    let details = details.iter().flat_map(|detail| match *detail {
        Detail::Sources(layer, _) => [(Pattern.at(layer), last()), (V.at(layer), 0..tokens.len())],
        Detail::Neurons(layer) => [(MlpPost.at(layer), last()), (MlpOut.at(layer), 0..0)],
    });
    Run { reads: terms.chain(details).collect(), ..Run::new(tokens) }
}

fn check(model: &Model, task: &[Example], details: &[Detail]) -> Result<()> {
    ensure!(!task.is_empty(), "the task has no prompts");
    for detail in details {
        match *detail {
            Detail::Sources(layer, head) => model.check_head((layer, head))?,
            Detail::Neurons(layer) => model.check_site(MlpPost.at(layer))?,
        }
    }
    for (index, example) in task.iter().enumerate() {
        let check = || {
            model.check_tokens(&example.clean)?;
            ensure!(!example.answers.is_empty(), "attribution needs an `answer`");
            for tokens in example.answers.iter().chain(&example.foils) {
                ensure!(
                    tokens.len() == 1,
                    "attribution needs answers and foils of one token, not {tokens:?}"
                );
                model.check_ids(tokens)?;
            }
            Ok(())
        };
        check().map_err(|error| Error::Input(format!("{}: {error}", example.name(index))))?;
    }
    Ok(())
}

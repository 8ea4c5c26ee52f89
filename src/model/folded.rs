//! A model whose norms are folded into its weights, as circuit analysis by hand assumes.

use std::sync::Arc;

use super::{attention::Attention, linear::Linear, mlp::Network, transformer::Model};
use crate::{
    Dims, Result,
    kernels::{Dtype, Layout, Matrix, Norm, Shape},
};

impl Model {
    /// This model with the weights of TransformerLens's compatibility mode. Probabilities stay the same
    /// up to rounding, while the logits and the activations shift:
    ///
    /// - A norm's gain, bias and centring move into the matrices that read it. A DeltaNet and a
    ///   mixture of experts keep theirs.
    /// - Under LayerNorm, all that writes to the stream is centred, and so is the stream.
    /// - The logits are centred, unless they are capped.
    /// - The values' bias moves into that of attention's output, where a pattern sums to 1.
    ///
    /// The result counts as another model, so traces and stored edits of this one do not fit it.
    ///
    /// ```
    /// let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let (logits, folded) = (model.logits(&[5, 17])?, model.folded()?.logits(&[5, 17])?);
    /// assert!(((logits[8] - logits[9]) - (folded[8] - folded[9])).abs() < 1e-4);
    /// assert!(folded.iter().sum::<f32>().abs() < 1e-3);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the new matrices, which are held in memory as `f32`, do not fit the budget.
    pub fn folded(&self) -> Result<Self> {
        let mut parts = (*self.parts).clone();
        let ignores_mean = |before: &Option<Norm>, after: &Option<Norm>| {
            after.is_none() && before.as_ref().is_some_and(|norm| norm.centred)
        };
        let centres = parts.final_norm.centred
            && parts.blocks.iter().all(|block| {
                ignores_mean(&block.attention.norm_before, &block.attention.norm_after)
                    && block.mlp.iter().all(|mlp| ignores_mean(&mlp.norm_before, &mlp.norm_after))
            });

        for (block, dims) in parts.blocks.iter_mut().zip(self.dims().each_layer()) {
            let attention = &mut block.attention;
            if let Some(norm) = attention.norm_before.as_mut().filter(|_| attention.delta.is_none())
            {
                let own = if attention.lender.is_some() { 1 } else { attention.qkv.len() };
                let gate = attention.gate.as_mut().map(|gate| &mut gate.projection);
                self.fold(norm, attention.qkv[..own].iter_mut().chain(gate))?;
            }
            self.move_value_bias(attention, &dims)?;
            let mut writers = vec![&mut attention.output];
            if let Some(mlp) = &mut block.mlp
                && let Network::Dense(dense) = &mut mlp.network
            {
                if let Some(norm) = &mut mlp.norm_before {
                    self.fold(norm, [&mut dense.input].into_iter().chain(&mut dense.linear))?;
                }
                writers.push(&mut dense.output);
            }
            for writer in writers.into_iter().filter(|_| centres) {
                self.rewrite(writer, centre_outputs)?;
            }
        }
        for table in [&mut parts.embed].into_iter().chain(&mut parts.positions).filter(|_| centres)
        {
            self.rewrite(table, |rows, _| rows.for_each_row(|_, row| centre(row)))?;
        }
        self.fold(&mut parts.final_norm, [&mut parts.unembed])?;
        if parts.logit_cap.is_none() {
            self.rewrite(&mut parts.unembed, centre_outputs)?;
        }
        Ok(self.with_parts(parts))
    }

    /// Changes a copy of a projection's weights, which has a row for each output, and of its bias.
    fn rewrite(
        &self,
        linear: &mut Linear,
        change: impl FnOnce(&mut Matrix, &mut [f32]),
    ) -> Result<()> {
        self.check_cancelled()?;
        let Shape { inputs, outputs, .. } = linear.shape;
        let room = self.reserve("the folded weights", inputs * outputs * size_of::<f32>())?;
        let mut rows = linear.weights().gather_outputs(0..outputs)?;
        let mut bias = linear.bias.clone().unwrap_or_else(|| vec![0.0; outputs]);
        change(&mut rows, &mut bias);
        let mut bytes = Vec::with_capacity(inputs * outputs * size_of::<f32>());
        rows.iter().for_each(|row| bytes.extend_from_slice(bytemuck::cast_slice::<_, u8>(row)));
        let shape = Shape::new(Dtype::F32, Layout::OutIn, inputs, outputs);
        let bias = Some(bias).filter(|bias| bias.iter().any(|&x| x != 0.0));
        *linear = Linear::new(linear.name.clone(), bytes.into(), shape, bias);
        linear.copied = Some(Arc::new(room));
        Ok(())
    }

    fn fold<'a>(
        &self,
        norm: &mut Norm,
        readers: impl IntoIterator<Item = &'a mut Linear>,
    ) -> Result<()> {
        for reader in readers {
            self.rewrite(reader, |rows, bias| {
                for (bias, row) in bias.iter_mut().zip(rows.iter()) {
                    *bias += dot(row, &norm.bias);
                }
                rows.for_each_row(|_, row| {
                    row.iter_mut().zip(&norm.gain).for_each(|(weight, gain)| *weight *= gain);
                    if norm.centred {
                        centre(row);
                    }
                });
            })?;
        }
        *norm = norm.without_gain();
        Ok(())
    }

    fn move_value_bias(&self, attention: &mut Attention, dims: &Dims) -> Result<()> {
        // Each of these keeps a head's output from being a weighted mean of its own values.
        let is_mean = attention.sinks.is_none()
            && attention.gate.is_none()
            && attention.value_norm.is_none()
            && attention.lender.is_none();
        let [_, _, value] = &mut attention.qkv;
        let Some(of_values) = value.bias.take_if(|_| is_mean) else { return Ok(()) };
        let of_heads =
            (0..dims.heads).flat_map(|head| &of_values[dims.columns(dims.kv_head(head))]);
        let of_heads = Vec::from_iter(of_heads.copied());
        self.rewrite(&mut attention.output, |rows, bias| {
            for (bias, row) in bias.iter_mut().zip(rows.iter()) {
                *bias += dot(row, &of_heads);
            }
        })
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn centre(values: &mut [f32]) {
    let mean = values.iter().map(|&x| f64::from(x)).sum::<f64>() / values.len() as f64;
    values.iter_mut().for_each(|x| *x -= mean as f32);
}

/// Makes a projection's outputs sum to zero, whatever its input.
fn centre_outputs(rows: &mut Matrix, bias: &mut [f32]) {
    let mut means = vec![0.0; rows.columns()];
    for row in rows.iter() {
        means.iter_mut().zip(row).for_each(|(mean, &x)| *mean += f64::from(x) / bias.len() as f64);
    }
    rows.for_each_row(|_, row| row.iter_mut().zip(&means).for_each(|(x, &mean)| *x -= mean as f32));
    centre(bias);
}

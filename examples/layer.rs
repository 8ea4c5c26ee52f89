//! A layer of Llama from the kernels alone, on weights in the caller's own `bf16` slices. It runs a
//! prompt at once and then a token at a time, and shows that both give the same bits.

use residuum::{
    Result,
    kernels::{
        Activation, CausalAttention, Epilogue, Kernels, KeyValues, Layout, Norm, Rotary, Weights,
        bf16,
    },
};

const D_MODEL: usize = 256;
const D_MLP: usize = 688;
const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const D_HEAD: usize = D_MODEL / HEADS;

struct Layer<'a> {
    kernels: Kernels,
    norm: Norm,
    attention: CausalAttention<'a>,
    /// Those of the queries, keys, values and output, and then the MLP's gate, up and down.
    weights: [Weights<'a>; 7],
}

impl Layer<'_> {
    fn project(&self, input: &[f32], weights: Weights, epilogue: Epilogue) -> Result<Vec<f32>> {
        let mut out = vec![0.0; input.len() / weights.input_count() * weights.output_count()];
        self.kernels.matmul(input, weights, epilogue, &mut out).map(|()| out)
    }

    /// Adds attention and the MLP to some rows of the stream, which follow those in `past`.
    fn run(&self, stream: &mut [f32], past: &mut KeyValues) -> Result<()> {
        let (kernels, plain) = (&self.kernels, Epilogue::default());
        let [w_q, w_k, w_v, w_o, w_gate, w_up, w_down] = self.weights;
        let (mut normed, mut z) = (stream.to_vec(), stream.to_vec());

        kernels.normalize(&self.norm, stream, &mut normed)?;
        let [q, k, v] = [w_q, w_k, w_v].map(|weights| self.project(&normed, weights, plain));
        kernels.attend(&self.attention, [&q?, &k?, &v?], Some(past), &mut z)?;
        kernels.add_scaled(stream, 1.0, &self.project(&z, w_o, plain)?)?;

        kernels.normalize(&self.norm, stream, &mut normed)?;
        let up = self.project(&normed, w_up, plain)?;
        let gated = Epilogue { activation: Some(Activation::Silu), gate: Some(&up), bias: None };
        let neurons = self.project(&normed, w_gate, gated)?;
        kernels.add_scaled(stream, 1.0, &self.project(&neurons, w_down, plain)?)
    }
}

/// Fails if the two ways differ.
pub fn main() -> Result<()> {
    let made_up = |count| (0..count).map(|index| (index as f32 * 0.37).sin() / 16.0);
    let stored: Vec<bf16> = made_up(D_MODEL * D_MLP).map(bf16::from_f32).collect();
    let of = |n_in, n_out| Weights::of(&stored[..n_in * n_out], Layout::OutIn, n_in, n_out);
    let (square, narrow) = (of(D_MODEL, D_MODEL)?, of(D_MODEL, KV_HEADS * D_HEAD)?);
    let (up, down) = (of(D_MODEL, D_MLP)?, of(D_MLP, D_MODEL)?);
    let rotary = Rotary::new(10_000.0, D_HEAD, 2048)?;
    let layer = Layer {
        kernels: Kernels::default(),
        norm: Norm::rms(vec![1.0; D_MODEL], 1e-5),
        attention: CausalAttention::new(HEADS, KV_HEADS, D_HEAD)?.rotary(&rotary)?,
        weights: [square, narrow, narrow, square, up, up, down],
    };

    let mut at_once: Vec<f32> = made_up(40 * D_MODEL).collect();
    let (mut by_token, mut past) = (at_once.clone(), KeyValues::default());
    layer.run(&mut at_once, &mut KeyValues::default())?;
    by_token.chunks_mut(D_MODEL).try_for_each(|row| layer.run(row, &mut past))?;
    assert_eq!(at_once, by_token);
    println!("{} positions have the same bits at once and one at a time.", past.len());
    Ok(())
}

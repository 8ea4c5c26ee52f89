//! From a row to its features and back.
//!
//! ```text
//! input    = (row − value bias − offset) · gain          offset and gain depend on the row
//! features = gate((input − decoder bias) · encoder + encoder bias)
//! output   = (features · decoder + decoder bias) · scale + offset + value bias
//! ```
//!
//! Most autoencoders have no offset, gain, scale or value bias.

use rayon::prelude::*;

use super::{Active, Sae, gate::Gate};
use crate::analysis::vectors::SameLength;
use crate::{Activations, Error, Result, analysis::tokens, error::ensure, kernels::Matrix};

/// How each row is normalised before it is encoded: SAELens's `normalize_activations`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Normalization {
    None,
    /// The row is scaled to the length √width.
    ConstantNorm,
    /// The row's mean is removed, and the rest divided by its standard deviation.
    LayerNorm,
}

/// SAELens adds this to the standard deviation that it divides by, and not to the one that it
/// multiplies the reconstruction by.
const LAYER_NORM_EPSILON: f64 = 1e-5;

/// How one row is moved and scaled on its way into the autoencoder, and back out.
struct Frame {
    offset: f32,
    gain: f32,
    scale: f32,
}

/// An autoencoder, once it is known whether its rows are to be centred. That depends on the model.
#[derive(Clone, Copy, Debug)]
pub(super) struct Coder<'a> {
    pub sae: &'a Sae,
    pub centres: bool,
}

impl Coder<'_> {
    fn frame(self, row: &[f32]) -> Frame {
        let Sae { normalization, value_bias, .. } = self.sae;
        let values = || {
            let biases = value_bias.iter().copied().chain(std::iter::repeat(0.0));
            row.iter().zip(biases).map(|(value, bias)| value - bias)
        };
        let width = row.len() as f64;
        let centres = self.centres || *normalization == Normalization::LayerNorm;
        let offset = if centres { values().sum::<f32>() / width as f32 } else { 0.0 };
        let squares = || values().map(|value| f64::from(value - offset).powi(2)).sum::<f64>();
        let (divisor, scale) = match normalization {
            Normalization::None => (1.0, 1.0),
            Normalization::ConstantNorm => {
                let size = (squares() / width).sqrt();
                // A row of zeros has no direction to keep, and stays as it is.
                if size == 0.0 { (1.0, 1.0) } else { (size, size) }
            }
            Normalization::LayerNorm => {
                let deviation = (squares() / (width - 1.0)).sqrt();
                (deviation + LAYER_NORM_EPSILON, deviation)
            }
        };
        Frame { offset, gain: divisor.recip() as f32, scale: scale as f32 }
    }

    /// How far one unit of a feature moves this row, in lengths of the feature's direction.
    pub fn scale(self, row: &[f32]) -> f32 {
        self.frame(row).scale
    }

    pub fn encode(self, rows: &Activations) -> Result<Vec<Active>> {
        let sae = self.sae;
        ensure!(
            rows.width() == sae.width(),
            "the autoencoder takes rows of {} values, not {}",
            sae.width(),
            rows.width()
        );
        let mut features = Vec::new();
        for block in rows.rows().collect::<Vec<_>>().chunks(tokens::BLOCK) {
            let input = Matrix::from_fn(block.len(), sae.width(), |row, input| {
                let Frame { offset, gain, .. } = self.frame(block[row]);
                input.copy_from_slice(block[row]);
                input.iter_mut().zip(&sae.value_bias).for_each(|(value, bias)| *value -= bias);
                input.iter_mut().for_each(|value| *value = (*value - offset) * gain);
                sae.kernels.add_times(input, -f32::from(sae.subtracts), &sae.decoder_bias);
            });
            let weights = sae.encoder.weights().transposed();
            let bias = Some(&sae.encoder_bias[..]);
            let encoded = sae.kernels.multiply_rows(input.iter(), weights, bias)?;
            let gated = (0..block.len()).into_par_iter().map(|row| gate(&sae.gate, &encoded[row]));
            features.extend(gated.collect::<Result<Vec<_>>>()?);
        }
        Ok(features)
    }

    /// Replaces a row by what some features make of it. Only their directions are touched.
    pub fn rebuild(self, active: &Active, row: &mut [f32]) {
        let sae = self.sae;
        let Frame { offset, scale, .. } = self.frame(row);
        row.iter_mut().zip(&sae.decoder_bias).for_each(|(out, bias)| *out = bias * scale + offset);
        row.iter_mut().zip(&sae.value_bias).for_each(|(out, bias)| *out += bias);
        for &(feature, value) in active {
            sae.kernels.add_times(row, value * scale, &sae.decoder[feature]);
        }
    }

    pub fn reconstruct(self, rows: &Activations) -> Result<(Vec<Active>, Activations)> {
        let features = self.encode(rows)?;
        let mut rebuilt = rows.clone();
        let pairs = rebuilt.as_mut_slice().par_chunks_mut(self.sae.width()).zip(&features);
        pairs.for_each(|(row, active)| self.rebuild(active, row));
        Ok((features, rebuilt))
    }
}

fn gate(gate: &Gate, encoded: &[f32]) -> Result<Active> {
    // A fold has no early exit, so the compiler can vectorise it.
    let is_finite = encoded.iter().fold(true, |all, value| all & value.is_finite());
    let active = is_finite.then(|| gate.apply(encoded));
    let active = active.filter(|active| active.iter().all(|(_, value)| value.is_finite()));
    active.ok_or_else(|| Error::NotFinite("a feature".into()))
}

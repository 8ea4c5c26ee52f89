//! One step of training a TopK autoencoder, with an auxiliary loss for dead features (Gao et al. 2024).
//!
//! ```text
//! input           = row − decoder bias
//! active          = the k largest of input · encoder + encoder bias
//! error           = active · decoder − input
//! auxiliary error = error + (the 2k largest among the dead features) · decoder
//! loss            = |error|² / 2 + AUXILIARY · |auxiliary error|² / 2
//! ```
//!
//! A transcoder learns in the same way from rows that hold an input and then an output. Its encoder
//! reads the input, brought to a fixed scale, and its error is measured against the output.
//!
//! Only the encoder's product is dense. Decoding and every gradient touch the active features alone.

use rayon::prelude::*;

use super::{Active, Gate, Normalization, Origin, Sae, Training, gate::largest};
use crate::analysis::vectors::SameLength;
use crate::{
    Error, Result, Site,
    analysis::adam::Learned,
    kernels::{Kernels, Matrix},
    random::Random,
};

/// The weight of the auxiliary loss.
const AUXILIARY: f32 = 1.0 / 32.0;
/// A feature is dead once it has been idle for so long that it should have been active this many
/// times, if all features were used equally.
const PATIENCE: usize = 200;

pub(super) struct Learner<'a> {
    pub settings: &'a Training,
    pub kernels: Kernels,
    pub encoder: Learned,
    pub decoder: Learned,
    pub encoder_bias: Learned,
    pub decoder_bias: Learned,
    /// One row: for each feature, the steps since it was last active.
    pub idle: Matrix,
    /// The root mean square of a centred input, which scales the biases' learning rate.
    pub spread: f32,
    pub step: usize,
    /// Only a transcoder has this.
    pub standardizer: Option<Standardizer>,
}

/// What the rows of training hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rows {
    /// The values that an autoencoder is to rebuild.
    Values,
    /// A transcoder's input, and then an output of the same width.
    InputsAndOutputs,
}

/// Brings each dimension of a transcoder's input to a mean of zero and the spread of the output, so
/// that one learning rate suits every layer.
pub(super) struct Standardizer {
    pub mean: Vec<f32>,
    pub gain: Vec<f32>,
}

impl Standardizer {
    fn new(kernels: &Kernels, inputs: &[&[f32]], spread: f32) -> Self {
        let mean = mean_of(kernels, inputs);
        let mut variances = vec![0.0; mean.len()];
        for row in inputs {
            for ((variance, value), mean) in variances.iter_mut().zip(*row).zip(&mean) {
                *variance += (value - mean) * (value - mean) / inputs.len() as f32;
            }
        }
        // A dimension that hardly varies is not magnified without bound.
        let least = 1e-2 * variances.iter().sum::<f32>() / mean.len() as f32 + f32::MIN_POSITIVE;
        let gain = variances.iter().map(|variance| spread / variance.max(least).sqrt()).collect();
        Self { mean, gain }
    }

    fn apply(&self, rows: &[&[f32]]) -> Matrix {
        Matrix::from_fn(rows.len(), self.mean.len(), |row, out| {
            for (column, out) in out.iter_mut().enumerate() {
                *out = (rows[row][column] - self.mean[column]) * self.gain[column];
            }
        })
    }
}

fn mean_of(kernels: &Kernels, rows: &[&[f32]]) -> Vec<f32> {
    let mut mean = vec![0.0; rows[0].len()];
    for row in rows {
        kernels.add_times(&mut mean, 1.0 / rows.len() as f32, row);
    }
    mean
}

/// One feature that took part in rebuilding one row.
#[derive(Clone, Copy)]
struct Firing {
    feature: usize,
    row: usize,
    /// Whether it is a dead feature, which is in the auxiliary loss alone.
    is_auxiliary: bool,
    value: f32,
    /// The loss's derivative with respect to `value`.
    derivative: f32,
}

impl Firing {
    /// Each row of a batch has two rows of errors: its own, and then the auxiliary one.
    fn error_row(&self) -> usize {
        2 * self.row + usize::from(self.is_auxiliary)
    }
}

impl<'a> Learner<'a> {
    /// Starts from random directions, around the mean of some rows.
    pub fn new(settings: &'a Training, kernels: &Kernels, kind: Rows, rows: &[&[f32]]) -> Self {
        let input_width = if kind == Rows::Values { 0 } else { rows[0].len() / 2 };
        let (inputs, rows): (Vec<_>, Vec<_>) =
            rows.iter().map(|row| row.split_at(input_width)).unzip();
        let width = rows[0].len();
        let features = settings.count(width);
        let mean = mean_of(kernels, &rows);
        let square =
            rows.iter().map(|row| kernels.inner(row, row)).sum::<f32>() / rows.len() as f32;
        let spread = ((square - kernels.inner(&mean, &mean)).abs() / width as f32).sqrt();
        let directions = Matrix::from_fn(features, width, |feature, row| {
            let mut random = Random::stream(!settings.seed, feature as u64);
            row.fill_with(|| random.normal());
            make_unit(kernels, row);
        });
        Self {
            settings,
            kernels: kernels.clone(),
            encoder: Learned::new(directions.clone()),
            decoder: Learned::new(directions),
            encoder_bias: Learned::new(Matrix::zeros(1, features)),
            decoder_bias: Learned::new(Matrix::of_row(&mean)),
            idle: Matrix::zeros(1, features),
            spread,
            step: 0,
            standardizer: (input_width > 0).then(|| Standardizer::new(kernels, &inputs, spread)),
        }
    }

    pub fn learn(&mut self, rows: &[&[f32]]) -> Result<()> {
        let features = self.decoder.values.rows();
        let width = self.decoder.values.columns();
        let targets = Matrix::from_fn(rows.len(), width, |row, target| {
            target.copy_from_slice(&rows[row][rows[row].len() - width..]);
            self.kernels.add_times(target, -1.0, &self.decoder_bias.values[0]);
        });
        let standardized = self.standardizer.as_ref().map(|standardizer| standardizer.apply(rows));
        let inputs = standardized.as_ref().unwrap_or(&targets);
        let mut errors = Matrix::zeros(2 * rows.len(), width);
        let firings = self.rebuild(inputs, &targets, &mut errors)?;

        let mut by_feature = vec![Vec::new(); features];
        let mut encoder_bias_gradient = Matrix::zeros(1, features);
        self.idle[0].iter_mut().for_each(|idle| *idle += 1.0);
        for firing in firings.into_iter().flatten() {
            by_feature[firing.feature].push(firing);
            encoder_bias_gradient[0][firing.feature] += firing.derivative;
            if !firing.is_auxiliary {
                self.idle[0][firing.feature] = 0.0;
            }
        }
        let decoder_bias_gradient = self.decoder_bias_gradient(&encoder_bias_gradient, &errors)?;

        let kernels = &self.kernels;
        let encoder_gradient = |feature: usize, _: &[f32], gradient: &mut [f32]| {
            for firing in &by_feature[feature] {
                kernels.add_times(gradient, firing.derivative, &inputs[firing.row]);
            }
        };
        let decoder_gradient = |feature: usize, direction: &[f32], gradient: &mut [f32]| {
            for firing in &by_feature[feature] {
                kernels.add_times(gradient, firing.value, &errors[firing.error_row()]);
            }
            // A direction keeps its length, so the gradient along it counts for nothing.
            kernels.add_times(gradient, -kernels.inner(gradient, direction), direction);
        };
        let step = self.step;
        let rate = self.settings.rate_at(step);
        self.encoder.descend_rows(step, rate, encoder_gradient, |_| ());
        self.decoder.descend_rows(step, rate, decoder_gradient, |row| make_unit(kernels, row));
        self.encoder_bias.descend(step, rate * self.spread, &encoder_bias_gradient);
        self.decoder_bias.descend(step, rate * self.spread, &decoder_bias_gradient);
        self.step += 1;
        Ok(())
    }

    /// Encodes and decodes each input. It writes both errors, each times its loss's weight, and
    /// returns the features that took part.
    fn rebuild(
        &self,
        inputs: &Matrix,
        targets: &Matrix,
        errors: &mut Matrix,
    ) -> Result<Vec<Vec<Firing>>> {
        let Training { active, batch, .. } = *self.settings;
        let kernels = &self.kernels;
        let decoder = &self.decoder.values;
        let weights = self.encoder.values.weights().transposed();
        let bias = Some(&self.encoder_bias.values[0]);
        let encoded = kernels.multiply_rows(inputs.iter(), weights, bias)?;
        let patience = (PATIENCE * decoder.rows() / active / batch).max(2) as f32;
        let dead: Vec<usize> =
            (0..decoder.rows()).filter(|&feature| self.idle[0][feature] >= patience).collect();

        let rebuild_row = |(row, errors): (usize, &mut [&mut [f32]])| {
            let of_dead: Vec<_> = dead.iter().map(|&feature| encoded[row][feature]).collect();
            let strongest_dead = largest(&of_dead, 2 * active).into_iter();
            let revived: Active =
                strongest_dead.map(|(index, value)| (dead[index], value)).collect();
            let losses = [(false, largest(&encoded[row], active), 1.0), (true, revived, AUXILIARY)];
            let mut residual: Vec<_> = targets[row].iter().map(|x| -x).collect();
            let mut firings = Vec::new();
            for ((is_auxiliary, features, weight), error) in losses.into_iter().zip(errors) {
                for &(feature, value) in &features {
                    kernels.add_times(&mut residual, value, &decoder[feature]);
                }
                kernels.add_times(error, weight, &residual);
                for (feature, value) in features {
                    let derivative = kernels.inner(error, &decoder[feature]);
                    firings.push(Firing { feature, row, is_auxiliary, value, derivative });
                }
            }
            firings
        };
        Ok(errors.rows_mut().par_chunks_mut(2).enumerate().map(rebuild_row).collect())
    }

    /// The decoder's bias is added to the output, so its gradient has a part from each error. An
    /// autoencoder also subtracts it from the input, which gives a part through the encoder.
    fn decoder_bias_gradient(&self, of_encoder_bias: &Matrix, errors: &Matrix) -> Result<Matrix> {
        let mut gradient = Matrix::zeros(1, errors.columns());
        if self.standardizer.is_none() {
            gradient = self.kernels.multiply(of_encoder_bias, self.encoder.values.weights())?;
            gradient[0].iter_mut().for_each(|x| *x = -*x);
        }
        for error in errors.iter().step_by(2) {
            self.kernels.add_times(&mut gradient[0], 1.0, error);
        }
        if !gradient[0].iter().all(|x| x.is_finite()) {
            return Err(Error::NotFinite("the autoencoder's error".into()));
        }
        Ok(gradient)
    }

    pub fn finish(self, site: Option<Site>) -> Sae {
        Sae {
            encoder: self.encoder.values,
            decoder: self.decoder.values,
            encoder_bias: self.encoder_bias.values.to_vec(),
            decoder_bias: self.decoder_bias.values.to_vec(),
            subtracts: true,
            gate: Gate::TopK(self.settings.active),
            site,
            normalization: Normalization::None,
            origin: Origin::default(),
            centred: None,
            value_bias: Vec::new(),
            hook: None,
            may_transcode: false,
            kernels: self.kernels,
        }
    }
}

/// Scales a row to length 1.
fn make_unit(kernels: &Kernels, row: &mut [f32]) {
    let scale = kernels.inner(row, row).sqrt().recip();
    row.iter_mut().for_each(|x| *x *= scale);
}

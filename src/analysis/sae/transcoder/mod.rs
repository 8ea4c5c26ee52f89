//! Transcoders: sparse stand-ins for MLPs (Dunefsky et al. 2024).
//!
//! ```text
//! features = gate(input · encoder + encoder bias)
//! output   = features · decoder + decoder bias + input · skip
//! ```
//!
//! A cross-layer transcoder's features have a decoder for each later layer too (Ameisen et al.
//! 2025). The weights stay in their files, and of a decoder only the active features' rows are read.
//!
//! | file | job |
//! |---|---|
//! | `set` | the transcoders of a model's layers, together |
//! | `find` | which files make up a set |
//! | `circuit_tracer` | a set that has a `config.yaml` |
//! | `folder` | one layer's folder, from SAELens, sparsify or Gemma Scope |
//! | `weights` | one layer's tensors, under each library's names |
//! | `train`, `evaluate` | making a set, and measuring one |

mod circuit_tracer;
mod evaluate;
mod find;
mod folder;
mod set;
mod train;
mod weights;

pub use evaluate::TranscoderEvaluation;
pub(super) use find::origin_of_set;
use rayon::prelude::*;
pub use set::Transcoders;

use super::{Active, gate::largest, origin::Origin};
use crate::{
    Activations, Error, Result, Site, SiteKind,
    analysis::tokens,
    error::ensure,
    kernels::{Kernels, Matrix},
    tensors::StoredMatrix,
};

/// The features of one layer. [`Transcoders`] opens them.
///
/// ```
/// use residuum::analysis::sae::{Training, Transcoders};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let transcoders = Transcoders::train(&model, &corpus, &[1], &Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// let transcoder = transcoders.layer(1).unwrap();
/// let trace = model.trace(&[5, 17, 42])?;
/// let features = transcoder.encode(trace.activations(transcoder.input())?)?;
/// assert_eq!(features[2].len(), 4);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Transcoder {
    place: Place,
    /// A row for each feature.
    encoder: StoredMatrix,
    encoder_bias: Vec<f32>,
    gate: Gate,
    decoder: Decoder,
    decoder_bias: Vec<f32>,
    /// From the input to the output.
    skip: Option<StoredMatrix>,
    origin: Origin,
    kernels: Kernels,
}

/// Where a transcoder reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Place {
    layer: usize,
    input: SiteKind,
    output: SiteKind,
}

/// Which features are active. An active feature's value is what the encoder gave.
#[derive(Clone, Debug)]
enum Gate {
    /// Those above their thresholds: JumpReLU, or with thresholds of zero ReLU.
    Above(Vec<f32>),
    /// So many of the largest, if they are positive: TopK.
    Largest(usize),
    /// So many of the largest, whatever their sign: circuit-tracer's TopK.
    LargestOfAnySign(usize),
}

#[derive(Clone, Debug)]
struct Decoder {
    /// Each feature has `stride` rows in a row, one for each layer. It is 1 unless they cross layers.
    rows: StoredMatrix,
    stride: usize,
    /// Which of a feature's rows is for its own layer. Any before that are unused.
    own: usize,
}

impl Transcoder {
    /// The site that it reads.
    pub fn input(&self) -> Site {
        self.place.input.at(self.place.layer)
    }

    /// The site whose values it predicts.
    pub fn output(&self) -> Site {
        self.place.output.at(self.place.layer)
    }

    /// The number of features.
    pub fn features(&self) -> usize {
        self.encoder.rows()
    }

    /// How many layers its features write at, from its own on: 1, unless they cross layers.
    pub fn reach(&self) -> usize {
        self.decoder.stride - self.decoder.own
    }

    /// The matrix that takes the input straight to the output, if it is a skip transcoder.
    pub fn skip(&self) -> Option<&StoredMatrix> {
        self.skip.as_ref()
    }

    /// What its output has when no feature is active and the input is zero.
    pub fn output_bias(&self) -> &[f32] {
        &self.decoder_bias
    }

    /// Each row's features.
    ///
    /// # Errors
    /// If the rows have another width, or a feature is not finite.
    pub fn encode(&self, rows: &Activations) -> Result<Vec<Active>> {
        let weights = self.encoder.weights().transposed();
        let bias = Some(&self.encoder_bias[..]);
        let mut features = Vec::new();
        for block in rows.rows().collect::<Vec<_>>().chunks(tokens::BLOCK) {
            let encoded = self.kernels.multiply_rows(block.iter().copied(), weights, bias)?;
            let gated = (0..block.len()).into_par_iter().map(|row| self.gate.apply(&encoded[row]));
            features.extend(gated.collect::<Result<Vec<_>>>()?);
        }
        Ok(features)
    }

    /// A row for each of some features: the direction that it reads.
    ///
    /// # Errors
    /// If there is no such feature.
    pub fn encoder_rows(&self, features: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        self.encoder.gather_rows(self.checked(features)?)
    }

    /// A row for each of some features: what it writes at a layer for each unit of its value.
    ///
    /// # Errors
    /// If there is no such feature, or they do not write at that layer.
    pub fn decoder_rows(
        &self,
        features: impl IntoIterator<Item = usize>,
        layer: usize,
    ) -> Result<Matrix> {
        let own_layer = self.place.layer;
        ensure!(self.writes_at(layer), "the features of layer {own_layer} do not write at {layer}");
        let Decoder { rows, stride, own } = &self.decoder;
        let row_of = |feature: usize| feature * stride + own + layer - own_layer;
        rows.gather_rows(self.checked(features)?.into_iter().map(row_of))
    }

    /// Whether its features write at a layer.
    pub fn writes_at(&self, layer: usize) -> bool {
        layer.checked_sub(self.place.layer).is_some_and(|later| later < self.reach())
    }

    fn checked(&self, features: impl IntoIterator<Item = usize>) -> Result<Vec<usize>> {
        let count = self.features();
        let layer = self.place.layer;
        let check = |feature| {
            ensure!(feature < count, "there is no feature {feature}: layer {layer} has {count}");
            Ok(feature)
        };
        features.into_iter().map(check).collect()
    }
}

impl Gate {
    fn apply(&self, encoded: &[f32]) -> Result<Active> {
        // A fold has no early exit, so the compiler can vectorise it.
        if !encoded.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(Error::NotFinite("a feature".into()));
        }
        Ok(match self {
            Self::Largest(count) => largest(encoded, *count),
            Self::LargestOfAnySign(count) => {
                let mut active: Active = encoded.iter().copied().enumerate().collect();
                if *count < active.len() {
                    active.select_nth_unstable_by(*count, |a, b| {
                        b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
                    });
                    active.truncate(*count);
                }
                active.sort_unstable_by_key(|&(feature, _)| feature);
                // This is a copy, so that a row does not keep the room of all the features.
                active.iter().copied().filter(|&(_, value)| value != 0.0).collect()
            }
            Self::Above(thresholds) => (encoded.iter().copied().enumerate())
                .filter(|&(feature, value)| value > thresholds[feature] && value != 0.0)
                .collect(),
        })
    }
}

//! Random errors as large as the rounding of a sound implementation.
//!
//! Worst-case bounds grow by a large factor with each step, and would excuse any fault. Running the
//! plain model under this noise shows instead what rounding does to these weights and this prompt.

use std::{fmt, str::FromStr};

use rand_pcg::{
    Pcg64,
    rand_core::{RngCore, SeedableRng},
};

use crate::{Error, Model, Result, Site, SiteKind::*};

/// The precision in which an implementation keeps its activations. Sums are taken to run in `f32`.
///
/// ```
/// use residuum::{SiteKind, reference::{Dump, Precision, verify_against}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let mut dump = Dump::new(&model, &[5, 17])?;
/// let site = SiteKind::MlpOut.at(1);
/// dump.insert(site, model.trace(&[5, 17])?.activations(site)?)?;
/// // What passes as `f32` passes under the wider allowance of `bf16` too.
/// assert!(verify_against(&dump, Precision::Bf16)?.ok());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 24 significant bits.
    #[default]
    F32,
    /// 11 significant bits. It serves for TF32 too.
    F16,
    /// 8 significant bits.
    Bf16,
}

impl Precision {
    /// The largest relative error of one rounding.
    fn unit(self) -> f64 {
        match self {
            Self::F32 => 1.0 / 16_777_216.0,
            Self::F16 => 1.0 / 2048.0,
            Self::Bf16 => 1.0 / 256.0,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [Self::F32, Self::F16, Self::Bf16].into_iter().find(|p| p.to_string() == name);
        known.ok_or_else(|| Error::Input(format!("{name:?} is not one of f32, f16, bf16")))
    }
}

pub(super) struct Noise<'a> {
    model: &'a Model,
    precision: Precision,
    random: Pcg64,
}

impl<'a> Noise<'a> {
    pub fn new(model: &'a Model, precision: Precision, seed: u64) -> Self {
        Self { model, precision, random: Pcg64::seed_from_u64(seed) }
    }

    /// Uniform between −1 and 1.
    fn draw(&mut self) -> f64 {
        f64::from(self.random.next_u32().cast_signed()) / 2_147_483_648.0
    }

    /// The error of computing a row: its sums' roundings, which add up as a random walk, and one
    /// more to store it.
    pub fn compute(&mut self, site: Option<Site>, position: usize, row: &mut [f64]) {
        let dims = self.model.dims();
        let terms = match site.map(|site| site.kind) {
            None | Some(Q | K | V | MlpPre | MlpLinear) => dims.d_model,
            Some(Z) => position + 1,
            Some(AttnOut) => dims.heads * dims.d_head,
            Some(MlpOut) => dims.d_mlp,
            // An exponential, a division and the like: a few roundings each.
            Some(Pattern | MlpPost) => 16,
            Some(_) => 0,
        };
        let typical = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64).sqrt();
        let walk = Precision::F32.unit() * (terms as f64).sqrt() / 2.0;
        for x in row {
            *x += self.draw() * (walk * (typical + x.abs()) + self.precision.unit() * x.abs());
        }
    }

    /// The error of steps that read a row and have no site of their own: norms, rotation, scores.
    pub fn consume(&mut self, site: Site, position: usize, row: &mut [f64]) {
        let mut unit = 2.0 * self.precision.unit();
        if matches!(site.kind, Q | K) {
            // A score's sum. Also an angle in `f32`, whose error grows with the position.
            let rotary = self.model.blocks()[site.layer].attention.rotation.is_some();
            let angle = if rotary { position as f64 } else { 0.0 };
            unit += Precision::F32.unit() * ((self.model.dims().d_head as f64).sqrt() + angle);
        }
        row.iter_mut().for_each(|x| *x += self.draw() * unit * *x);
    }
}

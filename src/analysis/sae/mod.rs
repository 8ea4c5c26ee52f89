//! Sparse autoencoders: a site's values as a few features out of many.

mod evaluate;
mod file;
mod learner;
mod splice;
mod train;

pub use evaluate::{Evaluation, Quality};
use rayon::prelude::*;
pub use splice::{Change, Splice};
pub use train::{Training, train, train_on};

use super::{Extremes, Triggers, tokens};
use crate::{
    Activations, Corpus, Error, Model, Result, Site, SiteKind,
    error::ensure,
    kernels::{Kernels, Matrix},
    limits,
};

/// The features of one row that are not zero, by rising index.
pub type Active = Vec<(usize, f32)>;

/// An encoder and a decoder.
#[derive(Clone, Debug)]
pub struct Sae {
    /// A row for each feature, in both.
    encoder: Matrix,
    decoder: Matrix,
    encoder_bias: Vec<f32>,
    decoder_bias: Vec<f32>,
    /// Whether the decoder's bias is subtracted from the input.
    subtracts: bool,
    gate: Gate,
    site: Option<Site>,
    centred: bool,
    kernels: Kernels,
}

/// Which of the positive features stay.
#[derive(Clone, Debug)]
enum Gate {
    All,
    Top(usize),
    Above(Vec<f32>),
}

/// The `count` largest positive values, with their indices, by rising index.
fn largest(values: &[f32], count: usize) -> Active {
    // At least `count` values reach the `count`-th largest of some groups' maxima, so only those are ranked.
    let mut maxima = vec![0.0f32; 4 * count.clamp(1, values.len().max(1))];
    for part in values.chunks(maxima.len()) {
        maxima
            .iter_mut()
            .zip(part)
            .for_each(|(most, &value)| *most = if value > *most { value } else { *most });
    }
    let last = maxima.len() / 4 - 1;
    let floor = maxima.select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1.max(f32::from_bits(1));
    let mut active: Active =
        values.iter().copied().enumerate().filter(|&(_, value)| value >= floor).collect();
    active.sort_by(|a, b| b.1.total_cmp(&a.1));
    active.truncate(count);
    active.sort_unstable_by_key(|&(feature, _)| feature);
    active
}

impl Sae {
    /// The width of the rows that it takes.
    pub fn width(&self) -> usize {
        self.decoder.columns()
    }

    /// The number of features.
    pub fn features(&self) -> usize {
        self.decoder.rows()
    }

    /// The site that it is for, if its file or [`at`](Self::at) said.
    pub fn site(&self) -> Option<Site> {
        self.site
    }

    /// The same autoencoder, for a site.
    #[must_use]
    pub fn at(self, site: Site) -> Self {
        Self { site: Some(site), ..self }
    }

    /// Whether each row's mean is removed before encoding, and put back in its reconstruction.
    /// Autoencoders that were trained on TransformerLens's centred weights need it.
    #[must_use]
    pub fn centred(self, centred: bool) -> Self {
        Self { centred, ..self }
    }

    /// The same autoencoder on another back end. Results keep their bits.
    ///
    /// # Errors
    /// If the CPU lacks it.
    pub fn with_isa(self, isa: crate::kernels::Isa) -> Result<Self> {
        Ok(Self { kernels: Kernels::new(isa)?, ..self })
    }

    /// What a feature adds to the reconstruction for each unit of its value.
    ///
    /// # Errors
    /// If there is no such feature.
    pub fn direction(&self, feature: usize) -> Result<&[f32]> {
        let count = self.features();
        self.decoder
            .get(feature)
            .ok_or_else(|| Error::Input(format!("there is no feature {feature} among {count}")))
    }

    /// The site, which must be known and fit the model.
    fn site_in(&self, model: &Model) -> Result<Site> {
        let site = self.site.ok_or_else(|| {
            Error::Input("the autoencoder names no site that is known here; give one".into())
        })?;
        model.check_site(site)?;
        let width = site.kind.width(model.dims(), 0);
        ensure!(
            width == self.width(),
            "the autoencoder takes rows of {} values, and {site} has {width}",
            self.width()
        );
        Ok(site)
    }

    fn offset(&self, row: &[f32]) -> f32 {
        if self.centred { row.iter().sum::<f32>() / row.len() as f32 } else { 0.0 }
    }

    /// Each row's features.
    ///
    /// # Errors
    /// If the rows have another width, or a feature is not finite.
    pub fn encode(&self, rows: &Activations) -> Result<Vec<Active>> {
        ensure!(
            rows.width() == self.width(),
            "the autoencoder takes rows of {} values, not {}",
            self.width(),
            rows.width()
        );
        let mut found = Vec::new();
        for rows in rows.rows().collect::<Vec<_>>().chunks(tokens::BLOCK) {
            let input = Matrix::from_fn(rows.len(), self.width(), |row, out| {
                let offset = self.offset(rows[row]);
                out.iter_mut().zip(rows[row]).for_each(|(out, x)| *out = x - offset);
                self.kernels.add_scaled(out, -f32::from(self.subtracts), &self.decoder_bias);
            });
            let weights = self.encoder.weights().transposed();
            let all = self.kernels.affine(
                rows.len(),
                |row| input.row(row),
                weights,
                Some(&self.encoder_bias),
            );
            let gate = |row: usize| {
                let positive =
                    all.row(row).iter().copied().enumerate().filter(|&(_, value)| value > 0.0);
                let finite = all.row(row).iter().fold(true, |all, value| all & value.is_finite());
                finite.then(|| match &self.gate {
                    Gate::All => positive.collect(),
                    Gate::Top(count) => largest(all.row(row), *count),
                    Gate::Above(thresholds) => {
                        positive.filter(|&(feature, value)| value > thresholds[feature]).collect()
                    }
                })
            };
            let active: Option<Vec<Active>> = (0..rows.len()).into_par_iter().map(gate).collect();
            found.extend(active.ok_or_else(|| Error::NotFinite("a feature".into()))?);
        }
        Ok(found)
    }

    /// Replaces a row by what some features make of it. Only their directions are touched.
    fn rebuild(&self, active: &Active, row: &mut [f32]) {
        let offset = self.offset(row);
        row.iter_mut().zip(&self.decoder_bias).for_each(|(out, bias)| *out = bias + offset);
        active.iter().for_each(|&(feature, value)| {
            self.kernels.add_scaled(row, value, self.decoder.row(feature))
        });
    }

    /// Each row's features, and the rows that they decode to.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    pub fn reconstruct(&self, rows: &Activations) -> Result<(Vec<Active>, Activations)> {
        let (active, mut rebuilt) = (self.encode(rows)?, rows.clone());
        rebuilt
            .values
            .par_chunks_mut(self.width())
            .zip(&active)
            .for_each(|(row, active)| self.rebuild(active, row));
        Ok((active, rebuilt))
    }

    /// The tokens that a feature promotes and suppresses on the direct path, `count` of each.
    ///
    /// # Errors
    /// If there is no such feature, or the site does not fit the model or is not written to the stream.
    pub fn promotes(&self, model: &Model, feature: usize, count: usize) -> Result<Extremes> {
        let (site, direction) =
            (self.site_in(model)?, Matrix::from_rows(self.width(), [self.direction(feature)?]));
        let block = || &model.parts.blocks[site.layer];
        let written = match site.kind {
            SiteKind::MlpPost => self.kernels.times(&direction, block().mlp_out.weights()),
            SiteKind::Z => self.kernels.times(&direction, block().attn_out.weights()),
            SiteKind::Q | SiteKind::K | SiteKind::V | SiteKind::MlpPre => {
                return Err(Error::Input(format!("{site} has no direct path to the logits")));
            }
            _ => direction,
        };
        Extremes::of(tokens::promoted(model, written).row(0), count)
    }

    /// The `count` contexts in which each of some features is most active.
    ///
    /// # Errors
    /// As for [`Model::collect`], and if a feature or the site does not fit.
    pub fn triggers(
        &self,
        model: &Model,
        corpus: &dyn Corpus,
        features: &[usize],
        count: usize,
    ) -> Result<Vec<Triggers>> {
        features.iter().try_for_each(|&feature| self.direction(feature).map(drop))?;
        limits::check(
            "the number of contexts",
            features.len().saturating_mul(count),
            limits::CONTEXTS,
        )?;
        let mut found = vec![Triggers::default(); features.len()];
        model.collect(corpus, &[self.site_in(model)?], |tokens, tables| {
            let active = self.encode(&tables[0])?;
            found.par_iter_mut().zip(features).try_for_each(|(found, &feature)| {
                found.see(
                    tokens,
                    &active.iter().map(|row| value(row, feature)).collect::<Vec<_>>(),
                    count,
                )
            })
        })?;
        Ok(found)
    }
}

fn value(active: &Active, feature: usize) -> f32 {
    active.binary_search_by_key(&feature, |own| own.0).map_or(0.0, |found| active[found].1)
}

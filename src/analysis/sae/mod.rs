//! Sparse autoencoders, which give a site's values as a few features out of many, and transcoders,
//! which give an MLP's output in the same way from its input.

mod coder;
mod coverage;
mod evaluate;
mod file;
mod formats;
mod gate;
mod hooks;
mod learner;
mod location;
mod model_name;
mod origin;
mod splice;
mod train;
mod transcoder;

pub use evaluate::{Quality, SaeEvaluation};
pub use model_name::model_of;
use rayon::prelude::*;
pub use splice::{Change, FeatureSweep, Splice};
pub use train::{Training, train, train_on};
pub use transcoder::{Transcoder, TranscoderEvaluation, Transcoders};

use self::{
    coder::{Coder, Normalization},
    gate::Gate,
    origin::Origin,
};
use super::{Extremes, Triggers, tokens};
use crate::{
    Activations, Corpus, Error, Model, Result, Site, SiteKind,
    error::ensure,
    kernels::{Kernels, Matrix},
    limits,
};

/// The features of one row that are not zero, by rising index.
///
/// ```
/// use residuum::{SiteKind, analysis::sae::Active};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let sae = residuum::analysis::sae::train(&model, &corpus, residuum::SiteKind::ResidPre.at(1), &residuum::analysis::sae::Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let active: Active = sae.encode(trace.activations(SiteKind::ResidPre.at(1))?)?.remove(2);
/// assert!(active.iter().all(|&(feature, value)| feature < sae.features() && value > 0.0));
/// # Ok::<(), residuum::Error>(())
/// ```
pub type Active = Vec<(usize, f32)>;

const MAY_TRANSCODE: &str = "nothing says whether this is an autoencoder or a transcoder, and Gemma \
    Scope's have the same tensors. Keep it in folders that are named as published, such as \
    gemma-scope-2b-pt-mlp/layer_7 or gemma-scope-2b-pt-transcoders/layer_7";

/// An encoder and a decoder.
///
/// ```
/// use residuum::{SiteKind, analysis::sae::{Training, train}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// let site = SiteKind::ResidPre.at(1);
/// let settings = Training::default().active(4).steps(5).batch(32);
/// let sae = train(&model, &corpus, site, &settings, None, &|_, _| ())?; // or `Sae::load`
/// let features = sae.encode(model.trace(&[5, 17, 42])?.activations(site)?)?;
/// assert!(features.iter().all(|active| active.len() <= 4));
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// What its files call the site, for the message if that name is not known.
    hook: Option<hooks::Hook>,
    /// Whether its files could as well be a transcoder's.
    may_transcode: bool,
    normalization: Normalization,
    origin: Origin,
    /// Whether each row's mean is removed, if the user or [`Sae::for_model`] has settled that.
    centred: Option<bool>,
    /// What [`Sae::for_model`] found that each row must lose. It is empty if nothing.
    value_bias: Vec<f32>,
    kernels: Kernels,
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

    /// The memory that its weights take.
    pub fn bytes(&self) -> usize {
        2 * self.features() * self.width() * size_of::<f32>()
    }

    /// The site that it is for, if its file or [`at`](Self::at) said. Where the file names a module
    /// of transformers, this is sure only after [`for_model`](Self::for_model), since a norm may or
    /// may not follow that module.
    pub fn site(&self) -> Option<Site> {
        self.site
    }

    /// The same autoencoder, for a site.
    #[must_use]
    pub fn at(self, site: Site) -> Self {
        Self { site: Some(site), value_bias: Vec::new(), ..self }
    }

    /// Settles whether each row's mean is removed before encoding, and put back in its
    /// reconstruction. Without this, whatever takes a model decides as [`for_model`](Self::for_model) does.
    #[must_use]
    pub fn centred(self, centred: bool) -> Self {
        Self { centred: Some(centred), ..self }
    }

    /// Whether [`encode`](Self::encode) removes each row's mean. Unless that has been settled, it
    /// does only if the config has `center_writing_weights`.
    pub fn is_centred(&self) -> bool {
        self.centred.unwrap_or_else(|| {
            self.origin.states_centring() && self.site.is_some_and(origin::is_in_the_stream)
        })
    }

    /// Whether it was trained on sequences that start with the beginning-of-text token, if that is
    /// known. The corpora and tasks that it is given should be made in the same way.
    pub fn prepends_bos(&self) -> Option<bool> {
        self.origin.prepends_bos
    }

    /// Says whether it was trained on sequences that start with the beginning-of-text token.
    /// [`save`](Self::save) records that.
    #[must_use]
    pub fn prepend_bos(mut self, prepends_bos: bool) -> Self {
        self.origin.prepends_bos = Some(prepends_bos);
        self
    }

    /// The same autoencoder on another back end. Results keep their bits.
    ///
    /// # Errors
    /// If the CPU lacks it.
    pub fn with_isa(self, isa: crate::kernels::Isa) -> Result<Self> {
        Ok(Self { kernels: Kernels::new(isa)?, ..self })
    }

    /// What a feature adds to the reconstruction for each unit of its value. Where rows are
    /// normalised, that is before the reconstruction is scaled back to the row's size.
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
        let site = self.site.ok_or_else(|| match &self.hook {
            Some(hook) => hook.refuse("no site of that name is known here; give one"),
            None if self.may_transcode => {
                Error::Input(format!("{MAY_TRANSCODE}, or give its site"))
            }
            None => Error::Input("the autoencoder names no site; give one".into()),
        })?;
        // A site that no transcoder reads or predicts settles what it is.
        let is_of_an_mlp = matches!(
            site.kind(),
            SiteKind::ResidMid
                | SiteKind::MlpIn
                | SiteKind::MlpUnit
                | SiteKind::MlpNormed
                | SiteKind::MlpRaw
                | SiteKind::MlpOut
        );
        ensure!(!(self.may_transcode && is_of_an_mlp), "{MAY_TRANSCODE}");
        let site = hooks::in_model(site, model);
        model.check_site(site)?;
        let width = site.width(model.dims(), 0);
        ensure!(
            width == self.width(),
            "the autoencoder takes rows of {} values, and {site} has {width}",
            self.width()
        );
        Ok(site)
    }

    /// The memory of a block of rows' features, which are dense until they are gated.
    fn encoding_bytes(&self) -> usize {
        Matrix::bytes_for(tokens::BLOCK, self.features())
    }

    /// How rows are encoded when no model is known.
    fn coder(&self) -> Coder<'_> {
        Coder { sae: self, centres: self.is_centred() }
    }

    /// Rows as this autoencoder takes them. One of `z` may be given a row for each head, as in
    /// TransformerLens's `[position, head, d_head]`, and each position's are then put side by side.
    #[must_use]
    pub fn join_heads(&self, rows: Activations) -> Activations {
        let is_by_head = self.site.is_some_and(|site| site.kind() == SiteKind::Z)
            && self.width().is_multiple_of(rows.width())
            && rows.as_slice().len().is_multiple_of(self.width());
        if !is_by_head {
            return rows;
        }
        Activations::new(rows.as_slice().to_vec(), self.width()).unwrap_or(rows)
    }

    /// Each row's features. For rows that come from a model, call [`for_model`](Self::for_model) first.
    ///
    /// # Errors
    /// If the rows have another width, or a feature is not finite.
    pub fn encode(&self, rows: &Activations) -> Result<Vec<Active>> {
        self.coder().encode(rows)
    }

    /// Each row's features, and the rows that they decode to.
    ///
    /// # Errors
    /// As for [`encode`](Self::encode).
    pub fn reconstruct(&self, rows: &Activations) -> Result<(Vec<Active>, Activations)> {
        self.coder().reconstruct(rows)
    }

    /// The tokens that a feature promotes and suppresses on the direct path, `count` of each.
    ///
    /// # Errors
    /// If there is no such feature, or the site does not fit the model or is not written to the stream.
    pub fn promotes(&self, model: &Model, feature: usize, count: usize) -> Result<Extremes> {
        let site = self.site_in(model)?;
        let direction = Matrix::of_row(self.direction(feature)?);
        let layer = site.layer().unwrap_or(0);
        // The direction goes through whatever lies between its site and the stream.
        let written = match site.kind() {
            SiteKind::Z => {
                let attention = model.block(layer)?.attention();
                let output = self.kernels.multiply(&direction, attention.output().weights())?;
                tokens::through_norm(attention.norm_after(), output)
            }
            SiteKind::AttnRaw => {
                tokens::through_norm(model.block(layer)?.attention().norm_after(), direction)
            }
            SiteKind::MlpPost => {
                let mlp = model.mlp(layer)?;
                let values = mlp.values(0..self.width())?;
                let output = self.kernels.multiply(&direction, values.weights())?;
                tokens::through_norm(mlp.norm_after(), output)
            }
            SiteKind::MlpRaw => tokens::through_norm(model.mlp(layer)?.norm_after(), direction),
            kind if kind != SiteKind::MlpIn && origin::is_in_the_stream(site) => direction,
            _ => return Err(Error::Input(format!("{site} has no direct path to the logits"))),
        };
        Extremes::of(&tokens::promoted(model, written)?[0], count)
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
        let (site, coder) = self.coder_in(model)?;
        let _encoding = model.count_memory(self.encoding_bytes());
        let mut triggers = vec![Triggers::default(); features.len()];
        model.collect(corpus, &[site], |tokens, tables| {
            let rows = coder.encode(&tables[0])?;
            triggers.par_iter_mut().zip(features).try_for_each(|(triggers, &feature)| {
                self.origin.coverage.show(triggers, tokens, &rows, feature, count)
            })
        })?;
        Ok(triggers)
    }
}

/// A feature's value in one row.
fn value(active: &Active, feature: usize) -> f32 {
    let place = active.binary_search_by_key(&feature, |&(feature, _)| feature);
    place.map_or(0.0, |place| active[place].1)
}

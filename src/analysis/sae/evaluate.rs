//! How well an autoencoder does, beside principal components.

use serde::Serialize;

use super::{Coder, Sae, coverage::Coverage};
use crate::analysis::vectors::SameLength;
use crate::{
    Activations, Corpus, Error, Intervention, Keep, Logits, Model, Result, Run, Site, SiteKind,
    analysis::{linalg, loss, moments::Moments},
    error::ensure,
    kernels::Matrix,
};

/// How good some reconstructions are.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let sae = residuum::analysis::sae::train(&model, &corpus, residuum::SiteKind::ResidPre.at(1), &residuum::analysis::sae::Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// let quality = sae.evaluate(&model, &corpus, None)?.sae;
/// assert!(quality.variance_explained < 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Quality {
    /// One minus the squared error over the variance.
    pub variance_explained: f64,
    /// The mean next-token loss with the reconstructions in the site's place, in nats.
    pub loss: f64,
    /// `(zero_loss − loss) / (zero_loss − clean_loss)`.
    pub loss_recovered: f64,
}

/// The result of [`Sae::evaluate`]. Each sequence's first position is neither counted nor replaced,
/// nor is any that the config says was left out of training.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let sae = residuum::analysis::sae::train(&model, &corpus, residuum::SiteKind::ResidPre.at(1), &residuum::analysis::sae::Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// // Principal components are fitted on the second corpus, for comparison.
/// let evaluation = sae.evaluate(&model, &corpus, Some(&corpus))?;
/// assert!(evaluation.l0 > 0.0 && evaluation.pca.is_some());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SaeEvaluation {
    /// The positions that were counted.
    pub positions: usize,
    /// The mean number of active features.
    pub l0: f64,
    /// The features that were never active.
    pub dead: usize,
    /// The model's own loss.
    pub clean_loss: f64,
    /// The loss with zeros in the site's place.
    pub zero_loss: f64,
    /// The autoencoder's reconstructions.
    #[serde(flatten)]
    pub sae: Quality,
    /// Those of as many principal components as `l0`, rounded up.
    pub pca: Option<Quality>,
}

/// Principal components, which an autoencoder has to beat to be worth its cost.
struct Pca {
    mean: Vec<f32>,
    /// A row for each component.
    components: Matrix,
}

impl Pca {
    /// The memory that a fit takes. The decomposition works in several square matrices of `f64`.
    fn bytes_to_fit(width: usize) -> usize {
        const SQUARES: usize = 10;
        Moments::bytes(width) + SQUARES * width * width * size_of::<f64>()
    }

    fn fit(
        model: &Model,
        corpus: &dyn Corpus,
        site: Site,
        coverage: &Coverage,
        count: usize,
    ) -> Result<Self> {
        let mut moments = Moments::new(model.kernels(), site.width(model.dims(), 0))?;
        model.collect(corpus, &[site], |tokens, tables| {
            coverage.counted(tokens)?.into_iter().try_for_each(|at| moments.add(&tables[0][at]))
        })?;
        let mean = moments.mean();
        let mut covariance = moments.into_second_moment()?;
        covariance.for_each_row(|row, values| model.kernels().add_times(values, -mean[row], &mean));
        Ok(Self { mean, components: linalg::svd(&covariance)?.left.first_rows(count) })
    }

    fn reconstruct(&self, model: &Model, rows: &Activations) -> Result<Activations> {
        let kernels = model.kernels();
        let mut centred = Matrix::stack(rows.width(), rows.rows())?;
        centred.for_each_row(|_, row| kernels.add_times(row, -1.0, &self.mean));
        let coordinates = kernels.multiply_transposed(&centred, &self.components)?;
        let mut rebuilt = kernels.multiply(&coordinates, self.components.weights())?;
        rebuilt.for_each_row(|_, row| kernels.add_times(row, 1.0, &self.mean));
        Ok(Activations::from(&rebuilt))
    }
}

/// What a first pass over the corpus counts.
struct Usage {
    positions: usize,
    /// For each feature, the positions at which it was active.
    uses: Vec<u64>,
    /// The rows' summed squared distance from their mean.
    total_variance: f64,
}

impl Usage {
    fn count(model: &Model, corpus: &dyn Corpus, site: Site, coder: Coder) -> Result<Self> {
        let mut uses = vec![0; coder.sae.features()];
        let mut positions = 0;
        let mut sums = vec![0.0; coder.sae.width()];
        let mut squares = 0.0;
        model.collect(corpus, &[site], |tokens, tables| {
            let features = coder.encode(&tables[0])?;
            for position in coder.sae.origin.coverage.counted(tokens)? {
                features[position].iter().for_each(|&(feature, _)| uses[feature] += 1);
                let row = &tables[0][position];
                sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
                squares += f64::from(model.kernels().inner(row, row));
                positions += 1;
            }
            Ok(())
        })?;
        ensure!(positions > 1, "{TOO_FEW_COVERED}");
        let of_mean = sums.iter().map(|sum| sum * sum).sum::<f64>() / positions as f64;
        Ok(Self { positions, uses, total_variance: squares - of_mean })
    }
}

/// What it costs to put some other values in the site's place, summed over the corpus.
#[derive(Clone, Copy, Default)]
struct Cost {
    loss: f64,
    squared_error: f64,
}

pub(super) const TOO_FEW_COVERED: &str = "the corpus needs at least two positions that `exclude_special_tokens` and `seqpos_slice` leave";

/// The length of a corpus's longest sequence.
pub(super) fn longest(corpus: &dyn Corpus) -> Result<usize> {
    corpus.sequences().try_fold(0, |longest, tokens| Ok(tokens?.len().max(longest)))
}

impl Sae {
    /// Measures the autoencoder on a corpus. Given the corpus that it was trained on, principal
    /// components are fitted there and measured too.
    ///
    /// # Errors
    /// As for [`Model::collect`], and if the site does not fit or the corpus is too short.
    pub fn evaluate(
        &self,
        model: &Model,
        corpus: &dyn Corpus,
        training: Option<&dyn Corpus>,
    ) -> Result<SaeEvaluation> {
        let (site, coder) = self.coder_in(model)?;
        // Reading a text is quick beside running the model on it, so its faults are found first.
        let len = longest(corpus)?;
        ensure!(len > 2, "the corpus needs at least three tokens in a row");
        if let Some(training) = training {
            ensure!(longest(training)? > 1, "the components need at least two tokens in a row");
        }
        // A sequence has four versions of the site, each with its patch and its final stream.
        let versions = 8 * Matrix::bytes_for(len, self.width());
        let streams = Keep::streams(model).bytes(model, len)
            + 5 * Matrix::bytes_for(len, model.dims().d_model);
        let tables = self.encoding_bytes()
            + versions
            + training.map_or(0, |_| Pca::bytes_to_fit(self.width()));
        let what = "evaluating the autoencoder";
        model.check_memory(what, tables + streams + model.memory_for_pass(len))?;
        let _tables = model.reserve(what, tables)?;
        let Usage { positions, uses, total_variance } = Usage::count(model, corpus, site, coder)?;
        let coverage = &self.origin.coverage;
        let l0 = uses.iter().sum::<u64>() as f64 / positions as f64;
        let pca = training
            .map(|corpus| Pca::fit(model, corpus, site, coverage, l0.ceil() as usize))
            .transpose()?;

        // These are for the site's own values, zeros, the autoencoder and the components.
        let mut costs = [Cost::default(); 4];
        let mut predictions = 0;
        for tokens in corpus.sequences() {
            let tokens = tokens?;
            let counted = coverage.counted(&tokens)?;
            let trace = model.trace(&tokens)?;
            let clean = trace.activations(site)?;
            let zeros = Activations::new(vec![0.0; clean.as_slice().len()], clean.width())?;
            let (_, rebuilt) = coder.reconstruct(clean)?;
            let mut versions = vec![clean.clone(), zeros, rebuilt];
            versions.extend(pca.as_ref().map(|pca| pca.reconstruct(model, clean)).transpose()?);
            let runs = versions.iter().map(|rows| {
                let patch =
                    Intervention::patch(site, rows).at(counted.iter().map(|at| at.cast_signed()));
                Run::resume(&trace).with(patch).read(SiteKind::Final.at(0)).logits(Logits::None)
            });
            let outputs = model.run_all(runs)?;
            for ((cost, version), output) in costs.iter_mut().zip(&versions).zip(outputs) {
                cost.loss += loss::summed(model, &tokens, &output.reads()[0], 1)?;
                let pairs = counted.iter().flat_map(|&at| version[at].iter().zip(&clean[at]));
                cost.squared_error += pairs.map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>();
            }
            predictions += tokens.len().saturating_sub(2);
        }
        if !costs.iter().all(|cost| cost.loss.is_finite()) {
            return Err(Error::NotFinite("the loss".into()));
        }

        let [of_clean, of_zeros, of_sae, of_pca] = costs;
        let mean_loss = |cost: Cost| cost.loss / predictions as f64;
        let clean_loss = mean_loss(of_clean);
        let zero_loss = mean_loss(of_zeros);
        let quality = |cost: Cost| Quality {
            variance_explained: 1.0 - cost.squared_error / total_variance,
            loss: mean_loss(cost),
            loss_recovered: (zero_loss - mean_loss(cost)) / (zero_loss - clean_loss),
        };
        Ok(SaeEvaluation {
            positions,
            l0,
            dead: uses.iter().filter(|&&count| count == 0).count(),
            clean_loss,
            zero_loss,
            sae: quality(of_sae),
            pca: pca.map(|_| quality(of_pca)),
        })
    }
}

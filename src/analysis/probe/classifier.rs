//! Multinomial logistic regression, and its file.

use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{
    Probing,
    lbfgs::{self, Loss},
};
use crate::analysis::vectors::SameLength;
use crate::{
    Error, Result, Site, Warnings,
    error::ensure,
    files,
    kernels::{Kernels, Matrix},
    limits,
};

const FORMAT: &str = "residuum-probe";

/// A linear classifier of one site's values.
///
/// ```
/// use residuum::analysis::probe::{Probing, train};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// # let mut sentence = residuum::text::Labelled::default();
/// # sentence.push("Mary", Some("name".into()));
/// # sentence.push("went", Some("verb".into()));
/// # let sentences = [sentence];
/// let trained = train(&model, &tokenizer, [&sentences, &sentences], &Probing::default(), &|_, _| ())?;
/// let probe = &trained.probes[1];
/// assert!(probe.labels().eq(["name", "verb"]));
/// assert_eq!(probe.direction("name")?.len(), model.dims().d_model);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    site: Site,
    classes: Vec<Class>,
    pub(super) warnings: Warnings,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Class {
    label: String,
    bias: f32,
    weights: Vec<f32>,
}

/// A site's values at the labelled spans, with each column brought to mean 0 and variance 1.
pub(super) struct Features {
    site: Site,
    rows: Matrix,
    /// What was subtracted from each column.
    means: Vec<f32>,
    /// What each was then multiplied by. It is 0 for a column that never changes.
    factors: Vec<f32>,
}

impl Features {
    pub fn standardise(site: Site, mut rows: Matrix) -> Result<Self> {
        let count = rows.rows() as f64;
        let mut sums = vec![0.0; rows.columns()];
        let mut squares = vec![0.0; rows.columns()];
        for row in rows.iter() {
            for ((sum, square), &value) in sums.iter_mut().zip(&mut squares).zip(row) {
                *sum += f64::from(value);
                *square += f64::from(value) * f64::from(value);
            }
        }
        if !squares.iter().all(|square| square.is_finite()) {
            return Err(Error::NotFinite("an activation".into()));
        }
        let factor = |(sum, square): (&f64, &f64)| {
            let variance = square / count - (sum / count).powi(2);
            if variance > 1e-12 * square / count { variance.sqrt().recip() as f32 } else { 0.0 }
        };
        let factors: Vec<_> = sums.iter().zip(&squares).map(factor).collect();
        let means: Vec<_> = sums.iter().map(|sum| (sum / count) as f32).collect();
        rows.for_each_row(|_, row| {
            for ((value, mean), factor) in row.iter_mut().zip(&means).zip(&factors) {
                *value = (*value - mean) * factor;
            }
        });
        Ok(Self { site, rows, means, factors })
    }

    /// Fits a probe, given each row's index among the labels. Its weights are for the site's values
    /// as they were before they were standardised.
    pub fn fit(
        &self,
        kernels: &Kernels,
        classes: &[usize],
        labels: &[String],
        settings: &Probing,
    ) -> Result<Probe> {
        let width = self.rows.columns();
        // The parameters are each class's weights, and then the biases.
        let weight_count = labels.len() * width;
        let start = vec![0.0; weight_count + labels.len()];
        let parameters = lbfgs::minimise(kernels, start, settings.steps, |parameters| {
            let (weights, biases) = parameters.split_at(weight_count);
            self.loss(kernels, classes, weights, biases, settings.penalty as f32)
        })?;
        let (weights, biases) = parameters.split_at(weight_count);
        let class = |((label, weights), bias): ((&String, &[f32]), &f32)| {
            let weights: Vec<f32> =
                weights.iter().zip(&self.factors).map(|(weight, factor)| weight * factor).collect();
            let shift: f32 =
                weights.iter().zip(&self.means).map(|(weight, mean)| weight * mean).sum();
            Class { label: label.clone(), bias: bias - shift, weights }
        };
        let classes = labels.iter().zip(weights.chunks(width)).zip(biases).map(class).collect();
        Ok(Probe { site: self.site, classes, warnings: Warnings::default() })
    }

    /// The mean cross-entropy, plus half the penalty times the squared weights.
    fn loss(
        &self,
        kernels: &Kernels,
        classes: &[usize],
        weights: &[f32],
        biases: &[f32],
        penalty: f32,
    ) -> Result<Loss> {
        let width = self.rows.columns();
        let count = self.rows.rows();
        let by_class = Matrix::stack(width, weights.chunks(width))?;
        let mut logits = kernels.multiply_rows(
            self.rows.iter(),
            by_class.weights().transposed(),
            Some(biases),
        )?;
        // Each row of logits gives its loss, and is overwritten by its gradient.
        let loss_and_gradient = |(logits, &class): (&mut [f32], &usize)| {
            let softmax = kernels.exponentiate(logits);
            let loss = softmax.log_sum - f64::from(logits[class]);
            let total: f32 = softmax.weights.iter().sum();
            for (gradient, weight) in logits.iter_mut().zip(softmax.weights) {
                // Weights near zero are dropped before they become subnormal, and slow.
                *gradient = if weight < 1e-20 { 0.0 } else { weight / total };
            }
            logits[class] -= 1.0;
            loss
        };
        let rows = logits.rows_mut().into_par_iter().zip(classes).with_min_len(256);
        let losses: Vec<f64> = rows.map(loss_and_gradient).collect();

        let logit_gradients = logits.transposed();
        let mut gradient = kernels.multiply(&logit_gradients, self.rows.weights())?.to_vec();
        gradient.extend(logit_gradients.iter().map(|of_class| of_class.iter().sum::<f32>()));
        gradient.iter_mut().for_each(|x| *x /= count as f32);
        kernels.add_times(&mut gradient[..weights.len()], penalty, weights);
        let cross_entropy = losses.iter().sum::<f64>() / count as f64;
        let value = cross_entropy + f64::from(penalty / 2.0 * kernels.inner(weights, weights));
        Ok(Loss { value, gradient })
    }
}

impl Probe {
    /// The site that the probe reads.
    pub fn site(&self) -> Site {
        self.site
    }

    /// The labels, sorted.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.classes.iter().map(|class| &*class.label)
    }

    /// The index of the likeliest label.
    pub(super) fn choose(&self, kernels: &Kernels, row: &[f32]) -> usize {
        let logits =
            self.classes.iter().map(|class| class.bias + kernels.inner(&class.weights, row));
        logits.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |best| best.0)
    }

    /// The likeliest label for a row of the site.
    ///
    /// # Errors
    /// If the row has another width.
    pub fn predict(&self, row: &[f32]) -> Result<&str> {
        let width = self.classes[0].weights.len();
        ensure!(row.len() == width, "the probe takes rows of {width} values, not {}", row.len());
        Ok(&self.classes[self.choose(&Kernels::default(), row)].label)
    }

    /// The direction, of length 1, along which a label gains on the mean of the others: to steer
    /// with, or to [project out](crate::Intervention::project_out).
    ///
    /// # Errors
    /// If the probe has no such label.
    pub fn direction(&self, label: &str) -> Result<Vec<f32>> {
        let unknown = || {
            Error::Input(format!(
                "the probe has no label {label:?}; it has {:?}",
                self.labels().collect::<Vec<_>>()
            ))
        };
        let mut spellings = crate::text::Spellings::default();
        let wanted = spellings.first(label).to_owned();
        // A probe of the first release may have two spellings of a label as classes of their own.
        let exact = self.classes.iter().find(|class| class.label == label);
        let alike = || self.classes.iter().find(|class| spellings.first(&class.label) == wanted);
        let chosen = exact.or_else(alike).ok_or_else(unknown)?;
        let mut direction = chosen.weights.clone();
        let kernels = Kernels::default();
        for class in &self.classes {
            kernels.add_times(&mut direction, -1.0 / self.classes.len() as f32, &class.weights);
        }
        let length = kernels.inner(&direction, &direction).sqrt().max(f32::MIN_POSITIVE);
        Ok(direction.into_iter().map(|x| x / length).collect())
    }

    /// Writes the probe as JSON.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut stored = serde_json::json!({"format": FORMAT, "version": 1, "site": self.site.to_string(), "classes": self.classes});
        self.warnings.store(&mut stored, "warnings");
        files::write(path.as_ref(), format!("{stored}\n").as_bytes())
    }

    /// Reads what [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// If the file is anything else, or of a later version.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let stored = files::read_json(path, limits::GRAPH_BYTES)?;
        files::check_format(path, &stored, FORMAT, 1)?;
        let read = || {
            let classes = Vec::<Class>::deserialize(&stored["classes"]).ok()?;
            let width = classes.first()?.weights.len();
            let site = stored["site"].as_str()?.parse().ok()?;
            classes.iter().all(|class| class.weights.len() == width).then(|| Self {
                site,
                classes,
                warnings: Warnings::restore(&stored["warnings"], path),
            })
        };
        read().ok_or_else(|| Error::file(path, "the probe is damaged"))
    }
}

//! Multinomial logistic regression, and its file.

use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Probing, lbfgs};
use crate::{
    Error, Result, Site,
    error::ensure,
    files,
    kernels::{Kernels, Matrix},
    limits, read,
};

const FORMAT: &str = "residuum-probe";

/// A linear classifier of one site's values.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    site: Site,
    classes: Vec<Class>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Class {
    label: String,
    bias: f32,
    weights: Vec<f32>,
}

/// Brings each column to mean 0 and variance 1, and returns its old mean and the factor.
pub(super) fn standardise(features: &mut Matrix) -> Result<Vec<(f32, f32)>> {
    let (mut sums, count) = (vec![(0.0, 0.0); features.columns()], features.rows() as f64);
    for row in features.iter() {
        for ((sum, square), x) in sums.iter_mut().zip(row.iter().copied().map(f64::from)) {
            (*sum, *square) = (*sum + x, *square + x * x);
        }
    }
    if !sums.iter().all(|sum| sum.1.is_finite()) {
        return Err(Error::NotFinite("an activation".into()));
    }
    let scale = |&(sum, square): &(f64, f64)| {
        let variance = square / count - (sum / count).powi(2);
        (
            (sum / count) as f32,
            if variance > 1e-12 * square / count { variance.sqrt().recip() as f32 } else { 0.0 },
        )
    };
    let scaling: Vec<_> = sums.iter().map(scale).collect();
    features.for_each_row(|_, row| {
        row.iter_mut().zip(&scaling).for_each(|(x, (mean, factor))| *x = (*x - mean) * factor)
    });
    Ok(scaling)
}

/// Fits a probe to standardised features. Its weights are for the features as they were.
pub(super) fn fit(
    kernels: &Kernels,
    (features, scaling): (&Matrix, &[(f32, f32)]),
    classes: &[usize],
    (site, labels): (Site, &[String]),
    settings: &Probing,
) -> Probe {
    let (width, count, penalty) = (features.columns(), features.rows(), settings.penalty as f32);
    let split = labels.len() * width;
    // The parameters are each class's weights, and then the biases.
    let loss = |parameters: &[f32]| {
        let (weights, biases) = parameters.split_at(split);
        let matrix = Matrix::from_rows(width, weights.chunks(width));
        let mut errors = kernels.affine(
            count,
            |row| features.row(row),
            matrix.weights().transposed(),
            Some(biases),
        );
        let each = |(logits, &class): (&mut [f32], &usize)| {
            let (log_sum, weights) = kernels.distribution(logits);
            let (loss, total) = (log_sum - f64::from(logits[class]), weights.iter().sum::<f32>());
            // Weights near zero are dropped before they become subnormal, and slow.
            logits
                .iter_mut()
                .zip(weights)
                .for_each(|(out, w)| *out = if w < 1e-20 { 0.0 } else { w / total });
            logits[class] -= 1.0;
            loss
        };
        let losses: Vec<f64> =
            errors.rows_mut().into_par_iter().zip(classes).with_min_len(256).map(each).collect();
        let errors = errors.transposed();
        let mut grad = kernels.times(&errors, features.weights()).to_vec();
        grad.extend(errors.iter().map(|row| row.iter().sum::<f32>()));
        grad.iter_mut().for_each(|x| *x /= count as f32);
        kernels.add_scaled(&mut grad[..split], penalty, weights);
        (
            losses.iter().sum::<f64>() / count as f64
                + f64::from(penalty / 2.0 * kernels.dot(weights, weights)),
            grad,
        )
    };
    let best = lbfgs::minimise(kernels, vec![0.0; split + labels.len()], settings.steps, loss);
    let class = |((label, weights), bias): ((&String, &[f32]), &f32)| {
        let weights: Vec<f32> =
            weights.iter().zip(scaling).map(|(weight, (_, factor))| weight * factor).collect();
        let shift: f32 = weights.iter().zip(scaling).map(|(weight, (mean, _))| weight * mean).sum();
        Class { label: label.clone(), bias: bias - shift, weights }
    };
    Probe {
        site,
        classes: labels.iter().zip(best.chunks(width)).zip(&best[split..]).map(class).collect(),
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

    pub(super) fn choose(&self, kernels: &Kernels, row: &[f32]) -> usize {
        let logits = self.classes.iter().map(|class| class.bias + kernels.dot(&class.weights, row));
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
        let mut direction = self
            .classes
            .iter()
            .find(|class| class.label == label)
            .ok_or_else(unknown)?
            .weights
            .clone();
        let kernels = Kernels::default();
        self.classes.iter().for_each(|class| {
            kernels.add_scaled(&mut direction, -1.0 / self.classes.len() as f32, &class.weights)
        });
        let length = kernels.dot(&direction, &direction).sqrt().max(f32::MIN_POSITIVE);
        Ok(direction.into_iter().map(|x| x / length).collect())
    }

    /// Writes the probe as JSON.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let stored = serde_json::json!({"format": FORMAT, "version": 1, "site": self.site.to_string(), "classes": self.classes});
        files::write(path.as_ref(), format!("{stored}\n").as_bytes())
    }

    /// Reads what [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// If the file is anything else, or of a later version.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let stored = read::json(path, limits::GRAPH_BYTES)?;
        read::check_format(path, &stored, FORMAT, 1)?;
        let read = || {
            let classes = Vec::<Class>::deserialize(&stored["classes"]).ok()?;
            let width = classes.first()?.weights.len();
            let site = stored["site"].as_str()?.parse().ok()?;
            classes
                .iter()
                .all(|class| class.weights.len() == width)
                .then_some(Self { site, classes })
        };
        read().ok_or_else(|| Error::file(path, "the probe is damaged"))
    }
}

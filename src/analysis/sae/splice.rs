//! Features as things to intervene on.

use std::collections::{BTreeMap, BTreeSet};

use super::{Active, Coder, Sae, value};
use crate::analysis::vectors::SameLength;
use crate::{
    Activations, At, Chunk, Experiment, Figure, Intervention, Measurements, Model, Needs, Result,
    Run, Site, Source, Target, TracedPrompt,
    analysis::estimate::{gradient_needs, integrate},
    error::ensure,
};

/// What happens to a feature in an experiment.
///
/// ```
/// use residuum::{At, analysis::sae::Change};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// # let sae = residuum::analysis::sae::train(&model, &corpus, residuum::SiteKind::ResidPre.at(1), &residuum::analysis::sae::Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// let cells = [vec![(3, Change::Scale(1.0))]];
/// let measured = sae.splice(&model)?.measure(&experiment, &cells, &At::All)?;
/// assert_eq!(measured.cells[0], measured.baseline);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Change {
    /// It takes the source's value: zero, or that on the other prompt.
    Source,
    /// It is multiplied by this.
    Scale(f32),
}

/// An autoencoder in the forward pass, at its site.
///
/// The site's value is the reconstruction plus an error term. With that term kept, a change adds only
/// the difference along the feature's direction, so no change leaves every bit as it was.
///
/// ```
/// use residuum::Run;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let sae = residuum::analysis::sae::train(&model, &corpus, residuum::SiteKind::ResidPre.at(1), &residuum::analysis::sae::Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// let without_features = sae.splice(&model)?.intervention(|_, features| features.clear());
/// let changed = model.run(Run::new(&[5, 17, 42]).with(without_features))?;
/// assert_ne!(changed.logits().as_slice(), model.logits(&[5, 17, 42])?);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Splice<'a> {
    coder: Coder<'a>,
    site: Site,
    keeps_error: bool,
}

impl Sae {
    /// Splices the autoencoder into a model, with its error term.
    ///
    /// # Errors
    /// If its site is unknown or does not fit the model.
    pub fn splice(&self, model: &Model) -> Result<Splice<'_>> {
        let (site, coder) = self.coder_in(model)?;
        Ok(Splice { coder, site, keeps_error: true })
    }
}

/// The result of [`Splice::sweep`]. A feature's effect is its figure less `spliced`.
///
/// ```
/// use residuum::{At, analysis::{largest_effects, sae::Change}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// # let sae = residuum::analysis::sae::train(&model, &corpus, residuum::SiteKind::ResidPre.at(1), &residuum::analysis::sae::Training::default().active(4).steps(5).batch(32), None, &|_, _| ())?;
/// let splice = sae.splice(&model)?;
/// let features = largest_effects(&splice.estimate(&experiment, &At::All, 1)?, 3);
/// let sweep = splice.sweep(&experiment, &features, Change::Source, &At::All)?;
/// assert_eq!(sweep.each.len(), features.len());
/// assert_eq!(sweep.spliced, sweep.baseline); // The error term is kept.
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FeatureSweep {
    /// The metric without the autoencoder.
    pub baseline: Figure,
    /// With the autoencoder in place, and no feature changed.
    pub spliced: Figure,
    /// With all the features changed together.
    pub together: Figure,
    /// With each feature changed alone, in the order in which they were given.
    pub each: Vec<Figure>,
}

/// One prompt, encoded.
struct Encoded {
    /// By position.
    features: Vec<Active>,
    /// The same for the donor. It is empty if there is none, and then every feature counts as 0.
    donor_features: Vec<Active>,
    /// For each position, how far a unit of a feature moves the row.
    scales: Vec<f32>,
    /// For each position, whether the autoencoder was trained on any like it.
    covered: Vec<bool>,
    /// Those of them that the experiment changes.
    changed_positions: Vec<usize>,
}

impl Encoded {
    /// How far a change moves the row at a position along the feature's direction.
    fn shift(&self, position: usize, (feature, change): (usize, Change)) -> f32 {
        let old = value(&self.features[position], feature);
        let new = match change {
            Change::Source => {
                self.donor_features.get(position).map_or(0.0, |active| value(active, feature))
            }
            Change::Scale(factor) => old * factor,
        };
        (new - old) * self.scales[position]
    }
}

impl<'a> Splice<'a> {
    /// Whether the error term stays.
    pub fn keep_error(self, keeps_error: bool) -> Self {
        Self { keeps_error, ..self }
    }

    /// An intervention in which `change(position, features)` may alter, add or remove features.
    /// A feature that does not exist, or is not finite, makes the row NaN. It is not shown the
    /// tokens, so use [`Intervention::at`] to keep it off any that were left out of training.
    pub fn intervention(
        self,
        change: impl Fn(usize, &mut Active) + Send + Sync + 'a,
    ) -> Intervention<'a> {
        let Self { coder, site, keeps_error } = self;
        let sae = coder.sae;
        Intervention::custom(site, move |position, row| {
            let encoded =
                Activations::new(row.to_vec(), row.len()).and_then(|row| coder.encode(&row));
            let Some(old) = encoded.ok().and_then(|mut rows| rows.pop()) else {
                return row.fill(f32::NAN);
            };
            let mut new = old.clone();
            change(position, &mut new);
            if new.iter().any(|&(feature, _)| feature >= sae.features()) {
                return row.fill(f32::NAN);
            }
            if !keeps_error {
                return coder.rebuild(&new, row);
            }
            let mut shifts: BTreeMap<usize, f32> =
                old.into_iter().map(|(feature, value)| (feature, -value)).collect();
            new.into_iter()
                .for_each(|(feature, value)| *shifts.entry(feature).or_default() += value);
            let scale = coder.scale(row);
            for (feature, shift) in shifts.into_iter().filter(|&(_, shift)| shift != 0.0) {
                sae.kernels.add_times(row, shift * scale, &sae.decoder[feature]);
            }
        })
    }

    /// The target that has an experiment check the positions and fetch the donor's values.
    fn target(&self, experiment: &Experiment, positions: &At) -> Result<[Target; 1]> {
        self.coder.sae.site_in(experiment.model())?;
        ensure!(
            matches!(experiment.chosen_source(), Source::Zero | Source::Corrupt | Source::Clean),
            "a feature takes the source `zero`, `corrupt` or `clean`, and no mean or other model"
        );
        Ok([Target::new(self.site).at(positions.clone())])
    }

    fn encode_prompts(&self, chunk: &Chunk, positions: &At) -> Result<Vec<Encoded>> {
        let encode = |prompt: &TracedPrompt| {
            let rows = prompt.trace().activations(self.site)?;
            let donor_features = match prompt.donor() {
                Some(donor) => self.coder.encode(donor.activations(self.site)?)?,
                None => Vec::new(),
            };
            let coverage = &self.coder.sae.origin.coverage;
            let covered = coverage.of(prompt.trace().tokens())?;
            let mut changed_positions = match positions {
                At::All => (0..rows.positions()).collect(),
                listed => listed.positions(prompt.example(), prompt.example().clean.len())?,
            };
            changed_positions.retain(|&position| covered.get(position) == Some(&true));
            Ok(Encoded {
                features: self.coder.encode(rows)?,
                donor_features,
                scales: rows.rows().map(|row| self.coder.scale(row)).collect(),
                covered,
                changed_positions,
            })
        };
        chunk.prompts().iter().map(encode).collect()
    }

    /// A prompt's run with some of its features changed.
    fn run_with<'r>(
        &'r self,
        prompt: &'r TracedPrompt,
        encoded: &'r Encoded,
        changes: &'r [(usize, Change)],
    ) -> Run<'r> {
        let sae = self.coder.sae;
        let mut run = prompt.run();
        if !self.keeps_error {
            run = run.with(Intervention::custom(self.site, |position, row| {
                if encoded.covered[position] {
                    self.coder.rebuild(&encoded.features[position], row);
                }
            }));
        }
        let mut moved = encoded.changed_positions.clone();
        moved.retain(|&position| changes.iter().any(|&any| encoded.shift(position, any) != 0.0));
        if moved.is_empty() {
            return run;
        }
        let shift = Intervention::custom(self.site, move |position, row| {
            for &(feature, change) in changes {
                let distance = encoded.shift(position, (feature, change));
                sae.kernels.add_times(row, distance, &sae.decoder[feature]);
            }
        });
        run.with(shift.at(moved.into_iter().map(usize::cast_signed)))
    }

    /// Measures each cell: a set of features that are changed together at some positions. The
    /// baseline is the model without the autoencoder, and an empty cell the model with it.
    ///
    /// # Errors
    /// As for [`Experiment::measure`], and if a feature does not exist or the source is a mean.
    pub fn measure(
        &self,
        experiment: &Experiment,
        cells: &[Vec<(usize, Change)>],
        positions: &At,
    ) -> Result<Measurements> {
        let target = self.target(experiment, positions)?;
        for cell in cells {
            let features: BTreeSet<_> = cell.iter().map(|&(feature, _)| feature).collect();
            features.iter().try_for_each(|&feature| self.coder.sae.direction(feature).map(drop))?;
            ensure!(features.len() == cell.len(), "a feature is given twice");
        }
        let _encoding = experiment.model().count_memory(self.coder.sae.encoding_bytes());
        let needs = Needs::new(cells.len()).targets(&target).source_sites([]).skipping();
        experiment.measure_with(&needs, |chunk, scores| {
            let encoded = self.encode_prompts(chunk, positions)?;
            scores.measure(|cell, prompt| {
                Ok(self.run_with(prompt, &encoded[prompt.index()], &cells[cell]))
            })
        })
    }

    /// Measures one change to some features, each in turn and all together.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure).
    pub fn sweep(
        &self,
        experiment: &Experiment,
        features: &[usize],
        change: Change,
        positions: &At,
    ) -> Result<FeatureSweep> {
        let together: Vec<_> = features.iter().map(|&feature| (feature, change)).collect();
        let mut cells = vec![Vec::new(), together.clone()];
        cells.extend(together.into_iter().map(|alone| vec![alone]));
        let Measurements { baseline, cells: mut each, .. } =
            self.measure(experiment, &cells, positions)?;
        let spliced = each.remove(0);
        let together = each.remove(0);
        Ok(FeatureSweep { baseline, spliced, together, each })
    }

    /// A cell for every feature: the metric if it alone took the source's value, with the error term
    /// kept, estimated as by [`estimate`](crate::analysis::estimate).
    ///
    /// # Errors
    /// As for that, and if the source is a mean.
    pub fn estimate(
        &self,
        experiment: &Experiment,
        positions: &At,
        steps: usize,
    ) -> Result<Measurements> {
        let sae = self.coder.sae;
        let needs = gradient_needs(experiment, sae.features(), steps, &[self.site], &[self.site])?;
        let needs = needs.targets(&self.target(experiment, positions)?);
        let _encoding = experiment.model().count_memory(sae.encoding_bytes());
        experiment.exactly().measure_with(&needs, |chunk, scores| {
            let encoded = self.encode_prompts(chunk, positions)?;
            integrate(chunk, steps, &[self.site], &[], |prompt, _, gradients| {
                let encoded = &encoded[prompt.index()];
                for &position in &encoded.changed_positions {
                    let gradient = &gradients.tables()[0][position];
                    // The prompt's features are taken out, and the donor's put in.
                    let removed = encoded.features[position].iter().map(|active| (-1.0, active));
                    let added = encoded.donor_features.get(position).into_iter().flatten();
                    for (sign, &(feature, value)) in
                        removed.chain(added.map(|active| (1.0, active)))
                    {
                        if scores.cells().binary_search(&feature).is_err() {
                            continue;
                        }
                        let derivative = sae.kernels.inner(gradient, &sae.decoder[feature]);
                        let effect = f64::from(value * encoded.scales[position] * derivative);
                        scores.add(feature, prompt.index(), sign * effect / steps as f64)?;
                    }
                }
                Ok(())
            })
        })
    }
}

//! How well transcoders stand in for their MLPs.

use serde::Serialize;

use super::Transcoders;
use crate::{
    Activations, Corpus, Error, Intervention, Keep, Logits, Model, Result, Run, Site,
    SiteKind::Final,
    Trace,
    analysis::{
        loss,
        sae::{
            Quality, SaeEvaluation,
            evaluate::{TOO_FEW_COVERED, longest},
        },
    },
    error::ensure,
};

/// The result of [`Transcoders::evaluate`]. Each sequence's first position is neither counted nor
/// replaced, nor is any that a config says was left out of training.
///
/// ```
/// use residuum::analysis::sae::{Training, Transcoders};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// let settings = Training::default().active(4).steps(5).batch(32);
/// let transcoders = Transcoders::train(&model, &corpus, &[0, 1], &settings, None, &|_, _| ())?;
/// let evaluation = transcoders.evaluate(&model, &corpus)?;
/// assert_eq!((evaluation.each[1].l0, evaluation.together.l0), (4.0, 8.0));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TranscoderEvaluation {
    /// With every transcoder in its MLP's place, each reading what those before it have left. L0 and
    /// the dead features are summed over the layers, and the variance explained is their mean.
    #[serde(flatten)]
    pub together: SaeEvaluation,
    /// The layers that have a transcoder.
    pub layers: Vec<usize>,
    /// For each of those, with only its own MLP replaced.
    pub each: Vec<SaeEvaluation>,
}

/// What is summed over the corpus for one layer.
struct Tally {
    /// For each feature, the positions at which it was active.
    uses: Vec<u64>,
    /// The sum of the outputs, and that of their squares.
    sums: Vec<f64>,
    squares: f64,
    squared_error: f64,
    losses: Losses,
}

/// The loss with the transcoders in the MLPs' place, and with zeros there.
#[derive(Clone, Copy, Default)]
struct Losses {
    replaced: f64,
    zeroed: f64,
}

impl Tally {
    fn count_outputs(&mut self, outputs: &Activations, rebuilt: &Activations, counted: &[usize]) {
        for (output, rebuilt) in counted.iter().map(|&at| (&outputs[at], &rebuilt[at])) {
            for ((sum, &value), &rebuilt) in self.sums.iter_mut().zip(output).zip(rebuilt) {
                *sum += f64::from(value);
                self.squares += f64::from(value).powi(2);
                self.squared_error += f64::from(value - rebuilt).powi(2);
            }
        }
    }

    fn variance_explained(&self, positions: usize) -> f64 {
        let of_mean = self.sums.iter().map(|sum| sum * sum).sum::<f64>() / positions as f64;
        1.0 - self.squared_error / (self.squares - of_mean)
    }
}

impl Transcoders {
    /// Measures the transcoders on a corpus, one at a time and all together.
    ///
    /// # Errors
    /// As for [`Model::collect`], and if they do not fit the model or the corpus is too short.
    pub fn evaluate(&self, model: &Model, corpus: &dyn Corpus) -> Result<TranscoderEvaluation> {
        self.check_fit(model)?;
        ensure!(longest(corpus)? > 2, "the corpus needs at least three tokens in a row");
        let tally = |features| Tally {
            uses: vec![0; features],
            sums: vec![0.0; model.dims().d_model],
            squares: 0.0,
            squared_error: 0.0,
            losses: Losses::default(),
        };
        let mut tallies: Vec<_> = self.iter().map(|(_, any)| tally(any.features())).collect();
        let mut together = Losses::default();
        let mut clean_loss = 0.0;
        let mut positions = 0;
        let mut predictions = 0;
        let keep = Keep::for_resuming().and(self.iter().map(|(_, any)| any.input()));
        for tokens in corpus.sequences() {
            let trace = model.record(Run::new(&tokens?), &keep)?;
            let sequence = Sequence { model, counted: self.counted(trace.tokens())?, trace };
            clean_loss += sequence.loss_under([])?;
            self.count_each(&sequence, &mut tallies)?;
            together.replaced += self.loss_with_all(&sequence)?;
            let zeros = self.iter().map(|(_, any)| Intervention::zero(any.output()));
            together.zeroed += sequence.loss_under(zeros)?;
            positions += sequence.counted.len();
            predictions += sequence.trace.tokens().len().saturating_sub(2);
        }
        ensure!(positions > 1, "{TOO_FEW_COVERED}");
        if !(clean_loss + together.replaced + together.zeroed).is_finite() {
            return Err(Error::NotFinite("the loss".into()));
        }

        let evaluation = |tallies: &[Tally], Losses { replaced, zeroed }| {
            let uses = || tallies.iter().flat_map(|tally| &tally.uses);
            let explained = tallies.iter().map(|tally| tally.variance_explained(positions));
            SaeEvaluation {
                positions,
                l0: uses().sum::<u64>() as f64 / positions as f64,
                dead: uses().filter(|&&count| count == 0).count(),
                clean_loss: clean_loss / predictions as f64,
                zero_loss: zeroed / predictions as f64,
                sae: Quality {
                    variance_explained: explained.sum::<f64>() / tallies.len() as f64,
                    loss: replaced / predictions as f64,
                    loss_recovered: (zeroed - replaced) / (zeroed - clean_loss),
                },
                pca: None,
            }
        };
        Ok(TranscoderEvaluation {
            together: evaluation(&tallies, together),
            layers: self.iter().map(|(layer, _)| layer).collect(),
            each: tallies.chunks(1).map(|one| evaluation(one, one[0].losses)).collect(),
        })
    }

    /// The positions that count for every layer.
    fn counted(&self, tokens: &[u32]) -> Result<Vec<usize>> {
        let mut counted: Vec<usize> = (1..tokens.len()).collect();
        for (_, transcoder) in self.iter() {
            let covered = transcoder.origin.coverage.of(tokens)?;
            counted.retain(|&position| covered[position]);
        }
        Ok(counted)
    }

    /// Adds one sequence to each layer's tally.
    fn count_each(&self, sequence: &Sequence, tallies: &mut [Tally]) -> Result<()> {
        let Sequence { model, trace, counted } = sequence;
        let mut features = vec![Vec::new(); model.dims().layers];
        for ((layer, transcoder), tally) in self.iter().zip(tallies) {
            let site = transcoder.output();
            let input = trace.activations(transcoder.input())?;
            features[layer] = transcoder.encode(input)?;
            for &(feature, _) in counted.iter().flat_map(|&at| &features[layer][at]) {
                tally.uses[feature] += 1;
            }
            let rebuilt = self.reconstruct(layer, input, &features)?;
            tally.count_outputs(trace.activations(site)?, &rebuilt, counted);
            tally.losses.replaced += sequence.loss_under([Intervention::patch(site, &rebuilt)])?;
            tally.losses.zeroed += sequence.loss_under([Intervention::zero(site)])?;
        }
        Ok(())
    }

    /// One sequence's summed loss with every MLP replaced. A layer's input depends on the
    /// replacements before it, so the pass is resumed once for each.
    fn loss_with_all(&self, sequence: &Sequence) -> Result<f64> {
        let model = sequence.model;
        let mut features = vec![Vec::new(); model.dims().layers];
        let mut rebuilt = Vec::new();
        for (layer, transcoder) in self.iter() {
            let run = sequence.resumed(patches(&rebuilt)).read(transcoder.input());
            let output = model.run(run)?;
            let input = &output.reads()[0];
            features[layer] = transcoder.encode(input)?;
            rebuilt.push((transcoder.output(), self.reconstruct(layer, input, &features)?));
        }
        sequence.loss_under(patches(&rebuilt))
    }
}

fn patches(tables: &[(Site, Activations)]) -> impl Iterator<Item = Intervention<'_>> {
    tables.iter().map(|(site, table)| Intervention::patch(*site, table))
}

/// One sequence of the corpus, traced.
struct Sequence<'m> {
    model: &'m Model,
    trace: Trace,
    /// The positions that are counted and replaced.
    counted: Vec<usize>,
}

impl Sequence<'_> {
    /// A run with some changes at those positions.
    fn resumed<'a>(&'a self, changes: impl IntoIterator<Item = Intervention<'a>>) -> Run<'a> {
        let counted = || self.counted.iter().map(|position| position.cast_signed());
        let changes = changes.into_iter().map(|change| change.at(counted()));
        Run::resume(&self.trace).with_all(changes).logits(Logits::None)
    }

    fn loss_under<'a>(
        &'a self,
        changes: impl IntoIterator<Item = Intervention<'a>>,
    ) -> Result<f64> {
        let output = self.model.run(self.resumed(changes).read(Final.at(0)))?;
        loss::summed(self.model, self.trace.tokens(), &output.reads()[0], 1)
    }
}

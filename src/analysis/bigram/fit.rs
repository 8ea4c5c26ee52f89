//! Trains a transformer with no layers, whose logits are exactly `W_E · W_U`.

use std::{collections::HashMap, path::Path};

use rayon::prelude::*;

use super::Counts;
use crate::analysis::vectors::SameLength;
use crate::{
    Model, Repo, Result,
    analysis::{Progress, adam::Learned},
    error::ensure,
    kernels::{Exponentials, Kernels, Matrix},
    limits,
    macros::builder_methods,
    random::Random,
    tensors::TensorWriter,
};

/// How [`fit`] trains.
///
/// ```
/// use residuum::analysis::bigram::Fitting;
///
/// let settings = Fitting::default().rank(8).epochs(5);
/// assert_eq!(settings.rank, 8);
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fitting {
    /// The width of the stream. One dimension is constant, and carries each token's frequency.
    pub rank: usize,
    /// Passes over the different tokens.
    pub epochs: usize,
    /// Chooses the starting weights and the order.
    pub seed: u64,
}

impl Fitting {
    builder_methods!(rank: usize, epochs: usize, seed: u64);
}

impl Default for Fitting {
    fn default() -> Self {
        Self { rank: 64, epochs: 30, seed: 0 }
    }
}

/// A trained model.
///
/// ```
/// use residuum::analysis::bigram::{self, Counts, Fitting};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// let counts = Counts::new(&corpus)?;
/// let fit = bigram::fit(&model, &counts, &Fitting::default().rank(8), &|_, _| ())?;
/// assert!(fit.loss() >= counts.entropy());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fit {
    loss: f64,
    /// Both have a row for each token of the whole vocabulary.
    embedding: Matrix,
    unembedding: Matrix,
    context: usize,
    bos: Option<u32>,
}

/// First tokens in one step.
const BATCH: usize = 256;
/// The logit of a token that the text lacks.
const ABSENT: f32 = -100.0;

/// Learns a text's bigrams, over the tokens that occur. `like` lends its vocabulary and context.
///
/// # Errors
/// If a token is past that vocabulary, or the rank is 0 or too large.
pub fn fit(like: &Model, counts: &Counts, settings: &Fitting, progress: Progress) -> Result<Fit> {
    let Fitting { rank, epochs, seed } = *settings;
    let kernels = like.kernels();
    let vocab = like.dims().vocab;
    let tokens = counts.tokens();
    like.check_ids(&tokens)?;
    ensure!(rank > 0, "the rank must be at least 1");
    limits::check("the rank times the vocabulary", rank.saturating_mul(vocab), limits::LEARNED)?;
    // Two tables have their gradients and Adam's two means, and are then spread over the vocabulary.
    let values = (9 * rank + BATCH) * tokens.len() + 4 * rank * vocab;
    let bytes = 2 * counts.bytes() + values * size_of::<f32>();
    let _tables = like.reserve(format_args!("a fit of rank {rank}"), bytes)?;
    let index_of: HashMap<u32, usize> = tokens.iter().copied().zip(0..).collect();
    let rows = rows_of(counts, &index_of);

    // A common token takes several turns in an epoch, so that no step is much heavier than another.
    let heaviest_turn = 8.0 * counts.total as f32 / rows.len() as f32;
    let mut turns = Vec::new();
    for row in &rows {
        let count = (row.total / heaviest_turn).ceil();
        turns.extend(vec![Turn { row, share: 1.0 / count }; count as usize]);
    }

    let mut random = Random::new(seed);
    let mut tables = Tables::new(&rows, tokens.len(), rank, counts.total, &mut random);
    // A step moves a logit in proportion to the rank.
    let first_rate = (3.2 / rank as f32).min(0.05);
    let steps = epochs.saturating_mul(turns.len().div_ceil(BATCH));
    let mut step = 0;
    for _ in 0..epochs {
        let order = random.choose(turns.len(), turns.len());
        let shuffled: Vec<_> = order.into_iter().map(|turn| turns[turn]).collect();
        for batch in shuffled.chunks(BATCH) {
            like.check_cancelled()?;
            tables.learn(kernels, batch, step, first_rate * (1.0 - step as f32 / steps as f32))?;
            step += 1;
            progress(step as u64, steps as u64);
        }
    }

    let once_each: Vec<_> = rows.iter().map(|row| Turn { row, share: 1.0 }).collect();
    let losses = once_each.chunks(BATCH).map(|batch| Ok(tables.forward(kernels, batch)?.loss));
    let loss = losses.sum::<Result<f64>>()? / counts.total as f64;
    let over_vocabulary = |table: &Matrix, constant_if_absent: f32| {
        Matrix::from_fn(vocab, rank, |token, out| match index_of.get(&(token as u32)) {
            Some(&index) => out.copy_from_slice(&table[index]),
            None => out[0] = constant_if_absent,
        })
    };
    Ok(Fit {
        loss,
        embedding: over_vocabulary(&tables.embedding.values, 1.0),
        unembedding: over_vocabulary(&tables.unembedding.values.transposed(), ABSENT),
        context: like.dims().context,
        bos: like.bos_token(),
    })
}

/// What follows one token. Tokens are given by their indices among those that occur.
struct Row {
    first: usize,
    /// Each token that follows it, and how often.
    next: Vec<(usize, f32)>,
    total: f32,
}

fn rows_of(counts: &Counts, index_of: &HashMap<u32, usize>) -> Vec<Row> {
    let mut rows = Vec::new();
    for (first, next) in &counts.next {
        let next: Vec<_> =
            next.iter().map(|(second, &count)| (index_of[second], count as f32)).collect();
        let total = next.iter().map(|&(_, count)| count).sum();
        rows.push(Row { first: index_of[first], next, total });
    }
    rows
}

/// One place in a batch: a row, and the share of its counts that is learned from there.
#[derive(Clone, Copy)]
struct Turn<'a> {
    row: &'a Row,
    share: f32,
}

/// The weights, over the tokens that occur.
struct Tables {
    /// `[tokens, rank]`. Its first column is always 1.
    embedding: Learned,
    /// `[rank, tokens]`.
    unembedding: Learned,
}

/// What a batch's forward pass gives.
struct Forward {
    loss: f64,
    embeddings: Matrix,
    logit_gradients: Matrix,
}

impl Tables {
    /// Small random weights, and a constant dimension that predicts each token's frequency.
    fn new(rows: &[Row], tokens: usize, rank: usize, pairs: u64, random: &mut Random) -> Self {
        // Half a use keeps the logarithm finite for a token that follows no other.
        let mut uses = vec![0.5; tokens];
        for &(second, count) in rows.iter().flat_map(|row| &row.next) {
            uses[second] += count;
        }
        let mut table = |constant: &dyn Fn(usize) -> f32| {
            let mut table = Matrix::zeros(tokens, rank);
            for (token, row) in table.rows_mut().into_iter().enumerate() {
                row.fill_with(|| 0.1 * random.normal());
                row[0] = constant(token);
            }
            table
        };
        let embedding = table(&|_| 1.0);
        let unembedding = table(&|token| libm::logf(uses[token] / pairs as f32)).transposed();
        Self { embedding: Learned::new(embedding), unembedding: Learned::new(unembedding) }
    }

    fn forward(&self, kernels: &Kernels, batch: &[Turn]) -> Result<Forward> {
        let table = &self.embedding.values;
        let embeddings =
            Matrix::stack(table.columns(), batch.iter().map(|turn| &table[turn.row.first]))?;
        let mut logits = kernels.multiply(&embeddings, self.unembedding.values.weights())?;
        // Each row of logits gives its loss, and is overwritten by its gradient.
        let loss_and_gradient = |(logits, &Turn { row, share }): (&mut [f32], &Turn)| {
            let Exponentials { log_sum, weights, .. } = kernels.exponentiate(logits);
            let loss_of = |&(next, count): &(usize, f32)| {
                f64::from(count) * (log_sum - f64::from(logits[next]))
            };
            let loss: f64 = row.next.iter().map(loss_of).sum();
            let total_weight = weights.iter().copied().map(f64::from).sum::<f64>() as f32;
            let scale = share * row.total / total_weight;
            for (gradient, weight) in logits.iter_mut().zip(weights) {
                // Weights near zero are dropped before they become subnormal, and slow.
                *gradient = if weight < 1e-20 { 0.0 } else { weight * scale };
            }
            for &(next, count) in &row.next {
                logits[next] -= share * count;
            }
            loss
        };
        let losses: Vec<f64> =
            logits.rows_mut().into_par_iter().zip(batch).map(loss_and_gradient).collect();
        Ok(Forward { loss: losses.iter().sum(), embeddings, logit_gradients: logits })
    }

    fn learn(&mut self, kernels: &Kernels, batch: &[Turn], step: usize, rate: f32) -> Result<()> {
        let Forward { embeddings, logit_gradients, .. } = self.forward(kernels, batch)?;
        let by_turn = kernels.multiply_transposed(&logit_gradients, &self.unembedding.values)?;
        let mut by_token = Matrix::zeros(self.embedding.values.rows(), embeddings.columns());
        for (turn, gradient) in batch.iter().zip(by_turn.iter()) {
            // The constant dimension gets no gradient.
            kernels.add_times(&mut by_token[turn.row.first][1..], 1.0, &gradient[1..]);
        }
        self.embedding.descend(step, rate, &by_token);
        let gradient = kernels.multiply(&embeddings.transposed(), logit_gradients.weights())?;
        self.unembedding.descend(step, rate, &gradient);
        Ok(())
    }
}

impl Fit {
    /// The mean loss on the text, in nats. It cannot fall below [`Counts::entropy`].
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// Writes a Llama checkpoint with no layers into a new folder, with a repository's tokenizer.
    ///
    /// # Errors
    /// If the folder holds anything, or cannot be written.
    pub fn save(&self, folder: impl AsRef<Path>, tokenizer: Option<&Repo>) -> Result<()> {
        /// With this gain and its square as epsilon, RMSNorm changes no bit.
        const GAIN: f32 = (1 << 24) as f32;
        let vocab = self.embedding.rows();
        let rank = self.embedding.columns();
        let config = serde_json::json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 0,
            "hidden_size": rank, "intermediate_size": 1, "num_attention_heads": 1, "head_dim": 2,
            "vocab_size": vocab, "max_position_embeddings": self.context, "tie_word_embeddings": false,
            "rms_norm_eps": f64::from(GAIN * GAIN), "bos_token_id": self.bos, "eos_token_id": null,
        });
        let config = config.as_object().cloned().unwrap_or_default();
        TensorWriter::new()
            .matrix("model.embed_tokens.weight", &self.embedding)
            .tensor("model.norm.weight", &[rank], vec![GAIN; rank])
            .matrix("lm_head.weight", &self.unembedding)
            .write_checkpoint(folder, config, tokenizer)
    }
}

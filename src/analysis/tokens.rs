//! Between tokens and directions in the stream.

use crate::{
    Intervention, Logits, Model, Result, Run, SiteKind,
    kernels::{Activation, Matrix, Norm},
    top_tokens,
};

/// Tokens with their scores, in rank order.
///
/// ```
/// use residuum::analysis::Ranked;
///
/// let ranked: Ranked = residuum::top_tokens(&[0.5, 2.0, 1.0], 2)?;
/// assert_eq!(ranked, [(1, 2.0), (2, 1.0)]);
/// # Ok::<(), residuum::Error>(())
/// ```
pub type Ranked = Vec<(u32, f32)>;

/// Both ends of a ranking.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let tokens = residuum::analysis::neurons::promotes(&model, (1, 7), 3)?;
/// assert!(tokens.top[0].1 > tokens.bottom[0].1);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Extremes {
    /// The highest scores, highest first.
    pub top: Ranked,
    /// The lowest scores, lowest first.
    pub bottom: Ranked,
}

impl Extremes {
    pub(super) fn of(scores: &[f32], count: usize) -> Result<Self> {
        let negated: Vec<f32> = scores.iter().map(|score| -score).collect();
        let bottom =
            top_tokens(&negated, count)?.into_iter().map(|(id, score)| (id, -score)).collect();
        Ok(Self { top: top_tokens(scores, count)?, bottom })
    }
}

/// What stands for a token, without a context or a position, in a head's circuits.
///
/// ```
/// use residuum::analysis::{Embedding, heads};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let boosted = heads::writes(&model, (1, 2), 17, Embedding::Bare, 5)?;
/// assert_eq!(boosted.top.len(), 5);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Embedding {
    /// Its embedding.
    Bare,
    /// For a head after layer 0, its embedding plus what the first MLP makes of it. That MLP acts
    /// as a part of the embedding in GPT-2 (Wang et al. 2022).
    #[default]
    AfterFirstMlp,
}

/// Tokens that are worked on at a time.
pub(super) const BLOCK: usize = 256;

/// Rows of logits that are held at a time.
pub(super) fn logit_rows(model: &Model) -> usize {
    model.how_many_fit(model.dims().vocab * size_of::<f32>(), BLOCK)
}

pub(super) fn vocabulary(model: &Model) -> Vec<u32> {
    (0..model.dims().vocab as u32).collect()
}

/// A row for each token: its embedding, as it enters the stream.
pub(super) fn embeddings(model: &Model, ids: &[u32]) -> Result<Matrix> {
    let mut rows = model.embedding().weights().gather_outputs(ids.iter().map(|&id| id as usize))?;
    let scale = model.embedding_scale() as f32;
    rows.for_each_row(|_, row| row.iter_mut().for_each(|x| *x *= scale));
    Ok(rows)
}

/// Tokens as a layer's attention reads them, after its norm.
pub(super) fn as_read(
    model: &Model,
    layer: usize,
    ids: &[u32],
    embedding: Embedding,
) -> Result<Matrix> {
    model.check_ids(ids)?;
    let rows = if layer == 0 || embedding == Embedding::Bare {
        embeddings(model, ids)?
    } else {
        after_first_mlp(model, ids)?
    };
    match model.block(layer)?.attention().norm_before() {
        Some(norm) => model.kernels().normalize_matrix(norm, &rows),
        None => Ok(rows),
    }
}

/// Runs each token alone through the first layer, without a position and without attention.
fn after_first_mlp(model: &Model, ids: &[u32]) -> Result<Matrix> {
    let dropped = [SiteKind::PosEmbed.at(0), SiteKind::AttnOut.at(0)];
    let zeros = dropped.into_iter().filter(|&site| model.has_site(site)).map(Intervention::zero);
    let runs = ids.chunks(1).map(|token| {
        Run::new(token).with_all(zeros.clone()).read(model.stream(1)).logits(Logits::None)
    });
    let outputs = model.run_all(runs)?;
    Matrix::stack(model.dims().d_model, outputs.iter().map(|output| output.reads()[0].as_slice()))
}

/// Removes a row's mean.
pub(super) fn centre(row: &mut [f32]) {
    let mean = row.iter().copied().map(f64::from).sum::<f64>() / row.len() as f64;
    row.iter_mut().for_each(|x| *x -= mean as f32);
}

pub(super) fn scale_by(row: &mut [f32], factors: &[f32]) {
    row.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
}

/// Takes a direction that reads a norm's output back through the norm's gain and centring. Without
/// a norm, it stays as it is.
pub(super) fn fold(norm: Option<&Norm>, direction: &mut [f32]) {
    let Some(norm) = norm else { return };
    scale_by(direction, norm.gain());
    if norm.is_centred() {
        centre(direction);
    }
}

/// Takes directions forward through a norm's centring and gain, but not its scale, which depends on
/// the prompt. Without a norm, they stay as they are.
pub(super) fn through_norm(norm: Option<&Norm>, mut directions: Matrix) -> Matrix {
    if let Some(norm) = norm {
        directions.for_each_row(|_, row| {
            if norm.is_centred() {
                centre(row);
            }
            scale_by(row, norm.gain());
        });
    }
    directions
}

/// What directions in the stream add to each logit, apart from the final norm's scale. Only
/// differences between logits matter, so each row has a mean of zero.
pub(super) fn promoted(model: &Model, directions: Matrix) -> Result<Matrix> {
    let bytes = directions.rows() * model.dims().vocab * size_of::<f32>();
    model.check_memory("reading directions as logits", bytes)?;
    let normed = through_norm(Some(model.final_norm()), directions);
    let mut logits = model.kernels().multiply(&normed, model.unembedding().weights())?;
    logits.for_each_row(|_, row| centre(row));
    Ok(logits)
}

/// Multiplies a part of a head's output by its gate, in a layer that has a pattern.
pub(super) fn through_gate(model: &Model, gate: &[f32], part: &mut [f32]) {
    let mut factors = gate.to_vec();
    model.kernels().activate(Activation::Sigmoid, &mut factors);
    scale_by(part, &factors);
}

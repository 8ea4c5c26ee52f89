//! Between tokens and directions in the stream.

use crate::{
    Intervention, Model, Result, Run, SiteKind,
    engine::Engine,
    kernels::{Matrix, Norm},
    top_tokens,
};

/// Tokens with their scores, in rank order.
pub type Ranked = Vec<(u32, f32)>;

/// Both ends of a ranking.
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

pub(super) fn vocabulary(model: &Model) -> Vec<u32> {
    (0..model.dims().vocab as u32).collect()
}

pub(super) fn embeddings(model: &Model, ids: &[u32]) -> Matrix {
    model.parts.embed.weights().columns(ids.iter().map(|&id| id as usize))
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
        embeddings(model, ids)
    } else {
        let dropped = [SiteKind::PosEmbed.at(0), SiteKind::AttnOut.at(0)];
        let zeros = dropped
            .into_iter()
            .filter(|&site| model.check_site(site).is_ok())
            .map(Intervention::zero);
        let runs =
            ids.chunks(1).map(|id| Run::new(id).with_all(zeros.clone()).read(model.stream(1)));
        let tables = Engine::new(model).read(runs)?;
        Matrix::from_rows(model.dims().d_model, tables.iter().map(|tables| tables[0].as_slice()))
    };
    Ok(model.kernels.normalized(
        ids.len(),
        |row| rows.row(row),
        &model.parts.blocks[layer].attn_norm,
    ))
}

pub(super) fn centre(row: &mut [f32]) {
    let mean = row.iter().copied().map(f64::from).sum::<f64>() / row.len() as f64;
    row.iter_mut().for_each(|x| *x -= mean as f32);
}

pub(super) fn scale_by(row: &mut [f32], factors: &[f32]) {
    row.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
}

/// Takes a direction that reads a norm's output back through the norm's gain and centring.
pub(super) fn fold(norm: &Norm, direction: &mut [f32]) {
    scale_by(direction, &norm.gain);
    if norm.centred {
        centre(direction);
    }
}

/// Takes directions that are written to the stream through the final norm's centring and gain.
pub(super) fn through_final_norm(model: &Model, mut written: Matrix) -> Matrix {
    let norm = &model.parts.final_norm;
    written.for_each_row(|_, row| {
        if norm.centred {
            centre(row);
        }
        scale_by(row, &norm.gain);
    });
    written
}

/// What directions add to each logit, apart from the final norm's scale. Only differences between
/// logits matter, so each row has a mean of zero.
pub(super) fn promoted(model: &Model, written: Matrix) -> Matrix {
    let mut logits =
        model.kernels.times(&through_final_norm(model, written), model.parts.unembed.weights());
    logits.for_each_row(|_, row| centre(row));
    logits
}

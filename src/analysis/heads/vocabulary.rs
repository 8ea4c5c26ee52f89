//! A head's circuits from token to token. No table of the vocabulary by itself is ever built.

use rayon::prelude::*;

use super::{Head, circuits::check_offset};
use crate::{
    Model, Result,
    analysis::{
        Embedding, Extremes,
        tokens::{self, BLOCK, centre},
    },
    error::ensure,
    kernels::Matrix,
    top_tokens,
};

/// A row of `d_head` for each token: its query `offset` positions on, its key, and its value.
/// The value has no bias, since that is the same whatever is attended to.
fn project(
    model: &Model,
    head: Head,
    ids: &[u32],
    offset: usize,
    embedding: Embedding,
) -> Result<[Matrix; 3]> {
    model.check_head(head)?;
    check_offset(model, head, offset)?;
    let (dims, kernels, block) = (model.dims(), &model.kernels, &model.parts.blocks[head.0]);
    let (attention, shared) = (model.attention(block), dims.columns(dims.kv_head(head.1)));
    let mut all = [(); 3].map(|()| Matrix::zeros(ids.len(), dims.d_head));
    for (index, ids) in ids.chunks(4 * BLOCK).enumerate() {
        let mut read = tokens::as_read(model, head.0, ids, embedding)?;
        let q = block.qkv[0].outputs(dims.columns(head.1)).apply(kernels, &read);
        let k = block.qkv[1].outputs(shared.clone()).apply(kernels, &read);
        read.for_each_row(|_, row| kernels.add_scaled(row, -1.0, &block.attn_norm.bias));
        let v = kernels.times(&read, block.qkv[2].weights().outputs(shared.clone()));
        for row in 0..ids.len() {
            let [query, key, value] =
                all.each_mut().map(|all| all.row_mut(index * 4 * BLOCK + row));
            kernels.prepare(&attention, 0, offset, q.row(row), query);
            query.iter_mut().for_each(|x| *x *= attention.scale);
            kernels.prepare(&attention, 1, 0, k.row(row), key);
            value.copy_from_slice(v.row(row));
        }
    }
    Ok(all)
}

/// The source tokens that a token looks for and avoids, `count` of each: attention scores, less
/// their mean over the vocabulary. Under rotary, the source lies `offset` positions back.
///
/// # Errors
/// If the head, the token or the offset does not fit the model, or a score is not finite.
pub fn looks_for(
    model: &Model,
    head: Head,
    token: u32,
    offset: usize,
    embedding: Embedding,
    count: usize,
) -> Result<Extremes> {
    let [query, ..] = project(model, head, &[token], offset, embedding)?;
    let [_, keys, _] = project(model, head, &tokens::vocabulary(model), offset, embedding)?;
    let mut scores = model.kernels.dots(&query, &keys).to_vec();
    centre(&mut scores);
    Extremes::of(&scores, count)
}

/// The logits that attending wholly to a token boosts and suppresses, `count` of each, apart from
/// the final norm's scale.
///
/// # Errors
/// If the head or the token does not fit the model, or a score is not finite.
pub fn writes(
    model: &Model,
    head: Head,
    token: u32,
    embedding: Embedding,
    count: usize,
) -> Result<Extremes> {
    let [.., value] = project(model, head, &[token], 0, embedding)?;
    let w_o = model.parts.blocks[head.0].attn_out.rows(model.dims().columns(head.1));
    Extremes::of(tokens::promoted(model, model.kernels.times(&value, w_o)).row(0), count)
}

/// `source … destination → output`: the destination attends to the source, which boosts the output.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trigram {
    /// The token that is attended to.
    pub source: u32,
    /// The token that looks for it most.
    pub destination: u32,
    /// The token that it boosts most.
    pub output: u32,
    /// The attention score, less its mean over the sources.
    pub qk: f32,
    /// The boost, less its mean over the outputs.
    pub ov: f32,
}

/// A head's `count` strongest skip-trigrams, by the product of their two scores, one for each source.
/// All three tokens are from `among`, or else from the whole vocabulary.
///
/// # Errors
/// If the head, a token or the offset does not fit the model, or a score is not finite.
pub fn trigrams(
    model: &Model,
    head: Head,
    among: Option<&[u32]>,
    offset: usize,
    embedding: Embedding,
    count: usize,
) -> Result<Vec<Trigram>> {
    let ids = among.map_or_else(|| tokens::vocabulary(model), <[_]>::to_vec);
    ensure!(!ids.is_empty(), "there are no tokens to choose among");
    let (kernels, [queries, keys, values]) =
        (&model.kernels, project(model, head, &ids, offset, embedding)?);
    let mut keys = keys.transposed();
    keys.for_each_row(|_, row| centre(row));
    let (keys, queries) = (keys.transposed(), queries.transposed());
    let w_o = super::ov(model, head)?.right;
    let logits = tokens::promoted(model, w_o);
    let outputs = Matrix::from_fn(logits.rows(), ids.len(), |row, out| {
        out.iter_mut().zip(&ids).for_each(|(out, &id)| *out = logits.row(row)[id as usize]);
        centre(out);
    });

    let mut found = Vec::new();
    for (index, sources) in ids.chunks(BLOCK).enumerate() {
        let [qk, ov] = [(&keys, &queries), (&values, &outputs)].map(|(rows, weights)| {
            kernels.affine(
                sources.len(),
                |row| rows.row(index * BLOCK + row),
                weights.weights(),
                None,
            )
        });
        let best = |(row, &source): (usize, &u32)| {
            let ((destination, qk), (output, ov)) =
                (top_tokens(qk.row(row), 1)?[0], top_tokens(ov.row(row), 1)?[0]);
            Ok(Trigram {
                source,
                destination: ids[destination as usize],
                output: ids[output as usize],
                qk,
                ov,
            })
        };
        found.extend(sources.par_iter().enumerate().map(best).collect::<Result<Vec<_>>>()?);
    }
    let strength = |trigram: &Trigram| trigram.qk.max(0.0) * trigram.ov;
    found.sort_by(|a, b| strength(b).total_cmp(&strength(a)));
    found.truncate(count);
    Ok(found)
}

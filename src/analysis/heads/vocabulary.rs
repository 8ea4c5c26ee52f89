//! A head's circuits from token to token. No table of the vocabulary by itself is ever built.

use rayon::prelude::*;

use super::{
    Head,
    circuits::{check_offset, columns_of},
};
use crate::analysis::vectors::SameLength;
use crate::{
    Model, Reservation, Result,
    analysis::{
        Embedding, Extremes,
        tokens::{self, BLOCK, centre},
    },
    error::ensure,
    kernels::Matrix,
    top_tokens,
    weights::Qkv,
};

/// A row of `d_head` for each token: its query `offset` positions on, its key, or its value.
/// A value has no bias, since that is the same whatever is attended to.
fn project<const COUNT: usize>(
    model: &Model,
    head: Head,
    inputs: [Qkv; COUNT],
    ids: &[u32],
    offset: usize,
    embedding: Embedding,
) -> Result<[Matrix; COUNT]> {
    super::check_attends(model, head)?;
    check_offset(model, head, offset)?;
    // A token's row is held as it is embedded, normed and projected.
    let at_a_time = model.how_many_fit(4 * model.dims().d_model * size_of::<f32>(), 4 * BLOCK);
    let mut tables = inputs.map(|_| Matrix::zeros(ids.len(), model.dims().of_layer(head.0).d_head));
    for (block, ids) in ids.chunks(at_a_time).enumerate() {
        let (mut layer, mut normed) = (None, Matrix::default());
        for (input, table) in inputs.into_iter().zip(&mut tables) {
            let own = super::reading_layer(model, head.0, input);
            if layer.replace(own) != Some(own) {
                normed = tokens::as_read(model, own, ids, embedding)?;
            }
            let rows = match input {
                Qkv::Query => queries_or_keys(model, head, input, &normed, offset)?,
                Qkv::Key => queries_or_keys(model, head, input, &normed, 0)?,
                Qkv::Value => values(model, head, normed.clone())?,
            };
            for (index, row) in rows.iter().enumerate() {
                table[block * at_a_time + index].copy_from_slice(row);
            }
        }
    }
    Ok(tables)
}

/// Queries or keys as they enter the attention score at a position. Queries carry its scale.
fn queries_or_keys(
    model: &Model,
    (layer, head): Head,
    input: Qkv,
    normed: &Matrix,
    position: usize,
) -> Result<Matrix> {
    let attention = model.block(layer)?.attention();
    let projection = attention.projection(input);
    let columns = columns_of(model, (layer, head), input);
    let mut rows = if let Some(norm) = attention.norm_across_heads(input) {
        // This norm's scale depends on every head.
        let all = model.kernels().multiply_rows(
            normed.iter(),
            projection.weights(),
            projection.bias(),
        )?;
        let all = model.kernels().normalize_matrix(norm, &all)?;
        Matrix::stack(columns.len(), all.iter().map(|row| &row[columns.clone()]))?
    } else {
        let bias = projection.bias().map(|bias| &bias[columns.clone()]);
        let weights = projection.weights().slice_outputs(columns)?;
        model.kernels().multiply_rows(normed.iter(), weights, bias)?
    };
    if let Some(norm) = attention.head_norm(input) {
        rows = model.kernels().normalize_matrix(norm, &rows)?;
    }
    for row in rows.rows_mut() {
        model.rotate(layer, position, row)?;
        if input == Qkv::Query {
            row.iter_mut().for_each(|x| *x *= attention.scale() as f32);
        }
    }
    Ok(rows)
}

/// Values, without the biases of the norm and of the projection.
fn values(model: &Model, (layer, head): Head, mut normed: Matrix) -> Result<Matrix> {
    let attention = model.block(layer)?.attention();
    if let Some(norm) = attention.norm_before() {
        normed.for_each_row(|_, row| model.kernels().add_times(row, -1.0, norm.bias()));
    }
    let columns = columns_of(model, (layer, head), Qkv::Value);
    let weights = attention.projection(Qkv::Value).weights().slice_outputs(columns)?;
    let values = model.kernels().multiply(&normed, weights)?;
    match attention.head_norm(Qkv::Value) {
        Some(norm) => model.kernels().normalize_matrix(norm, &values),
        None => Ok(values),
    }
}

/// The source tokens that a token looks for and avoids, `count` of each: attention scores, less
/// their mean over the vocabulary. Under rotary, the source lies `offset` positions back. A soft cap
/// on scores is left out; it would not change their order.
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
    let dims = model.dims();
    let _keys =
        reserve_tables(model, "every token's key", Matrix::bytes_for(dims.vocab, dims.d_head))?;
    let [query] = project(model, head, [Qkv::Query], &[token], offset, embedding)?;
    let [keys] = project(model, head, [Qkv::Key], &tokens::vocabulary(model), offset, embedding)?;
    let mut scores = model.kernels().multiply_transposed(&query, &keys)?.to_vec();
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
    let [value] = project(model, head, [Qkv::Value], &[token], 0, embedding)?;
    let attention = model.block(head.0)?.attention();
    let w_o =
        attention.output().weights().slice_inputs(model.dims().of_layer(head.0).columns(head.1))?;
    let written =
        tokens::through_norm(attention.norm_after(), model.kernels().multiply(&value, w_o)?);
    Extremes::of(&tokens::promoted(model, written)?[0], count)
}

/// `source … destination → output`: the destination attends to the source, which boosts the output.
///
/// ```
/// use residuum::analysis::{Embedding, heads};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let among = [5, 17, 42];
/// let strongest = heads::trigrams(&model, (0, 1), Some(&among), 1, Embedding::Bare, 1)?[0];
/// assert!(among.contains(&strongest.source) && among.contains(&strongest.output));
/// # Ok::<(), residuum::Error>(())
/// ```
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
    let kernels = model.kernels();
    let dims = model.dims();
    // There are queries, keys, values and outputs, and the first two are also held transposed.
    let bytes = 7 * Matrix::bytes_for(ids.len(), dims.d_head);
    let logit_bytes = Matrix::bytes_for(dims.d_head, dims.vocab);
    let room_for_logits = model.count_memory(logit_bytes);
    let _tables = reserve_tables(model, "finding these trigrams", bytes)?;
    let [queries, keys, values] = project(model, head, Qkv::ALL, &ids, offset, embedding)?;
    let queries = queries.transposed();
    // Without the keys' mean, each query's scores have a mean of zero over the sources.
    let mut keys = keys.transposed();
    keys.for_each_row(|_, row| centre(row));
    let keys = keys.transposed();
    // What each dimension of the head's value adds to the logit of each of the tokens. That step asks
    // for its room itself.
    drop(room_for_logits);
    let logits = tokens::promoted(model, super::ov(model, head)?.right)?;
    let _logits = model.count_memory(logit_bytes);
    let outputs = Matrix::from_fn(logits.rows(), ids.len(), |row, out| {
        out.iter_mut().zip(&ids).for_each(|(out, &id)| *out = logits[row][id as usize]);
        centre(out);
    });

    let mut trigrams = Vec::new();
    let at_a_time = model.how_many_fit(2 * ids.len() * size_of::<f32>(), BLOCK);
    for (block, sources) in ids.chunks(at_a_time).enumerate() {
        let rows = block * at_a_time..block * at_a_time + sources.len();
        let attention =
            kernels.multiply_rows(rows.clone().map(|row| &keys[row]), queries.weights(), None)?;
        let boosts =
            kernels.multiply_rows(rows.map(|row| &values[row]), outputs.weights(), None)?;
        let strongest = |(row, &source): (usize, &u32)| {
            let (destination, qk) = top_tokens(&attention[row], 1)?[0];
            let (output, ov) = top_tokens(&boosts[row], 1)?[0];
            let destination = ids[destination as usize];
            Ok(Trigram { source, destination, output: ids[output as usize], qk, ov })
        };
        trigrams.extend(sources.par_iter().enumerate().map(strongest).collect::<Result<Vec<_>>>()?);
    }
    let strength = |trigram: &Trigram| trigram.qk.max(0.0) * trigram.ov;
    trigrams.sort_by(|a, b| strength(b).total_cmp(&strength(a)));
    trigrams.truncate(count);
    Ok(trigrams)
}

/// Reserves some tables, and leaves room to fill them from enough tokens at a time to be worth a pass.
fn reserve_tables(model: &Model, what: &str, bytes: usize) -> Result<Reservation> {
    model.reserve_beside_pass(what, bytes, BLOCK / 4)
}

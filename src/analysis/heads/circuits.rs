//! A head's QK and OV circuits, as matrices from the stream to the stream.

use std::ops::Range;

use super::{Head, try_table};
use crate::analysis::vectors::SameLength;
use crate::{
    Dims, Model, Result,
    analysis::{
        Extremes, Factored,
        tokens::{self, BLOCK, fold, scale_by},
    },
    error::ensure,
    kernels::Matrix,
    weights::Qkv,
};

/// The tokens whose share of `W_U · W_E` is one product.
const TOKENS_AT_A_TIME: usize = 4 * BLOCK;

/// The directions in the stream that a head's queries, keys or values read.
fn reader(model: &Model, (layer, head): Head, input: Qkv) -> Result<Matrix> {
    let attention = model.block(super::reading_layer(model, layer, input))?.attention();
    let columns = columns_of(model, (layer, head), input);
    let mut rows = attention.projection(input).weights().gather_outputs(columns)?;
    rows.for_each_row(|_, row| fold(attention.norm_before(), row));
    Ok(rows)
}

/// Where a head's query lies among a layer's, or the key or value that it reads.
pub(super) fn columns_of(model: &Model, (layer, head): Head, input: Qkv) -> Range<usize> {
    let dims = model.dims().of_layer(layer);
    dims.columns(dims.head_read_by(head, input))
}

pub(super) fn check_offset(model: &Model, (layer, _): Head, offset: usize) -> Result<()> {
    let window = model.block(layer)?.attention().window();
    let span = model.dims().context.min(window.unwrap_or(usize::MAX));
    ensure!(offset < span, "the offset is {offset}, and layer {layer} sees only {span} positions");
    Ok(())
}

/// `W_V · W_O`: from the stream at the source to what the head writes. The gain and centring of the
/// layer's norm are folded in; its scale and all biases are left out.
///
/// # Errors
/// If the model has no such head.
pub fn ov(model: &Model, head: Head) -> Result<Factored> {
    super::check_attends(model, head)?;
    let attention = model.block(head.0)?.attention();
    let w_o = attention.output().weights().transposed();
    let written = w_o.gather_outputs(model.dims().of_layer(head.0).columns(head.1))?;
    Ok(Factored {
        left: reader(model, head, Qkv::Value)?,
        right: tokens::through_norm(attention.norm_after(), written),
        kernels: model.kernels().clone(),
    })
}

/// `W_Q · W_Kᵀ / √d_head`: rows are the stream at the query, and columns the stream at the key.
/// It gives the scores before any soft cap, with the layer's own scale if that is another.
/// Norms are folded as for [`ov`]. Under rotary, the key lies `offset` positions before the query.
///
/// # Errors
/// If the model has no such head, or the offset is past its context.
pub fn qk(model: &Model, head: Head, offset: usize) -> Result<Factored> {
    super::check_attends(model, head)?;
    check_offset(model, head, offset)?;
    let layer = head.0;
    let attention = model.block(layer)?.attention();
    let factor = |input: Qkv| -> Result<Matrix> {
        // Each row is the query or key that one dimension of the stream gives.
        let by_dimension = reader(model, head, input)?.transposed();
        let mut by_dimension = tokens::through_norm(attention.head_norm(input), by_dimension);
        for row in by_dimension.rows_mut() {
            if let Some(norm) = attention.norm_across_heads(input) {
                scale_by(row, &norm.gain()[columns_of(model, head, input)]);
            }
            if input == Qkv::Query {
                model.rotate(layer, offset, row)?;
                row.iter_mut().for_each(|x| *x *= attention.scale() as f32);
            }
        }
        Ok(by_dimension.transposed())
    };
    let kernels = model.kernels().clone();
    Ok(Factored { left: factor(Qkv::Query)?, right: factor(Qkv::Key)?, kernels })
}

/// One singular direction of an OV circuit, as tokens. Its sign is arbitrary: the head turns the
/// top of `reads` into the top of `writes`, and the bottom into the bottom.
///
/// ```
/// use residuum::analysis::heads;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let directions = heads::ov_directions(&model, (1, 2), 2, 5)?;
/// assert!(directions[0].value >= directions[1].value);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SingularDirection {
    /// The singular value.
    pub value: f64,
    /// The embeddings that lie along the input.
    pub reads: Extremes,
    /// The logits that the output moves.
    pub writes: Extremes,
}

/// The first `directions` singular directions of a head's OV circuit, each with `count` tokens at each end.
///
/// # Errors
/// If the model has no such head, or its weights are not finite.
pub fn ov_directions(
    model: &Model,
    head: Head,
    directions: usize,
    count: usize,
) -> Result<Vec<SingularDirection>> {
    let svd = ov(model, head)?.svd()?;
    let bytes = 2 * Matrix::bytes_for(directions.min(svd.values.len()), model.dims().vocab);
    model.check_memory("this many directions", bytes)?;
    let reads =
        model.kernels().multiply(&svd.left.first_rows(directions), model.embedding().weights())?;
    let writes = tokens::promoted(model, svd.right.first_rows(directions))?;
    let direction = |((reads, writes), &value)| {
        Ok(SingularDirection {
            value,
            reads: Extremes::of(reads, count)?,
            writes: Extremes::of(writes, count)?,
        })
    };
    reads.iter().zip(writes.iter()).zip(&svd.values).map(direction).collect()
}

/// How much each head copies: `Σλ / Σ|λ|` over the eigenvalues of `W_E · W_V · W_O · W_U`, from −1
/// to 1 (Elhage et al. 2021). Norms are folded, and the logits centred.
///
/// # Errors
/// If the weights are not finite.
pub fn copying(model: &Model) -> Result<Vec<Vec<f64>>> {
    let Dims { d_model, d_head, .. } = *model.dims();
    let rows = 2 * d_model + 2 * TOKENS_AT_A_TIME + 4 * d_head * rayon::current_num_threads();
    let _working = model.reserve("the copying scores", Matrix::bytes_for(rows, d_model))?;
    let round_trip = unembed_then_embed(model)?;
    try_table(model.dims(), |head| {
        if head.1 >= super::attending(model, head.0) {
            return Ok(f64::NAN);
        }
        let circuit = ov(model, head)?;
        let written = tokens::through_norm(Some(model.final_norm()), circuit.right);
        let right = model.kernels().multiply(&written, round_trip.weights())?;
        let eigenvalues = Factored { right, ..circuit }.eigenvalues()?;
        let sum: f64 = eigenvalues.iter().map(|&(real, _)| real).sum();
        let sizes = eigenvalues.iter().map(|&(real, imaginary)| libm::hypot(real, imaginary));
        Ok(sum / sizes.sum::<f64>().max(f64::MIN_POSITIVE))
    })
}

/// `W_U · W_E`, with the logits centred. `OV · W_U · W_E` has the eigenvalues of `W_E · OV · W_U`,
/// and is only as wide as the stream.
fn unembed_then_embed(model: &Model) -> Result<Matrix> {
    let Dims { vocab, d_model, .. } = *model.dims();
    let kernels = model.kernels();
    let embedding = model.embedding().weights().transposed();
    let unembedding = model.unembedding().weights();
    let uniform = Matrix::of_row(&vec![1.0 / vocab as f32; vocab]);
    let mean = kernels.multiply(&uniform, unembedding.transposed())?;
    let mut product = Matrix::zeros(d_model, d_model);
    for start in (0..vocab).step_by(TOKENS_AT_A_TIME) {
        let ids = start..vocab.min(start + TOKENS_AT_A_TIME);
        let mut centred = unembedding.gather_outputs(ids.clone())?;
        centred.for_each_row(|_, row| kernels.add_times(row, -1.0, &mean[0]));
        product
            .add_matrix(&kernels.multiply(&centred.transposed(), embedding.slice_inputs(ids)?)?)?;
    }
    Ok(product)
}

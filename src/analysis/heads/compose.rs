//! Composition scores (Elhage et al. 2021).

use std::ops::Range;

use rayon::prelude::*;

use super::{Head, attending, ov, qk, reading_layer};
use crate::analysis::vectors::SameLength;
use crate::{
    Model, Result,
    analysis::{Factored, linalg},
    kernels::Matrix,
    limits,
    weights::Qkv,
};

/// How much of what one head writes another reads: `‖A · B‖ / (‖A‖ · ‖B‖)`, where `A` is the
/// sender's OV circuit and `B` the receiver's QK circuit, its transpose, or its OV circuit.
///
/// ```
/// use residuum::{analysis::heads, weights::Qkv};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let composition = heads::compose(&model, 1)?;
/// assert!(composition.score((0, 1), (1, 2), Qkv::Key).is_some_and(|score| score <= 1.0));
/// assert_eq!(composition.score((1, 2), (0, 1), Qkv::Key), None);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Composition {
    /// Each sender, a receiver in a later layer, and their Q-, K- and V-composition.
    pub pairs: Vec<(Head, Head, [f64; 3])>,
    /// The root mean square of the score when the sender's output is turned at random: `1 / √d_model`.
    pub chance: f64,
}

impl Composition {
    /// How much one `input` of `receiver` reads of `sender`, if that lies in an earlier layer.
    pub fn score(&self, sender: Head, receiver: Head, input: Qkv) -> Option<f64> {
        let (_, _, scores) =
            self.pairs.iter().find(|pair| (pair.0, pair.1) == (sender, receiver))?;
        Some(scores[input as usize])
    }
}

/// Scores every pair of heads. Under rotary, a key lies `offset` positions before its query.
///
/// # Errors
/// If the weights are not finite, the offset is past the context, or there are too many pairs.
pub fn compose(model: &Model, offset: usize) -> Result<Composition> {
    let dims = model.dims();
    compose_among(model, 1..dims.layers, 0..dims.heads, offset)
}

/// Scores what one head reads of each head in an earlier layer, with the bits that [`compose`] gives.
///
/// # Errors
/// As for [`compose`], and if the model has no such head.
pub fn compose_into(model: &Model, receiver: Head, offset: usize) -> Result<Composition> {
    super::check_attends(model, receiver)?;
    let (layer, head) = receiver;
    compose_among(model, layer..layer + 1, head..head + 1, offset)
}

/// Scores some heads of some layers as receivers, a pair of layers at a time.
fn compose_among(
    model: &Model,
    layers: Range<usize>,
    heads: Range<usize>,
    offset: usize,
) -> Result<Composition> {
    let dims = model.dims();
    let count = layers.clone().sum::<usize>() * dims.heads * heads.len();
    limits::check("the number of pairs of heads", count, limits::CELLS)?;
    let side_bytes = dims.d_head * dims.d_model * size_of::<f32>();
    let layer_bytes = dims.heads * side_bytes;
    let product_bytes = dims.heads * heads.len() * dims.d_head.pow(2) * size_of::<f32>();
    // Sides are held twice while they are stacked, and each thread has a head's circuits in hand.
    let sides = 4 * heads.len() + 2 * dims.heads + 8 * rayon::current_num_threads();
    let bytes = sides * side_bytes + product_bytes + count * size_of::<(Head, Head, [f64; 3])>();
    let _working = model.reserve("composing these heads", bytes)?;
    // What a layer writes is used by every later one, so as many are kept as fit.
    let room = model.room_for(crate::control::Purpose::Traces, 0);
    let most_kept = if layers.len() > 1 { room / layer_bytes } else { 0 };
    let most_kept = most_kept.min(dims.layers);
    let _kept = model.count_memory(most_kept * layer_bytes);

    let mut kept = Vec::new();
    let mut pairs = Vec::with_capacity(count);
    for later in layers {
        let heads = heads.start..heads.end.min(attending(model, later));
        if heads.is_empty() {
            continue;
        }
        let readers = Qkv::ALL.map(|input| {
            stack(model, heads.clone(), |head| reads(model, (later, head), input, offset))
        });
        let readers = readers.into_iter().collect::<Result<Vec<_>>>()?;
        for earlier in 0..later {
            model.check_cancelled()?;
            if earlier >= kept.len() {
                let writes = |head| left_side(ov(model, (earlier, head))?.transpose());
                kept.push(stack(model, 0..attending(model, earlier), writes)?);
            }
            let written = &kept[earlier.min(kept.len() - 1)];
            let widths = [earlier, later].map(|layer| dims.of_layer(layer).d_head);
            let scores =
                readers.iter().map(|reader| norms_of_blocks(model, written, reader, widths));
            let mut scores = scores.collect::<Result<Vec<_>>>()?;
            // Keys and values that an earlier layer lends cannot read what came after that one's input.
            for input in
                Qkv::ALL.into_iter().filter(|&it| earlier >= reading_layer(model, later, it))
            {
                scores[input as usize].fill(0.0);
            }
            kept.truncate(most_kept);
            let senders = (0..attending(model, earlier)).map(|head| (earlier, head));
            let ends = senders.flat_map(|from| heads.clone().map(move |to| (from, (later, to))));
            pairs.extend(ends.enumerate().map(|(pair, (sender, receiver))| {
                (sender, receiver, Qkv::ALL.map(|input| scores[input as usize][pair]))
            }));
        }
    }
    Ok(Composition { pairs, chance: (dims.d_model as f64).sqrt().recip() })
}

/// The directions in the stream that one input of a head reads.
fn reads(model: &Model, head: Head, input: Qkv, offset: usize) -> Result<Matrix> {
    left_side(match input {
        Qkv::Query => qk(model, head, offset)?,
        Qkv::Key => qk(model, head, offset)?.transpose(),
        Qkv::Value => ov(model, head)?,
    })
}

/// A matrix of `d_head` rows that stretches each vector as much as the circuit does from its left.
///
/// The right factor enters a product's norm only through its Gram matrix, so a square root of that
/// small matrix takes its place. The result has norm 1, so the norm of a product is already the score.
fn left_side(Factored { left, right, kernels }: Factored) -> Result<Matrix> {
    let mut side = kernels.multiply(&linalg::root_of_gram(&right)?, left.weights())?;
    let square: f64 = side.iter().flatten().map(|&x| f64::from(x).powi(2)).sum();
    if !square.is_finite() {
        return Err(crate::Error::NotFinite("a head's circuit".into()));
    }
    let norm = square.sqrt().max(f64::MIN_POSITIVE);
    side.for_each_row(|_, row| row.iter_mut().for_each(|x| *x = (f64::from(*x) / norm) as f32));
    Ok(side)
}

/// One side of each of some heads, one below another.
fn stack(
    model: &Model,
    heads: Range<usize>,
    side: impl Fn(usize) -> Result<Matrix> + Send + Sync,
) -> Result<Matrix> {
    let sides: Vec<Matrix> = heads.into_par_iter().map(side).collect::<Result<_>>()?;
    Matrix::stack(model.dims().d_model, sides.iter().flat_map(Matrix::iter))
}

/// The scores by sender, then receiver. One product holds a block for every such pair.
fn norms_of_blocks(
    model: &Model,
    written: &Matrix,
    read: &Matrix,
    [of_sender, of_receiver]: [usize; 2],
) -> Result<Vec<f64>> {
    let kernels = model.kernels();
    let receivers = read.rows() / of_receiver;
    let mut squares = vec![0.0; written.rows() / of_sender * receivers];
    for (index, row) in kernels.multiply_transposed(written, read)?.iter().enumerate() {
        let own = &mut squares[index / of_sender * receivers..];
        for (square, part) in own.iter_mut().zip(row.chunks(of_receiver)) {
            *square += f64::from(kernels.inner(part, part));
        }
    }
    Ok(squares.into_iter().map(f64::sqrt).collect())
}

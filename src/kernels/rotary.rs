//! Rotary position embedding.

use std::sync::OnceLock;

use super::{
    Kernels,
    matrix::count_rows,
    simd::{Job, Simd, Vector},
};
use crate::{Result, error::ensure, limits};

/// Positions in one block of the table.
const BLOCK: usize = 64;

/// A rotary position embedding, with its table of sines and cosines.
///
/// With `n` frequencies, it rotates each pair of dimensions `i` and `i + n` of a head by the position
/// times frequency `i`. Later dimensions are left alone. If it is interleaved, the pairs are `2i` and
/// `2i + 1` instead.
///
/// ```
/// use residuum::kernels::{Kernels, Rotary};
///
/// let mut head = [1.0, 0.0];
/// Kernels::default().rotate(&Rotary::new(10_000.0, 2, 128)?, 3, 2, &mut head)?;
/// assert!((head[0] - 3f32.cos()).abs() < 1e-6 && (head[1] - 3f32.sin()).abs() < 1e-6);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    context: usize,
    frequencies: Vec<f64>,
    /// What every cosine and sine is multiplied by.
    amplitude: f64,
    interleaved: bool,
    /// Each position's cosines and then its sines. A block is filled on first use, since a context
    /// may be a million positions long.
    blocks: Vec<OnceLock<Box<[f32]>>>,
}

impl Rotary {
    /// The plain embedding of the first `dims` dimensions of a head, whose frequency `i` is
    /// `theta^(−2i / dims)`, for positions below `context`.
    ///
    /// # Errors
    /// If `dims` is odd, and as for [`with_frequencies`](Self::with_frequencies).
    pub fn new(theta: f64, dims: usize, context: usize) -> Result<Self> {
        ensure!(dims.is_multiple_of(2), "rotation turns pairs, and {dims} dimensions are odd");
        limits::check("the number of dimensions that are rotated", dims, limits::WIDTH)?;
        ensure!(theta > 0.0, "theta is {theta}; expected more than 0");
        let frequencies = (0..dims / 2).map(|pair| Self::frequency(theta, dims, pair));
        Self::with_frequencies(frequencies.collect(), 1.0, context)
    }

    /// An embedding with any frequencies, in radians for each position, as a scaled one has them. The
    /// turned dimensions are also multiplied by `amplitude`.
    ///
    /// # Errors
    /// If a number is not finite, or the context is past its [limit](crate::limits).
    pub fn with_frequencies(frequencies: Vec<f64>, amplitude: f64, context: usize) -> Result<Self> {
        limits::check("the context", context, limits::CONTEXT)?;
        ensure!(
            frequencies.iter().chain([&amplitude]).all(|number| number.is_finite()),
            "the frequencies and the amplitude must be finite"
        );
        Ok(Self::of(frequencies, amplitude, false, context))
    }

    /// The same, with pairs of neighbours, as GPT-J and GGUF files have them.
    #[must_use]
    pub fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    pub(crate) fn frequency(theta: f64, dims: usize, pair: usize) -> f64 {
        libm::pow(theta, -2.0 * pair as f64 / dims as f64)
    }

    pub(super) fn check_width(&self, d_head: usize) -> Result<()> {
        let dims = 2 * self.pairs();
        ensure!(dims <= d_head, "a head of {d_head} values has no {dims} to rotate");
        Ok(())
    }

    pub(super) fn check_position(&self, position: usize) -> Result<()> {
        let context = self.context;
        ensure!(position < context, "there is no position {position} in a context of {context}");
        Ok(())
    }

    pub(crate) fn of(
        frequencies: Vec<f64>,
        amplitude: f64,
        interleaved: bool,
        context: usize,
    ) -> Self {
        Self {
            context,
            frequencies,
            amplitude,
            interleaved,
            blocks: vec![OnceLock::new(); context.div_ceil(BLOCK)],
        }
    }

    fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// Negates the first dimension of each pair.
    pub(super) fn reflect(&self, head: &mut [f32]) {
        let step = if self.interleaved { 2 } else { 1 };
        head.iter_mut().step_by(step).take(self.pairs()).for_each(|x| *x = -*x);
    }

    /// The cosines and sines for a position: evaluated in `f64` by the `libm` crate, which is the
    /// same code on every platform, and rounded once.
    pub(super) fn table(&self, position: usize) -> (&[f32], &[f32]) {
        let block = position / BLOCK;
        let n = self.pairs();
        let table = self.blocks[block].get_or_init(|| {
            let rows = (block * BLOCK..(block + 1) * BLOCK).flat_map(|position| {
                let angles =
                    self.frequencies.iter().map(move |frequency| position as f64 * frequency);
                angles.clone().map(libm::cos).chain(angles.map(libm::sin))
            });
            rows.map(|value| (value * self.amplitude) as f32).collect()
        });
        table[position % BLOCK * 2 * n..][..2 * n].split_at(n)
    }

    #[inline(always)]
    pub(super) fn rotate<S: Simd>(&self, simd: S, position: usize, head: &mut [f32]) {
        #[inline(always)]
        fn rotate_pair<S: Simd>([x, y, cos, sin]: [Vector<S>; 4]) -> [Vector<S>; 2] {
            [x.mul_add(cos, -(y * sin)), y.mul_add(cos, x * sin)]
        }
        let (cos, sin) = self.table(position);
        if self.interleaved {
            for ((pair, &cos), &sin) in head.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
                let [x, y] = *pair;
                *pair = [x.mul_add(cos, -(y * sin)), y.mul_add(cos, x * sin)];
            }
            return;
        }
        let (x, y) = head[..2 * cos.len()].split_at_mut(cos.len());
        let (x_lines, x_rest) = x.as_chunks_mut();
        let (y_lines, y_rest) = y.as_chunks_mut();
        let (cos_lines, cos_rest) = cos.as_chunks();
        let (sin_lines, sin_rest) = sin.as_chunks();
        for (((x, y), cos), sin) in x_lines.iter_mut().zip(y_lines).zip(cos_lines).zip(sin_lines) {
            let rotated = rotate_pair([simd.load(x), simd.load(y), simd.load(cos), simd.load(sin)]);
            *x = rotated[0].line();
            *y = rotated[1].line();
        }
        if !cos_rest.is_empty() {
            let rotated = rotate_pair([
                simd.load_part(x_rest, 0.0),
                simd.load_part(y_rest, 0.0),
                simd.load_part(cos_rest, 0.0),
                simd.load_part(sin_rest, 0.0),
            ]);
            rotated[0].store_part(x_rest);
            rotated[1].store_part(y_rest);
        }
    }
}

impl Kernels {
    /// Rotates one position's queries or keys, of any number of heads of `d_head` values.
    ///
    /// # Errors
    /// If they are not whole heads, a head is too narrow, or the position is past the context.
    pub fn rotate(
        &self,
        rotary: &Rotary,
        position: usize,
        d_head: usize,
        heads: &mut [f32],
    ) -> Result<()> {
        count_rows("the heads", heads, d_head)?;
        rotary.check_width(d_head)?;
        rotary.check_position(position)?;
        heads.chunks_mut(d_head).for_each(|head| self.backend.run(Rotate(rotary, position, head)));
        Ok(())
    }
}

/// Rotates one head for a position.
pub(super) struct Rotate<'a>(pub &'a Rotary, pub usize, pub &'a mut [f32]);

impl Job for Rotate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(rotary, position, head) = self;
        rotary.rotate(simd, position, head);
    }
}

//! One head's state, and the two things that are done to it: a product with a vector, and an update
//! of rank one. A product sums over the state's rows in order.

use crate::kernels::{
    Kernels, Matrix,
    simd::{Job, LANES, Line, Simd, Vector},
};

/// The lines across a wide slab. Their sums hide the latency of a multiply-add, and with keys of 128
/// the slab fits the first-level cache.
pub(super) const WIDE: usize = 4;

/// A matrix that is stored in *slabs* of columns: wide ones, and then a line at a time.
#[derive(Clone, Debug)]
pub(crate) struct DeltaState {
    pub(super) rows: usize,
    lines: Matrix,
}

impl DeltaState {
    /// A state of zeros.
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { rows, lines: Matrix::zeros(1, rows * columns.next_multiple_of(LANES)) }
    }

    pub fn bytes_for(rows: usize, columns: usize) -> usize {
        Matrix::bytes_for(1, rows.saturating_mul(columns.next_multiple_of(LANES)))
    }

    #[inline(always)]
    pub(super) fn lines(&mut self) -> &mut [Line] {
        let count = self.lines.columns() / LANES;
        &mut self.lines.lines_mut(0)[..count]
    }
}

/// Evaluates an expression for each slab of a state, with the line of a row at which that begins.
macro_rules! for_each_slab {
    ($state:expr, |$slab:ident, $first:ident| $body:expr) => {{
        use $crate::kernels::delta::state::{Slab, WIDE};
        let rows = $state.rows;
        let mut wide = $state.lines().chunks_exact_mut(WIDE * rows);
        let mut $first = 0;
        for lines in &mut wide {
            let $slab = Slab::<WIDE>(lines.as_chunks_mut().0);
            $body;
            $first += WIDE;
        }
        for lines in wide.into_remainder().chunks_mut(rows) {
            let $slab = Slab::<1>(lines.as_chunks_mut().0);
            $body;
            $first += 1;
        }
    }};
}
pub(super) use for_each_slab;

/// Some columns of a state, by row.
pub(super) struct Slab<'a, const LINES: usize>(pub &'a mut [[Line; LINES]]);

impl<const LINES: usize> Slab<'_, LINES> {
    /// `Sᵀ · along`.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, along: &[f32]) -> [Vector<S>; LINES] {
        let mut sums = [simd.splat(0.0); LINES];
        for (row, &along) in self.0.iter().zip(along) {
            for line in 0..LINES {
                sums[line] = simd.load(&row[line]).mul_add(simd.splat(along), sums[line]);
            }
        }
        sums
    }

    /// Sets `S` to `kept · S + left · rightᵀ`, and then gives `Sᵀ · along`.
    #[inline(always)]
    pub fn write_and_read<S: Simd>(
        &mut self,
        simd: S,
        (kept, left, right): (f32, &[f32], [Vector<S>; LINES]),
        along: &[f32],
    ) -> [Vector<S>; LINES] {
        let mut sums = [simd.splat(0.0); LINES];
        for ((row, &left), &along) in self.0.iter_mut().zip(left).zip(along) {
            for line in 0..LINES {
                let new = right[line].mul_add(simd.splat(left), simd.load(&row[line]) * kept);
                row[line] = new.line();
                sums[line] = new.mul_add(simd.splat(along), sums[line]);
            }
        }
        sums
    }
}

/// `kept`, `left` and `right`, as [`Slab::write_and_read`] takes them.
pub(super) type Update<'a> = (f32, &'a [f32], &'a [f32]);

impl Kernels {
    /// Applies any update to a whole state, and then sets `out` to `Sᵀ · along`.
    pub(super) fn update_state(
        &self,
        state: &mut DeltaState,
        update: Option<Update>,
        along: &[f32],
        out: &mut [f32],
    ) {
        self.backend.run(Step { state, update, along, out });
    }
}

struct Step<'a> {
    state: &'a mut DeltaState,
    update: Option<Update<'a>>,
    along: &'a [f32],
    out: &'a mut [f32],
}

impl Job for Step<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { state, update, along, out } = self;
        for_each_slab!(state, |slab, first| step(simd, slab, first * LANES, update, along, out));
    }
}

#[inline(always)]
fn step<S: Simd, const LINES: usize>(
    simd: S,
    mut slab: Slab<LINES>,
    first_column: usize,
    update: Option<Update>,
    along: &[f32],
    out: &mut [f32],
) {
    let sums = match update {
        Some((kept, left, right)) => {
            let mut lines = [simd.splat(0.0); LINES];
            for (line, values) in lines.iter_mut().zip(right[first_column..].chunks(LANES)) {
                *line = simd.load_part(values, 0.0);
            }
            slab.write_and_read(simd, (kept, left, lines), along)
        }
        None => slab.read(simd, along),
    };
    for (out, sum) in out[first_column..].chunks_mut(LANES).zip(sums) {
        sum.store_part(out);
    }
}

//! One layer's settings, and what they do to its projections before the recurrence.

use std::ops::Range;

use super::DeltaState;
use crate::kernels::{
    Activation, Kernels, Matrix, Norm,
    simd::{Job, Simd},
};

/// The projections of all the heads at one position: queries, keys, values, decays and strengths.
pub(crate) type DeltaRow<'a> = [&'a [f32]; 5];

#[derive(Debug)]
pub(crate) struct DeltaRule {
    pub d_key: usize,
    pub d_head: usize,
    /// For each head, which query and key it reads.
    pub key_of_head: Vec<usize>,
    /// For queries, keys and values: row `n` has each channel's weight on the `n`th position back.
    pub taps: [Matrix; 3],
    /// For each head, `[rate, offset]` in `α = exp(−rate · softplus(decay + offset))`.
    pub decays: Vec<[f32; 2]>,
}

/// One head's inputs at some positions, as the recurrence takes them.
pub(super) struct Prepared {
    pub qkv: [Matrix; 3],
    /// `α` and `β`.
    pub gates: Vec<[f32; 2]>,
}

pub(super) fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-x))
}

impl DeltaRule {
    /// What is added to the squared length of a query or a key before it is divided by its root.
    pub const EPSILON: f64 = 1e-6;

    pub fn heads(&self) -> usize {
        self.key_of_head.len()
    }

    pub fn new_state(&self) -> DeltaState {
        DeltaState::new(self.d_key, self.d_head)
    }

    /// The memory of all the heads' states.
    pub fn state_bytes(&self) -> usize {
        DeltaState::bytes_for(self.d_key, self.d_head).saturating_mul(self.heads())
    }

    /// Its weights.
    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        let taps = self.taps.iter().flat_map(Matrix::iter).flatten();
        taps.chain(self.decays.as_flattened()).map(|&x| x.into())
    }

    /// Where a head's query, key or value lies in its row.
    pub fn columns(&self, input: usize, head: usize) -> Range<usize> {
        let (index, width) =
            if input < 2 { (self.key_of_head[head], self.d_key) } else { (head, self.d_head) };
        index * width..(index + 1) * width
    }

    /// The RMSNorm that gives a query or a key its length. A value has none.
    pub(super) fn norm(&self, input: usize) -> Option<Norm> {
        let width = self.d_key as f64;
        let gain = *[width.recip(), width.sqrt().recip()].get(input)?;
        Some(Norm::rms(vec![gain as f32; self.d_key], Self::EPSILON / width))
    }

    /// `α` and `β`, from a head's decay and strength.
    pub(super) fn gates(&self, head: usize, [.., decay, strength]: DeltaRow) -> [f32; 2] {
        let [rate, offset] = self.decays[head].map(f64::from);
        let (x, strength) = (f64::from(decay[head]) + offset, f64::from(strength[head]));
        let softplus = x.max(0.0) + libm::log1p(libm::exp(-x.abs()));
        // Adding `x · 0` turns an infinite value into NaN, which either function would otherwise hide.
        [libm::exp(-rate * softplus) + x * 0.0, sigmoid(strength) + strength * 0.0]
            .map(|x| x as f32)
    }

    /// The convolution of a head's queries, keys or values. `rows` ends with the last of the positions,
    /// and has those before them as far back as the convolution reaches.
    pub(super) fn convolve(
        &self,
        kernels: &Kernels,
        [input, head]: [usize; 2],
        rows: &[DeltaRow],
        count: usize,
    ) -> Matrix {
        let columns = self.columns(input, head);
        let mut out = Matrix::zeros(count, columns.len());
        for (index, out) in out.rows_mut().into_iter().enumerate() {
            let earlier = rows[..=rows.len() - count + index].iter().rev();
            let earlier = earlier.map(|row| &row[input][columns.clone()]);
            kernels.add_taps(out, &self.taps[input], columns.start, earlier);
        }
        out
    }

    pub(super) fn prepare<'a>(
        &self,
        kernels: &Kernels,
        head: usize,
        row: &dyn Fn(usize) -> DeltaRow<'a>,
        positions: Range<usize>,
    ) -> Prepared {
        let first = positions.start.saturating_sub(self.taps[0].rows() - 1);
        let rows = Vec::from_iter((first..positions.end).map(row));
        let qkv = [0, 1, 2].map(|input| {
            let mut all = self.convolve(kernels, [input, head], &rows, positions.len());
            let (norm, mut before) = (self.norm(input), vec![0.0; self.d_key]);
            for values in all.rows_mut() {
                kernels.activate(Activation::Silu, values);
                if let Some(norm) = &norm {
                    before.copy_from_slice(values);
                    kernels.normalize_parts(norm, &before, values);
                }
            }
            all
        });
        let gates = rows[positions.start - first..].iter().map(|&row| self.gates(head, row));
        Prepared { qkv, gates: gates.collect() }
    }
}

impl Kernels {
    /// Adds to `sum` each of some rows in turn, times its own row of `taps` from a column on.
    pub(super) fn add_taps<'a>(
        &self,
        sum: &mut [f32],
        taps: &Matrix,
        first_column: usize,
        rows: impl Iterator<Item = &'a [f32]>,
    ) {
        for (tap, row) in taps.iter().zip(rows) {
            self.backend.run(AddProducts(sum, &tap[first_column..][..row.len()], row));
        }
    }
}

struct AddProducts<'a>(&'a mut [f32], &'a [f32], &'a [f32]);

impl Job for AddProducts<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(sums, a, b) = self;
        let ((sums, sums_rest), (a, a_rest), (b, b_rest)) =
            (sums.as_chunks_mut(), a.as_chunks(), b.as_chunks());
        for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            *sum = simd.load(a).mul_add(simd.load(b), simd.load(sum)).line();
        }
        if !sums_rest.is_empty() {
            let (a, b) = (simd.load_part(a_rest, 0.0), simd.load_part(b_rest, 0.0));
            a.mul_add(b, simd.load_part(sums_rest, 0.0)).store_part(sums_rest);
        }
    }
}

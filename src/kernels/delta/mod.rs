//! The recurrence of a Gated DeltaNet (Yang et al. 2024).
//!
//! Each head has a state `S` of `[d_key, d_head]`, which starts as zeros. At each position:
//!
//! ```text
//! q, k, v = silu(a causal convolution of their projections), with |k| = 1 and |q| = 1 / √d_key
//! δ = β · (v − α · Sᵀk)      what the state lacks of this key's value
//! S = α · S + k δᵀ
//! output = Sᵀq
//! ```
//!
//! Positions are taken one at a time, and never in chunks of matrix products. So a position has the
//! same bits whether a prompt is run whole, resumed or grown.

mod backward;
mod rule;
mod state;

use std::ops::Range;

pub(crate) use rule::{DeltaRow, DeltaRule};
pub(crate) use state::DeltaState;

use super::{
    Kernels, Matrix,
    simd::{Job, Line, Simd},
};
use rule::Prepared;
use state::{Slab, for_each_slab};

/// Positions whose inputs are prepared together. Those then stay in the cache beside a slab.
const AT_A_TIME: usize = 32;

impl Kernels {
    /// Takes one head's state through some positions, and gives its outputs from `first_output` on.
    /// `row` has the projections at those positions, and at the few before them.
    pub(crate) fn recur<'a>(
        &self,
        (rule, head): (&DeltaRule, usize),
        state: &mut DeltaState,
        row: &dyn Fn(usize) -> DeltaRow<'a>,
        positions: Range<usize>,
        first_output: usize,
    ) -> Matrix {
        let mut outputs = Matrix::zeros(positions.end - first_output, rule.d_head);
        let mut out = Matrix::default();
        for start in positions.clone().step_by(AT_A_TIME) {
            let some = start..positions.end.min(start + AT_A_TIME);
            let inputs = rule.prepare(self, head, row, some.clone());
            out.reshape(some.len(), rule.d_head);
            self.backend.run(Recur { state, inputs: &inputs, out: &mut out });
            for position in some.filter(|&position| position >= first_output) {
                outputs.row_mut(position - first_output).copy_from_slice(out.row(position - start));
            }
        }
        outputs
    }
}

/// The state's columns do not meet, so each slab of them goes through all the positions on its own.
///
/// A step cannot lengthen an error in a column of the state, since `α ≤ 1` and `β · |k|² ≤ 1`. So with
/// `u = 2⁻²⁴`, an output is off by at most `(d_key + 8) · u · |q|` times the sum, over the positions so
/// far, of `|the column| + |v|` there, each multiplied by the `α` of all the later ones.
struct Recur<'a> {
    state: &'a mut DeltaState,
    inputs: &'a Prepared,
    out: &'a mut Matrix,
}

impl Job for Recur<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { state, inputs, out } = self;
        for_each_slab!(state, |slab, first| recur(simd, slab, first, inputs, out));
    }
}

/// `first` is the line of a row at which the slab begins.
#[inline(always)]
fn recur<S: Simd, const LINES: usize>(
    simd: S,
    mut slab: Slab<LINES>,
    first: usize,
    Prepared { qkv: [q, k, v], gates }: &Prepared,
    out: &mut Matrix,
) {
    for (position, &[alpha, beta]) in gates.iter().enumerate() {
        let mut lacking = slab.read(simd, k.row(position));
        let values: &[Line] = &v.lines(position)[first..][..LINES];
        for line in 0..LINES {
            lacking[line] =
                lacking[line].mul_add(simd.splat(-alpha), simd.load(&values[line])) * beta;
        }
        let output = slab.write_and_read(simd, (alpha, k.row(position), lacking), q.row(position));
        for (out, output) in out.lines_mut(position)[first..].iter_mut().zip(output) {
            *out = output.line();
        }
    }
}

#[cfg(test)]
#[test]
fn the_recurrence_keeps_within_its_bound_and_has_the_same_bits_on_every_back_end() {
    let mut random = crate::random::Random::new(0);
    for (d_key, d_head, len) in [(1, 1, 9), (8, 12, 300), (24, 100, 40), (128, 128, 12)] {
        let mut draw = |columns: usize, length: f64| {
            let mut matrix = Matrix::zeros(len, columns);
            for row in matrix.rows_mut() {
                let values = Vec::from_iter((0..columns).map(|_| f64::from(random.normal())));
                let size = values.iter().map(|x| x * x).sum::<f64>().sqrt() / length;
                row.iter_mut().zip(values).for_each(|(out, x)| *out = (x / size) as f32);
            }
            matrix
        };
        let qkv = [draw(d_key, 1.0), draw(d_key, 0.999_999), draw(d_head, 9.0)];
        // A state that hardly decays gathers the most error.
        let gates = (0..len).map(|at| [[1.0, 0.9], [0.999, 0.1], [0.98, 1.0]][at % 3]).collect();
        let inputs = Prepared { qkv, gates };
        let found = Vec::from_iter(super::Isa::available().into_iter().map(|isa| {
            let (state, mut out) =
                (&mut DeltaState::new(d_key, d_head), Matrix::zeros(len, d_head));
            Kernels::new(isa).unwrap().backend.run(Recur { state, inputs: &inputs, out: &mut out });
            out.to_vec()
        }));
        assert!(found.iter().all(|own| *own == found[0]));

        let dot =
            |a: &[f64], b: &[f32]| a.iter().zip(b).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
        for column in 0..d_head {
            let (mut state, mut gathered) = (vec![0.0; d_key], 0.0);
            for (at, gates) in inputs.gates.iter().enumerate() {
                let ([q, k, v], [alpha, beta]) =
                    (inputs.qkv.each_ref().map(|all| all.row(at)), gates.map(f64::from));
                let lacking = beta * (f64::from(v[column]) - alpha * dot(&state, k));
                state
                    .iter_mut()
                    .zip(k)
                    .for_each(|(x, &k)| *x = alpha * *x + f64::from(k) * lacking);
                let length = state.iter().map(|x| x * x).sum::<f64>().sqrt();
                gathered = alpha * gathered + length + f64::from(v[column].abs());
                let error = (f64::from(found[0][at * d_head + column]) - dot(&state, q)).abs();
                assert!(error <= (d_key + 8) as f64 * 0.5_f64.powi(24) * gathered);
                assert!(error < 1e-5, "{error:e} with keys of {d_key}");
            }
        }
    }
}

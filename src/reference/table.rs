//! Tables of `f64`, and the plain model's arithmetic on them.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

/// A row of values for each position, laid out as in [`Activations`](crate::Activations).
///
/// ```
/// use residuum::reference::Table;
///
/// let two_positions: Table = vec![vec![1.0, 2.0], vec![3.0, 4.0]];
/// assert_eq!(two_positions[1][0], 3.0);
/// ```
pub type Table = Vec<Vec<f64>>;

/// The rows and outputs of a product that are summed side by side, which fill the registers.
const ROWS: usize = 4;
const OUTPUTS: usize = 16;

/// Each row's dot product with each of `outputs` columns.
///
/// Every sum runs from the first input to the last and fuses nothing, so it has the bits of the
/// textbook's three loops on any CPU. A library's product would choose its order by the CPU.
pub(super) fn product<C: Iterator<Item = f64>>(
    rows: &[&[f64]],
    outputs: usize,
    column: impl Fn(usize) -> C + Sync,
) -> Table {
    let mut table = vec![vec![0.0; outputs]; rows.len()];
    // A task owns the same few hundred bytes of every row.
    const TASK: usize = 4 * OUTPUTS;
    let mut tasks = Vec::from_iter((0..outputs.div_ceil(TASK)).map(|_| Vec::new()));
    for row in &mut table {
        tasks.iter_mut().zip(row.chunks_mut(TASK)).for_each(|(task, part)| task.push(part));
    }
    tasks.into_par_iter().enumerate().for_each(|(task, mut parts)| {
        let mut weights = vec![[0.0; OUTPUTS]; rows[0].len()];
        for start in (0..parts[0].len()).step_by(OUTPUTS) {
            let count = OUTPUTS.min(parts[0].len() - start);
            for output in 0..count {
                let column = column(task * TASK + start + output);
                weights.iter_mut().zip(column).for_each(|(all, weight)| all[output] = weight);
            }
            for (rows, parts) in rows.chunks(ROWS).zip(parts.chunks_mut(ROWS)) {
                let rows = std::array::from_fn(|row| rows[row.min(rows.len() - 1)]);
                let sums = Arch::new().dispatch(DotProducts(rows, &weights));
                for (part, sums) in parts.iter_mut().zip(sums) {
                    part[start..][..count].copy_from_slice(&sums[..count]);
                }
            }
        }
    });
    table
}

/// Some rows, and for each input its weights to some outputs.
struct DotProducts<'a>([&'a [f64]; ROWS], &'a [[f64; OUTPUTS]]);

impl WithSimd for DotProducts<'_> {
    type Output = [[f64; OUTPUTS]; ROWS];

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let Self(rows, weights) = self;
        let mut sums = [[0.0; OUTPUTS]; ROWS];
        for (input, weights) in weights.iter().enumerate() {
            let (weights, _) = S::as_simd_f64s(weights);
            for row in 0..ROWS {
                let x = simd.splat_f64s(rows[row][input]);
                let (sums, _) = S::as_mut_simd_f64s(&mut sums[row]);
                for index in 0..weights.len() {
                    sums[index] = simd.add_f64s(sums[index], simd.mul_f64s(x, weights[index]));
                }
            }
        }
        sums
    }
}

/// Adds each vector, times its weight, to `sum`.
pub(super) fn add_weighted<'a>(sum: &mut [f64], terms: impl Iterator<Item = (f64, &'a [f64])>) {
    for (weight, vector) in terms {
        sum.iter_mut().zip(vector).for_each(|(sum, x)| *sum += weight * x);
    }
}

pub(super) fn columns(table: &[Vec<f64>], columns: Range<usize>) -> Vec<&[f64]> {
    table.iter().map(|row| &row[columns.clone()]).collect()
}

/// Joins tables of `rows` rows each, the first on the left.
pub(super) fn side_by_side(mut tables: impl Iterator<Item = Table>, rows: usize) -> Table {
    let mut joined = tables.next().unwrap_or_else(|| vec![Vec::new(); rows]);
    for table in tables {
        joined.iter_mut().zip(table).for_each(|(joined, row)| joined.extend(row));
    }
    joined
}

pub(super) fn add(a: Table, b: &[impl AsRef<[f64]>]) -> Table {
    combine(a, b, |a, b| a + b)
}

pub(super) fn combine(
    mut a: Table,
    b: &[impl AsRef<[f64]>],
    operation: impl Fn(f64, f64) -> f64,
) -> Table {
    for (a, b) in a.iter_mut().zip(b) {
        a.iter_mut().zip(b.as_ref()).for_each(|(a, &b)| *a = operation(*a, b));
    }
    a
}

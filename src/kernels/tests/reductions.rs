//! Norms, attention and the log of a sum of exponentials.

use std::ops::Range;

use super::{Random, UNDERFLOW, UNIT, back_ends, everywhere, gamma};
use crate::{
    kernels::{CausalAttention, KeyValues, Matrix, Norm, Sequences},
    reference::ExactSum,
};

/// The exact sum of the products, and of their magnitudes.
fn dot(pairs: impl Iterator<Item = (f32, f32)>) -> (f64, f64) {
    let (mut sum, mut size) = (ExactSum::default(), ExactSum::default());
    for (a, b) in pairs {
        sum.add_product(a, b);
        size.add_product(a.abs(), b.abs());
    }
    (sum.to_f64(), size.to_f64())
}

/// With `k = ⌈n/16⌉ + 6` roundings in a sum and its division, the mean is off by at most
/// `δ = γ(k) · mean|x|`. That moves each output by `δ/σ`, and adds `δ²` to the variance. The rest
/// is a relative error of `γ(k/2 + 8)`.
#[test]
fn a_norm_keeps_its_error_bound_also_when_the_mean_dwarfs_the_spread() {
    let mut random = Random::new(3);
    for (width, centre, spread) in [
        (1, 0.0, 1.0),
        (15, 0.0, 1.0),
        (773, 0.1, 5.0),
        (773, 900.0, 1.0),
        (48, 0.0, 1e-39),
        (4096, 0.0, 1e15),
    ] {
        let row: Vec<f32> = random.floats(width, spread).iter().map(|x| x + centre).collect();
        let (ones, n) = (vec![1.0; width], width as f64);
        for norm in
            [Norm::layer(ones.clone(), vec![0.0; width], 1e-5).unwrap(), Norm::rms(ones, 1e-5)]
        {
            let found = everywhere(|kernels| {
                let mut out = vec![f32::NAN; width];
                kernels.normalize(&norm, &row, &mut out).unwrap();
                out
            });
            let (sum, size) = dot(row.iter().map(|&x| (x, f32::from(u8::from(norm.centred)))));
            let squares: f64 = row.iter().map(|&x| (f64::from(x) - sum / n).powi(2)).sum();
            let (deviation, k) = ((squares / n + 1e-5).sqrt(), width.div_ceil(16) + 6);
            let shift = (gamma(k) * size / n + UNDERFLOW) / deviation;
            for (&x, &found) in row.iter().zip(&found) {
                let exact = (f64::from(x) - sum / n) / deviation;
                let relative = gamma(k / 2 + 8) + shift * shift;
                let bound = shift + (exact.abs() + shift) * relative + UNDERFLOW;
                assert!((f64::from(found) - exact).abs() <= bound, "{width} {centre} {spread}");
            }
        }
    }
}

/// Each exponential is off by 2.2u, and by `u` times its argument. Weighted by the probabilities,
/// the arguments average at most `ln n`.
#[test]
fn a_log_sum_exp_keeps_its_error_bound() {
    let mut random = Random::new(4);
    for (len, scale) in [(1, 1.0), (17, 3.0), (5003, 12.0), (5003, 1e6)] {
        let logits = random.floats(len, scale);
        let top = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
        let exact = top + logits.iter().map(|&x| (f64::from(x) - top).exp()).sum::<f64>().ln();
        let found: Vec<f64> = back_ends().map(|kernels| kernels.log_sum_exp(&logits)).collect();
        assert!(found.iter().all(|&x| x == found[0]));
        assert!((found[0] - exact).abs() <= UNIT * (2.3 + (len as f64).ln()));
    }
}

/// One head of one prompt: its queries, keys and values.
struct Head([Vec<Vec<f32>>; 3]);

impl Sequences for Head {
    fn place(&self, row: usize) -> (usize, usize) {
        (0, row)
    }
    fn query(&self, row: usize) -> &[f32] {
        &self.0[0][row]
    }
    fn packed(&self, _: usize) -> Option<(&KeyValues, usize)> {
        None
    }
    fn unpacked(&self, _: usize, position: usize) -> [&[f32]; 2] {
        [&self.0[1][position], &self.0[2][position]]
    }
}

/// A score is off by `γ(d) · Σ|qᵢkᵢ|`, and by two more roundings of its distance from the largest.
/// If `e` is the worst of those, a weight is off by a factor of `exp(2e) · (1 + γ(⌈n/16⌉ + 11))`.
/// Given the weights, an output is off by `γ(n) · Σ|pⱼvⱼ|`.
#[test]
fn attention_keeps_its_error_bounds_and_gives_masked_keys_no_weight() {
    let mut random = Random::new(5);
    for (len, d_head, window, size) in [
        (1, 4, 9, 1.0),
        (70, 20, usize::MAX, 2.0),
        (150, 64, 37, 1.0),
        (40, 36, 1, 1.0),
        (40, 8, 99, 300.0),
    ] {
        let head =
            Head([size, size, 1.0].map(|s| (0..len).map(|_| random.floats(d_head, s)).collect()));
        let layer = CausalAttention::new(1, 1, d_head).unwrap();
        let layer = layer.scale(0.3).unwrap().window(window).unwrap();
        let found = everywhere(|kernels| {
            let (mut z, mut pattern) = (Matrix::default(), Matrix::default());
            z.reshape(len, d_head);
            pattern.reshape(len, len);
            kernels.attend_rows(
                &layer,
                &head,
                &mut z,
                [(&mut Matrix::default(), &[]), (&mut pattern, &Vec::from_iter(0..len))],
            );
            (0..len).flat_map(|row| [z.row(row), pattern.row(row)].concat()).collect()
        });
        for (query, row) in found.chunks(d_head + len).enumerate() {
            let (z, weights) = row.split_at(d_head);
            let keys: Range<usize> = (query + 1).saturating_sub(window)..query + 1;
            assert!((0..len).all(|key| keys.contains(&key) || weights[key] == 0.0));
            let score = |key: usize| {
                dot(head.query(query).iter().copied().zip(head.0[1][key].iter().copied()))
            };
            let (scores, scale): (Vec<(f64, f64)>, _) =
                (keys.clone().map(score).collect(), f64::from(layer.scale));
            let top = scores.iter().map(|score| score.0).fold(f64::MIN, f64::max);
            let error =
                |&(score, size): &(f64, f64)| gamma(d_head) * size + gamma(3) * (top - score);
            let worst = scale * scores.iter().map(error).fold(0.0, f64::max);
            let relative = (2.0 * worst).exp() * (1.0 + gamma(keys.len().div_ceil(16) + 11)) - 1.0;
            let total: f64 = scores.iter().map(|score| (scale * (score.0 - top)).exp()).sum();
            for (score, &weight) in scores.iter().zip(&weights[keys.clone()]) {
                let exact = (scale * (score.0 - top)).exp() / total;
                assert!((f64::from(weight) - exact).abs() <= relative * exact + 4.0 * UNDERFLOW);
            }
            for (column, &z) in z.iter().enumerate() {
                let (exact, size) =
                    dot(keys.clone().map(|key| (weights[key], head.0[2][key][column])));
                let bound = gamma(keys.len()) * size + keys.len() as f64 * UNDERFLOW;
                assert!((f64::from(z) - exact).abs() <= bound);
            }
        }
    }
}

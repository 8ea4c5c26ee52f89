//! Softmax: of attention scores in `f32`, and of logits with sums in `f64`.

use std::ops::Range;

use super::{
    CausalAttention, Kernels,
    activation::SoftCap,
    exp::exp,
    simd::{Job, LANES, Line, Simd},
};

impl Kernels {
    /// `ln Σ exp(logit)`, which turns logits into log probabilities. NaN if any logit is.
    pub fn log_sum_exp(&self, logits: &[f32]) -> f64 {
        self.backend.run(LogSumExp(logits, None))
    }

    /// Turns some values into their softmax in place, as attention does its scores. They all become
    /// NaN if one is, or if the largest is infinite.
    pub fn softmax(&self, values: &mut [f32]) {
        if values.is_empty() {
            return;
        }
        let mut padded = self.scratch();
        padded.reshape(1, values.len());
        padded.row_mut(0).copy_from_slice(values);
        self.backend.run(PlainSoftmax(padded.lines_mut(0), values.len()));
        values.copy_from_slice(padded.row(0));
    }

    /// [`log_sum_exp`](Self::log_sum_exp), and weights in proportion to the probabilities.
    pub(crate) fn distribution(&self, logits: &[f32]) -> (f64, Vec<f32>) {
        let mut weights = vec![0.0; logits.len()];
        let log_sum = self.backend.run(LogSumExp(logits, Some(&mut weights)));
        (log_sum, weights)
    }
}

/// The largest value. A NaN is passed over here, and comes out of the exponential instead.
#[inline(always)]
fn largest<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (lines, rest) = values.as_chunks();
    let mut best = simd.splat(f32::NEG_INFINITY);
    if !rest.is_empty() {
        best = best.at_least(simd.load_part(rest, f32::NEG_INFINITY));
    }
    for line in lines {
        best = best.at_least(simd.load(line));
    }
    let mut lanes = best.line();
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = if lanes[i] < lanes[i + half] { lanes[i + half] } else { lanes[i] };
        }
    }
    lanes[0]
}

/// May read or change a query's scores on the keys from 0 to its own.
pub(super) type EditScores<'a> = Option<&'a dyn Fn(&mut [f32])>;

/// Turns a query's products with the `visible` keys into its attention weights.
#[inline(always)]
pub(super) fn attention_weights<S: Simd>(
    simd: S,
    layer: &CausalAttention,
    head: usize,
    products: &mut [Line],
    visible: Range<usize>,
    edit: EditScores,
) {
    let mut scale = layer.scale;
    if let Some(cap) = layer.cap {
        simd.run(SoftCap { scale, cap, values: &mut products.as_flattened_mut()[visible.clone()] });
        scale = 1.0;
    }
    if let Some(edit) = edit {
        let values = &mut products.as_flattened_mut()[visible.clone()];
        if let Some(scores) = changed_scores(values, scale, visible.start, edit) {
            if scores.iter().all(|&score| score == f32::NEG_INFINITY) {
                return values.fill(0.0);
            }
            values.copy_from_slice(&scores);
            scale = 1.0;
        }
    }
    softmax(simd, products, visible, scale, layer.sinks.map(|sinks| sinks[head]));
}

/// The visible keys' scores after an edit, unless it leaves them as they are. [`softmax`] scales
/// differences rather than scores, so going on from unchanged scores would change the last bits.
fn changed_scores(
    products: &[f32],
    scale: f32,
    first_key: usize,
    edit: &dyn Fn(&mut [f32]),
) -> Option<Vec<f32>> {
    let unchanged = products.iter().map(|product| product * scale);
    let mut scores = vec![f32::NEG_INFINITY; first_key];
    scores.extend(unchanged.clone());
    edit(&mut scores);
    scores.drain(..first_key);
    unchanged.zip(&scores).any(|(old, new)| old.to_bits() != new.to_bits()).then_some(scores)
}

/// Turns the scores of the `visible` keys into `softmax(scale · score)`, for a positive `scale`. A
/// `sink` is one more score, which is not scaled.
///
/// Key `j` is summed in lane `j mod 16`. The other keys in those lines become exactly zero,
/// whatever they held. They are masked with minus infinity, since a visible score could lie below
/// any finite mask.
#[inline(always)]
pub(super) fn softmax<S: Simd>(
    simd: S,
    scores: &mut [Line],
    visible: Range<usize>,
    scale: f32,
    sink: Option<f32>,
) {
    const INDEX: Line = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let lines = &mut scores[visible.start / LANES..visible.end.div_ceil(LANES)];

    // Only the first and the last line can hold keys that are not visible.
    let index = simd.load(&INDEX);
    let masked = simd.splat(f32::NEG_INFINITY);
    let last = lines.len() - 1;
    let start = visible.start % LANES;
    let end = (visible.end - 1) % LANES + 1;
    lines[0] = index.if_less(simd.splat(start as f32), masked, simd.load(&lines[0])).line();
    lines[last] = index.if_less(simd.splat(end as f32), simd.load(&lines[last]), masked).line();

    let top = largest(simd, lines.as_flattened());
    let mut sum = simd.splat(0.0);
    for line in lines.iter_mut() {
        let weight = exp((simd.load(line) - top) * scale);
        sum = sum + weight;
        *line = weight.line();
    }
    // If the sink's share overflows, each weight is below the least `f32`, and comes out as zero.
    let sum = sink.map_or(sum.sum(), |sink| sum.sum() + libm::expf(top.mul_add(-scale, sink)));
    for line in lines {
        *line = (simd.load(line) / sum).line();
    }
}

/// The softmax of so many values.
struct PlainSoftmax<'a>(&'a mut [Line], usize);

impl Job for PlainSoftmax<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        softmax(simd, self.0, 0..self.1, 1.0, None);
    }
}

/// `ln Σ exp(logit)`. If there is a second slice, it receives each `exp(logit − largest)`.
struct LogSumExp<'a>(pub &'a [f32], pub Option<&'a mut [f32]>);

impl Job for LogSumExp<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f64 {
        let Self(logits, mut weights) = self;
        let top = largest(simd, logits);
        let mut sums = [0.0; LANES];
        for (index, part) in logits.chunks(LANES).enumerate() {
            let logit = match part.try_into() {
                Ok(line) => simd.load(line),
                Err(_) => simd.load_part(part, f32::NEG_INFINITY),
            };
            let weight = exp(logit - top);
            for (sum, weight) in sums.iter_mut().zip(weight.line()) {
                *sum += f64::from(weight);
            }
            if let Some(weights) = &mut weights {
                weight.store_part(&mut weights[index * LANES..][..part.len()]);
            }
        }
        f64::from(top) + libm::log(sums.iter().sum())
    }
}

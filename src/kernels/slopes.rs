//! The kernels' derivatives: each turns the gradient of an output into that of its input.

use std::ops::Range;

use super::{
    Activation, Attention, Kernels, Matrix, Norm,
    activation::normal_tail,
    exp::{UNSCALE, exp},
    norm::moments,
    simd::{Job, Line, Simd, Vector},
    softmax::softmax,
};

impl Kernels {
    /// Multiplies a gradient by the function's slope at each input.
    pub(crate) fn activate_back(&self, activation: Activation, input: &[f32], grad: &mut [f32]) {
        self.backend.run(ActivateBack(activation, input, grad));
    }

    /// What a norm multiplies a row by, before its gain.
    pub(crate) fn norm_scale(&self, norm: &Norm, input: &[f32]) -> f32 {
        self.backend.run(Scale(norm, input))
    }

    /// Turns the gradient of a norm's output into that of its input.
    pub(crate) fn normalize_back(&self, norm: &Norm, input: &[f32], grad: &mut [f32]) {
        self.backend.run(NormalizeBack(norm, input, grad));
    }

    /// Goes back through one key-value head of one sequence.
    ///
    /// `k` and `v` have a row for every position. `queries` has, for each head that shares them, its
    /// queries and the gradient of its `z` at the last positions.
    pub(crate) fn attend_back(
        &self,
        layer: &Attention,
        [k, v]: [&Matrix; 2],
        queries: impl Iterator<Item = [Matrix; 2]>,
    ) -> AttentionSlopes {
        let turned = |which, stored: &Matrix| {
            let first = k.rows() - stored.rows();
            Matrix::from_fn(stored.rows(), layer.d_head, |row, out| {
                self.prepare(layer, which, first + row, stored.row(row), out);
            })
        };
        let turn_back = |which: usize, stored: &Matrix, grad: &mut Matrix| {
            let first = k.rows() - stored.rows();
            grad.for_each_row(|row, grad| {
                if let Some(rotary) = layer.rotary {
                    // A rotation between two reflections is its inverse.
                    let reflect =
                        |x: &mut [f32]| x[..rotary.pairs()].iter_mut().for_each(|x| *x = -*x);
                    reflect(grad);
                    self.rotate(rotary, first + row, grad);
                    reflect(grad);
                }
                if let Some(norms) = layer.norms {
                    self.normalize_back(&norms[which], stored.row(row), grad);
                }
            });
        };
        let keys = turned(1, k);
        // Transposed, so that only thin matrices ever have to be.
        let [mut d_keys, mut d_values] = [(); 2].map(|()| Matrix::zeros(layer.d_head, k.rows()));
        let mut heads = Vec::new();
        for [q, d_z] in queries {
            let (turned, first) = (turned(0, &q), k.rows() - q.rows());
            let visible =
                |row: usize| (first + row + 1).saturating_sub(layer.window)..first + row + 1;
            let (mut weights, mut d_weights) = (self.dots(&turned, &keys), self.dots(&d_z, v));
            for row in 0..q.rows() {
                self.backend.run(Softmax(weights.lines_mut(row), visible(row), layer.scale));
                for row_of in [weights.row_mut(row), d_weights.row_mut(row)] {
                    row_of[..visible(row).start].fill(0.0);
                    row_of[visible(row).end..].fill(0.0);
                }
            }
            d_values.add(&self.times(&d_z.transposed(), weights.weights()));
            // The weights become the gradient of the scores.
            weights.for_each_row(|row, weights| {
                let (weights, slopes) =
                    (&mut weights[visible(row)], &d_weights.row(row)[visible(row)]);
                let mean = self.dot(weights, slopes);
                weights.iter_mut().zip(slopes).for_each(|(p, d)| *p *= (d - mean) * layer.scale);
            });
            d_keys.add(&self.times(&turned.transposed(), weights.weights()));
            let mut d_q = self.times(&weights, keys.weights());
            turn_back(0, &q, &mut d_q);
            heads.push([d_q, d_weights]);
        }
        let mut d_k = d_keys.transposed();
        turn_back(1, k, &mut d_k);
        AttentionSlopes { k: d_k, v: d_values.transposed(), heads }
    }
}

/// Gradients, in the shapes of what they are gradients of.
pub(crate) struct AttentionSlopes {
    pub k: Matrix,
    pub v: Matrix,
    /// For each head, of its queries and of its pattern.
    pub heads: Vec<[Matrix; 2]>,
}

struct Scale<'a>(&'a Norm, &'a [f32]);

impl Job for Scale<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        moments(simd, self.0, self.1).1
    }
}

struct Softmax<'a>(&'a mut [Line], Range<usize>, f32);

impl Job for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        softmax(simd, self.0, self.1, self.2);
    }
}

struct ActivateBack<'a>(Activation, &'a [f32], &'a mut [f32]);

impl Job for ActivateBack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (input, grad) = (self.1.as_chunks(), self.2.as_chunks_mut());
        for (grad, x) in grad.0.iter_mut().zip(input.0) {
            *grad = (simd.load(grad) * slope(self.0, simd.load(x))).line();
        }
        if !grad.1.is_empty() {
            let slope = slope(self.0, simd.load_part(input.1, 0.0));
            (simd.load_part(grad.1, 0.0) * slope).store_part(grad.1);
        }
    }
}

#[inline(always)]
fn slope<S: Simd>(activation: Activation, x: Vector<S>) -> Vector<S> {
    /// The argument of GPT-2's sigmoid is `C1 · x + C3 · x³`.
    const C1: f32 = 1.595_769_2;
    const C3: f32 = 0.071_354_814;
    const NORMAL_PEAK: f32 = 0.398_942_3;
    let (zero, one) = (x.0.splat(0.0), x.0.splat(1.0));
    match activation {
        Activation::Relu => zero.if_less(x, one, zero),
        Activation::Gelu => {
            let (gauss, tail) = normal_tail(x.abs().at_most(x.0.splat(15.0)));
            let below = x.if_less(zero, tail * UNSCALE, one - tail * UNSCALE);
            (gauss * UNSCALE * NORMAL_PEAK).mul_add(x, below)
        }
        Activation::GeluTanh => {
            let (value, slope) = sigmoid(x * (x * x * C3 + C1));
            (slope * x).mul_add(x * x * (3.0 * C3) + C1, value)
        }
        Activation::Silu => {
            let (value, slope) = sigmoid(x);
            slope.mul_add(x, value)
        }
        Activation::Tanh => sigmoid(x * 2.0).1 * 4.0,
    }
}

/// `σ(t)` and its slope.
#[inline(always)]
fn sigmoid<S: Simd>(t: Vector<S>) -> (Vector<S>, Vector<S>) {
    let e = exp(-t.abs());
    let above = t.0.splat(1.0) / (e + 1.0);
    (t.if_less(t.0.splat(0.0), e * above, above), e * above * above)
}

/// With `n` the input at mean 0 and variance 1, and `g` the gradient times the gain, the result is
/// `scale · (g − mean(g) − n · mean(g · n))`. RMSNorm has no `mean(g)`.
struct NormalizeBack<'a>(&'a Norm, &'a [f32], &'a mut [f32]);

impl Job for NormalizeBack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(norm, x, grad) = self;
        let ((mean, scale), width) = (moments(simd, norm, x), x.len() as f32);
        let (x, gain, grad) = (x.as_chunks(), norm.gain.as_chunks(), grad.as_chunks_mut());
        let last = simd.load_part(grad.1, 0.0) * simd.load_part(gain.1, 0.0);
        let last_unit = (simd.load_part(x.1, mean) - mean) * scale;
        let (mut sum, mut along) = (last, last * last_unit);
        for ((grad, gain), x) in grad.0.iter_mut().zip(gain.0).zip(x.0) {
            let g = simd.load(grad) * simd.load(gain);
            (sum, along, *grad) =
                (sum + g, g.mul_add((simd.load(x) - mean) * scale, along), g.line());
        }
        let (shift, along) =
            (if norm.centred { sum.sum() / width } else { 0.0 }, along.sum() / width);
        for (grad, x) in grad.0.iter_mut().zip(x.0) {
            *grad =
                ((simd.load(grad) - shift - (simd.load(x) - mean) * scale * along) * scale).line();
        }
        ((last - shift - last_unit * along) * scale).store_part(grad.1);
    }
}

//! The backward passes of the kernels on one row: each turns the gradient of an output into that of its input.

use super::{
    Activation, Kernels, Norm,
    activation::normal_tail,
    exp::{UNSCALE, exp},
    norm::mean_and_scale,
    simd::{Job, Simd, Vector},
};

impl Kernels {
    /// Multiplies a gradient by the function's derivative at each input.
    pub(crate) fn activate_back(&self, activation: Activation, input: &[f32], grad: &mut [f32]) {
        self.backend.run(ActivateBack(activation, input, grad));
    }

    /// What a norm multiplies a row by, before its gain.
    pub(crate) fn norm_scale(&self, norm: &Norm, input: &[f32]) -> f32 {
        self.backend.run(NormScale(norm, input))
    }

    /// Turns the gradient of a norm's output into that of its input.
    pub(crate) fn normalize_back(&self, norm: &Norm, input: &[f32], grad: &mut [f32]) {
        self.backend.run(NormalizeBack(norm, input, grad));
    }
}

struct NormScale<'a>(&'a Norm, &'a [f32]);

impl Job for NormScale<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let Self(norm, input) = self;
        mean_and_scale(simd, norm, input).1
    }
}

struct ActivateBack<'a>(Activation, &'a [f32], &'a mut [f32]);

impl Job for ActivateBack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(activation, input, grad) = self;
        let (input_lines, input_rest) = input.as_chunks();
        let (grad_lines, grad_rest) = grad.as_chunks_mut();
        for (grad, x) in grad_lines.iter_mut().zip(input_lines) {
            *grad = (simd.load(grad) * derivative(activation, simd.load(x))).line();
        }
        if !grad_rest.is_empty() {
            let derivative = derivative(activation, simd.load_part(input_rest, 0.0));
            (simd.load_part(grad_rest, 0.0) * derivative).store_part(grad_rest);
        }
    }
}

#[inline(always)]
fn derivative<S: Simd>(activation: Activation, x: Vector<S>) -> Vector<S> {
    /// GPT-2's GELU is `x · σ(C1 · x + C3 · x³)`.
    const C1: f32 = 1.595_769_2;
    const C3: f32 = 0.071_354_814;
    /// `1 / √(2π)`, the normal density at zero.
    const NORMAL_PEAK: f32 = 0.398_942_3;
    let simd = x.0;
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    match activation {
        Activation::Relu => zero.if_less(x, one, zero),
        // The derivative of `x · Φ(x)` is `x · φ(x) + Φ(x)`.
        Activation::Gelu => {
            let (gauss, tail) = normal_tail(x.abs().at_most(simd.splat(15.0)));
            let cdf = x.if_less(zero, tail * UNSCALE, one - tail * UNSCALE);
            (gauss * UNSCALE * NORMAL_PEAK).mul_add(x, cdf)
        }
        Activation::GeluTanh => {
            let (sigmoid, d_sigmoid) = sigmoid_and_derivative(x * (x * x * C3 + C1));
            (d_sigmoid * x).mul_add(x * x * (3.0 * C3) + C1, sigmoid)
        }
        Activation::Silu => {
            let (sigmoid, d_sigmoid) = sigmoid_and_derivative(x);
            d_sigmoid.mul_add(x, sigmoid)
        }
        // `tanh x` is `2σ(2x) − 1`.
        Activation::Tanh => sigmoid_and_derivative(x * 2.0).1 * 4.0,
        Activation::Sigmoid => sigmoid_and_derivative(x).1,
    }
}

/// `σ(t)` and `σ′(t)`, from `exp(−|t|)`, which cannot overflow.
#[inline(always)]
fn sigmoid_and_derivative<S: Simd>(t: Vector<S>) -> (Vector<S>, Vector<S>) {
    let simd = t.0;
    let e = exp(-t.abs());
    let of_abs = simd.splat(1.0) / (e + 1.0);
    let sigmoid = t.if_less(simd.splat(0.0), e * of_abs, of_abs);
    (sigmoid, e * of_abs * of_abs)
}

/// With `n` the input at mean 0 and variance 1, and `g` the gradient times the gain, the result is
/// `scale · (g − mean(g) − n · mean(g · n))`. RMSNorm has no `mean(g)`.
struct NormalizeBack<'a>(&'a Norm, &'a [f32], &'a mut [f32]);

impl Job for NormalizeBack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(norm, x, grad) = self;
        let (mean, scale) = mean_and_scale(simd, norm, x);
        let width = x.len() as f32;
        let (x_lines, x_rest) = x.as_chunks();
        let (gain_lines, gain_rest) = norm.gain.as_chunks();
        let (grad_lines, grad_rest) = grad.as_chunks_mut();

        // The first pass leaves `g` in `grad`, and sums `g` and `g · n`.
        let g_rest = simd.load_part(grad_rest, 0.0) * simd.load_part(gain_rest, 0.0);
        let n_rest = (simd.load_part(x_rest, mean) - mean) * scale;
        let mut sum_g = g_rest;
        let mut sum_gn = g_rest * n_rest;
        for ((grad, gain), x) in grad_lines.iter_mut().zip(gain_lines).zip(x_lines) {
            let g = simd.load(grad) * simd.load(gain);
            let n = (simd.load(x) - mean) * scale;
            sum_g = sum_g + g;
            sum_gn = g.mul_add(n, sum_gn);
            *grad = g.line();
        }
        let mean_g = if norm.centred { sum_g.sum() / width } else { 0.0 };
        let mean_gn = sum_gn.sum() / width;

        for (grad, x) in grad_lines.iter_mut().zip(x_lines) {
            let n = (simd.load(x) - mean) * scale;
            *grad = ((simd.load(grad) - mean_g - n * mean_gn) * scale).line();
        }
        ((g_rest - mean_g - n_rest * mean_gn) * scale).store_part(grad_rest);
    }
}

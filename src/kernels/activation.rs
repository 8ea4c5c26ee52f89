//! The MLPs' activation functions.

use super::{
    Kernels,
    exp::{FLOOR, UNSCALE, exp, polynomial, scaled_exp},
    simd::{Job, Simd, Vector},
};

/// An activation function. Each bound is on the error against the exact function, in units in the
/// last place, and holds for every finite `f32`. Infinity gives NaN, so that it cannot be hidden.
///
/// ```
/// use residuum::kernels::{Activation, Kernels};
///
/// let mut values = [-1.0, 2.0];
/// Kernels::default().activate(Activation::Relu, &mut values);
/// assert_eq!(values, [0.0, 2.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`, exactly.
    Relu,
    /// `x · Φ(x)`, within 7 ULP.
    Gelu,
    /// GPT-2's `½x · (1 + tanh(√(2/π) · (x + 0.044715x³)))`, within 4 ULP.
    GeluTanh,
    /// `x / (1 + e⁻ˣ)`, within 4 ULP.
    Silu,
    /// `tanh x`, within 2 ULP.
    Tanh,
    /// `1 / (1 + e⁻ˣ)`, within 4 ULP.
    Sigmoid,
}

impl Activation {
    /// The job of applying this function in place.
    #[inline(always)]
    pub(super) fn on(self, values: &mut [f32]) -> impl Job<Output = ()> {
        Activate(self, values)
    }
}

impl Kernels {
    /// Applies an activation function in place.
    pub fn activate(&self, activation: Activation, values: &mut [f32]) {
        self.backend.run(activation.on(values));
    }

    /// Sets each value `x` to `cap · tanh(x / cap)`.
    pub(crate) fn soft_cap(&self, cap: f32, values: &mut [f32]) {
        self.backend.run(SoftCap { scale: 1.0, cap, values });
    }
}

/// Sets each value `x` to `cap · tanh(scale · x / cap)`.
pub(super) struct SoftCap<'a> {
    pub scale: f32,
    pub cap: f32,
    pub values: &'a mut [f32],
}

impl Job for SoftCap<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { scale, cap, values } = self;
        let factor = scale / cap;
        values.iter_mut().for_each(|x| *x *= factor);
        simd.run(Activate(Activation::Tanh, values));
        values.iter_mut().for_each(|x| *x *= cap);
    }
}

struct Activate<'a>(Activation, &'a mut [f32]);

impl Job for Activate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(activation, values) = self;
        let (lines, rest) = values.as_chunks_mut();
        let zero = simd.splat(0.0);
        // Adding `x · 0` changes no finite result, and turns an infinite input into NaN.
        macro_rules! each {
            ($function:ident) => {
                for line in lines {
                    let x = simd.load(line);
                    *line = x.mul_add(zero, $function(x)).line();
                }
            };
        }
        match activation {
            Activation::Relu => each!(relu),
            Activation::Gelu => each!(gelu),
            Activation::GeluTanh => each!(gelu_tanh),
            Activation::Silu => each!(silu),
            Activation::Tanh => each!(tanh),
            Activation::Sigmoid => each!(sigmoid),
        }
        if !rest.is_empty() {
            let mut line = simd.load_part(rest, 0.0).line();
            simd.run(Activate(activation, &mut line));
            simd.load(&line).store_part(rest);
        }
    }
}

#[inline(always)]
fn relu<S: Simd>(x: Vector<S>) -> Vector<S> {
    x.at_least(x.0.splat(0.0))
}

#[inline(always)]
fn sigmoid<S: Simd>(x: Vector<S>) -> Vector<S> {
    let e = exp(-x.abs());
    x.if_less(x.0.splat(0.0), e, x.0.splat(1.0)) / (e + 1.0)
}

/// `x · σ(t)`, where `t` has the sign of `x`, given `exp(−|t|)` from [`scaled_exp`].
///
/// With `e = exp(−|t|)`, `σ(t)` is `1 / (1 + e)` above zero and `e / (1 + e)` below: nothing
/// overflows and nothing cancels.
#[inline(always)]
fn times_sigmoid<S: Simd>(x: Vector<S>, scaled: Vector<S>) -> Vector<S> {
    let simd = x.0;
    let unscale = simd.splat(UNSCALE);
    let x_times_e = x.at_least(simd.splat(FLOOR)) * scaled * unscale;
    let numerator = x.if_less(simd.splat(0.0), x_times_e, x);
    numerator / scaled.mul_add(unscale, simd.splat(1.0))
}

#[inline(always)]
fn silu<S: Simd>(x: Vector<S>) -> Vector<S> {
    times_sigmoid(x, scaled_exp((-x.abs()).at_least(x.0.splat(FLOOR)), None))
}

/// `½(1 + tanh u)` is `σ(2u)`, and `2|u| = a · (C1 + C3 · a²)` with `a = |x|`.
///
/// An error in that argument, which reaches 100, is a relative error in the result. So each
/// product's rounding error is recovered by a fused multiply-add, and carried along as `*_low`.
#[inline(always)]
fn gelu_tanh<S: Simd>(x: Vector<S>) -> Vector<S> {
    // Each constant is the sum of two floats. The first part of `C1` has few bits, so that
    // `c1 - factor` below is exact.
    const C1: [f32; 2] = [1.595_764_2, 4.961_449_6e-6];
    const C3: [f32; 2] = [0.071_354_814, 2.398_832_5e-9];
    let simd = x.0;
    // At 11.25 the exponential's argument is just above `FLOOR`, the least that it takes.
    let a = x.abs().at_most(simd.splat(11.25));
    let square = a * a;
    let square_low = a.mul_add(a, -square);
    // The constants are negated, since the exponential is taken of `−2|u|`.
    let c1 = simd.splat(-C1[0]);
    let c3 = simd.splat(-C3[0]);
    let factor = square.mul_add(c3, c1);
    let small = square_low.mul_add(c3, square.mul_add(simd.splat(-C3[1]), simd.splat(-C1[1])));
    let factor_low = square.mul_add(c3, c1 - factor) + small;
    let high = a * factor;
    let low = a.mul_add(factor_low, a.mul_add(factor, -high));
    times_sigmoid(x, scaled_exp(high, Some(low)))
}

/// `exp(−a²/2)` and `Φ(−a)` for `a` from 0 to 15, both scaled as by [`scaled_exp`].
///
/// The normal distribution's tail is `Φ(−a) = exp(−a²/2) · P(s) / (a + 4)`, where
/// `s = (a − 4) / (a + 4)` and `P` is smooth enough for a polynomial.
#[inline(always)]
pub(super) fn normal_tail<S: Simd>(a: Vector<S>) -> (Vector<S>, Vector<S>) {
    /// The minimax fit of `P` for `a` up to 15, with a relative error of 0.31 · 2⁻²⁴.
    const FIT: [f32; 10] = [
        0.755_285_14,
        -0.607_896_6,
        0.387_136_37,
        -0.186_522_33,
        0.060_408_93,
        -0.007_530_609,
        -0.003_530_172_4,
        0.001_573_150_6,
        0.000_200_841_46,
        -0.000_122_502_75,
    ];
    let half = a * -0.5;
    let high = a * half;
    let gauss = scaled_exp(high, Some(a.mul_add(half, -high)));
    (gauss, gauss * polynomial((a - 4.0) / (a + 4.0), FIT) / (a + 4.0))
}

#[inline(always)]
fn gelu<S: Simd>(x: Vector<S>) -> Vector<S> {
    let a = x.abs().at_most(x.0.splat(15.0));
    let tail = normal_tail(a).1;
    x.if_less(x.0.splat(0.0), a * tail * -UNSCALE, x.mul_add(tail * -UNSCALE, x))
}

/// An odd polynomial near zero, where `(1 − e) / (1 + e)` with `e = exp(−2|x|)` would cancel.
#[inline(always)]
fn tanh<S: Simd>(x: Vector<S>) -> Vector<S> {
    /// The minimax fit of `(tanh a − a) / a³` in `a²`, for `a` up to 0.625.
    const FIT: [f32; 5] =
        [-0.333_332_8, 0.133_314_06, -0.053_736_515, 0.020_628_167, -0.005_692_296];
    let simd = x.0;
    let a = x.abs();
    let near = (polynomial(a * a, FIT) * (a * a)).mul_add(a, a);
    let e = exp(a * -2.0);
    let far = (e / (e + 1.0)).mul_add(simd.splat(-2.0), simd.splat(1.0));
    let sign_bit = x & -0.0;
    a.if_less(simd.splat(0.625), near, far) ^ sign_bit
}

//! The stated bounds on the elementary functions, in units in the last place.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use rayon::prelude::*;

use super::{
    everywhere,
    precise::{self, Real, nearest, real},
};
use crate::{
    kernels::{
        Activation, Kernels, Rotary,
        exp::exp,
        simd::{Job, Simd},
    },
    model::Rope,
};

struct Function {
    name: &'static str,
    /// `None` is the exponential, which is given `−|x|`.
    activation: Option<Activation>,
    bound: f64,
    /// In `f64`, in a form that does not cancel.
    wide: fn(f64) -> f64,
    precise: fn(&Real) -> Real,
}

const FUNCTIONS: [Function; 6] = [
    Function {
        name: "exp",
        activation: None,
        bound: 1.1,
        wide: |x| libm::exp(-x.abs()),
        precise: |x| if *x < real(0) { x.exp() } else { (-x).exp() },
    },
    Function {
        name: "tanh",
        activation: Some(Activation::Tanh),
        bound: 2.0,
        wide: libm::tanh,
        precise: Real::tanh,
    },
    Function {
        name: "sigmoid",
        activation: Some(Activation::Sigmoid),
        bound: 4.0,
        wide: |x| 1.0 / (1.0 + libm::exp(-x)),
        precise: |x| real(1) / (real(1) + (-x).exp()),
    },
    Function {
        name: "SiLU",
        activation: Some(Activation::Silu),
        bound: 4.0,
        wide: |x| x / (1.0 + libm::exp(-x)),
        precise: precise::silu,
    },
    Function {
        name: "GELU, tanh form",
        activation: Some(Activation::GeluTanh),
        bound: 4.0,
        wide: |x| x / (1.0 + libm::exp(-2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))),
        precise: precise::gelu_tanh,
    },
    Function {
        name: "GELU",
        activation: Some(Activation::Gelu),
        bound: 7.0,
        wide: |x| 0.5 * x * libm::erfc(-x / SQRT_2),
        precise: precise::gelu,
    },
];

struct Exp<'a>(&'a mut [f32]);

impl Job for Exp<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for part in self.0.chunks_mut(16) {
            exp(-simd.load_part(part, 0.0).abs()).store_part(part);
        }
    }
}

fn ulps(found: f32, exact: f64) -> f64 {
    let power = f64::from_bits(exact.to_bits() & 0x7ff << 52).max(f32::MIN_POSITIVE.into());
    ((f64::from(found) - exact) / (power * f64::from(f32::EPSILON))).abs()
}

impl Function {
    fn apply(&self, kernels: &Kernels, inputs: &[f32]) -> Vec<f32> {
        let mut values = inputs.to_vec();
        match self.activation {
            Some(activation) => kernels.activate(activation, &mut values),
            None => kernels.backend.run(Exp(&mut values)),
        }
        values
    }

    /// The largest error, and where.
    fn worst(&self, inputs: &[f32], found: &[f32]) -> (f64, f32) {
        let errors = inputs.iter().zip(found).map(|(&x, &y)| (ulps(y, (self.wide)(x.into())), x));
        errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
    }
}

fn finite(bits: impl Iterator<Item = u32>) -> Vec<f32> {
    bits.map(f32::from_bits).filter(|x| x.is_finite()).collect()
}

#[test]
fn the_f64_functions_agree_with_arbitrary_precision() {
    for function in &FUNCTIONS {
        for x in (-12..=12).map(|n| f64::from(n) * 0.97 + 1e-3) {
            let exact = nearest(&(function.precise)(&real(x)));
            assert!(((function.wide)(x) / exact - 1.0).abs() < 1e-12, "{} at {x}", function.name);
        }
    }
}

#[test]
fn functions_keep_their_bounds_on_a_sample_of_all_floats() {
    let mut inputs = finite((0..=u32::MAX).step_by(65_521));
    inputs.extend((-12_000..12_000).map(|n| n as f32 / 99.7).chain([f32::MAX, f32::MIN]));
    for function in &FUNCTIONS {
        let found = everywhere(|kernels| function.apply(kernels, &inputs));
        let (error, at) = function.worst(&inputs, &found);
        assert!(error <= function.bound, "{}: {error} ULP at {at:e}", function.name);
    }
}

#[test]
#[ignore = "takes minutes"]
fn functions_keep_their_bounds_on_every_float() {
    for function in &FUNCTIONS {
        let block = |high: u32| {
            let inputs = finite(high << 14..=high << 14 | 0x3fff);
            function.worst(&inputs, &function.apply(&Kernels::default(), &inputs))
        };
        let worst = (0..1 << 18).into_par_iter().map(block).max_by(|a, b| a.0.total_cmp(&b.0));
        let (error, at) = worst.unwrap();
        println!("{}: {error:.2} ULP at {at:e}", function.name);
        assert!(error <= function.bound);
    }
}

#[test]
fn no_activation_hides_a_nan_or_an_infinity() {
    for activation in FUNCTIONS.iter().filter_map(|f| f.activation).chain([Activation::Relu]) {
        let found = everywhere(|kernels| {
            let mut values = vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
            kernels.activate(activation, &mut values);
            values
        });
        assert!(found.iter().all(|x| x.is_nan()), "{activation:?}");
    }
}

/// Half a unit for the one rounding, plus the angle's own error in `f64`, a relative 2⁻⁴⁸.
#[test]
fn rotary_tables_are_rounded_once() {
    let (rope, context) = (Rope::plain(500_000.0, 24), 1 << 17);
    let rotary = Rotary::new(rope.theta, 24, context).unwrap();
    for position in [1, 63, 64, 355, 2047, context - 1] {
        let (cos, sin) = rotary.table(position);
        for pair in 0..12 {
            let frequency = real(rope.theta).powf(&(real(pair as f64) / real(-12)));
            let angle = frequency * real(position as f64);
            for (found, exact) in [(cos[pair], angle.cos()), (sin[pair], angle.sin())] {
                let (exact, slack) = (nearest(&exact), nearest(&angle) * 2f64.powi(-48));
                assert!(ulps(found, exact) <= 0.5 || (f64::from(found) - exact).abs() <= slack);
            }
        }
    }
}

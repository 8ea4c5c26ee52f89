//! Real numbers to 192 bits, and the models' functions on them.
#![allow(dead_code, reason = "each test uses a part of this")]

use dashu_float::{FBig, round::mode::HalfEven};

pub type Real = FBig<HalfEven>;

pub fn real(x: impl Into<f64>) -> Real {
    Real::try_from(x.into()).unwrap().with_precision(192).value()
}

pub fn nearest(x: &Real) -> f64 {
    x.to_f64().value()
}

pub fn total(terms: impl IntoIterator<Item = Real>) -> Real {
    terms.into_iter().fold(real(0), |sum, term| sum + term)
}

fn pi() -> Real {
    real(1).atan() * real(4)
}

pub fn silu(x: &Real) -> Real {
    x / ((-x).exp() + real(1))
}

pub fn gelu_tanh(x: &Real) -> Real {
    let u = (real(2) / pi()).sqrt() * (x + x * x * x * real(44_715) / real(1_000_000));
    x / ((u * real(-2)).exp() + real(1))
}

/// From `Φ(x) = ½ + φ(x) · (x + x³/3 + x⁵/(3·5) + …)`. Good to 60 bits down to −13.
pub fn gelu(x: &Real) -> Real {
    let terms = (1..400).scan(x.clone(), |term, n| {
        *term = &*term * x * x / real(2 * n + 1);
        Some(term.clone())
    });
    let density = (x * x / real(-2)).exp() / (pi() * real(2)).sqrt();
    x * (real(0.5) + density * (x + total(terms)))
}

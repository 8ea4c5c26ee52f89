//! L-BFGS (Liu and Nocedal 1989), for a convex loss. Its sums are the kernels', so a probe has the
//! same bits on every machine.

use std::collections::VecDeque;

use crate::analysis::vectors::SameLength;
use crate::{Result, kernels::Kernels};

/// Past steps that shape the next.
pub(super) const MEMORY: usize = 20;
/// The search ends when no entry of the gradient is larger.
const FLAT: f32 = 1e-4;
/// The most times that a step is halved.
const HALVINGS: u32 = 20;
/// A step is taken if the loss falls by this share of what its derivative promises.
const SUFFICIENT_DECREASE: f64 = 1e-4;

/// The loss at one point.
pub(super) struct Loss {
    pub value: f64,
    pub gradient: Vec<f32>,
}

struct PastStep {
    step: Vec<f32>,
    gradient_change: Vec<f32>,
    /// The product of those two.
    curvature: f32,
}

pub(super) fn minimise(
    kernels: &Kernels,
    mut point: Vec<f32>,
    steps: usize,
    loss_at: impl Fn(&[f32]) -> Result<Loss>,
) -> Result<Vec<f32>> {
    let plus = |a: &[f32], factor: f32, b: &[f32]| {
        let mut sum = a.to_vec();
        kernels.add_times(&mut sum, factor, b);
        sum
    };
    let mut loss = loss_at(&point)?;
    // The latest comes first.
    let mut past = VecDeque::new();
    for _ in 0..steps {
        if loss.gradient.iter().all(|derivative| derivative.abs() < FLAT) {
            break;
        }
        let uphill = newton_direction(kernels, &past, &loss.gradient);
        let promised = f64::from(kernels.inner(&loss.gradient, &uphill));
        let mut accepted = None;
        for halvings in 0..HALVINGS {
            let length = 1.0 / (1 << halvings) as f32;
            let next = plus(&point, -length, &uphill);
            let next_loss = loss_at(&next)?;
            if next_loss.value < loss.value - SUFFICIENT_DECREASE * f64::from(length) * promised {
                accepted = Some((next, next_loss));
                break;
            }
        }
        let Some((next, next_loss)) = accepted else { break };

        let step = plus(&next, -1.0, &point);
        let gradient_change = plus(&next_loss.gradient, -1.0, &loss.gradient);
        let curvature = kernels.inner(&step, &gradient_change);
        if curvature > 0.0 {
            past.push_front(PastStep { step, gradient_change, curvature });
            past.truncate(MEMORY);
        }
        point = next;
        loss = next_loss;
    }
    Ok(point)
}

/// The gradient times the inverse Hessian, as far as the past steps show it: the two-loop recursion.
fn newton_direction(kernels: &Kernels, past: &VecDeque<PastStep>, gradient: &[f32]) -> Vec<f32> {
    let mut direction = gradient.to_vec();
    let mut removed = Vec::new();
    for PastStep { step, gradient_change, curvature } in past {
        let share = kernels.inner(step, &direction) / curvature;
        kernels.add_times(&mut direction, -share, gradient_change);
        removed.push(share);
    }
    if let Some(PastStep { gradient_change, curvature, .. }) = past.front() {
        let scale = curvature / kernels.inner(gradient_change, gradient_change);
        direction.iter_mut().for_each(|x| *x *= scale);
    }
    for (PastStep { step, gradient_change, curvature }, share) in past.iter().zip(removed).rev() {
        let present = kernels.inner(gradient_change, &direction) / curvature;
        kernels.add_times(&mut direction, share - present, step);
    }
    direction
}

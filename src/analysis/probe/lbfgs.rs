//! L-BFGS (Liu and Nocedal 1989), for a convex loss. Its sums are the kernels', so a probe has the
//! same bits on every machine.

use std::collections::VecDeque;

use crate::kernels::Kernels;

/// Past steps that shape the next.
const MEMORY: usize = 20;
/// The search ends when no entry of the gradient is larger.
const FLAT: f32 = 1e-4;

/// `loss` gives the value and the gradient at a point.
pub(super) fn minimise(
    kernels: &Kernels,
    mut point: Vec<f32>,
    steps: usize,
    loss: impl Fn(&[f32]) -> (f64, Vec<f32>),
) -> Vec<f32> {
    let plus = |a: &[f32], factor: f32, b: &[f32]| {
        let mut sum = a.to_vec();
        kernels.add_scaled(&mut sum, factor, b);
        sum
    };
    let (mut value, mut grad) = loss(&point);
    // Each past step, how it changed the gradient, and their product; the latest first.
    let mut past: VecDeque<(Vec<f32>, Vec<f32>, f32)> = VecDeque::new();
    for _ in 0..steps {
        if grad.iter().all(|slope| slope.abs() < FLAT) {
            break;
        }
        let (mut uphill, mut parts) = (grad.clone(), Vec::new());
        for (step, change, curve) in &past {
            parts.push(kernels.dot(step, &uphill) / curve);
            kernels.add_scaled(&mut uphill, -parts[parts.len() - 1], change);
        }
        let scale =
            past.front().map_or(1.0, |(_, change, curve)| curve / kernels.dot(change, change));
        uphill.iter_mut().for_each(|x| *x *= scale);
        for ((step, change, curve), part) in past.iter().zip(parts).rev() {
            let back = kernels.dot(change, &uphill) / curve;
            kernels.add_scaled(&mut uphill, part - back, step);
        }
        // The step is halved until the loss falls as its slope promises.
        let slope = f64::from(kernels.dot(&grad, &uphill));
        let mut tries = (0..20).map(|halvings| {
            let length = 1.0 / (1 << halvings) as f32;
            let next = plus(&point, -length, &uphill);
            (loss(&next), next, f64::from(length))
        });
        let Some(((new_value, new_grad), next, _)) =
            tries.find(|((new, _), _, length)| *new < value - 1e-4 * length * slope)
        else {
            break;
        };
        let (step, change) = (plus(&next, -1.0, &point), plus(&new_grad, -1.0, &grad));
        let curve = kernels.dot(&step, &change);
        if curve > 0.0 {
            past.push_front((step, change, curve));
            past.truncate(MEMORY);
        }
        (point, value, grad) = (next, new_value, new_grad);
    }
    point
}

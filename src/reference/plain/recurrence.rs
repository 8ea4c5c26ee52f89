//! The plain model's Gated DeltaNet.

use rayon::prelude::*;

use super::activate;
use crate::{
    kernels::{Activation, DeltaRule},
    reference::table::{Table, add_weighted, side_by_side},
};

/// What a layer has of the positions before those that are being computed.
#[derive(Clone, Default)]
pub(super) struct Memory {
    /// Queries, keys and values, as far back as the convolution reaches.
    recent: [Table; 3],
    /// By head: `[d_key][d_head]`.
    states: Vec<Table>,
}

/// Each head's output at the next positions.
pub(super) fn recur(rule: &DeltaRule, inputs: [Table; 5], memory: &mut Memory) -> Table {
    let [q, k, v, decay, strength] = inputs;
    let (Memory { recent, states }, count) = (memory, q.len());
    for (all, new) in recent.iter_mut().zip([q, k, v]) {
        all.drain(..all.len().saturating_sub(rule.taps[0].rows()));
        all.extend(new);
    }
    states.resize(rule.heads(), vec![vec![0.0; rule.d_head]; rule.d_key]);
    let of_head = |(head, state): (usize, &mut Table)| {
        let at_row = |row: usize| {
            let [q, k, v] = [0, 1, 2].map(|input| {
                let so_far = &recent[input][..=recent[input].len() - count + row];
                let of_channel = |channel: usize| {
                    let pairs = rule.taps[input].iter().zip(so_far.iter().rev());
                    let sum = pairs.map(|(tap, row)| f64::from(tap[channel]) * row[channel]).sum();
                    activate(Activation::Silu, sum)
                };
                Vec::from_iter(rule.columns(input, head).map(of_channel))
            });
            let (q, k) = (with_length((rule.d_key as f64).sqrt().recip(), q), with_length(1.0, k));
            let [rate, offset] = rule.decays[head].map(f64::from);
            let x = decay[row][head] + offset;
            let alpha = libm::exp(-rate * (x.max(0.0) + libm::log1p(libm::exp(-x.abs()))));
            let beta = activate(Activation::Sigmoid, strength[row][head]);

            state.iter_mut().flatten().for_each(|x| *x *= alpha);
            let lacking = Vec::from_iter(v.iter().zip(read(state, &k)).map(|(v, had)| v - had));
            for (row, key) in state.iter_mut().zip(k) {
                add_weighted(row, [(beta * key, &lacking[..])].into_iter());
            }
            read(state, &q)
        };
        (0..count).map(at_row).collect()
    };
    let by_head: Vec<Table> = states.par_iter_mut().enumerate().map(of_head).collect();
    side_by_side(by_head.into_iter(), count)
}

fn with_length(length: f64, mut vector: Vec<f64>) -> Vec<f64> {
    let own = (vector.iter().map(|x| x * x).sum::<f64>() + DeltaRule::EPSILON).sqrt();
    vector.iter_mut().for_each(|x| *x *= length / own);
    vector
}

/// `Sᵀ · along`.
fn read(state: &Table, along: &[f64]) -> Vec<f64> {
    let mut sum = vec![0.0; state[0].len()];
    add_weighted(&mut sum, along.iter().copied().zip(state.iter().map(Vec::as_slice)));
    sum
}

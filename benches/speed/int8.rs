//! Products of changes in int8, in GPT-2's shapes. Rounding the rows is included.
//!
//! As for `f32`, each call takes the next of many copies of the weights, so that they come from memory.
//! The operations are held to the peak of `f32`, so a share may be over 100%.

use rayon::prelude::*;
use residuum::kernels::{Layout, Matrix, Weights};

use crate::{
    common::Random,
    group::{Group, Work},
    setup::{copies_to_outgrow_caches, is_named, kernels, timed},
};

const SHAPES: [(&str, usize, usize); 3] =
    [("gpt2-up", 768, 3072), ("gpt2-attn", 768, 768), ("gpt2-down", 3072, 768)];

pub fn bench(group: &mut Group) {
    let (kernels, rows) = (&kernels(), if timed() { 384 } else { 16 });
    for &(name, inputs, outputs) in &SHAPES[..if is_named("int8") { SHAPES.len() } else { 1 }] {
        let (mut random, size) = (Random::new(0), inputs * outputs);
        let stored = random.floats(size, 0.1);
        let weights = Weights::of(&stored, Layout::InOut, inputs, outputs).unwrap();
        let round = || kernels.round_weights(weights);
        group.time(format!("{name}/round"), || (Work::of(size, "weights"), round));
        group.time(format!("{name}/{rows}"), || {
            let count = copies_to_outgrow_caches(size);
            let copies: Vec<_> = (0..count).into_par_iter().map(|_| round()).collect();
            let [input, old_input, old_output] =
                [inputs, inputs, outputs].map(|width| random.floats(rows * width, 1.0));
            let (mut turns, mut out) = ((0..count).cycle(), Matrix::default());
            let flop = Some((2 * rows * size) as f64);
            (Work { flop, bytes: Some(size as f64), items: None }, move || {
                let weights = &copies[turns.next().unwrap()];
                kernels.matmul_change(&input, &old_input, &old_output, weights, &mut out).unwrap();
            })
        });
    }
}

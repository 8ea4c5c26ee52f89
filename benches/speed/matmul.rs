//! The matrix product in models' shapes, beside the `gemm` crate.
//!
//! Each call takes the next of many copies of the weights, so that they come from memory, as they
//! do in a model. Ours are misaligned as in GPT-2's file; `gemm` gets aligned `f32`.

use residuum::kernels::{Dtype, Epilogue, Layout, Weights};

use crate::{
    common::{Random, Tensor},
    group::{Group, Work},
    setup::{copies_to_outgrow_caches, is_named, kernels, spread, timed},
};

const SHAPES: [(&str, usize, usize, Layout, Dtype); 6] = [
    ("gpt2-attn", 768, 768, Layout::InOut, Dtype::F32),
    ("gpt2-up", 768, 3072, Layout::InOut, Dtype::F32),
    ("gpt2-down", 3072, 768, Layout::InOut, Dtype::F32),
    ("smollm2-up", 576, 1536, Layout::OutIn, Dtype::Bf16),
    ("smollm2-down", 1536, 576, Layout::OutIn, Dtype::Bf16),
    ("llama-up", 2048, 8192, Layout::OutIn, Dtype::Bf16),
];
const HEIGHTS: [usize; 7] = [1, 2, 4, 14, 96, 384, 1344];

pub fn bench(group: &mut Group) {
    let (kernels, is_whole) = (&kernels(), is_named("matmul"));
    for (name, inputs, outputs, layout, dtype) in SHAPES {
        let is_usual = |rows: &usize| name.ends_with("-up") && [1, 14, 96, 1344].contains(rows);
        let heights = HEIGHTS.into_iter().filter(|rows| is_whole || is_usual(rows));
        for rows in heights.filter(|&rows| timed() || rows < 100) {
            let operands = || {
                let [input, weights] =
                    [rows, outputs].map(|n| Random::new(0).floats(n * inputs, 0.1));
                (input, weights, vec![0.0; rows * outputs])
            };
            let work = |bytes: usize| Work {
                flop: Some((2 * rows * inputs * outputs) as f64),
                bytes: Some(bytes as f64),
                items: None,
            };
            group.time(format!("{name}/{rows}"), || {
                let (input, weights, mut out) = operands();
                let type_name = if dtype == Dtype::F32 { "F32" } else { "BF16" };
                let one = Tensor::new(type_name, Vec::new(), weights).bytes;
                let (size, copies) = (one.len(), copies_to_outgrow_caches(one.len()));
                // The last three bytes go first, so that each copy starts three bytes in.
                let all = spread(&[&one[size - 3..], &one[..size - 3]].concat(), copies + 1);
                let mut starts = (0..copies).map(move |copy| 3 + copy * size).cycle();
                (work(size), move || {
                    let stored = &all[starts.next().unwrap()..][..size];
                    let weights = Weights::new(stored, dtype, layout, inputs, outputs).unwrap();
                    kernels.matmul(&input, weights, Epilogue::default(), &mut out).unwrap();
                })
            });
            if is_whole {
                group.time(format!("{name}/{rows}/gemm"), || {
                    let (input, one, mut out) = operands();
                    let (len, size) = (one.len(), size_of_val(&one[..]));
                    let all = spread(&one, copies_to_outgrow_caches(size));
                    let mut starts = (0..all.len()).step_by(len).cycle();
                    (work(size), move || {
                        let weights = &all[starts.next().unwrap()..][..len];
                        baseline(&input, weights, layout, inputs, &mut out);
                    })
                });
            }
        }
    }
}

#[allow(unsafe_code, reason = "the crate that is compared with has no safe interface")]
fn baseline(input: &[f32], weights: &[f32], layout: Layout, inputs: usize, out: &mut [f32]) {
    let (rows, outputs) = (input.len() / inputs, weights.len() / inputs);
    assert_eq!(out.len(), rows * outputs);
    let (k, n) = (inputs.cast_signed(), outputs.cast_signed());
    let (across, down) = if layout == Layout::InOut { (1, n) } else { (k, 1) };
    let (out, a, b, threads) =
        (out.as_mut_ptr(), input.as_ptr(), weights.as_ptr(), gemm::Parallelism::Rayon(0));
    // SAFETY: the three slices hold dense matrices of the sizes that were derived from them above.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(rows, outputs, inputs, out, 1, n, false, a, 1, k, b, across, down, 0.0, 1.0, false, false, false, threads);
    };
}

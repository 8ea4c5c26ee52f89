//! The matrix product in models' shapes, beside the `gemm` crate.
//!
//! Each call takes the next of many copies of the weights, so that they come from memory, as they
//! do in a model. Ours are misaligned as in GPT-2's file; `gemm` gets aligned `f32`.

use std::cell::LazyCell;

use criterion::{Criterion, SamplingMode, Throughput};
use residuum::kernels::{Dtype, Layout, Matrix, Weights};

use crate::{
    common::{Random, Tensor},
    setup::{back_ends, timed},
};

const SHAPES: [(&str, usize, usize, Layout, Dtype); 5] = [
    ("gpt2-attn", 768, 768, Layout::InOut, Dtype::F32),
    ("gpt2-up", 768, 3072, Layout::InOut, Dtype::F32),
    ("gpt2-down", 3072, 768, Layout::InOut, Dtype::F32),
    ("smollm2-up", 576, 1536, Layout::OutIn, Dtype::Bf16),
    ("smollm2-down", 1536, 576, Layout::OutIn, Dtype::Bf16),
];
const HEIGHTS: [usize; 7] = [1, 2, 4, 14, 96, 384, 1344];
/// The weights in all the copies: as many as GPT-2 small's layers have.
const POOL: usize = 85_000_000;

pub fn bench(criterion: &mut Criterion) {
    for (name, inputs, outputs, layout, dtype) in SHAPES {
        let mut group = criterion.benchmark_group(format!("matmul/{name}"));
        group.sampling_mode(SamplingMode::Flat);
        let one = Random::new(0).floats(inputs * outputs, 0.1);
        let copies = if timed() { POOL / one.len() } else { 1 };
        let stored = Tensor::new(
            if dtype == Dtype::F32 { "F32" } else { "BF16" },
            Vec::new(),
            one.iter().copied(),
        )
        .bytes;
        let ours = LazyCell::new(|| [vec![0; 3], stored.repeat(copies)].concat());
        let theirs = LazyCell::new(|| one.repeat(copies));
        for rows in HEIGHTS {
            let input = Random::new(1).floats(rows * inputs, 1.0);
            group.throughput(Throughput::Elements((2 * rows * inputs * outputs) as u64));
            for kernels in back_ends() {
                group.bench_function(format!("{rows}/{}", kernels.isa()), |b| {
                    let (mut copies, mut out) =
                        (ours[3..].chunks(stored.len()).cycle(), Matrix::default());
                    b.iter(|| {
                        let weights =
                            Weights::new(copies.next().unwrap(), dtype, layout, inputs, outputs)
                                .unwrap();
                        kernels.matmul(&input, weights, &mut out).unwrap();
                    });
                });
            }
            group.bench_function(format!("{rows}/gemm"), |b| {
                let (mut copies, mut out) =
                    (theirs.chunks(one.len()).cycle(), vec![0.0; rows * outputs]);
                b.iter(|| baseline(&input, copies.next().unwrap(), layout, inputs, &mut out));
            });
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

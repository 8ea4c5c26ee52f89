//! Products of changes in int8, on each kernel, in GPT-2's shapes. Rounding the rows is included.
//!
//! As for `f32`, each call takes the next of many copies of the weights, so that they come from memory.

use std::cell::LazyCell;

use criterion::{Criterion, SamplingMode, Throughput};
use residuum::kernels::{Dtype, Int8Kernel, Kernels, Layout, Matrix, Weights};

use crate::{
    common::{Random, Tensor},
    setup::timed,
};

const SHAPES: [(&str, usize, usize); 3] =
    [("gpt2-attn", 768, 768), ("gpt2-up", 768, 3072), ("gpt2-down", 3072, 768)];
/// The weights in all the copies: as many as GPT-2 small's layers have.
const POOL: usize = 85_000_000;

pub fn bench(criterion: &mut Criterion) {
    let rows = if timed() { 384 } else { 16 };
    let mut kernels = Int8Kernel::available();
    if kernels.len() > 1 {
        kernels.retain(|&kernel| kernel != Int8Kernel::Portable);
    }
    for (name, inputs, outputs) in SHAPES {
        let mut group = criterion.benchmark_group(format!("int8/{name}"));
        group.sampling_mode(SamplingMode::Flat);
        let mut random = Random::new(0);
        let stored = Tensor::new("F32", Vec::new(), random.floats(inputs * outputs, 0.1)).bytes;
        let weights = Weights::new(&stored, Dtype::F32, Layout::InOut, inputs, outputs).unwrap();
        group.throughput(Throughput::Elements((inputs * outputs) as u64));
        group.bench_function("round", |b| b.iter(|| Kernels::default().round_weights(weights)));

        let count = if timed() { POOL / (inputs * outputs) } else { 1 };
        let copies = LazyCell::new(|| vec![Kernels::default().round_weights(weights); count]);
        let [input, old_input, old_output] =
            [inputs, inputs, outputs].map(|width| random.floats(rows * width, 1.0));
        group.throughput(Throughput::Elements((2 * rows * inputs * outputs) as u64));
        for &kernel in &kernels {
            group.bench_function(format!("{rows}/{kernel}"), |b| {
                let kernels = Kernels::default().with_int8(kernel).unwrap();
                let mut copies = copies.iter().cycle();
                let mut out = Matrix::default();
                b.iter(|| {
                    kernels.matmul_change(
                        &input,
                        &old_input,
                        &old_output,
                        copies.next().unwrap(),
                        &mut out,
                    )
                });
            });
        }
    }
}

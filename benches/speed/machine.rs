//! The two ceilings: multiply-adds on registers, and reading from memory.

use std::cell::LazyCell;

use criterion::{Criterion, Throughput};
use residuum::kernels::Kernels;

use crate::setup::{back_ends, timed};

/// Several times the last-level cache of the largest servers.
const STREAMED: usize = 512 << 20;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("machine");
    for kernels in back_ends() {
        // An element is a floating-point operation.
        group.throughput(Throughput::Elements(kernels.multiply_adds(2_000_000)));
        group.bench_function(format!("peak/{}", kernels.isa()), |b| {
            b.iter(|| kernels.multiply_adds(2_000_000))
        });
    }
    let len = if timed() { STREAMED } else { 1 << 20 };
    let (values, kernels) = (LazyCell::new(|| vec![1.0; len]), Kernels::default());
    group.throughput(Throughput::Bytes((len * size_of::<f32>()) as u64));
    group.bench_function("bandwidth", |b| {
        let values: &[f32] = &values;
        b.iter(|| kernels.stream(values));
    });
}

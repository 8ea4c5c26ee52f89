//! The kernels that work along a row, on one thread and in the cache.

use criterion::{Criterion, Throughput};
use residuum::kernels::{Activation, Norm};

use crate::{common::Random, setup::back_ends};

const WIDTH: usize = 3072;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rows");
    group.throughput(Throughput::Elements(WIDTH as u64));
    let (row, mut out) = (Random::new(0).floats(WIDTH, 4.0), vec![0.0; WIDTH]);
    for kernels in back_ends() {
        let isa = kernels.isa();
        for (name, activation) in [
            ("gelu", Activation::Gelu),
            ("gelu-tanh", Activation::GeluTanh),
            ("silu", Activation::Silu),
        ] {
            group.bench_function(format!("{name}/{isa}"), |b| {
                b.iter(|| {
                    out.copy_from_slice(&row);
                    kernels.activate(activation, &mut out);
                });
            });
        }
        let layer = Norm::layer(row.clone(), row.clone(), 1e-5).unwrap();
        for (name, norm) in [("layer-norm", layer), ("rms-norm", Norm::rms(row.clone(), 1e-5))] {
            group.bench_function(format!("{name}/{isa}"), |b| {
                b.iter(|| kernels.normalize(&norm, &row, &mut out))
            });
        }
        group
            .bench_function(format!("log-sum-exp/{isa}"), |b| b.iter(|| kernels.log_sum_exp(&row)));
    }
}

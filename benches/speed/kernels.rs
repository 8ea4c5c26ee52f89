//! The kernels other than the product.

use residuum::kernels::{Activation, CausalAttention, Norm, Rotary};

use crate::{
    common::Random,
    group::{Group, Work},
    setup::{kernels, timed},
};

/// Those that work along a row, on one thread and in the cache.
pub fn rows(group: &mut Group) {
    const WIDTH: usize = 3072;
    let (kernels, work) = (kernels(), Work::of(WIDTH, "values"));
    let (row, mut out) = (Random::new(0).floats(WIDTH, 4.0), vec![0.0; WIDTH]);
    for (name, activation) in [
        ("gelu", Activation::Gelu),
        ("gelu-tanh", Activation::GeluTanh),
        ("silu", Activation::Silu),
    ] {
        let call = || {
            out.copy_from_slice(&row);
            kernels.activate(activation, &mut out);
        };
        group.time(name, || (work, call));
    }
    let layer = Norm::layer(row.clone(), row.clone(), 1e-5).unwrap();
    for (name, norm) in [("layer-norm", layer), ("rms-norm", Norm::rms(row.clone(), 1e-5))] {
        let call = || kernels.normalize(&norm, &row, &mut out).unwrap();
        group.time(name, || (work, call));
    }
    group.time("log-sum-exp", || (work, || kernels.log_sum_exp(&row)));
}

/// One layer's attention for every query, with rotary and three heads to a key-value head.
pub fn attention(group: &mut Group) {
    let (kernels, heads, kv_heads, d_head) = (&kernels(), 12, 4, 64);
    for len in [1024, 8192].into_iter().filter(|&len| timed() || len < 2000) {
        group.time(len, || {
            let [queries, keys, values] =
                [heads, kv_heads, kv_heads].map(|n| Random::new(0).floats(len * n * d_head, 1.0));
            let (rotary, mut z) = (Rotary::new(1e4, d_head, len).unwrap(), queries.clone());
            let flop = Some((4 * heads * d_head * len * (len + 1) / 2) as f64);
            (Work { flop, ..Work::of(len, "tokens") }, move || {
                let layer = CausalAttention::new(heads, kv_heads, d_head)?.rotary(&rotary)?;
                kernels.attend(&layer, [&queries, &keys, &values], None, &mut z)
            })
        });
    }
}

//! The two ceilings: multiply-adds on registers, and reading from memory.

use crate::{
    group::{Group, Work},
    setup::{copies_to_outgrow_caches, kernels, spread},
};

pub fn bench(group: &mut Group) {
    let kernels = &kernels();
    group.time("peak", || {
        let call = || kernels.multiply_adds(2_000_000);
        (Work { flop: Some(call() as f64), ..Work::default() }, call)
    });
    group.time("bandwidth", || {
        let part = vec![1.0; 1 << 20];
        let values = spread(&part, 4 * copies_to_outgrow_caches(size_of_val(&part[..])));
        let bytes = Some(size_of_val(&values[..]) as f64);
        (Work { bytes, ..Work::default() }, move || kernels.stream(&values))
    });
}

//! What kind of machine this is.

use std::{collections::HashMap, fs, path::Path};

use serde_json::{Value, json};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::setup::kernels;

/// The bytes of all the CPUs' last caches together. It is zero on systems other than Linux.
pub fn last_caches() -> usize {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let cpus = entries(Path::new("/sys/devices/system/cpu"));
    let described = cpus.flat_map(|cpu| entries(&cpu.path().join("cache"))).filter_map(|cache| {
        let read = |name| Some(fs::read_to_string(cache.path().join(name)).ok()?.trim().to_owned());
        let kib: usize = read("size")?.strip_suffix('K')?.parse().ok()?;
        Some(((read("level")?, read("shared_cpu_list")?), kib << 10))
    });
    // Every CPU that shares a cache lists it.
    let caches: HashMap<_, _> = described.collect();
    let last = caches.keys().map(|(level, _)| level).max();
    caches.iter().filter(|((level, _), _)| Some(level) == last).map(|(_, bytes)| bytes).sum()
}

pub fn description() -> Value {
    let wanted = RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing())
        .with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(wanted);
    json!({
        "cpu": system.cpus().first().map(|cpu| cpu.brand().trim()),
        "cores": System::physical_core_count(),
        "last_caches_mib": last_caches() >> 20,
        "memory_gib": system.total_memory() >> 30,
        "threads": rayon::current_num_threads(),
        "back_end": kernels().isa().to_string(),
        "int8": kernels().int8().to_string(),
        "build": residuum::BUILD,
        "model": std::env::var("RESIDUUM_BENCH_MODEL").unwrap_or("random".into()),
    })
}

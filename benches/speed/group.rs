//! A group of criterion's that also keeps each benchmark's time and work, for the summary.

use std::{
    cell::{LazyCell, RefCell},
    fmt::Display,
    hint::black_box,
    time::{Duration, Instant},
};

use criterion::{BenchmarkGroup, Criterion, SamplingMode, measurement::WallTime};

/// What one call does.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// How many things it gets done, and what those are called.
    pub items: Option<(usize, &'static str)>,
    /// Its floating-point operations, of which a multiply-add is two.
    pub flop: Option<f64>,
    /// The bytes that it has to read from memory.
    pub bytes: Option<f64>,
}

impl Work {
    pub fn of(count: usize, name: &'static str) -> Self {
        Self { items: Some((count, name)), ..Self::default() }
    }
}

/// A benchmark that has run.
pub struct Row {
    pub name: String,
    /// The median time of a call.
    pub seconds: f64,
    pub work: Work,
}

pub struct Group<'a> {
    group: BenchmarkGroup<'a, WallTime>,
    name: &'a str,
    rows: &'a mut Vec<Row>,
}

impl<'a> Group<'a> {
    pub fn new(criterion: &'a mut Criterion, name: &'a str, rows: &'a mut Vec<Row>) -> Self {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat);
        Self { group, name, rows }
    }

    /// Times the call that `prepare` returns. If the filter leaves it out, nothing is prepared.
    pub fn time<T, C: FnMut() -> T>(
        &mut self,
        id: impl Display,
        prepare: impl FnOnce() -> (Work, C),
    ) {
        let (prepared, mut samples) = (LazyCell::new(|| RefCell::new(prepare())), Vec::new());
        self.group.bench_function(id.to_string(), |bencher| {
            let (_, call) = &mut *prepared.borrow_mut();
            bencher.iter_custom(|count| {
                let start = Instant::now();
                (0..count).for_each(|_| drop(black_box(call())));
                let spent = start.elapsed();
                samples.push(spent.div_f64(count as f64));
                spent
            });
        });
        // The warm-up comes first, and criterion takes at least ten samples after it.
        let mut samples: Vec<Duration> = samples.into_iter().rev().take(10).collect();
        samples.sort();
        if let Some(median) = samples.get(samples.len() / 2) {
            let (name, work) = (format!("{}/{id}", self.name), prepared.borrow().0);
            self.rows.push(Row { name, seconds: median.as_secs_f64(), work });
        }
    }
}

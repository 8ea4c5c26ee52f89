//! Prompts that begin alike, as after a system prompt or some examples, compute that beginning once.

use crate::{
    Model, Result,
    engine::run::{Keep, Run, Trace, shared_prefix},
};

/// Shorter beginnings are mostly chance.
const LEAST_TOKENS: usize = 8;
/// A beginning has to save this many rows, since it costs one more pass over the weights.
const LEAST_ROWS_SAVED: usize = 64;
/// The memory for the beginnings' traces, after the first.
const TRACE_BYTES: usize = 48 << 20;

/// A beginning, and the runs that have it.
struct Group<'a> {
    tokens: &'a [u32],
    runs: Vec<usize>,
}

/// The traces of the beginnings that some full passes have in common.
pub(super) struct Prefixes {
    traces: Vec<Trace>,
    /// By run, its trace.
    trace_of_run: Vec<Option<usize>>,
}

impl Prefixes {
    pub fn record(model: &Model, runs: &[Run]) -> Result<Self> {
        let mut groups = groups(runs);
        // Runs that read only early layers save only those, and a trace has them all.
        groups.retain(|group| {
            let layers: usize = group.runs.iter().map(|&run| depth(model, &runs[run])).sum();
            let passes_saved = (layers / model.dims().layers.max(1)).saturating_sub(1);
            group.tokens.len() * passes_saved >= LEAST_ROWS_SAVED
                && model.check_tokens(group.tokens).is_ok()
        });
        let mut prefixes = Self { traces: Vec::new(), trace_of_run: vec![None; runs.len()] };
        if groups.is_empty() {
            return Ok(prefixes);
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.runs.len()));
        let keep = Keep::for_resuming();
        let bytes_per_token = keep.bytes_per_token(model);
        let mut bytes = 0;
        let fitting = groups.iter().take_while(|group| {
            let had_room = bytes < TRACE_BYTES;
            bytes += group.tokens.len() * bytes_per_token;
            had_room && bytes <= model.room_for(crate::Purpose::Prefixes, 0)
        });
        let fitting: Vec<_> = fitting.collect();
        for (index, group) in fitting.iter().enumerate() {
            group.runs.iter().for_each(|&run| prefixes.trace_of_run[run] = Some(index));
        }
        // A full pass is exact in any arithmetic, and has to stay so when it resumes.
        // The model's own changes depend on the whole prompt, so each run adds them itself.
        let exact = model.unchanged().with_arithmetic(crate::Arithmetic::F32);
        prefixes.traces =
            exact.record_all(fitting.iter().map(|group| Run::new(group.tokens)), &keep)?;
        Ok(prefixes)
    }

    /// Lets one of the runs resume from its beginning, if that was traced.
    pub fn resume<'a>(&'a self, index: usize, mut run: Run<'a>) -> Run<'a> {
        if let Some(trace) = self.trace_of_run[index] {
            run.trace = Some(&self.traces[trace]);
        }
        run
    }
}

/// The full passes that have a common beginning.
fn groups<'a>(runs: &[Run<'a>]) -> Vec<Group<'a>> {
    let is_full = |&run: &usize| runs[run].trace.is_none() && runs[run].past.is_none();
    let shared = |a: usize, b: usize| shared_prefix(runs[a].tokens, runs[b].tokens);
    let groups = begin_alike((0..runs.len()).filter(is_full), |run| runs[run].tokens, shared);
    let group = |(len, members): (usize, Vec<usize>)| Group {
        tokens: &runs[members[0]].tokens[..len],
        runs: members,
    };
    groups.into_iter().map(group).collect()
}

/// Groups of two or more prompts, each with the length of what its members have in common. `shared`
/// gives that length for a pair. Sorting the prompts by their tokens brings the members together.
pub(in crate::engine) fn begin_alike<'t>(
    prompts: impl Iterator<Item = usize>,
    tokens: impl Fn(usize) -> &'t [u32],
    shared: impl Fn(usize, usize) -> usize,
) -> Vec<(usize, Vec<usize>)> {
    let mut order: Vec<usize> = prompts.collect();
    order.sort_by_key(|&prompt| tokens(prompt));
    let group = |members: &[usize]| {
        let len = members.windows(2).map(|pair| shared(pair[0], pair[1])).min()?;
        Some((len, members.to_vec()))
    };
    order.chunk_by(|&a, &b| shared(a, b) >= LEAST_TOKENS).filter_map(group).collect()
}

/// The layers that a run goes through.
fn depth(model: &Model, run: &Run) -> usize {
    let reads = run.reads.iter().filter(|read| !read.positions.is_empty());
    reads
        .map(|read| read.site.canonical(model.dims()).layer.min(model.dims().layers))
        .max()
        .unwrap_or(0)
}

//! The most memory that a pass works in, beside what it reads from traces and what it reports.
//!
//! A pass holds one layer at a time, so this grows with its rows and not with the model's depth.
//! One long prompt is not cut further: the keys and values that its later part would need of the
//! earlier, in every layer, would take about as much as the cut saves.

use std::{collections::BTreeSet, fmt::Display};

use super::plan::span;
use crate::{
    Arithmetic, Model, Reservation, Result,
    SiteKind::{self, *},
    engine::run::Run,
    kernels::{DeltaState, RoundedWeights},
};

/// However small the budget, so many rows of logits share a product.
pub(super) const LEAST_LOGIT_ROWS: usize = 8;
/// What a pass's matrices may take beyond their rows, since large ones get whole huge pages.
const ROUNDING_BYTES: usize = 16 << 20;
const VALUE_BYTES: usize = size_of::<f32>();

/// What the passes of one model take.
pub(in crate::engine) struct Footprint {
    /// For one slot, in the matrices that are in use together, and so should stay in the cache.
    pub busy_row_bytes: usize,
    /// For one slot, in all the matrices that a pass may borrow.
    pub row_bytes: usize,
    /// For one row of the backward pass.
    backward_row_bytes: usize,
    /// For a batch of any height.
    fixed_bytes: usize,
}

impl Footprint {
    pub fn of(model: &Model) -> Self {
        let dims = model.dims();
        // Layers of each shape have matrices of their own widths.
        let mut shapes = Vec::new();
        for shape in dims.each_layer().chain((dims.layers == 0).then_some(*dims)) {
            shapes.extend((!shapes.contains(&shape)).then_some(shape));
        }
        let in_all = |kind: SiteKind| {
            let widths = BTreeSet::from_iter(shapes.iter().map(|shape| kind.width(shape, 0)));
            widths.into_iter().sum::<usize>()
        };
        let [queries, keys, d_mlp] = [Z, V, MlpPost].map(in_all);
        let has = |kind| usize::from(model.sites_of(kind).next().is_some());
        // Values that are normed and lent, gates, a recurrence's inputs and outputs, and per-layer embeddings.
        let newer = has(VNormed) * 3 * keys
            + has(AttnGate) * 3 * queries
            + has(Decay) * (queries + 2 * in_all(Q) + 2 * dims.heads)
            + has(MlpParts) * 3 * dims.d_model
            + has(PleOut) * (4 * dims.d_model + 4 * dims.d_ple);
        let networks = model.blocks().iter().filter_map(|block| Some(&block.mlp()?.network));
        let inputs = networks.clone().map(|network| 1 + usize::from(network.is_gated())).max();
        let inputs = inputs.unwrap_or(0) * d_mlp;
        // Each chosen expert has its own rows of neurons and of output, until they are summed.
        let of_experts = networks.filter_map(|network| {
            let (router, last) = (network.router()?, network.parts().len() - 1);
            let of = |expert| dims.d_model + 2 * network.neurons_of(expert).len();
            Some(router.chosen * of(0) + router.shared.as_ref().map_or(0, |_| of(last)))
        });
        let experts = of_experts.max().map_or(0, |chosen| chosen + dims.d_mlp);
        // Matrices of one width serve each other, so queries as wide as the stream need no more.
        let own_queries = if queries == dims.d_model { 0 } else { 2 * queries };
        let forward = 7 * dims.d_model + own_queries + 3 * keys + inputs + d_mlp + experts + newer;
        let backward = 5 * dims.d_model + (inputs + experts).max(3 * queries + 4 * keys) + newer;

        // In int8, weights that are not kept rounded are rounded by each batch for itself.
        let widest = dims.d_mlp.max(queries + 2 * keys).max(dims.vocab);
        let is_rounding = model.arithmetic() != Arithmetic::F32;
        let rounded = if is_rounding { RoundedWeights::bytes_for(dims.d_model, widest) } else { 0 };
        // A task of a recurrence has two states, and a few dozen rows of one head.
        let rules = model.blocks().iter().filter_map(|block| block.attention.delta.as_ref());
        let of_task =
            rules.map(|it| 4 * DeltaState::bytes_for(it.rule.d_key, it.rule.d_head)).max();
        let states = rayon::current_num_threads() * of_task.unwrap_or(0);
        Self {
            busy_row_bytes: (4 * dims.d_model + 2 * (queries + keys) + inputs) * VALUE_BYTES,
            row_bytes: forward * VALUE_BYTES,
            backward_row_bytes: backward * VALUE_BYTES,
            fixed_bytes: rounded + states + LEAST_LOGIT_ROWS * dims.vocab * VALUE_BYTES,
        }
    }

    /// For a batch of so many slots.
    pub fn of_batch(&self, slots: usize) -> usize {
        let bytes = slots.saturating_mul(self.row_bytes);
        let fixed = if slots > 0 { self.fixed_bytes } else { 0 };
        bytes.saturating_add(bytes.min(ROUNDING_BYTES) + fixed)
    }

    /// For going back through some rows of a prompt of `len` tokens.
    pub fn of_backward(&self, model: &Model, rows: usize, len: usize) -> usize {
        // Each task in attention has a head's pattern, its gradient, and perhaps its scores.
        let tasks = |count: usize| rayon::current_num_threads().min(count);
        let of_tasks = 3 * tasks(model.dims().kv_heads) * len * VALUE_BYTES;
        let of_patterns = rows.saturating_mul(self.backward_row_bytes + of_tasks);
        // One in a recurrence has a dozen rows of a head for each position, and the references to its inputs.
        let is_recurrent = model.blocks().iter().any(|block| block.attention.is_recurrent());
        let of_position = if is_recurrent { 12 * model.dims().d_head + 40 } else { 0 };
        of_patterns.saturating_add(tasks(model.dims().heads) * len * of_position * VALUE_BYTES)
    }
}

/// What a run with so many slots takes beyond the usual rows, for sites that are seldom computed.
pub(super) fn unusual_bytes(model: &Model, run: &Run, slots: usize) -> usize {
    let dims = model.dims();
    let senders = run.edges.map_or(0, |(patch, _)| patch.senders_used());
    let interventions = run.interventions.iter().chain(run.inherited);
    let sites = interventions.map(|any| any.site).chain(run.reads.iter().map(|read| read.site));
    let mut sites = sites.chain(run.hooked_sites());
    let results = if sites.any(|site| site.kind == AttnResult) { 3 * dims.heads } else { 0 };
    let by_key = [Scores, Pattern].map(|kind| {
        let reads = run.reads.iter().filter(|read| read.site.kind == kind);
        // A hook gets a copy, which is kept until attention is done.
        let hooked = run.hooked_sites().filter(|site| site.kind == kind).map(|_| 2 * slots);
        reads.map(|read| read.positions.len()).chain(hooked).max().unwrap_or(0)
    });
    let weights = (by_key[0] + by_key[1]).saturating_mul(dims.heads * run.tokens.len());
    let swaps = run.interventions.iter().filter(|any| any.swapped_in().is_some());
    let swapped = swaps.map(|swap| swap.site.width(dims, 0)).max().unwrap_or(0);
    let row = (senders + results) * dims.d_model + swapped;
    (slots * row).saturating_add(weights).saturating_mul(VALUE_BYTES)
}

/// Refuses some runs if the largest would not fit even alone, so that none is run in vain before it.
pub(super) fn check_largest(model: &Model, runs: &[Run]) -> Result<()> {
    if runs.len() < 2 || model.memory().is_none() {
        return Ok(());
    }
    let footprint = Footprint::of(model);
    // A run with another fault is refused for that, in its turn.
    let sizes = runs.iter().filter(|run| run.check(model).is_ok()).map(|run| {
        let slots = span(run, model.dims()).len();
        let working = footprint.of_batch(slots).saturating_add(unusual_bytes(model, run, slots));
        (working.saturating_add(run.reported_bytes(model.dims())), run.tokens.len())
    });
    let (bytes, len) = sizes.max().unwrap_or_default();
    model.check_memory(format_args!("a pass over {len} tokens"), bytes)
}

impl Model {
    /// The memory in bytes that a pass over so many tokens works in, beside what it reports.
    pub fn memory_for_pass(&self, tokens: usize) -> usize {
        Footprint::of(self).of_batch(tokens)
    }

    /// Like [`reserve`](Self::reserve), for a table that passes over so many tokens will fill. A
    /// refusal then names the memory for both.
    ///
    /// # Errors
    /// As for [`check_memory`](Self::check_memory).
    pub fn reserve_beside_pass(
        &self,
        what: impl Display,
        bytes: usize,
        tokens: usize,
    ) -> Result<Reservation> {
        self.check_memory(what, bytes.saturating_add(self.memory_for_pass(tokens)))?;
        Ok(self.make_room(bytes))
    }

    /// Like [`how_many_fit`](Self::how_many_fit), for things that passes over so many tokens will fill.
    ///
    /// # Errors
    /// As for [`check_memory`](Self::check_memory), if not even one fits beside such a pass.
    pub fn how_many_fit_beside_pass(
        &self,
        what: impl Display,
        bytes_each: usize,
        most: usize,
        tokens: usize,
    ) -> Result<usize> {
        let pass_bytes = self.memory_for_pass(tokens);
        self.check_memory(what, bytes_each.saturating_add(pass_bytes))?;
        let _pass = self.count_memory(pass_bytes);
        Ok(self.how_many_fit(bytes_each, most))
    }
}

//! Projections in int8: which runs take them, and the rounded weights that they need.

use std::cell::OnceCell;

use rayon::prelude::*;

use super::{rows::Rows, state::Pass};
use crate::{
    Arithmetic, Model, Site, SiteKind,
    engine::run::Run,
    kernels::{ChangedRow, Epilogue, Kernels, Matrix, RoundedWeights},
    model::Linear,
};

/// The arithmetic that a run gets. It is the model's, if the run's trace has every projection's
/// input and output at every position, and otherwise `f32`.
pub(super) fn arithmetic_of(model: &Model, run: &Run) -> Arithmetic {
    // An intervention on a projection's output has replaced that output in the trace.
    let hides_an_output = |site: Site| {
        let block = model.blocks().get(site.layer);
        site.kind == SiteKind::AttnResult
            || block.is_some_and(|block| block.projections().any(|(output, _)| output == site.kind))
    };
    let has_projections = model.arithmetic() != Arithmetic::F32
        && run.base().is_some_and(|base| base.has_projections && base.tokens() == run.tokens)
        && !run.inherited.iter().any(|inherited| hides_an_output(inherited.site));
    if has_projections { model.arithmetic() } else { Arithmetic::F32 }
}

/// Rounds the weights that have not been rounded yet, as far as the model's budget can keep them
/// beside a wave that needs `wave_bytes`. Any others are rounded anew for each batch.
pub(super) fn round_weights(model: &Model, with_unembedding: bool, wave_bytes: usize) {
    let bytes_of =
        |linear: &Linear| RoundedWeights::bytes_for(linear.shape.inputs, linear.shape.outputs);
    // A sweep runs the later layers more often, so those are kept first.
    let projections = || {
        let in_layers = model.blocks().iter().rev().flat_map(|block| block.projections());
        let unembedding = with_unembedding.then(|| model.unembedding());
        unembedding.into_iter().chain(in_layers.map(|(_, linear)| linear))
    };
    let is_kept = |linear: &&Linear| linear.rounded.get().is_some();
    let kept: usize = projections().filter(is_kept).map(bytes_of).sum();
    let free = model.free_memory().saturating_sub(wave_bytes).saturating_add(kept);
    let share = crate::Purpose::Cache.share_of(free);
    let mut room = share.saturating_sub(kept);
    let mut missing = Vec::new();
    for linear in projections().filter(|linear| !is_kept(linear)) {
        if bytes_of(linear) <= room {
            room -= bytes_of(linear);
            missing.push(linear);
        }
    }
    missing.into_par_iter().with_max_len(1).for_each(|linear| {
        // No lock is held meanwhile: a thread that waits in the pool may be handed this very call.
        let rounded = model.kernels.round_weights(linear.weights());
        linear.rounded.get_or_init(|| (rounded, model.count_memory(bytes_of(linear))));
    });
}

impl Pass<'_> {
    /// [`multiply`](Self::multiply), as the trace's output plus the product of the input's change.
    pub fn multiply_change(
        &self,
        linear: &Linear,
        input: &Rows,
        product: Site,
        epilogue: Epilogue,
        out: &mut Rows,
    ) {
        let zeros = OnceCell::new();
        let zeros = || &zeros.get_or_init(|| vec![0.0; linear.shape.outputs])[..];
        let row = |&slot: &usize| {
            let old = |site| {
                let row = self.plan.base_row(site, self.plan.slots[slot]);
                row.expect("a run takes int8 only if its trace has every projection")
            };
            let new = input.get(slot);
            // An ablated row must give exactly the bias. A later norm would blow up any error in
            // what should have been a row of zeros.
            if new.iter().all(|&value| value == 0.0) {
                return ChangedRow {
                    input: new,
                    old_input: new,
                    old_output: linear.bias().unwrap_or_else(zeros),
                };
            }
            ChangedRow { input: new, old_input: old(input.site), old_output: old(product) }
        };
        let rows: Vec<_> = out.slots.iter().map(row).collect();
        multiply_changes(self.kernels, &rows, linear, epilogue, &mut out.matrix);
    }
}

/// The product of some rows' changes with a projection's rounded weights.
pub(super) fn multiply_changes(
    kernels: &Kernels,
    rows: &[ChangedRow],
    linear: &Linear,
    epilogue: Epilogue,
    out: &mut Matrix,
) {
    match linear.rounded.get() {
        Some((kept, _)) => kernels.product_of_changes(rows, kept, epilogue, out),
        None => {
            let rounded = kernels.round_weights(linear.weights());
            kernels.product_of_changes(rows, &rounded, epilogue, out);
        }
    }
}

//! How many multiplications a run takes, for saying what skipping has saved.

use super::plan::span;
use crate::{Model, Site, SiteKind, engine::run::Run};

/// The multiplications that go into one row of a site, if it is a projection's output.
pub(super) fn of_row(model: &Model, site: Site) -> u64 {
    let projections = model.blocks()[site.layer].projections();
    // The neurons stand for the projections into them, which are usually computed on the way.
    let fills_site = |output: SiteKind| match output {
        SiteKind::MlpPre | SiteKind::MlpLinear => site.kind == SiteKind::MlpPost,
        _ => output == site.kind,
    };
    let sizes = projections.filter(|&(output, _)| fills_site(output));
    sizes.map(|(_, linear)| (linear.shape.inputs * linear.shape.outputs) as u64).sum()
}

/// Those of one head's query at a position.
pub(super) fn of_query(model: &Model, layer: usize, position: usize) -> u64 {
    let attention = &model.blocks()[layer].attention;
    let for_a_dimension = match &attention.delta {
        Some(delta) => 4 * delta.rule.d_key,
        None => 2 * attention.window.min(position + 1),
    };
    (for_a_dimension * model.dims().of_layer(layer).d_head) as u64
}

/// Those that a scored run would take if it skipped nothing, and its change reached every later row.
pub(in crate::engine) fn planned_multiplications(model: &Model, run: &Run) -> u64 {
    let dims = model.dims();
    let Some(first) = run.changed_sites(dims).min_by_key(|site| site.order()) else { return 0 };
    let positions = span(run, dims);
    let changed = run.interventions.first().map_or(positions.len(), |intervention| {
        intervention.positions.iter(run.prompt_len, positions.end).count()
    });
    let scored = run.reads.iter().map(|read| read.positions.len()).sum::<usize>();
    let last_with_keys = model.sites_of(SiteKind::K).last().map_or(0, |site| site.layer);
    let mut total = 0;
    for (layer, block) in model.blocks().iter().enumerate().skip(first.layer) {
        // A change spreads to other positions only in attention, and at the end only some are read.
        let rows_at = |kind: SiteKind| {
            let (last_input, is_before) = (SiteKind::Strength, kind <= SiteKind::Strength);
            let has_spread = layer > first.layer && !is_before
                || layer > first.layer + 1
                || first.kind <= last_input && (layer, kind) > (first.layer, last_input);
            let is_read = layer < last_with_keys
                || layer == last_with_keys && matches!(kind, SiteKind::K | SiteKind::V);
            let rows = if has_spread { positions.len() } else { changed };
            let rows = if is_read { rows } else { rows.min(scored) };
            if (layer, kind) > first.order() { rows as u64 } else { 0 }
        };
        for (output, linear) in block.projections() {
            total += rows_at(output) * (linear.shape.inputs * linear.shape.outputs) as u64;
        }
        let middle = positions.start.midpoint(positions.end);
        total += rows_at(SiteKind::Z)
            * dims.of_layer(layer).heads as u64
            * of_query(model, layer, middle);
    }
    total
}

//! Skipping: a row whose change is small is treated as clean, and the gradient stands in for it.
//!
//! What a small change does downstream is nearly linear, and one backward pass over the trace gives
//! that linear part for every run at once. So at each [gate](GATES), with `δ` a row's change and `g`
//! the metric's gradient there:
//!
//! ```text
//! size  = the effect that a change of this length typically has, and some of what this one has
//! score = size · (how far the row has moved, as a share of its length)
//! if score < threshold:  credit the run with g · δ, and go on with the trace's row
//! ```
//!
//! At a branch's input, `g` is the gradient through that branch alone, and the row's change stays in
//! the stream. The error is of second order, as the score is. A choice depends only on the run's own
//! values, so it is the same in any batch.

use rayon::prelude::*;

use super::{rows::Rows, state::Pass};
use crate::{
    Model, Site, SiteKind,
    engine::run::{COPY_TASK, GATES, Gate, Ledger, Run, Skipping},
};

/// Even a row that has hardly moved may matter to one that has moved far, so each counts as having
/// moved this much more.
const LEAST_MOVEMENT: f64 = 0.01;
/// A saturated softmax has a gradient of zero, though a change can still move it. So no row that has
/// changed scores zero, and a run that skipped one does not pass for exact.
const LEAST_SCORE: f64 = 1e-60;
/// Stands in for the movement where nothing can be credited, so that the error is of first order.
const MOVEMENT_UNDER_CURVATURE: f64 = 0.1;
/// A change that lies along the gradient has more effect than its length suggests.
const WEIGHT_OF_EFFECT: f64 = 0.3;

/// How much a score counts at a kind of site. Attention bends more than an MLP and costs less, and a
/// row that leaves the stream is lost to every later branch. The factors are those that took the
/// fewest multiplications for a given error, on sweeps of GPT-2, GPT-Neo and SmolLM2.
fn weight_of(kind: SiteKind) -> f64 {
    match kind {
        SiteKind::MlpNormed => 1.0,
        SiteKind::AttnNormed => 2.0,
        SiteKind::ResidPre => 6.0,
        _ => 2.5,
    }
}

/// One row's change, as a gate sees it.
#[derive(Clone, Copy)]
struct Change {
    effect: f64,
    squared_size: f64,
    score: f64,
}

impl Change {
    /// `sums` are `g · δ` and `δ · δ`.
    fn new(skipping: &Skipping, site: Site, gate: &Gate, row: usize, sums: [f32; 2]) -> Self {
        let ([effect, squared_length], [gradient, values]) =
            (sums.map(f64::from), gate.squares[row]);
        let squared_size = gradient * squared_length;
        let movement = match skipping.gradients.are_of_curvature {
            true => MOVEMENT_UNDER_CURVATURE,
            false => (squared_length / values.max(f64::MIN_POSITIVE)).sqrt() + LEAST_MOVEMENT,
        };
        // All of a run hangs on its first rows.
        let weight = weight_of(site.kind) * if site == skipping.from { 2.0 } else { 1.0 };
        let size = (squared_size + WEIGHT_OF_EFFECT * effect * effect).sqrt();
        let least = if squared_length > 0.0 { LEAST_SCORE } else { 0.0 };
        Self { effect, squared_size, score: weight * size * movement + least }
    }

    /// Enters it in its run's ledger, and says whether the row is skipped.
    fn enter(self, skipping: &Skipping, site: Site, ledger: &mut Ledger) -> bool {
        let may_skip = site.order() >= skipping.from.order();
        if may_skip && *ledger.first_gate.get_or_insert(site) == site {
            ledger.estimate += self.effect;
            ledger.at_first_gate += self.squared_size;
        }
        // A score that is NaN is not below the threshold, so the fault shows in the figure.
        let is_skipped = may_skip && self.score < skipping.threshold;
        if is_skipped {
            ledger.credit += self.effect;
            ledger.skipped += self.score.powi(2);
        } else if site.kind != SiteKind::ResidPre {
            ledger.computed += self.squared_size;
        }
        is_skipped
    }
}

impl Pass<'_> {
    /// Marks as clean the rows of a finished site whose change is not worth following.
    pub fn skip_small_changes(&mut self, rows: &mut Rows) {
        let (plan, site) = (self.plan, rows.site);
        let is_gate = GATES.contains(&site.kind);
        if !plan.any_run_skips || !is_gate && !plan.any_run_intervenes(site) {
            return;
        }
        let change_of = |&slot: &usize| {
            let place = plan.slots[slot];
            let skipping = plan.runs[place.run].skipping.as_ref().filter(|_| rows.dirty[slot])?;
            let gate = skipping.gradients.at(site).filter(|_| is_gate || site == skipping.from)?;
            let row = place.position.checked_sub(skipping.gradients.first_position)?;
            let gradient = gate.gradient.row(row);
            let sums = self.kernels.change_along(rows.get(slot), rows.lent(place), gradient);
            Some((slot, skipping, Change::new(skipping, site, gate, row, sums)))
        };
        let slots = rows.slots.par_iter().with_min_len(COPY_TASK / rows.matrix.columns() + 1);
        let changes: Vec<_> = slots.filter_map(change_of).collect();
        for (slot, skipping, change) in changes {
            if change.enter(skipping, site, &mut self.ledgers[plan.slots[slot].run]) {
                rows.make_clean(slot);
            }
        }
    }
}

/// The ledger of a run that has one change, if every row of that change is skipped. Such a run needs
/// no pass, and most of the runs of a sweep over neurons are like it.
pub(in crate::engine) fn first_order(model: &Model, run: &Run) -> Option<Ledger> {
    let ([intervention], [], Some(skipping)) =
        (&run.interventions[..], &run.undone[..], &run.skipping)
    else {
        return None;
    };
    // Only a pass can tell what swapped weights change.
    if run.swaps_weights() {
        return None;
    }
    let (dims, site) = (model.dims(), skipping.from);
    let (gate, table) = (skipping.gradients.at(site)?, run.base()?.stored(site)?);
    let columns = intervention.part.columns(site, dims);
    let mut new = vec![0.0; columns.len()];
    let mut ledger = Ledger::default();
    for position in intervention.positions.iter(run.prompt_len, run.tokens.len()) {
        let row = position.checked_sub(skipping.gradients.first_position)?;
        let old = &table.row(position)[columns.clone()];
        new.copy_from_slice(old);
        intervention.apply_to_part(dims, position, &mut new);
        let gradient = &gate.gradient.row(row)[columns.clone()];
        let sums = model.kernels.change_along(&new, old, gradient);
        if !Change::new(skipping, site, gate, row, sums).enter(skipping, site, &mut ledger) {
            return None;
        }
    }
    Some(ledger)
}

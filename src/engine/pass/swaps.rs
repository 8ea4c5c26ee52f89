//! Rows whose run takes a projection's weights from another model.
//!
//! A batch's rows share each product, so all of them get the model's own weights first. Those of a
//! swap are then computed again. That wastes one projection in a run that goes on through dozens.

use std::sync::Arc;

use super::{rows::Rows, state::Pass};
use crate::model::{Block, Parts};

impl Pass<'_> {
    /// Replaces the rows of a projection's output whose weights are swapped. `compute` fills some
    /// rows from the layer of another model.
    pub fn redo_swapped(&self, out: &mut Rows, compute: impl Fn(&Block, &mut Rows)) {
        let (plan, site) = (self.plan, out.site);
        if !plan.any_run_intervenes(site) {
            return;
        }
        let mut groups: Vec<(&Arc<Parts>, Vec<usize>)> = Vec::new();
        for &slot in out.slots.iter().filter(|&&slot| plan.is_stale(site, slot)) {
            let swaps = plan.own_interventions(site, plan.slots[slot]);
            let Some(other) = swaps.filter_map(|any| any.swapped_in()).last() else { continue };
            match groups.iter_mut().find(|(known, _)| Arc::ptr_eq(known, other)) {
                Some((_, slots)) => slots.push(slot),
                None => groups.push((other, vec![slot])),
            }
        }
        for (other, slots) in groups {
            let mut again = Rows::new(self.model, plan, site, slots, Vec::new());
            compute(&other.blocks[site.layer], &mut again);
            for (&slot, values) in again.slots.iter().zip(again.matrix.iter()) {
                let row = out.make_room_for(slot);
                let row = out.matrix.row_mut(row);
                row.copy_from_slice(values);
                self.model.parts.reorder_from(other, site, row);
            }
        }
    }
}

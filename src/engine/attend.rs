//! The attention step: finds the queries that a change reaches, and hands them to the kernel.

use super::{pass::Pass, plan::Plan, sheet::Sheet};
use crate::{
    Site, SiteKind,
    kernels::{Matrix, Sequences},
    model::Block,
};

impl Pass<'_> {
    /// Fills `z` from the layer's queries, keys and values. `due` and `pattern` are scratch.
    pub fn attend(
        &mut self,
        layer: usize,
        block: &Block,
        qkv: &[Sheet; 3],
        z: &mut Sheet,
        due: &mut Vec<bool>,
        pattern: &mut Matrix,
    ) {
        let (plan, dims) = (self.plan, self.plan.dims);
        let site = SiteKind::Pattern.at(layer);
        find_due(plan, site, block.window, qkv, due);
        let heads = |slot: usize| &due[slot * dims.heads..][..dims.heads];
        z.select(plan, SiteKind::Z.at(layer), dims.heads * dims.d_head, |slot| {
            heads(slot).contains(&true)
        });
        for row in 0..z.slots.len() {
            let slot = z.slots[row];
            let count = heads(slot).iter().filter(|&&due| due).count();
            self.work[plan.slots[slot].run].queries += count as u64;
            if count < dims.heads {
                let old = z.traced(plan, plan.slots[slot]);
                z.values.row_mut(row).copy_from_slice(old);
            }
        }

        let attention = self.model.attention(block);
        // A pattern is written down only for the rows that are read: it is as wide as the prompt.
        let read = |row: &usize| plan.any_read(site) && reads(plan, site, z.slots[*row]);
        let kept: Vec<usize> = (0..z.slots.len()).filter(read).collect();
        let keys = kept.iter().map(|&row| plan.slots[z.slots[row]].position + 1).max().unwrap_or(0);
        pattern.reshape(kept.len(), dims.heads * keys);
        let inputs = Inputs { plan, site, qkv, slots: &z.slots, due };
        self.kernels.attend(&attention, &inputs, &mut z.values, (pattern, &kept));
        self.read(site, |run, position, out| {
            let row = plan
                .slot(run, position)
                .and_then(|slot| kept.binary_search_by_key(&slot, |&row| z.slots[row]).ok());
            let row = pattern.row(row.expect("a pattern that is read is recomputed"));
            let len = out.len() / dims.heads;
            for (out, weights) in out.chunks_mut(len).zip(row.chunks(keys)) {
                out[..=position].copy_from_slice(&weights[..=position]);
            }
        });
        self.count(z);
        self.settle(z);
    }
}

fn reads(plan: &Plan, site: Site, slot: usize) -> bool {
    let slot = plan.slots[slot];
    plan.runs[slot.run]
        .reads
        .iter()
        .any(|(read, positions)| *read == site && positions.contains(&slot.position))
}

/// A head is due at a position if its query has changed, or a key or value that it sees, or if its
/// pattern there is edited or read.
fn find_due(
    plan: &Plan,
    pattern: Site,
    window: usize,
    [q, k, v]: &[Sheet; 3],
    due: &mut Vec<bool>,
) {
    let dims = plan.dims;
    let columns = |head| dims.columns(head);
    let group = dims.heads / dims.kv_heads;
    due.clear();
    due.resize(plan.slots.len() * dims.heads, false);
    for run in 0..plan.runs.len() {
        if !plan.slots_of(run).any(|slot| {
            q.dirty[slot] || k.dirty[slot] || v.dirty[slot] || plan.forces(pattern, slot)
        }) {
            continue;
        }
        for kv_head in 0..dims.kv_heads {
            let mut latest = None;
            for slot in plan.slots_of(run) {
                if k.changed(plan, slot, columns(kv_head))
                    || v.changed(plan, slot, columns(kv_head))
                {
                    latest = Some(slot);
                }
                if !plan.computes(pattern, slot) {
                    continue;
                }
                let (sees, forced) = (
                    latest.is_some_and(|changed| slot - changed < window),
                    plan.forces(pattern, slot),
                );
                for head in kv_head * group..(kv_head + 1) * group {
                    due[slot * dims.heads + head] = sees
                        || q.changed(plan, slot, columns(head))
                        || forced
                            && (reads(plan, pattern, slot)
                                || plan.edits(pattern, slot).any(|edit| edit.covers_head(head)));
                }
            }
        }
    }
}

struct Inputs<'a> {
    plan: &'a Plan<'a>,
    site: Site,
    qkv: &'a [Sheet; 3],
    slots: &'a [usize],
    due: &'a [bool],
}

impl Sequences for Inputs<'_> {
    fn place(&self, row: usize) -> (usize, usize) {
        let slot = self.plan.slots[self.slots[row]];
        (slot.run, slot.position)
    }

    fn due(&self, row: usize, head: usize) -> bool {
        self.due[self.slots[row] * self.plan.dims.heads + head]
    }

    fn query(&self, row: usize) -> &[f32] {
        self.qkv[0].get(self.plan, self.slots[row])
    }

    fn key(&self, sequence: usize, position: usize) -> &[f32] {
        self.qkv[1].at(self.plan, sequence, position)
    }

    fn value(&self, sequence: usize, position: usize) -> &[f32] {
        self.qkv[2].at(self.plan, sequence, position)
    }

    fn edit_pattern(&self, row: usize, head: usize, weights: &mut [f32]) {
        if self.plan.is_edited(self.site, self.slots[row]) {
            let edits = self.plan.edits(self.site, self.slots[row]);
            edits.for_each(|edit| edit.apply_to_pattern(self.plan.dims, head, weights));
        }
    }
}

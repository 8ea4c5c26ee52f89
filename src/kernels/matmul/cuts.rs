//! How a product is cut into tasks.

use std::ops::Range;

use super::{DEPTH, few, tall};
use crate::kernels::{Layout, Shape, simd::LANES};

/// Multiply-adds below which waking a thread costs more than it saves.
const TASK_WORK: usize = 1 << 16;

/// Part `index` of `total` things cut into `parts` nearly equal ranges.
#[inline(always)]
pub(super) fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Into how many parts the inputs, the rows and the 16-column panels are cut. There is a task for
/// each combination.
pub(super) struct Cuts {
    /// Whether the tasks take the path for a few rows.
    pub few: bool,
    /// One, or the number of blocks of the sum.
    pub deep: usize,
    pub down: usize,
    pub across: usize,
    /// Panels that stay together: whole tiles, or pairs, which are a line of 16-bit weights.
    group: usize,
}

impl Cuts {
    /// For a back end whose tile is `width` vectors wide.
    pub fn new(rows: usize, shape: &Shape, width: usize, threads: usize) -> Self {
        let (few, panels) = (few::suits(rows, shape), shape.outputs.div_ceil(LANES));
        let most = (rows * shape.inputs * panels * LANES / TASK_WORK).max(1);
        let (deep, down, across) = if few {
            // Bound by memory, which likes long runs of each stored row: as few cuts across it
            // as keep the threads evenly busy. Cutting the inputs too may halve them.
            let across = |deep: usize| {
                let least = panels.div_ceil(few::most_panels(rows));
                let limit = (most / deep).clamp(least, panels);
                let even = |tasks: usize| 8 * tasks >= 7 * tasks.next_multiple_of(threads);
                (least..limit).find(|across| even(deep * across)).unwrap_or(limit)
            };
            let blocks =
                if shape.layout == Layout::InOut { shape.inputs.div_ceil(DEPTH) } else { 1 };
            let deep = if 2 * across(blocks) <= across(1) { blocks } else { 1 };
            (deep, 1, across(deep))
        } else {
            // Columns first, because tasks that share columns each pack the same weights.
            let least = panels.div_ceil(tall::most_panels(rows, width));
            // Two tasks a thread even out the load. A tall input is better read fewer times.
            let each = if threads == 1 || rows >= 512 { 1 } else { 2 };
            let wanted = least.max(each * threads).next_multiple_of(threads).min(most);
            let across = wanted.min(panels / 4).max(least);
            let down = wanted.div_ceil(across).min(rows / 48).max(1);
            (1, down, wanted.div_ceil(down).clamp(least, panels))
        };
        let group = if few { 2 } else { width.max(2) };
        Self { few, deep, down, across, group: if panels >= group * across { group } else { 1 } }
    }

    /// One task's share of the rows and of the panels.
    pub fn part(&self, rows: usize, panels: usize, index: usize) -> (Range<usize>, Range<usize>) {
        let groups = share(panels.div_ceil(self.group), self.across, index % self.across);
        let panels = groups.start * self.group..panels.min(groups.end * self.group);
        (share(rows, self.down, index / self.across), panels)
    }
}

#[cfg(test)]
#[test]
fn the_tasks_for_64_threads_are_those_of_the_manual() {
    let tasks = |rows, inputs, outputs| {
        let shape = Shape::new(crate::kernels::Dtype::F32, Layout::InOut, inputs, outputs);
        let cuts = Cuts::new(rows, &shape, 3, 64);
        cuts.deep * cuts.down * cuts.across
    };
    // The table in docs/performance.md.
    let found = [1, 14, 128, 1344]
        .map(|rows| [(768, 768), (768, 3072), (3072, 768)].map(|(i, o)| tasks(rows, i, o)));
    assert_eq!(found, [[9, 36, 36], [57, 57, 60], [96, 128, 96], [66, 64, 66]]);
}

#[cfg(test)]
#[test]
fn inputs_are_cut_only_where_that_leaves_longer_runs() {
    let cuts = |rows, inputs, outputs, threads| {
        let shape = Shape::new(crate::kernels::Dtype::F32, Layout::InOut, inputs, outputs);
        let cuts = Cuts::new(rows, &shape, 3, threads);
        (cuts.deep, cuts.across)
    };
    assert_eq!(
        [cuts(1, 3072, 768, 2), cuts(1, 768, 768, 2), cuts(1, 3072, 768, 1)],
        [(12, 1), (1, 2), (1, 1)]
    );
    // The cases of the test of such products.
    assert_eq!(
        [(1, 2), (5, 2), (20, 7)].map(|(rows, threads)| cuts(rows, 1783, 150, threads)),
        [(7, 1); 3]
    );
}

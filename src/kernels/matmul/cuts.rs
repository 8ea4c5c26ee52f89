//! How a product is cut into tasks. The cuts decide its speed, and never its bits.

use std::ops::Range;

use super::{
    few, tall,
    task::{DEPTH, even_part},
};
use crate::kernels::{Layout, Shape, simd::LANES};

/// Multiply-adds below which waking a thread costs more than it saves.
const TASK_WORK: usize = 1 << 16;

/// The loops that compute a product's tasks.
#[derive(Clone, Copy)]
pub(super) enum Path {
    /// Those of `few.rs`. Each of its tasks takes every row.
    Few,
    /// Those of `tall.rs`. Each of its tasks takes every input.
    Tall,
}

impl Path {
    /// The faster for weights as a file stores them.
    pub fn suiting(rows: usize, shape: &Shape) -> Self {
        if few::suits(rows, shape) { Self::Few } else { Self::Tall }
    }
}

/// Into how many parts the inputs, the rows and the columns are cut. There is a task for each
/// combination.
pub(super) struct Cuts {
    pub path: Path,
    /// One, or the number of blocks of the sum.
    pub input_parts: usize,
    pub row_parts: usize,
    pub column_parts: usize,
    /// Columns are cut only between groups of this many panels.
    panel_group: usize,
}

impl Cuts {
    /// The cuts for a back end whose tile is `tile_vectors` wide.
    pub fn new(
        path: Path,
        rows: usize,
        shape: &Shape,
        tile_vectors: usize,
        threads: usize,
    ) -> Self {
        let panels = shape.outputs.div_ceil(LANES);
        let work = rows.saturating_mul(shape.inputs).saturating_mul(panels * LANES);
        let max_tasks = (work / TASK_WORK).max(1);
        let mut cuts = match path {
            Path::Few => Self::for_few_rows(rows, shape, max_tasks, threads),
            Path::Tall if tall::is_narrow(rows, shape) => {
                Self::for_many_rows(rows, panels, tile_vectors.min(2), max_tasks, threads)
            }
            Path::Tall => Self::for_many_rows(rows, panels, tile_vectors, max_tasks, threads),
        };
        // With too few panels to give each part a whole group, they are dealt out one by one.
        if panels < cuts.panel_group * cuts.column_parts {
            cuts.panel_group = 1;
        }
        cuts
    }

    /// Such a product waits on memory, which is fastest when long runs of each stored row are read.
    /// So the columns are cut as little as will keep the threads evenly busy.
    fn for_few_rows(rows: usize, shape: &Shape, max_tasks: usize, threads: usize) -> Self {
        let panels = shape.outputs.div_ceil(LANES);
        let keeps_threads_busy = |tasks: usize| 8 * tasks >= 7 * tasks.next_multiple_of(threads);
        let column_parts = |input_parts: usize| {
            let fewest = panels.div_ceil(few::max_panels(rows));
            let most = (max_tasks / input_parts).clamp(fewest, panels);
            (fewest..most).find(|parts| keeps_threads_busy(input_parts * parts)).unwrap_or(most)
        };
        // Cutting the inputs gives more tasks without shortening the runs of `[in, out]` weights.
        // It costs a pass that adds up the blocks, so it must at least halve the column parts.
        let blocks = if shape.layout == Layout::InOut { shape.inputs.div_ceil(DEPTH) } else { 1 };
        let input_parts = if 2 * column_parts(blocks) <= column_parts(1) { blocks } else { 1 };
        Self {
            path: Path::Few,
            input_parts,
            row_parts: 1,
            column_parts: column_parts(input_parts),
            // Two panels of 16-bit weights share a cache line.
            panel_group: 2,
        }
    }

    /// The columns are cut before the rows, because tasks that have the same columns would each
    /// pack the same weights.
    fn for_many_rows(
        rows: usize,
        panels: usize,
        tile_vectors: usize,
        max_tasks: usize,
        threads: usize,
    ) -> Self {
        let fewest = panels.div_ceil(tall::max_panels(rows, tile_vectors));
        // Two tasks a thread even out the load. But each column part reads the whole input again,
        // which costs more than that gains if the input is very tall.
        let tasks_per_thread = if threads == 1 || rows >= 512 { 1 } else { 2 };
        let tasks = fewest.max(tasks_per_thread * threads).next_multiple_of(threads).min(max_tasks);
        // The rows are cut only where a task would have under 4 panels, and into at least 48 each.
        let by_columns_alone = tasks.min(panels / 4).max(fewest);
        let row_parts = tasks.div_ceil(by_columns_alone).min(rows / 48).max(1);
        Self {
            path: Path::Tall,
            input_parts: 1,
            row_parts,
            column_parts: tasks.div_ceil(row_parts).clamp(fewest, panels),
            // A group is a whole tile, or else the two panels of 16-bit weights in a cache line.
            panel_group: tile_vectors.max(2),
        }
    }

    /// The rows and the panels of task `index`.
    pub fn part(&self, rows: usize, panels: usize, index: usize) -> (Range<usize>, Range<usize>) {
        let rows = even_part(rows, self.row_parts, index / self.column_parts);
        let groups = panels.div_ceil(self.panel_group);
        let groups = even_part(groups, self.column_parts, index % self.column_parts);
        (rows, groups.start * self.panel_group..panels.min(groups.end * self.panel_group))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Dtype;

    /// The cuts of `f32` weights in GPT-2's layout, for AVX-512's tile.
    fn cuts(rows: usize, inputs: usize, outputs: usize, threads: usize) -> Cuts {
        let shape = Shape::new(Dtype::F32, Layout::InOut, inputs, outputs);
        Cuts::new(Path::suiting(rows, &shape), rows, &shape, 3, threads)
    }

    /// `Task::out_row` is sound only if this holds.
    #[test]
    fn every_panel_of_every_row_belongs_to_exactly_one_task() {
        for rows in [1, 3, 24, 25, 97, 600] {
            for outputs in [1, 33, 150, 768, 5003] {
                for threads in [1, 2, 7, 64] {
                    let cuts = cuts(rows, 1000, outputs, threads);
                    let panels = outputs.div_ceil(LANES);
                    let mut owners = vec![vec![0; panels]; rows];
                    for index in 0..cuts.row_parts * cuts.column_parts {
                        let (task_rows, task_panels) = cuts.part(rows, panels, index);
                        for row in &mut owners[task_rows] {
                            row[task_panels.clone()].iter_mut().for_each(|count| *count += 1);
                        }
                    }
                    let once = owners.iter().flatten().all(|&count| count == 1);
                    assert!(once, "{rows} by {outputs} on {threads} threads");
                }
            }
        }
    }

    #[test]
    fn the_tasks_for_64_threads_are_those_of_the_manual() {
        let tasks = |rows, inputs, outputs| {
            let cuts = cuts(rows, inputs, outputs, 64);
            cuts.input_parts * cuts.row_parts * cuts.column_parts
        };
        // This is the table in docs/performance.md.
        let shapes = [(768, 768), (768, 3072), (3072, 768)];
        let table = [1, 14, 128, 1344]
            .map(|rows| shapes.map(|(inputs, outputs)| tasks(rows, inputs, outputs)));
        assert_eq!(table, [[9, 36, 36], [57, 57, 60], [96, 128, 96], [66, 64, 66]]);
    }

    #[test]
    fn inputs_are_cut_only_where_that_leaves_longer_runs() {
        let parts = |rows, inputs, outputs, threads| {
            let cuts = cuts(rows, inputs, outputs, threads);
            (cuts.input_parts, cuts.column_parts)
        };
        assert_eq!(parts(1, 3072, 768, 2), (12, 1));
        assert_eq!(parts(1, 768, 768, 2), (1, 2));
        assert_eq!(parts(1, 3072, 768, 1), (1, 1));
        // The test of deep products in `tests/product.rs` relies on these cases having cut inputs.
        for (rows, threads) in [(1, 2), (5, 2), (20, 7)] {
            assert_eq!(parts(rows, 1783, 150, threads), (7, 1));
        }
    }
}

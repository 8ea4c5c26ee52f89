//! Rounds a matrix of weights, and lays it out for the tiles.

use std::{fmt, ops::Range, sync::Arc};

use bytemuck::Zeroable;
use memmap2::MmapMut;
use rayon::prelude::*;

use super::blocks::{
    BLOCK, ROUNDER, WEIGHT_OFFSET, WeightBlock, magnitude_bits, scale_and_inverse,
};
use crate::kernels::{
    Dtype, Kernels, Layout, Update, Weights,
    blocks::widen_panel,
    matmul::{load_panel, panel_rows},
    simd::{Job, LANES, Line, Simd, prefetch},
    transpose::transpose_into,
};

/// Panels that one task rounds. Under `[in, out]` they are a run of each stored row.
const TASK_PANELS: usize = 16;
/// Rounded weights of this size get pages of their own.
const MAPPED_BYTES: usize = 4 << 20;

/// Weights in 8-bit integers, with a scale for each output and block of 64 inputs. They take 17
/// bytes for every 16 weights. See [`Kernels::matmul_change`].
///
/// ```
/// use residuum::kernels::{Dtype, Kernels, Layout, Weights};
///
/// let stored = vec![0; 64 * 16 * 4];
/// let weights = Weights::new(&stored, Dtype::F32, Layout::InOut, 64, 16)?;
/// assert_eq!(Kernels::default().round_weights(weights).bytes(), 64 * 17);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct RoundedWeights {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// By panel of 16 outputs, then block of inputs. Past the last input, weights are zero.
    blocks: Arc<Blocks>,
}

/// Under a small budget each batch rounds the weights anew. The allocator is slow to reuse large
/// aligned blocks and would hold many times their size, while a map goes back to the system at once.
enum Blocks {
    Heap(Vec<WeightBlock>),
    Mapped(MmapMut),
}

impl Blocks {
    fn zeroed(count: usize) -> Self {
        let bytes = count * size_of::<WeightBlock>();
        if bytes >= MAPPED_BYTES
            && let Ok(map) = MmapMut::map_anon(bytes)
        {
            // Huge pages only save page faults, so a refusal does no harm.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            return Self::Mapped(map);
        }
        Self::Heap(vec![WeightBlock::zeroed(); count])
    }

    fn as_slice(&self) -> &[WeightBlock] {
        match self {
            Self::Heap(blocks) => blocks,
            Self::Mapped(map) => bytemuck::cast_slice(map),
        }
    }

    fn as_mut_slice(&mut self) -> &mut [WeightBlock] {
        match self {
            Self::Heap(blocks) => blocks,
            Self::Mapped(map) => bytemuck::cast_slice_mut(map),
        }
    }
}

impl RoundedWeights {
    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        Self::bytes_for(self.inputs, self.outputs)
    }

    pub(crate) fn bytes_for(inputs: usize, outputs: usize) -> usize {
        inputs.div_ceil(BLOCK) * outputs.div_ceil(LANES) * size_of::<WeightBlock>()
    }

    /// The blocks of some panels, cut off after the last panel.
    pub(super) fn panels(&self, panels: Range<usize>) -> &[WeightBlock] {
        let blocks = self.blocks.as_slice();
        let index = |panel: usize| (panel * self.inputs.div_ceil(BLOCK)).min(blocks.len());
        &blocks[index(panels.start)..index(panels.end)]
    }
}

impl fmt::Debug for RoundedWeights {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "RoundedWeights({} by {})", self.inputs, self.outputs)
    }
}

impl Kernels {
    /// Rounds weights to 8 bits. The result is the same on every back end.
    pub fn round_weights(&self, weights: Weights) -> RoundedWeights {
        let inputs = weights.shape().inputs;
        let outputs = weights.shape().outputs;
        let in_a_panel = inputs.div_ceil(BLOCK);
        let mut blocks = Blocks::zeroed(outputs.div_ceil(LANES) * in_a_panel);
        let tasks =
            blocks.as_mut_slice().par_chunks_mut(TASK_PANELS * in_a_panel.max(1)).enumerate();
        tasks.for_each(|(task, out)| {
            self.backend.run(RoundPanels { weights, first_panel: task * TASK_PANELS, out });
        });
        RoundedWeights { inputs, outputs, blocks: Arc::new(blocks) }
    }
}

struct RoundPanels<'a> {
    weights: Weights<'a>,
    first_panel: usize,
    out: &'a mut [WeightBlock],
}

impl Job for RoundPanels<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { weights, first_panel, out } = self;
        let shape = weights.shape();
        let blocks = shape.inputs.div_ceil(BLOCK);
        let panels = out.len() / blocks;
        for step in 0..out.len() {
            // The order follows the stored rows.
            let (panel, block) = match shape.layout {
                Layout::InOut => (step % panels, step / panels),
                Layout::OutIn => (step / blocks, step % blocks),
            };
            let inputs = block * BLOCK..shape.inputs.min((block + 1) * BLOCK);
            let (first_input, mut lines) = (inputs.start, [[0.0; LANES]; BLOCK]);
            // Each arm has its type as a constant, and so gets a loop of its own.
            match shape.dtype {
                Dtype::F32 => {
                    load(simd, Dtype::F32, &weights, first_panel + panel, inputs, &mut lines)
                }
                Dtype::F16 => {
                    load(simd, Dtype::F16, &weights, first_panel + panel, inputs, &mut lines)
                }
                Dtype::Bf16 => {
                    load(simd, Dtype::Bf16, &weights, first_panel + panel, inputs, &mut lines)
                }
                _ => widen_panel(simd, &weights, first_panel + panel, inputs, &mut lines),
            }
            if let Some(update) = weights.update {
                add_update(simd, update, first_panel + panel, first_input, &mut lines);
            }
            round_block(&lines, &mut out[panel * blocks + block]);
        }
    }
}

/// Adds a low-rank update to the lines of one panel, as far as there are inputs.
#[inline(always)]
fn add_update<S: Simd>(
    simd: S,
    update: Update,
    panel: usize,
    first_input: usize,
    lines: &mut [Line],
) {
    let Update { rank, of_inputs, of_outputs } = update;
    for k in 0..rank {
        let mut to_outputs = [0.0; LANES];
        let rows = of_outputs.chunks(rank).skip(panel * LANES);
        to_outputs.iter_mut().zip(rows).for_each(|(lane, row)| *lane = row[k]);
        for (line, row) in lines.iter_mut().zip(of_inputs.chunks(rank).skip(first_input)) {
            *line = simd.splat(row[k]).mul_add(simd.load(&to_outputs), simd.load(line)).line();
        }
    }
}

/// Fills a line for each of some inputs with its weights to one panel.
#[inline(always)]
fn load<S: Simd>(
    simd: S,
    dtype: Dtype,
    weights: &Weights,
    panel: usize,
    inputs: Range<usize>,
    lines: &mut [Line],
) {
    let lines = &mut lines[..inputs.len()];
    if weights.shape().layout == Layout::OutIn {
        return transpose_into(simd, dtype, &panel_rows(weights, panel, inputs), lines);
    }
    for (line, input) in lines.iter_mut().zip(inputs) {
        // The CPU cannot follow 64 rows at once by itself.
        prefetch(weights.address(input, (panel + 2) * LANES));
        let stored = weights.stored(input, 0..weights.shape().outputs);
        *line = load_panel(simd, dtype, stored, panel).line();
    }
}

/// The loops run across a line's lanes, which the compiler turns into vector instructions.
#[inline(always)]
fn round_block(lines: &[Line; BLOCK], out: &mut WeightBlock) {
    let mut largest = [0; LANES];
    for line in lines {
        for lane in 0..LANES {
            largest[lane] = largest[lane].max(magnitude_bits(line[lane]));
        }
    }
    let mut inverses = [0.0; LANES];
    for lane in 0..LANES {
        (out.scales[lane], inverses[lane]) = scale_and_inverse(largest[lane]);
    }
    for (quad, lines) in out.quads.iter_mut().zip(lines.as_chunks::<4>().0) {
        let mut words = [0u32; LANES];
        for (byte, line) in lines.iter().enumerate() {
            for lane in 0..LANES {
                let shifted = line[lane] * inverses[lane] + (ROUNDER + f32::from(WEIGHT_OFFSET));
                words[lane] |= (shifted.to_bits() & 0xff) << (8 * byte);
            }
        }
        *quad = bytemuck::cast(words);
    }
}

//! Keys and values in the layout that the tile reads.
//!
//! A *page* holds 16 positions of one key-value head. It starts with a line for each dimension of the
//! keys, which are normed and rotated already. Then each 16 dimensions of the values have a line for
//! each position. Pages are shared until one is written, so texts that begin alike hold their
//! beginning once.

use std::{fmt, ops::Range, sync::Arc};

use rayon::prelude::*;

use super::layer::{CausalAttention, KEY, Prepare};
use crate::kernels::{
    Dtype, Kernels, Matrix,
    matrix::TASK_VALUES,
    simd::{Job, LANES, Line, Simd, prefetch},
    transpose::transpose_into,
};

/// A line that lies within one cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct AlignedLine(Line);

// SAFETY: it is 16 `f32` with no padding, since its alignment is its size.
unsafe impl bytemuck::Zeroable for AlignedLine {}
// SAFETY: as above, and any bits are a valid `f32`.
unsafe impl bytemuck::Pod for AlignedLine {}

pub(super) type Page = Arc<[AlignedLine]>;

/// The lines in a page.
#[inline(always)]
pub(super) fn page_lines(d_head: usize) -> usize {
    d_head + d_head.next_multiple_of(LANES)
}

/// One layer's keys and values of the positions so far: the cache of [`Kernels::attend`].
///
/// It grows by 16 positions at a time. A clone shares all that the two have in common.
///
/// ```
/// use residuum::kernels::{CausalAttention, Kernels, KeyValues};
///
/// let (kernels, layer) = (Kernels::default(), CausalAttention::new(1, 1, 2)?);
/// let (mut past, mut z) = (KeyValues::default(), [0.0; 2]);
/// kernels.attend(&layer, [&[0.0, 0.0], &[1.0, 0.0], &[2.0, 4.0]], Some(&mut past), &mut z)?;
/// kernels.attend(&layer, [&[0.0, 0.0], &[0.0, 1.0], &[4.0, 0.0]], Some(&mut past), &mut z)?;
/// assert_eq!((past.len(), z), (2, [3.0, 2.0]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct KeyValues {
    len: usize,
    d_head: usize,
    /// By key-value head.
    heads: Vec<Vec<Page>>,
}

impl KeyValues {
    /// The positions in a page.
    pub(crate) const PAGE: usize = LANES;

    /// The memory of so many positions of some key-value heads.
    pub(crate) fn bytes_for(positions: usize, kv_heads: usize, d_head: usize) -> usize {
        // The counts of references take a line, and the allocator about one more.
        let page_bytes = (page_lines(d_head) + 2) * size_of::<Line>();
        positions.div_ceil(LANES).saturating_mul(kv_heads * page_bytes)
    }

    /// The number of positions.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets every position from `len` on.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.heads.iter_mut().for_each(|pages| pages.truncate(self.len.div_ceil(LANES)));
    }

    /// Whether a layer of this shape can go on from these positions.
    pub(super) fn fits(&self, layer: &CausalAttention) -> bool {
        self.is_empty() || (self.heads.len(), self.d_head) == (layer.kv_heads, layer.d_head)
    }

    pub(super) fn pages(&self, kv_head: usize) -> &[Page] {
        &self.heads[kv_head]
    }
}

impl fmt::Debug for KeyValues {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("KeyValues").field("len", &self.len).finish_non_exhaustive()
    }
}

/// Gives the keys and then the values of all the heads at a position, as the projections left them.
pub(super) type Unpacked<'a, 'r> = &'a (dyn Fn(usize) -> [&'r [f32]; 2] + Sync);

impl Kernels {
    /// Extends `past` to `len` positions.
    pub(crate) fn remember(
        &self,
        layer: &CausalAttention,
        past: &mut KeyValues,
        len: usize,
        unpacked: Unpacked,
    ) {
        let new = past.len..len;
        past.len = len;
        past.d_head = layer.d_head;
        past.heads.resize(layer.kv_heads, Vec::new());
        let heads_in_a_task = TASK_VALUES / (new.len() * layer.d_head).max(1) + 1;
        past.heads.par_iter_mut().with_min_len(heads_in_a_task).enumerate().for_each_init(
            || self.scratch(),
            |prepared, (kv_head, pages)| {
                let empty =
                    std::iter::repeat_n(AlignedLine([0.0; LANES]), page_lines(layer.d_head));
                pages.resize_with(len.div_ceil(LANES), || empty.clone().collect());
                for (index, positions) in by_page(new.clone()) {
                    let page = bytemuck::cast_slice_mut(Arc::make_mut(&mut pages[index]));
                    self.backend.run(Pack { layer, kv_head, positions, unpacked, page, prepared });
                }
            },
        );
    }
}

/// Each page that some positions reach into, with those that lie in it.
#[inline(always)]
pub(super) fn by_page(positions: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let Range { start, end } = positions;
    let pages = start / LANES..if start < end { end.div_ceil(LANES) } else { 0 };
    pages.map(move |page| (page, start.max(page * LANES)..end.min((page + 1) * LANES)))
}

/// Writes some positions into their page. Earlier ones stay, and later ones become unspecified.
pub(super) struct Pack<'a, 'r> {
    pub layer: &'a CausalAttention<'a>,
    pub kv_head: usize,
    pub positions: Range<usize>,
    pub unpacked: Unpacked<'a, 'r>,
    pub page: &'a mut [Line],
    /// Scratch for the keys after their norm and rotation.
    pub prepared: &'a mut Matrix,
}

impl Job for Pack<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { layer, kv_head, positions, unpacked, page, prepared } = self;
        let columns = layer.columns(kv_head);
        let (keys, values) = page.split_at_mut(layer.d_head);
        let needs_preparing = layer.norms.is_some() || layer.rotary.is_some();
        prepared.reshape(LANES, layer.d_head);

        // The lanes after `positions` are masked later, so any values at all can fill them.
        let mut lanes = [&unpacked(positions.start)[0][columns.clone()]; LANES];
        for position in positions.clone() {
            let [key, value] = unpacked(position);
            let lane = position % LANES;
            lanes[lane] = read_head(key, &columns);
            if needs_preparing {
                let out = prepared.row_mut(lane);
                Prepare { layer, which: KEY, position, stored: lanes[lane], out }.run(simd);
            }
            let (lines, rest) = read_head(value, &columns).as_chunks();
            for (panel, line) in lines.iter().enumerate() {
                values[panel * LANES + lane] = *line;
            }
            if !rest.is_empty() {
                values[lines.len() * LANES + lane] = simd.load_part(rest, 0.0).line();
            }
        }
        if needs_preparing {
            lanes = std::array::from_fn(|lane| prepared.row(lane));
        }
        if positions.start.is_multiple_of(LANES) {
            return transpose_into(simd, Dtype::F32, &lanes.map(bytemuck::cast_slice), keys);
        }
        for lane in positions.map(|position| position % LANES) {
            keys.iter_mut().zip(lanes[lane]).for_each(|(line, &x)| line[lane] = x);
        }
    }
}

/// One head's columns of a row. It prefetches the next head's, which the same thread is likely to
/// read next: a head is too short for the CPU's own prefetcher to notice the pattern.
#[inline(always)]
pub(super) fn read_head<'a>(row: &'a [f32], columns: &Range<usize>) -> &'a [f32] {
    row[columns.end..].iter().take(columns.len()).step_by(LANES).for_each(|next| prefetch(next));
    &row[columns.clone()]
}

/// The pages that a task reads: those that were lent to it, and then its own.
#[derive(Clone, Copy)]
pub(super) struct Pages<'a> {
    pub d_head: usize,
    pub lent: &'a [Page],
    /// A row for each page from `first_own` on.
    pub own: &'a Matrix,
    pub first_own: usize,
}

impl<'a> Pages<'a> {
    #[inline(always)]
    fn get(&self, page: usize) -> &'a [Line] {
        match self.lent.get(page) {
            Some(lent) => bytemuck::cast_slice(lent),
            None => self.own.lines(page - self.first_own),
        }
    }

    #[inline(always)]
    pub fn keys(&self, page: usize) -> &'a [Line] {
        &self.get(page)[..self.d_head]
    }

    #[inline(always)]
    pub fn values(&self, page: usize) -> &'a [Line] {
        &self.get(page)[self.d_head..]
    }

    /// Asks for some lines of a lent page. A task's own are in the cache already.
    #[inline(always)]
    pub fn prefetch(&self, page: usize, lines: Range<usize>) {
        if let Some(lent) = self.lent.get(page) {
            lines.for_each(|line| prefetch(lent.as_ptr().wrapping_add(line)));
        }
    }
}

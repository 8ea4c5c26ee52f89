//! A run of the plain model beside a dump, a stage at a time and a few rows at a time.

use std::ops::Range;

use super::{
    Dump, Table,
    noise::{Noise, Rounding},
    plain::{self, Past},
    point::Point,
};
use crate::{Model, Result, SiteKind::*};

/// More rows than this make the products no faster, and no longer fit in a cache.
const MOST_ROWS: usize = 256;
/// The tables of the rows that are being computed take no more than this, over all the passes.
const MOST_BYTES: usize = 1 << 30;
/// The passes that run side by side.
pub(super) const PASSES: usize = 4;

pub(super) struct Pass<'a> {
    pub dump: &'a Dump,
    /// The dump's model, or one with a mistake in it.
    pub model: Model,
    /// Whether it goes on from the dump's values, where those are finite.
    pub follows: bool,
    /// A point from which it does not go on, though the dump has it.
    pub ignores: Option<Point>,
    /// Whether it makes the mistake of giving head `h` the key-value head `h % kv_heads`.
    pub groups_by_remainder: bool,
    /// The size and the seed of its noise.
    pub noise: Option<(Rounding, u64)>,
    /// The stream at each position, as far as it has come.
    pub stream: Table,
    pub past: Past,
}

impl<'a> Pass<'a> {
    /// A pass that follows the dump, over the first `len` positions.
    pub fn new(dump: &'a Dump, len: usize) -> Self {
        let (model, stream) = (dump.model.clone(), vec![Vec::new(); len]);
        let (ignores, groups_by_remainder, noise) = Default::default();
        let past = Past::new(&dump.tokens);
        Self { dump, model, follows: true, ignores, groups_by_remainder, noise, stream, past }
    }

    /// Takes up the stream from the dump, so as to go on at a stage that [`last_start`] gave.
    pub fn start_at(&mut self, stage: usize) {
        if let Some(point) = whole_input(self.dump, stage) {
            let rows =
                (0..self.stream.len()).map(|position| self.dump.tables[&point].row(position));
            self.stream = self.visit(point, 0, rows.collect(), &mut |_, _, _| {});
        }
    }

    /// Takes the next rows through a stage. `watch` gets each table as it was computed, with the
    /// position of its first row.
    pub fn run(
        &mut self,
        stage: usize,
        rows: Range<usize>,
        mut watch: impl FnMut(Point, usize, &Table),
    ) {
        let (model, first) = (&self.model, rows.start);
        let mut past = std::mem::take(&mut self.past);
        let stream = self.stream[rows.clone()].to_vec();
        let visit = &mut |point, table| self.visit(point, first, table, &mut watch);
        let stream = match stage.checked_sub(1) {
            None => plain::embed(model, rows.clone(), &mut past, visit),
            Some(layer) if layer < model.dims().layers => {
                plain::layer(model, layer, first, stream, &mut past, visit)
            }
            Some(_) => {
                let points = [Final.at(0).into(), Point::FinalNormed, Point::Logits];
                let mut given = points.iter().filter_map(|point| self.dump.tables.get(point));
                if given.any(|given| given.positions.start < rows.end) {
                    plain::unembed(model, stream, visit);
                }
                self.past = past;
                return;
            }
        };
        self.stream.splice(rows, stream);
        self.past = past;
    }

    fn visit(
        &self,
        point: Point,
        first: usize,
        mut table: Table,
        watch: &mut dyn FnMut(Point, usize, &Table),
    ) -> Table {
        let given = self.dump.tables.get(&point).filter(|_| self.ignores != Some(point));
        let is_gated = |layer| self.model.has_site(Ungated.at(layer));
        let output = if point.layer().is_some_and(is_gated) { Ungated } else { Z };
        if point.kind().is_some_and(|kind| kind.has_keys() || kind == output) {
            self.regroup(point, &mut table, false);
        }
        let stored = given.map(|given| given.format());
        let noise = (self.noise).map(|(rounding, seed)| Noise {
            model: &self.model,
            rounding,
            point,
            stored,
            seed,
        });
        if let Some(noise) = &noise {
            (first..).zip(&mut table).for_each(|(position, row)| noise.compute(position, row));
        }
        watch(point, first, &table);
        if point == Point::Logits {
            return table;
        }
        for (position, row) in (first..).zip(&mut table) {
            if let Some(given) = given.filter(|g| self.follows && g.positions.contains(&position)) {
                for (value, given) in row.iter_mut().zip(given.row(position)) {
                    *value = if given.is_finite() { given } else { *value };
                }
            }
            noise.iter().for_each(|noise| noise.consume(position, row));
        }
        if matches!((point, point.kind()), (Point::RotatedQ(_), _) | (_, Some(Scores | Pattern))) {
            self.regroup(point, &mut table, true);
        }
        table
    }

    /// Moves each head to a place where it meets the key-value head of the mistake, or back.
    fn regroup(&self, point: Point, table: &mut Table, there: bool) {
        let crate::Dims { heads, kv_heads, .. } = point.dims(&self.model);
        let stride = if there { kv_heads } else { heads / kv_heads };
        for row in table.iter_mut().filter(|_| self.groups_by_remainder) {
            let by_head = Vec::from_iter(row.chunks(row.len() / heads));
            let order = (0..stride).flat_map(|first| (first..heads).step_by(stride));
            *row = order.flat_map(|head| by_head[head]).copied().collect();
        }
    }
}

/// The point at which the dump has a stage's input at every position, if it does.
fn whole_input(dump: &Dump, stage: usize) -> Option<Point> {
    let layer = stage.checked_sub(1)?;
    let names = [Some(dump.model.stream(layer)), layer.checked_sub(1).map(|l| ResidPost.at(l))];
    names.into_iter().flatten().map(Point::from).find(|&point| dump.has_whole(point))
}

/// The last stage from which a pass that follows the dump can start, and still compute a point.
pub(super) fn last_start(dump: &Dump, point: Point) -> usize {
    let stages = 0..=point.stage(&dump.model) - usize::from(point.is_input_of_stage());
    // Per-layer embeddings need the first stage, and shared keys and values the layer that lends them.
    let blocks = dump.model.blocks().iter().take(*stages.end());
    let latest =
        blocks.filter_map(|it| it.ple.as_ref().map(|_| 0).or(Some(it.attention.lender? + 1)));
    let latest = latest.min().unwrap_or(usize::MAX);
    stages.rev().find(|&stage| stage <= latest && whole_input(dump, stage).is_some()).unwrap_or(0)
}

/// The bytes that verifying `len` tokens takes whatever the cut, and those for each row of a part.
pub(super) fn footprint(model: &Model, len: usize) -> (usize, usize) {
    let dims = model.dims();
    // Two layers may lend their keys and values, and the embeddings may be read again.
    let is_lending = model.sites_of(K).count() < dims.layers;
    let streams = if dims.d_ple > 0 { 2 } else { 1 };
    let kept = len * (streams * dims.d_model + if is_lending { 6 } else { 2 } * K.width(dims, len));
    // The plain model passes through the older sites even where they are copies.
    let is_newer = |kind: crate::SiteKind| kind as usize > Routing as usize;
    let kinds =
        crate::SiteKind::all().filter(|&it| !is_newer(it) || model.sites_of(it).count() > 0);
    let in_layer = kinds.clone().map(|kind| kind.width(dims, len)).sum::<usize>();
    // A pass holds the tables of a stage, and some of them twice.
    let bytes = |values: usize| values.saturating_mul(PASSES * size_of::<f64>());
    // What is known of each site at each position.
    let evidence = len * dims.layers * kinds.count() * 12 * size_of::<f64>();
    (bytes(kept) + evidence, bytes(2 * in_layer.max(dims.vocab)))
}

/// How many rows are computed together.
pub(super) fn rows_in_part(model: &Model, len: usize) -> Result<usize> {
    let (fixed, per_row) = footprint(model, len);
    model.check_memory(format_args!("verifying {len} tokens"), fixed.saturating_add(per_row))?;
    let room = model.free_memory().saturating_sub(fixed).min(MOST_BYTES);
    Ok((room / per_row).clamp(1, MOST_ROWS))
}

/// The positions up to `len`, in parts of at most `rows`.
pub(super) fn parts(len: usize, rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(rows).map(move |first| first..len.min(first + rows))
}

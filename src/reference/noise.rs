//! Random errors as large as the rounding of a sound implementation.
//!
//! Worst-case bounds grow by a large factor with each step, and would excuse any fault. Running the
//! plain model under this noise shows instead what rounding does to these weights and this prompt.
//! Each error has a fixed size and a random sign, so that no draw is small by chance.

use std::hash::{DefaultHasher, Hash, Hasher};

use rand_pcg::{
    Pcg64Mcg,
    rand_core::{RngCore, SeedableRng},
};

use super::{
    Dump,
    point::Point,
    precision::{Format, Precision},
    step::{Step, is_weighted_sum},
};
use crate::{
    Model, Site,
    SiteKind::*,
    model::{Linear, Qkv},
};

/// The size of one rounding's error, in units of its largest. The root mean square is 0.42.
const TYPICAL: f64 = 0.6;
/// The same for rounding to whole steps, in steps. The root mean square is 0.29.
const TYPICAL_OF_STEP: f64 = 0.3;
/// Half the step of `f16`'s subnormals.
const LEAST_F16: f64 = 3e-8;

/// What an implementation is allowed to round.
#[derive(Clone, Copy)]
pub(super) struct Rounding {
    precision: Precision,
    /// Whether its norms are as precise as its stream, though its products are not.
    has_fine_norms: bool,
}

impl Rounding {
    /// Norms that were rounded for the products would show it in their values. Their gains may have
    /// been rounded too, unless they need no rounding.
    pub fn of(dump: &Dump, precision: Precision) -> Self {
        let is_rounded = |x: &f64| precision.products.holds(*x);
        let norms = dump.tables.iter().filter(|(point, _)| point.is_normed());
        let mut last_rows = norms.map(|(_, given)| given.row(given.positions.end - 1)).peekable();
        let has_fine_norms = last_rows.peek().is_some()
            && last_rows.all(|row| !row.iter().all(is_rounded))
            && dump.model.final_norm().gain.iter().all(|&gain| is_rounded(&gain.into()));
        Self { precision, has_fine_norms }
    }

    /// How far a sound implementation may scale every position of a step alike, which no mean can
    /// remove: its constants and weights are rounded once, and TF32 rounds towards zero.
    pub fn bias(&self, model: &Model, step: &Step) -> f64 {
        let Precision { products, stream, .. } = self.precision;
        let mut layers = model.blocks().iter().flat_map(|block| block.projections());
        let is_biased = matches!(products, Format::F16 | Format::Q8)
            || layers.next().is_some_and(|(_, linear)| is_rounded(linear, products));
        let of_products = if is_biased && !(self.has_fine_norms && step.is_only_a_norm()) {
            products.unit().max(2.0 * Format::F16.unit())
        } else {
            0.0
        };
        8.0 * Format::F32.unit() + stream.unit() + of_products
    }
}

/// The rounding at one point of a run.
pub(super) struct Noise<'a> {
    pub model: &'a Model,
    pub rounding: Rounding,
    pub point: Point,
    /// The format in which the dump holds this point, if it does.
    pub stored: Option<Format>,
    pub seed: u64,
}

impl Noise<'_> {
    /// Whether the point is keys or values as an implementation's cache holds them.
    fn is_cached(&self) -> bool {
        let are_values = |site: Site| {
            self.model.has_site(Pattern.at(site.layer))
                && site == self.model.attended(site.layer, Qkv::Value)
        };
        matches!(self.point, Point::RotatedK(_)) || self.point.site().is_some_and(are_values)
    }

    /// The format in which an implementation may hold the point.
    fn format(&self) -> Format {
        let Precision { products, cache, stream } = self.rounding.precision;
        let float = |format| if format == Format::Q8 { Format::F16 } else { format };
        match (self.point, self.point.kind()) {
            _ if self.is_cached() => float(products).max(float(cache)).max(stream),
            (point, kind) if point.is_stream() || matches!(kind, Some(MlpIn | PleIn)) => stream,
            (point, _) if point.is_normed() && self.rounding.has_fine_norms => stream,
            _ => float(products).max(stream),
        }
    }

    /// Adds the error of computing a row: its sums' roundings, which add up as a random walk, and
    /// those of its result.
    pub fn compute(&self, position: usize, row: &mut [f64]) {
        let dims = self.point.dims(self.model);
        let has = |kind: crate::SiteKind| {
            self.point.layer().is_some_and(|layer| self.model.has_site(kind.at(layer)))
        };
        let is_weighted_sum = self.point.site().is_some_and(|it| is_weighted_sum(self.model, it));
        let (terms, roundings) = match self.point.kind() {
            None if matches!(self.point, Point::Logits | Point::RouterLogits(_)) => {
                (dims.d_model, 2)
            }
            Some(Q | K | V | AttnGate | Decay | Strength) => (dims.d_model, 2),
            Some(MlpPre | MlpLinear | PleEmbed | PlePre) => (dims.d_model, 2),
            Some(_) if is_weighted_sum => (position + 1, 1),
            // A recurrence convolves, activates and normalises its inputs, and sums over keys and positions.
            Some(Ungated) => (position + 1 + 2 * dims.d_head, 4),
            Some(Z | PlePost | PleOut) => (16, 2),
            Some(PleRaw) => (dims.d_ple, 2),
            Some(AttnRaw) => (dims.heads * dims.d_head, 2),
            Some(MlpRaw | MlpParts) => (dims.d_mlp, 2),
            // An exponential, a division and the like: a few roundings each.
            Some(Pattern | MlpPost | Routing) => (16, 2),
            None | Some(AttnNormed | MlpNormed | AttnUnit | MlpUnit) => (16, 1),
            Some(AttnResult) if self.stored.is_some() => (dims.d_head, 1),
            Some(AttnOut) if has(AttnRaw) => (16, 2),
            Some(MlpOut) if has(MlpRaw) => (16, 2),
            Some(kind @ (QNormed | KNormed | VNormed)) if has(kind) => (16, 2),
            Some(Scores | Embed) => (0, 2),
            Some(PosEmbed | ResidMid | ResidLate | ResidPost) => (0, 1),
            Some(ResidPre) if self.point.layer() == Some(0) => (0, 1),
            // The others are copies.
            Some(_) if self.stored.is_some() => (0, 1),
            Some(_) => return,
        };
        let mut walk = Format::F32.unit() * (terms as f64).sqrt() / 2.0;
        if is_weighted_sum && self.rounding.precision.cache == Format::F16 {
            // llama.cpp's fused attention keeps its running sum in the cache's type.
            walk += Format::F16.unit() * (terms as f64).sqrt() / 8.0;
        }
        let format = self.format().max(self.stored.unwrap_or_default());
        let relative = walk + TYPICAL * format.unit() * f64::from(roundings).sqrt();
        let typical = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64).sqrt();
        let least = if format == Format::F16 { LEAST_F16 } else { 0.0 };
        let absolute = least + if typical.is_finite() { walk * typical } else { 0.0 };
        self.shake(position, 0, row, |x| absolute + relative * x.abs());
    }

    /// Adds the errors that the next step makes as it reads a row.
    pub fn consume(&self, position: usize, row: &mut [f64]) {
        let Precision { products, cache, .. } = self.rounding.precision;
        let (dims, weights) = (self.point.dims(self.model), readers(self.model, self.point));
        // The dump may have rounded what the implementation went on from.
        let coarser = self.stored.filter(|&stored| stored > self.format());
        let mut always = coarser.map_or(0.0, |stored| TYPICAL * stored.unit());
        let mut rounded_to = Format::F32;
        match (self.point, self.point.kind()) {
            _ if !weights.is_empty() => {
                // An error in a weight, or in a partial sum, does what one in its input does.
                always += Format::F32.unit() * (row.len() as f64).sqrt() / 2.0;
                let is_routed = self.point.kind() == Some(MlpNormed) && dims.experts > 0;
                if is_routed || weights.iter().any(|linear| is_rounded(linear, products)) {
                    always += TYPICAL * products.unit();
                }
                rounded_to = products;
            }
            (_, Some(QNormed | KNormed)) => {
                // A head's norm, and the sines and cosines. An angle's error grows with the position.
                always += self.format().unit() + Format::F32.unit() * position as f64;
            }
            (point, _) if self.is_cached() || matches!(point, Point::RotatedQ(_)) => {
                always += Format::F32.unit() * (dims.d_head as f64).sqrt();
                rounded_to = if cache == Format::Q8 { cache } else { cache.max(self.format()) };
            }
            // An activation function may be looked up in a table of halves.
            (_, Some(Pattern | MlpPre | PlePre)) => rounded_to = self.format(),
            // A recurrence rounds each of these a few times before it reads them.
            (_, Some(Q | K | V | Decay | Strength)) if dims.delta_keys.is_some() => {
                always +=
                    2.0 * self.format().unit() + Format::F32.unit() * (dims.d_head as f64).sqrt();
            }
            _ if always == 0.0 => return,
            _ => {}
        }
        if rounded_to == Format::Q8 {
            let blocks = weights.iter().map(|linear| linear.shape.dtype.block_len());
            for (index, block) in row.chunks_mut(blocks.fold(32, usize::max)).enumerate() {
                let step = block.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0;
                self.shake(position, 1 + index, block, |x| {
                    TYPICAL_OF_STEP * step + always * x.abs()
                });
            }
        } else {
            let rounding = |x| if rounded_to.holds(x) { 0.0 } else { TYPICAL * rounded_to.unit() };
            self.shake(position, 1, row, |x| (always + rounding(x)) * x.abs());
        }
    }

    /// Moves each value up or down by `size` of it. Masked scores and exact zeros stay. The signs
    /// depend only on where the values lie, so that the cut of a prompt into parts changes nothing.
    fn shake(&self, position: usize, turn: usize, row: &mut [f64], size: impl Fn(f64) -> f64) {
        let mut place = DefaultHasher::new();
        (self.seed, self.point, position, turn).hash(&mut place);
        let mut random = Pcg64Mcg::seed_from_u64(place.finish());
        for values in row.chunks_mut(u64::BITS as usize) {
            let signs = random.next_u64();
            for (index, x) in values.iter_mut().enumerate() {
                let moved = *x + size(*x).copysign(f64::from_bits(signs << index));
                *x = if *x != 0.0 && x.is_finite() { moved } else { *x };
            }
        }
    }
}

/// Whether weights have to be rounded for products in a format.
fn is_rounded(weights: &Linear, products: Format) -> bool {
    let stored = Format::of(weights.shape.dtype);
    products != Format::F32
        && stored != products
        && (stored, products) != (Format::Bf16, Format::F16)
}

/// The weights that a point is multiplied by. The first expert stands for them all.
pub(super) fn readers(model: &Model, point: Point) -> Vec<&Linear> {
    let Some(site) = point.site().filter(|site| site.layer().is_some()) else {
        return Vec::from_iter((point == Point::FinalNormed).then(|| model.unembedding()));
    };
    let block = &model.blocks()[site.layer];
    match (site.kind, block.mlp().map(|mlp| &mlp.network.parts()[0])) {
        (AttnNormed, _) => block.attention.readers().map(|reader| reader.projection).collect(),
        (PleIn, _) => vec![block.matrix(PlePre, 0)],
        (PlePost, _) => vec![block.matrix(PleRaw, 0)],
        (Z, _) => vec![&block.attention.output],
        (MlpNormed, Some(mlp)) => [&mlp.input].into_iter().chain(&mlp.linear).collect(),
        (MlpPost, Some(mlp)) => vec![&mlp.output],
        _ => Vec::new(),
    }
}

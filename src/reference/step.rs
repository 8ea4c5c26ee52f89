//! What lies between a point of a dump and the points before it.

use std::collections::HashSet;

use super::{Dump, point::Point};
use crate::{
    Model, Site,
    SiteKind::{self, *},
    model::{Linear, Qkv},
};

/// The points that are computed on the way to one point, from what the dump has.
pub(super) struct Step(HashSet<Point>);

impl Step {
    pub fn to(dump: &Dump, point: Point) -> Self {
        let (mut points, mut open) = (HashSet::from([point]), vec![point]);
        while let Some(point) = open.pop() {
            for input in inputs(&dump.model, point) {
                if !dump.has_whole(input) && points.insert(input) {
                    open.push(input);
                }
            }
        }
        Self(points)
    }

    pub fn contains(&self, point: impl Into<Point>) -> bool {
        self.0.contains(&point.into())
    }

    pub fn is_only_a_norm(&self) -> bool {
        let is_copy = |point: &Point| matches!(point.kind(), Some(ResidPre | MlpIn | Final));
        self.0.iter().all(|point| point.is_normed() || is_copy(point))
    }

    /// The layers of which it has more than the stream.
    pub fn layers(&self) -> Vec<usize> {
        let within = self.0.iter().filter(|point| !point.is_stream());
        let mut layers = Vec::from_iter(within.filter_map(|point| point.layer()));
        layers.sort_unstable();
        layers.dedup();
        layers
    }

    /// Its operations in order, with the names of their weights.
    pub fn operations(&self, model: &Model) -> Vec<String> {
        let layers = self.layers();
        let mut all = Vec::new();
        for point in Point::all(model).into_iter().filter(|&point| self.contains(point)) {
            all.extend(match layers[..] {
                [first, .., last] if point.layer().is_some() => {
                    Some(format!("layers {first} to {last}"))
                }
                _ => operation(model, point),
            });
        }
        all.dedup();
        all
    }
}

fn inputs(model: &Model, point: Point) -> Vec<Point> {
    let site = match point {
        Point::Logits => return vec![Point::FinalNormed],
        Point::FinalNormed => return vec![Final.at(0).into()],
        Point::RotatedQ(layer) => return vec![QNormed.at(layer).into()],
        Point::RotatedK(layer) => return vec![KNormed.at(layer).into()],
        Point::RouterLogits(layer) => return vec![MlpNormed.at(layer).into()],
        Point::Site(site) => site,
    };
    let layer = site.canonical(model.dims()).layer;
    match site.kind {
        Embed | PosEmbed => Vec::new(),
        ResidPre | Final if layer > 0 => vec![ResidPost.at(layer - 1).into()],
        ResidPre | Final => vec![Embed.at(0).into(), PosEmbed.at(0).into()],
        PleEmbed => vec![Embed.at(0).into()],
        Scores => {
            vec![Point::RotatedQ(layer), Point::RotatedK(model.attended(layer, Qkv::Key).layer)]
        }
        kind if is_weighted_sum(model, kind.at(layer)) => {
            vec![Pattern.at(layer).into(), model.attended(layer, Qkv::Value).into()]
        }
        AttnRaw => vec![AttnResult.at(layer).into()],
        kind => {
            let inputs = model.blocks()[site.layer].inputs(kind);
            let kinds = SiteKind::all().filter(|&input| inputs.contains(input));
            kinds.map(|input| input.at(site.layer).into()).collect()
        }
    }
}

/// Whether a site is the sum of values under a pattern.
pub(super) fn is_weighted_sum(model: &Model, site: Site) -> bool {
    let has = |kind: SiteKind| model.has_site(kind.at(site.layer));
    has(Pattern) && site.kind == if has(Ungated) { Ungated } else { Z }
}

/// What is done to compute a point from its inputs, unless it is a copy.
fn operation(model: &Model, point: Point) -> Option<String> {
    let product = |linear: &Linear| {
        let bias = if linear.bias.is_some() { " and its bias" } else { "" };
        Some(format!("the product with {}{bias}", linear.name))
    };
    let Some(layer) = point.layer() else {
        return match (point, point.kind()) {
            (Point::Logits, _) => product(model.unembedding()),
            (Point::FinalNormed, _) => Some("the final norm".into()),
            (_, Some(Embed)) => Some(format!("the rows of {}", model.embedding().name)),
            (_, Some(PosEmbed)) => {
                Some(format!("the rows of {}", model.position_embedding()?.name))
            }
            _ => None,
        };
    };
    let block = &model.blocks()[layer];
    let (attention, dense) = (block.attention(), block.mlp().and_then(|mlp| mlp.network.dense()));
    let if_it_has = |kind: SiteKind, words| model.has_site(kind.at(layer)).then_some(words);
    let words = match point.kind() {
        None => match (attention.head_norm(Qkv::Query), attention.is_rotary()) {
            (Some(_), true) => "each head's norm and the rotation",
            (Some(_), false) => "each head's norm",
            (None, is_rotary) => is_rotary.then_some("the rotation")?,
        },
        Some(kind @ (Q | K | V | AttnGate | Decay | Strength | PlePre | PleRaw)) => {
            return product(block.matrix(kind, 0));
        }
        Some(AttnResult) => return product(attention.output()),
        Some(MlpPre | MlpLinear) if dense.is_none() => "the products into the experts",
        Some(MlpRaw) if block.lacks(MlpParts).is_none() => "the norms after the experts",
        Some(MlpOut | MlpRaw | MlpParts) if dense.is_none() => "the products out of the experts",
        Some(MlpPre) => return product(&dense?.input),
        Some(MlpLinear) => return product(dense?.linear.as_ref()?),
        Some(MlpRaw) => return product(&dense?.output),
        Some(MlpOut) if block.lacks(MlpRaw).is_some() => return product(&dense?.output),
        Some(MlpOut) => "the norm after the MLP",
        Some(AttnUnit | AttnNormed) => if_it_has(AttnUnit, "the norm before attention")?,
        Some(MlpUnit | MlpNormed) => if_it_has(MlpUnit, "the norm before the MLP")?,
        Some(AttnOut) => if_it_has(AttnRaw, "the norm after attention")?,
        Some(QNormed | KNormed) => "the norm across heads",
        Some(Scores) => "the scores and their mask",
        Some(Pattern) => "the softmax",
        Some(kind) if is_weighted_sum(model, kind.at(layer)) => "the weighted sum of values",
        Some(Ungated) => "the convolution and the recurrence",
        Some(Z) => "the heads' gate",
        Some(VNormed) => "each value's norm",
        Some(PleEmbed) => "the per-layer embedding",
        Some(PlePost) => "the per-layer embedding's gate",
        Some(PleOut) => "the norm after the per-layer embedding",
        Some(Routing) => "the choice of experts",
        Some(MlpPost) => {
            if_it_has(MlpLinear, "the activation and the gate").unwrap_or("the activation")
        }
        Some(ResidMid | ResidLate | ResidPost) => "the addition to the stream",
        Some(_) => return None,
    };
    Some(words.into())
}

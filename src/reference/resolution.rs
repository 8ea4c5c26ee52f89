//! How small a fault a dump could show, and what would make that smaller.

use super::{Dump, evidence::median, measure::Measurement, point::Point};
use crate::SiteKind::*;

/// A dump in which a larger fault than this could hide is inconclusive.
pub(super) const COARSEST: f64 = 0.15;

/// The smallest fault that would show in every step, as a part of the values that it changes; and,
/// if a pass would mean too little, what to add.
pub(super) fn of(measured: &Measurement) -> (f64, Option<String>) {
    let (dump, model) = (measured.dump, &measured.dump.model);
    let order = Point::all(model);
    let own = |point: Point| measured.evidence.get(&point).map(|evidence| evidence.resolution());
    let size = |point: Point| Some(median(measured.sizes.get(&point)?.iter().copied()));

    // The coarsest so far, with the point whose step it is, and the point at which it would show.
    let mut coarsest = (0.0, Point::Logits, Point::Logits);
    for (index, &point) in order.iter().enumerate().filter(|(_, point)| dump.covers(**point)) {
        let raw = match point.kind() {
            Some(AttnOut) => Some(AttnRaw),
            Some(MlpOut) => Some(MlpRaw),
            _ => None,
        };
        let found = match (own(point), raw.zip(point.layer())) {
            (Some(resolution), _) => (resolution, point, point),
            (None, Some((raw, layer))) if own(raw.at(layer).into()).is_none() => {
                // What a sublayer adds next shows as a part of the stream, which is often much larger.
                let sees_stream = |later: &&Point| later.is_stream() || later.layer().is_none();
                let mut later = order[index..].iter().filter(sees_stream);
                let Some((&later, resolution)) =
                    later.find_map(|later| Some((later, own(*later)?)))
                else {
                    return (f64::INFINITY, Some(unchecked(dump, point)));
                };
                let is_output = matches!(later.kind(), Some(ResidMid | ResidPost));
                let last =
                    later.layer().map_or(model.dims().layers, |at| at + usize::from(is_output));
                let stream = size(ResidPost.at(last.saturating_sub(1)).into());
                let term = size(point).filter(|&term| term > 0.0);
                (
                    stream.zip(term).map_or(0.0, |(stream, term)| resolution * stream / term),
                    point,
                    later,
                )
            }
            (None, _) if point == Point::Logits => {
                return (f64::INFINITY, Some(unchecked(dump, point)));
            }
            (None, _) => continue,
        };
        if found.0 > coarsest.0 {
            coarsest = found;
        }
    }

    let (resolution, point, shown_at) = coarsest;
    let advice = if point != shown_at {
        format!("Add {point} and its like in each layer, which show only through {shown_at} now")
    } else {
        format!("Add tokens or the sites before {point}, or compute in a higher precision")
    };
    (resolution, (resolution > COARSEST).then_some(advice))
}

fn unchecked(dump: &Dump, point: Point) -> String {
    match point {
        _ if dump.tables.contains_key(&point) => {
            format!("Check the last position too, because {point} has no other")
        }
        Point::Logits => "Add the logits, of which the last row will do".into(),
        _ if dump.layers.is_some() => format!("Add {point}, or the stream after it"),
        _ => format!(
            "Add {point}, or the stream after it, or name the layers that are to be checked"
        ),
    }
}

//! One named part of a result.

use std::io::Write;

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Figures, Values};

/// What writes a [`Field::Streamed`].
pub type JsonWriter = Box<dyn Fn(&mut dyn Write) -> serde_json::Result<()> + Send + Sync>;

/// The value of one key of a result's JSON. Large ones stay numbers until they are written, so that a
/// program can take them as arrays.
#[non_exhaustive]
pub enum Field {
    /// Any JSON.
    Json(Box<RawValue>),
    /// A shape, and a value for each cell in row-major order. In JSON they are nested lists.
    Cells(Vec<usize>, Values),
    /// The same for activations or logits.
    Floats(Vec<usize>, Vec<f32>),
    /// JSON that would be too large to hold, and is made as it is written.
    Streamed(JsonWriter),
}

impl Field {
    /// Anything as JSON. What cannot be that, as a map whose keys are lists, is `null`.
    pub fn json(value: impl Serialize) -> Self {
        Self::Json(serde_json::value::to_raw_value(&value).unwrap_or_default())
    }

    /// One value of some figures, if they have it.
    pub fn of(figures: &Figures, name: &str) -> Option<Self> {
        Some(Self::Cells(figures.shape(), figures.get(name)?.clone()))
    }

    /// Writes it as JSON, with `null` for what is not finite.
    ///
    /// # Errors
    /// If `out` fails.
    pub fn write(&self, out: &mut dyn Write) -> serde_json::Result<()> {
        use serde_json::to_writer;
        match self {
            Self::Json(json) => to_writer(out, json),
            Self::Cells(shape, Values::Integers(cells)) => to_writer(out, &Nested(shape, cells)),
            Self::Cells(shape, Values::Numbers(cells)) => to_writer(out, &Nested(shape, cells)),
            Self::Cells(shape, Values::Flags(cells)) => to_writer(out, &Nested(shape, cells)),
            Self::Cells(shape, Values::Text(cells)) => to_writer(out, &Nested(shape, cells)),
            Self::Floats(shape, cells) => to_writer(out, &Nested(shape, cells)),
            Self::Streamed(write) => write(out),
        }
    }
}

/// A shape and its cells, which serialize as lists nested by axis.
struct Nested<'a, T>(&'a [usize], &'a [T]);

impl<T: Serialize> Serialize for Nested<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(shape, cells) = *self;
        let Some((&len, inner)) = shape.split_first() else {
            return cells.first().serialize(serializer);
        };
        let stride = cells.len().checked_div(len).unwrap_or(0);
        serializer
            .collect_seq((0..len).map(|index| Nested(inner, &cells[index * stride..][..stride])))
    }
}

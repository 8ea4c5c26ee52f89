//! One table of a dump, left where it lies and as it is stored.

use std::ops::Range;

use super::{point::Point, precision::Format};
use crate::{
    Model, Result, checkpoint::formats::Stored, error::ensure, kernels::Dtype, model::Bytes,
};

#[derive(Clone)]
pub(super) struct Given {
    bytes: Bytes,
    /// `None` stands for `f64`.
    dtype: Option<Dtype>,
    /// The positions that it has: all of them, or the last.
    pub positions: Range<usize>,
    width: usize,
    /// The zeros that follow each row, in a layer with fewer neurons than the widest has.
    padding: usize,
    /// The number of heads if they are the outermost axis, and otherwise 1.
    planes: usize,
}

impl Given {
    /// `f32` values, a row for each position or only the last one's.
    pub fn of_floats(model: &Model, len: usize, point: Point, bytes: Bytes) -> Result<Self> {
        let (count, width) = (bytes.range.len() / size_of::<f32>(), point.width(model, len));
        ensure!(
            count == len * width || count == width,
            "{point} needs {len} rows of {width} values, or the last of them, not {count} values"
        );
        let positions = len - count / width..len;
        Ok(Self { bytes, dtype: Some(Dtype::F32), positions, width, padding: 0, planes: 1 })
    }

    pub fn of_tensor(model: &Model, len: usize, point: Point, tensor: &Stored) -> Result<Self> {
        let (whole, heads) = (point.width(model, len), point.heads(model).unwrap_or(1));
        let neurons = point.site().filter(|site| site.kind.has_neurons()).and_then(|site| {
            let network = &model.blocks()[site.layer].mlp()?.network;
            Some(network.neurons_of(network.parts().len() - 1).end)
        });
        let width = neurons.filter(|own| tensor.shape.last() == Some(own)).unwrap_or(whole);
        // A batch of one, and an only head, may or may not have an axis.
        let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&n| n != 1));
        let is = |shape: &[usize]| squeezed(&tensor.shape) == squeezed(shape);
        let has_rows = |rows| is(&[rows, width]) || is(&[rows, heads, width / heads]);
        // PyTorch puts the heads first within attention. Elsewhere that shape is a mistake.
        let is_within = matches!(point, Point::RotatedQ(_) | Point::RotatedK(_))
            || point.kind().is_some_and(|kind| kind.has_keys());
        let by_head = is_within && is(&[heads, len, width / heads]);
        ensure!(
            has_rows(len) || has_rows(1) || by_head,
            "{} has the shape {:?}; for {len} tokens it should be {:?}",
            tensor.name,
            tensor.shape,
            point.heads(model).map_or(vec![len, width], |_| vec![len, heads, width / heads])
        );
        let is_double = tensor.dtype == safetensors::Dtype::F64;
        let dtype = if is_double { None } else { Some(tensor.float_type()?) };
        let first = if has_rows(len) || by_head { 0 } else { len - 1 };
        let (bytes, padding) = (tensor.bytes.clone(), whole - width);
        let stored = Self { bytes, dtype, positions: first..len, width, padding, planes: 1 };
        let swapped = Self { planes: heads, ..stored.clone() };
        // With as many heads as tokens both readings fit. In a pattern the mask shows which is meant.
        let on_later_keys = |given: &Self| {
            let of_query = |query| {
                let is_seen = |x: &&f64| **x != 0.0 && !is_masked(**x);
                let row = given.row(query);
                row.chunks(len).flat_map(|keys| &keys[query + 1..]).filter(is_seen).count()
            };
            (0..len).map(of_query).sum::<usize>()
        };
        let has_keys = point.kind().is_some_and(|kind| kind.has_keys());
        let is_stored = !by_head
            || has_rows(len) && (!has_keys || on_later_keys(&stored) < on_later_keys(&swapped));
        Ok(if is_stored { stored } else { swapped })
    }

    pub fn format(&self) -> Format {
        self.dtype.map_or(Format::F32, Format::of)
    }

    /// The format that the values had before they were saved, which is often as `f32`.
    pub fn apparent_format(&self) -> Format {
        let mut values = self.row(self.positions.end - 1);
        // Whole numbers, such as zeros and masks, are the same in every format.
        values.retain(|x| x.is_finite() && x.fract() != 0.0);
        let holds = |format: &Format| values.len() >= 4 && values.iter().all(|&x| format.holds(x));
        [Format::Bf16, Format::F16].into_iter().find(holds).unwrap_or(self.format())
    }

    /// Whether two tables have the same values where both have any, but for how they are stored.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let unit = self.format().max(other.format()).unit();
        let is_same = |(a, b): (f64, f64)| {
            a.total_cmp(&b).is_eq() || (a - b).abs() <= unit * a.abs().min(b.abs()).max(1e-4) * 2.0
        };
        let mut shared = self.positions.start.max(other.positions.start)..self.positions.end;
        shared.all(|position| self.row(position).into_iter().zip(other.row(position)).all(is_same))
    }

    /// The values at one of [`positions`](Self::positions).
    pub fn row(&self, position: usize) -> Vec<f64> {
        let (bytes, part) = (self.bytes.get(), self.width / self.planes);
        let mut row = Vec::with_capacity(self.width);
        for plane in 0..self.planes {
            let start = (plane * self.positions.len() + position - self.positions.start) * part;
            let indices = start..start + part;
            match self.dtype {
                None => {
                    row.extend(bytes.as_chunks().0[indices].iter().map(|&x| f64::from_le_bytes(x)))
                }
                Some(dtype) => row.extend(indices.map(|index| f64::from(dtype.get(bytes, index)))),
            }
        }
        row.resize(self.width + self.padding, 0.0);
        row
    }
}

impl std::fmt::Debug for Given {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} values at each of {:?}", self.width, self.positions)
    }
}

/// Whether a score is so low that it is a mask. Few implementations write minus infinity.
pub(super) fn is_masked(score: f64) -> bool {
    score <= -1e4
}

//! Attention on the caller's own slices.

use super::{layer::CausalAttention, pages::KeyValues, task::Sequences};
use crate::{
    Result,
    error::ensure,
    kernels::{
        Kernels, Matrix,
        matrix::{SharedMatrix, check_len, count_rows},
    },
};

impl Kernels {
    /// Sets `z` to each head's weighted sum of values, for one sequence.
    ///
    /// Each slice holds a row for each position, with the heads side by side. The keys and values go
    /// on from those in `past`, and are added to it. The queries are those of the last positions, so
    /// there may be fewer of them. `z` has their shape.
    ///
    /// # Errors
    /// If a length does not fit the layer, `past` is that of a layer of another shape, or the positions
    /// outrun the rotary embedding's context. `past` is then unchanged.
    pub fn attend(
        &self,
        layer: &CausalAttention,
        [queries, keys, values]: [&[f32]; 3],
        past: Option<&mut KeyValues>,
        z: &mut [f32],
    ) -> Result<()> {
        let [width, kv_width] = [layer.heads, layer.kv_heads].map(|heads| heads * layer.d_head);
        let rows = count_rows("the queries", queries, width)?;
        let first = past.as_ref().map_or(0, |past| past.len());
        let len = first + count_rows("the keys", keys, kv_width)?;
        check_len("the values", values, keys.len())?;
        check_len("z", z, queries.len())?;
        ensure!(rows <= len, "there are {rows} queries, and keys for only {len} positions");
        ensure!(
            past.as_ref().is_none_or(|past| past.fits(layer)),
            "the earlier keys and values are those of a layer of another shape"
        );
        if let (Some(rotary), Some(last)) = (layer.rotary, len.checked_sub(1)) {
            rotary.check_position(last)?;
        }

        let mut inputs =
            Slices { queries, width, first_query: len - rows, keys, values, kv_width, past: None };
        if let Some(past) = past {
            self.remember(layer, past, len, &|position| inputs.unpacked(0, position - first));
            inputs.past = Some(past);
        }
        let [mut scores, mut weights] = [(); 2].map(|()| Matrix::default());
        let no_copies = [(&mut scores, &[][..]), (&mut weights, &[])];
        self.attend_into(layer, &inputs, &SharedMatrix::over(z, width), no_copies);
        Ok(())
    }
}

struct Slices<'a> {
    queries: &'a [f32],
    width: usize,
    /// The position of the first query.
    first_query: usize,
    keys: &'a [f32],
    values: &'a [f32],
    kv_width: usize,
    /// If there is one, it has every position.
    past: Option<&'a KeyValues>,
}

impl Sequences for Slices<'_> {
    fn place(&self, row: usize) -> (usize, usize) {
        (0, self.first_query + row)
    }

    fn query(&self, row: usize) -> &[f32] {
        &self.queries[row * self.width..][..self.width]
    }

    fn packed(&self, _: usize) -> Option<(&KeyValues, usize)> {
        self.past.map(|past| (past, past.len().div_ceil(KeyValues::PAGE)))
    }

    fn unpacked(&self, _: usize, position: usize) -> [&[f32]; 2] {
        [self.keys, self.values].map(|rows| &rows[position * self.kv_width..][..self.kv_width])
    }
}

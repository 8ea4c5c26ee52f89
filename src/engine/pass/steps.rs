//! The steps of the forward pass that work a row at a time: embeddings, sums, norms and projections.
//!
//! Each has the same three parts: choose the rows to compute, compute them, and then intervene and
//! read.

use rayon::prelude::*;

use super::{plan::Slot, rows::Rows, state::Pass};
use crate::{
    Arithmetic, Site,
    SiteKind::{Embed, MlpIn, PosEmbed, ResidPre},
    engine::run::Receiver,
    kernels::{Epilogue, Norm},
    model::{Attention, Linear, Qkv},
};

impl<'p> Pass<'p> {
    /// The stream at the first layer's input.
    pub fn embed(&mut self) -> Rows<'p> {
        let model = self.model;
        let token_at = |tokens: &[u32], position: usize| tokens[position] as usize;
        let tokens =
            self.look_up(Embed.at(0), model.embedding(), model.embedding_scale() as f32, token_at);
        let positions = (model.position_embedding())
            .map(|table| self.look_up(PosEmbed.at(0), table, 1.0, |_, position| position));
        self.add(ResidPre.at(0), &tokens, positions.as_ref())
    }

    /// Rows of a table of embeddings, scaled. `index` picks one, given a prompt and a position in it.
    fn look_up(
        &mut self,
        site: Site,
        table: &Linear,
        scale: f32,
        index: fn(&[u32], usize) -> usize,
    ) -> Rows<'p> {
        let plan = self.plan;
        let differs_from_trace = |slot: usize| {
            let Slot { run, position } = plan.slots[slot];
            let traced = plan.runs[run].base().map_or(&[][..], |base| base.tokens());
            position >= traced.len()
                || index(traced, position) != index(plan.runs[run].tokens, position)
        };
        let mut out = self.rows_to_compute(site, differs_from_trace);
        out.matrix.for_each_row(|row, values| {
            let Slot { run, position } = plan.slots[out.slots[row]];
            let embedding = table.weights().column(index(plan.runs[run].tokens, position));
            values.iter_mut().zip(embedding).for_each(|(value, weight)| *value = weight * scale);
        });
        self.intervene_and_read(out)
    }

    /// The stream plus a term, if there is one.
    pub fn add(&mut self, site: Site, stream: &Rows, term: Option<&Rows>) -> Rows<'p> {
        let has_dirty_input =
            |slot| stream.dirty[slot] || term.is_some_and(|term| term.dirty[slot]);
        let mut out = self.rows_to_compute(site, has_dirty_input);
        out.matrix.for_each_row(|row, sums| {
            let slot = out.slots[row];
            let Some(term) = term else { return sums.copy_from_slice(stream.get(slot)) };
            for ((sum, a), b) in sums.iter_mut().zip(stream.get(slot)).zip(term.get(slot)) {
                *sum = a + b;
            }
        });
        self.intervene_and_read(out)
    }

    /// The input of attention or an MLP: a norm's output or, where the model has no norm, a copy of
    /// the stream. The first site lies inside the norm, before its gain.
    pub fn normalize_input(
        &mut self,
        [unit, site]: [Site; 2],
        norm: Option<&Norm>,
        input: &Rows,
    ) -> Rows<'p> {
        let Some(norm) = norm else { return self.add(site, input, None) };
        if self.plan.can_skip(unit, site) {
            return self.normalize(site, norm, input);
        }
        let unit = self.normalize(unit, &norm.without_gain(), input);
        let mut out = self.rows_to_compute(site, |slot| unit.dirty[slot]);
        out.matrix.for_each_row(|row, values| {
            // The norm's kernel ends with this very operation, so the bits are the same.
            for (index, (value, x)) in values.iter_mut().zip(unit.get(out.slots[row])).enumerate() {
                *value = x.mul_add(norm.gain[index], norm.bias[index]);
            }
        });
        self.intervene_and_read(out)
    }

    /// A norm's output. A model without that norm has no such step, and the input is handed on.
    pub fn normalize_if_any(
        &mut self,
        site: Site,
        norm: Option<&Norm>,
        input: Rows<'p>,
    ) -> Rows<'p> {
        match norm {
            Some(norm) => self.normalize(site, norm, &input),
            None => input,
        }
    }

    fn normalize(&mut self, site: Site, norm: &Norm, input: &Rows) -> Rows<'p> {
        let mut out = self.rows_to_compute(site, |slot| input.dirty[slot]);
        let input_of_row = |row: usize| input.get(out.slots[row]);
        self.kernels.normalize_rows(out.slots.len(), input_of_row, norm, &mut out.matrix);
        self.intervene_and_read(out)
    }

    /// A projection.
    pub fn project(&mut self, site: Site, linear: &Linear, input: &Rows) -> Rows<'p> {
        let mut out = self.rows_to_compute(site, |slot| input.dirty[slot]);
        self.multiply(linear, input, site, Epilogue::default(), &mut out);
        self.count_work(&out);
        self.intervene_and_read(out)
    }

    /// A layer's queries, keys and values. `stream` is what `normed` came from, for any head that
    /// has patched edges and therefore a stream of its own.
    pub fn project_to_heads(
        &mut self,
        layer: usize,
        attention: &Attention,
        normed: &Rows,
        stream: &Rows,
    ) -> [Rows<'p>; 3] {
        let mut qkv = Qkv::ALL
            .map(|input| self.rows_to_compute(input.kind().at(layer), |slot| normed.dirty[slot]));
        // With few rows, one product has too few tasks for the threads, so the three run together.
        qkv.par_iter_mut().zip(Qkv::ALL).for_each(|(out, input)| {
            self.multiply(attention.projection(input), normed, out.site, Epilogue::default(), out);
            self.edges.redo_patched_heads(attention, input, stream, out);
        });
        qkv.map(|out| {
            self.count_work(&out);
            self.intervene_and_read(out)
        })
    }

    /// The MLP's own copy of the stream, with its patched edges.
    pub fn hand_to_mlp(&mut self, layer: usize, stream: &Rows) -> Rows<'p> {
        let received = self.edges.receive(Receiver::Mlp(layer), MlpIn.at(layer), stream);
        self.intervene_and_read(received)
    }

    /// Where edges into the logits are patched, replaces what was read of the final stream.
    pub fn hand_to_unembedding(&mut self, stream: &Rows) {
        if self.edges.any_are_patched() {
            let received = self.edges.receive(Receiver::Logits, stream.site, stream);
            self.forget_reads(stream.site);
            self.read(&received);
        }
    }

    /// Fills the rows of `out` with a projection of the same slots of `input`, and applies the
    /// epilogue. `product` is the site that holds the projection itself, before the epilogue.
    pub fn multiply(
        &self,
        linear: &Linear,
        input: &Rows,
        product: Site,
        epilogue: Epilogue,
        out: &mut Rows,
    ) {
        if out.slots.is_empty() {
            return;
        }
        match self.arithmetic {
            Arithmetic::Int8 => self.multiply_change(linear, input, product, epilogue, out),
            Arithmetic::F32 => self.multiply_exactly(linear, input, epilogue, out),
        }
        self.redo_swapped(out, |other, out| {
            self.multiply_exactly(other.matrix(product.kind, 0), input, epilogue, out);
        });
    }

    fn multiply_exactly(&self, linear: &Linear, input: &Rows, epilogue: Epilogue, out: &mut Rows) {
        let epilogue = Epilogue { bias: linear.bias(), ..epilogue };
        let input_of_row = |row: usize| input.get(out.slots[row]);
        self.kernels.product(
            out.slots.len(),
            input_of_row,
            linear.weights(),
            epilogue,
            &mut out.matrix,
        );
    }
}

//! The steps of the forward pass that work a row at a time: embeddings, sums, norms and projections.
//!
//! Each has the same three parts: choose the rows to compute, compute them, and then intervene and
//! read.

use std::{collections::BTreeMap, f32::consts::FRAC_1_SQRT_2};

use rayon::prelude::*;

use super::{plan::Slot, rows::Rows, state::Pass};
use crate::{
    Arithmetic, Site,
    SiteKind::{self, Embed, PleEmbed, PosEmbed, ResidPre},
    engine::run::Receiver,
    kernels::{Activation, Epilogue, Norm},
    model::{Attention, Linear, PerLayerEmbedding, Reader},
};

impl<'p> Pass<'p> {
    /// The stream at the first layer's input, and the tokens' embeddings.
    pub fn embed(&mut self) -> (Rows<'p>, Rows<'p>) {
        let model = self.model;
        let token_at = |tokens: &[u32], position: usize| tokens[position] as usize;
        let tokens =
            self.look_up(Embed.at(0), model.embedding(), model.embedding_scale() as f32, token_at);
        let positions = (model.position_embedding())
            .map(|table| self.look_up(PosEmbed.at(0), table, 1.0, |_, position| position));
        (self.add(ResidPre.at(0), &tokens, positions.as_ref()), tokens)
    }

    /// A layer's own embedding of the tokens, given their usual one.
    pub fn embed_for_layer(
        &mut self,
        layer: usize,
        weights: &PerLayerEmbedding,
        embedding: &Rows,
    ) -> Rows<'p> {
        let plan = self.plan;
        let token_at = |Slot { run, position }| plan.runs[run].tokens[position];
        // An intervention may have made the usual embedding of another token what the trace has.
        let mut out = self.rows_to_compute(PleEmbed.at(layer), |slot| {
            let place = plan.slots[slot];
            let traced = plan.runs[place.run].base().and_then(|it| it.tokens().get(place.position));
            embedding.dirty[slot] || traced != Some(&token_at(place))
        });
        let of_row = |row: usize| embedding.get(out.slots[row]);
        let projected =
            self.kernels.affine(out.slots.len(), of_row, weights.from_embedding.weights(), None);
        let scale = (plan.dims.d_ple as f32).sqrt();
        out.matrix.for_each_row(|row, values| {
            self.kernels.normalize_parts(&weights.norm_of_embedding, projected.row(row), values);
            let own = weights.look_up(layer, token_at(plan.slots[out.slots[row]]));
            values.iter_mut().zip(own).for_each(|(x, own)| *x = (*x + own * scale) * FRAC_1_SQRT_2);
        });
        self.intervene_and_read(out)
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
        self.add_and_scale(site, stream, term, 1.0)
    }

    /// That sum times a factor. Only a layer with an MLP has one other than 1.
    pub fn add_and_scale(
        &mut self,
        site: Site,
        stream: &Rows,
        term: Option<&Rows>,
        factor: f32,
    ) -> Rows<'p> {
        let has_dirty_input =
            |slot| stream.dirty[slot] || term.is_some_and(|term| term.dirty[slot]);
        let mut out = self.rows_to_compute(site, has_dirty_input);
        out.matrix.for_each_row(|row, sums| {
            let slot = out.slots[row];
            let Some(term) = term else { return sums.copy_from_slice(stream.get(slot)) };
            for ((sum, a), b) in sums.iter_mut().zip(stream.get(slot)).zip(term.get(slot)) {
                *sum = (a + b) * factor;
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
        out.matrix.for_each_row(|row, values| {
            self.kernels.normalize_parts(norm, input.get(out.slots[row]), values);
        });
        self.intervene_and_read(out)
    }

    /// `activation(pre) ⊙ norm(other)`, as far as there are those two. The site is not finished yet.
    pub fn gate(
        &self,
        site: Site,
        activation: Activation,
        pre: &Rows,
        other: Option<&Rows>,
        norm: Option<&Norm>,
    ) -> Rows<'p> {
        let mut out = self.rows_to_compute(site, |slot| {
            pre.dirty[slot] || other.is_some_and(|other| other.dirty[slot])
        });
        out.matrix.for_each_row(|row, values| {
            let slot = out.slots[row];
            values.copy_from_slice(pre.get(slot));
            self.kernels.activate(activation, values);
            let Some(other) = other.map(|other| other.get(slot)) else { return };
            let other = self.kernels.parts_under(norm, other);
            values.iter_mut().zip(&*other).for_each(|(value, by)| *value *= by);
        });
        out
    }

    /// A projection.
    pub fn project(&mut self, site: Site, linear: &Linear, input: &Rows) -> Rows<'p> {
        let mut out = self.rows_to_compute(site, |slot| input.dirty[slot]);
        self.multiply(linear, input, site, Epilogue::default(), &mut out);
        self.count_work(&out);
        self.intervene_and_read(out)
    }

    /// A layer's queries, keys and values, and whatever else its heads read. `stream` is what `normed`
    /// came from, for any head that has patched edges and therefore a stream of its own.
    pub fn project_to_heads(
        &mut self,
        layer: usize,
        attention: &Attention,
        normed: &Rows,
        stream: &Rows,
    ) -> BTreeMap<SiteKind, Rows<'p>> {
        let rows_of =
            |kind: SiteKind| self.rows_to_compute(kind.at(layer), |slot| normed.dirty[slot]);
        let mut all = Vec::from_iter(attention.readers().map(|it| (it, rows_of(it.kind))));
        // With few rows, one product has too few tasks for the threads, so they run together.
        all.par_iter_mut().for_each(|(reader, out)| {
            self.multiply(reader.projection, normed, out.site, Epilogue::default(), out);
            self.edges.redo_patched_heads(attention, *reader, stream, out);
        });
        let finish = |(reader, out): (Reader, Rows<'p>)| {
            self.count_work(&out);
            (reader.kind, self.intervene_and_read(out))
        };
        all.into_iter().map(finish).collect()
    }

    /// A receiver's own copy of the stream, with its patched edges.
    pub fn hand_to(&mut self, receiver: Receiver, site: Site, stream: &Rows) -> Rows<'p> {
        let received = self.edges.receive(receiver, site, stream);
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

//! The forward pass in reverse. The rows of a batch form one tall matrix of gradients.

use std::ops::Range;

use rayon::prelude::*;

use super::{Found, TAPE, Wanted};
use crate::{
    Model, Site, SiteKind,
    SiteKind::*,
    engine::{
        Activations, Run,
        head::Head,
        metric::{Probe, slopes},
    },
    kernels::{Kernels, Matrix, Norm},
    model::{Block, Linear},
};

/// A run that has gone forward, with what it read on the way.
pub(super) struct Tape<'a> {
    pub run: &'a Run<'a>,
    pub tables: &'a [Activations],
    pub probe: &'a Probe,
    pub from: usize,
}

/// Goes back from the score to the input of layer `lowest`.
pub(super) fn backward(
    model: &Model,
    head: &mut Head,
    tapes: &[Tape],
    lowest: usize,
    wanted: Wanted,
) -> Vec<Found> {
    let (parts, kernels) = (&*model.parts, head.kernels.clone());
    let mut back = Back::new(model, &kernels, tapes, lowest, wanted);
    let mut stream = back.seed(head);
    back.settle(ResidPre.at(parts.dims.layers), &mut stream);

    for (layer, block) in parts.blocks.iter().enumerate().skip(lowest).rev() {
        let term = back.branch(MlpOut.at(layer), &stream);
        let mut neurons = back.through(&block.mlp_out, &term);
        back.settle(MlpPost.at(layer), &mut neurons);
        let mlp_input = back.mlp(layer, block, neurons);
        if !parts.parallel {
            stream.add(&mlp_input);
            back.settle(ResidMid.at(layer), &mut stream);
        }

        let term = back.branch(AttnOut.at(layer), &stream);
        let mut z = back.through(&block.attn_out, &term);
        back.settle(Z.at(layer), &mut z);
        let mut normed = Matrix::zeros(stream.rows(), stream.columns());
        for (which, mut grad) in back.attend(layer, block, &z).into_iter().enumerate() {
            back.settle([Q, K, V][which].at(layer), &mut grad);
            normed.add(&back.through(&block.qkv[which], &grad));
        }
        stream.add(&back.normalize(&block.attn_norm, ResidPre.at(layer), normed));
        if parts.parallel {
            stream.add(&mlp_input);
        }
        back.settle(ResidPre.at(layer), &mut stream);
    }
    if lowest == 0 {
        back.keep(Embed.at(0), &stream);
        back.keep(PosEmbed.at(0), &stream);
    }
    back.found
}

struct Back<'a> {
    model: &'a Model,
    kernels: &'a Kernels,
    tapes: &'a [Tape<'a>],
    lowest: usize,
    wanted: Wanted<'a>,
    /// Each row's tape, and its index among that tape's rows.
    rows: Vec<(usize, usize)>,
    /// Each tape's rows.
    spans: Vec<Range<usize>>,
    found: Vec<Found>,
}

impl<'a> Back<'a> {
    fn new(
        model: &'a Model,
        kernels: &'a Kernels,
        tapes: &'a [Tape<'a>],
        lowest: usize,
        wanted: Wanted<'a>,
    ) -> Self {
        let (mut rows, mut spans, mut found) = (Vec::new(), Vec::new(), Vec::new());
        for (index, tape) in tapes.iter().enumerate() {
            let count = tape.run.tokens.len() - tape.from;
            spans.push(rows.len()..rows.len() + count);
            rows.extend((0..count).map(|row| (index, row)));
            let tables = vec![Activations::default(); wanted.sites.len()];
            found.push(Found { tables, ..Found::default() });
        }
        Self { model, kernels, tapes, lowest, wanted, rows, spans, found }
    }

    fn table(&self, tape: usize, site: Site) -> &'a Activations {
        let within = TAPE.iter().take_while(|&&kind| kind != site.kind).count();
        &self.tapes[tape].tables[(site.layer - self.lowest) * TAPE.len() + within]
    }

    /// What a site held at a row, on the way forward.
    fn value(&self, site: Site, row: usize) -> &'a [f32] {
        self.table(self.rows[row].0, site).row(self.rows[row].1)
    }

    /// The gradient of the final stream.
    fn seed(&mut self, head: &mut Head) -> Matrix {
        let last = ResidPre.at(self.model.dims().layers);
        let runs: Vec<_> = (self.tapes.iter().enumerate())
            .map(|(at, tape)| (tape.probe, tape.run.tokens, self.table(at, last), tape.from))
            .collect();
        let mut normed = Matrix::zeros(self.rows.len(), self.model.dims().d_model);
        slopes(self.model, head, &runs, |tape, position, value, grad| {
            self.found[tape].value += value;
            let row = self.spans[tape].start + position - self.tapes[tape].from;
            normed.row_mut(row).copy_from_slice(grad);
        });
        self.normalize(&self.model.parts.final_norm, last, normed)
    }

    fn through(&self, linear: &Linear, grad: &Matrix) -> Matrix {
        self.kernels.times(grad, linear.weights().transposed())
    }

    fn normalize(&self, norm: &Norm, input: Site, mut grad: Matrix) -> Matrix {
        grad.for_each_row(|row, grad| {
            self.kernels.normalize_back(norm, self.value(input, row), grad)
        });
        grad
    }

    /// From the neurons' gradient to that of the stream which the MLP reads.
    fn mlp(&mut self, layer: usize, block: &Block, mut grad: Matrix) -> Matrix {
        let (kernels, activation) = (self.kernels, self.model.parts.activation);
        let input = if self.model.parts.parallel { ResidPre } else { ResidMid }.at(layer);
        let (pre, count) = (MlpPre.at(layer), grad.rows());
        let by_gate = block.mlp_linear.as_ref().map(|linear| {
            let mut active = Matrix::from_fn(count, grad.columns(), |row, out| {
                out.copy_from_slice(self.value(pre, row));
                kernels.activate(activation, out);
            });
            active.update(&grad, |active, grad| *active *= grad);
            let normed = kernels.normalized(count, |row| self.value(input, row), &block.mlp_norm);
            grad.update(&linear.apply(kernels, &normed), |grad, gate| *grad *= gate);
            self.through(linear, &active)
        });
        grad.for_each_row(|row, grad| {
            kernels.activate_back(activation, self.value(pre, row), grad)
        });
        self.settle(pre, &mut grad);
        let mut normed = self.through(&block.mlp_in, &grad);
        by_gate.inspect(|more| normed.add(more));
        let grad = self.normalize(&block.mlp_norm, input, normed);
        if self.wanted.receivers {
            for (tape, span) in self.spans.iter().enumerate() {
                let stream = self.table(tape, ResidPre.at(layer)).clone();
                let found = &mut self.found[tape];
                found.streams.insert(0, stream);
                found.mlp_inputs.insert(0, Activations::of(&grad, span.clone()));
            }
        }
        grad
    }

    /// From the gradient of `z` to those of the queries, keys and values.
    fn attend(&mut self, layer: usize, block: &Block, z: &Matrix) -> [Matrix; 3] {
        let (dims, attention) = (self.model.dims(), self.model.attention(block));
        let group = dims.heads / dims.kv_heads;
        let keeps_pattern = self.wanted.sites.contains(&Pattern.at(layer));
        let one = |task: usize| {
            let (tape, kv_head) = (task / dims.kv_heads, task % dims.kv_heads);
            let part = |kind: SiteKind, head| {
                let rows = self.table(tape, kind.at(layer)).rows();
                Matrix::from_rows(dims.d_head, rows.map(|row| &row[dims.columns(head)]))
            };
            let queries = (kv_head * group..(kv_head + 1) * group).map(|head| {
                let rows = self.spans[tape].clone().map(|row| &z.row(row)[dims.columns(head)]);
                [part(Q, head), Matrix::from_rows(dims.d_head, rows)]
            });
            let mut slopes = self.kernels.attend_back(
                &attention,
                [&part(K, kv_head), &part(V, kv_head)],
                queries,
            );
            if !keeps_pattern {
                slopes.heads.iter_mut().for_each(|[_, pattern]| *pattern = Matrix::default());
            }
            slopes
        };
        let all: Vec<_> = (0..self.tapes.len() * dims.kv_heads).into_par_iter().map(one).collect();
        let of_head = |tape: usize, head: usize| {
            &all[tape * dims.kv_heads + head / group].heads[head % group]
        };

        for (index, _) in
            self.wanted.sites.iter().enumerate().filter(|(_, s)| **s == Pattern.at(layer))
        {
            for (tape, found) in self.found.iter_mut().enumerate() {
                let values = (0..self.spans[tape].len()).flat_map(|row| {
                    (0..dims.heads).flat_map(move |head| of_head(tape, head)[1].row(row))
                });
                let width = dims.heads * self.tapes[tape].run.tokens.len();
                found.tables[index] = Activations { width, values: values.copied().collect() };
            }
        }
        [Q, K, V].map(|kind| {
            Matrix::from_fn(z.rows(), kind.width(dims, 0), |row, out| {
                let (tape, row) = self.rows[row];
                for (head, out) in out.chunks_mut(dims.d_head).enumerate() {
                    let (shared, position) =
                        (tape * dims.kv_heads + head, self.tapes[tape].from + row);
                    out.copy_from_slice(match kind {
                        Q => of_head(tape, head)[0].row(row),
                        K => all[shared].k.row(position),
                        _ => all[shared].v.row(position),
                    });
                }
            })
        })
    }

    /// The gradient of a term that is added to the stream.
    fn branch(&mut self, site: Site, stream: &Matrix) -> Matrix {
        let mut term = stream.clone();
        self.settle(site, &mut term);
        term
    }

    fn keep(&mut self, site: Site, grad: &Matrix) {
        for (index, wanted) in self.wanted.sites.iter().enumerate() {
            if wanted.canonical(self.model.dims()) == site {
                for (found, span) in self.found.iter_mut().zip(&self.spans) {
                    found.tables[index] = Activations::of(grad, span.clone());
                }
            }
        }
    }

    /// Keeps a site's gradient if it is wanted, and stops it where an intervention set the values.
    fn settle(&mut self, site: Site, grad: &mut Matrix) {
        self.keep(site, grad);
        let dims = self.model.dims();
        for (Tape { run, from, .. }, span) in self.tapes.iter().zip(&self.spans) {
            for edit in run.edits.iter().filter(|edit| edit.site.canonical(dims) == site) {
                for position in edit.positions(run.prompt, run.tokens.len()).filter(|p| p >= from) {
                    edit.block(dims, grad.row_mut(span.start + position - from));
                }
            }
        }
    }
}

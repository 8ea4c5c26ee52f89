//! Back through attention: from the gradient of `z` to those of the queries, keys and values.

use rayon::prelude::*;

use super::{
    objective::Objective,
    state::{Backward, Gradient},
};
use crate::{
    Dims, Result, Site,
    SiteKind::{AttnResult, Pattern, Scores, V},
    engine::run::{Activations, Intervention},
    kernels::{CausalAttention, Matrix, ScoreChanges},
    model::{Attention, Qkv},
};

impl Backward<'_> {
    /// From the sum of the heads' results to their `z`.
    pub fn through_results(
        &mut self,
        layer: usize,
        attention: &Attention,
        sum: &Gradient,
    ) -> Gradient {
        let site = AttnResult.at(layer);
        if !self.is_watched(site) {
            return self.through_linear(attention.output(), sum);
        }
        // The same bits, a head at a time.
        let dims = &self.model.dims().of_layer(layer);
        let results = sum.as_ref().map(|sum| {
            Matrix::from_fn(sum.rows(), AttnResult.width(dims, 0), |row, results| {
                results
                    .chunks_mut(dims.d_model)
                    .for_each(|result| result.copy_from_slice(sum.row(row)));
            })
        });
        let results = self.visit(site, results)?;
        let mut z = Matrix::zeros(results.rows(), dims.heads * dims.d_head);
        for head in 0..dims.heads {
            let result = |row| &results.row(row)[head * dims.d_model..][..dims.d_model];
            let w_o = attention.output.rows(dims.columns(head)).transposed();
            let of_head = self.kernels.affine(results.rows(), result, w_o, None);
            z.for_each_row(|row, z| z[dims.columns(head)].copy_from_slice(of_head.row(row)));
        }
        Some(z)
    }

    pub fn through_attention(
        &mut self,
        layer: usize,
        attention: &Attention,
        z: &Gradient,
    ) -> Result<[Gradient; 3]> {
        let Some(z) = z else { return Ok([None, None, None]) };
        if self.is_wanted(Pattern.at(layer)) {
            self.report_pattern(layer, attention, z)?;
        }
        if self.rule.holds(Pattern) {
            return Ok([None, None, Some(self.through_held_pattern(layer, z)?)]);
        }
        let [q, k, v] = self.through_softmax(layer, attention, z)?.map(Some);
        Ok(if self.rule.holds(Scores) { [None, None, v] } else { [q, k, v] })
    }

    /// A weight's gradient is the product of its key's value with its query's gradient of `z`.
    fn report_pattern(&mut self, layer: usize, attention: &Attention, z: &Matrix) -> Result<()> {
        let dims = &self.model.dims().of_layer(layer);
        let values = self.recorded(self.model.attended(layer, Qkv::Value))?;
        let table = |(values, span): (&&Activations, &std::ops::Range<usize>)| {
            let len = values.positions();
            let mut table = Activations::zeros(span.len(), dims.heads * len);
            for head in 0..dims.heads {
                let of_z = span.clone().map(|row| &z.row(row)[dims.columns(head)]);
                let of_values = values.rows().map(|row| &row[dims.columns(dims.kv_head(head))]);
                let dots = self.kernels.dots(
                    &Matrix::from_rows(dims.d_head, of_z),
                    &Matrix::from_rows(dims.d_head, of_values),
                );
                let rows = table.as_mut_slice().chunks_mut(dims.heads * len);
                for ((out, dots), row) in rows.zip(dots.iter()).zip(span.clone()) {
                    let end = self.rows[row].1 + 1;
                    let visible = end.saturating_sub(attention.window)..end;
                    out[head * len..][visible.clone()].copy_from_slice(&dots[visible]);
                }
            }
            table
        };
        let tables: Vec<_> = values.tables.par_iter().zip(&self.spans).map(table).collect();
        self.report(Pattern.at(layer), |objective, _| tables[objective].clone());
        Ok(())
    }

    /// With the pattern held, a value's gradient is the weighted sum of those of the queries that
    /// attend to it.
    fn through_held_pattern(&self, layer: usize, z: &Matrix) -> Result<Matrix> {
        let dims = &self.model.dims().of_layer(layer);
        let patterns = self.recorded(Pattern.at(layer))?;
        let starts: Vec<_> =
            (0..dims.heads).map(|head| dims.columns(dims.kv_head(head)).start).collect();
        Ok(Matrix::from_fn(z.rows(), V.width(dims, 0), |key_row, out| {
            let (objective, key) = self.rows[key_row];
            for query_row in key_row..self.spans[objective].end {
                let pattern = patterns.row(query_row);
                let keys = pattern.len() / dims.heads;
                let heads = z.row(query_row).chunks_exact(dims.d_head).enumerate();
                let term =
                    |(head, of_z): (usize, _)| (starts[head], pattern[head * keys + key], of_z);
                self.kernels.add_each_scaled(out, heads.map(term));
            }
        }))
    }

    /// The true gradient. The kernel takes one key-value head of one objective at a time.
    fn through_softmax(
        &mut self,
        layer: usize,
        attention: &Attention,
        z: &Matrix,
    ) -> Result<[Matrix; 3]> {
        let dims = &self.model.dims().of_layer(layer);
        let settings = attention.for_kernel(dims);
        let [queries, keys, values] =
            Qkv::ALL.map(|it| self.recorded(self.model.attended(layer, it)));
        let (queries, keys, values) = (queries?, keys?, values?);
        let scores = Scores.at(layer);
        let one_group = |task: usize| {
            let objective = task / dims.kv_heads;
            let kv_head = task % dims.kv_heads;
            let rows = &self.spans[objective];
            let seen = |table: &Activations| {
                let seen = table.rows().take(self.objectives[objective].positions.end);
                Matrix::from_rows(dims.d_head, seen.map(|row| &row[dims.columns(kv_head)]))
            };
            let query_and_gradient = |head| {
                let of_query = rows.clone().map(|row| &queries.row(row)[dims.columns(head)]);
                let of_z = rows.clone().map(|row| &z.row(row)[dims.columns(head)]);
                [Matrix::from_rows(dims.d_head, of_query), Matrix::from_rows(dims.d_head, of_z)]
            };
            let changes = ChangedScores {
                dims,
                site: scores,
                objective: &self.objectives[objective],
                first_head: dims.heads_of(kv_head).start,
                is_wanted: self.is_wanted(scores),
            };
            let sinks = settings.sinks.map(|all| &all[dims.heads_of(kv_head)]);
            self.kernels.attend_back(
                &CausalAttention { sinks, ..settings },
                [&seen(keys.tables[objective]), &seen(values.tables[objective])],
                dims.heads_of(kv_head).map(query_and_gradient),
                &changes,
            )
        };
        let tasks = 0..self.objectives.len() * dims.kv_heads;
        let groups: Vec<_> = tasks.into_par_iter().map(one_group).collect();
        let of_head = |objective: usize, head: usize| {
            let kv_head = dims.kv_head(head);
            &groups[objective * dims.kv_heads + kv_head].heads[head - dims.heads_of(kv_head).start]
        };

        let objectives = self.objectives;
        self.report(scores, |objective, rows| {
            let len = objectives[objective].trace.tokens().len();
            let mut table = Activations::zeros(rows.len(), dims.heads * len);
            for (index, out) in table.as_mut_slice().chunks_mut(len).enumerate() {
                let scaled = of_head(objective, index % dims.heads).scaled_scores.iter();
                let scaled = scaled.flat_map(|scaled| scaled.row(index / dims.heads));
                out.iter_mut().zip(scaled).for_each(|(out, scaled)| *out = scaled / settings.scale);
            }
            table
        });
        Ok(Qkv::ALL.map(|input| {
            Matrix::from_fn(z.rows(), input.kind().width(dims, 0), |row, out| {
                let (objective, position) = self.rows[row];
                let group = |kv_head: usize| &groups[objective * dims.kv_heads + kv_head];
                for (head, out) in out.chunks_mut(dims.d_head).enumerate() {
                    out.copy_from_slice(match input {
                        Qkv::Query => {
                            of_head(objective, head).q.row(row - self.spans[objective].start)
                        }
                        Qkv::Key => group(head).k.row(position),
                        Qkv::Value => group(head).v.row(position),
                    });
                }
            })
        }))
    }
}

/// The interventions on one layer's scores, for one objective and one group of heads.
struct ChangedScores<'a> {
    dims: &'a Dims,
    site: Site,
    objective: &'a Objective<'a>,
    first_head: usize,
    is_wanted: bool,
}

impl ChangedScores<'_> {
    /// Whether an intervention applies to a query that has these keys, up to its own.
    fn applies(&self, intervention: &Intervention, by_key: &[f32]) -> bool {
        intervention.site == self.site
            && intervention.positions.contains(by_key.len() - 1, self.objective.trace.prompt_len)
    }
}

impl ScoreChanges for ChangedScores<'_> {
    fn any(&self) -> bool {
        self.objective.interventions().any(|intervention| intervention.site == self.site)
    }

    fn forward(&self, head: usize, scores: &mut [f32]) {
        for intervention in self.objective.trace.interventions.iter() {
            // A closure is lost, but any gradient that would depend on it has been refused.
            if self.applies(intervention, scores) && !intervention.is_closure() {
                intervention.apply_to_keys(self.dims, self.first_head + head, scores);
            }
        }
    }

    fn backward(&self, head: usize, gradient: &mut [f32]) {
        for intervention in self.objective.interventions().rev() {
            if self.applies(intervention, gradient) {
                intervention.apply_backward_to_keys(self.first_head + head, gradient);
            }
        }
    }

    fn wants_gradient(&self) -> bool {
        self.is_wanted
    }
}

//! Back through the recurrence, without keeping a state for any position.
//!
//! With `d·` for a gradient, that of the state obeys a recurrence of its own, from the last position:
//!
//! ```text
//! G += q doᵀ      dδ = Gᵀk      dv = β · dδ      G = α · (G − k dvᵀ)
//! dq = S do       dk = G δ − α · S' dv, where S' is the state before this position
//! d log α = the sum, from this position on, of do · o − dv · v
//! ```
//!
//! Once `δ` and `dv` are known, `S` and `G` can each be run again on their own, transposed, so that
//! every product is one that [`DeltaState`] has. That makes four sweeps.

use super::{
    DeltaRow, DeltaRule, DeltaState,
    rule::{Prepared, sigmoid},
};
use crate::kernels::{Activation, Kernels, Matrix};

impl Kernels {
    /// One head's gradients of its query, key, value, decay and strength, at the last of some rows.
    /// `of_outputs` has a row for each of those.
    ///
    /// If `holds_pattern`, only values get one, and the sigmoid inside their SiLU is held too. The
    /// output is then a linear map of them.
    pub(crate) fn recur_back(
        &self,
        (rule, head): (&DeltaRule, usize),
        rows: &[DeltaRow],
        of_outputs: &[&[f32]],
        holds_pattern: bool,
    ) -> [Option<Matrix>; 5] {
        let inputs = rule.prepare(self, head, &|position| rows[position], 0..rows.len());
        let first = rows.len() - of_outputs.len();
        let sweeps = Sweeps { kernels: self, rule, inputs: &inputs, of_outputs, first };
        let back = |input, gradient| {
            Some(self.back_to_projection((rule, head), input, rows, gradient, holds_pattern))
        };
        let (of_lacking, of_values) = sweeps.of_values();
        if holds_pattern {
            return [None, None, back(2, of_values), None, None];
        }
        let (lacking, [outputs, missed]) = sweeps.forward();
        let [of_queries, of_keys] = sweeps.of_queries_and_keys(&lacking, &of_values);

        let [mut of_decay, mut of_strength] = [(); 2].map(|()| Matrix::zeros(of_outputs.len(), 1));
        let [rate, offset] = rule.decays[head].map(f64::from);
        let dot = |a: &[f32], b: &[f32]| -> f64 {
            a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
        };
        let mut of_log_alpha = 0.0;
        for (row, of_output) in of_outputs.iter().enumerate().rev() {
            let at = first + row;
            let [.., decay, strength] = rows[at];
            of_log_alpha += dot(of_output, outputs.row(at));
            of_log_alpha -= dot(of_values.row(row), inputs.qkv[2].row(at));
            // The first position has no state to keep.
            let slope =
                if at == 0 { 0.0 } else { -rate * sigmoid(f64::from(decay[head]) + offset) };
            of_decay.row_mut(row)[0] = (of_log_alpha * slope) as f32;
            let slope = sigmoid(strength[head].into()) * sigmoid((-strength[head]).into());
            of_strength.row_mut(row)[0] = (dot(of_lacking.row(row), missed.row(at)) * slope) as f32;
        }
        [
            back(0, of_queries),
            back(1, of_keys),
            back(2, of_values),
            Some(of_decay),
            Some(of_strength),
        ]
    }

    /// Back through the norm, the SiLU and the convolution of a head's query, key or value.
    fn back_to_projection(
        &self,
        (rule, head): (&DeltaRule, usize),
        input: usize,
        rows: &[DeltaRow],
        mut gradient: Matrix,
        holds_sigmoid: bool,
    ) -> Matrix {
        let convolved = rule.convolve(self, [input, head], rows, gradient.rows());
        let (norm, mut activated) = (rule.norm(input), vec![0.0; gradient.columns()]);
        for (gradient, convolved) in gradient.rows_mut().into_iter().zip(convolved.iter()) {
            activated.copy_from_slice(convolved);
            if holds_sigmoid {
                self.activate(Activation::Sigmoid, &mut activated);
                gradient.iter_mut().zip(&activated).for_each(|(x, by)| *x *= by);
                continue;
            }
            if let Some(norm) = &norm {
                self.activate(Activation::Silu, &mut activated);
                self.normalize_back(norm, &activated, gradient);
            }
            self.activate_back(Activation::Silu, convolved, gradient);
        }
        let first_column = rule.columns(input, head).start;
        Matrix::from_fn(gradient.rows(), gradient.columns(), |row, out| {
            let later = (row..gradient.rows()).map(|later| gradient.row(later));
            self.add_taps(out, &rule.taps[input], first_column, later);
        })
    }
}

/// Gradients have a row for each position from `first` on, and everything else one for each position.
struct Sweeps<'a> {
    kernels: &'a Kernels,
    rule: &'a DeltaRule,
    inputs: &'a Prepared,
    of_outputs: &'a [&'a [f32]],
    first: usize,
}

impl Sweeps<'_> {
    /// `δ`, the outputs, and `v − α · Sᵀk`.
    fn forward(&self) -> (Matrix, [Matrix; 2]) {
        let Prepared { qkv: [q, k, v], gates } = self.inputs;
        let mut state = self.rule.new_state();
        let [mut lacking, mut outputs, mut missed] =
            [(); 3].map(|()| Matrix::zeros(gates.len(), self.rule.d_head));
        for (at, &[alpha, beta]) in gates.iter().enumerate() {
            let (lacking, missed) = (lacking.row_mut(at), missed.row_mut(at));
            self.kernels.update_state(&mut state, None, k.row(at), missed);
            for ((lacking, missed), value) in lacking.iter_mut().zip(missed).zip(v.row(at)) {
                *missed = value - alpha * *missed;
                *lacking = beta * *missed;
            }
            let update = Some((alpha, k.row(at), &*lacking));
            self.kernels.update_state(&mut state, update, q.row(at), outputs.row_mut(at));
        }
        (lacking, [outputs, missed])
    }

    /// `dδ` and `dv`.
    fn of_values(&self) -> (Matrix, Matrix) {
        let Prepared { qkv: [q, k, _], gates } = self.inputs;
        let mut state = self.rule.new_state();
        let [mut of_lacking, mut of_values] =
            [(); 2].map(|()| Matrix::zeros(self.of_outputs.len(), self.rule.d_head));
        let (mut sign, mut unused) = (1.0, vec![0.0; self.rule.d_head]);
        for (row, &of_output) in self.of_outputs.iter().enumerate().rev() {
            let at = self.first + row;
            let (of_lacking, of_value) = (of_lacking.row_mut(row), of_values.row_mut(row));
            let update = Some((sign, q.row(at), of_output));
            self.kernels.update_state(&mut state, update, k.row(at), of_lacking);
            of_value.iter_mut().zip(of_lacking).for_each(|(out, x)| *out = gates[at][1] * *x);
            // This leaves `k dvᵀ − G`, so the next factor is `−α`.
            let update = Some((-1.0, k.row(at), &*of_value));
            self.kernels.update_state(&mut state, update, k.row(at), &mut unused);
            sign = -gates[at][0];
        }
        (of_lacking, of_values)
    }

    fn of_queries_and_keys(&self, lacking: &Matrix, of_values: &Matrix) -> [Matrix; 2] {
        let Prepared { qkv: [q, k, _], gates } = self.inputs;
        let DeltaRule { d_key, d_head, .. } = *self.rule;
        let [mut of_queries, mut of_keys] =
            [(); 2].map(|()| Matrix::zeros(self.of_outputs.len(), d_key));
        let (mut sign, mut part) = (1.0, vec![0.0; d_key]);

        let mut state = DeltaState::new(d_head, d_key);
        for (row, &of_output) in self.of_outputs.iter().enumerate().rev() {
            let at = self.first + row;
            let update = Some((sign, of_output, q.row(at)));
            self.kernels.update_state(&mut state, update, lacking.row(at), of_keys.row_mut(row));
            let update = Some((-1.0, of_values.row(row), k.row(at)));
            self.kernels.update_state(&mut state, update, of_output, &mut part);
            sign = -gates[at][0];
        }

        let mut state = DeltaState::new(d_head, d_key);
        for (at, &[alpha, _]) in gates.iter().enumerate() {
            let update = Some((alpha, lacking.row(at), k.row(at)));
            let Some(row) = at.checked_sub(self.first) else {
                self.kernels.update_state(&mut state, update, lacking.row(at), &mut part);
                continue;
            };
            self.kernels.update_state(&mut state, None, of_values.row(row), &mut part);
            self.kernels.add_multiple(of_keys.row_mut(row), -alpha, &part);
            let of_query = of_queries.row_mut(row);
            self.kernels.update_state(&mut state, update, self.of_outputs[row], of_query);
        }
        [of_queries, of_keys]
    }
}

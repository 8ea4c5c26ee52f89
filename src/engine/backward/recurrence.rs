//! Back through a DeltaNet: from the gradient of its heads' outputs to those of their five inputs.

use rayon::prelude::*;

use super::state::{Backward, Gradient};
use crate::{
    Result,
    SiteKind::{Pattern, Scores, V},
    kernels::{DeltaRow, DeltaRule, Matrix},
    model::Attention,
};

impl Backward<'_> {
    pub fn through_recurrence(
        &self,
        layer: usize,
        rule: &DeltaRule,
        outputs: &Gradient,
    ) -> Result<[Gradient; 5]> {
        let Some(outputs) = outputs else { return Ok(Default::default()) };
        let sites = Attention::RECURRENT_INPUTS.map(|kind| kind.at(layer));
        let recorded = sites.iter().map(|&site| self.recorded(site)).collect::<Result<Vec<_>>>()?;
        let one_head = |task: usize| {
            let (objective, head) = (task / rule.heads(), task % rule.heads());
            let row_at = |position| -> DeltaRow {
                std::array::from_fn(|input| recorded[input].tables[objective].row(position))
            };
            let rows = Vec::from_iter((0..self.objectives[objective].positions.end).map(row_at));
            let own =
                self.spans[objective].clone().map(|row| &outputs.row(row)[rule.columns(2, head)]);
            self.kernels.recur_back(
                (rule, head),
                &rows,
                &Vec::from_iter(own),
                self.rule.holds(Pattern),
            )
        };
        let tasks = 0..self.objectives.len() * rule.heads();
        let by_head: Vec<_> = tasks.into_par_iter().map(one_head).collect();

        let is_held = self.rule.holds(Pattern) || self.rule.holds(Scores);
        let gathered = |input: usize| {
            Matrix::from_fn(
                outputs.rows(),
                sites[input].width(self.model.dims(), 0),
                |row, sums| {
                    let objective = self.rows[row].0;
                    let heads = by_head[objective * rule.heads()..][..rule.heads()].iter();
                    // Heads that share a query and a key add their gradients, in order.
                    for (head, own) in heads.filter_map(|all| all[input].as_ref()).enumerate() {
                        let columns =
                            if input < 3 { rule.columns(input, head) } else { head..head + 1 };
                        let own = own.row(row - self.spans[objective].start);
                        sums[columns].iter_mut().zip(own).for_each(|(sum, x)| *sum += x);
                    }
                },
            )
        };
        Ok(std::array::from_fn(|input| {
            (!is_held || sites[input].kind == V).then(|| gathered(input))
        }))
    }
}

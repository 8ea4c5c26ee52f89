//! What a target comes to on one prompt.

use std::ops::Range;

use super::{activations::Activations, intervention::Intervention, positions::Positions};
use crate::{At, Error, Example, Result, Target, Verb};

impl Target {
    /// This target as an intervention on a text of `len` tokens that begins with an example's
    /// prompt, at those of its positions that lie `within` a range. It is `None` if there are none.
    ///
    /// `taking_values` gives the intervention on the whole site for a verb that takes its values
    /// from another run, or its weights from another model.
    pub(in crate::engine) fn on_prompt<'s>(
        &'s self,
        example: &Example,
        len: usize,
        within: Range<usize>,
        taking_values: impl FnOnce() -> Result<Intervention<'s>>,
    ) -> Result<Option<Intervention<'s>>> {
        let positions = match self.at {
            At::All => Positions::Range(within),
            _ => {
                let mut listed = self.at.positions(example, len)?;
                listed.retain(|position| within.contains(position));
                match listed[..] {
                    // Such a list may be as long as the context, and is gone through at every step.
                    [first, .., last] if last - first + 1 == listed.len() => {
                        Positions::Range(first..last + 1)
                    }
                    _ => Positions::of(listed.into_iter().map(usize::cast_signed)),
                }
            }
        };
        if positions.iter(len, len).next().is_none() {
            return Ok(None);
        }
        let site = self.site;
        let mut intervention = match &self.verb {
            Verb::Source | Verb::Freeze | Verb::SwapWeights => taking_values()?,
            Verb::Zero => Intervention::zero(site),
            Verb::Scale(factor) => Intervention::scale(site, *factor),
            Verb::Replace(vector) => Intervention::replace(site, &vector[..]),
            Verb::Averaged(rows) => {
                let width = rows.first().map_or(0, |row| row.len());
                Intervention::averaged(site, Activations::new(rows.concat(), width)?)
            }
            Verb::Add(vector) => Intervention::add(site, &vector[..]),
            Verb::ProjectOut(direction) => Intervention::project_out(site, &direction[..]),
            Verb::Knockout(keys) => {
                Intervention::knockout(site.layer, keys.positions(example, len)?)
            }
            Verb::Mean => {
                let problem = format!("the mean of {site} needs prompts to be taken over");
                return Err(Error::Input(problem));
            }
        };
        intervention.part = self.part;
        intervention.positions = positions;
        Ok(Some(intervention))
    }
}

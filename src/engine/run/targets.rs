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
        let mut intervention = match self.verb_on(example)? {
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
            Verb::ByPrompt(_) => unreachable!("the prompt's own verb has been chosen"),
            Verb::Mean => {
                let problem = format!("the mean of {site} needs prompts to be taken over");
                return Err(Error::Input(problem));
            }
        };
        intervention.positions = positions;
        Ok(Some(self.confining(intervention)))
    }

    /// The same for a patch from another prompt, given which of its positions each of this one's takes.
    pub(in crate::engine) fn on_pairs<'s>(
        &self,
        source: &'s Activations,
        pairs: Vec<[usize; 2]>,
    ) -> Option<Intervention<'s>> {
        (!pairs.is_empty())
            .then(|| self.confining(Intervention::patch_pairs(self.site, source, pairs)))
    }

    /// An intervention on just this target's head or neuron, and subspace.
    pub(in crate::engine) fn confining<'s>(
        &self,
        mut intervention: Intervention<'s>,
    ) -> Intervention<'s> {
        intervention.part = self.part;
        intervention.subspace = self.subspace.clone();
        intervention
    }

    fn verb_on(&self, example: &Example) -> Result<&Verb> {
        let Verb::ByPrompt(verbs) = &self.verb else { return Ok(&self.verb) };
        let number = example.number.or((verbs.len() == 1).then_some(0));
        match number.and_then(|number| verbs.get(number)) {
            Some(
                verb @ (Verb::Add(_) | Verb::Replace(_) | Verb::ProjectOut(_) | Verb::Scale(_)),
            ) => Ok(verb),
            Some(_) => Err(Error::Input(
                "a prompt's own change must add, replace, project out or scale".into(),
            )),
            None => Err(Error::Input(format!(
                "the change at {} is for the {} prompts of a task, and this is none of them",
                self.site,
                verbs.len()
            ))),
        }
    }
}

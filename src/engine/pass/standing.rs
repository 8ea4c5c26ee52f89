//! Changes that hold in every run of a model, so that any method can be run under them.
//!
//! They become a run's first interventions just before it is planned. A trace remembers them as it
//! does any others, so whatever resumes from it, or goes back through it, has them already.

use std::{borrow::Cow, sync::Arc};

use crate::{
    Error, Example, Model, Result, Site, Target, Verb,
    engine::run::{Intervention, Logits, Output, Run},
    error::ensure,
    model::Standing,
};

impl Model {
    /// The same weights, with some changes that hold in every run, after any that it has already.
    /// Every method then sees the changed model: in a sweep they hold in the baseline, in the
    /// donors and in each cell.
    ///
    /// A target with no verb takes the values of the example's corrupt prompt in the unchanged
    /// model. That, and a mark, need a run to know its example: see [`Run::of`] and
    /// [`on_task`](Self::on_task), which a [mean](Target::mean) needs too.
    ///
    /// ```
    /// use residuum::{At, Intervention, Model, Run, SiteKind, Target};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let head = SiteKind::Z.at(1);
    /// let ablated = model.under([Target::new(head).head(3).at(At::last()).zero()])?;
    /// let by_hand = Run::new(&[5, 17, 42]).with(Intervention::zero(head).head(3).at([-1]));
    /// assert_eq!(ablated.logits(&[5, 17, 42])?, model.run(by_hand)?.logits().as_slice());
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a target does not fit the model, or is frozen or swaps weights, which have a meaning only
    /// in a cell.
    pub fn under(&self, targets: impl IntoIterator<Item = Target>) -> Result<Self> {
        let added: Vec<Target> = targets.into_iter().collect();
        if added.is_empty() {
            return Ok(self.clone());
        }
        for target in &added {
            ensure!(!target.is_frozen(), "only a cell can freeze {}", target.site);
            ensure!(target.verb != Verb::SwapWeights, "only a cell can swap weights");
            self.check_target(target)?;
        }
        let standing = self.standing.as_deref();
        let given = standing.map_or(&[][..], |standing| &standing.given);
        Ok(self.with_standing(Standing {
            given: [given, &added].concat(),
            targets: [self.changes(), &added].concat(),
            example: standing.and_then(|standing| standing.example.clone()),
        }))
    }

    /// The changes that hold in every run. See [`under`](Self::under).
    pub fn changes(&self) -> &[Target] {
        self.standing.as_deref().map_or(&[], |standing| &standing.targets)
    }

    /// The same weights, without the changes of [`under`](Self::under).
    #[must_use]
    pub fn unchanged(&self) -> Self {
        Self { standing: None, ..self.clone() }
    }

    /// The same model, in which this example's marks and corrupt prompt serve any run that begins
    /// with its tokens. Means stay as they were taken.
    #[must_use]
    pub fn on_example(&self, example: &Example) -> Self {
        let Some(standing) = &self.standing else { return self.clone() };
        self.with_standing(Standing { example: Some(example.clone()), ..(**standing).clone() })
    }

    /// What this model's changes come to on an example's clean prompt. A run of the
    /// [`unchanged`](Self::unchanged) model with these is a run of this one.
    ///
    /// # Errors
    /// If the example lacks a position, a mark or a corrupt prompt that they need.
    pub fn interventions(&self, example: &Example) -> Result<Vec<Intervention<'static>>> {
        let len = example.clean.len();
        self.changes_on(&example.clean, len, Some(example), len)
    }

    pub(in crate::engine) fn with_standing(&self, standing: Standing) -> Self {
        Self { standing: Some(Arc::new(standing)), ..self.clone() }
    }

    /// Refuses a target that fits no prompt.
    pub(in crate::engine) fn check_target(&self, target: &Target) -> Result<()> {
        let site = target.site;
        self.check_part(site, target.part)?;
        let verbs = match &target.verb {
            Verb::ByPrompt(verbs) => verbs,
            verb => std::slice::from_ref(verb),
        };
        verbs.iter().try_for_each(|verb| {
            let intervention = match verb {
                Verb::ProjectOut(direction) => Intervention::project_out(site, &direction[..]),
                Verb::Add(vector) | Verb::Replace(vector) if !site.kind.has_keys() => {
                    Intervention::add(site, &vector[..])
                }
                _ => Intervention::zero(site),
            };
            target.confining(intervention).check_action(self.dims(), 1, 1)
        })
    }

    /// Puts this model's changes before a run's own, unless its trace has them already.
    pub(super) fn put_changes_into(&self, run: &mut Run) -> Result<()> {
        let Some(standing) = &self.standing else { return Ok(()) };
        if let Some(of_trace) = run.trace.and_then(|trace| trace.model().standing.as_ref()) {
            ensure!(Arc::ptr_eq(standing, of_trace), "the trace was recorded under other changes");
            return Ok(());
        }
        self.check_tokens(run.tokens)?;
        let prompt_len = run.prompt_len.min(run.tokens.len());
        let changes = self.changes_on(run.tokens, prompt_len, run.example, run.tokens.len());
        let origin = run.example.and_then(|example| example.origin.as_ref());
        let changes = changes.map_err(|error| match (error, origin) {
            (Error::Input(problem), Some(origin)) => Error::Input(format!("{origin}: {problem}")),
            (error, _) => error,
        })?;
        run.interventions.splice(..0, changes);
        Ok(())
    }

    /// This model's changes on a text that begins with `tokens`, and will have `len` of them.
    pub(in crate::engine) fn changes_on(
        &self,
        tokens: &[u32],
        prompt_len: usize,
        example: Option<&Example>,
        len: usize,
    ) -> Result<Vec<Intervention<'static>>> {
        let Some(standing) = &self.standing else { return Ok(Vec::new()) };
        let example = match (example, &standing.example) {
            (Some(example), _) => Cow::Borrowed(example),
            (_, Some(own)) if tokens.starts_with(&own.clean) => Cow::Borrowed(own),
            (_, Some(own)) if own.corrupt.as_ref().is_some_and(|it| tokens.starts_with(it)) => {
                own.of_corrupt()?
            }
            _ => Cow::Owned(Example::new(&tokens[..prompt_len])),
        };
        let example = &*example;
        let prompt_len = example.clean.len();
        ensure!(prompt_len <= tokens.len(), "the run is shorter than its example's prompt");

        let donor = self.run_corrupt_prompt(example, &tokens[prompt_len..])?;
        let mut interventions = Vec::new();
        for target in &standing.targets {
            // The corrupt prompt has no values for tokens that are still to be generated.
            let end = if target.verb == Verb::Source { tokens.len() } else { usize::MAX };
            let values = || {
                let values = donor.as_ref().and_then(|donor| donor.activations(target.site));
                values.ok_or_else(|| Error::Input(format!("{} was not read", target.site)))
            };
            let intervention = if target.verb == Verb::Source && !example.is_aligned() {
                target.on_pairs(values()?, example.pairs(&target.at, end - prompt_len)?)
            } else {
                target.on_prompt(example, len, 0..end, || {
                    Ok(Intervention::patch(target.site, values()?))
                })?
            };
            if let Some(intervention) = intervention {
                intervention.check(self, prompt_len, len)?;
                interventions.push(intervention.to_owned(prompt_len).standing());
            }
        }
        Ok(interventions)
    }

    /// Reads what the changes take from an example's corrupt prompt, if they take anything.
    fn run_corrupt_prompt(&self, example: &Example, after: &[u32]) -> Result<Option<Output>> {
        let mut sites: Vec<Site> = Vec::new();
        for target in self.changes() {
            if target.verb == Verb::Source && !sites.contains(&target.site) {
                sites.push(target.site);
            }
        }
        if sites.is_empty() {
            return Ok(None);
        }
        let tokens = [example.checked_corrupt()?, after].concat();
        self.unchanged().run(Run::new(&tokens).read_all(sites).logits(Logits::None)).map(Some)
    }
}

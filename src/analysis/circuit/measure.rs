//! Running circuits exactly.

use super::{Circuit, Level};
use crate::{
    At, Error, Experiment, Keep, Measurements, Needs, Result, Run, SiteKind, Target, Trace,
    TracedPrompt,
    edges::{EdgeGraph, EdgePatch},
    error::ensure,
};

pub(super) fn donor_of<'p>(prompt: &'p TracedPrompt) -> Result<&'p Trace> {
    prompt.donor().ok_or_else(|| Error::Input("there is no other prompt to patch from".into()))
}

pub(super) fn check_edge_source(experiment: &Experiment) -> Result<()> {
    ensure!(
        experiment.chosen_source().is_a_prompt(),
        "edges are patched from another prompt, so they need the source `corrupt` or `clean`"
    );
    Ok(())
}

impl Circuit {
    /// Runs the circuit: the one cell is the metric with everything outside it patched.
    ///
    /// # Errors
    /// As for [`Experiment::measure`], and if the circuit is another model's.
    pub fn measure(&self, experiment: &Experiment) -> Result<Measurements> {
        self.measure_sets(experiment, &[self.kept()])
    }

    fn check(&self, experiment: &Experiment) -> Result<()> {
        ensure!(
            self.graph == EdgeGraph::of_any_size(experiment.model()),
            "the circuit belongs to a model of another shape"
        );
        if self.level == Level::Edges { check_edge_source(experiment) } else { Ok(()) }
    }

    /// What is patched when only some heads are kept.
    fn outside(&self, kept: &[bool]) -> Vec<Target> {
        let heads = self.graph.dims().heads;
        let mut targets = Vec::new();
        for (layer, kept) in kept.chunks(heads).enumerate() {
            let whole = Target::new(SiteKind::Z.at(layer));
            let kept = &kept[..self.graph.dims().of_layer(layer).heads];
            if !kept.contains(&true) {
                // Then the layer's attention is not computed at all.
                targets.push(whole);
                continue;
            }
            for (head, &kept) in kept.iter().enumerate() {
                let patched = match self.places.get(&(layer * heads + head)) {
                    _ if !kept => At::All,
                    Some(At::Places(places)) => At::Except(places.clone()),
                    Some(At::Except(places)) => At::Places(places.clone()),
                    _ => continue,
                };
                targets.push(whole.clone().head(head).at(patched));
            }
        }
        targets
    }

    /// A cell for each set of kept heads or edges.
    pub(super) fn measure_sets(
        &self,
        experiment: &Experiment,
        sets: &[Vec<bool>],
    ) -> Result<Measurements> {
        if self.ungroups(experiment.model()) {
            return self.measure_sets(&experiment.on_model(&experiment.model().ungrouped()), sets);
        }
        self.check(experiment)?;
        if self.level == Level::Heads {
            return experiment
                .measure(&sets.iter().map(|kept| self.outside(kept)).collect::<Vec<_>>());
        }
        let patches = sets.iter().map(|kept| EdgePatch::keeping(&self.graph, kept));
        let patches = patches.collect::<Result<Vec<_>>>()?;
        let needs = Needs::new(sets.len()).source_sites(EdgePatch::donor_sites(experiment.model()));
        experiment.measure_with(&needs, |_, scores| {
            scores.measure(|cell, prompt| {
                Ok(prompt.run().patch_edges(&patches[cell], donor_of(prompt)?))
            })
        })
    }

    /// A cell for the circuit, and then one for each of `toggled`: the circuit without it if it is
    /// a member, and with it if it is not.
    pub(super) fn toggle(
        &self,
        experiment: &Experiment,
        toggled: &[usize],
    ) -> Result<Measurements> {
        let mut sets = vec![self.kept(); 1 + toggled.len()];
        sets[1..].iter_mut().zip(toggled).for_each(|(set, &index)| set[index] ^= true);
        if self.level == Level::Edges {
            return self.measure_sets(experiment, &sets);
        }
        self.check(experiment)?;
        // A toggle changes what is patched in one layer. So each resumes from a trace of the
        // circuit's run, with that layer's patches replaced.
        let outside = self.outside(&sets[0]);
        let mut toggles = Vec::new();
        for (set, &index) in sets[1..].iter().zip(toggled) {
            let site = SiteKind::Z.at(self.head(index).0);
            let mut targets = self.outside(set);
            targets.retain(|target| target.site() == site);
            toggles.push((site, targets));
        }
        let targets = outside.iter().chain(toggles.iter().flat_map(|(_, targets)| targets));
        experiment.measure_with(&Needs::new(sets.len()).targets(targets), |chunk, scores| {
            let runs = chunk.prompts().iter().map(|prompt| prompt.run_with(&outside));
            let runs = runs.collect::<Result<Vec<_>>>()?;
            let traces = scores.model().record_all(runs, &Keep::for_resuming())?;
            scores.measure(|cell, prompt| {
                let run = Run::resume(&traces[prompt.index()]);
                let Some(toggle) = cell.checked_sub(1) else { return Ok(run) };
                let (site, targets) = &toggles[toggle];
                Ok(run.undo(*site).with_all(prompt.interventions(targets)?))
            })
        })
    }
}

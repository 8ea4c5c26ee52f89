//! Attribution patching: what a change would do, to first order (Syed et al. 2023, Hanna et al. 2024).

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::vectors::SameLength;
use crate::{
    Activations, At, Chunk, Error, Experiment, Intervention, Keep, Measurements, Metric, Model,
    Needs, Objective, Result, Rule, Scores, Site, SiteGradients, SiteKind, Source, Target, Trace,
    TracedPrompt, Verb, error::ensure, limits,
};

/// Estimates what [`Experiment::measure`] would find: each cell is the baseline plus the change in
/// its targets' values times the metric's gradient there.
///
/// With one step the gradient is that of the unchanged run. With more, it is the mean over that
/// many points between the two prompts' embeddings: integrated gradients.
///
/// All cells share one backward pass, so a cell's targets are estimated as if each were alone. A
/// cell with a [frozen](Target::freeze) target is the exception. It gets a backward pass of its own,
/// in which no gradient passes through any value that the cell sets.
///
/// # Errors
/// As for [`Experiment::measure`], and if several steps are asked of a source that is not a prompt,
/// or a gradient would have to pass a frozen pattern.
pub fn estimate(
    experiment: &Experiment,
    cells: &[Vec<Target>],
    steps: usize,
) -> Result<Measurements> {
    let needs = needs_of_estimate(experiment, cells, steps)?;
    let has_freeze = |&cell: &usize| cells[cell].iter().any(Target::is_frozen);
    let (frozen, plain): (Vec<_>, Vec<_>) = (0..cells.len()).partition(has_freeze);
    let groups = [&plain[..]].into_iter().chain(frozen.chunks(1));
    let groups: Vec<_> = groups.map(|chosen| Group::new(cells, chosen)).collect();
    experiment.exactly().measure_with(&needs, |chunk, scores| {
        groups.iter().try_for_each(|group| group.estimate(chunk, scores, steps))
    })
}

/// What [`estimate`] needs of an experiment's prompts.
fn needs_of_estimate(
    experiment: &Experiment,
    cells: &[Vec<Target>],
    steps: usize,
) -> Result<Needs> {
    ensure!(
        !cells.iter().flatten().any(|target| matches!(target.verb(), Verb::Knockout(_))),
        "a knockout moves scores to minus infinity, so it can only be measured, not estimated"
    );
    ensure!(
        !cells.iter().flatten().any(|target| *target.verb() == Verb::SwapWeights),
        "swapped weights can only be measured, not estimated"
    );
    let sites = sites_of(cells.iter().flatten());
    let mut needs = gradient_needs(experiment, cells.len(), steps, &sites, &sites)?;
    if steps > 1 {
        needs = needs.holding(Keep::only(sites));
    }
    Ok(needs.targets(cells.iter().flatten()))
}

/// The indices of the `count` cells that lie furthest from the baseline, furthest first. A cell
/// with no effect at all is left out. These are the estimates that are worth measuring exactly.
pub fn largest_effects(measurements: &Measurements, count: usize) -> Vec<usize> {
    let sizes: Vec<f64> = measurements.effects().map(f64::abs).collect();
    let mut cells: Vec<usize> = (0..sizes.len()).filter(|&cell| sizes[cell] > 0.0).collect();
    cells.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
    cells.truncate(count);
    cells
}

/// A site as something to sort by.
type SiteKey = (Option<usize>, SiteKind);

fn key_of(site: Site) -> SiteKey {
    (site.layer(), site.kind())
}

/// The sites of some targets, sorted, each once.
fn sites_of<'a>(targets: impl Iterator<Item = &'a Target>) -> Vec<Site> {
    let keys: BTreeSet<SiteKey> = targets.map(|target| key_of(target.site())).collect();
    keys.into_iter().map(|(layer, kind)| kind.at(layer.unwrap_or(0))).collect()
}

/// Some cells that are estimated from one gradient on each prompt.
struct Group<'a> {
    sites: Vec<Site>,
    /// The targets through whose values no gradient passes.
    held: &'a [Target],
    /// The cells that patch just one neuron. A model has far too many to take them one by one.
    layers: Vec<Neurons>,
    /// Every other cell, with its targets.
    others: Vec<(usize, &'a [Target])>,
}

/// The cells that each patch one neuron of the same site, at the same positions.
struct Neurons {
    /// The patch of all of that site's neurons.
    whole: [Target; 1],
    /// Each cell, with its neuron.
    cells: Vec<(usize, usize)>,
}

impl<'a> Group<'a> {
    fn new(cells: &'a [Vec<Target>], chosen: &[usize]) -> Self {
        let mut layers = BTreeMap::<(SiteKey, &At), Neurons>::new();
        let mut others = Vec::new();
        for &cell in chosen {
            let alone = cells[cell]
                .first()
                .filter(|target| cells[cell].len() == 1 && *target.verb() == Verb::Source);
            let Some((target, neuron)) =
                alone.and_then(|target| Some((target, target.chosen_neuron()?)))
            else {
                others.push((cell, &cells[cell][..]));
                continue;
            };
            let new = || {
                let whole = Target::new(target.site()).at(target.positions().clone());
                Neurons { whole: [whole], cells: Vec::new() }
            };
            let key = (key_of(target.site()), target.positions());
            layers.entry(key).or_insert_with(new).cells.push((cell, neuron));
        }
        let held = match *chosen {
            [cell] if cells[cell].iter().any(Target::is_frozen) => &cells[cell][..],
            _ => &[],
        };
        let sites = sites_of(chosen.iter().flat_map(|&cell| &cells[cell]));
        Self { sites, held, layers: layers.into_values().collect(), others }
    }

    fn estimate(&self, chunk: &Chunk, scores: &mut Scores, steps: usize) -> Result<()> {
        if self.sites.is_empty() {
            return Ok(());
        }
        if steps == 1 {
            return integrate(chunk, 1, &self.sites, self.held, |prompt, _, gradients| {
                self.add_effects(prompt, gradients.tables(), scores)
            });
        }
        let model = scores.model();
        let keep = Keep::only(self.sites.iter().copied());
        let sizes =
            chunk.prompts().iter().map(|prompt| keep.bytes(model, prompt.trace().tokens().len()));
        let _means = model.reserve("the mean gradients", sizes.sum())?;
        let mut mean_gradients: Vec<Vec<Activations>> = vec![Vec::new(); chunk.prompts().len()];
        integrate(chunk, steps, &self.sites, self.held, |prompt, _, gradients| {
            let means = &mut mean_gradients[prompt.index()];
            for (index, table) in gradients.tables().iter().enumerate() {
                if index == means.len() {
                    means.push(Activations::new(vec![0.0; table.as_slice().len()], table.width())?);
                }
                let mean = means[index].as_mut_slice();
                model.kernels().add_times(mean, 1.0 / steps as f32, table.as_slice());
            }
            Ok(())
        })?;
        let mut prompts = chunk.prompts().iter().zip(&mean_gradients);
        prompts.try_for_each(|(prompt, gradients)| self.add_effects(prompt, gradients, scores))
    }

    /// Moves each cell's figure on one prompt by its change times the gradient. `gradients` has a
    /// table for each of the sites.
    fn add_effects(
        &self,
        prompt: &TracedPrompt,
        gradients: &[Activations],
        scores: &mut Scores,
    ) -> Result<()> {
        let model = scores.model();
        let changes_of = |targets| prompt.trace().row_changes(&prompt.interventions(targets)?);
        let gradient = |site: Site, position: usize| {
            &gradients[self.sites.partition_point(|&other| key_of(other) < key_of(site))][position]
        };
        for &(cell, targets) in &self.others {
            for change in changes_of(targets)? {
                let effect = model
                    .kernels()
                    .inner(&change.difference, gradient(change.site, change.position));
                scores.add(cell, prompt.index(), effect.into())?;
            }
        }
        for Neurons { whole, cells } in &self.layers {
            let mut effects = vec![0.0; model.dims().d_mlp];
            for change in changes_of(whole)? {
                let pairs = change.difference.iter().zip(gradient(change.site, change.position));
                for (effect, (difference, gradient)) in effects.iter_mut().zip(pairs) {
                    *effect += f64::from(difference * gradient);
                }
            }
            cells.iter().try_for_each(|&(cell, neuron)| {
                scores.add(cell, prompt.index(), effects[neuron])
            })?;
        }
        Ok(())
    }
}

/// What [`integrate`] needs of an experiment's prompts, once it is clear that they have gradients.
/// The caller reads the sites `changed` of each trace, and takes the gradients of those `wanted`.
pub(super) fn gradient_needs(
    experiment: &Experiment,
    cells: usize,
    steps: usize,
    changed: &[Site],
    wanted: &[Site],
) -> Result<Needs> {
    let source = experiment.chosen_source();
    if let Some(metric) = experiment.chosen_metric().filter(|metric| !metric.is_smooth()) {
        let problem =
            format!("{metric} has no gradient, so it can only be measured, not estimated");
        return Err(Error::Input(problem));
    }
    ensure!(steps > 0, "an estimate needs at least one step");
    limits::check("the number of steps", steps, limits::STEPS)?;
    if experiment.chosen_metric().is_some_and(Metric::is_kl) {
        ensure!(
            source.is_a_prompt(),
            "KL has no gradient at the clean prompt, so with this source it can only be measured, not estimated"
        );
        ensure!(
            steps > 1 || source == Source::Clean,
            "KL has no gradient at the clean prompt; take more than one step, or another metric"
        );
    }
    ensure!(
        steps == 1 || source.is_a_prompt(),
        "integrated gradients go from one prompt to the other, so they need the source `corrupt` or `clean`"
    );
    changed.iter().try_for_each(|&site| experiment.model().check_site(site))?;
    let keep = Keep::for_resuming().and_for_gradients().and(changed.iter().copied());
    let needs = Needs::new(cells).keep(keep).holding(Keep::only(wanted.iter().copied()));
    if steps == 1 {
        return Ok(needs);
    }
    // Each later step has traces of its own, which start from a mix of the two embeddings.
    Ok(needs.holding(Keep::for_gradients()).source_sites(embeddings(experiment.model())))
}

/// Takes the metric's gradient at `steps` points on the line from each prompt's embeddings towards
/// its donor's, of which the first is the prompt itself. `each` gets the prompt, the trace at that
/// point, and the gradients there. No gradient passes through values that the `held` targets set.
pub(super) fn integrate(
    chunk: &Chunk,
    steps: usize,
    sites: &[Site],
    held: &[Target],
    mut each: impl FnMut(&TracedPrompt, &Trace, SiteGradients) -> Result<()>,
) -> Result<()> {
    let prompts = chunk.prompts();
    let model = chunk.model();
    for step in 0..steps {
        let traces = if step == 0 {
            prompts.iter().map(|prompt| prompt.trace().clone()).collect()
        } else {
            let moved = prompts.iter().map(|prompt| {
                let towards = |site| towards_donor(prompt, site, step as f32 / steps as f32);
                Ok(prompt
                    .run()
                    .with_all(embeddings(model).map(towards).collect::<Result<Vec<_>>>()?))
            });
            model.record_all(moved.collect::<Result<Vec<_>>>()?, &Keep::for_gradients())?
        };
        let scored: Vec<_> = traces.iter().zip(prompts.iter().map(TracedPrompt::scorer)).collect();
        let mut objectives = Vec::new();
        for ((prompt, trace), start) in
            prompts.iter().zip(&traces).zip(model.metric_gradients(&scored)?)
        {
            objectives
                .push(Objective::new(trace, start.seeds).as_if_under(prompt.interventions(held)?));
        }
        model.backward_each(objectives, sites, Rule::gradient(), |index, gradients| {
            each(&prompts[index], &traces[index], gradients)
        })?;
    }
    Ok(())
}

/// The sites through which the tokens enter a model.
fn embeddings(model: &Model) -> impl Iterator<Item = Site> {
    [model.stream(0)].into_iter().chain(model.sites_of(SiteKind::PleEmbed))
}

/// Moves a prompt's embeddings a share of the way to its donor's.
///
/// It adds the step, and does not set the result, so that gradients go on to `Embed` and `PosEmbed`.
fn towards_donor(prompt: &TracedPrompt, site: Site, share: f32) -> Result<Intervention<'static>> {
    let donor = prompt.donor().ok_or_else(|| Error::Input("there is no other prompt".into()))?;
    let mut step = donor.activations(site)?.clone();
    for (step, start) in
        step.as_mut_slice().iter_mut().zip(prompt.trace().activations(site)?.as_slice())
    {
        *step = (*step - start) * share;
    }
    Ok(Intervention::add_each(site, step))
}

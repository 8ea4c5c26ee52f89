//! Running the backward pass: the public calls.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    hook::{BatchGradient, GradientHook},
    layers::backward,
    objective::{Objective, Rule, Seed, SiteGradients},
    state::{Backward, read_in_layer},
};
use crate::{
    Model, Purpose, Result, Site,
    SiteKind::{self, *},
    engine::{
        pass::{Footprint, Waiting, Wave, share_among_cores},
        run::{Activations, Keep, Trace},
    },
    error::ensure,
};

impl Model {
    /// The gradient of the sum of some seeds with respect to each of `sites`.
    ///
    /// Whatever the trace lacks is recomputed; [`Keep::for_gradients`] spares that. If the model's
    /// [budget](Self::with_memory) has no room for it all, that is done a layer at a time.
    ///
    /// # Errors
    /// If a seed or a site does not fit the model or the trace, or the trace was recorded under a
    /// closure or a changed pattern that lies after one of the sites.
    pub fn backward(
        &self,
        trace: &Trace,
        seeds: impl IntoIterator<Item = Seed>,
        sites: &[Site],
        rule: Rule,
    ) -> Result<SiteGradients> {
        let mut results = Vec::new();
        self.backward_each([Objective::new(trace, seeds)], sites, rule, |_, gradients| {
            results.push(gradients);
            Ok(())
        })?;
        Ok(results.swap_remove(0))
    }

    /// Like [`backward`](Self::backward) for many objectives, whose rows share each matrix product.
    /// `each` gets every objective's index and gradients, in order.
    ///
    /// A batch starts at its latest seed, so give objectives in the order of their seeds' layers.
    ///
    /// # Errors
    /// As for [`backward`](Self::backward), and if `each` fails.
    pub fn backward_each<'a>(
        &self,
        objectives: impl IntoIterator<Item = Objective<'a>>,
        sites: &[Site],
        rule: Rule,
        mut each: impl FnMut(usize, SiteGradients) -> Result<()>,
    ) -> Result<()> {
        let job = Job::new(self, sites, rule, None)?;
        let mut indices = 0..;
        job.in_waves(
            objectives,
            |back, layers| job.gradients(back, layers),
            |_, batch| {
                batch.into_iter().zip(&mut indices).try_for_each(|(one, index)| each(index, one))
            },
        )
    }

    /// Like [`backward_each`](Self::backward_each), but no gradient is handed back. The hook is
    /// shown each batch's gradients at `sites`, and `each` gets, batch by batch in order, the indices
    /// of its objectives and what the hook has gathered.
    ///
    /// # Errors
    /// As for [`backward`](Self::backward), if a site is a pattern or its scores, and if the hook or
    /// `each` fails.
    pub fn backward_hooked<'a, H: GradientHook>(
        &self,
        objectives: impl IntoIterator<Item = Objective<'a>>,
        sites: &[Site],
        rule: Rule,
        hook: &H,
        mut each: impl FnMut(Range<usize>, H::State) -> Result<()>,
    ) -> Result<()> {
        for site in sites {
            ensure!(!site.kind.has_keys(), "a hook cannot see a pattern or scores, as at {site}");
        }
        let job = Job::new(self, sites, rule, Some(hook.bytes_per_row()))?;
        let run = |back: Backward, layers| {
            let state = Mutex::new(H::State::default());
            // Only this batch's thread calls it, so the lock is never waited for.
            let visit = |batch: &mut BatchGradient| {
                hook.visit(&mut state.lock().unwrap_or_else(PoisonError::into_inner), batch)
            };
            let mut back = back;
            back.hook = Some(&visit);
            backward(&mut back, layers)?;
            drop(back);
            Ok(state.into_inner().unwrap_or_else(PoisonError::into_inner))
        };
        let mut done = 0;
        job.in_waves(objectives, run, |count, state| {
            done += count;
            each(done - count..done, state)
        })
    }

    /// The least memory in which the backward pass goes over so many tokens, beside the trace and
    /// the gradients that it reports.
    pub fn memory_for_gradients(&self, tokens: usize) -> usize {
        let sites = Keep::for_gradients().list(self);
        let bytes_of = |layer| Keep::only(read_in_layer(self, &sites, layer)).bytes(self, tokens);
        let layer = (0..self.dims().layers).map(bytes_of).max().unwrap_or(0);
        Footprint::of(self).of_backward(self, tokens, tokens) + layer + self.memory_for_pass(tokens)
    }
}

/// What all the objectives of one call have in common.
struct Job<'m> {
    model: &'m Model,
    sites: Arc<[Site]>,
    /// The first of the sites, under its canonical name.
    earliest: Site,
    rule: Rule,
    /// If a hook sees the sites and they are not reported, the bytes that it takes for each row.
    hook_bytes: Option<usize>,
}

impl<'m> Job<'m> {
    fn new(
        model: &'m Model,
        sites: &[Site],
        rule: Rule,
        hook_bytes: Option<usize>,
    ) -> Result<Self> {
        sites.iter().try_for_each(|&site| model.check_site(site))?;
        let canonical = sites.iter().map(|site| site.canonical(model.dims()));
        let earliest = canonical.min_by_key(|site| site.order());
        let earliest = earliest.unwrap_or(ResidPre.at(model.dims().layers));
        Ok(Self { model, sites: sites.into(), earliest, rule, hook_bytes })
    }

    /// Cuts the objectives into batches, and has each core `run` one at a time through its layers.
    /// `each` gets every batch's size and result, in order.
    fn in_waves<'a, R: Send>(
        &self,
        objectives: impl IntoIterator<Item = Objective<'a>>,
        run: impl Fn(Backward, Range<usize>) -> Result<R> + Sync,
        mut each: impl FnMut(usize, R) -> Result<()>,
    ) -> Result<()> {
        let model = self.model;
        let footprint = Footprint::of(model);
        let waiting = |objective| self.waiting(&footprint, objective);
        let mut objectives = objectives.into_iter().map(waiting).peekable();
        while objectives.peek().is_some() {
            let room = model.room_for(Purpose::Gradients, 0);
            let Wave { batches, at_once, working_bytes, result_bytes } =
                Wave::take(model, &footprint, room, &mut objectives)?;
            let by_layer = self.complete_traces(&batches, working_bytes + result_bytes)?;
            let _results = model.count_memory(result_bytes);
            let working = model.make_room(working_bytes);
            let at_once = if by_layer.is_some() { 1 } else { at_once };
            let results = share_among_cores(model, batches, at_once, &|kernels, batch| {
                let mut back = Backward::new(model, kernels, &batch, &self.sites, self.rule);
                back.recomputed = by_layer.as_deref();
                Ok((batch.len(), run(back, self.layers(batch.iter()))?))
            })?;
            drop(working);
            results.into_iter().try_for_each(|(count, result)| each(count, result))?;
        }
        Ok(())
    }

    /// Checks an objective, and works out what it takes.
    fn waiting<'a>(
        &self,
        footprint: &Footprint,
        objective: Objective<'a>,
    ) -> Result<Waiting<Objective<'a>>> {
        let model = self.model;
        objective.check(model, self.earliest, self.rule)?;
        let (rows, len) = (objective.positions.len(), objective.trace.tokens().len());
        let widths = self.sites.iter().map(|site| site.width(model.dims(), len));
        let reported = widths.sum::<usize>() * size_of::<f32>();
        let results = rows.saturating_mul(self.hook_bytes.unwrap_or(reported));
        Ok(Waiting::of_backward(model, footprint, objective, (rows, len), results))
    }

    /// The layers between the earliest site and the latest seed.
    fn layers<'a>(&self, objectives: impl Iterator<Item = &'a Objective<'a>>) -> Range<usize> {
        let layers_before = |seed: &Seed| {
            let site = seed.site.canonical(self.model.dims());
            site.layer + usize::from(site.kind > ResidPre)
        };
        let seeds = objectives.flat_map(|objective| &objective.seeds);
        self.earliest.layer..seeds.map(layers_before).fold(self.earliest.layer, usize::max)
    }

    /// Recomputes, for all the traces together, what the pass is going to read and they lack.
    /// If the budget has no room for that beside the wave, returns those sites instead.
    fn complete_traces(
        &self,
        batches: &[Vec<Objective>],
        wave_bytes: usize,
    ) -> Result<Option<Vec<Site>>> {
        let layers = self.layers(batches.iter().flatten());
        let has_plain_values =
            [Decay, VNormed].iter().all(|&it| self.model.sites_of(it).count() == 0);
        let is_skipped = |kind: SiteKind| match kind {
            // A DeltaNet has no pattern to read, and a norm on values needs its input.
            Q | K | V | QNormed | KNormed => self.rule.holds(Pattern) && has_plain_values,
            MlpNormed | Routing | MlpPre | MlpLinear | MlpParts | MlpRaw => self.rule.holds(MlpOut),
            _ => false,
        };
        let mut sites = Keep::for_gradients().list(self.model);
        sites.retain(|site| layers.contains(&site.layer) && !is_skipped(site.kind));
        if self.rule.holds(Pattern) {
            sites.extend(self.model.sites_of(Pattern).filter(|site| layers.contains(&site.layer)));
        }
        let mut traces: Vec<_> =
            batches.iter().flatten().map(|objective| objective.trace).collect();
        traces.dedup_by(|a, b| std::ptr::eq(*a, *b));
        let lacking = |trace: &&Trace| {
            let missing = sites.iter().copied().filter(|&site| trace.stored(site).is_none());
            let len = trace.tokens().len();
            missing.map(|site| len * site.width(self.model.dims(), len)).sum::<usize>()
        };
        let missing_bytes = traces.iter().map(lacking).sum::<usize>() * size_of::<f32>();
        // The traces would keep it after this call.
        if missing_bytes > self.model.room_for(Purpose::Cache, wave_bytes) {
            return Ok(Some(sites));
        }
        self.model.complete(&traces, &sites).map(|()| None)
    }

    /// Runs a batch, and gives each objective's gradients.
    fn gradients(&self, mut back: Backward, layers: Range<usize>) -> Result<Vec<SiteGradients>> {
        backward(&mut back, layers)?;
        let result = |(objective, tables): (&Objective, Vec<Option<Activations>>)| {
            let positions = objective.positions.clone();
            let or_zeros = |(table, site): (Option<Activations>, &Site)| {
                let width = site.width(self.model.dims(), objective.trace.tokens().len());
                table.unwrap_or_else(|| Activations::zeros(positions.len(), width))
            };
            let tables = tables.into_iter().zip(self.sites.iter()).map(or_zeros).collect();
            SiteGradients { sites: self.sites.clone(), positions, tables }
        };
        Ok(back.objectives.iter().zip(back.tables).map(result).collect())
    }
}

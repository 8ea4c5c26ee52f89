//! Recording traces, and recomputing what they did not keep.

use super::batch::{Finished, execute};
use crate::{
    Arithmetic, Model, Result, Site,
    engine::run::{Activations, Intervention, Keep, Logits, Run, Trace},
    error::ensure,
};

impl Model {
    /// Runs a prompt and records it, so that passes can resume from it.
    ///
    /// # Errors
    /// If the prompt is empty, longer than the context, or holds an id past the vocabulary.
    pub fn trace(&self, tokens: &[u32]) -> Result<Trace> {
        self.record(Run::new(tokens), &Keep::for_resuming())
    }

    /// Records any run, changed or not. What the run itself reads is not reported.
    ///
    /// ```
    /// use residuum::{Intervention, Keep, Model, Run, SiteKind};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let first = Intervention::zero(SiteKind::MlpOut.at(1));
    /// let second = Intervention::zero(SiteKind::Z.at(0)).head(2);
    /// let changed = model.record(Run::new(&[5, 17]).with(first.clone()), &Keep::default())?;
    ///
    /// // The first intervention still holds, although the second has its layer computed again.
    /// let resumed = model.run(Run::resume(&changed).with(second.clone()))?;
    /// let in_full = model.run(Run::new(&[5, 17]).with(first).with(second))?;
    /// assert_eq!(resumed.logits(), in_full.logits());
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`run`](Self::run), and if the run patches edges.
    pub fn record(&self, run: Run, keep: &Keep) -> Result<Trace> {
        Ok(self.record_all([run], keep)?.swap_remove(0))
    }

    /// Records many runs, whose rows share each matrix product.
    ///
    /// # Errors
    /// As for [`record`](Self::record).
    pub fn record_all<'a>(
        &self,
        runs: impl IntoIterator<Item = Run<'a>>,
        keep: &Keep,
    ) -> Result<Vec<Trace>> {
        self.record_each(runs.into_iter().map(|run| (run, keep)))
    }

    /// Records runs that each keep something else.
    pub(in crate::engine) fn record_each<'a, 'k>(
        &self,
        runs: impl Iterator<Item = (Run<'a>, &'k Keep)>,
    ) -> Result<Vec<Trace>> {
        let runs: Vec<_> = runs.collect();
        let lean_keeps = self.fit_traces(&runs)?;
        let runs = runs.into_iter().zip(&lean_keeps);
        let recording = |((mut run, keep), lean): ((Run<'a>, &'k Keep), _)| {
            let keep = Option::as_ref(lean).unwrap_or(keep);
            ensure!(run.edges.is_none(), "a run that patches edges cannot be recorded");
            ensure!(!run.swaps_weights(), "a run with swapped weights cannot be recorded");
            keep.sites.iter().try_for_each(|&site| self.check_site(site))?;
            self.check_tokens(run.tokens)?;
            run.check_changes(self)?;
            run.reads.clear();
            // The list has the engine's own names for sites, which callers cannot use.
            run.is_trusted = true;
            Ok((run.logits(Logits::None).read_all(keep.list(self)), keep))
        };
        let mut traces = Vec::new();
        execute(
            &self.with_arithmetic(Arithmetic::F32),
            runs.map(recording),
            |_, batch| batch.into_iter().map(|finished| self.trace_of(finished)).collect(),
            |trace| {
                traces.push(trace);
                Ok(())
            },
        )?;
        Ok(traces)
    }

    /// For each run, what its trace keeps instead, if the budget is too small for what was asked.
    fn fit_traces(&self, runs: &[(Run, &Keep)]) -> Result<Vec<Option<Keep>>> {
        let mut lean_keeps = vec![None; runs.len()];
        if self.memory().is_none() {
            return Ok(lean_keeps);
        }
        runs.iter().try_for_each(|(run, _)| self.check_tokens(run.tokens))?;
        let longest = runs.iter().map(|(run, _)| run.tokens.len()).max().unwrap_or(0);
        let pass_bytes = self.with_arithmetic(Arithmetic::F32).memory_for_pass(longest);
        let bytes = |lean_keeps: &[Option<Keep>]| {
            let sizes = runs.iter().zip(lean_keeps).map(|((run, keep), lean)| {
                lean.as_ref().unwrap_or(keep).bytes(self, run.tokens.len())
            });
            sizes.fold(0, usize::saturating_add)
        };
        // Traces are recorded to be used, so they must leave about as much again for that.
        if self.has_room_for(bytes(&lean_keeps).saturating_mul(2).saturating_add(pass_bytes)) {
            return Ok(lean_keeps);
        }
        for ((run, keep), lean) in runs.iter().zip(&mut lean_keeps) {
            // Nothing can be recomputed under a closure, and runs in int8 need every product.
            let has_closure = run.interventions.iter().any(Intervention::is_closure);
            *lean = (!has_closure && !keep.has_projections(self)).then(|| keep.lean(self));
        }
        let tokens: usize = runs.iter().map(|(run, _)| run.tokens.len()).sum();
        let what = format_args!("tracing {tokens} tokens");
        self.check_memory(what, bytes(&lean_keeps).saturating_add(pass_bytes))?;
        Ok(lean_keeps)
    }

    fn trace_of(&self, Finished { run, tag: keep, tables, .. }: Finished<&Keep>) -> Trace {
        // A run inherits its trace's standing changes, even on a model that has none.
        let of_trace = run.trace.and_then(|trace| trace.model().standing.clone());
        let model = Self { standing: self.standing.clone().or(of_trace), ..self.clone() };
        let mut trace = Trace::new(&model, run.tokens);
        let interventions = run.inherited(self.dims(), true).chain(&run.interventions);
        trace.interventions = interventions.map(|any| any.to_owned(run.prompt_len)).collect();
        trace.prompt_len = run.prompt_len;
        trace.is_resumable = keep.for_resuming;
        trace.has_projections = keep.has_projections(self);
        for (read, table) in run.reads.iter().zip(tables) {
            trace.store(read.site, table);
        }
        trace
    }

    /// Makes sure that each trace has some sites, and computes those that are missing together.
    pub(in crate::engine) fn complete(&self, traces: &[&Trace], sites: &[Site]) -> Result<()> {
        let runs = traces.iter().filter_map(|&trace| {
            let missing = sites.iter().copied().filter(|&site| trace.stored(site).is_none());
            let run = Run::resume(trace).logits(Logits::None).read_all(missing);
            (!run.reads.is_empty()).then_some(Ok((run, trace)))
        });
        execute(
            &self.unchanged().with_arithmetic(Arithmetic::F32),
            runs,
            |_, batch| batch,
            |Finished { run, tag: trace, tables, .. }| {
                for (read, table) in run.reads.iter().zip(tables) {
                    trace.store(read.site, table);
                }
                Ok(())
            },
        )
    }
}

impl Trace {
    /// The values of any site. What has to be recomputed is kept for the next call.
    ///
    /// # Errors
    /// If the model has no such site, or if it has to be recomputed and the trace was recorded
    /// under a closure.
    pub fn activations(&self, site: Site) -> Result<&Activations> {
        self.model().check_site(site)?;
        if let Some(table) = self.stored(site) {
            return Ok(table);
        }
        // No lock is held meanwhile: a thread that waits in the pool may be handed this very call.
        let run = Run::resume(self).logits(Logits::None).read(site);
        Ok(self.store(site, self.model().run(run)?.tables.swap_remove(0)))
    }
}

//! Running passes: the public calls.

use super::{
    batch::{Finished, execute, execute_as_one},
    footprint::check_largest,
    prefixes::Prefixes,
    unembed::map_logits,
};
use crate::{
    Model, Result, SiteKind,
    engine::run::{Activations, Hook, Output, Run},
    error::ensure,
    kernels::Kernels,
};

/// Runs that are searched together for common beginnings.
const WINDOW: usize = 1 << 13;

impl Model {
    /// The logits for the token after a prompt.
    ///
    /// # Errors
    /// If the prompt is empty, longer than the context, or holds an id past the vocabulary.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.run(Run::new(tokens))?.logits.into_vec())
    }

    /// Runs one pass.
    ///
    /// # Errors
    /// If the prompt, a site or an intervention does not fit the model, or the trace is that of
    /// another model. A clone counts as the same model, and a second load does not.
    pub fn run(&self, run: Run) -> Result<Output> {
        Ok(self.run_all([run])?.swap_remove(0))
    }

    /// Runs many passes, whose rows share each matrix product. Each result has the bits that it
    /// would have alone. A long beginning that several prompts have in common is computed once.
    ///
    /// # Errors
    /// If a prompt, a site or an intervention does not fit the model.
    pub fn run_all<'a>(&self, runs: impl IntoIterator<Item = Run<'a>>) -> Result<Vec<Output>> {
        let runs: Vec<Run> = runs.into_iter().collect();
        let sizes: Vec<usize> = runs.iter().map(|run| run.reported_bytes(self.dims())).collect();
        if runs.len() > 1 {
            let longest = runs.iter().map(|run| run.tokens.len()).max().unwrap_or(0);
            let bytes =
                sizes.iter().copied().fold(self.memory_for_pass(longest), usize::saturating_add);
            self.check_memory(format_args!("what {} runs report", runs.len()), bytes)?;
        }
        let mut outputs = Vec::new();
        self.run_each(runs, |index, mut output| {
            output.memory = Some(self.count_memory(sizes[index]).into());
            outputs.push(output);
            Ok(())
        })?;
        Ok(outputs)
    }

    /// Like [`run_all`](Self::run_all), as one batch in `f32` whose values a hook sees.
    ///
    /// # Errors
    /// As for [`run_all`](Self::run_all), and if the hook fails, changes a table's shape, or is at a
    /// site that the model lacks.
    pub fn run_hooked<'a>(
        &self,
        runs: impl IntoIterator<Item = Run<'a>>,
        hook: Hook<'a>,
    ) -> Result<Vec<Output>> {
        if hook.sites.is_empty() {
            return self.run_all(runs);
        }
        hook.sites.iter().try_for_each(|&site| self.check_site(site))?;
        let hooked = |run: Run<'a>| {
            ensure!(run.edges.is_none(), "a run that patches edges takes no hook");
            Ok(Run { hook: Some(hook), ..reading_final_stream(run) })
        };
        let runs = runs.into_iter().map(hooked).collect::<Result<_>>()?;
        Ok(outputs(self, &self.kernels, execute_as_one(self, runs)?))
    }

    /// Like [`run_all`](Self::run_all), in bounded memory: `each` gets every run's index and output,
    /// in order, and need not keep them.
    ///
    /// # Errors
    /// As for [`run_all`](Self::run_all), and if `each` fails.
    pub fn run_each<'a>(
        &self,
        runs: impl IntoIterator<Item = Run<'a>>,
        mut each: impl FnMut(usize, Output) -> Result<()>,
    ) -> Result<()> {
        let mut runs = runs.into_iter().peekable();
        let mut indices = 0..;
        while runs.peek().is_some() {
            let window: Vec<_> = runs.by_ref().take(WINDOW).map(reading_final_stream).collect();
            let prefixes = Prefixes::record(self, &window)?;
            let window = window.into_iter().enumerate();
            let window: Vec<_> = window.map(|(index, run)| prefixes.resume(index, run)).collect();
            check_largest(self, &window)?;
            execute(
                self,
                window.into_iter().map(|run| Ok((run, ()))),
                |kernels, batch| outputs(self, kernels, batch),
                |output| each(indices.next().unwrap_or_default(), output),
            )?;
        }
        Ok(())
    }
}

fn reading_final_stream(run: Run) -> Run {
    let positions = run.logit_positions();
    run.read_at(SiteKind::Final.at(0), positions)
}

/// Turns each run's last read, which is of the final stream, into its logits.
fn outputs(model: &Model, kernels: &Kernels, mut batch: Vec<Finished<()>>) -> Vec<Output> {
    let dims = *model.dims();
    let streams: Vec<_> = batch.iter_mut().filter_map(|finished| finished.tables.pop()).collect();
    let mut logits: Vec<_> =
        streams.iter().map(|stream| Activations::zeros(stream.positions(), dims.vocab)).collect();
    let rows: Vec<_> = streams.iter().flat_map(Activations::rows).collect();
    let places = logits.iter_mut().flat_map(|table| table.as_mut_slice().chunks_mut(dims.vocab));
    // Each row is written by one task, so its lock is never waited for.
    let places: Vec<_> = places.map(std::sync::Mutex::new).collect();
    map_logits(model, kernels, &rows, |row, logits| {
        if let Ok(mut place) = places[row].lock() {
            place.copy_from_slice(logits);
        }
    });
    drop(places);
    let output = |(Finished { run, tables, work, .. }, logits)| {
        let sites = run.reads[..tables.len()]
            .iter()
            .map(|read| (read.site, read.positions.start))
            .collect();
        Output { dims, sites, tables, logits, work, memory: None }
    };
    batch.into_iter().zip(logits).map(output).collect()
}

//! What is asked of the forward pass, and what comes back.

use std::{
    ops::{AddAssign, Range},
    sync::Arc,
};

use super::{Activations, Intervention, Trace, Wiring, batch::Engine};
use crate::{Dims, Model, Result, Site, SiteKind, error::ensure, limits};

/// One variant of a forward pass: a prompt, the changes to make, and what to report.
///
/// Only what the report depends on is computed. By default that is the last position's logits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Run<'a> {
    pub(crate) tokens: &'a [u32],
    /// Where rows that are not recomputed come from. Its tokens may differ, or stop earlier.
    pub(crate) base: Option<&'a Trace>,
    pub(crate) edits: Vec<Intervention<'a>>,
    /// How many of the tokens are the prompt, from whose end negative positions count.
    pub(crate) prompt: usize,
    /// The base has the edits already at positions below this.
    pub(crate) settled: usize,
    /// Edges that carry another prompt's terms. Such a run resumes from a trace, and has no edits.
    pub(crate) edges: Option<(&'a Wiring, &'a Trace)>,
    pub(crate) reads: Vec<(Site, Range<usize>)>,
    pub(crate) logits: Logits,
    /// The engine itself vouches for the edits and reads. They may then reach past the tokens so
    /// far, or name a site that callers cannot.
    pub(crate) checked: bool,
}

/// The positions whose logits a [`Run`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the pass stops at the last site that is read.
    None,
    /// The last position.
    Last,
    /// Every position.
    All,
}

impl<'a> Run<'a> {
    /// A full pass over a prompt.
    pub fn new(tokens: &'a [u32]) -> Self {
        let prompt = tokens.len();
        Self {
            tokens,
            base: None,
            edits: Vec::new(),
            prompt,
            settled: 0,
            edges: None,
            reads: Vec::new(),
            logits: Logits::Last,
            checked: false,
        }
    }

    /// A pass over a traced prompt that recomputes only what its interventions reach. The result
    /// has the same bits as a full pass with those interventions.
    pub fn resume(trace: &'a Trace) -> Self {
        Self { base: Some(trace), ..Self::new(trace.tokens()) }
    }

    /// Adds an intervention.
    pub fn with(self, intervention: Intervention<'a>) -> Self {
        self.with_all([intervention])
    }

    /// Adds several interventions.
    pub fn with_all(mut self, interventions: impl IntoIterator<Item = Intervention<'a>>) -> Self {
        self.edits.extend(interventions);
        self
    }

    /// Reports a site's values too, at every position, after any interventions there.
    pub fn read(self, site: Site) -> Self {
        self.read_all([site])
    }

    /// Reports several sites' values.
    pub fn read_all(mut self, sites: impl IntoIterator<Item = Site>) -> Self {
        let len = self.tokens.len();
        self.reads.extend(sites.into_iter().map(|site| (site, 0..len)));
        self
    }

    /// Chooses the positions whose logits are reported.
    pub fn logits(self, logits: Logits) -> Self {
        Self { logits, ..self }
    }

    /// Reports some positions of the stream before the final norm, as the last read.
    pub(crate) fn read_final(mut self, positions: Range<usize>) -> Self {
        self.reads.push((SiteKind::Final.at(0), positions));
        self
    }

    fn logit_positions(&self) -> Range<usize> {
        let len = self.tokens.len();
        match self.logits {
            Logits::None => len..len,
            Logits::Last => len.saturating_sub(1)..len,
            Logits::All => 0..len,
        }
    }

    /// The bytes of the activations that are reported.
    pub(crate) fn read_bytes(&self, dims: &Dims) -> usize {
        let size = |(site, positions): &(Site, Range<usize>)| {
            positions.len() * site.kind.width(dims, self.tokens.len())
        };
        self.reads.iter().map(size).fold(0, usize::saturating_add).saturating_mul(size_of::<f32>())
    }

    pub(crate) fn check(&self, model: &Model) -> Result<()> {
        model.check_tokens(self.tokens)?;
        let same_model = |trace: &Trace| Arc::ptr_eq(&trace.model.parts, &model.parts);
        ensure!(self.base.is_none_or(same_model), "the trace was recorded by another model");
        if !self.checked {
            self.edits
                .iter()
                .try_for_each(|edit| edit.check(model, self.prompt, self.tokens.len()))?;
            self.reads.iter().try_for_each(|&(site, _)| model.check_site(site))?;
        }
        let logits = self.logit_positions().len() * model.dims().vocab * size_of::<f32>();
        let bytes = self.read_bytes(model.dims()).saturating_add(logits);
        limits::check(
            "the size in bytes of one prompt's activations and logits",
            bytes,
            limits::ACTIVATION_BYTES,
        )
    }
}

/// How much a result took to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// The pairs of a layer and a position in which any projection or attention was computed.
    /// A pass that computes everything has `layers · tokens`.
    pub rows: u64,
    /// The queries, one head at one position, whose attention was computed.
    pub queries: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.queries += other.queries;
    }
}

/// The result of a [`Run`].
#[derive(Clone, Debug)]
pub struct Output {
    dims: Dims,
    sites: Vec<(Site, Activations)>,
    logits: Activations,
    work: Work,
}

impl Output {
    /// A row of `vocab` logits for each position that was asked for. With [`Logits::Last`], the
    /// table is one row, so `as_slice` is that row.
    pub fn logits(&self) -> &Activations {
        &self.logits
    }

    /// The values of a site, if the run read it.
    pub fn activations(&self, site: Site) -> Option<&Activations> {
        let site = site.canonical(&self.dims);
        self.sites
            .iter()
            .find(|(read, _)| read.canonical(&self.dims) == site)
            .map(|(_, values)| values)
    }

    /// How much was computed.
    pub fn work(&self) -> Work {
        self.work
    }
}

impl Model {
    /// The logits for the token after a prompt.
    ///
    /// # Errors
    /// If the prompt is empty, longer than the context, or holds an id past the vocabulary.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.run(Run::new(tokens))?.logits.values)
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
    /// would have alone.
    ///
    /// # Errors
    /// If a prompt, a site or an intervention does not fit the model.
    pub fn run_all<'a>(&self, runs: impl IntoIterator<Item = Run<'a>>) -> Result<Vec<Output>> {
        let dims = *self.dims();
        let mut outputs = Vec::new();
        let with_final = |run: Run<'a>| {
            let positions = run.logit_positions();
            (run.read_final(positions), ())
        };
        Engine::new(self).stream(runs.into_iter().map(with_final), |head, mut done| {
            let finals: Vec<_> =
                done.iter_mut().map(|done| done.tables.pop().unwrap_or_default()).collect();
            let mut logits: Vec<_> = finals
                .iter()
                .map(|rows| Activations::zeros(rows.positions(), dims.vocab))
                .collect();
            let rows: Vec<_> = finals.iter().flat_map(Activations::rows).collect();
            let mut places: Vec<_> =
                logits.iter_mut().flat_map(|table| table.values.chunks_mut(dims.vocab)).collect();
            head.logits(&rows, &mut places, |place, logits| place.copy_from_slice(logits));
            outputs.extend(done.into_iter().zip(logits).map(|(done, logits)| {
                let sites = done.run.reads.iter().map(|&(site, _)| site).zip(done.tables).collect();
                Output { dims, sites, logits, work: done.work }
            }));
        })?;
        Ok(outputs)
    }
}

//! A few prompts whose traces are in memory together, and every cell on them.

use super::{Experiment, Source};
use crate::{
    Model, Result, Site,
    engine::{
        Activations, Example, Intervention, Metric, Run, Target, Trace, batch::Engine,
        intervention::Positions, metric::Probe, plan::shared_prefix, target::Change,
    },
};

/// The memory that a chunk's traces may take.
const TRACE_BYTES: usize = 48 << 20;
/// However large the model, a chunk may have this many tokens.
const LEAST_TOKENS: usize = 128;
/// Reading the weights once more takes about as long as computing this many rows.
const ROWS_FOR_A_PASS: usize = 32;

/// A prompt with the tokens that its metric needs after it.
pub(super) struct Sequence<'a> {
    pub index: usize,
    example: &'a Example,
    probe: Probe,
    /// Whether this is its example's last sequence.
    pub completes: bool,
    /// What is run and changed.
    tokens: Vec<u32>,
    /// What values are patched in from, if from one prompt.
    donor: Option<Vec<u32>>,
}

impl<'a> Sequence<'a> {
    pub fn all(
        experiment: &Experiment<'a>,
        index: usize,
    ) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let example = &experiment.task[index];
        let (clean, corrupt) = (&example.clean[..], example.corrupt.as_deref().unwrap_or_default());
        let (prompt, donor) = match experiment.source {
            Source::Corrupt => (clean, Some(corrupt)),
            Source::Clean => (corrupt, Some(clean)),
            Source::Zero | Source::Mean | Source::CorruptMean => (clean, None),
        };
        let probes = experiment.metric.probes(experiment.model, example)?;
        let count = probes.len();
        Ok(probes.into_iter().enumerate().map(move |(number, probe)| {
            let extend = |prompt: &[u32]| [prompt, &probe.continuation].concat();
            Self {
                index,
                example,
                completes: number + 1 == count,
                tokens: extend(prompt),
                donor: donor.map(extend),
                probe,
            }
        }))
    }

    /// The positions before the first token that differs from the donor's.
    fn shared(&self) -> usize {
        self.donor.as_ref().map_or(0, |donor| shared_prefix(&self.tokens, donor))
    }
}

pub(crate) struct Chunk<'a> {
    source: Source,
    pub(super) sequences: Vec<Sequence<'a>>,
    traces: Vec<Trace>,
    /// The sites that take values from the source, sorted.
    sites: &'a [Site],
    /// By site.
    means: &'a [Activations],
    /// By sequence, if they have donors: those sites, and the final stream if the metric wants it.
    donors: Vec<Trace>,
}

impl<'a> Chunk<'a> {
    pub(super) fn has_room(
        model: &Model,
        cells: usize,
        sequences: &[Sequence],
        next: &Sequence,
    ) -> bool {
        let dims = model.dims();
        let token_bytes = (dims.layers + 1)
            * (4 * dims.d_model + 2 * (dims.heads + dims.kv_heads) * dims.d_head)
            * 4;
        let tokens: usize =
            sequences.iter().chain([next]).map(|sequence| sequence.tokens.len()).sum();
        // Each sequence also holds a figure for each cell, and perhaps a whole distribution.
        let own_bytes = (sequences.len() + 1) * (8 * cells + 12 * dims.vocab);
        sequences.is_empty()
            || (tokens <= (TRACE_BYTES / token_bytes).max(LEAST_TOKENS) && own_bytes <= TRACE_BYTES)
    }

    /// Traces the sequences, and runs their donors as far as the sites.
    pub(super) fn record(
        experiment: &Experiment,
        engine: &mut Engine,
        mut sequences: Vec<Sequence<'a>>,
        sites: &'a [Site],
        means: &'a [Activations],
    ) -> Result<Self> {
        let (model, source, count) = (experiment.model, experiment.source, sequences.len());
        let clean_is_donor = source == Source::Clean && experiment.metric == Metric::Kl;
        let last = model.stream(model.dims().layers);
        let read = || sites.iter().copied().chain(clean_is_donor.then_some(last));
        let prompts = sequences.iter().filter_map(|sequence| sequence.donor.as_deref());
        let donors = prompts.clone().map(|tokens| Run::new(tokens).read_all(read()));
        // A donor either joins the batch, or waits to take its leading rows from the trace.
        let waits = sequences.iter().map(Sequence::shared).sum::<usize>() >= ROWS_FOR_A_PASS;
        let recordings = sequences.iter().map(|sequence| Trace::recording(model, &sequence.tokens));
        let mut tables = engine.read(recordings.chain(donors.clone().filter(|_| !waits)))?;
        let mut donated = tables.split_off(count);
        let traces: Vec<_> = sequences
            .iter()
            .zip(tables)
            .map(|(s, tables)| Trace::new(model, &s.tokens, tables))
            .collect();
        if waits {
            donated = engine
                .read(donors.zip(&traces).map(|(run, trace)| Run { base: Some(trace), ..run }))?;
        }
        let donors: Vec<_> = (prompts.zip(donated))
            .map(|(tokens, tables)| Trace::partial(model, tokens, read().zip(tables)))
            .collect();

        if experiment.metric == Metric::Kl {
            let clean = if clean_is_donor { &donors } else { &traces };
            let last_row =
                |index: usize| clean[index].activations(last).map(|t| t.row(t.positions() - 1));
            let rows = (0..count).map(last_row).collect::<Result<Vec<_>>>()?;
            engine.head.logits(&rows, &mut sequences, |sequence, logits| {
                sequence.probe.compare_with(&model.kernels, logits)
            });
        }
        Ok(Self { source, sequences, traces, sites, means, donors })
    }

    /// The number of sequences.
    pub fn len(&self) -> usize {
        self.sequences.len()
    }

    pub fn probe(&self, at: usize) -> &Probe {
        &self.sequences[at].probe
    }

    pub fn example(&self, at: usize) -> &Example {
        self.sequences[at].example
    }

    /// The positions before a sequence first differs from its donor.
    pub fn shared(&self, at: usize) -> usize {
        self.sequences[at].shared()
    }

    pub fn trace(&self, at: usize) -> &Trace {
        &self.traces[at]
    }

    /// The other prompt's values at the chunk's sites, if the source is a prompt.
    pub fn donor(&self, at: usize) -> Option<&Trace> {
        self.donors.get(at)
    }

    /// A sequence, unchanged.
    pub fn run(&self, at: usize) -> Run<'_> {
        Run { prompt: self.example(at).clean.len(), ..Run::resume(&self.traces[at]) }
    }

    /// A sequence under a cell's changes.
    pub fn changed<'s>(&'s self, cell: &'s [Target], at: usize) -> Run<'s> {
        self.run(at).with_all(cell.iter().filter_map(|target| self.intervention(cell, target, at)))
    }

    /// Each cell on each sequence, with their indices, unless it can change nothing there.
    pub fn cells<'s>(
        &'s self,
        cells: &'s [Vec<Target>],
    ) -> impl Iterator<Item = (Run<'s>, usize, usize)> {
        self.pairs(cells.len())
            .map(|(cell, at)| (self.changed(&cells[cell], at), cell, at))
            .filter(|(run, ..)| !run.edits.is_empty())
    }

    /// Each of some cells with each sequence.
    pub fn pairs(&self, cells: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let count = self.len();
        (0..cells).flat_map(move |cell| (0..count).map(move |at| (cell, at)))
    }

    /// A target as it applies to one sequence, unless it can change nothing there.
    fn intervention<'s>(
        &'s self,
        cell: &[Target],
        target: &'s Target,
        at: usize,
    ) -> Option<Intervention<'s>> {
        let (sequence, site) = (&self.sequences[at], target.site);
        let mut open = 0..sequence.tokens.len();
        let mean = || {
            let found = self.sites.binary_search_by_key(&site.order(), |site| site.order());
            self.means.get(found.ok()?)
        };
        // Where two prompts are the same so far, a patch changes nothing, unless it undoes steering.
        if matches!(target.change, Change::Source | Change::Freeze)
            && cell.iter().all(|other| matches!(other.change, Change::Source | Change::Freeze))
        {
            open.start = sequence.shared();
        }
        let mut edit = match (&target.change, self.source) {
            (Change::Add(vector), _) => Intervention::add(site, &vector[..]),
            (Change::ProjectOut(vector), _) => Intervention::project_out(site, &vector[..]),
            (Change::Freeze, _) => {
                Intervention::patch(site, self.traces[at].activations(site).ok()?)
            }
            (Change::Source, Source::Zero) => Intervention::zero(site),
            (Change::Source, Source::Mean) => Intervention::replace(site, mean()?.as_slice()),
            (Change::Source, Source::CorruptMean) => {
                // The corrupt prompts have no mean at an answer's tokens.
                open.end = sequence.example.clean.len();
                Intervention::patch(site, mean()?)
            }
            (Change::Source, Source::Corrupt | Source::Clean) => {
                Intervention::patch(site, self.donors[at].activations(site).ok()?)
            }
        };
        edit.part = target.part;
        edit.positions = match target.at.resolve(sequence.example).ok()? {
            None => Positions::Range(open),
            Some(listed) => Positions::List(
                listed.into_iter().filter(|p| open.contains(p)).map(usize::cast_signed).collect(),
            ),
        };
        let changes =
            edit.positions(sequence.example.clean.len(), sequence.tokens.len()).next().is_some();
        changes.then_some(edit)
    }
}

//! A few prompts whose traces are in memory together, and every cell on them.

use super::{Experiment, Source, Tally};
use crate::{
    Model, Result, Site,
    engine::{
        Activations, Example, Intervention, Metric, Run, Target, Trace,
        batch::Engine,
        intervention::Positions,
        metric::{Probe, score},
        plan::shared_prefix,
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
    index: usize,
    example: &'a Example,
    probe: Probe,
    /// Whether this is its example's last sequence.
    completes: bool,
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

pub(super) struct Chunk<'a> {
    source: Source,
    sequences: Vec<Sequence<'a>>,
    traces: Vec<Trace>,
    /// The sites that take values from the source, sorted.
    sites: &'a [Site],
    /// By site.
    means: &'a [Activations],
    /// By sequence, then site, then the last row of the final stream if the metric wants it.
    donated: Vec<Vec<Activations>>,
}

impl<'a> Chunk<'a> {
    pub fn has_room(model: &Model, cells: usize, sequences: &[Sequence], next: &Sequence) -> bool {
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
    pub fn record(
        experiment: &Experiment,
        engine: &mut Engine,
        mut sequences: Vec<Sequence<'a>>,
        sites: &'a [Site],
        means: &'a [Activations],
    ) -> Result<Self> {
        let (model, source, count) = (experiment.model, experiment.source, sequences.len());
        let clean_is_donor = source == Source::Clean && experiment.metric == Metric::Kl;
        let donor_run = |tokens| {
            let run = Run::new(tokens).read_all(sites.iter().copied());
            if clean_is_donor { run.read_final(tokens.len() - 1..tokens.len()) } else { run }
        };
        let donors =
            sequences.iter().filter_map(|sequence| sequence.donor.as_deref()).map(donor_run);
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

        if experiment.metric == Metric::Kl {
            let last = model.stream(model.dims().layers);
            let stream = |index: usize| {
                if clean_is_donor {
                    Ok(&donated[index][sites.len()])
                } else {
                    traces[index].activations(last)
                }
            };
            let last_row = |index| stream(index).map(|table| table.row(table.positions() - 1));
            let rows = (0..count).map(last_row).collect::<Result<Vec<_>>>()?;
            engine.head.logits(&rows, &mut sequences, |sequence, logits| {
                sequence.probe.compare_with(&model.kernels, logits)
            });
        }
        Ok(Self { source, sequences, traces, sites, means, donated })
    }

    /// Runs the unchanged sequences and every cell on them, and adds the figures to the tally.
    pub fn measure(
        &self,
        engine: &mut Engine,
        cells: &[Vec<Target>],
        tally: &mut Tally,
        progress: &mut impl FnMut(usize),
    ) -> Result<()> {
        let count = self.sequences.len();
        // Row 0 is the baseline. A cell that changes nothing is not run, and keeps that figure.
        let mut figures = vec![None; (1 + cells.len()) * count];
        let pairs = std::iter::once(&[][..])
            .chain(cells.iter().map(Vec::as_slice))
            .flat_map(|cell| (0..count).map(move |at| (cell, at)));
        let runs = pairs.enumerate().filter_map(|(place, (cell, at))| {
            let (sequence, edits) = (
                &self.sequences[at],
                cell.iter().filter_map(|target| self.intervention(cell, target, at)),
            );
            let run = Run {
                prompt: sequence.example.clean.len(),
                ..Run::resume(&self.traces[at]).with_all(edits)
            };
            (place < count || !run.edits.is_empty())
                .then(|| (run.read_final(sequence.probe.reads()), place))
        });
        let mut reported = count;
        engine.stream(runs, |head, batch| {
            let scored: Vec<_> = batch
                .iter()
                .map(|done| {
                    (&self.sequences[done.tag % count].probe, done.run.tokens, &done.tables[0])
                })
                .collect();
            for (done, figure) in batch.iter().zip(score(head, &scored)) {
                figures[done.tag] = Some(figure);
                tally.work += done.work;
            }
            let reached = batch.last().map_or(0, |done| done.tag + 1).max(reported);
            progress(reached - std::mem::replace(&mut reported, reached));
        })?;
        progress(figures.len() - reported);
        for (at, sequence) in self.sequences.iter().enumerate() {
            let column = figures[at..]
                .iter()
                .step_by(count)
                .map(|figure| figure.or(figures[at]).unwrap_or(f64::NAN));
            tally.add(sequence.index, column, sequence.completes);
        }
        Ok(())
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
        let which = self
            .sites
            .binary_search_by_key(&(site.layer, site.kind), |site| (site.layer, site.kind))
            .ok();
        let mut edit = match (&target.added, self.source) {
            (Some(vector), _) => Intervention::add(site, &vector[..]),
            (None, Source::Zero) => Intervention::zero(site),
            (None, Source::Mean) => Intervention::replace(site, self.means[which?].as_slice()),
            (None, Source::CorruptMean) => {
                // The corrupt prompts have no mean at an answer's tokens.
                open.end = sequence.example.clean.len();
                Intervention::patch(site, &self.means[which?])
            }
            (None, Source::Corrupt | Source::Clean) => {
                // Where the two prompts are the same so far, a patch changes nothing, unless it undoes steering.
                open.start = if cell.iter().all(|other| other.added.is_none()) {
                    sequence.shared()
                } else {
                    0
                };
                Intervention::patch(site, &self.donated[at][which?])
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

//! A trace's gradients, and how a run's ledger reads in the metric's units.

use crate::{
    Model, Reservation, Result, Site, SiteKind,
    engine::{
        backward::{Objective, Rule},
        measure::scorer::{Formula, Scorer},
        pass::Unembedded,
        run::{Activations, GATES, Gate, Gradients, Keep, Ledger, Run, Skipping, Trace, same_bits},
    },
    kernels::Matrix,
};

/// One trace's gradients under one scorer, by which runs that resume from it skip. See
/// [`Attempt::guide`](crate::Attempt::guide).
#[derive(Debug)]
pub struct Guide {
    gradients: Gradients,
    /// The scorer's figure on the trace.
    pub(in crate::engine::measure) baseline: f64,
    /// Each scored row of the trace's final stream, with its share of that figure.
    scored: Vec<(Vec<f32>, f64)>,
    /// The scored rows after the final norm, and their logits, if the scorer reads logits.
    unembedded: Option<[Matrix; 2]>,
    /// For each of those rows, its likeliest tokens and those that the scorer names.
    decisive: Vec<Vec<u32>>,
    _memory: Reservation,
}

/// The part of the model that some runs change, and that their guides must therefore cover.
#[derive(Clone, Debug)]
pub(in crate::engine::measure) struct Reach {
    /// The sites of the changes, and the gates from the first of those on.
    sites: Vec<Site>,
}

impl Reach {
    pub fn of(model: &Model, changed: impl Iterator<Item = Site>) -> Self {
        let dims = model.dims();
        let mut sites: Vec<Site> = changed.collect();
        let order = |site: &Site| site.canonical(dims).order();
        let first = sites.iter().map(order).min().unwrap_or((0, SiteKind::ResidPre));
        // These are too wide to keep, and the next gate is not far.
        sites.retain(|site| !site.kind.has_keys() && site.kind != SiteKind::AttnResult);
        let is_gate = |site: &Site| GATES.contains(&site.kind) || site.kind == SiteKind::Final;
        sites.extend(model.all_sites().into_iter().filter(is_gate).filter(|at| order(at) >= first));
        sites.sort_by_key(order);
        sites.dedup_by_key(|site| order(site));
        Self { sites }
    }

    /// What a trace keeps, to have a guide and be resumed from.
    pub fn keep(&self) -> Keep {
        Keep::for_resuming().and_for_gradients().and_for_approximating().and(self.sites.clone())
    }

    /// The memory of a guide over some rows, of which `unembedded` have their logits scored.
    pub fn bytes(&self, model: &Model, rows: usize, unembedded: usize) -> usize {
        let dims = model.dims();
        let logits = [dims.d_model, dims.vocab].map(|width| Matrix::bytes_for(unembedded, width));
        Keep::only(self.sites.clone()).bytes(model, rows) + logits[0] + logits[1]
    }
}

/// What a guide is made for.
pub(in crate::engine::measure) struct Guided<'a> {
    pub trace: &'a Trace,
    pub scorer: &'a Scorer<'a>,
    /// No run changes an earlier position.
    pub first_position: usize,
    /// If the scorer is a divergence from the trace's own prediction: a seed for its probe.
    pub flat: Option<u64>,
}

impl Guide {
    pub(in crate::engine::measure) fn all<'g>(
        model: &Model,
        reach: &Reach,
        guided: &[Guided<'g>],
    ) -> Result<Vec<Self>> {
        let probing = |one: &Guided<'g>| {
            one.flat.map(|seed| Scorer { formula: Formula::Probe(seed), ..one.scorer.clone() })
        };
        let scorers: Vec<_> = guided.iter().map(probing).collect();
        let scored = guided.iter().zip(&scorers);
        let scored: Vec<_> =
            scored.map(|(one, probe)| (one.trace, probe.as_ref().unwrap_or(one.scorer))).collect();
        let starts = model.metric_gradients(&scored)?;
        let shares: Vec<_> = starts.iter().map(|start| start.shares.clone()).collect();
        let first_of = |one: &Guided| one.first_position.min(one.scorer.positions().start);
        let objectives = guided.iter().zip(starts).map(|(one, start)| {
            let positions = first_of(one)..one.trace.tokens().len();
            Objective::new(one.trace, start.seeds).positions(positions)
        });
        let mut unembedded = unembed(model, guided)?.into_iter();

        let mut guides = Vec::new();
        model.backward_each(objectives, &reach.sites, Rule::gradient(), |index, found| {
            let one = &guided[index];
            let first_position = first_of(one);
            let mut gates = Vec::new();
            gates.resize_with((model.dims().layers + 1) * SiteKind::COUNT, || None);
            for (&site, gradient) in reach.sites.iter().zip(found.tables()) {
                let values = one.trace.activations(site)?.rows().skip(first_position);
                gates[Gradients::index(site.canonical(model.dims()))] =
                    Some(gate(model, gradient, values));
            }
            distrust_if_flat(&mut gates);
            let unembedded: Option<[Matrix; 2]> = unembedded.next().flatten();
            let scored_rows = unembedded.as_ref().map_or(0, |[normed, _]| normed.rows());
            let bytes = reach.bytes(model, found.positions().len(), scored_rows);
            let stream = one.trace.activations(SiteKind::Final.at(0))?;
            let rows = one.scorer.positions.iter().map(|&position| stream[position].to_vec());
            let decisive = |(logits, &position): (&[f32], &usize)| {
                one.scorer.decisive_tokens(one.trace.tokens(), position, logits)
            };
            let logits = unembedded.iter().flat_map(|[_, logits]| logits.iter());
            guides.push(Self {
                decisive: logits.zip(&one.scorer.positions).map(decisive).collect(),
                scored: rows.zip(shares[index].iter().copied()).collect(),
                gradients: Gradients {
                    first_position,
                    gates,
                    are_of_curvature: one.flat.is_some(),
                },
                baseline: one.scorer.total(&shares[index]),
                unembedded,
                _memory: model.count_memory(bytes),
            });
            Ok(())
        })?;
        Ok(guides)
    }

    /// Lets a run skip, at a threshold in the metric's units.
    pub(super) fn lead<'a>(&'a self, model: &Model, mut run: Run<'a>, threshold: f64) -> Run<'a> {
        // A divergence is half the square of what the gradients measure.
        let threshold =
            if self.gradients.are_of_curvature { 0.02 * threshold.sqrt() } else { threshold };
        let from = run.changed_sites(model.dims()).max_by_key(|site| site.order());
        run.skipping = from.filter(|_| run.edges.is_none()).map(|from| Skipping {
            gradients: &self.gradients,
            threshold,
            from,
        });
        run.rounds_logits = self.unembedded.is_some();
        run
    }

    /// The share of the figure that the `index`th scored row has, if that row is the trace's.
    pub(in crate::engine::measure) fn share_if_unchanged(
        &self,
        index: usize,
        row: &[f32],
    ) -> Option<f64> {
        let (unchanged, share) = &self.scored[index];
        same_bits(unchanged, row).then_some(*share)
    }

    /// The trace's side of the `index`th scored row, for unembedding a change of it in int8.
    pub(in crate::engine::measure) fn unembedded(&self, index: usize) -> Option<Unembedded<'_>> {
        let [normed, logits] = self.unembedded.as_ref()?.each_ref().map(|table| table.row(index));
        Some(Unembedded { normed, logits, decisive: &self.decisive[index] })
    }

    /// Joins the figure of what a run computed with its ledger.
    pub(super) fn read(&self, scorer: &Scorer, computed: f64, ledger: &Ledger) -> Reading {
        let skipped = ledger.skipped.sqrt();
        if self.gradients.are_of_curvature {
            // The credit is one draw of how far the skipped rows would have moved the logits.
            let figure = if ledger.skipped > 0.0 {
                computed + 0.5 * ledger.credit.powi(2)
            } else {
                computed
            };
            let slope = (2.0 * figure.max(0.0)).sqrt() + skipped;
            return Reading {
                figure,
                skipped: slope * skipped,
                slope,
                bend: figure,
                surprise: 0.0,
            };
        }
        let figure = if ledger.skipped > 0.0 { computed + ledger.credit } else { computed };
        // A probability near 0 or 1 has a small gradient, which grows as the logits move. So the
        // scores understate what was skipped, by as much as it may have grown.
        let slope = scorer.steepness(self.baseline, self.baseline).map_or(1.0, |at_start| {
            let on_the_way = scorer.steepness(self.baseline, computed).unwrap_or(at_start);
            let unseen_logits = (ledger.credit.abs() + 30.0 * skipped) / at_start;
            (on_the_way * libm::exp(unseen_logits)).min(1.0) / at_start
        });
        let bend = figure - self.baseline - ledger.estimate;
        Reading {
            figure,
            surprise: bend,
            skipped: slope * skipped + 0.2 * (slope - 1.0) * ledger.credit.abs(),
            slope,
            bend,
        }
    }
}

/// One run's result, in the metric's units.
pub(super) struct Reading {
    pub figure: f64,
    /// The root of the sum of the squared scores of its skipped rows.
    pub skipped: f64,
    /// What turns a size in its ledger into these units.
    pub slope: f64,
    /// How far its effect is from the first-order estimate.
    pub bend: f64,
    /// The part of that which the slope does not account for.
    pub surprise: f64,
}

fn gate<'a>(
    model: &Model,
    gradient: &Activations,
    values: impl Iterator<Item = &'a [f32]>,
) -> Gate {
    let squared = |row: &[f32]| match model.kernels.sum_products(row, row) {
        ..1e-25 => row.iter().map(|&x| f64::from(x).powi(2)).sum(),
        sum => f64::from(sum),
    };
    let squares = gradient.rows().zip(values);
    let squares = squares.map(|(of, values)| [squared(of) / of.len() as f64, squared(values)]);
    Gate { gradient: gradient.clone(), squares: squares.collect() }
}

/// A gradient near the least `f32`, as that of a long answer's probability can be, has lost its digits.
/// It then counts as infinite, so that no row is skipped and no rounding passes.
fn distrust_if_flat(gates: &mut [Option<Gate>]) {
    let mut rows = gates.iter().flatten().flat_map(|gate| &gate.squares);
    if rows.all(|&[gradient, _]| gradient < 1e-60) {
        let rows = gates.iter_mut().flatten().flat_map(|gate| &mut gate.squares);
        rows.for_each(|[gradient, _]| *gradient = f64::INFINITY);
    }
}

/// For each trace whose scorer reads logits, its scored rows after the final norm, and their logits.
fn unembed(model: &Model, guided: &[Guided]) -> Result<Vec<Option<[Matrix; 2]>>> {
    let mut rows = Vec::new();
    for one in guided.iter().filter(|one| !one.scorer.skips_logits()) {
        let stream = one.trace.activations(SiteKind::Final.at(0))?;
        rows.extend(one.scorer.positions.iter().map(|&position| &stream[position]));
    }
    let normed = model.kernels.normalized(rows.len(), |row| rows[row], model.final_norm());
    let logits = model.unembedding().apply(&model.kernels, &normed);
    if let [only] = guided {
        return Ok(vec![(!only.scorer.skips_logits()).then_some([normed, logits])]);
    }
    let mut tables = [&normed, &logits].map(|table| (table.columns(), table.iter()));
    let own = |one: &Guided| {
        let count = one.scorer.positions.len();
        let take =
            |(width, rows): &mut (usize, _)| Matrix::from_rows(*width, Iterator::take(rows, count));
        (!one.scorer.skips_logits()).then(|| tables.each_mut().map(take))
    };
    Ok(guided.iter().map(own).collect())
}

impl Scorer<'_> {
    /// For a figure that flattens out: its largest slope in the logits between two of its values.
    pub(super) fn steepness(&self, from: f64, to: f64) -> Option<f64> {
        let slope = match self.formula {
            Formula::Prob { .. } => {
                let nearest_half = 0.5f64.clamp(from.abs().min(to.abs()), from.abs().max(to.abs()));
                nearest_half * (1.0 - nearest_half)
            }
            Formula::LogProb { .. } => -libm::expm1(from.min(to)),
            Formula::Loss => -libm::expm1(-from.max(to)),
            _ => return None,
        };
        Some(slope.max(f64::from(f32::MIN_POSITIVE)))
    }
}

//! Gathers the evidence on each point of a dump.
//!
//! The plain model is run so that at each point of the dump it goes on from the dump's values. What
//! differs at the next point is then that step's own error. The same run is repeated under
//! [`Noise`], which shows what rounding does there.

use std::{
    collections::{HashMap, HashSet},
    ops::{Range, RangeInclusive},
};

use rayon::prelude::*;

use super::{
    Dump, Precision, Table,
    evidence::{Difference, Evidence, Row, is_tied, largest, size},
    noise::Rounding,
    pass::{PASSES, Pass, last_start, parts, rows_in_part},
    point::Point,
    step::Step,
};
use crate::{
    Result,
    SiteKind::{AttnOut, MlpOut, ResidPost, Routing},
};

/// Called with the stream of a plain pass from the tokens, after each number of layers.
pub(super) type OnStream<'a> = &'a mut dyn FnMut(usize, &Table) -> Result<()>;

pub(super) struct Measurement<'a> {
    pub dump: &'a Dump,
    rounding: Rounding,
    /// The points that are checked, in the order of the forward pass.
    pub points: Vec<Point>,
    pub evidence: HashMap<Point, Evidence>,
    /// For each point, the largest value of a plain pass from the tokens, and the dump's largest
    /// distance from that pass.
    pub from_tokens: HashMap<Point, (f64, f64)>,
    /// The size at each position of what each sublayer adds, and of the stream after each layer.
    pub sizes: HashMap<Point, Vec<f64>>,
    pub rows_in_part: usize,
}

impl<'a> Measurement<'a> {
    pub fn take(dump: &'a Dump, precision: Precision, on_stream: OnStream) -> Result<Self> {
        let len = dump.checked_len();
        let is_given =
            |point: &Point| dump.tables.get(point).is_some_and(|g| g.positions.start < len);
        let mut points = Point::all(&dump.model);
        points.retain(|point| is_given(point) && dump.covers(*point));
        let rows_in_part = rows_in_part(&dump.model, dump.tokens.len())?;
        let (evidence, from_tokens, sizes) = Default::default();
        let rounding = Rounding::of(dump, precision);
        let mut all = Self { dump, rounding, points, evidence, from_tokens, sizes, rows_in_part };
        if let Some(last) = all.points.last() {
            all.run(0..=last.stage(&dump.model), 0..PASSES - 2, Some(on_stream))?;
        }
        Ok(all)
    }

    /// Adds further noisy runs to what is known of a point.
    pub fn add_runs(&mut self, point: Point) -> Result<()> {
        let runs = self.evidence[&point].noise_slopes.len();
        let stages = last_start(self.dump, point)..=point.stage(&self.dump.model);
        self.run(stages, runs..runs + PASSES - 1, None)
    }

    /// The first run has `on_stream`, and makes the evidence. Later ones only add their noise.
    fn run(
        &mut self,
        stages: RangeInclusive<usize>,
        seeds: Range<usize>,
        mut on_stream: Option<OnStream>,
    ) -> Result<()> {
        let (dump, len, is_first) = (self.dump, self.dump.checked_len(), on_stream.is_some());
        let start = |noise| {
            let mut pass = Pass { noise, ..Pass::new(dump, len) };
            pass.start_at(*stages.start());
            pass
        };
        let mut followed = start(None);
        let mut noisy =
            Vec::from_iter(seeds.clone().map(|seed| start(Some((self.rounding, seed as u64)))));
        // Only the first run uses this pass, and that run starts from the tokens.
        let mut free = Pass { follows: false, ..Pass::new(dump, len) };
        let is_due = |point: &&Point| {
            let runs = self.evidence.get(point).map_or(0, |evidence| evidence.noise_slopes.len());
            runs == seeds.start && last_start(dump, **point) >= *stages.start()
        };
        let points: HashSet<Point> = self.points.iter().filter(is_due).copied().collect();
        // The rows of a table that are checked, each with its position and its index in the table.
        let checked = |point: Point, first: usize, count: usize| {
            let given = dump.tables.get(&point).filter(|_| points.contains(&point));
            let is_wanted = move |&(position, _): &(usize, usize)| {
                dump.is_checked[position] && given.is_some_and(|g| g.positions.contains(&position))
            };
            (first..).zip(0..count).filter(is_wanted)
        };

        let mut ties = HashSet::new();
        for stage in stages {
            for rows in parts(len, self.rows_in_part) {
                dump.model.check_cancelled()?;
                let mut plain = HashMap::new();
                let follow = |point: Point, first: usize, table: &Table| {
                    if points.contains(&point) || matches!(point, Point::RouterLogits(_)) {
                        plain.insert(point, table.clone());
                    }
                    if !is_first {
                        return;
                    }
                    if matches!(point.kind(), Some(AttnOut | MlpOut | ResidPost)) {
                        self.sizes
                            .entry(point)
                            .or_default()
                            .extend(table.iter().map(|row| size(row)));
                    }
                    for (position, index) in checked(point, first, table.len()) {
                        let row = &table[index];
                        let own = Difference::between(&dump.tables[&point].row(position), row);
                        let fresh = || no_evidence(dump, self.rounding, point);
                        let rows = &mut self.evidence.entry(point).or_insert_with(fresh).rows;
                        rows.push(Row {
                            position,
                            size: size(row),
                            own,
                            noise: Difference::default(),
                            is_tied: false,
                        });
                    }
                };
                let compare = |point: Point, first: usize, table: &Table| {
                    for (position, index) in checked(point, first, table.len()) {
                        let row = &table[index];
                        let off = Difference::between(&dump.tables[&point].row(position), row);
                        let (scale, error) = self.from_tokens.entry(point).or_default();
                        let has_keys = point.kind().is_some_and(|kind| kind.has_keys());
                        let values = row.iter().filter(|&&x| !has_keys || x != f64::NEG_INFINITY);
                        *scale = largest(values.copied().chain([*scale]));
                        *error = largest([*error, off.largest]);
                    }
                };
                rayon::join(
                    || followed.run(stage, rows.clone(), follow),
                    || is_first.then(|| free.run(stage, rows.clone(), compare)),
                );

                let effects_in = |pass: &mut Pass| {
                    let (mut effects, mut ties) = (Vec::new(), Vec::new());
                    pass.run(stage, rows.clone(), |point, first, table| {
                        let effect =
                            |row: usize| Difference::between(&table[row], &plain[&point][row]);
                        let rows = checked(point, first, table.len());
                        effects.extend(rows.map(|(position, row)| (point, position, effect(row))));
                        if let Point::RouterLogits(layer) = point {
                            let mlp = dump.model.blocks()[layer].mlp();
                            let chosen = mlp
                                .and_then(|mlp| mlp.network.router())
                                .map_or(1, |router| router.chosen);
                            let tied = (0..table.len())
                                .filter(|&row| is_tied(&plain[&point][row], chosen, effect(row)));
                            ties.extend(tied.map(|row| (layer, first + row)));
                        }
                    });
                    (effects, ties)
                };
                let effects: Vec<_> = noisy.par_iter_mut().map(effects_in).collect();
                for (run, (effects, found)) in seeds.clone().zip(effects) {
                    ties.extend(found);
                    for (point, position, effect) in effects {
                        let evidence = self.evidence.get_mut(&point);
                        evidence.into_iter().for_each(|all| all.add_noise(run, position, effect));
                    }
                }
            }
            if let Some(on_stream) =
                on_stream.as_mut().filter(|_| stage <= dump.model.dims().layers)
            {
                on_stream(stage, &free.stream)?;
            }
        }
        self.mark(&ties);
        Ok(())
    }

    /// Marks the rows whose step chooses experts at one of some layers and positions.
    fn mark(&mut self, ties: &HashSet<(usize, usize)>) {
        for (&point, evidence) in self.evidence.iter_mut().filter(|_| !ties.is_empty()) {
            let step = Step::to(self.dump, point);
            for layer in step.layers().into_iter().filter(|&at| step.contains(Routing.at(at))) {
                for row in &mut evidence.rows {
                    row.is_tied |= ties.contains(&(layer, row.position));
                }
            }
        }
    }
}

fn no_evidence(dump: &Dump, rounding: Rounding, point: Point) -> Evidence {
    let bias = rounding.bias(&dump.model, &Step::to(dump, point));
    let variety = dump.tokens.iter().collect::<HashSet<_>>().len();
    Evidence { rows: Vec::new(), noise_slopes: Vec::new(), bias, variety }
}

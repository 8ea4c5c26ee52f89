//! Explains a wrong point: each usual mistake is made in the plain model, and those are kept under
//! which the dump is sound.

use std::{collections::HashMap, ops::Range};

use rayon::prelude::*;

use super::{
    Dump, Table,
    evidence::{Difference, Evidence},
    measure::Measurement,
    mistakes,
    pass::{PASSES, Pass, footprint, last_start, parts},
    point::Point,
    report::Fault,
    step::Step,
};
use crate::{Result, SiteKind::*};

/// So many positions are compared: the fewer if they show the fault.
const WINDOWS: [usize; 2] = [16, 128];
/// No mistake is tried if that means running more positions times layers than this.
const MOST_WORK: usize = 4200;
/// Twice the tables of the wrong point that are held at once, at most.
const TABLES: usize = 48;
const MOST_CAUSES: usize = 3;

pub(super) fn explain(measured: &Measurement, point: Point) -> Result<Fault> {
    let (model, evidence) = (&measured.dump.model, &measured.evidence[&point]);
    let (step, position) = (Step::to(measured.dump, point), evidence.first_position());
    let is_alike = |other: &&Point| other.in_layer(0) == point.in_layer(0);
    let alike = measured.points.iter().filter(is_alike);
    let wrong = alike.filter(|other| measured.evidence[other].finding().fails());
    let mut fault = Fault {
        operations: step.operations(model),
        position,
        heads: Vec::new(),
        layers: wrong.filter_map(|other| other.layer()).collect(),
        causes: Vec::new(),
    };
    // A score is infinitely far off where only one side masks it.
    let is_broken =
        |error: f64| error.is_nan() || error.is_infinite() && point.kind() != Some(Scores);
    if evidence.rows.iter().any(|row| is_broken(row.own.largest)) {
        fault.causes.push("Some values are NaN or infinite".into());
        return Ok(fault);
    }

    let trial = Trial::new(measured, point, position);
    if trial.rows.end * step.layers().len() > MOST_WORK {
        return Ok(fault);
    }
    let mut tables = trial.run(&mut trial.pass(), true);
    let plain = tables.remove(&point).unwrap_or_default();
    fault.heads = trial.wrong_heads(&plain);

    let mut candidates = Vec::new();
    for mistakes in mistakes::possible_in(model, &step, position).chunks(PASSES) {
        model.check_cancelled()?;
        candidates.par_extend(mistakes.par_iter().filter_map(|mistake| {
            let mut parts = (*model.parts).clone();
            (mistake.change)(&mut parts);
            let mut pass = trial.pass();
            pass.model = model.with_parts(parts);
            Some((
                mistake.words.clone(),
                trial.misfit(&trial.run(&mut pass, false).remove(&point)?),
            ))
        }));
    }
    let mut others = trial.rearrangements(&plain);
    let dims = point.dims(model);
    if (2..dims.heads).contains(&dims.kv_heads) {
        let mut pass = trial.pass();
        pass.groups_by_remainder = true;
        let words = "Head h reads key-value head h mod kv_heads, not h / (heads / kv_heads)";
        others
            .extend(trial.run(&mut pass, false).remove(&point).map(|table| (words.into(), table)));
    }
    for other in Point::all(model) {
        let words = || format!("It is {other}, taken at the wrong place");
        others.extend(tables.remove(&other).map(|table| (words(), table)));
    }
    candidates.extend(others.into_iter().map(|(words, table)| (words, trial.misfit(&table))));

    // A mistake can make rounding larger too, so one that leaves a hundredth of the error counts.
    let own = trial.misfit(&plain).0;
    candidates.retain(|&(_, (misfit, fails))| misfit < own && (!fails || misfit < 1e-4 * own));
    candidates.sort_by(|a, b| a.1.0.total_cmp(&b.1.0));
    let best = candidates.first().map_or(0.0, |(_, (misfit, _))| *misfit);
    candidates.retain(|(_, (misfit, _))| *misfit <= 1.5 * best);
    fault.causes = candidates.into_iter().take(MOST_CAUSES).map(|(words, _)| words).collect();
    Ok(fault)
}

/// A few positions of a wrong point, against which explanations are tried.
struct Trial {
    /// The dump, up to that point.
    before: Dump,
    point: Point,
    rows: Range<usize>,
    rows_in_part: usize,
    /// The dump's values at those positions, and the evidence on those that are checked.
    given: Table,
    evidence: Evidence,
}

impl Trial {
    fn new(measured: &Measurement, point: Point, first: usize) -> Self {
        // The room of a part is shared between smaller parts and the tables that are compared.
        let (model, len) = (&measured.dump.model, measured.dump.tokens.len());
        let room = measured.rows_in_part * footprint(model, len).1;
        let most = (room / (TABLES * size_of::<f64>() * point.width(model, len))).max(1);
        let [few, many] = WINDOWS.map(|count| count.min(most)).map(|count| {
            let mut evidence = measured.evidence[&point].clone();
            let all = evidence.rows.len() as f64;
            evidence.rows.retain(|row| (first..first + count).contains(&row.position));
            let kept = evidence.rows.len() as f64 / all;
            evidence.noise_slopes.iter_mut().for_each(|sum| *sum *= kept);
            evidence
        });
        let evidence = if few.finding().fails() { few } else { many };
        let rows = first..evidence.rows.last().map_or(first, |row| row.position) + 1;
        let given =
            rows.clone().map(|position| measured.dump.tables[&point].row(position)).collect();
        let mut before = measured.dump.clone();
        // The point stays, so that its stage is run, but nothing is taken from it or after it.
        let later = Point::all(&before.model).into_iter().skip_while(|&other| other != point);
        later.skip(1).for_each(|other| drop(before.tables.remove(&other)));
        Self {
            before,
            point,
            rows,
            rows_in_part: measured.rows_in_part.div_ceil(2),
            given,
            evidence,
        }
    }

    fn pass(&self) -> Pass<'_> {
        let mut pass = Pass::new(&self.before, self.rows.end);
        pass.ignores = Some(self.point);
        pass
    }

    /// The trial's rows of the wrong point, and perhaps of the others in its stage that are as wide.
    fn run(&self, pass: &mut Pass, with_others: bool) -> HashMap<Point, Table> {
        let (start, last) = (last_start(&self.before, self.point), self.point.stage(&pass.model));
        let mut tables = HashMap::<Point, Table>::new();
        pass.start_at(start);
        for stage in start..=last {
            for rows in parts(self.rows.end, self.rows_in_part) {
                pass.run(stage, rows, |point, first, table| {
                    let is_alike = stage == last && table[0].len() == self.given[0].len();
                    if point == self.point || with_others && is_alike {
                        for row in table.iter().skip(self.rows.start.saturating_sub(first)) {
                            tables.entry(point).or_default().push(row.clone());
                        }
                    }
                });
            }
        }
        tables
    }

    /// How far the dump is from a table, in units of the noise's variance, and whether it would
    /// still be wrong.
    fn misfit(&self, table: &Table) -> (f64, bool) {
        let (mut evidence, mut misfit) = (self.evidence.clone(), 0.0);
        for row in &mut evidence.rows {
            let index = row.position - self.rows.start;
            row.own = Difference::between(&self.given[index], &table[index]);
            misfit += row.own.mean_square / (row.noise.mean_square + f64::MIN_POSITIVE.sqrt());
        }
        (misfit, evidence.finding().fails())
    }

    /// The heads that have a value past its allowance, unless all or none have.
    fn wrong_heads(&self, plain: &Table) -> Vec<usize> {
        let heads = self.point.heads(&self.before.model).unwrap_or(1);
        let width = plain[0].len() / heads;
        let is_wrong = |&head: &usize| {
            self.evidence.each_position().any(|test| {
                let [given, plain] = [&self.given, plain]
                    .map(|table| &table[test.position - self.rows.start][head * width..][..width]);
                Difference::between(given, plain).largest > test.allowance
            })
        };
        let wrong = Vec::from_iter((0..heads).filter(is_wrong));
        if wrong.len() < heads { wrong } else { Vec::new() }
    }

    /// The right values, scaled or in another order.
    fn rearrangements(&self, plain: &Table) -> Vec<(String, Table)> {
        let width = plain[0].len();
        let factor = 1.0 + self.evidence.slope();
        let scaled = plain.iter().map(|row| row.iter().map(|x| x * factor).collect()).collect();
        let change = if (factor - 1.0).abs() < 1e-3 {
            format!("1 {:+.1e}", factor - 1.0)
        } else {
            format!("{factor:.4}")
        };
        let mut all = vec![(format!("The values are {change} times the right ones"), scaled)];

        let reordered = |source: &dyn Fn(usize) -> usize| -> Table {
            plain.iter().map(|row| (0..width).map(|column| row[source(column)]).collect()).collect()
        };
        let Some(heads) = self.point.heads(&self.before.model) else { return all };
        let size = width / heads;
        if size.is_multiple_of(2) && !matches!(self.point.kind(), Some(Scores | Pattern)) {
            let as_neighbours = |i: usize| i / size * size + i % size / 2 + i % 2 * size / 2;
            let as_halves = |i: usize| i / size * size + i % (size / 2) * 2 + i % size / (size / 2);
            let words = "Each head's rows are permuted, so that rotary's pairs are";
            all.push((
                format!("{words} neighbours, as in a Llama's GGUF"),
                reordered(&as_neighbours),
            ));
            all.push((
                format!("{words} half a head apart, as in transformers"),
                reordered(&as_halves),
            ));
        }
        let distance = |theirs: usize, ours: usize| -> f64 {
            let rows = self.given.iter().zip(plain);
            let parts = rows.map(|(given, plain)| {
                (&given[theirs * size..][..size], &plain[ours * size..][..size])
            });
            parts.map(|(given, plain)| Difference::between(given, plain).mean_square).sum()
        };
        let nearest = |theirs| {
            (0..heads).min_by(|&a, &b| distance(theirs, a).total_cmp(&distance(theirs, b)))
        };
        let order = Vec::from_iter((0..heads).filter_map(nearest));
        let table = reordered(&|column| order[column / size] * size + column % size);
        all.push((format!("The heads are in the order {order:?}"), table));
        all
    }
}

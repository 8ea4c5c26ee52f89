//! Tells a wrong site from one that is rounded differently, or merely comes after a fault.
//!
//! The plain model is run so that at each site of the dump it goes on from the dump's values. What
//! differs at the next site is then that step's own error. The same run is repeated under
//! [`Noise`], and a step is wrong if its error is far larger than what the noise does there.

use std::collections::{HashMap, HashSet};

use super::{Check, Dump, Precision, Report, Verdict, forward, noise::Noise};
use crate::{Error, Logits, Model, Result, Run, Site, SiteKind, error::ensure};

const NOISY_RUNS: u64 = 4;
/// How many times the noise's largest effect an error may be.
const MARGIN: f64 = 6.0;

/// Checks this crate's engine at every site, and that the terms of the residual sum add up.
///
/// # Errors
/// If the prompt does not fit the model or the limits, or the model's values are not finite.
pub fn verify(model: &Model, tokens: &[u32]) -> Result<Report> {
    let mut dump = Dump::new(model, tokens)?;
    dump.check_size(model.sites().into_iter().map(Some).chain([None]))?;
    let output = model.run(Run::new(tokens).read_all(model.sites()).logits(Logits::All))?;
    for site in model.sites() {
        dump.insert(site, output.activations(site).map_or(&[][..], |table| table.as_slice()))?;
    }
    dump.insert_logits(output.logits().as_slice())?;
    drop(output);
    let report = verify_against(&dump, Precision::F32)?;
    drop(dump);
    Ok(Report { residual_error: Some(residual_sum_error(model, tokens)?), ..report })
}

/// The largest difference, at any layer, between the sum of the terms and the plain model's stream.
fn residual_sum_error(model: &Model, tokens: &[u32]) -> Result<f64> {
    let trace = model.trace(tokens)?;
    let (mut sum, mut sums) = (vec![0.0; tokens.len() * model.dims().d_model], Vec::new());
    let mut terms = model.terms().into_iter().peekable();
    while let Some(term) = terms.next() {
        sum.iter_mut().zip(trace.term(term)?.as_slice()).for_each(|(s, &x)| *s += f64::from(x));
        if terms.peek().is_none_or(|next| next.layer() != term.layer()) {
            sums.push(sum.clone());
        }
    }
    let mut error = 0.0;
    forward(model, tokens, |site, rows| {
        if matches!(site.kind, SiteKind::ResidPre | SiteKind::Final) {
            let plain = rows.iter().flat_map(|row| row.iter());
            let sum = &sums[site.canonical(model.dims()).layer];
            error = largest(plain.zip(sum).map(|(a, b)| a - b).chain([error]));
        }
    })?;
    Ok(error)
}

/// Checks another implementation's activations.
///
/// # Errors
/// If the dump is empty or past the limits, or the plain model's own values are not finite.
pub fn verify_against(dump: &Dump, precision: Precision) -> Result<Report> {
    ensure!(!dump.tables.is_empty(), "the dump holds no activations");
    dump.check_size(dump.tables.keys().copied())?;
    let len = dump.tokens.len();

    let mut checks = Vec::new();
    run(dump, false, None, |site, position, given, plain| {
        if position == 0 {
            let (scale, error, own_error, allowance) = Default::default();
            let verdict = Verdict::Sound;
            checks.push(Check { site, scale, error, own_error, allowance, position, verdict });
        }
        if let Some(check) = checks.last_mut() {
            check.scale = largest(plain.iter().copied().chain([check.scale]));
            check.error = largest(differences(given, plain).chain([check.error]));
        }
    })?;
    if let Some(check) = checks.iter().find(|check| !check.scale.is_finite()) {
        return Err(Error::NotFinite(format!("the plain model's {}", check.name())));
    }

    // For each site: every value's own error, and the noise's largest effect at each position.
    let mut own: HashMap<_, (Vec<f32>, Vec<f64>)> = HashMap::new();
    run(dump, true, None, |site, _, given, plain| {
        let fresh = || (Vec::with_capacity(len * given.len()), vec![0.0; len]);
        own.entry(site).or_insert_with(fresh).0.extend(differences(given, plain).map(|x| x as f32));
    })?;
    for seed in 0..NOISY_RUNS {
        let noise = Noise::new(&dump.model, precision, seed);
        run(dump, true, Some(noise), |site, position, given, noisy| {
            let (errors, effects) = own.entry(site).or_default();
            let moved = differences(given, noisy).zip(&errors[position * given.len()..]);
            let moved = moved.map(|(with, &without)| with - f64::from(without));
            effects[position] = moved.fold(effects[position], |most, x| most.max(x.abs()));
        })?;
    }

    let mut otherwise = Verdict::Sound;
    for check in &mut checks {
        let (errors, effects) = &own[&check.site];
        let rows = errors.chunks(errors.len() / len).zip(effects).enumerate();
        let rows = rows.map(|(position, (errors, effect))| {
            let allowance = MARGIN * effect + f64::from(f32::MIN_POSITIVE);
            (position, largest(errors.iter().map(|&x| x.into())), allowance)
        });
        let worst = rows.max_by(|a, b| (a.1 / a.2).abs().total_cmp(&(b.1 / b.2).abs()));
        (check.position, check.own_error, check.allowance) = worst.unwrap_or_default();
        if check.own_error.is_finite() && check.own_error <= check.allowance {
            check.verdict = otherwise;
        } else {
            (check.verdict, otherwise) = (Verdict::Wrong, Verdict::Downstream);
        }
    }
    let in_stream = |check: &&Check| {
        use SiteKind::{Final, ResidMid, ResidPost, ResidPre};
        check.site.is_some_and(|site| matches!(site.kind, ResidPre | ResidMid | ResidPost | Final))
    };
    let stream = checks.iter().filter(in_stream).map(|check| check.error);
    Ok(Report { residual_error: stream.max_by(f64::total_cmp), checks })
}

/// Runs the plain model, and calls `compare(site, position, given, computed)` on each row that the
/// dump has. If it `follows` the dump, it then goes on from the given values that are finite.
fn run(
    dump: &Dump,
    follows: bool,
    mut noise: Option<Noise>,
    mut compare: impl FnMut(Option<Site>, usize, &[f32], &[f64]),
) -> Result<()> {
    let mut visit = |site: Option<Site>, position: usize, row: &mut [f64]| {
        if let Some(noise) = &mut noise {
            noise.compute(site, position, row);
        }
        if let Some(table) = dump.tables.get(&site) {
            let given = &table[position * row.len()..][..row.len()];
            compare(site, position, given, row);
            let taken = row.iter_mut().zip(given).filter(|(_, x)| follows && x.is_finite());
            taken.for_each(|(value, &given)| *value = given.into());
        }
        if let (Some(noise), Some(site)) = (&mut noise, site) {
            noise.consume(site, position, row);
        }
    };
    let main_sites: HashSet<Site> = dump.model.sites().into_iter().collect();
    // A gated MLP's second projection is in no dump, and a large gate magnifies its rounding.
    let is_rounded = |site: Site| main_sites.contains(&site) || site.kind == SiteKind::MlpLinear;
    let mut logits = forward(&dump.model, &dump.tokens, |site, rows| {
        let rows = rows.iter_mut().enumerate().filter(|_| is_rounded(site));
        rows.for_each(|(position, row)| visit(Some(site), position, row));
    })?;
    logits.iter_mut().enumerate().for_each(|(position, row)| visit(None, position, row));
    Ok(())
}

fn differences(given: &[f32], plain: &[f64]) -> impl Iterator<Item = f64> {
    given.iter().zip(plain).map(|(&given, plain)| f64::from(given) - plain)
}

/// The largest magnitude, which is NaN if any value is.
fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
}

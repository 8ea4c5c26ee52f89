//! Tells a wrong site from one that is rounded differently, or merely comes after a fault.

use super::{
    Check, Dump, Precision, Report, Verdict, causes,
    measure::{Measurement, OnStream},
    point::Point,
    resolution,
};
use crate::{Error, Result, error::ensure};

/// A point is not called wrong on the evidence of fewer noisy runs, unless its typical position is
/// this many times past its allowance, or this many points have been found wrong already.
const RUNS_TO_CONFIRM: usize = 14;
const PLAINLY_WRONG: f64 = 4.0;
const ENOUGH_WRONG: usize = 3;

/// Checks another implementation's activations.
///
/// # Errors
/// If the dump has nothing to check, the work does not fit the model's memory, or the plain model's
/// own values are not finite.
pub fn verify_against(dump: &Dump, precision: Precision) -> Result<Report> {
    let mut report = check(dump, precision, &mut |_, _| Ok(()))?;
    // Equal tokens have equal values, so that any pattern gives the same sum of them.
    if dump.tokens[..dump.checked_len()].iter().all(|&token| token == dump.tokens[0]) {
        let advice = "Check two different tokens, because one alone shows nothing of attention";
        report.to_add.get_or_insert(advice.into());
    }
    Ok(report)
}

pub(super) fn check(dump: &Dump, precision: Precision, on_stream: OnStream) -> Result<Report> {
    ensure!(!dump.tables.is_empty(), "the dump holds no activations");
    let mut measured = Measurement::take(dump, precision, on_stream)?;
    ensure!(
        !measured.points.is_empty(),
        "there are no activations to check at these layers and positions"
    );
    if let Some(point) = measured.points.iter().find(|p| !measured.from_tokens[p].0.is_finite()) {
        return Err(Error::NotFinite(format!("the plain model's {point}")));
    }

    let mut wrong = 0;
    for point in measured.points.clone() {
        while wrong < ENOUGH_WRONG && is_in_doubt(&measured, point) {
            measured.add_runs(point)?;
        }
        wrong += usize::from(measured.evidence[&point].finding().fails());
    }

    let (mut checks, mut first_wrong) = (Vec::new(), None);
    for &point in &measured.points {
        let (finding, (scale, error)) =
            (measured.evidence[&point].finding(), measured.from_tokens[&point]);
        let verdict = match (finding.fails(), first_wrong) {
            (true, _) => Verdict::Wrong,
            (false, None) => Verdict::Sound,
            (false, Some(_)) => Verdict::Downstream,
        };
        first_wrong = first_wrong.or(finding.fails().then_some(point));
        let (own_error, allowance, position) = (finding.error, finding.allowance, finding.position);
        checks.push(Check {
            point,
            site: point.site(),
            scale,
            error,
            own_error,
            allowance,
            position,
            verdict,
        });
    }
    let stream = checks.iter().filter(|check| check.point.is_stream()).map(|check| check.error);
    let (resolution, to_add) = resolution::of(&measured);
    Ok(Report {
        residual_error: stream.max_by(f64::total_cmp),
        fault: first_wrong.map(|point| causes::explain(&measured, point)).transpose()?,
        checks,
        precision,
        resolution,
        to_add,
    })
}

/// Whether a point fails a test that more noisy runs might let it pass.
fn is_in_doubt(measured: &Measurement, point: Point) -> bool {
    let evidence = &measured.evidence[&point];
    let finding = evidence.finding();
    finding.fails()
        && finding.error.is_finite()
        && evidence.noise_slopes.len() < RUNS_TO_CONFIRM
        && evidence.typical_position().ratio() < PLAINLY_WRONG
}

//! Finds what to add to a subject's stream so that the model says the new target.

use super::{Editing, prompts::Request};
use crate::{
    Error, Example, Intervention, Metric, Model, Result, Run, SiteKind, Trace,
    analysis::adam::Learned,
    engine::{Engine, Probe, Slope, Wanted},
    kernels::Matrix,
};

/// Facts whose traces are in memory together.
const TOGETHER: usize = 5;
/// The weight of keeping the subject's essence, beside that of the new target.
const ESSENCE: f32 = 0.0625;
/// A step's length, as a share of the stream's.
const PACE: f32 = 0.2;
/// A fact is learned once its loss is below this.
const ENOUGH: f64 = 0.05;

/// One term of a fact's loss.
struct Term {
    fact: usize,
    weight: f32,
    subject: usize,
    probe: Probe,
    trace: Trace,
}

/// A row for each request: the vector to add after `layer`, at its subject's last token.
pub(super) fn optimise(
    model: &Model,
    requests: &[Request],
    layer: usize,
    settings: &Editing,
    progress: &dyn Fn(usize),
) -> Result<Matrix> {
    let (site, width, kernels) =
        (SiteKind::ResidPost.at(layer), model.dims().d_model, &model.kernels);
    let (mut engine, mut found) = (Engine::new(model), Vec::new());
    for requests in requests.chunks(TOGETHER) {
        let terms = terms(&mut engine, requests)?;
        let length = |fact: usize| {
            let term = terms.iter().rfind(|term| term.fact == fact && term.weight < 0.0);
            let row = term.and_then(|term| term.trace.activations(site).ok()?.get(term.subject));
            row.map_or(0.0, |row| kernels.dot(row, row).sqrt())
        };
        let mut shifts = vec![Learned::new(Matrix::zeros(1, width)); requests.len()];
        let mut open = vec![true; requests.len()];
        for step in 0..settings.steps {
            let (mut losses, mut grads) =
                (vec![0.0; open.len()], vec![Matrix::zeros(1, width); open.len()]);
            // Only the rows from the subject on, above the layer, are computed, forward and back.
            let slopes = terms.iter().filter(|term| open[term.fact]).map(|term| {
                let shift = Intervention::add(site, shifts[term.fact].values.row(0))
                    .at([term.subject.cast_signed()]);
                (
                    Slope {
                        run: Run::resume(&term.trace).with(shift),
                        probe: &term.probe,
                        from: term.subject,
                    },
                    term,
                )
            });
            engine.gradients(slopes, Wanted { sites: &[site], receivers: false }, |batch| {
                for (found, term) in batch {
                    losses[term.fact] += f64::from(term.weight) * found.value;
                    kernels.add_scaled(
                        grads[term.fact].row_mut(0),
                        term.weight,
                        found.tables[0].row(0),
                    );
                }
            })?;
            for (fact, shift) in shifts.iter_mut().enumerate() {
                if !losses[fact].is_finite() {
                    return Err(Error::NotFinite("a fact's loss".into()));
                }
                open[fact] &= losses[fact] >= ENOUGH;
                if open[fact] {
                    shift.descend(step, PACE * length(fact) / (width as f32).sqrt(), &grads[fact]);
                    let shift = shift.values.row_mut(0);
                    let excess = (kernels.dot(shift, shift).sqrt()
                        / (settings.reach * length(fact)))
                    .max(1.0);
                    shift.iter_mut().for_each(|x| *x /= excess);
                }
            }
        }
        found.extend(shifts.into_iter().map(|shift| shift.values));
        progress(found.len());
    }
    Ok(Matrix::from_rows(width, found.iter().map(|shift| shift.row(0))))
}

fn terms(engine: &mut Engine, requests: &[Request]) -> Result<Vec<Term>> {
    let (model, mut wanted) = (engine.model, Vec::new());
    for (fact, request) in requests.iter().enumerate() {
        let share = -1.0 / request.keyed().count() as f32;
        let targets = request.keyed().map(|prompt| (prompt, Metric::LogProb, share));
        for (prompt, metric, weight) in targets.chain([(&request.essence, Metric::Kl, ESSENCE)]) {
            let example = Example::new(&prompt.tokens[..]).answer(&request.target[..]);
            metric.check(model, &example)?;
            let probe = metric.probes(model, &example)?.swap_remove(0);
            wanted.push((
                [&prompt.tokens[..], &probe.continuation].concat(),
                fact,
                weight,
                prompt.subject,
                probe,
            ));
        }
    }
    let tables = engine.read(wanted.iter().map(|wanted| Trace::recording(model, &wanted.0)))?;
    let term = |((tokens, fact, weight, subject, probe), tables): ((Vec<u32>, _, _, _, _), _)| {
        Term { fact, weight, subject, probe, trace: Trace::new(model, &tokens, tables) }
    };
    let mut terms: Vec<_> = wanted.into_iter().zip(tables).map(term).collect();
    let (mut rows, mut probes) = (Vec::new(), Vec::new());
    for Term { trace, probe, .. } in terms.iter_mut().filter(|term| term.weight > 0.0) {
        rows.push(trace.activations(SiteKind::Final.at(0))?.row(trace.tokens().len() - 1));
        probes.push(probe);
    }
    engine
        .head
        .logits(&rows, &mut probes, |probe, logits| probe.compare_with(&model.kernels, logits));
    Ok(terms)
}

//! Finds what to add to a subject's stream so that the model says the new target.
//!
//! ```text
//! loss(shift) = −mean log P(target | prompt, with the shift at the subject)
//!               + ESSENCE · KL(prediction after "{subject} is a" ‖ the same with the shift)
//! ```
//!
//! Adam minimises that, and after each step the shift is cut back to the reach.

use super::{Editing, prompts::Request};
use crate::analysis::vectors::SameLength;
use crate::{
    Error, Example, Intervention, Keep, Metric, Model, Objective, Result, Rule, Run, Scorer, Site,
    Trace, analysis::adam::Learned, kernels::Matrix,
};

/// Facts whose traces are in memory together.
const TOGETHER: usize = 5;
/// About how many tokens a fact's prompts have in all.
const TOKENS_OF_A_FACT: usize = 160;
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
    /// The position of the subject's last token.
    subject: usize,
    scorer: Scorer<'static>,
}

/// The search for one fact's shift.
struct Search {
    shift: Learned,
    /// The length of the subject's stream, which the steps and the reach are shares of.
    stream_length: f32,
    is_done: bool,
}

/// About the least memory in which one fact's shift can be found: with two traces of each prompt
/// that keep only the streams.
pub(super) fn least_bytes(model: &Model) -> usize {
    let traces = 2 * Keep::streams(model).bytes(model, TOKENS_OF_A_FACT);
    traces + model.memory_for_pass(TOKENS_OF_A_FACT)
}

/// A row for each request: the vector to add to `site`, at its subject's last token.
pub(super) fn optimise(
    model: &Model,
    requests: &[Request],
    site: Site,
    settings: &Editing,
    progress: &dyn Fn(usize),
) -> Result<Matrix> {
    let mut shifts = Vec::new();
    let fact_bytes = 2 * Keep::for_resuming().and_for_gradients().bytes(model, TOKENS_OF_A_FACT);
    for requests in requests.chunks(model.how_many_fit(fact_bytes, TOGETHER)) {
        shifts.extend(optimise_together(model, requests, site, settings)?);
        progress(shifts.len());
    }
    Matrix::stack(model.dims().d_model, shifts.iter().map(|shift| &shift[0]))
}

fn optimise_together(
    model: &Model,
    requests: &[Request],
    site: Site,
    settings: &Editing,
) -> Result<Vec<Matrix>> {
    let width = model.dims().d_model;
    let length_of = |vector: &[f32]| model.kernels().inner(vector, vector).sqrt();
    let terms = traced_terms(model, requests, site)?;
    let new_search = |_| Search {
        shift: Learned::new(Matrix::zeros(1, width)),
        stream_length: 0.0,
        is_done: false,
    };
    let mut searches: Vec<_> = requests.iter().map(new_search).collect();
    // The terms of the target have negative weights. The last of them sets a fact's length.
    for (term, trace) in terms.iter().filter(|(term, _)| term.weight < 0.0) {
        searches[term.fact].stream_length = length_of(&trace.activations(site)?[term.subject]);
    }

    for step in 0..settings.steps {
        let (losses, gradients) = losses_and_gradients(model, site, &terms, &searches)?;
        for (fact, search) in searches.iter_mut().enumerate() {
            if !losses[fact].is_finite() {
                return Err(Error::NotFinite("a fact's loss".into()));
            }
            search.is_done |= losses[fact] < ENOUGH;
            if search.is_done {
                continue;
            }
            let rate = PACE * search.stream_length / (width as f32).sqrt();
            search.shift.descend(step, rate, &Matrix::of_row(&gradients[fact]));
            let shift = &mut search.shift.values[0];
            let excess = (length_of(shift) / (settings.reach * search.stream_length)).max(1.0);
            shift.iter_mut().for_each(|x| *x /= excess);
        }
    }
    Ok(searches.into_iter().map(|search| search.shift.values).collect())
}

/// For each fact, its loss under its shift and that loss's gradient. Both are 0 if it is done.
fn losses_and_gradients(
    model: &Model,
    site: Site,
    terms: &[(Term, Trace)],
    searches: &[Search],
) -> Result<(Vec<f64>, Matrix)> {
    let terms: Vec<_> = terms.iter().filter(|(term, _)| !searches[term.fact].is_done).collect();
    // Only the rows from the subject on, above the layer, are computed, forward and back.
    let runs = terms.iter().map(|(term, unchanged)| {
        let shift = Intervention::add(site, &searches[term.fact].shift.values[0]);
        Run::resume(unchanged).with(shift.at([term.subject.cast_signed()]))
    });
    let shifted = model.record_all(runs, &Keep::for_gradients())?;
    let scored: Vec<_> = shifted.iter().zip(terms.iter().map(|(term, _)| &term.scorer)).collect();

    let mut losses = vec![0.0; searches.len()];
    let mut objectives = Vec::new();
    for (index, start) in model.metric_gradients(&scored)?.into_iter().enumerate() {
        let (term, _) = terms[index];
        let trace = &shifted[index];
        losses[term.fact] += f64::from(term.weight) * start.value;
        let positions = term.subject..trace.tokens().len();
        objectives.push(Objective::new(trace, start.seeds).positions(positions));
    }
    let mut sums = Matrix::zeros(searches.len(), model.dims().d_model);
    model.backward_each(objectives, &[site], Rule::gradient(), |index, gradients| {
        let (term, _) = terms[index];
        model.kernels().add_times(&mut sums[term.fact], term.weight, &gradients.tables()[0][0]);
        Ok(())
    })?;
    Ok((losses, sums))
}

/// Every term of the facts' losses, each with a trace of its unchanged run.
fn traced_terms(model: &Model, requests: &[Request], site: Site) -> Result<Vec<(Term, Trace)>> {
    let mut terms = Vec::new();
    let mut sequences = Vec::new();
    for (fact, request) in requests.iter().enumerate() {
        let weight = -1.0 / request.prompts.len() as f32;
        let targets = request.prompts.iter().map(|prompt| (prompt, Metric::LogProb, weight));
        for (prompt, metric, weight) in targets.chain([(&request.essence, Metric::Kl, ESSENCE)]) {
            let example = Example::new(&prompt.tokens[..]).answer(&request.target[..]);
            let scorer = metric.scorers(model, &example)?.swap_remove(0);
            sequences.push([&prompt.tokens[..], scorer.continuation()].concat());
            terms.push(Term { fact, weight, subject: prompt.subject, scorer });
        }
    }
    let runs = sequences.iter().map(|tokens| Run::new(tokens));
    let traces = model.record_all(runs, &Keep::for_resuming().and_for_gradients().and([site]))?;
    Ok(terms.into_iter().zip(traces).collect())
}

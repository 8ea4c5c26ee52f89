//! Causal tracing averaged over facts, whose tokens are lined up by where the subject lies.

use std::ops::Range;

use super::{
    Tracing,
    restore::{Cell, NoisyFact, Weighted, finite, noise_deviation},
};
use crate::{
    Error, Example, Fast, Figure, Logits, Measurements, Metric, Model, Result, Run, Work,
    analysis::Progress, error::ensure, top_tokens,
};

/// The tokens that play one part in prompts of different lengths, as in Meng et al. 2022.
///
/// A token may be in two groups: a subject of one token is both its first and its last. Tokens
/// before the subject are in none, since the noise does not reach them.
///
/// ```
/// use residuum::analysis::TokenGroup;
///
/// assert_eq!(TokenGroup::MiddleSubject.positions(1..5, 9), 2..4);
/// assert_eq!(TokenGroup::LastSubject.name(), "last subject token");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenGroup {
    /// The subject's first token.
    FirstSubject,
    /// The subject's tokens between its first and its last.
    MiddleSubject,
    /// The subject's last token.
    LastSubject,
    /// The token after the subject.
    FirstSubsequent,
    /// The tokens between that one and the prompt's last.
    Further,
    /// The prompt's last token.
    Last,
}

impl TokenGroup {
    const ALL: [Self; 6] = [
        Self::FirstSubject,
        Self::MiddleSubject,
        Self::LastSubject,
        Self::FirstSubsequent,
        Self::Further,
        Self::Last,
    ];

    /// What a table calls the group.
    pub fn name(self) -> &'static str {
        match self {
            Self::FirstSubject => "first subject token",
            Self::MiddleSubject => "middle subject tokens",
            Self::LastSubject => "last subject token",
            Self::FirstSubsequent => "first subsequent token",
            Self::Further => "further tokens",
            Self::Last => "last token",
        }
    }

    /// The group's positions in a prompt of `len` tokens. There may be none.
    pub fn positions(self, subject: Range<usize>, len: usize) -> Range<usize> {
        let after = |position: usize| position.saturating_add(1);
        let last_of_subject = subject.end.saturating_sub(1);
        let last = len.saturating_sub(1);
        let Range { start, end } = match self {
            Self::FirstSubject => subject.start..after(subject.start),
            Self::MiddleSubject => after(subject.start)..last_of_subject,
            Self::LastSubject => last_of_subject..subject.end,
            Self::FirstSubsequent => subject.end..after(subject.end),
            Self::Further => after(subject.end)..last,
            Self::Last => last..len,
        };
        start..end.min(len).max(start)
    }
}

/// The result of [`average_causal_trace`]. Each figure keeps its facts' own values, and so has a
/// [standard error](Figure::error).
///
/// ```
/// use residuum::{Example, analysis::{TokenGroup, Tracing, average_causal_trace}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let fact = Example::new([5, 17, 42]).answer([8]).span("subject", 0..2);
/// let trace = average_causal_trace(&model, &[fact], &Tracing::default(), &|_, _| ())?;
/// assert_eq!(trace.groups[1], TokenGroup::LastSubject); // No subject has middle tokens.
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AverageTrace {
    /// The answer's probability with nothing changed.
    pub clean: Figure,
    /// The same with noise on the subject.
    pub corrupt: Figure,
    /// The groups in which some fact has a token, in the order of the prompt.
    pub groups: Vec<TokenGroup>,
    /// The probability that restoring one token wins back, which is the paper's average indirect
    /// effect: by layer, then group. Each fact that has tokens in a group counts once, with their mean.
    pub recovered: Vec<Vec<Figure>>,
}

/// [`causal_trace`](super::causal_trace) of each fact, averaged. A fact is an example with one
/// answer and the mark `subject`. Each draws its own noise, from the seed plus its index.
///
/// # Errors
/// If there is no fact, a fact lacks its subject or does not fit, or a setting is out of range.
pub fn average_causal_trace(
    model: &Model,
    facts: &[Example],
    tracing: &Tracing,
    progress: Progress,
) -> Result<AverageTrace> {
    ensure!(!facts.is_empty(), "there are no facts to trace");
    let model = &model.on_task(facts)?;
    let deviation = noise_deviation(model, tracing)?;
    let prepare = |(index, example): (usize, _)| {
        let seed = tracing.seed.wrapping_add(index as u64);
        subject_of(example)
            .and_then(|subject| NoisyFact::new(model, example, subject, deviation, seed))
            .map_err(|error| of_fact(example, index, &error))
    };
    let facts = facts.iter().enumerate().map(prepare).collect::<Result<Vec<_>>>()?;
    let positions = |group: TokenGroup, fact: &NoisyFact| {
        group.positions(fact.subject.clone(), fact.example.clean.len())
    };
    let mut groups = TokenGroup::ALL.to_vec();
    groups.retain(|&group| facts.iter().any(|fact| !positions(group, fact).is_empty()));

    let figure_count = model.dims().layers * groups.len();
    let mut clean = vec![0.0; facts.len()];
    let mut corrupt = vec![0.0; facts.len()];
    let samples = tracing.samples;
    let facts_in = |&group: &TokenGroup| {
        facts.iter().filter(|fact| !positions(group, fact).is_empty()).count()
    };
    let facts_in: Vec<usize> = groups.iter().map(facts_in).collect();
    // `--fast` is held to the figures that are reported, so it sees the averages and not each fact's
    // cells. Each draw of noise on each fact is one of its examples.
    let tokens: Vec<usize> =
        facts.iter().flat_map(|fact| vec![fact.tokens().len(); samples]).collect();
    let measured =
        Fast::measure(tracing.fast.as_deref(), model, figure_count, &tokens, |attempt| {
            let (chosen, is_main) = (attempt.cells(), attempt.is_main());
            let mut gains = vec![Vec::new(); chosen.len()];
            for examples in attempt.examples().chunk_by(|a, b| a / samples == b / samples) {
                let index = examples[0] / samples;
                let fact = &facts[index];
                let cells_of = |figure: usize| {
                    let layer = figure / groups.len();
                    let positions = positions(groups[figure % groups.len()], fact);
                    positions.map(move |position| Cell { layer, position })
                };
                // A token that is in two groups is restored once.
                let mut cells = Weighted::new();
                for &figure in chosen {
                    let parts = facts_in[figure % groups.len()] * cells_of(figure).len();
                    let weight = facts.len() as f64 / parts as f64;
                    for cell in cells_of(figure) {
                        cells.entry(cell).or_default().push((figure, weight));
                    }
                }
                let report = |draws: usize| {
                    if is_main {
                        progress((index * samples + draws) as u64, tokens.len() as u64);
                    }
                };
                let draws: Vec<usize> = examples.iter().map(|example| example % samples).collect();
                let model = &model.on_example(fact.example);
                let probabilities =
                    fact.restore(model, attempt, (&cells, &draws), tracing, report)?;
                clean[index] = finite(probabilities.clean)?;
                corrupt[index] = finite(probabilities.corrupt)?;

                let gain = |cell: Cell| probabilities.restored[&cell] - probabilities.corrupt;
                for (gains, &figure) in gains.iter_mut().zip(chosen) {
                    let of_tokens: Vec<f64> = cells_of(figure).map(gain).collect();
                    gains.extend((!of_tokens.is_empty()).then(|| mean(&of_tokens)));
                }
            }
            // A pilot may have no fact with a token in some group.
            let no_gain = || Figure::new(0.0, Vec::new());
            let figure =
                |gains: Vec<f64>| if gains.is_empty() { no_gain() } else { Figure::of(gains) };
            Ok(Measurements::new(
                no_gain(),
                gains.into_iter().map(figure).collect(),
                Work::default(),
            ))
        })?;
    measured.cells.iter().try_for_each(|figure| finite(figure.mean).map(drop))?;
    let recovered = measured.cells.chunks(groups.len()).map(<[_]>::to_vec).collect();
    Ok(AverageTrace { clean: Figure::of(clean), corrupt: Figure::of(corrupt), groups, recovered })
}

/// Whether each token of the fact's first answer is the model's likeliest in its turn. Meng et al.
/// trace only such facts.
///
/// ```
/// use residuum::{Example, analysis::knows, top_tokens};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let (likeliest, _) = top_tokens(&model.logits(&[5, 17])?, 1)?[0];
/// assert!(knows(&model, &Example::new([5, 17]).answer([likeliest]))?);
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If the fact has no answer, or does not fit the model.
pub fn knows(model: &Model, fact: &Example) -> Result<bool> {
    Metric::LogProb.scorers(model, fact)?;
    let model = model.on_example(fact);
    let answer = &fact.answers[0];
    let tokens = [&fact.clean, &answer[..answer.len() - 1]].concat();
    for (len, &expected) in (fact.clean.len()..).zip(answer) {
        let run = Run::new(&tokens[..len]).prompt_len(fact.clean.len()).logits(Logits::Last);
        if top_tokens(model.run(run)?.logits().as_slice(), 1)?[0].0 != expected {
            return Ok(false);
        }
    }
    Ok(true)
}

fn subject_of(example: &Example) -> Result<Range<usize>> {
    let of_one_token = example.marks.get("subject").and_then(|&position| {
        let origin = if position < 0 { example.clean.len() } else { 0 };
        origin.checked_add_signed(position).map(|position| position..position + 1)
    });
    example.spans.get("subject").cloned().or(of_one_token).ok_or_else(|| {
        let problem = "there is no `subject` that appears once in the prompt; give one as \
                       \"marks\": {\"subject\": \"Eiffel Tower\"}";
        Error::Input(problem.into())
    })
}

fn of_fact(example: &Example, index: usize, error: &Error) -> Error {
    Error::Input(format!("{}: {error}", example.name(index)))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

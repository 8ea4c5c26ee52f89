//! Whether an edit took, and what else it moved.

use serde::Serialize;

use crate::{
    Error, Example, Experiment, Metric, Model, Result, Source,
    analysis::Share,
    text::{Fact, Tokenizer},
    top_tokens,
};

/// Shares of prompts, from 0 to 1. As in CounterFact, one target is likelier than another if its
/// tokens' mean log probability is higher, so that a target does not lose for being long. A share
/// is NaN if no fact has such prompts and an old target.
///
/// ```
/// use residuum::{analysis::edit, text::Fact};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// let facts = [Fact::new("When {} went to", "Mary", "John", Some("Dan"))?];
/// let scores = edit::scores(&model, &tokenizer, &facts, false)?;
/// assert!(scores.efficacy.is_finite() && scores.paraphrase.is_nan()); // It has no paraphrase.
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EditScores {
    /// The facts' own prompts on which the new target is likelier than the old.
    pub efficacy: f64,
    /// The same for their paraphrases.
    pub paraphrase: f64,
    /// The prompts about other subjects on which the old target is likelier.
    pub neighborhood: f64,
    /// The standard error of `efficacy` over the facts, if at least two were scored.
    pub efficacy_error: Option<f64>,
    /// The same for `paraphrase`.
    pub paraphrase_error: Option<f64>,
    /// The same for `neighborhood`.
    pub neighborhood_error: Option<f64>,
}

/// EditScores a model, edited or not, on some facts.
///
/// # Errors
/// If a prompt does not fit the model, or a probability is not finite.
pub fn scores(
    model: &Model,
    tokenizer: &Tokenizer,
    facts: &[Fact],
    bos: bool,
) -> Result<EditScores> {
    // The share of some prompts on which the new target wins, or with a `sign` of -1 the old one.
    let share = |prompts_of: &dyn Fn(&Fact) -> Vec<String>, sign: f64| -> Result<Share> {
        let mut with_new = Vec::new();
        let mut with_old = Vec::new();
        let mut counts = Vec::new();
        for fact in facts {
            let Some(old) = &fact.old else { continue };
            let prompts = prompts_of(fact);
            counts.push(prompts.len());
            for prompt in prompts {
                with_new.push(example(tokenizer, &prompt, &fact.new, bos)?);
                with_old.push(example(tokenizer, &prompt, old, bos)?);
            }
        }
        let new = mean_log_probabilities(model, &with_new)?;
        let old = mean_log_probabilities(model, &with_old)?;
        let mut wins = new.iter().zip(old).map(|(new, old)| (new - old) * sign > 0.0);
        let by_fact = counts.iter().map(|&count| wins.by_ref().take(count).collect());
        Ok(Share::of(&by_fact.collect::<Vec<_>>()))
    };
    let efficacy = share(&|fact| vec![fact.prompt()], 1.0)?;
    let paraphrase = share(&|fact| fact.paraphrases.clone(), 1.0)?;
    let neighborhood = share(&|fact| fact.neighbors.clone(), -1.0)?;
    Ok(EditScores {
        efficacy: efficacy.mean,
        paraphrase: paraphrase.mean,
        neighborhood: neighborhood.mean,
        efficacy_error: efficacy.error,
        paraphrase_error: paraphrase.error,
        neighborhood_error: neighborhood.error,
    })
}

/// The token that the model would put after a fact's prompt, to serve as its old target. There is
/// none if that token is only a part of a character.
///
/// # Errors
/// If the prompt does not fit the model, or a logit is not finite.
pub fn likeliest_target(
    model: &Model,
    tokenizer: &Tokenizer,
    fact: &Fact,
    bos: bool,
) -> Result<Option<String>> {
    let logits = model.logits(&tokenizer.encode(&fact.prompt(), bos)?)?;
    let (token, _) = top_tokens(&logits, 1)?[0];
    let text = tokenizer.token(token);
    let is_whole = tokenizer.encode_continuation(&text).is_ok_and(|ids| ids == [token]);
    Ok(is_whole.then_some(text))
}

/// Refuses a fact with a prompt that does not fit the model together with one of its targets.
pub(super) fn check_fit(
    model: &Model,
    tokenizer: &Tokenizer,
    fact: &Fact,
    bos: bool,
) -> Result<()> {
    let prompt = fact.prompt();
    // A fact's other prompts are only for scoring, which needs an old target.
    let scored = fact.paraphrases.iter().chain(&fact.neighbors).filter(|_| fact.old.is_some());
    let mut targets = Vec::new();
    for target in [&fact.new].into_iter().chain(&fact.old) {
        targets.push(tokenizer.encode_continuation(target)?);
    }
    for prompt in [&prompt].into_iter().chain(scored) {
        let mut example = Example::new(tokenizer.encode(prompt, bos)?);
        example.answers.clone_from(&targets);
        let name_fact = |error| Error::Input(format!("the fact about {:?}: {error}", fact.subject));
        Metric::LogProb.scorers(model, &example).map_err(name_fact)?;
    }
    Ok(())
}

fn example(tokenizer: &Tokenizer, prompt: &str, target: &str, bos: bool) -> Result<Example> {
    let example = Example::new(tokenizer.encode(prompt, bos)?);
    let mut example = example.answer(tokenizer.encode_continuation(target)?);
    example.origin = Some(format!("{prompt:?}"));
    Ok(example)
}

/// For each example, its answer's log probability divided by the number of its tokens.
fn mean_log_probabilities(model: &Model, task: &[Example]) -> Result<Vec<f64>> {
    if task.is_empty() {
        return Ok(Vec::new());
    }
    let experiment =
        Experiment::new(model, task).source(Source::Zero).metric(Metric::LogProb).per_prompt(true);
    let totals = experiment.measure(&[])?.baseline;
    if !totals.mean.is_finite() {
        return Err(Error::NotFinite("a target's probability".into()));
    }
    let lengths = task.iter().map(|example| example.answers[0].len() as f64);
    Ok(totals.per_prompt.iter().zip(lengths).map(|(total, length)| total / length).collect())
}

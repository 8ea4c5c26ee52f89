//! Whether an edit took, and what else it moved.

use serde::Serialize;

use crate::{
    Error, Example, Experiment, Metric, Model, Result, Source,
    text::{Fact, Tokenizer},
};

/// Shares of prompts, from 0 to 1, by the probability of each whole target. A share is NaN if no
/// fact has such prompts and an old target.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Scores {
    /// The facts' own prompts on which the new target is likelier than the old.
    pub efficacy: f64,
    /// The same for their paraphrases.
    pub paraphrase: f64,
    /// The prompts about other subjects on which the old target is likelier.
    pub neighborhood: f64,
}

/// Scores a model, edited or not, on some facts.
///
/// # Errors
/// If a prompt does not fit the model, or a probability is not finite.
pub fn scores(model: &Model, tokenizer: &Tokenizer, facts: &[Fact], bos: bool) -> Result<Scores> {
    let share = |prompts: &dyn Fn(&Fact) -> Vec<String>, wanted: f64| -> Result<f64> {
        let mut tasks = [Vec::new(), Vec::new()];
        for (fact, old) in facts.iter().filter_map(|fact| Some((fact, fact.old.as_ref()?))) {
            for prompt in prompts(fact) {
                let example = Example {
                    origin: Some(format!("{prompt:?}")),
                    ..Example::new(tokenizer.encode(&prompt, bos)?)
                };
                for (task, target) in tasks.iter_mut().zip([&fact.new, old]) {
                    task.push(example.clone().answer(tokenizer.encode_continuation(target)?));
                }
            }
        }
        if tasks[0].is_empty() {
            return Ok(f64::NAN);
        }
        let [new, old] = tasks.each_ref().map(|task| {
            Experiment::new(model, task)
                .source(Source::Zero)
                .metric(Metric::LogProb)
                .per_prompt(true)
                .measure(&[])
        });
        let (new, old) = (new?.baseline, old?.baseline);
        if !(new.mean + old.mean).is_finite() {
            return Err(Error::NotFinite("a target's probability".into()));
        }
        let gaps = new.per_prompt.iter().zip(&old.per_prompt).map(|(new, old)| new - old);
        Ok(gaps.filter(|gap| gap * wanted > 0.0).count() as f64 / tasks[0].len() as f64)
    };
    Ok(Scores {
        efficacy: share(&|fact| vec![fact.prompt()], 1.0)?,
        paraphrase: share(&|fact| fact.paraphrases.clone(), 1.0)?,
        neighborhood: share(&|fact| fact.neighbors.clone(), -1.0)?,
    })
}

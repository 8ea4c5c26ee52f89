//! Whether a model still writes text, or has started to loop.

use std::collections::BTreeMap;

use rayon::prelude::*;

use crate::{Error, Figure, Model, Result, Sampling, error::ensure};

/// How many texts are sampled, and the tokens of each. Generating is slow beside an edit, and a
/// loop shows within a few tokens.
const TEXTS: usize = 4;
const TEXT_TOKENS: usize = 32;

/// The lengths of n-gram that are counted, each with its weight, as in Meng et al. 2022.
const WEIGHTS: [(usize, f64); 2] = [(2, 1.0 / 3.0), (3, 2.0 / 3.0)];

/// How varied the model's text is after some prompts: 1 if no pair of tokens comes twice, and 0 if
/// it says one token over and over. It is NaN if the model stops at once.
///
/// This is the n-gram entropy of Meng et al. 2022, as a share of the most that a text of its length
/// can have. It is the mean over four texts of 32 tokens, each sampled from the five likeliest
/// tokens. Their prompts are spread evenly over those given.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let fluency = residuum::analysis::edit::fluency(&model, &[vec![5, 17, 42]], 0)?;
/// assert!((0.0..=1.0).contains(&fluency.mean));
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If there is no prompt, one does not fit the model, or a logit is not finite.
pub fn fluency(model: &Model, prompts: &[Vec<u32>], seed: u64) -> Result<Figure> {
    ensure!(!prompts.is_empty(), "fluency needs a prompt");
    let score = |text: usize| {
        let prompt = &prompts[text * prompts.len() / TEXTS];
        let sampling = Sampling::random(1.0, seed.wrapping_add(text as u64)).top_k(5);
        Ok(variety(&generate(model, prompt, TEXT_TOKENS, sampling)?))
    };
    let scores: Vec<_> = match (0..TEXTS).into_par_iter().map(score).collect() {
        // One text may fit where several do not.
        Err(Error::Memory { .. }) => (0..TEXTS).map(score).collect::<Result<_>>()?,
        scores => scores?,
    };
    Ok(Figure::of(scores.into_iter().flatten().collect()))
}

/// At most `count` tokens after a prompt, each the likeliest in its turn. It ends before a stop
/// token, or where the model's context does.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// assert!(residuum::analysis::edit::continuation(&model, &[5, 17, 42], 8)?.len() <= 8);
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If the prompt does not fit the model, or a logit is not finite.
pub fn continuation(model: &Model, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
    generate(model, prompt, count, Sampling::greedy())
}

fn generate(model: &Model, prompt: &[u32], count: usize, sampling: Sampling) -> Result<Vec<u32>> {
    // The last token is never run, so it needs no place in the context.
    let room = model.dims().context.saturating_sub(prompt.len()).saturating_add(1);
    let generation = model.generate(prompt, count.min(room), &[], sampling)?;
    let mut tokens = generation.collect::<Result<Vec<_>>>()?;
    tokens.pop_if(|last| model.stop_tokens().contains(last));
    Ok(tokens)
}

/// The weighted entropy of a text's n-grams, each over its maximum. That takes two trigrams.
fn variety(tokens: &[u32]) -> Option<f64> {
    let share_of_most = |n: usize| {
        let mut counts = BTreeMap::<&[u32], f64>::new();
        tokens.windows(n).for_each(|gram| *counts.entry(gram).or_default() += 1.0);
        let total = tokens.windows(n).len() as f64;
        let repetition: f64 = counts.values().map(|&count| count * libm::log(count)).sum();
        1.0 - repetition / (total * libm::log(total))
    };
    let weighted = || WEIGHTS.iter().map(|&(n, weight)| weight * share_of_most(n)).sum();
    (tokens.len() >= 4).then(weighted)
}

#[cfg(test)]
mod tests {
    use super::variety;

    #[test]
    fn variety_is_the_entropy_of_pairs_and_triples_over_its_maximum() {
        assert_eq!(variety(&[1, 2, 3, 4, 5]), Some(1.0));
        assert_eq!(variety(&[7; 32]), Some(0.0));
        assert_eq!(variety(&[1, 2, 3]), None);
        // Two pairs come twice each, and two triples come twice and once.
        let triples = (3_f64.log2() - 2.0 / 3.0) / 3_f64.log2();
        let expected = 0.5 / 3.0 + triples * 2.0 / 3.0;
        assert!((variety(&[1, 2, 1, 2, 1]).unwrap() - expected).abs() < 1e-12);
    }
}

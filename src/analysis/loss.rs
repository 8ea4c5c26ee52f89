//! The next-token loss, on a corpus or token by token.

use super::{Progress, prompts::for_each_example};
use crate::{
    Activations, Corpus, Error, Example, Figure, Logits, Model, Result, Run, SiteKind,
    error::ensure,
};

/// The loss of each of a sequence's predictions from position `first` on, given its final stream.
pub(super) fn losses(
    model: &Model,
    tokens: &[u32],
    stream: &Activations,
    first: usize,
) -> Result<Vec<f64>> {
    let rows: Vec<_> = stream.rows().take(tokens.len() - 1).skip(first).collect();
    model.unembed(&rows, |row, logits| {
        let next_token = tokens[first + row + 1] as usize;
        model.kernels().log_sum_exp(logits) - f64::from(logits[next_token])
    })
}

/// The sum of those [`losses`].
pub(super) fn summed(
    model: &Model,
    tokens: &[u32],
    stream: &Activations,
    first: usize,
) -> Result<f64> {
    Ok(losses(model, tokens, stream, first)?.iter().sum())
}

/// What [`token_losses`] finds.
///
/// ```
/// use residuum::{Example, analysis::token_losses};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let found = token_losses(&model, &[Example::new([5, 17, 42])], &|_, _| ())?;
/// assert_eq!(found.losses[0].len(), 2);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLosses {
    /// For each prompt, the loss in nats of each token after the first. It is NaN for a token of
    /// a chat [template](Example::template), which no mean counts.
    pub losses: Vec<Vec<f64>>,
    /// Each prompt's mean loss, and the mean of those.
    pub mean: Figure,
}

/// How surprised the model is by each token of each clean prompt, given those before it.
///
/// # Errors
/// If the task is empty, a prompt does not fit the model or is one token, or a loss is not finite.
pub fn token_losses(model: &Model, task: &[Example], progress: Progress) -> Result<TokenLosses> {
    for_each_example(task, |example| {
        model.check_tokens(&example.clean)?;
        ensure!(
            (1..example.clean.len()).any(|position| example.is_own(position)),
            "the loss needs at least two tokens; a beginning-of-text token would make a second"
        );
        Ok(())
    })?;
    let run = |example| Run::of(example).read(SiteKind::Final.at(0)).logits(Logits::None);
    let mut all = Vec::with_capacity(task.len());
    let mut means = Vec::with_capacity(task.len());
    model.run_each(task.iter().map(run), |prompt, output| {
        let example = &task[prompt];
        let mut each = losses(model, &example.clean, &output.reads()[0], 0)?;
        let mut own = Vec::new();
        for (position, loss) in (1..).zip(&mut each) {
            if example.is_own(position) { own.push(*loss) } else { *loss = f64::NAN }
        }
        means.push(Figure::of(own).mean);
        all.push(each);
        progress(prompt as u64 + 1, task.len() as u64);
        Ok(())
    })?;
    let mean = Figure::of(means);
    if !mean.mean.is_finite() {
        return Err(Error::NotFinite("the loss".into()));
    }
    Ok(TokenLosses { losses: all, mean })
}

/// The exponential of the mean next-token loss over a corpus.
///
/// # Errors
/// As for [`Model::collect`], and if no token has another after it or the loss is not finite.
pub fn perplexity(model: &Model, corpus: &dyn Corpus) -> Result<f64> {
    let mut total_loss = 0.0;
    let mut predictions = 0;
    model.collect(corpus, &[SiteKind::Final.at(0)], |tokens, tables| {
        total_loss += summed(model, tokens, &tables[0], 0)?;
        predictions += tokens.len() - 1;
        Ok(())
    })?;
    ensure!(predictions > 0, "the corpus needs at least two tokens in a row");
    if !total_loss.is_finite() {
        return Err(Error::NotFinite("the loss".into()));
    }
    Ok(libm::exp(total_loss / predictions as f64))
}

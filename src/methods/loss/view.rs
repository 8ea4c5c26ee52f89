//! The loss of each token.

use crate::{Example, analysis::TokenLosses, methods::prelude::*};

/// The most prompts whose text is shown in full.
const SHADED_PROMPTS: usize = 50;

/// Each token with its loss, or for several prompts each one's mean and its shaded text.
pub fn losses(
    found: &TokenLosses,
    task: &[Example],
    tokenizer: Option<&Tokenizer>,
) -> Result<View> {
    let pairs = || task.iter().zip(&found.losses);
    let by_token = |figures: Figures, example: &Example, losses: &[f64]| {
        let own = || (1..example.clean.len()).filter(|&position| example.is_own(position));
        let tokens: Vec<u32> = own().map(|position| example.clean[position]).collect();
        (figures.axis("position", own()))
            .label("token", texts_of(tokenizer, &tokens))?
            .value("loss", own().map(|position| losses[position - 1]))
    };
    let mut view = View::default();
    let mean = with_error(&found.mean);
    let perplexity = libm::exp(found.mean.mean);
    if let ([example], [losses]) = (task, &found.losses[..]) {
        view.text(format!("Mean loss {mean} nats, perplexity {perplexity:.2}"));
        let figures = by_token(Figures::new(), example, losses)?;
        view.shaded_text("The loss of each token after the first", &figures, "loss")?;
        let row = |(position, loss): (usize, &f64)| {
            let token = quoted(tokenizer, example.clean[position]);
            [position.to_string(), format!("{loss:.4}"), format!("{:.4}", libm::exp(-loss)), token]
        };
        view.table(
            "",
            ["position", "loss", "probability", "token"],
            (1..).zip(losses).filter(|&(position, _)| example.is_own(position)).map(row),
        );
        view.add_figures(figures);
        return Ok(view);
    }

    view.text(format!("Mean loss {mean} nats, over {}", counted(task.len(), "prompt")));
    let row = |(index, (example, mean)): (usize, (&Example, &f64))| {
        [index.to_string(), format!("{mean:.4}"), end_of(tokenizer, &example.clean)]
    };
    let rows = task.iter().zip(&found.mean.per_prompt).enumerate().map(row);
    view.table("", ["prompt", "mean loss", "text"], rows);
    for (index, (example, losses)) in pairs().enumerate() {
        if task.len() <= SHADED_PROMPTS {
            let figures = by_token(Figures::new(), example, losses)?;
            view.shaded_text(format!("Prompt {index}"), &figures, "loss")?;
        }
        view.add_figures(by_token(Figures::new().axis("prompt", [index]), example, losses)?);
    }
    Ok(view)
}

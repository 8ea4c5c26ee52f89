//! `logits`: the model's prediction.

use super::{prelude::*, shared::ranked};
use crate::{Activations, Logits, Run, analysis::Ranked, top_tokens};

/// The memory of a prompt's token in the result.
const PROMPT_TOKEN_BYTES: usize = 128;

method! {
    /// Show the likeliest next tokens.
    ///
    /// It gives the prompt's `tokens` and the `top` ones after it, and with `all` the `logits` by
    /// position and token. Over a task, each entry of `per_prompt` has these.
    #[command("logits", Behaviour, takes(FOR_PROMPTS), example("--prompt 'The capital of France is' --top 5"))]
    pub struct LogitsRequest {
        prompts: Prompts,
        /// How many tokens to list
        #[flag(value("K"))]
        top: usize = 10,
        /// Report every position of one prompt: its likeliest token, or with --json all its logits
        #[flag(excludes(&["task"]))]
        all: bool,
    }
}

/// What the model makes of one prompt.
struct NextTokens<'a> {
    tokens: &'a [u32],
    top: Ranked,
    log_sum: f64,
    /// Under `--all`, each position's logits.
    whole: Option<Activations>,
}

fn run(workspace: &Workspace, request: &LogitsRequest) -> Result<Outcome> {
    let task = workspace.prompts(&request.prompts)?;
    let Prepared { examples, model, .. } = &task;
    let tokens = examples.iter().map(|example| example.clean.len()).sum();
    let _room = (
        workspace.room_for_top(examples.len(), request.top)?,
        workspace.room(tokens, PROMPT_TOKEN_BYTES)?,
    );
    let wanted = if request.all { Logits::All } else { Logits::Last };
    let mut found = Vec::new();
    model.run_each(
        examples.iter().map(|example| Run::of(example).logits(wanted)),
        |index, output| {
            let (logits, _) = output.into_tables();
            let last = &logits[logits.positions() - 1];
            let (top, log_sum) =
                (top_tokens(last, request.top)?, model.kernels().log_sum_exp(last));
            found.push(NextTokens {
                tokens: &examples[index].clean,
                top,
                log_sum,
                whole: request.all.then_some(logits),
            });
            Ok(())
        },
    )?;

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = task.outcome();
    if request.prompts.task.is_some() {
        outcome.set("prompts", examples.len());
        outcome
            .set("per_prompt", found.iter().map(|own| own.fields(tokenizer)).collect::<Vec<_>>());
        for (index, own) in found.iter().enumerate() {
            own.show(&mut outcome.view, Figures::new().axis("prompt", [index]), tokenizer)?;
        }
    } else {
        let only = found.swap_remove(0);
        outcome.set_all(only.fields(tokenizer));
        only.show(&mut outcome.view, Figures::new(), tokenizer)?;
        if let Some(logits) = only.whole {
            outcome.set_field(
                "logits",
                Field::Floats(vec![logits.positions(), logits.width()], logits.into_vec()),
            );
        }
    }
    Ok(outcome)
}

impl NextTokens<'_> {
    fn probability(&self, logit: f32) -> f64 {
        (f64::from(logit) - self.log_sum).exp()
    }

    fn fields(&self, tokenizer: Option<&Tokenizer>) -> Value {
        let top = ranked::with_probabilities(tokenizer, &self.top, self.log_sum);
        json!({"tokens": self.tokens, "str_tokens": texts_if_any(tokenizer, self.tokens), "top": top})
    }

    /// `of` tells its figures from those of other prompts.
    fn show(&self, view: &mut View, of: Figures, tokenizer: Option<&Tokenizer>) -> Result<()> {
        let labels = quoted_all(tokenizer, self.tokens);
        if let Some(logits) = &self.whole {
            let row = |(position, (label, logits)): (usize, (String, &[f32]))| {
                let (id, logit) = top_tokens(logits, 1)?[0];
                Ok([position.to_string(), label, quoted(tokenizer, id), format!("{logit:.3}")])
            };
            let rows = labels.into_iter().zip(logits.rows()).enumerate().map(row);
            view.table(
                "",
                ["position", "token", "likeliest next", "logit"],
                rows.collect::<Result<Vec<_>>>()?,
            );
        } else {
            view.text(labels.join(" "));
        }

        let row = |&(id, logit): &(u32, f32)| {
            [
                id.to_string(),
                format!("{logit:.3}"),
                format!("{:.4}", self.probability(logit)),
                quoted(tokenizer, id),
            ]
        };
        let top = || self.top.iter();
        view.table("", ["id", "logit", "probability", "token"], top().map(row));
        view.add_figures(
            (of.axis("rank", 1..=self.top.len()))
                .tokens("", top().map(|&(id, _)| id), tokenizer)?
                .value("logit", top().map(|&(_, logit)| logit))?
                .value("probability", top().map(|&(_, logit)| self.probability(logit)))?,
        );
        Ok(())
    }
}

//! What was generated, as fields and as tables.

use serde::Serialize;

use crate::{
    Example, Model,
    methods::prelude::*,
    text::{Message, TaskOptions},
};

/// One prompt and its continuation.
#[derive(Serialize)]
pub struct Reply<'a> {
    tokens: &'a [u32],
    str_tokens: Vec<Option<String>>,
    generated: Vec<u32>,
    str_generated: Vec<Option<String>>,
    /// The continuation, if the model has a tokenizer.
    text: Option<String>,
}

/// Some tokens as running text, or without a tokenizer as `--tokens` takes them.
pub fn text(tokenizer: Option<&Tokenizer>, tokens: &[u32]) -> String {
    match tokenizer {
        Some(tokenizer) => tokenizer.decode(tokens),
        None => tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
    }
}

/// Some tokenizers drop a leading space, so the new text is decoded after the prompt.
fn continuation(tokenizer: Option<&Tokenizer>, prompt: &[u32], generated: &[u32]) -> String {
    let whole = text(tokenizer, &[prompt, generated].concat());
    let after_prompt = whole.strip_prefix(&text(tokenizer, prompt)).filter(|_| tokenizer.is_some());
    after_prompt.map_or_else(|| text(tokenizer, generated), str::to_owned)
}

/// The continuation as a reader wants it, without the token that ended it.
pub fn without_stop(
    tokenizer: Option<&Tokenizer>,
    model: &Model,
    prompt: &[u32],
    generated: &[u32],
) -> String {
    let has_stopped = generated.last().is_some_and(|id| model.stop_tokens().contains(id));
    continuation(tokenizer, prompt, &generated[..generated.len() - usize::from(has_stopped)])
}

impl<'a> Reply<'a> {
    pub fn new(tokenizer: Option<&Tokenizer>, prompt: &'a [u32], generated: Vec<u32>) -> Self {
        Self {
            tokens: prompt,
            str_tokens: texts_if_any(tokenizer, prompt),
            str_generated: texts_if_any(tokenizer, &generated),
            text: tokenizer.map(|_| continuation(tokenizer, prompt, &generated)),
            generated,
        }
    }

    /// Each new token.
    pub fn figures(&self) -> Result<Figures> {
        let positions = self.tokens.len()..self.tokens.len() + self.generated.len();
        (Figures::new().axis("position", positions))
            .value("id", self.generated.iter().copied())?
            .value("token", self.str_generated.iter().cloned())
    }
}

/// Puts into an outcome one reply for each prompt, each factor if there are any, and each sample.
pub fn fill(
    outcome: &mut Outcome,
    workspace: &Workspace,
    task: &[Example],
    (factors, samples): (&[f32], usize),
    replies: &[Reply],
) -> Result<()> {
    let (model, tokenizer) = (workspace.weights()?, workspace.tokenizer().ok());
    let per_prompt = factors.len().max(1) * samples;
    let numbered = |(index, reply): (usize, &Reply)| {
        let mut json = json!(reply);
        json["prompt"] = (index / per_prompt).into();
        // A `Value` would print every digit of the widened number.
        let factor = factors.get(index % per_prompt / samples).map(f32::to_string);
        json["by"] = factor.and_then(|factor| factor.parse::<f64>().ok()).into();
        json["sample"] = (index % samples).into();
        json
    };
    outcome.set("prompts", task.len());
    outcome.set("replies", replies.iter().enumerate().map(numbered).collect::<Vec<_>>());

    let prompts = shown_prompts(workspace, task);
    let texts: Vec<_> = replies
        .iter()
        .map(|reply| without_stop(tokenizer, model, reply.tokens, &reply.generated))
        .collect();
    let mut figures = Figures::new().axis("prompt", 0..task.len()).label("text", &prompts)?;
    let row = |(index, text): (usize, &String)| {
        let by = factors.get(index / samples).map(f32::to_string);
        let sample = (samples > 1).then(|| (index % samples).to_string());
        by.into_iter().chain(sample).chain([text.clone()]).collect::<Vec<_>>()
    };
    let mut columns = Vec::new();
    if !factors.is_empty() {
        columns.push("by");
        figures = figures.axis("by", factors.iter().copied());
    }
    if samples > 1 {
        columns.push("sample");
        figures = figures.axis("sample", 0..samples);
    }
    if columns.is_empty() {
        let rows = prompts.iter().zip(&texts).map(|(prompt, text)| [prompt.clone(), text.clone()]);
        outcome.view.table("", ["prompt", "reply"], rows);
    } else {
        columns.push("reply");
        for (prompt, texts) in prompts.iter().zip(texts.chunks(per_prompt)) {
            outcome.view.table(prompt, columns.iter().copied(), texts.iter().enumerate().map(row));
        }
    }
    outcome.view.add_figures(figures.value("reply", texts)?);
    Ok(())
}

/// Each prompt as text. Of a chat, that is the user's turn without the template around it.
fn shown_prompts(workspace: &Workspace, task: &[Example]) -> Vec<String> {
    const PLACEHOLDER: &str = "\u{FFFC}";
    let tokenizer = workspace.tokenizer().ok();
    let around_turn = || {
        let options =
            workspace.task_options(TaskOptions::default()).ok().filter(|options| options.chat)?;
        let turn = [Message::new("user", PLACEHOLDER)];
        let whole = text(tokenizer, &tokenizer?.encode_chat(&turn, &options).ok()?);
        whole.split_once(PLACEHOLDER).map(|(before, after)| (before.to_owned(), after.to_owned()))
    };
    let (before, after) = around_turn().unwrap_or_default();
    let shown = |example: &Example| {
        let whole = text(tokenizer, &example.clean);
        let turn = whole.strip_prefix(&before).and_then(|rest| rest.strip_suffix(&after));
        turn.unwrap_or(&whole).to_owned()
    };
    task.iter().map(shown).collect()
}

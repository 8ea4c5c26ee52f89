//! `lens`: the prediction after each layer.

mod view;

use std::sync::Arc;

use super::{prelude::*, shared::ranked};
use crate::{
    Columns, Figure,
    analysis::{Prediction, jacobian::JacobianLens, lens, track},
    text::{Need, prompt_warnings},
};

method! {
    /// Show the prediction after each layer, or track one token's rank.
    ///
    /// For one prompt it gives the likeliest tokens of each of the `layers` at the last position, and
    /// the likeliest at all `positions`. For a token or a task it gives the `rank` and the `probability`,
    /// by layer and position. Under a Jacobian lens, the layers are its `jacobian_layers`.
    #[command("lens", Computation, takes(FOR_PROMPTS), example("--prompt 'The Eiffel Tower is in'"))]
    pub struct LensRequest {
        prompts: Prompts,
        /// How many tokens to list after each layer
        #[flag(value("K"), within(1..=u16::MAX.into()), excludes(&["task"]))]
        top: usize = 5,
        /// Give the rank and probability of this token, with any leading space [default for a task: each prompt's answer]
        track: Option<Token>,
        /// The same, for a token's id
        #[flag(excludes(&["track"]))]
        track_id: Option<u32>,
        /// The positions at which it is tracked, a column each [default: all of one prompt, or a task's last]
        #[flag(needs(&["track", "track_id", "task"]))]
        at: Option<Columns>,
        /// Read each layer through this Jacobian lens: a file from `jacobian`, or a published .pt
        jacobian: Option<Stored<JacobianLens>>,
    }
}

fn run(workspace: &Workspace, request: &LensRequest) -> Result<Outcome> {
    let token =
        workspace.token(&OneToken { token: request.track.clone(), id: request.track_id })?;
    let is_task = request.prompts.task.is_some();
    let answers = if is_task && token.is_none() { Need::Required } else { Need::Unused };
    let task =
        workspace.task(&request.prompts, &Answers::default(), only_prompts().answers(answers))?;
    let Prepared { examples, model, .. } = &task;
    warn_of_slips(workspace, request);

    let (tokens, tokenizer) = (&examples[0].clean, workspace.tokenizer().ok());
    let layers = if is_task { 0 } else { model.dims().layers };
    let _room = (
        workspace.room_for_list(layers * tokens.len() * 4 / 3)?,
        workspace.room_for_top(layers, request.top)?,
    );
    let through = request
        .jacobian
        .as_ref()
        .map(|stored| stored.get(|path| JacobianLens::load(path)))
        .transpose()?;
    let mut outcome = task.outcome();
    let mut layers = Vec::from_iter(0..model.dims().layers);
    if let Some(through) = &through {
        layers = through.layers(model)?;
        workspace.warn(through.doubt(model, &workspace.name().to_string_lossy()));
        outcome.set("jacobian_layers", &layers);
        outcome.view.text("Each layer is read through its mean Jacobian to the last layer.");
    }
    let predictions = match &through {
        _ if is_task => None,
        Some(through) => Some(through.read(model, tokens, request.top)?),
        None => Some(lens(model, tokens, request.top)?),
    };
    match &predictions {
        Some(predictions) => set_predictions(&mut outcome, predictions, tokens, tokenizer),
        None => outcome.set("prompts", examples.len()),
    }
    if let Some(predictions) = predictions.filter(|_| token.is_none()) {
        view::show_predictions(&mut outcome.view, &layers, &predictions, tokens, tokenizer)?;
        offer_arrays(&mut outcome, predictions);
        return Ok(outcome);
    }

    let columns = request.at.clone().unwrap_or(if is_task { At::last() } else { At::All }.into());
    let progress = workspace.progress("running");
    let tracked = match &through {
        Some(through) => through.track(model, examples, token, &columns, &progress)?,
        None => track(model, examples, token, &columns, &progress)?,
    };
    let figures =
        view::show_tracked(&mut outcome.view, &layers, &tracked, token, examples, tokenizer)?;
    outcome.set("rank", ranks_json(&tracked.rank, examples.len()));
    outcome.set_values(
        &figures,
        if is_task {
            &["probability", "rank_error", "probability_error"]
        } else {
            &["probability"]
        },
    );
    outcome.view.add_figures(figures);
    Ok(outcome)
}

/// A tracked token is an answer, and has an answer's slips, such as a missing space.
fn warn_of_slips(workspace: &Workspace, request: &LensRequest) {
    if let (Some(PromptText::Text(prompt)), Some(Token::Text(answer))) =
        (&request.prompts.one.prompt, &request.track)
        && !workspace.manner().chat
    {
        workspace.warn(prompt_warnings(prompt, Some(answer)));
    }
}

fn set_predictions(
    outcome: &mut Outcome,
    predictions: &[Vec<Prediction>],
    tokens: &[u32],
    tokenizer: Option<&Tokenizer>,
) {
    let first = |prediction: &Prediction, count: usize| {
        let top = &prediction.top[..count.min(prediction.top.len())];
        ranked::with_probabilities(tokenizer, top, prediction.log_sum)
    };
    let last = |layer: &Vec<Prediction>| first(&layer[tokens.len() - 1], usize::MAX);
    let best =
        |layer: &Vec<Prediction>| layer.iter().flat_map(|own| first(own, 1)).collect::<Value>();
    outcome.set_tokens(tokens, tokenizer);
    outcome.set("layers", predictions.iter().map(last).collect::<Vec<_>>());
    outcome.set("positions", predictions.iter().map(best).collect::<Vec<_>>());
}

/// Every listed token at every position, by layer, position and rank.
fn offer_arrays(outcome: &mut Outcome, predictions: Vec<Vec<Prediction>>) {
    type Entries<'a> = &'a mut dyn Iterator<Item = (&'a Prediction, (u32, f32))>;
    let positions = predictions.first().map_or(&[][..], Vec::as_slice);
    let shape =
        vec![predictions.len(), positions.len(), positions.first().map_or(0, |own| own.top.len())];
    let predictions = Arc::new(predictions);
    let mut offer = |name, make: fn(Vec<usize>, Entries) -> Field| {
        let (predictions, shape) = (predictions.clone(), shape.clone());
        outcome.offer(name, move || {
            let all = predictions.iter().flatten();
            make(
                shape.clone(),
                &mut all.flat_map(|own| own.top.iter().map(move |&entry| (own, entry))),
            )
        });
    };
    offer("top_tokens", |shape, entries| {
        Field::Cells(shape, entries.map(|(_, (id, _))| id).collect())
    });
    offer("logits", |shape, entries| {
        Field::Floats(shape, entries.map(|(_, (_, logit))| logit).collect())
    });
    offer("probability", |shape, entries| {
        Field::Cells(shape, entries.map(|(own, (_, logit))| own.probability(logit)).collect())
    });
}

/// The ranks on one prompt are whole numbers.
fn ranks_json(ranks: &[Vec<Figure>], prompts: usize) -> Value {
    let number = |rank: &Figure| match prompts == 1 && rank.mean.fract() == 0.0 {
        true => Value::from(rank.mean as u64),
        false => rank.mean.into(),
    };
    ranks.iter().map(|layer| layer.iter().map(number).collect::<Value>()).collect()
}

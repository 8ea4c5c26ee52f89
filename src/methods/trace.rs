//! `trace`: causal tracing, of one fact or averaged over many.

use super::prelude::*;
use crate::{
    Example, Figure, Metric, Model, SiteKind,
    analysis::{Tracing, average_causal_trace, causal_trace, knows},
    limits,
    text::{Need, TaskOptions, read_prompt},
    top_tokens,
};

choices! {
    /// What causal tracing restores.
    pub enum Restored {
        /// The stream after a layer
        Resid = "resid",
        /// MLPs' outputs
        Mlp = "mlp",
        /// Attention's outputs
        Attn = "attn",
    }
}

method! {
    /// Locate a fact by causal tracing.
    ///
    /// It gives the answer's probability on the `clean` prompt and on the `corrupt` one, and that with
    /// each layer and position `restored`. Over facts it gives what is `recovered` and its `error`, by
    /// layer and by where the tokens lie.
    #[command(
        "trace", Causes, takes(FOR_EXPERIMENT), one_of(&["prompt", "prompt_file", "facts"]),
        example("--prompt 'The Eiffel Tower is located in the city of' --subject 'Eiffel Tower'"),
    )]
    pub struct TraceRequest {
        /// A prompt that asks for a fact
        prompt: Option<String>,
        /// A file that holds such a prompt
        prompt_file: Option<InputFile>,
        /// The part of the prompt that gets noise
        subject: Option<String>,
        /// What should follow, with any leading space [default: the likeliest token]
        answer: Option<String>,
        /// Average over these facts: a task with the mark `subject`, CounterFact, or ROME's known facts
        #[flag(aliases(&["task"]), excludes(&["subject", "answer"]))]
        facts: Option<Records>,
        /// Of those facts, trace only the ones whose answer the model would write
        #[flag(needs(&["facts"]))]
        known: bool,
        /// What is restored
        #[flag(value("SITE"))]
        site: Restored = Restored::Resid,
        /// How many layers are restored together [default: 1 for resid, else a fifth of the layers]
        #[flag(within(1..))]
        window: Option<usize>,
        /// The noise's standard deviation, in those of the embedding matrix
        #[flag(between(0.0..))]
        noise: f32 = Tracing::default().noise,
        /// Draws of noise that are averaged
        #[flag(within(1..=limits::STEPS))]
        samples: usize = Tracing::default().samples,
        /// Chooses the noise
        seed: u64 = 0,
    }
}

fn run(workspace: &Workspace, request: &TraceRequest) -> Result<Outcome> {
    let kind = match request.site {
        Restored::Resid => SiteKind::ResidPost,
        Restored::Mlp => SiteKind::MlpOut,
        Restored::Attn => SiteKind::AttnOut,
    };
    let usual = Tracing::restoring(workspace.weights()?, kind);
    let mut tracing = usual.noise(request.noise).samples(request.samples).seed(request.seed);
    tracing.window = request.window.unwrap_or(tracing.window);
    tracing.fast = workspace.fast().cloned();

    let (mut outcome, map) = match &request.facts {
        Some(facts) => many_facts(workspace, facts, request.known, &tracing)?,
        None => one_fact(workspace, request, &tracing)?,
    };
    outcome.resolve("window", tracing.window);
    outcome.set("window", tracing.window);
    let title = format!(
        "Probability recovered by restoring {} in {}",
        request.site,
        counted(tracing.window, "layer")
    );
    outcome.view.heat_map(title, &map, "recovered")?;
    outcome.view.largest(&map, "recovered")?;
    Ok(outcome)
}

/// This and [`many_facts`] give the map apart, since it is easier to read with its tokens down the side.
fn one_fact(
    workspace: &Workspace,
    request: &TraceRequest,
    tracing: &Tracing,
) -> Result<(Outcome, Figures)> {
    let from_file = request.prompt_file.as_ref().map(read_prompt).transpose()?;
    let prompt = from_file.as_deref().or(request.prompt.as_deref()).unwrap_or_default();
    let tokenizer = workspace.tokenizer()?;
    let mut options = workspace.task_options(TaskOptions::default())?;
    options.marks.extend(request.subject.clone().map(|subject| ("subject".into(), subject)));
    workspace.warn(tokenizer.warnings(prompt, request.answer.as_deref(), &options));
    let example = tokenizer.example(prompt, &options)?;
    let subject = example.spans.get("subject").cloned();
    let subject =
        subject.ok_or_else(|| Error::Input("say with --subject which text gets noise".into()))?;

    let fact = workspace.prepare(vec![example])?;
    let (model, tokens) = (&fact.model, &fact.examples[0].clean);
    let trace = |model: &Model, answer: &[u32]| {
        causal_trace(
            model,
            tokens,
            subject.clone(),
            answer,
            tracing,
            &workspace.progress_of_runs()?,
        )
    };
    let (answer, traced) =
        workspace.in_stages(model, &[&|model| trace(model, &tokens[..1]).map(drop)], || {
            let answer = match &request.answer {
                Some(text) => tokenizer.encode_continuation(text)?,
                None => vec![top_tokens(&model.logits(tokens)?, 1)?[0].0],
            };
            trace(model, &answer).map(|traced| (answer, traced))
        })?;

    let (tokenizer, layers, positions) =
        (Some(tokenizer), 0..traced.restored.len(), 0..tokens.len());
    let with_tokens = |figures: Figures| {
        let marks = positions.clone().map(|at| if subject.contains(&at) { "subject" } else { "" });
        figures
            .axis("position", positions.clone())
            .label("token", texts_of(tokenizer, tokens))?
            .label("mark", marks)
    };
    let gain = |restored: &f64| restored - traced.corrupt;
    let by_layer = with_tokens(Figures::new().axis("layer", layers.clone()))?
        .value("restored", traced.restored.concat())?
        .value("recovered", traced.restored.iter().flatten().map(gain))?;
    let map = with_tokens(Figures::new())?
        .axis("layer", layers)
        .value("recovered", transposed(&traced.restored).map(gain))?;

    let mut outcome = fact.outcome();
    outcome.set_tokens(tokens, tokenizer);
    outcome.set_values(&by_layer, &["restored"]);
    outcome.set_all(json!({
        "subject": [subject.start, subject.end],
        "answer": answer,
        "str_answer": texts_of(tokenizer, &answer),
        "clean": traced.clean,
        "corrupt": traced.corrupt,
    }));
    outcome.view.about("prompt", prompt);
    outcome.view.text(format!(
        "The probability of {} is {:.4}, and {:.4} with noise on the subject",
        quoted_all(tokenizer, &answer).join(" "),
        traced.clean,
        traced.corrupt
    ));
    outcome.view.add_figures(by_layer);
    Ok((outcome, map))
}

fn many_facts(
    workspace: &Workspace,
    facts: &Records,
    only_known: bool,
    tracing: &Tracing,
) -> Result<(Outcome, Figures)> {
    let needs = TaskOptions::default().for_metric(&Metric::LogProb).corrupt(Need::Unused);
    let all = workspace.prepare(workspace.examples_of(facts, "facts", needs)?)?;
    let trace = |model: &Model, facts: &[Example]| {
        average_causal_trace(model, facts, tracing, &workspace.progress_of_runs()?)
    };
    let (count, traced) = workspace.in_stages(
        &all.model,
        &[&|model| trace(model, &all.examples).map(drop)],
        || {
            let facts = if only_known {
                known_facts(&all.model, &all.examples)?
            } else {
                all.examples.clone()
            };
            Ok((facts.len(), trace(&all.model, &facts)?))
        },
    )?;

    let layers = 0..traced.recovered.len();
    let groups = || traced.groups.iter().map(|group| group.name());
    let with_values = |figures: Figures, cells: Vec<&Figure>| {
        (figures.means(["recovered", "error"], cells.iter().copied())?)
            .value("facts", cells.iter().map(|cell| cell.per_prompt.len()))
    };
    let by_layer = Figures::new().axis("layer", layers.clone()).axis("tokens", groups());
    let by_layer = with_values(by_layer, traced.recovered.iter().flatten().collect())?;
    let map = Figures::new().axis("tokens", groups()).axis("layer", layers);
    let map = with_values(map, transposed(&traced.recovered).collect())?;

    let mut outcome = all.outcome();
    outcome.set_values(&by_layer, &["recovered", "error"]);
    outcome.set_all(json!({
        "facts": count,
        "clean": traced.clean.mean,
        "clean_error": traced.clean.error,
        "corrupt": traced.corrupt.mean,
        "corrupt_error": traced.corrupt.error,
    }));
    if only_known {
        outcome.view.text(format!("The model knows {count} of the {} facts.", all.examples.len()));
    }
    outcome.view.text(format!(
        "Over {}, the answer's probability is {}, and {} with noise on the subject",
        counted(count, "fact"),
        with_error(&traced.clean),
        with_error(&traced.corrupt)
    ));
    outcome.view.add_figures(by_layer);
    Ok((outcome, map))
}

fn known_facts(model: &Model, facts: &[Example]) -> Result<Vec<Example>> {
    let mut known = Vec::new();
    for (index, fact) in facts.iter().enumerate() {
        let name_it = |error| match error {
            Error::Input(problem) => Error::Input(format!("{}: {problem}", fact.name(index))),
            other => other,
        };
        known.extend(knows(model, fact).map_err(name_it)?.then(|| fact.clone()));
    }
    ensure!(!known.is_empty(), "the model would write no fact's answer; leave out --known");
    Ok(known)
}

/// A table's cells, column by column.
fn transposed<T>(rows: &[Vec<T>]) -> impl Iterator<Item = &T> {
    let columns = 0..rows.first().map_or(0, Vec::len);
    columns.flat_map(move |column| rows.iter().map(move |row| &row[column]))
}

//! `neuron`: MLPs as key-value memories.

use super::{prelude::*, shared::ranked};
use crate::{Model, analysis::neurons};

method! {
    /// Read MLP neurons as keys and values.
    ///
    /// It gives the `neurons`, each with what it `promotes` and on a corpus its `triggers`; or those
    /// that promote a token; or the `agreement` and its `error` by layer.
    #[command(
        "neuron", Parts, takes(FOR_CORPUS), one_of(&["neurons", "token", "id", "agreement"]),
        each_needs(&["do", "bos"], &["corpus"]), each_needs(&["sample", "seed"], &["agreement"]),
        example("10.1793 --corpus text.txt"),
    )]
    pub struct NeuronRequest {
        /// Neurons, each as layer.neuron; either may be a range
        #[flag(positional(), value("L.N"))]
        neurons: Members,
        /// In place of neurons: find those whose values promote this token
        token: Option<Token>,
        /// The same, for a token's id
        id: Option<u32>,
        /// In place of neurons: by layer, how often a value's top token follows its key's top triggers
        #[flag(needs(&["corpus"]))]
        agreement: bool,
        /// With --agreement: how many neurons of each layer are sampled
        #[flag(within(1..))]
        sample: usize = 300,
        /// Chooses them
        seed: u64 = 0,
        /// A text in which to find what triggers the keys
        #[flag(kind(ValueKind::Corpus), excludes(&["token", "id"]))]
        corpus: Option<Records>,
        cutting: Cutting,
        /// How many tokens, contexts or neurons to list
        #[flag(value("K"))]
        top: usize = 10,
    }
}

fn run(workspace: &Workspace, request: &NeuronRequest) -> Result<Outcome> {
    if let Some(token) =
        workspace.token(&OneToken { token: request.token.clone(), id: request.id })?
    {
        return promoting(workspace, token, request.top);
    }
    let progress = workspace.progress("reading");
    let corpus =
        request.corpus.as_ref().map(|corpus| workspace.corpus(corpus, &request.cutting, &progress));
    match corpus.transpose()? {
        Some(corpus) if request.agreement => agreement(workspace, request, &corpus),
        corpus => read(workspace, request, corpus.as_ref()),
    }
}

fn read(
    workspace: &Workspace,
    request: &NeuronRequest,
    corpus: Option<&Sequences>,
) -> Result<Outcome> {
    let chosen = request.neurons.neurons(workspace.weights()?.dims())?;
    let contexts =
        |corpus: &Sequences| workspace.room_for_contexts(chosen.len(), request.top, corpus);
    let _room =
        (workspace.room_for_top(2 * chosen.len(), request.top)?, corpus.map(contexts).transpose()?);
    let model = corpus.map_or_else(
        || workspace.weights().cloned(),
        |corpus| workspace.model_for_corpus(corpus),
    )?;
    let values = |model: &Model| -> Result<Vec<_>> {
        chosen.iter().map(|&neuron| neurons::promotes(model, neuron, request.top)).collect()
    };
    let keys = |model: &Model| {
        corpus
            .map_or(Ok(Vec::new()), |corpus| neurons::triggers(model, corpus, &chosen, request.top))
    };
    let (values, keys) = workspace.in_stages(&model, &[&|model| keys(model).map(drop)], || {
        Ok((values(&model)?, keys(&model)?))
    })?;

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = Outcome::default();
    let mut entries = Vec::new();
    for (nth, (&neuron @ (layer, index), value)) in chosen.iter().zip(&values).enumerate() {
        let (name, key) = (format!("neuron {}", dotted(neuron)), keys.get(nth));
        let triggers = key.map(|key| ranked::triggers_json(tokenizer, key));
        entries.push(json!({"neuron": dotted(neuron), "promotes": ranked::extremes_json(tokenizer, value), "triggers": triggers}));
        let of = Figures::new().axis("layer", [layer]).axis("neuron", [index]);
        ranked::show_extremes(
            &mut outcome.view,
            format!("What {name} promotes"),
            &of,
            value,
            tokenizer,
        )?;
        key.iter().try_for_each(|key| {
            ranked::show_triggers(&mut outcome.view, &name, &of, key, tokenizer)
        })?;
    }
    outcome.set("neurons", entries);
    Ok(outcome)
}

fn promoting(workspace: &Workspace, token: u32, count: usize) -> Result<Outcome> {
    let model = workspace.weights()?;
    let _room = workspace.room_for_list(count.min(model.dims().layers * model.dims().d_mlp))?;
    let found = neurons::promoting(model, token, count)?;

    let tokenizer = workspace.tokenizer().ok();
    let entries: Vec<_> = found
        .iter()
        .map(|&(neuron, logit)| json!({"neuron": dotted(neuron), "logit": logit}))
        .collect();
    let mut outcome = Outcome::default();
    outcome
        .set_all(json!({"id": token, "token": text_if_any(tokenizer, token), "neurons": entries}));
    outcome.view.add_figures(
        (Figures::new().axis("rank", 1..=found.len()))
            .value("layer", found.iter().map(|&((layer, _), _)| layer))?
            .value("neuron", found.iter().map(|&((_, index), _)| index))?
            .value("logit", found.iter().map(|&(_, logit)| logit))?,
    );
    let rows = found.iter().map(|&(neuron, logit)| [dotted(neuron), format!("{logit:+.3}")]);
    outcome.view.table(
        format!("What promotes {}", quoted(tokenizer, token)),
        ["neuron", "logit"],
        rows,
    );
    Ok(outcome)
}

fn agreement(
    workspace: &Workspace,
    request: &NeuronRequest,
    corpus: &Sequences,
) -> Result<Outcome> {
    let model = workspace.model_for_corpus(corpus)?;
    let found = neurons::agreement(&model, corpus, request.sample, request.top, request.seed)?;
    let scaled = |name: &str, scale: f64| {
        (Figures::new().axis("layer", 0..found.len()))
            .value(name, found.iter().map(|share| scale * share.mean))?
            .value("error", found.iter().map(|share| share.error.map(|error| scale * error)))
    };
    let mut outcome = Outcome::default();
    let title =
        format!("How often a value's top token follows its key's top {} triggers", request.top);
    outcome.view.lines(title, &scaled("percent", 100.0)?, &["percent"])?;
    outcome.add_figures(scaled("agreement", 1.0)?);
    Ok(outcome)
}

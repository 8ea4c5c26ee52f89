//! The terms of the residual sum, by their direct effect.

use crate::{
    Example,
    analysis::{Attribution, Detail},
    methods::prelude::*,
};

/// A map of the heads and MLPs, and the `top` largest parts of each of the `details`.
pub fn terms(
    found: &Attribution,
    task: &[Example],
    details: &[Detail],
    top: usize,
    tokenizer: Option<&Tokenizer>,
) -> Result<View> {
    let mut view = View::default();
    let heads: f64 = found.heads.iter().flatten().sum();
    let mlps: f64 = found.mlps.iter().sum();
    let changes = (found.changes != 0.0).then(|| format!(", changes {:+.4}", found.changes));
    view.text(format!(
        "Total {:.4} = embedding {:+.4}, heads {heads:+.4}, MLPs {mlps:+.4}, biases {:+.4}{}; the mean of {}",
        found.total,
        found.embed,
        found.bias,
        changes.unwrap_or_default(),
        counted(task.len(), "prompt")
    ));
    show_terms(found, &mut view)?;

    let first_prompt = task.first().map_or(&[][..], |example| &example.clean);
    for (detail, (effects, weights)) in details.iter().zip(found.details.iter().zip(&found.weights))
    {
        let parts = Parts { effects, weights, top };
        match *detail {
            Detail::Sources(layer, head) => {
                parts.show_sources(&mut view, (layer, head), first_prompt, tokenizer)?;
            }
            Detail::Neurons(layer) => parts.show_neurons(&mut view, layer)?,
        }
    }
    Ok(view)
}

fn show_terms(found: &Attribution, view: &mut View) -> Result<()> {
    let (layers, heads) = (found.heads.len(), found.heads.first().map_or(0, Vec::len));
    let error = found.error.as_ref();
    let of_head = |layer: usize, head: usize| error.map(|error| error.heads[layer][head]);
    let of_mlp = |layer: usize| error.map(|error| error.mlps[layer]);
    let of_heads = |layer| (0..heads).map(move |head| of_head(layer, head));

    let columns = (0..heads).map(|head| head.to_string()).chain(["mlp".into()]);
    let in_layers = found.heads.iter().zip(&found.mlps);
    let map = (Figures::new().axis("layer", 0..layers).axis("head", columns))
        .value("effect", in_layers.flat_map(|(heads, mlp)| heads.iter().chain([mlp]).copied()))?
        .value("error", (0..layers).flat_map(|layer| of_heads(layer).chain([of_mlp(layer)])))?;
    view.heat_map("Direct effect on the answer", &map, "effect")?;
    view.largest(&map, "effect")?;

    let term = |figures: Figures, name: &str, cells| figures.value("term", vec![name; cells]);
    view.add_figures(
        term(Figures::by_head(layers, heads), "head", layers * heads)?
            .value("effect", found.heads.concat())?
            .value("error", (0..layers).flat_map(of_heads))?,
    );
    view.add_figures(
        term(Figures::new().axis("layer", 0..layers), "mlp", layers)?
            .value("effect", found.mlps.clone())?
            .value("error", (0..layers).map(of_mlp))?,
    );
    let errors = error.map(|error| [error.embed, error.bias, f64::NAN, error.total]);
    view.add_figures(
        (Figures::new().axis("term", ["embed", "bias", "changes", "total"]))
            .value("effect", [found.embed, found.bias, found.changes, found.total])?
            .value("error", errors.unwrap_or([f64::NAN; 4]))?,
    );
    Ok(())
}

/// One term, taken apart.
struct Parts<'a> {
    effects: &'a [f64],
    weights: &'a [f64],
    /// How many are listed.
    top: usize,
}

impl Parts<'_> {
    fn show_sources(
        &self,
        view: &mut View,
        (layer, head): (usize, usize),
        prompt: &[u32],
        tokenizer: Option<&Tokenizer>,
    ) -> Result<()> {
        let Self { effects, weights, top } = *self;
        let row = |at: usize| {
            let token = prompt.get(at).map(|&id| quoted(tokenizer, id)).unwrap_or_default();
            [at.to_string(), format!("{:.3}", weights[at]), format!("{:+.4}", effects[at]), token]
        };
        let columns = ["position", "attention", "effect", "in the first prompt"];
        let rows = largest_first(effects).into_iter().take(top).map(row);
        view.table(format!("Head {layer}.{head} by source"), columns, rows);

        let tokens = (0..effects.len()).map(|at| prompt.get(at).map(|&id| text_of(tokenizer, id)));
        let of_head = Figures::new().axis("layer", [layer]).axis("head", [head]);
        view.add_figures(
            (of_head.value("term", ["source"])?.axis("position", 0..effects.len()))
                .label("token", tokens)?
                .value("effect", effects.iter().copied())?
                .value("attention", weights.iter().copied())?,
        );
        Ok(())
    }

    fn show_neurons(&self, view: &mut View, layer: usize) -> Result<()> {
        // An MLP's last part is its bias.
        let Some((bias, effects)) = self.effects.split_last() else { return Ok(()) };
        let row = |at: usize| {
            let figures = [format!("{:.3}", self.weights[at]), format!("{:+.4}", effects[at])];
            [format!("{layer}.{at}")].into_iter().chain(figures)
        };
        let title = format!("MLP {layer} by neuron; its bias adds {bias:+.4}");
        let rows = largest_first(effects).into_iter().take(self.top).map(row);
        view.table(title, ["neuron", "activation", "effect"], rows);

        let of_layer = Figures::new().axis("layer", [layer]).value("term", ["neuron"])?;
        view.add_figures(
            (of_layer.axis("neuron", 0..effects.len()))
                .value("effect", effects.iter().copied())?
                .value("activation", self.weights.iter().copied().take(effects.len()))?,
        );
        Ok(())
    }
}

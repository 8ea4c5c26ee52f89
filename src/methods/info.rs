//! `info`: the CPU and the model.

use std::collections::BTreeMap;

use super::prelude::*;
use crate::{
    BUILD, Dims, Model, Site,
    kernels::{Int8Kernel, Isa},
};

method! {
    /// Show the CPU's back ends, and the model's shape and sites.
    ///
    /// It gives the `back_ends`, the `int8` kernels and the `threads`; the `layers` and the other sizes;
    /// and the main `sites` and `all_sites`.
    #[command(
        "info", Tools, takes(&[WEIGHTS]), weights_unless("cpu"), without_figures(),
        example("--model EleutherAI/pythia-70m"),
    )]
    pub struct InfoRequest {
        /// Only the CPU; no model is opened
        #[flag(excludes(&["edit", "memory"]))]
        cpu: bool,
    }
}

fn run(workspace: &Workspace, request: &InfoRequest) -> Result<Outcome> {
    let (back_ends, int8) = (names(Isa::available()), names(Int8Kernel::available()));
    let threads = rayon::current_num_threads();
    let mut outcome = Outcome::default();
    outcome
        .set_all(json!({"build": BUILD, "back_ends": back_ends, "int8": int8, "threads": threads}));
    outcome.view.text(format!(
        "Back ends: {}. Running on {} with {threads} threads\nKernels for --fast: {}\nBuilt with {BUILD}",
        back_ends.join(", "),
        workspace.isa(),
        int8.join(", "),
    ));
    if !request.cpu {
        describe_model(&mut outcome, workspace.weights()?);
    }
    Ok(outcome)
}

fn describe_model(outcome: &mut Outcome, model: &Model) {
    let dims = model.dims();
    let shape = [
        ("layers", dims.layers),
        ("heads", dims.heads),
        ("kv_heads", dims.kv_heads),
        ("d_head", dims.d_head),
        ("d_model", dims.d_model),
        ("d_mlp", dims.d_mlp),
        ("experts", dims.experts),
        ("vocab", dims.vocab),
        ("context", dims.context),
    ];
    shape.iter().for_each(|(key, size)| outcome.set(key, size));
    outcome.set("sites", names(model.sites()));
    outcome.set("all_sites", names(model.all_sites()));
    outcome.view.table(
        "Shape",
        ["", "size"],
        shape.map(|(key, size)| [key.into(), size.to_string()]),
    );
    if dims.differ_by_layer() {
        let sizes = |dims: Dims| [dims.heads, dims.kv_heads, dims.d_head, dims.d_mlp];
        let keys = ["heads", "kv_heads", "d_head", "d_mlp"];
        let by_layer =
            dims.each_layer().map(|dims| BTreeMap::from_iter(keys.into_iter().zip(sizes(dims))));
        outcome.set("by_layer", Vec::from_iter(by_layer));
        let rows = layers_by(model, |layer| sizes(dims.of_layer(layer))).into_iter();
        let rows = rows.map(|(sizes, layers)| {
            let [heads, kv_heads, d_head, d_mlp] = sizes.map(|size| size.to_string());
            [heads, kv_heads, d_head, d_mlp, layers]
        });
        let columns = ["heads", "kv_heads", "d_head", "d_mlp", "layers"];
        outcome.view.table("Those are the largest; the layers differ", columns, rows);
    }
    let mut kinds = Vec::from_iter(model.all_sites().into_iter().map(Site::kind));
    kinds.sort();
    kinds.dedup();
    let rows = kinds.into_iter().filter_map(|kind| {
        let first = model.sites_of(kind).next()?;
        let mut layers = layers_by(model, |layer| model.has_site(kind.at(layer)));
        let is_in_all = layers.len() < 2;
        layers.retain(|&(has_it, _)| has_it && !is_in_all);
        Some([first.to_string(), layers.pop().map(|(_, layers)| layers).unwrap_or_default()])
    });
    let rows = Vec::from_iter(rows);
    if rows.iter().all(|[_, layers]| layers.is_empty()) {
        let rows = rows.into_iter().map(|[name, _]| [name]);
        outcome.view.table("Sites; every layer has those of layer 0", ["name"], rows);
    } else {
        outcome.view.table(
            "Sites, each in the first layer that has it",
            ["name", "only in layers"],
            rows,
        );
    }
}

/// Each value that some layers have, with a list of those layers.
fn layers_by<T: Ord>(model: &Model, value: impl Fn(usize) -> T) -> Vec<(T, String)> {
    let mut groups = BTreeMap::<T, Vec<usize>>::new();
    (0..model.dims().layers).for_each(|layer| groups.entry(value(layer)).or_default().push(layer));
    let listed = |layers: Vec<usize>| {
        let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}..{}", last + 1),
            _ => run[0].to_string(),
        });
        Vec::from_iter(runs).join(",")
    };
    groups.into_iter().map(|(value, layers)| (value, listed(layers))).collect()
}

fn names(things: Vec<impl ToString>) -> Vec<String> {
    things.iter().map(ToString::to_string).collect()
}

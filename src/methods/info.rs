//! `info`: the CPU and the model.

use super::prelude::*;
use crate::{
    BUILD, Model,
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
    let first =
        model.all_sites().into_iter().filter(|site| site.layer().is_none_or(|layer| layer == 0));
    outcome.view.table(
        "Sites; every layer has those of layer 0",
        ["name"],
        first.map(|site| [site.to_string()]),
    );
}

fn names(things: Vec<impl ToString>) -> Vec<String> {
    things.iter().map(ToString::to_string).collect()
}

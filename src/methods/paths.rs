//! `paths`: path patching.

use super::{prelude::*, shared::grid};
use crate::{
    Columns, Indices,
    analysis::{PathPatching, Receivers, Senders, paths},
    report::SweepReport,
};

method! {
    /// Patch only the paths from each head or MLP to the logits, some heads or some MLPs.
    ///
    /// It gives what `sweep` does.
    #[command("paths", Causes, takes(FOR_EXPERIMENT), example("--task @ioi --to q:9.6,9.9,10.0"))]
    pub struct PathsRequest {
        measuring: Measuring,
        /// Where the paths begin: at each head, or at each MLP
        #[flag(value("heads|mlps"))]
        from: Senders = Senders::Heads,
        /// Where the paths end: the logits, some heads' queries, keys or values, or some MLPs; repeatable
        #[flag(value("logits|q:9.6,9.9|k:…|v:…|mlp:10"))]
        to: Vec<String> = vec!["logits".into()],
        /// Only these layers have senders
        layers: Indices = Indices::all(),
        /// The positions at which each sender is patched, as for `sweep`
        at: Columns = At::All.into(),
        /// Freeze the MLPs as well as the heads, so that a path goes through nothing but the stream
        direct: bool,
    }
}

fn run(workspace: &Workspace, request: &PathsRequest) -> Result<Outcome> {
    let PathsRequest { measuring, from, to, layers, at, direct } = request;
    let receivers = to.iter().map(|text| text.parse()).collect::<Result<Vec<Receivers>>>()?;
    let patching = PathPatching::new(receivers).from(*from).layers(layers.clone()).direct(*direct);
    let source = measuring.source();
    let measured = workspace
        .experiment(measuring, source, |experiment| paths(experiment, patching, at.clone()))?;

    let title = format!(
        "Change in {}: {}paths {}to {}, with {source}, at {at}",
        measuring.metric,
        if *direct { "direct " } else { "" },
        if *from == Senders::Mlps { "from MLPs " } else { "" },
        to.join(" and "),
    );
    let labels = grid::labels(workspace, &measured);
    let mut outcome = measured.outcome();
    outcome.resolve("with", source.to_string());
    grid::fill(
        &mut outcome,
        workspace,
        &SweepReport::new(&measured.found, &title).prompts(&labels),
        measured.task.len(),
    )?;
    grid::show_work(&mut outcome.view, workspace, &measured.found, Some(measured.seconds));
    Ok(outcome)
}

//! `merge`: a sweep from its shares.

use super::{prelude::*, shared::grid, sweep::share::Note};
use crate::{Axis, analysis::shards, report::SweepReport};

method! {
    /// Join the shares of a sweep.
    ///
    /// It gives what `sweep` does, and `fast_shares` if they were computed under `fast`.
    #[command("merge", Causes, example("share-*.json"))]
    pub struct MergeRequest {
        /// The files of `sweep --shard`, in any order
        #[flag(positional(), required())]
        shares: Vec<InputFile>,
        /// Refuse shares that were computed with any other --model
        #[flag(value("ID|DIR"))]
        model: Option<String>,
    }
}

fn run(workspace: &Workspace, request: &MergeRequest) -> Result<Outcome> {
    let (mut sweep, note) = shards::merge(&request.shares)?;
    let note: Note = serde_json::from_str(&note)
        .map_err(|_| Error::Input("these shares were not written by `residuum sweep`".into()))?;
    if let Some(model) = &request.model {
        ensure!(*model == note.model, "these shares are of {}, not of {model}", note.model);
    }
    if sweep.axes.is_empty() {
        sweep.axes = axes_of_version_0_1(&sweep.shape, note.each);
    }

    let mut outcome = Outcome::default();
    // The result's settings are the sweep's, less what differs from one share to the next.
    for (name, value) in &note.settings {
        if !matches!(
            &**name,
            "command" | "version" | "shard" | "out" | "threads" | "memory" | "isa"
        ) {
            outcome.resolve(name, value);
        }
    }
    outcome.resolve("model", &note.model);
    let report = SweepReport::new(&sweep, &note.title);
    let report = note.labels.as_ref().map_or(report, |labels| report.prompts(labels));
    grid::fill(&mut outcome, workspace, &report, note.prompts)?;
    outcome.set("seconds", ());
    if note.fast {
        outcome.set("fast_shares", true);
        outcome.view.text(
            "The shares were computed under --fast, and each was checked on a sample of its own.",
        );
    }
    super::sweep::show_other_differences(&mut outcome, note.also_differs.as_deref());
    grid::show_work(&mut outcome.view, workspace, &sweep, None);
    Ok(outcome)
}

/// Those shares name no axes. They are of every layer, then any heads, and with `each` every position.
fn axes_of_version_0_1(shape: &[usize], each: bool) -> Vec<Axis> {
    let name = |axis: usize| match axis {
        0 => "layer",
        _ if each && axis + 1 == shape.len() => "position",
        _ => "head",
    };
    shape.iter().enumerate().map(|(axis, &len)| Axis::numbered(name(axis), 0..len)).collect()
}

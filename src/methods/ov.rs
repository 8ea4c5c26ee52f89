//! `ov`: what a head writes.

use super::{
    prelude::*,
    shared::{HeadChoice, ranked},
};
use crate::analysis::heads;

method! {
    /// Show what a head writes when it attends to a token.
    ///
    /// For a token it gives the `top` and the `bottom` of the vocabulary. Without one it gives the
    /// singular `directions`, each with its `value` and what it `reads` and `writes`.
    #[command("ov", Parts, takes(&[WEIGHTS]), each_needs(&["bare"], &["token", "id"]), example("--head 9.9 --token ' Mary'"))]
    pub struct OvRequest {
        head: HeadChoice,
        token: OneToken,
        /// Without a token: how many singular directions to show
        #[flag(excludes(&["token", "id"]))]
        directions: usize = 3,
    }
}

fn run(workspace: &Workspace, request: &OvRequest) -> Result<Outcome> {
    let (model, tokenizer, own) = (workspace.weights()?, workspace.tokenizer().ok(), &request.head);
    let mut outcome = Outcome::default();
    if let Some(token) = workspace.token(&request.token)? {
        let _room = workspace.room_for_top(2, own.top)?;
        let found = heads::writes(model, own.head.0, token, own.embedding(), own.top)?;
        let title =
            format!("What head {} writes on attending to {}", own.head, quoted(tokenizer, token));
        ranked::show_extremes(&mut outcome.view, title, &own.figures(), &found, tokenizer)?;
        outcome.set_all(ranked::extremes_json(tokenizer, &found));
        return Ok(outcome);
    }

    let _room = workspace.room_for_top(4 * model.dims().d_head.min(request.directions), own.top)?;
    let mut entries = Vec::new();
    for (index, found) in
        heads::ov_directions(model, own.head.0, request.directions, own.top)?.iter().enumerate()
    {
        let [reads, writes] =
            [&found.reads, &found.writes].map(|ends| ranked::extremes_json(tokenizer, ends));
        entries.push(json!({"value": found.value, "reads": reads, "writes": writes}));
        let of = own.figures().axis("direction", [index]).label("singular_value", [found.value])?;
        let side = |name: &str| of.clone().axis("side", [name]);
        let title = format!(
            "Direction {index} of head {}, with singular value {:.3}, reads",
            own.head, found.value
        );
        ranked::show_extremes(&mut outcome.view, title, &side("reads"), &found.reads, tokenizer)?;
        ranked::show_extremes(
            &mut outcome.view,
            "and writes",
            &side("writes"),
            &found.writes,
            tokenizer,
        )?;
    }
    outcome.set("directions", entries);
    Ok(outcome)
}

//! `qk`: what a head looks for.

use super::{
    prelude::*,
    shared::{HeadChoice, ranked},
};
use crate::analysis::heads;

method! {
    /// Show which tokens a head looks for from a token.
    ///
    /// It gives the `top` and the `bottom` of the vocabulary, by their attention scores.
    #[command("qk", Parts, takes(&[WEIGHTS]), one_of(&["token", "id"]), example("--head 3.0 --token ' Mary'"))]
    pub struct QkRequest {
        head: HeadChoice,
        token: OneToken,
        /// Under rotary, how many positions back the source lies
        offset: usize = 1,
    }
}

fn run(
    workspace: &Workspace,
    QkRequest { head: own, token, offset }: &QkRequest,
) -> Result<Outcome> {
    let (model, tokenizer) = (workspace.weights()?, workspace.tokenizer().ok());
    let token = workspace.token(token)?.unwrap_or_default();
    let _room = workspace.room_for_top(2, own.top)?;
    let Member(head @ (layer, _)) = own.head;
    let found = heads::looks_for(model, head, token, *offset, own.embedding(), own.top)?;

    let mut title =
        format!("Head {}'s attention scores from {}", own.head, quoted(tokenizer, token));
    if model.block(layer)?.attention().is_rotary() {
        title += &format!(", at offset {offset}");
    }
    let mut outcome = Outcome::default();
    outcome.set_all(ranked::extremes_json(tokenizer, &found));
    outcome.set("offset", offset);
    ranked::show_extremes(&mut outcome.view, title, &own.figures(), &found, tokenizer)?;
    Ok(outcome)
}

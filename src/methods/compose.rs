//! `compose`: composition scores.

use super::prelude::*;
use crate::analysis::heads::{Composition, compose, compose_into};

/// The memory of one pair as JSON and as figures.
const PAIR_BYTES: usize = 1 << 10;

const KINDS: [&str; 3] = ["Q", "K", "V"];

method! {
    /// Score how much each head reads of what earlier heads write.
    ///
    /// It gives the `pairs`, each with its scores `q`, `k` and `v`, and the level of `chance`.
    #[command("compose", Parts, takes(&[WEIGHTS]), example("--head 5.5"))]
    pub struct ComposeRequest {
        /// Map what this head reads, in place of listing the strongest pairs
        head: Option<Member>,
        /// Under rotary, how many positions a key lies before its query
        offset: usize = 1,
        /// How many pairs of each kind the table lists; JSON has them all
        #[flag(value("K"), excludes(&["head"]))]
        top: usize = 10,
    }
}

fn run(workspace: &Workspace, request: &ComposeRequest) -> Result<Outcome> {
    let model = workspace.weights()?;
    let (layers, heads) = (model.dims().layers, model.dims().heads);
    let receiver = request.head.map(|Member(head)| head);
    ensure!(
        receiver.is_none_or(|(layer, head)| (1..layers).contains(&layer) && head < heads),
        "--head must be in a layer after the first, of {layers} layers with {heads} heads"
    );
    let pairs = receiver.map_or((0..layers).sum::<usize>() * heads, |(layer, _)| layer) * heads;
    let _room = workspace.room(pairs, PAIR_BYTES)?;
    let found = match receiver {
        Some(head) => compose_into(model, head, request.offset)?,
        None => compose(model, request.offset)?,
    };

    let pairs = found.pairs.iter();
    let pairs = pairs.map(|&(from, to, [q, k, v])| json!({"from": dotted(from), "to": dotted(to), "q": q, "k": k, "v": v}));
    let mut outcome = Outcome::default();
    outcome.set_all(json!({"chance": found.chance, "offset": request.offset, "pairs": pairs.collect::<Vec<_>>()}));
    outcome.view.text(format!("The level of chance is {:.4}", found.chance));
    outcome.view.add_figures(figures(&found)?);
    match receiver {
        Some(head) => show_maps(&mut outcome.view, &found, head, heads)?,
        None => list_strongest(&mut outcome.view, found, request.top),
    }
    Ok(outcome)
}

fn figures(Composition { pairs, .. }: &Composition) -> Result<Figures> {
    let scores = |which: usize| pairs.iter().map(move |(.., scores)| scores[which]);
    (Figures::new().axis("pair", 0..pairs.len()))
        .value("from_layer", pairs.iter().map(|&((layer, _), ..)| layer))?
        .value("from_head", pairs.iter().map(|&((_, head), ..)| head))?
        .value("layer", pairs.iter().map(|&(_, (layer, _), _)| layer))?
        .value("head", pairs.iter().map(|&(_, (_, head), _)| head))?
        .value("q", scores(0))?
        .value("k", scores(1))?
        .value("v", scores(2))
}

fn show_maps(
    view: &mut View,
    found: &Composition,
    receiver: (usize, usize),
    heads: usize,
) -> Result<()> {
    for (which, kind) in KINDS.into_iter().enumerate() {
        let mut excess = vec![f64::NAN; receiver.0 * heads];
        for &((layer, from), _, scores) in &found.pairs {
            excess[layer * heads + from] = scores[which] - found.chance;
        }
        let map = Figures::by_head(receiver.0, heads).value("above_chance", excess)?;
        view.heat_map(
            format!("{kind}-composition into {}, less chance", dotted(receiver)),
            &map,
            "above_chance",
        )?;
        view.largest(&map, "above_chance")?;
    }
    Ok(())
}

fn list_strongest(view: &mut View, Composition { mut pairs, .. }: Composition, count: usize) {
    for (which, kind) in KINDS.into_iter().enumerate() {
        pairs.sort_by(|a, b| b.2[which].total_cmp(&a.2[which]));
        let rows = pairs.iter().take(count);
        let rows = rows
            .map(|&(from, to, scores)| [dotted(from), dotted(to), format!("{:.4}", scores[which])]);
        view.table(format!("{kind}-composition"), ["from", "to", "score"], rows);
    }
}

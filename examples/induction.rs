//! Induction heads in GPT-2 (Olsson et al. 2022): finds them, shows which head feeds their keys, and
//! shows that the model needs them to repeat a text.

use rand_pcg::{Pcg64, rand_core::RngCore};
use residuum::{
    At, Example, Experiment, Metric, Model, Place, Result, SiteKind, Source, Target,
    analysis::heads::{self, Head},
};

/// Tokens that are said twice, and the heads that count as leading.
const LENGTH: usize = 40;
const LEADING: usize = 5;

/// What [`study`] finds.
pub struct Findings {
    /// The leading induction heads.
    pub induction: Vec<Head>,
    /// The strongest previous-token head.
    pub previous: Head,
    /// Its K-composition with each of them, in multiples of chance.
    pub composition: Vec<f64>,
    /// The loss on the repeated half: unchanged, without them, and without as many random heads.
    pub losses: [f64; 3],
}

/// The heads, highest score first.
fn ranked(scores: &[Vec<f64>]) -> Vec<Head> {
    let heads = |layer: usize| (0..scores[layer].len()).map(move |head| (layer, head));
    let mut all: Vec<Head> = (0..scores.len()).flat_map(heads).collect();
    all.sort_by(|a, b| scores[b.0][b.1].total_cmp(&scores[a.0][a.1]));
    all
}

/// Runs the three experiments.
pub fn study(model: &Model) -> Result<Findings> {
    let scores = heads::scores(model, &heads::repeated_tokens(model, LENGTH, 0)?)?;
    let (mut induction, previous) = (ranked(&scores.induction), ranked(&scores.previous_token)[0]);
    let mut others = induction.split_off(LEADING);

    let composed = heads::compose(model, 1)?;
    let fed =
        composed.pairs.iter().filter(|(from, to, _)| *from == previous && induction.contains(to));
    let composition = fed.map(|(.., [_, keys, _])| keys / composed.chance).collect();

    // The loss is measured on other tokens than those that the heads were found with.
    let task = (1..=4).map(|seed| heads::repeated_tokens(model, LENGTH, seed).map(Example::new));
    let task = task.collect::<Result<Vec<_>>>()?;
    let repeated =
        At::Places((LENGTH..2 * LENGTH - 1).map(|at| Place::Index(at as isize)).collect());
    let cell = |heads: &[Head]| -> Vec<Target> {
        heads.iter().map(|&(layer, head)| Target::new(SiteKind::Z.at(layer)).head(head)).collect()
    };
    let mut random = Pcg64::new(0, 0);
    others.sort_by_cached_key(|_| random.next_u64());
    let cells: Vec<_> =
        [&induction[..]].into_iter().chain(others.chunks(LEADING).take(5)).map(cell).collect();
    let found = Experiment::new(model, &task)
        .source(Source::Mean)
        .metric(Metric::Loss(repeated))
        .measure(&cells)?;
    let by_chance = found.cells[1..].iter().map(|cell| cell.mean).sum::<f64>() / 5.0;
    let losses = [found.baseline.mean, found.cells[0].mean, by_chance];
    Ok(Findings { induction, previous, composition, losses })
}

fn main() -> Result<()> {
    let found = study(&Model::load("openai-community/gpt2")?)?;
    println!("Induction heads, as (layer, head): {:?}", found.induction);
    println!("Previous-token head: {:?}", found.previous);
    println!("Its K-composition with them, in multiples of chance: {:.1?}", found.composition);
    let [clean, ablated, random] = found.losses;
    println!("Loss on the repeated half: {clean:.2}");
    println!("With those heads mean-ablated: {ablated:.2}; with as many random heads: {random:.2}");
    Ok(())
}

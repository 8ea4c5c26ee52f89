//! The circuit for indirect object identification in GPT-2 (Wang et al. 2022), traced back from
//! the logits. Each step patches at the position where its heads act.

use residuum::{
    At, Example, Experiment, Model, Repo, Result, SiteKind, Source, Target,
    analysis::{
        Embedding, Receivers,
        circuit::Circuit,
        heads::{self, Head},
        paths,
    },
    text::{TaskFile, TaskOptions, Tokenizer},
};

/// Heads with a figure each, in order.
pub type Ranking = Vec<(Head, f64)>;

/// What [`study`] finds. Rankings are by the change in the logit difference, lowest first.
pub struct Findings {
    /// Paths to the logits: name movers at one end, and negative name movers at the other.
    pub to_logits: Ranking,
    /// Paths to the three name movers' queries: S-inhibition heads.
    pub to_queries: Ranking,
    /// Paths to the values of those four: induction and duplicate-token heads.
    pub to_values: Ranking,
    /// The share of answers that a name mover's OV circuit copies into its top five tokens.
    pub copied: f64,
    /// With the name movers patched, each later head held at its usual value: the backups.
    pub backups: Ranking,
    /// The share of the logit difference that is left then.
    pub without_movers: f64,
    /// The share that the paper's circuit keeps, with everything else replaced by `corrupt-mean`.
    pub faithfulness: f64,
}

fn ranking(model: &Model, changes: impl Iterator<Item = f64>) -> Ranking {
    let heads = model.dims().heads;
    let mut all: Ranking = (0..).map(|index| (index / heads, index % heads)).zip(changes).collect();
    all.sort_by(|a, b| a.1.total_cmp(&b.1));
    all
}

/// The heads at the start of a ranking.
pub fn first(ranking: &Ranking, count: usize) -> Vec<Head> {
    ranking.iter().take(count).map(|entry| entry.0).collect()
}

/// Reads a task file of this repository.
pub fn task(tokenizer: &Tokenizer, name: &str) -> Result<Vec<Example>> {
    let file = TaskFile::read(format!("{}/tasks/{name}", env!("CARGO_MANIFEST_DIR")))?;
    Ok(file.tokenize(Some(tokenizer), &TaskOptions::default())?.examples)
}

/// The paper's 26 heads, each at its position.
pub fn published(model: &Model) -> Result<Circuit> {
    Circuit::load(model, concat!(env!("CARGO_MANIFEST_DIR"), "/tasks/ioi-circuit.json"))
}

/// Follows the paper's steps.
pub fn study(model: &Model, task: &[Example]) -> Result<Findings> {
    let experiment = Experiment::new(model, task);
    let senders = |receivers: Receivers, at: At| -> Result<Ranking> {
        let found = paths(&experiment, &receivers, &at)?.measurements;
        Ok(ranking(model, found.cells.iter().map(|cell| cell.mean - found.baseline.mean)))
    };
    let to_logits = senders(Receivers::Logits, At::last())?;
    let movers = first(&to_logits, 3);
    let to_queries = senders(Receivers::Heads(SiteKind::Q, movers.clone()), At::last())?;
    let to_values = senders(Receivers::Heads(SiteKind::V, first(&to_queries, 4)), "S2".parse()?)?;

    let names: std::collections::BTreeSet<u32> = task.iter().map(|own| own.answers[0][0]).collect();
    let mut copied = 0.0;
    for (&head, &name) in movers.iter().flat_map(|head| names.iter().map(move |name| (head, name)))
    {
        let top = heads::writes(model, head, name, Embedding::AfterFirstMlp, 5)?.top;
        copied += f64::from(top.iter().any(|token| token.0 == name)) / (3 * names.len()) as f64;
    }

    // A backup reacts to the movers' absence, so holding it at its usual value then costs.
    let target = |(layer, head): Head| Target::new(SiteKind::Z.at(layer)).head(head).at(At::last());
    let gone: Vec<_> = movers.iter().copied().map(target).collect();
    let heads = to_logits.iter().map(|own| own.0);
    let late: Vec<_> = heads.filter(|head| head.0 >= 10 && !movers.contains(head)).collect();
    let held = late.iter().map(|&head| [&gone[..], &[target(head).freeze()]].concat());
    let found = experiment.measure(&[gone.clone()].into_iter().chain(held).collect::<Vec<_>>())?;
    let (clean, ablated) = (found.baseline.mean, found.cells[0].mean);
    let costs = found.cells[1..].iter().map(|cell| cell.mean - ablated);
    let mut backups: Ranking = late.into_iter().zip(costs).collect();
    backups.sort_by(|a, b| a.1.total_cmp(&b.1));

    let kept = published(model)?.measure(&experiment.source(Source::CorruptMean))?.cells[0].mean;
    let (without_movers, faithfulness) = (ablated / clean, kept / clean);
    Ok(Findings { to_logits, to_queries, to_values, copied, backups, without_movers, faithfulness })
}

fn main() -> Result<()> {
    let repo = Repo::open("openai-community/gpt2")?;
    let found =
        study(&Model::from_repo(&repo)?, &task(&Tokenizer::load(&repo)?, "ioi-128.jsonl")?)?;
    let show = |name: &str, heads: &[(Head, f64)]| {
        let heads =
            heads.iter().map(|((layer, head), change)| format!("{layer}.{head} ({change:+.2})"));
        println!("{name}: {}", heads.collect::<Vec<_>>().join(", "));
    };
    show("Name movers", &found.to_logits[..3]);
    show("Negative name movers", &found.to_logits[found.to_logits.len() - 2..]);
    show("S-inhibition heads", &found.to_queries[..4]);
    show("Induction and duplicate-token heads", &found.to_values[..6]);
    println!("The movers' OV circuits copy {:.0}% of the names", 100.0 * found.copied);
    println!("Without the movers, {:.2} of the logit difference is left", found.without_movers);
    show("Heads that take over", &found.backups[..5]);
    println!("The paper's circuit keeps {:.3} of it", found.faithfulness);
    Ok(())
}

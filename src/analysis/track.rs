//! One token's rank and probability through the logit lens.

use super::{
    Progress,
    jacobian::JacobianLens,
    lens::{layers_of, unembed_layers},
    prompts::{RunningMean, for_each_example, positions_in_each, runs, texts_with_answers_if},
};
use crate::{
    At, Axis, Columns, Error, Example, Figure, Model, Output, Place, Result, SiteKind,
    error::ensure,
};

/// What [`track`] finds, as means over the prompts.
///
/// ```
/// use residuum::{At, Example, analysis::track};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42])];
/// let found = track(&model, &task, Some(8), &At::All.into(), &|_, _| ())?;
/// assert_eq!(found.positions.ticks, ["0", "1", "2"]);
/// assert!(found.rank[1][2].mean >= 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tracked {
    /// What each column stands for.
    pub positions: Axis,
    /// By layer and then column, the token's rank from 1.
    pub rank: Vec<Vec<Figure>>,
    /// Likewise, its probability.
    pub probability: Vec<Vec<Figure>>,
}

/// A token's rank and probability after each layer, as [`lens`](super::lens) would predict.
///
/// Without a `token`, each example's answers are tracked by their first tokens: the best one's rank,
/// and the sum of their probabilities. On one prompt, each of the positions is a column. On several,
/// each listed place is, and one that covers several positions gives their mean. An answer is what
/// is predicted, so its own tokens are read only if the columns say `generated`.
///
/// # Errors
/// If the task is empty, a prompt lacks those positions, there is nothing to track, or a logit is
/// not finite.
pub fn track(
    model: &Model,
    task: &[Example],
    token: Option<u32>,
    columns: &Columns,
    progress: Progress,
) -> Result<Tracked> {
    track_through(None, model, task, token, columns, progress)
}

pub(super) fn track_through(
    through: Option<&JacobianLens>,
    model: &Model,
    task: &[Example],
    token: Option<u32>,
    columns: &Columns,
    progress: Progress,
) -> Result<Tracked> {
    let tracked = for_each_example(task, |example| {
        let firsts = example.answers.iter().filter_map(|answer| answer.first().copied());
        let mut tokens: Vec<u32> = token.map_or_else(|| firsts.collect(), |token| vec![token]);
        tokens.sort_unstable();
        tokens.dedup();
        ensure!(!tokens.is_empty(), "there is no token to track, and no `answer`");
        model.check_ids(&tokens).map(|()| tokens)
    })?;
    let runs_answers = match columns {
        Columns::Together(at) => at.names_generated(),
        Columns::EachOf(places) => At::Places(places.clone()).names_generated(),
        _ => false,
    };
    let places = separate(model, task, columns, runs_answers)?.places(task)?;
    let texts = texts_with_answers_if(runs_answers, model, task, &Vec::from_iter(&places))?;
    let in_each = |at| positions_in_each(task, &texts, at);
    let by_column: Vec<_> = places.iter().map(in_each).collect::<Result<_>>()?;

    let layers = layers_of(through, model)?;
    let mut means = vec![vec![[RunningMean::default(); 2]; places.len()]; layers.len()];
    let sites = layers.iter().map(|&layer| SiteKind::ResidPost.at(layer));
    let runs = runs(task, &texts).map(|run| run.read_all(sites.clone()));
    model.run_each(runs, |prompt, output| {
        let positions: Vec<&[usize]> = by_column.iter().map(|all| &all[prompt][..]).collect();
        let found =
            rank_and_probability(through, model, &output, &positions.concat(), &tracked[prompt])?;
        let mut found = found.into_iter();
        for layer in &mut means {
            for ([rank, probability], positions) in layer.iter_mut().zip(&positions) {
                let own = found.by_ref().take(positions.len());
                let sums = own.fold([0.0; 2], |sums, one| [sums[0] + one[0], sums[1] + one[1]]);
                rank.add(sums[0] / positions.len() as f64);
                probability.add(sums[1] / positions.len() as f64);
            }
        }
        progress(prompt as u64 + 1, task.len() as u64);
        Ok(())
    })?;
    let figures = |which: usize| {
        means.iter().map(|layer| layer.iter().map(|both| both[which].figure()).collect()).collect()
    };
    let positions = Axis::new("position", places.iter().map(At::to_string).collect());
    Ok(Tracked { positions, rank: figures(0), probability: figures(1) })
}

/// Gives positions that are listed together a column each.
fn separate(
    model: &Model,
    task: &[Example],
    columns: &Columns,
    runs_answers: bool,
) -> Result<Columns> {
    Ok(match columns {
        Columns::Together(At::Places(places)) if task.len() > 1 => Columns::EachOf(places.clone()),
        Columns::Together(at) => {
            // Positions that are not listed can be columns only in prompts of one length.
            Columns::Each.places(task)?;
            let texts = texts_with_answers_if(runs_answers, model, task, &[at])?;
            let mut in_each = positions_in_each(task, &texts, at)?;
            let positions = in_each.swap_remove(0);
            // Answers differ in length, so only what every example has can be a column.
            let positions =
                positions.into_iter().filter(|at| in_each.iter().all(|own| own.contains(at)));
            Columns::EachOf(positions.map(|at| Place::Index(at.cast_signed())).collect())
        }
        columns => columns.clone(),
    })
}

/// For each layer that was read, and then each of some positions.
fn rank_and_probability(
    through: Option<&JacobianLens>,
    model: &Model,
    output: &Output,
    positions: &[usize],
    tokens: &[u32],
) -> Result<Vec<[f64; 2]>> {
    let found = unembed_layers(through, model, output, positions, |_, logits| {
        let log_sum = model.kernels().log_sum_exp(logits);
        let own = || tokens.iter().map(|&token| logits[token as usize]);
        let best = own().fold(f32::NEG_INFINITY, f32::max);
        let rank = 1 + logits.iter().filter(|&&logit| logit > best).count();
        [rank as f64, own().map(|logit| libm::exp(f64::from(logit) - log_sum)).sum()]
    })?;
    if found.iter().flatten().any(|figure| !figure.is_finite()) {
        return Err(Error::NotFinite("a logit".into()));
    }
    Ok(found)
}

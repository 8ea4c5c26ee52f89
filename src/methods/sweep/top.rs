//! `--top`: every cell is estimated, and only the likely ones are measured.

use crate::{
    Experiment, Target,
    analysis::{Top, TopCells, top_cells},
    methods::prelude::*,
};

request! {
    /// Which cells of a sweep are measured, if not all.
    pub struct TopChoice {
        /// Estimate every cell, and measure only the K largest, the close calls and a sample of the rest
        #[flag(value("K"), within(1..))]
        top: Option<usize>,
        /// For --top: how many of the other cells are measured [default: a quarter of K, and at least 5]
        #[flag(needs(&["top"]))]
        sample: Option<usize>,
        /// For --top: chooses that sample
        #[flag(needs(&["top"]))]
        seed: u64 = 0,
    }
}

impl TopChoice {
    /// Finds the largest cells, if that was asked for.
    pub(super) fn measure(
        &self,
        experiment: &Experiment,
        cells: &[Vec<Target>],
        steps: usize,
    ) -> Result<Option<TopCells>> {
        let Some(count) = self.top else { return Ok(None) };
        let search = Top::new(count).steps(steps).seed(self.seed);
        top_cells(experiment, cells, &self.sample.map_or(search, |sample| search.sample(sample)))
            .map(Some)
    }
}

/// Says which cells are the largest, and how sure that is.
pub(super) fn describe(outcome: &mut Outcome, top: &TopCells, shape: &[usize]) {
    let indices = |&cell: &usize| {
        let index = |axis: usize| cell / shape[axis + 1..].iter().product::<usize>() % shape[axis];
        (0..shape.len()).map(index).collect::<Vec<_>>()
    };
    let ranking: Vec<_> = top.ranking.iter().map(indices).collect();
    let (sampled, surprises, miss_bound) = (top.sampled, top.surprises, top.miss_bound());
    outcome.set("top", json!({"ranking": ranking, "sampled": sampled, "surprises": surprises, "miss_bound": miss_bound}));

    let estimated = top.measured.iter().filter(|&&is_measured| !is_measured).count();
    outcome.view.text(format!(
        "{} cells were measured. The other {estimated} are estimates, marked ~ where they are printed.",
        top.measured.len() - estimated
    ));
    if estimated > 0 {
        outcome.view.text(format!(
            "Of {sampled} unpromising cells that were measured at random, {surprises} belonged in the top. From that \
             alone, with 95% confidence, at most {:.0}% of such cells do; a larger --sample tightens this.",
            100.0 * miss_bound
        ));
    }
}

//! Mean activations. Sums are `f64` and run in the prompts' order, so batching cannot change them.

use crate::{
    Example, Model, Result, Site, Target, Verb,
    engine::run::{Activations, Intervention, Logits, Run},
    error::ensure,
    limits,
    model::Standing,
};

impl Intervention<'_> {
    /// Sets the values to their mean over the tokens of some prompts, which are run to find it. The
    /// first position has a mean of its own, as under [`Source::Mean`](crate::Source::Mean).
    ///
    /// # Errors
    /// If there are no prompts, one does not fit the model, or the site is a pattern.
    pub fn mean<P: AsRef<[u32]>>(site: Site, model: &Model, prompts: &[P]) -> Result<Self> {
        let runs: Vec<_> = prompts.iter().map(|prompt| Run::new(prompt.as_ref())).collect();
        let mean = over_tokens(model, &[site], &runs)?.swap_remove(0);
        Ok(Self::averaged(site, mean))
    }
}

impl Model {
    /// This model, with the changes of [`under`](Self::under) made ready for a task. Each
    /// [mean](Target::mean) is taken over its clean prompts, in the unchanged model. If the task is
    /// one example, its marks and its corrupt prompt serve any run that begins with its tokens.
    ///
    /// # Errors
    /// As for [`take_means`](Self::take_means).
    pub fn on_task(&self, task: &[Example]) -> Result<Self> {
        let Some(standing) = &self.standing else { return Ok(self.clone()) };
        Ok(self.with_standing(Standing {
            given: standing.given.clone(),
            targets: self.unchanged().take_means(&standing.given, task)?,
            example: if let [only] = task { Some(only.clone()) } else { None },
        }))
    }

    /// Some targets, in which each [mean](Target::mean) has been taken over a task's clean
    /// prompts. Without any, nothing is run.
    ///
    /// # Errors
    /// If a mean is wanted and there are no prompts, one does not fit the model, or its site is a pattern.
    pub fn take_means(&self, targets: &[Target], task: &[Example]) -> Result<Vec<Target>> {
        let mut sites: Vec<Site> = Vec::new();
        for target in targets {
            if target.verb == Verb::Mean && !sites.contains(&target.site) {
                sites.push(target.site);
            }
        }
        let mut targets = targets.to_vec();
        if sites.is_empty() {
            return Ok(targets);
        }
        let runs: Vec<_> = task.iter().map(Run::of).collect();
        for (site, mean) in sites.iter().zip(over_tokens(self, &sites, &runs)?) {
            let averaged = Verb::Averaged(mean.rows().map(Vec::from).collect());
            for target in &mut targets {
                if target.verb == Verb::Mean && target.site == *site {
                    target.verb = averaged.clone();
                }
            }
        }
        Ok(targets)
    }
}

/// For each site, the mean over the prompts' first tokens, and then that over any others.
pub(super) fn over_tokens(
    model: &Model,
    sites: &[Site],
    prompts: &[Run],
) -> Result<Vec<Activations>> {
    ensure!(
        sites.iter().all(|site| !site.kind.has_keys()),
        "a pattern has no mean over tokens, since each query sees a different number of keys"
    );
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    mean(model, sites, prompts, longest.min(2), |position| position.min(1))
}

/// For each site, a row for each position: the mean over the prompts that are long enough.
pub(super) fn by_position(
    model: &Model,
    sites: &[Site],
    prompts: &[Run],
) -> Result<Vec<Activations>> {
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    mean(model, sites, prompts, longest, |position| position)
}

/// Averages into `rows` rows, of which `row_of` picks one for each position.
fn mean(
    model: &Model,
    sites: &[Site],
    prompts: &[Run],
    rows: usize,
    row_of: impl Fn(usize) -> usize,
) -> Result<Vec<Activations>> {
    ensure!(!prompts.is_empty(), "a mean needs at least one prompt");
    sites.iter().try_for_each(|&site| model.check_site(site))?;
    let dims = model.dims();
    let width_of = |site: &Site| site.width(dims, rows);
    let sizes = sites.iter().map(|site| rows.saturating_mul(width_of(site)));
    let what = "the number of values in the means";
    limits::check(what, sizes.clone().fold(0, usize::saturating_add), limits::MEANS)?;
    let _sums = model.reserve("the means", sizes.clone().sum::<usize>() * size_of::<f64>())?;

    let mut sums: Vec<Vec<f64>> = sizes.map(|size| vec![0.0; size]).collect();
    let mut counts = vec![0.0; rows];
    let runs = prompts
        .iter()
        .map(|prompt| prompt.clone().read_all(sites.iter().copied()).logits(Logits::None));
    model.run_each(runs, |index, output| {
        for position in 0..prompts[index].tokens.len() {
            counts[row_of(position)] += 1.0;
            for ((site, sums), table) in sites.iter().zip(&mut sums).zip(output.reads()) {
                let width = width_of(site);
                let heads = site.heads(dims).unwrap_or(1);
                add_by_head(
                    &mut sums[row_of(position) * width..][..width],
                    &table[position],
                    heads,
                );
            }
        }
        Ok(())
    })?;
    let divide = |(site, sums): (&Site, Vec<f64>)| {
        let width = width_of(site);
        let means =
            sums.iter().enumerate().map(|(index, sum)| (sum / counts[index / width]) as f32);
        Activations::of_whole_rows(means.collect(), width)
    };
    Ok(sites.iter().zip(sums).map(divide).collect())
}

/// Adds a row a head at a time, because a shorter prompt's pattern has fewer keys for each head.
fn add_by_head(sums: &mut [f64], row: &[f32], heads: usize) {
    let width = sums.len() / heads;
    for (sums, values) in sums.chunks_mut(width).zip(row.chunks(row.len() / heads)) {
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
    }
}

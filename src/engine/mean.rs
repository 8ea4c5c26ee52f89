//! Mean activations. Sums are `f64` and run in the prompts' order, so batching cannot change them.

use super::{Activations, Run, batch::Engine};
use crate::{Model, Result, Site, SiteKind, error::ensure};

/// For each site, one row: the mean over every token of every prompt.
pub(super) fn over_tokens(
    model: &Model,
    sites: &[Site],
    prompts: &[&[u32]],
) -> Result<Vec<Activations>> {
    ensure!(
        sites.iter().all(|site| site.kind != SiteKind::Pattern),
        "a pattern has no mean over tokens, since each query sees a different number of keys"
    );
    mean(model, sites, prompts, 1, |_| 0)
}

/// For each site, a row for each position: the mean over the prompts that are long enough.
pub(super) fn by_position(
    model: &Model,
    sites: &[Site],
    prompts: &[&[u32]],
) -> Result<Vec<Activations>> {
    mean(
        model,
        sites,
        prompts,
        prompts.iter().map(|prompt| prompt.len()).max().unwrap_or(0),
        |position| position,
    )
}

/// Averages into `rows` rows, of which `row_of` picks one for each position.
fn mean(
    model: &Model,
    sites: &[Site],
    prompts: &[&[u32]],
    rows: usize,
    row_of: impl Fn(usize) -> usize,
) -> Result<Vec<Activations>> {
    ensure!(!prompts.is_empty(), "a mean needs at least one prompt");
    let dims = model.dims();
    let width = |site: &Site| site.kind.width(dims, rows);
    let size = sites
        .iter()
        .fold(0, |all: usize, site| all.saturating_add(rows.saturating_mul(width(site))));
    crate::limits::check("the number of values in the means", size, crate::limits::MEANS)?;
    let (mut sums, mut counts) = (Vec::new(), vec![0.0; rows]);
    let runs = prompts.iter().map(|prompt| (Run::new(prompt).read_all(sites.iter().copied()), ()));
    Engine::new(model).stream(runs, |_, batch| {
        // Only now is it known that the sites exist and their tables are within the limits.
        sums.resize_with(sites.len(), Vec::new);
        for done in batch {
            (0..done.run.tokens.len()).for_each(|position| counts[row_of(position)] += 1.0);
            for ((site, sum), table) in sites.iter().zip(&mut sums).zip(&done.tables) {
                sum.resize(rows * width(site), 0.0);
                // A shorter prompt's pattern has fewer keys for each head.
                let heads = site.kind.heads(dims).unwrap_or(1);
                for (position, values) in table.rows().enumerate() {
                    let sum = sum[row_of(position) * width(site)..].chunks_mut(width(site) / heads);
                    for (sum, values) in sum.zip(values.chunks(table.width / heads)) {
                        sum.iter_mut()
                            .zip(values)
                            .for_each(|(sum, &value)| *sum += f64::from(value));
                    }
                }
            }
        }
    })?;
    let divide = |(site, sum): (&Site, Vec<f64>)| {
        let width = width(site);
        Activations {
            width,
            values: sum
                .iter()
                .enumerate()
                .map(|(at, sum)| (sum / counts[at / width]) as f32)
                .collect(),
        }
    };
    Ok(sites.iter().zip(sums).map(divide).collect())
}

//! Attribution patching: what a change would do, to first order (Syed et al. 2023, Hanna et al. 2024).

use crate::{
    Activations, Experiment, Intervention, Measurements, Metric, Result, Site, SiteKind, Source,
    Target,
    engine::{Chunk, Engine, Found, Slope, Wanted},
    error::ensure,
    limits,
};

pub(super) fn check_steps(experiment: &Experiment, steps: usize) -> Result<()> {
    ensure!(steps > 0, "an estimate needs at least one step");
    limits::check("the number of steps", steps, limits::STEPS)?;
    ensure!(
        steps == 1 || matches!(experiment.source, Source::Corrupt | Source::Clean),
        "integrated gradients go from one prompt to the other, so they need the source `corrupt` or `clean`"
    );
    ensure!(
        steps > 1 || experiment.metric != Metric::Kl || experiment.source == Source::Clean,
        "KL has no gradient at the clean prompt; take more than one step, or another metric"
    );
    Ok(())
}

/// Hands `sink` each sequence's gradients at each of `steps` points on the line between the
/// donor's embeddings and its own. The last point is its own.
pub(super) fn integrate(
    chunk: &Chunk,
    engine: &mut Engine,
    steps: usize,
    wanted: Wanted,
    mut sink: impl FnMut(Vec<(Found, usize)>),
) -> Result<()> {
    let input = engine.model.stream(0);
    for left in 0..steps {
        let blend = |at: usize| -> Result<Option<Activations>> {
            let Some(donor) = chunk.donor(at).filter(|_| left > 0) else { return Ok(None) };
            let mut own = chunk.trace(at).activations(input)?.clone();
            let pairs = own.values.iter_mut().zip(donor.activations(input)?.as_slice());
            pairs.for_each(|(own, theirs)| *own += (theirs - *own) * (left as f32 / steps as f32));
            Ok(Some(own))
        };
        let blends = (0..chunk.len()).map(blend).collect::<Result<Vec<_>>>()?;
        let slopes = blends.iter().enumerate().map(|(at, blend)| {
            let run =
                chunk.run(at).with_all(blend.iter().map(|blend| Intervention::patch(input, blend)));
            (Slope { run, probe: chunk.probe(at), from: 0 }, at)
        });
        engine.gradients(slopes, wanted, &mut sink)?;
    }
    Ok(())
}

/// Estimates what [`Experiment::measure`] would find: each cell is the baseline plus the change in
/// its targets' values times the metric's gradient there.
///
/// With one step the gradient is that of the unchanged run. With more, it is the mean over that
/// many points between the two prompts' embeddings: integrated gradients.
///
/// # Errors
/// As for [`Experiment::measure`], and if several steps are asked of a source that is not a prompt.
pub fn estimate(
    experiment: &Experiment,
    cells: &[Vec<Target>],
    steps: usize,
) -> Result<Measurements> {
    check_steps(experiment, steps)?;
    let (model, dims) = (experiment.model, experiment.model.dims());
    let mut sites: Vec<Site> = cells.iter().flatten().map(|target| target.site).collect();
    sites.sort_unstable_by_key(|site| site.order());
    sites.dedup();
    let wanted = Wanted { sites: &sites, receivers: false };
    let input = (steps > 1).then(|| model.stream(0));
    experiment.drive(cells.len(), cells.iter().flatten(), input, |chunk, figures| {
        let mut means: Vec<Vec<Activations>> = vec![Vec::new(); chunk.len()];
        integrate(chunk, figures.engine, steps, wanted, |batch| {
            for (found, at) in batch {
                means[at].resize(sites.len(), Activations::default());
                for (mean, table) in means[at].iter_mut().zip(found.tables) {
                    mean.width = table.width;
                    mean.values.resize(table.values.len(), 0.0);
                    model.kernels.add_scaled(&mut mean.values, 1.0 / steps as f32, &table.values);
                }
            }
        })?;
        let mut change = Vec::new();
        for (run, cell, at) in chunk.cells(cells) {
            run.check(model)?;
            for edit in &run.edits {
                let old = chunk.trace(at).activations(edit.site)?;
                let grad =
                    &means[at][sites.partition_point(|site| site.order() < edit.site.order())];
                for position in edit.positions(run.prompt, run.tokens.len()) {
                    old.row(position).clone_into(&mut change);
                    if edit.site.kind == SiteKind::Pattern {
                        for (head, weights) in change.chunks_mut(run.tokens.len()).enumerate() {
                            edit.apply_to_pattern(dims, head, &mut weights[..=position]);
                        }
                    } else {
                        edit.apply(dims, position, &mut change);
                    }
                    model.kernels.add_scaled(&mut change, -1.0, old.row(position));
                    figures.shift(cell, at, model.kernels.dot(&change, grad.row(position)).into());
                }
            }
        }
        Ok(())
    })
}

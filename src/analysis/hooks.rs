//! TransformerLens's `run_with_hooks`: a [`Hook`] that may have state, and a cache beside it.

use std::sync::{Mutex, PoisonError};

use crate::{Activations, Hook, Model, Result, Run, Site};

/// The result of one run of [`run_with_hooks`].
///
/// ```
/// use residuum::{Intervention, Model, Run, SiteKind, analysis::run_with_hooks};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let site = SiteKind::MlpOut.at(0);
/// let run = Run::new(&[5, 17, 42]);
/// let hooked = run_with_hooks(&model, &[run.clone()], &[site], &[], |_, tables| {
///     tables[0].as_mut_slice().fill(0.0);
///     Ok(())
/// })?;
/// assert_eq!(&hooked[0].logits, model.run(run.with(Intervention::zero(site)))?.logits());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hooked {
    /// The logits that the run asked for.
    pub logits: Activations,
    /// A table for each site that was to be read, as any hook there left it.
    pub reads: Vec<Activations>,
}

/// Runs some passes together, with `hook` as the function of a [`Hook`] at the `hooked` sites.
///
/// The sites in `reads` are reported, in place of any that the runs themselves read.
///
/// # Errors
/// As for [`Model::run_all`], and if the hook fails or leaves a table that does not fit its site.
pub fn run_with_hooks(
    model: &Model,
    runs: &[Run],
    hooked: &[Site],
    reads: &[Site],
    hook: impl FnMut(Site, &mut [Activations]) -> Result<()> + Send,
) -> Result<Vec<Hooked>> {
    let hook = Mutex::new(hook);
    let call = |site, tables: &mut [Activations]| {
        hook.lock().unwrap_or_else(PoisonError::into_inner)(site, tables)
    };
    let runs = runs.iter().map(|run| run.clone().read_all(reads.iter().copied()));
    let outputs = model.run_hooked(runs, Hook::new(hooked, &call))?.into_iter().map(|output| {
        let (logits, mut tables) = output.into_tables();
        // The run's own reads come before ours.
        Hooked { logits, reads: tables.split_off(tables.len() - reads.len()) }
    });
    Ok(outputs.collect())
}

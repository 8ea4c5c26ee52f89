//! A function that sees a whole batch's values at a site, while the pass waits.

use std::fmt;

use super::activations::Activations;
use crate::{Dims, Result, Site};

type Function<'a> = dyn Fn(Site, &mut [Activations]) -> Result<()> + Sync + 'a;

/// A hook as TransformerLens has them. For a change to one row at a time, an
/// [`Intervention`](crate::Intervention) is faster.
///
/// In each pass or step, the function is called once at each of the sites, in their order and on the
/// caller's thread. It gets a table for each run or sequence, after that one's own interventions, with a
/// row for each position that is run. What it writes for a masked key is ignored.
///
/// ```
/// use residuum::{Activations, Hook, Model, Run, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let swap = |_, tables: &mut [Activations]| Ok(tables.swap(0, 1));
/// let runs = [Run::new(&[5, 17]), Run::new(&[42, 8])];
/// let outputs = model.run_hooked(runs, Hook::new(&[SiteKind::ResidPre.at(1)], &swap))?;
/// assert_eq!(outputs[0].logits().as_slice(), model.logits(&[42, 8])?);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Hook<'a> {
    pub(in crate::engine) sites: &'a [Site],
    pub(in crate::engine) function: &'a Function<'a>,
}

impl<'a> Hook<'a> {
    /// A hook at some sites.
    pub fn new(sites: &'a [Site], function: &'a Function<'a>) -> Self {
        Self { sites, function }
    }

    /// The names under which it is set at a canonical site, in the order of the forward pass. The
    /// stream between two layers has two.
    pub(in crate::engine) fn names_of(&self, site: Site, dims: &Dims) -> Vec<Site> {
        let mut names: Vec<Site> =
            self.sites.iter().copied().filter(|name| name.canonical(dims) == site).collect();
        names.sort_by_key(|name| name.place_in_pass(dims));
        names.dedup();
        names
    }
}

impl fmt::Debug for Hook<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Hook").field("sites", &self.sites).finish_non_exhaustive()
    }
}

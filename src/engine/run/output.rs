//! What comes back from a run.

use std::{ops::AddAssign, sync::Arc};

use super::activations::Activations;
use crate::{Dims, Error, Reservation, Result, Site};

/// How much a result took to compute.
///
/// ```
/// use residuum::{Logits, Model, Run};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let work = model.run(Run::new(&[5, 17, 42]).logits(Logits::All))?.work();
/// assert_eq!(work.rows as usize, 3 * model.dims().layers);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// The pairs of a layer and a position in which any projection or attention was computed.
    /// A pass that computes everything has `layers · tokens`.
    pub rows: u64,
    /// The queries, one head at one position, whose attention was computed.
    pub queries: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.queries += other.queries;
    }
}

/// The result of a [`Run`](crate::Run).
///
/// ```
/// use residuum::{Model, Run, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let neurons = SiteKind::MlpPost.at(0);
/// let output = model.run(Run::new(&[5, 17, 42]).read_at(neurons, 1..3))?;
/// assert_eq!(output.activations(neurons).map(|table| table.positions()), Some(2));
/// assert!(output.row(neurons, 2).is_ok() && output.row(neurons, 0).is_err());
/// assert_eq!(output.logits().width(), model.dims().vocab);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Output {
    pub(in crate::engine) dims: Dims,
    /// Each site that was read, with the first position that was.
    pub(in crate::engine) sites: Vec<(Site, usize)>,
    /// One for each of the sites.
    pub(in crate::engine) tables: Vec<Activations>,
    pub(in crate::engine) logits: Activations,
    pub(in crate::engine) work: Work,
    /// Its place in the model's budget, if it is handed to the caller to keep.
    pub(in crate::engine) memory: Option<Arc<Reservation>>,
}

impl Output {
    /// A row of `vocab` logits for each position that was asked for. With
    /// [`Logits::Last`](crate::Logits::Last), the table is one row, so `as_slice` is that row.
    pub fn logits(&self) -> &Activations {
        &self.logits
    }

    /// The values of a site, if the run read it. The rows are those of the first read of it.
    pub fn activations(&self, site: Site) -> Option<&Activations> {
        let index = self.sites.iter().position(|(read, _)| read.is_same_as(site, &self.dims))?;
        Some(&self.tables[index])
    }

    /// A site's values at a position of the prompt. The rows of a table count from the first
    /// position that was read, and this counts from the prompt's.
    ///
    /// # Errors
    /// If the run did not read that site there.
    pub fn row(&self, site: Site, position: usize) -> Result<&[f32]> {
        let reads = self
            .sites
            .iter()
            .zip(&self.tables)
            .filter(|((read, _), _)| read.is_same_as(site, &self.dims));
        let mut rows =
            reads.filter_map(|(&(_, first), table)| table.get(position.checked_sub(first)?));
        rows.next().ok_or_else(|| {
            Error::Input(format!("the run did not read {site} at position {position}"))
        })
    }

    /// A table for each read, in the order in which they were asked for.
    pub fn reads(&self) -> &[Activations] {
        &self.tables
    }

    /// The [`logits`](Self::logits) and the [`reads`](Self::reads), without a copy.
    pub fn into_tables(self) -> (Activations, Vec<Activations>) {
        (self.logits, self.tables)
    }

    /// How much was computed.
    pub fn work(&self) -> Work {
        self.work
    }
}

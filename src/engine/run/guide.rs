//! What a run needs in order to leave rows to the gradient, and its account of having done so.
//! `pass/skip.rs` does the skipping.

use super::activations::Activations;
use crate::{Site, SiteKind};

/// The sites at which a row can be left out: the stream itself, and the input of each branch.
pub(in crate::engine) const GATES: [SiteKind; 4] =
    [SiteKind::ResidPre, SiteKind::AttnNormed, SiteKind::Z, SiteKind::MlpNormed];

/// A metric's gradients on one trace.
#[derive(Debug)]
pub(in crate::engine) struct Gradients {
    /// The position of each table's first row. No run changes an earlier one.
    pub first_position: usize,
    /// By layer, then kind, under canonical names.
    pub gates: Vec<Option<Gate>>,
    /// Whether the metric has no slope at the trace, so that these are the gradients of one
    /// direction of its curvature. Even a row that has hardly moved then matters in full.
    pub are_of_curvature: bool,
}

/// The gradient at one site.
#[derive(Debug)]
pub(in crate::engine) struct Gate {
    pub gradient: Activations,
    /// For each row, the mean square of its gradient, and the squared length of the trace's values.
    /// The gradient of a small probability would vanish if it were squared in `f32`.
    pub squares: Vec<[f64; 2]>,
}

impl Gradients {
    pub fn index(site: Site) -> usize {
        site.layer * SiteKind::COUNT + site.kind as usize
    }

    pub fn at(&self, site: Site) -> Option<&Gate> {
        self.gates[Self::index(site)].as_ref()
    }
}

/// Lets a run skip.
#[derive(Clone, Copy, Debug)]
pub(in crate::engine) struct Skipping<'a> {
    pub gradients: &'a Gradients,
    /// A row is skipped if its score is below this.
    pub threshold: f64,
    /// The site of the run's last change. The gradients know nothing of that change, so they do not
    /// hold for the rows before it.
    pub from: Site,
}

/// What one run computed, and what it left to the gradient.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::engine) struct Ledger {
    /// The first-order effect of the rows that were skipped.
    pub credit: f64,
    /// That of the run's change as a whole, as it was at the first gate.
    pub estimate: f64,
    pub first_gate: Option<Site>,
    /// The sum of the squared scores of the rows that were skipped.
    pub skipped: f64,
    /// The sum of the squared sizes of the rows that were computed. Rounding errs in proportion.
    pub computed: f64,
    /// The same at the first gate, for all of its rows.
    pub at_first_gate: f64,
    pub multiplications: u64,
}

//! What interventions would do to a trace's rows, without running anything after them.

use std::collections::BTreeMap;

use crate::{
    Result, Site, SiteKind,
    engine::run::{Intervention, Trace},
};

/// How far some interventions move one row of a site. See [`Trace::row_changes`].
///
/// ```
/// use residuum::{Intervention, Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let site = SiteKind::MlpOut.at(0);
/// let trace = model.trace(&[5, 17, 42])?;
/// let changes = trace.row_changes(&[Intervention::zero(site).at([-1])])?;
/// assert_eq!(changes[0].position, 2);
/// assert_eq!(changes[0].difference[0], -trace.activations(site)?[2][0]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RowChange {
    /// The site, as the first intervention on this row names it.
    pub site: Site,
    /// The row.
    pub position: usize,
    /// The new values less the old.
    pub difference: Vec<f32>,
}

impl Trace {
    /// The direct effect of some interventions: each row that they cover, with every site taken as
    /// this trace has it. A gradient times these is a first-order estimate of their whole effect.
    ///
    /// # Errors
    /// If an intervention does not fit the model or the prompt.
    pub fn row_changes(&self, interventions: &[Intervention]) -> Result<Vec<RowChange>> {
        let model = self.model();
        let len = self.tokens().len();
        let mut rows = BTreeMap::new();
        for intervention in interventions {
            intervention.check(model, self.prompt_len, len)?;
            let site = intervention.site;
            let table = self.activations(site)?;
            for position in intervention.positions.iter(self.prompt_len, len) {
                let old = &table[position];
                let key = (site.canonical(model.dims()).order(), position);
                let (_, _, new) = rows.entry(key).or_insert_with(|| (site, old, old.to_vec()));
                intervention.apply(model.dims(), position, new);
            }
        }
        let change =
            |((_, position), (site, old, mut difference)): (_, (Site, &[f32], Vec<f32>))| {
                model.kernels.add_multiple(&mut difference, -1.0, old);
                if site.kind == SiteKind::Scores {
                    // A masked key stays masked, whatever was done to its score.
                    let masked = difference
                        .iter_mut()
                        .zip(old)
                        .filter(|(_, old)| **old == f32::NEG_INFINITY);
                    masked.for_each(|(difference, _)| *difference = 0.0);
                }
                RowChange { site, position, difference }
            };
        Ok(rows.into_iter().map(change).collect())
    }
}

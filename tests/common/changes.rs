//! Interventions in two forms: for the engine, and written out for the plain model.

use std::{fmt, ops::Range};

use residuum::{Intervention, Model, Site, SiteKind, Trace, reference};

/// One intervention on one model and prompt. [`strategies::changes`](super::strategies::changes)
/// generates them.
#[derive(Clone)]
pub struct Change {
    pub site: Site,
    /// A head or a neuron.
    pub part: Option<usize>,
    pub positions: Option<Vec<isize>>,
    pub action: Action,
    /// What `Replace` and `Add` put in.
    pub vector: Vec<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Zero,
    Patch,
    Add,
    Replace,
    /// A closure scales the values by a factor that depends on the position.
    Closure,
}

/// The vector is left out, since it would bury the rest.
impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { site, part, positions, action, .. } = self;
        write!(f, "{action:?} at {site}, part {part:?}, positions {positions:?}")
    }
}

fn factor(position: usize) -> f32 {
    [0.5, 1.0, -2.0][position % 3]
}

impl Change {
    pub fn intervention<'a>(&'a self, donor: &'a Trace) -> Intervention<'a> {
        let whole = match self.action {
            Action::Zero => Intervention::zero(self.site),
            Action::Replace => Intervention::replace(self.site, &self.vector),
            Action::Add => Intervention::add(self.site, &self.vector),
            Action::Patch => Intervention::patch(self.site, donor.activations(self.site).unwrap()),
            Action::Closure => Intervention::custom(self.site, |at, values| {
                values.iter_mut().for_each(|x| *x *= factor(at))
            }),
        };
        let placed = match &self.positions {
            Some(positions) => whole.at(positions.clone()),
            None => whole,
        };
        match (self.part, self.site.heads(donor.model().dims())) {
            (Some(head), Some(_)) => placed.head(head),
            (Some(neuron), None) => placed.neuron(neuron),
            (None, _) => placed,
        }
    }

    fn apply(&self, donor: &Trace, rows: &mut [&mut [f64]]) {
        let (len, width) = (rows.len(), rows[0].len());
        let size = width / self.site.heads(donor.model().dims()).unwrap_or(width);
        let columns: Range<usize> =
            self.part.map_or(0..width, |part| part * size..(part + 1) * size);
        for (position, row) in rows.iter_mut().enumerate() {
            let listed = |list: &Vec<isize>| {
                list.iter().any(|p| p.rem_euclid(len.cast_signed()) == position.cast_signed())
            };
            for column in columns.clone().filter(|_| self.positions.as_ref().is_none_or(listed)) {
                let given = |vector: &[f32]| f64::from(vector[column % vector.len()]);
                row[column] = match self.action {
                    Action::Zero => 0.0,
                    Action::Replace => given(&self.vector),
                    Action::Add => row[column] + given(&self.vector),
                    Action::Patch => {
                        given(donor.activations(self.site).unwrap().get(position).unwrap())
                    }
                    Action::Closure => row[column] * f64::from(factor(position)),
                };
            }
        }
    }
}

/// The plain model's logits under some changes.
pub fn plain_logits(model: &Model, tokens: &[u32], changes: &[Change], donor: &Trace) -> Vec<f64> {
    // A layer's output is the next one's input: changes under either name apply there, in order.
    let alias = |site: Site| match (site.kind(), site.layer().map(|layer| layer + 1)) {
        (SiteKind::ResidPost, Some(next)) if next < model.dims().layers => {
            SiteKind::ResidPre.at(next)
        }
        (SiteKind::ResidPost, _) => SiteKind::Final.at(0),
        _ => site,
    };
    let hook = |site, rows: &mut [&mut [f64]]| {
        changes
            .iter()
            .filter(|change| alias(change.site) == site)
            .for_each(|change| change.apply(donor, rows));
    };
    reference::forward(model, tokens, hook).unwrap().concat()
}

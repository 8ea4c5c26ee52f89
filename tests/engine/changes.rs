//! Random interventions, each in two forms: for the engine, and written out for the plain model.

use std::ops::Range;

use residuum::{Intervention, Model, Site, SiteKind, Trace, reference};

use crate::common::Random;

#[derive(Clone, Debug)]
pub struct Change {
    pub site: Site,
    /// A head or a neuron.
    part: Option<usize>,
    positions: Option<Vec<isize>>,
    action: Action,
}

#[derive(Clone, Debug)]
enum Action {
    Zero,
    Replace(Vec<f32>),
    Add(Vec<f32>),
    Patch,
    Scale,
}

fn factor(position: usize) -> f32 {
    [0.5, 1.0, -2.0][position % 3]
}

impl Change {
    /// Up to four changes to a prompt of the donor's length.
    pub fn several(donor: &Trace, random: &mut Random) -> Vec<Self> {
        (0..random.below(5)).map(|_| Self::random(donor, random)).collect()
    }

    fn random(donor: &Trace, random: &mut Random) -> Self {
        let (dims, len) = (donor.model().dims(), donor.tokens().len());
        let site = random.pick(&donor.model().all_sites());
        let width = donor.activations(site).unwrap().width();
        let neurons = site.kind().has_neurons().then_some(dims.d_mlp);
        let parts = site.kind().heads(dims).or(neurons).filter(|_| random.below(3) > 0);
        let part = parts.map(|count| random.below(count));
        let mut position = || random.below(2 * len).cast_signed() - len.cast_signed();
        let positions =
            [None, Some(vec![position()]), Some(vec![position(), position()]), Some(vec![-1])];
        let positions = positions[random.below(4)].clone();
        let own = if site.kind().has_keys() {
            len
        } else {
            random.pick(&[width, width / parts.unwrap_or(1)])
        };
        let vector = random.floats(own, 0.5);
        let actions = [
            Action::Zero,
            Action::Replace(vector.clone()),
            Action::Add(vector),
            Action::Patch,
            Action::Scale,
        ];
        Self { site, part, positions, action: actions[random.below(5)].clone() }
    }

    /// Like [`several`](Self::several), without closures, so that a trace can keep them.
    pub fn several_to_keep(donor: &Trace, random: &mut Random) -> Vec<Self> {
        let mut changes = Self::several(donor, random);
        changes.retain(|change| !matches!(change.action, Action::Scale));
        changes
    }

    pub fn intervention<'a>(&'a self, donor: &'a Trace) -> Intervention<'a> {
        let whole = match &self.action {
            Action::Zero => Intervention::zero(self.site),
            Action::Replace(vector) => Intervention::replace(self.site, vector),
            Action::Add(vector) => Intervention::add(self.site, vector),
            Action::Patch => Intervention::patch(self.site, donor.activations(self.site).unwrap()),
            Action::Scale => Intervention::custom(self.site, |at, values| {
                values.iter_mut().for_each(|x| *x *= factor(at))
            }),
        };
        let placed = match &self.positions {
            Some(positions) => whole.at(positions.clone()),
            None => whole,
        };
        match (self.part, self.site.kind().heads(donor.model().dims())) {
            (Some(head), Some(_)) => placed.head(head),
            (Some(neuron), None) => placed.neuron(neuron),
            (None, _) => placed,
        }
    }

    fn apply(&self, donor: &Trace, rows: &mut [&mut [f64]]) {
        let (len, width) = (rows.len(), rows[0].len());
        let size = width / self.site.kind().heads(donor.model().dims()).unwrap_or(width);
        let columns: Range<usize> =
            self.part.map_or(0..width, |part| part * size..(part + 1) * size);
        for (position, row) in rows.iter_mut().enumerate() {
            let listed = |list: &Vec<isize>| {
                list.iter().any(|p| p.rem_euclid(len.cast_signed()) == position.cast_signed())
            };
            for column in columns.clone().filter(|_| self.positions.as_ref().is_none_or(listed)) {
                let given = |vector: &[f32]| f64::from(vector[column % vector.len()]);
                row[column] = match &self.action {
                    Action::Zero => 0.0,
                    Action::Replace(vector) => given(vector),
                    Action::Add(vector) => row[column] + given(vector),
                    Action::Patch => {
                        given(donor.activations(self.site).unwrap().get(position).unwrap())
                    }
                    Action::Scale => row[column] * f64::from(factor(position)),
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

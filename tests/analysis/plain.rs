//! The plain model, with whole sites set and read.

use std::collections::HashMap;

use residuum::{Example, Model, Site, reference};

/// Each site's values, positions first, and the last position's logits.
pub struct Plain {
    pub sites: HashMap<Site, Vec<f64>>,
    pub logits: Vec<f64>,
}

impl Plain {
    pub fn run(model: &Model, tokens: &[u32], set: &[(Site, &[f64])]) -> Self {
        Self::hooked(model, tokens, |site, values| {
            set.iter().filter(|own| own.0 == site).for_each(|own| values.copy_from_slice(own.1));
        })
    }

    pub fn hooked(model: &Model, tokens: &[u32], mut change: impl FnMut(Site, &mut [f64])) -> Self {
        let mut sites = HashMap::new();
        let logits = reference::forward(model, tokens, |site, rows| {
            let mut values = rows.concat();
            change(site, &mut values);
            let new = values.chunks(values.len() / rows.len());
            rows.iter_mut().zip(new).for_each(|(row, new)| row.copy_from_slice(new));
            sites.insert(site, values);
        });
        Self { sites, logits: logits.unwrap().pop().unwrap() }
    }

    pub fn logit_diff(&self, example: &Example) -> f64 {
        self.logits[example.answers[0][0] as usize] - self.logits[example.foils[0][0] as usize]
    }
}

/// Copies one head's columns, of `heads`, from one table into another.
pub fn copy_head(model: &Model, from: &[f64], to: &mut [f64], head: usize, heads: usize) {
    let own = (0..to.len()).filter(|index| index / model.dims().d_head % heads == head);
    own.for_each(|index| to[index] = from[index]);
}

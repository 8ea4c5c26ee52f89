//! One score of every head, and the scores that a task or some pairs add.

use crate::{
    Example, Model,
    analysis::{
        attribute,
        heads::{self, Lookup},
    },
    methods::prelude::*,
};

/// One score of every head, in the order of the pass.
pub struct Map {
    key: &'static str,
    title: &'static str,
    values: Vec<f64>,
    /// For a mean over prompts, its standard errors.
    errors: Option<Vec<Option<f64>>>,
}

impl Map {
    pub fn new(key: &'static str, title: &'static str, by_layer: &[Vec<f64>]) -> Self {
        Self { key, title, values: by_layer.concat(), errors: None }
    }

    fn of_means(
        key: &'static str,
        title: &'static str,
        cells: impl Iterator<Item = (f64, Option<f64>)>,
    ) -> Self {
        let (values, errors) = cells.unzip();
        Self { key, title, values, errors: Some(errors) }
    }

    pub fn add_to(&self, figures: Figures) -> Result<Figures> {
        let figures = figures.value(self.key, self.values.iter().copied())?;
        match &self.errors {
            Some(errors) => figures.value(&format!("{}_error", self.key), errors.iter().copied()),
            None => Ok(figures),
        }
    }

    pub fn show(&self, view: &mut View, every_head: &Figures) -> Result<()> {
        let figures = self.add_to(every_head.clone())?;
        view.heat_map(self.title, &figures, self.key)?;
        view.largest(&figures, self.key)
    }
}

pub fn answer_maps(model: &Model, task: &[Example]) -> Result<[Map; 2]> {
    let attention = heads::answer_attention(model, task)?.concat();
    let shares = attribute(model, task, &[])?;
    let errors = shares.error.map(|errors| errors.heads.concat()).unwrap_or_default();
    let effects = shares
        .heads
        .concat()
        .into_iter()
        .enumerate()
        .map(|(head, effect)| (effect, errors.get(head).copied()));
    Ok([
        Map::of_means(
            "answer_attention",
            "Attention to the answer",
            attention.iter().map(|head| (head.mean, head.error)),
        ),
        Map::of_means("answer_effect", "Direct effect on the answer", effects),
    ])
}

pub fn lookup_maps(model: &Model, prompts: &[Lookup]) -> Result<[Map; 3]> {
    let scores = heads::lookup(model, prompts)?.concat();
    let attention = scores.iter().map(|head| (head.attention, Some(head.attention_error)));
    let accuracy = scores.iter().map(|head| (head.accuracy, Some(head.accuracy_error)));
    Ok([
        Map::of_means("lookup_attention", "Lookup: attention to the subject", attention),
        Map::of_means("lookup_accuracy", "Lookup: subjects whose attribute it writes", accuracy),
        Map::new(
            "lookup",
            "Lookup: the product of the two",
            &[scores.iter().map(|head| head.score).collect()],
        ),
    ])
}

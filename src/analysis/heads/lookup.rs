//! Heads that look a subject up and write its attribute.

use std::ops::Range;

use super::table;
use crate::{
    Error, Model, Result, Run, SiteKind, analysis::tokens::fold, engine::Engine, error::ensure,
    kernels::Matrix,
};

/// A prompt that asks for a subject's attribute, such as "The capital of France is".
#[derive(Clone, Debug)]
pub struct Lookup {
    tokens: Vec<u32>,
    subject: Range<usize>,
    attribute: u32,
}

impl Lookup {
    /// From the prompt, the subject's positions in it, and the attribute's first token.
    pub fn new(tokens: Vec<u32>, subject: Range<usize>, attribute: u32) -> Self {
        Self { tokens, subject, attribute }
    }
}

/// How well a head looks attributes up, as means over the prompts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LookupScore {
    /// The QK side: the attention from the last token to the subject.
    pub attention: f64,
    /// The OV side: how often what the head would write from the subject favours the subject's own
    /// attribute over all the others. Each attribute's mean over the subjects is removed first.
    pub accuracy: f64,
    /// The product of the two.
    pub score: f64,
}

/// Scores every head on some prompts.
///
/// # Errors
/// If there are fewer than two different attributes, or a prompt does not fit the model.
pub fn lookup(model: &Model, prompts: &[Lookup]) -> Result<Vec<Vec<LookupScore>>> {
    let mut attributes: Vec<u32> = prompts.iter().map(|prompt| prompt.attribute).collect();
    attributes.sort_unstable();
    attributes.dedup();
    ensure!(
        attributes.len() > 1,
        "a lookup needs pairs with at least two attributes whose first tokens differ"
    );
    crate::limits::check("the number of pairs", prompts.len(), crate::limits::PAIRS)?;
    model.check_ids(&attributes)?;
    for Lookup { tokens, subject, .. } in prompts {
        ensure!(
            !subject.is_empty() && subject.end <= tokens.len(),
            "the subject at {subject:?} is not in its prompt"
        );
    }
    let (dims, kernels, share) = (model.dims(), &model.kernels, 1.0 / prompts.len() as f64);
    let mut scores = table(dims, |_| LookupScore::default());
    // By layer, then prompt: each head's `z` if it saw only the subject.
    let mut seen = vec![Matrix::zeros(prompts.len(), dims.heads * dims.d_head); dims.layers];
    let runs = prompts.iter().enumerate().map(|(index, Lookup { tokens, subject, .. })| {
        let reads = (0..dims.layers).flat_map(|layer| {
            [
                (SiteKind::Pattern.at(layer), tokens.len() - 1..tokens.len()),
                (SiteKind::V.at(layer), subject.clone()),
            ]
        });
        (Run { reads: reads.collect(), ..Run::new(tokens) }, index)
    });
    Engine::new(model).stream(runs, |_, batch| {
        for done in batch {
            for (layer, [pattern, values]) in done.tables.as_chunks().0.iter().enumerate() {
                for (head, weights) in pattern.as_slice().chunks(done.run.tokens.len()).enumerate()
                {
                    let weights = &weights[prompts[done.tag].subject.clone()];
                    let total = weights.iter().sum::<f32>();
                    scores[layer][head].attention += share * f64::from(total);
                    let z = &mut seen[layer].row_mut(done.tag)[dims.columns(head)];
                    for (weight, value) in weights.iter().zip(values.rows()) {
                        kernels.add_scaled(
                            z,
                            weight / total.max(1e-30),
                            &value[dims.columns(dims.kv_head(head))],
                        );
                    }
                }
            }
        }
    })?;

    let mut reads = model.parts.unembed.weights().columns(attributes.iter().map(|&id| id as usize));
    reads.for_each_row(|_, row| fold(&model.parts.final_norm, row));
    for ((scores, seen), block) in scores.iter_mut().zip(&seen).zip(&model.parts.blocks) {
        let by_z = kernels.times(&reads, block.attn_out.weights().transposed());
        for (head, score) in scores.iter_mut().enumerate() {
            let own = seen.weights().outputs(dims.columns(head)).transposed();
            let mut logits =
                kernels.affine(by_z.rows(), |row| &by_z.row(row)[dims.columns(head)], own, None);
            logits.for_each_row(|_, row| crate::analysis::tokens::centre(row));
            for (logits, prompt) in logits.transposed().iter().zip(prompts) {
                let best = crate::top_tokens(logits, 1)?[0].0;
                score.accuracy += share * f64::from(attributes[best as usize] == prompt.attribute);
            }
            score.score = score.attention * score.accuracy;
            if !score.score.is_finite() {
                return Err(Error::NotFinite("an attention weight".into()));
            }
        }
    }
    Ok(scores)
}

//! Heads that look a subject up and write its attribute.

use std::{collections::HashMap, ops::Range};

use super::{attending, table};
use crate::analysis::vectors::SameLength;
use crate::{
    Error, Logits, Model, Result, Run, Site, SiteKind,
    analysis::tokens::{centre, fold, through_gate},
    error::ensure,
    kernels::Matrix,
    limits,
    text::{Tokenizer, prompt_warnings},
    top_tokens,
    weights::Qkv,
};

/// A prompt that asks for a subject's attribute, such as "The capital of France is".
///
/// ```
/// use residuum::analysis::heads::{Lookup, lookup};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let prompts = [Lookup::new(vec![5, 17, 42], 1..2, 8), Lookup::new(vec![5, 18, 42], 1..2, 9)];
/// assert_eq!(lookup(&model, &prompts)?.len(), model.dims().layers);
/// # Ok::<(), residuum::Error>(())
/// ```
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

/// The prompts that a template makes of some pairs of a subject and its attribute.
///
/// ```
/// use residuum::analysis::heads::Lookups;
///
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// let pairs = [("Mary".into(), "John".into()), ("Dan".into(), "John".into())];
/// let lookups = Lookups::from_pairs(&tokenizer, "When ", " went to", &pairs, false)?;
/// assert_eq!(lookups.prompts.len(), 2);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Lookups {
    /// One for each pair.
    pub prompts: Vec<Lookup>,
    /// What looks like a slip, but is scored as it was given.
    pub warnings: Vec<String>,
}

impl Lookups {
    /// Puts each subject between `before` and `after`. Its attribute should follow, after a space.
    ///
    /// # Errors
    /// If a prompt cannot be tokenized, or an attribute has no token.
    pub fn from_pairs(
        tokenizer: &Tokenizer,
        before: &str,
        after: &str,
        pairs: &[(String, String)],
        bos: bool,
    ) -> Result<Self> {
        let mut prompts = Vec::new();
        let mut slips = Vec::new();
        let mut clashes = Vec::new();
        let mut by_first_token = HashMap::new();
        let mut by_lowercase = HashMap::new();
        for (subject, attribute) in pairs {
            let text = format!("{before}{subject}{after}");
            let answer = format!(" {attribute}");
            // A slip is usually the template's, so one prompt's warnings speak for all.
            if slips.is_empty() {
                slips = prompt_warnings(&text, Some(&answer));
            }
            let span = before.len()..before.len() + subject.len();
            let (tokens, mut spans) = tokenizer.encode_spans(&text, bos, [span])?;
            let Some(&first_token) = tokenizer.encode_continuation(&answer)?.first() else {
                return Err(Error::Input(format!("{subject:?} has no attribute")));
            };
            prompts.push(Lookup::new(tokens, spans.remove(0), first_token));

            let is_another = |other: &&String| *other != attribute;
            if let Some(other) = by_first_token.insert(first_token, attribute).filter(is_another) {
                clashes.push(format!(
                    "{other:?} and {attribute:?} have the same first token, so they count as one"
                ));
            }
            if let Some(other) =
                by_lowercase.insert(attribute.to_lowercase(), attribute).filter(is_another)
            {
                clashes.push(format!(
                    "{other:?} and {attribute:?} differ only in case, and count as two attributes"
                ));
            }
        }
        Ok(Self { prompts, warnings: [slips, clashes].concat() })
    }
}

/// How well a head looks attributes up, as means over the prompts.
///
/// ```
/// use residuum::analysis::heads::{Lookup, lookup};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let prompts = [Lookup::new(vec![5, 17, 42], 1..2, 8), Lookup::new(vec![5, 18, 42], 1..2, 9)];
/// let head = lookup(&model, &prompts)?[1][2];
/// assert_eq!(head.score, head.attention * head.accuracy);
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// The standard error of `attention`.
    pub attention_error: f64,
    /// The standard error of `accuracy`.
    pub accuracy_error: f64,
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
    limits::check("the number of pairs", prompts.len(), limits::PAIRS)?;
    model.check_ids(&attributes)?;
    for Lookup { tokens, subject, .. } in prompts {
        ensure!(
            !subject.is_empty() && subject.end <= tokens.len(),
            "the subject at {subject:?} is not in its prompt"
        );
    }
    let dims = model.dims();
    let zs = dims.layers * Matrix::bytes_for(prompts.len(), dims.heads * dims.d_head);
    let readouts = 2 * Matrix::bytes_for(attributes.len(), dims.d_model + prompts.len());
    let longest = prompts.iter().map(|prompt| prompt.tokens.len()).max().unwrap_or(0);
    let what = format!("a lookup of {} pairs", prompts.len());
    let _tables = model.reserve_beside_pass(what, zs + readouts, longest)?;
    let mut scores = table(dims, |_| LookupScore::default());
    let subject_zs = attend_to_subjects(model, prompts, &mut scores)?;
    for (layer, scores) in scores.iter_mut().enumerate() {
        let readouts = attribute_readouts(model, layer, &attributes)?;
        let (own, others) = scores.split_at_mut(attending(model, layer));
        let [attention, accuracy, score, attention_error, accuracy_error] = [f64::NAN; 5];
        others.fill(LookupScore { attention, accuracy, score, attention_error, accuracy_error });
        for (head, score) in own.iter_mut().enumerate() {
            let columns = dims.of_layer(layer).columns(head);
            let zs = subject_zs[layer].weights().slice_outputs(columns.clone())?.transposed();
            let of_head = readouts.iter().map(|row| &row[columns.clone()]);
            // By attribute, then prompt.
            let mut logits = model.kernels().multiply_rows(of_head, zs, None)?;
            logits.for_each_row(|_, row| centre(row));
            for (logits, prompt) in logits.transposed().iter().zip(prompts) {
                let favourite = attributes[top_tokens(logits, 1)?[0].0 as usize];
                score.accuracy += f64::from(favourite == prompt.attribute) / prompts.len() as f64;
            }
            let variance = (score.accuracy * (1.0 - score.accuracy)).max(0.0);
            score.accuracy_error = (variance / (prompts.len() - 1) as f64).sqrt();
            score.score = score.attention * score.accuracy;
            if !score.score.is_finite() {
                return Err(Error::NotFinite("an attention weight".into()));
            }
        }
    }
    Ok(scores)
}

/// Fills in each head's attention to the subject. Returns, by layer and then prompt, the `z` that
/// the heads would have if they saw only the subject.
fn attend_to_subjects(
    model: &Model,
    prompts: &[Lookup],
    scores: &mut [Vec<LookupScore>],
) -> Result<Vec<Matrix>> {
    let dims = model.dims();
    let share = 1.0 / prompts.len() as f64;
    let mut mean_squares = table(dims, |_| 0.0);
    let mut zs = vec![Matrix::zeros(prompts.len(), dims.heads * dims.d_head); dims.layers];
    let layers = Vec::from_iter(model.sites_of(SiteKind::Pattern).filter_map(Site::layer));
    let runs = prompts.iter().map(|Lookup { tokens, subject, .. }| {
        let last = tokens.len().saturating_sub(1)..tokens.len();
        let run = layers.iter().fold(Run::new(tokens).logits(Logits::None), |run, &layer| {
            run.read_at(SiteKind::Pattern.at(layer), last.clone())
                .read_at(model.attended(layer, Qkv::Value), subject.clone())
        });
        model.sites_of(SiteKind::AttnGate).fold(run, |run, gate| run.read_at(gate, last.clone()))
    });
    model.run_each(runs, |prompt, output| {
        let Lookup { tokens, subject, .. } = &prompts[prompt];
        for (&layer, [pattern, values]) in layers.iter().zip(output.reads().as_chunks().0) {
            let (dims, gates) =
                (dims.of_layer(layer), output.activations(SiteKind::AttnGate.at(layer)));
            for (head, weights) in pattern.as_slice().chunks(tokens.len()).enumerate() {
                let weights = &weights[subject.clone()];
                let total = weights.iter().sum::<f32>();
                scores[layer][head].attention += share * f64::from(total);
                mean_squares[layer][head] += share * f64::from(total).powi(2);
                let z = &mut zs[layer][prompt][dims.columns(head)];
                for (weight, values) in weights.iter().zip(values.rows()) {
                    let value = &values[dims.columns(dims.kv_head(head))];
                    model.kernels().add_times(z, weight / total.max(1e-30), value);
                }
                if let Some(gates) = gates {
                    through_gate(model, &gates.as_slice()[dims.columns(head)], z);
                }
            }
        }
        Ok(())
    })?;
    for (score, mean_square) in scores.iter_mut().flatten().zip(mean_squares.concat()) {
        let variance = (mean_square - score.attention.powi(2)).max(0.0);
        score.attention_error = (variance / (prompts.len() - 1) as f64).sqrt();
    }
    Ok(zs)
}

/// A row for each attribute: the direction in a layer's `z` that raises its logit.
fn attribute_readouts(model: &Model, layer: usize, attributes: &[u32]) -> Result<Matrix> {
    let attention = model.block(layer)?.attention();
    let ids = attributes.iter().map(|&id| id as usize);
    let mut readouts = model.unembedding().weights().gather_outputs(ids)?;
    readouts.for_each_row(|_, row| {
        fold(Some(model.final_norm()), row);
        fold(attention.norm_after(), row);
    });
    model.kernels().multiply(&readouts, attention.output().weights().transposed())
}

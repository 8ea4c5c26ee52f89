//! Direct logit attribution.
//!
//! With the final norm's scale held, the logit difference is linear in the final stream. So there is
//! one direction in the stream, the *readout*, whose product with each term is that term's share.

mod sums;

pub use self::sums::AttributionErrors;
use self::sums::{Mean, Sums};
use super::tokens::{fold, through_gate};
use crate::analysis::vectors::SameLength;
use crate::{
    Activations, Error, Example, Logits, Model, Output, Result, Run, Site,
    SiteKind::*,
    error::ensure,
    kernels::{Matrix, Norm},
    weights::Qkv,
};

/// What each term of the residual sum adds to the logit difference, as means over the prompts.
/// `embed`, `heads`, `mlps`, `bias` and `changes` sum to `total`.
///
/// ```
/// use residuum::{Example, Model, analysis::attribute};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).answer([8]).foil([9])];
/// let shares = attribute(&model, &task, &[])?;
/// let layers: f64 = shares.heads.iter().flatten().chain(&shares.mlps).sum();
/// assert!((shares.embed + layers + shares.bias - shares.total).abs() < 1e-4);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Attribution {
    /// The answers' mean logit minus the foils', or without foils minus that of all tokens.
    pub total: f64,
    /// The token's and the position's embeddings, and any per-layer ones.
    pub embed: f64,
    /// By layer, then head. It is 0 for a head that only other layers have.
    pub heads: Vec<Vec<f64>>,
    /// By layer, each with its output bias. It is 0 for a layer without an MLP.
    pub mlps: Vec<f64>,
    /// The biases of the attention outputs, of the final norm and of the unembedding.
    pub bias: f64,
    /// For each [`Detail`] that was asked for, its parts. They sum to the head's or the MLP's figure.
    pub details: Vec<Vec<f64>>,
    /// For each [`Detail`], what its parts were weighted by: the attention, or the neurons' values.
    pub weights: Vec<Vec<f64>>,
    /// What the model's [changes](Model::under) add to the stream, or take from it, outside those
    /// terms: a steering vector, or the loss of a whole attention output. It is 0 without changes.
    pub changes: f64,
    /// The standard errors, if there were at least two prompts.
    pub error: Option<AttributionErrors>,
}

/// A term to be taken apart further.
///
/// ```
/// use residuum::{Example, Model, analysis::{Detail, attribute}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).answer([8]).foil([9])];
/// let shares = attribute(&model, &task, &[Detail::Sources(1, 2)])?;
/// assert!((shares.details[0].iter().sum::<f64>() - shares.heads[1][2]).abs() < 1e-4);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// A layer's head, by the position that it reads from.
    Sources(usize, usize),
    /// A layer's MLP, by neuron. The output bias comes last.
    Neurons(usize),
}

/// Prompts whose readouts go through each weight matrix together.
const PROMPTS_AT_A_TIME: usize = 64;

/// Splits the logit difference at each clean prompt's last token among the terms of the residual
/// sum. The final norm's scale is held at the run's own value. Without foils, the answers are
/// compared with the mean logit, since what all logits share changes no prediction.
///
/// The scale of a norm after attention is held in the same way, and so is the factor by which a soft
/// cap shrinks each logit. So the parts sum to the model's own logit difference.
///
/// # Errors
/// If the task is empty, an answer is missing or has several tokens, or something does not fit the model.
pub fn attribute(model: &Model, task: &[Example], details: &[Detail]) -> Result<Attribution> {
    check(model, task, details)?;
    let dims = model.dims();
    let longest = task.iter().map(|example| example.clean.len()).max().unwrap_or(0);
    let part_count = |detail: &Detail| match detail {
        Detail::Sources(..) => longest,
        Detail::Neurons(layer) => dims.of_layer(*layer).d_mlp + 1,
    };
    let mut parts: Vec<_> = details.iter().map(|detail| vec![0.0; part_count(detail)]).collect();
    let mut weights = parts.clone();
    let mut sums = Sums {
        heads: vec![vec![Mean::default(); dims.heads]; dims.layers],
        mlps: vec![Mean::default(); dims.layers],
        ..Sums::default()
    };
    // A prompt has up to five rows of each layer, and two of the stream. A detail reads every
    // position's values and weights, or a layer's neurons.
    let width = dims.d_model.max(dims.heads * dims.d_head);
    let of_detail = longest * (width + dims.heads) + dims.d_mlp;
    let prompt_bytes =
        ((5 * dims.layers + 2) * width + details.len() * of_detail) * size_of::<f32>();
    let what = format_args!("attribution on a prompt of {longest} tokens");
    let at_a_time =
        model.how_many_fit_beside_pass(what, prompt_bytes, PROMPTS_AT_A_TIME, longest)?;
    for examples in task.chunks(at_a_time) {
        let runs = examples.iter().map(|example| reading(model, example, details));
        let batch = Batch { model, outputs: model.run_all(runs)?, share: 1.0 / task.len() as f64 };
        // Each prompt's biases and embeddings are summed first, so that the bits do not depend on the batches.
        let mut shared = vec![Shared::default(); examples.len()];
        let readouts = batch.readouts(examples, &mut shared, &mut sums)?;
        for layer in 0..dims.layers {
            batch.add_layer(layer, &batch.readouts_in(layer, &readouts), &mut shared, &mut sums)?;
        }
        for Shared { bias, embed } in shared {
            sums.bias.add(bias);
            sums.embed.add(embed);
        }
        let totals = parts.iter_mut().zip(&mut weights);
        for (&detail, (parts, weights)) in details.iter().zip(totals) {
            let add = |part: usize, weight: f32, effect: f64| {
                parts[part] += f64::from(weight) * effect;
                weights[part] += f64::from(weight) * batch.share;
            };
            match detail {
                Detail::Sources(layer, head) => {
                    batch.split_head(layer, head, &batch.readouts_in(layer, &readouts), add)?
                }
                Detail::Neurons(layer) => {
                    batch.split_mlp(layer, &batch.readouts_in(layer, &readouts), add)?
                }
            }
        }
    }
    if !sums.total.sum.is_finite() {
        return Err(Error::NotFinite("the logit difference".into()));
    }
    Ok(Attribution { details: parts, weights, ..sums.attribution(model, task.len()) })
}

/// A run that reads every term at the last position, and what the details need.
fn reading<'a>(model: &Model, example: &'a Example, details: &[Detail]) -> Run<'a> {
    let tokens = &example.clean;
    let mut sites = vec![Final.at(0), model.stream(0)];
    for layer in 0..model.dims().layers {
        let in_layer = [Z, AttnRaw, MlpRaw, MlpOut, PleOut].map(|kind| kind.at(layer));
        sites.extend(in_layer.into_iter().filter(|&site| model.has_site(site)));
    }
    let mut run = Run::of(example).logits(Logits::None);
    for detail in details {
        match *detail {
            Detail::Sources(layer, _) => {
                let both = [Pattern.at(layer), AttnGate.at(layer)];
                sites.extend(both.into_iter().filter(|&site| model.has_site(site)));
                run = run.read(model.attended(layer, Qkv::Value));
            }
            Detail::Neurons(layer) => {
                let all = [MlpPost, Routing, MlpParts].map(|kind| kind.at(layer));
                sites.extend(all.into_iter().filter(|&site| model.has_site(site)));
            }
        }
    }
    sites.into_iter().fold(run, |run, site| run.read_at(site, tokens.len() - 1..tokens.len()))
}

/// One prompt's figures that several layers add to.
#[derive(Clone, Copy, Default)]
struct Shared {
    bias: f64,
    embed: f64,
}

/// What was read from some prompts.
struct Batch<'m> {
    model: &'m Model,
    outputs: Vec<Output>,
    /// One prompt's weight in the mean over the task.
    share: f64,
}

impl Batch<'_> {
    fn table(&self, prompt: usize, site: Site) -> &Activations {
        self.outputs[prompt].activations(site).expect("`reading` asks for every site that is used")
    }

    /// A site's values at a prompt's last token.
    fn last_row(&self, prompt: usize, site: Site) -> &[f32] {
        self.table(prompt, site).as_slice()
    }

    /// One prompt's share of a mean of dot products.
    fn dot(&self, a: &[f32], b: &[f32]) -> f64 {
        self.share * a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    }

    /// Each prompt's readout. On the way it adds the total, the embedding and the last biases.
    fn readouts(
        &self,
        examples: &[Example],
        shared: &mut [Shared],
        sums: &mut Sums,
    ) -> Result<Matrix> {
        let model = self.model;
        let norm = model.final_norm();
        let mut normed = vec![0.0; model.dims().d_model];
        let mut directions = Matrix::zeros(examples.len(), normed.len());
        let mut mean_logit = MeanLogit::default();
        for (prompt, example) in examples.iter().enumerate() {
            let direction = &mut directions[prompt];
            model.kernels().normalize(norm, self.last_row(prompt, Final.at(0)), &mut normed)?;
            let constant =
                self.share * logit_direction(model, example, &normed, &mut mean_logit, direction)?;
            sums.total.add(self.dot(direction, &normed) + constant);
            shared[prompt].bias += self.dot(direction, norm.bias()) + constant;
        }
        let readouts = self.before_norm(Some(norm), Final.at(0), &directions)?;
        for (prompt, readout) in readouts.iter().enumerate() {
            let embedding = self.last_row(prompt, model.stream(0));
            shared[prompt].embed = self.dot(readout, embedding) * model.carried(..);
        }
        Ok(readouts)
    }

    /// The readouts for what a layer adds, which it and the later ones may go on to scale.
    fn readouts_in(&self, layer: usize, readouts: &Matrix) -> Matrix {
        let (mut readouts, factor) = (readouts.clone(), self.model.carried(layer..) as f32);
        readouts.for_each_row(|_, row| row.iter_mut().for_each(|x| *x *= factor));
        readouts
    }

    /// Takes each prompt's direction back through a norm whose input is the site `input`, with the
    /// norm's scale held.
    fn before_norm(&self, norm: Option<&Norm>, input: Site, directions: &Matrix) -> Result<Matrix> {
        let mut directions = directions.clone();
        let Some(norm) = norm else { return Ok(directions) };
        for (prompt, direction) in directions.rows_mut().into_iter().enumerate() {
            fold(Some(norm), direction);
            let scale = self.model.kernels().scale_of_norm(norm, self.last_row(prompt, input))?;
            direction.iter_mut().for_each(|x| *x *= scale);
        }
        Ok(directions)
    }

    fn add_layer(
        &self,
        layer: usize,
        readouts: &Matrix,
        shared: &mut [Shared],
        sums: &mut Sums,
    ) -> Result<()> {
        let block = self.model.block(layer)?;
        let norm = block.attention().norm_after();
        let output = block.attention().output();
        let of_output = self.before_norm(norm, AttnRaw.at(layer), readouts)?;
        let of_z = self.model.kernels().multiply(&of_output, output.weights().transposed())?;
        for (prompt, readout) in readouts.iter().enumerate() {
            let z = self.last_row(prompt, Z.at(layer));
            let d_head = self.model.dims().of_layer(layer).d_head;
            let heads = z.chunks(d_head).zip(of_z[prompt].chunks(d_head));
            for (effect, (z, of_z)) in sums.heads[layer].iter_mut().zip(heads) {
                effect.add(self.dot(z, of_z));
            }
            if self.model.has_site(PleOut.at(layer)) {
                shared[prompt].embed += self.dot(readout, self.last_row(prompt, PleOut.at(layer)));
            }
            shared[prompt].bias += self.dot(&of_output[prompt], output.bias().unwrap_or_default());
            shared[prompt].bias += self.dot(readout, norm.map(Norm::bias).unwrap_or_default());
            if block.mlp().is_some() {
                sums.mlps[layer].add(self.dot(readout, self.last_row(prompt, MlpOut.at(layer))));
            }
        }
        Ok(())
    }

    /// Calls `add` with each source position, the attention to it, and its value's effect.
    fn split_head(
        &self,
        layer: usize,
        head: usize,
        readouts: &Matrix,
        mut add: impl FnMut(usize, f32, f64),
    ) -> Result<()> {
        let dims = self.model.dims().of_layer(layer);
        let attention = self.model.block(layer)?.attention();
        let w_o = attention.output().weights().slice_inputs(dims.columns(head))?;
        let of_output = self.before_norm(attention.norm_after(), AttnRaw.at(layer), readouts)?;
        let mut of_value = self.model.kernels().multiply(&of_output, w_o.transposed())?;
        for (prompt, readout) in of_value.rows_mut().into_iter().enumerate() {
            if self.model.has_site(AttnGate.at(layer)) {
                let gate = &self.last_row(prompt, AttnGate.at(layer))[dims.columns(head)];
                through_gate(self.model, gate, readout);
            }
            let values = self.table(prompt, self.model.attended(layer, Qkv::Value));
            let weights = &self.last_row(prompt, Pattern.at(layer))[head * values.positions()..];
            for (source, (value, &weight)) in values.rows().zip(weights).enumerate() {
                add(source, weight, self.dot(&value[dims.columns(dims.kv_head(head))], readout));
            }
        }
        Ok(())
    }

    /// Calls `add` with each neuron, its activation and its value's effect, and then with the bias.
    fn split_mlp(
        &self,
        layer: usize,
        readouts: &Matrix,
        mut add: impl FnMut(usize, f32, f64),
    ) -> Result<()> {
        let mlp = self.model.mlp(layer)?;
        let of_output = self.before_norm(mlp.norm_after(), MlpRaw.at(layer), readouts)?;
        let mut effects = mlp.dots_with_values(self.model.kernels(), &of_output)?;
        for (prompt, readout) in readouts.iter().enumerate() {
            if self.model.has_site(MlpParts.at(layer)) {
                let parts = self.last_row(prompt, MlpParts.at(layer));
                mlp.scale_by_parts(self.model.kernels(), parts, &mut effects[prompt])?;
            }
            let activations = self.last_row(prompt, MlpPost.at(layer));
            for (neuron, &activation) in activations.iter().enumerate() {
                add(neuron, activation, self.share * f64::from(effects[prompt][neuron]));
            }
            let mut output_bias =
                self.dot(&of_output[prompt], mlp.output_bias().unwrap_or_default());
            if let Some(biases) = mlp.biases_of_experts() {
                let routing = [self.last_row(prompt, Routing.at(layer))];
                let weighted =
                    self.model.kernels().multiply_rows(routing, biases.weights(), None)?;
                output_bias += self.dot(&of_output[prompt], &weighted[0]);
            }
            let norm_bias = self.dot(readout, mlp.norm_after().map(Norm::bias).unwrap_or_default());
            add(activations.len(), 1.0, output_bias + norm_bias);
        }
        Ok(())
    }
}

/// Sets `direction` to the answers' mean unembedding minus the foils', and returns the same
/// difference of the unembedding's bias. `normed` is the final norm's output.
fn logit_direction(
    model: &Model,
    example: &Example,
    normed: &[f32],
    mean_logit: &mut MeanLogit,
    direction: &mut [f32],
) -> Result<f64> {
    let unembedding = model.unembedding();
    let mut sums = vec![0.0; direction.len()];
    let mut constant = 0.0;
    if example.foils.is_empty() {
        let (mean, mean_bias) = mean_logit.at(model, normed)?;
        sums.iter_mut().zip(&mean[0]).for_each(|(sum, &weight)| *sum -= f64::from(weight));
        constant -= *mean_bias;
    }
    for (group, sign) in [(&example.answers, 1.0), (&example.foils, -1.0)] {
        for token in group.iter().map(|tokens| tokens[0] as usize) {
            let column = unembedding.weights().gather_outputs([token])?;
            let bias = unembedding.bias().map_or(0.0, |bias| bias[token]);
            let factor =
                sign * factor_of_cap(model, model.kernels().inner(&column[0], normed) + bias);
            let share_of = |weight: f32| factor * f64::from(weight) / group.len() as f64;
            sums.iter_mut().zip(&column[0]).for_each(|(sum, &weight)| *sum += share_of(weight));
            constant += share_of(bias);
        }
    }
    direction.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
    Ok(constant)
}

/// The mean of all the logits, as a direction in the final norm's output and a constant.
#[derive(Default)]
struct MeanLogit(Option<(Matrix, f64)>);

impl MeanLogit {
    /// Only under a soft cap does it depend on the norm's output.
    fn at(&mut self, model: &Model, normed: &[f32]) -> Result<&(Matrix, f64)> {
        if let Some(known) = self.0.take().filter(|_| model.logit_cap().is_none()) {
            return Ok(self.0.insert(known));
        }
        let (kernels, unembedding) = (model.kernels(), model.unembedding());
        let mut shares =
            kernels.multiply_rows([normed], unembedding.weights(), unembedding.bias())?;
        let vocab = model.dims().vocab as f64;
        shares[0]
            .iter_mut()
            .for_each(|logit| *logit = (factor_of_cap(model, *logit) / vocab) as f32);
        let constant = unembedding.bias().map_or(0.0, |bias| kernels.inner(&shares[0], bias));
        let direction = kernels.multiply(&shares, unembedding.weights().transposed())?;
        Ok(self.0.insert((direction, constant.into())))
    }
}

/// What the model's soft cap multiplies a logit by.
fn factor_of_cap(model: &Model, logit: f32) -> f64 {
    match model.logit_cap().map(|cap| f64::from(logit) / cap) {
        Some(ratio) if ratio != 0.0 => libm::tanh(ratio) / ratio,
        _ => 1.0,
    }
}

fn check(model: &Model, task: &[Example], details: &[Detail]) -> Result<()> {
    ensure!(!task.is_empty(), "the task has no prompts");
    for detail in details {
        match *detail {
            Detail::Sources(layer, head) => model.check_head(Pattern.at(layer), head)?,
            Detail::Neurons(layer) => model.check_site(MlpPost.at(layer))?,
        }
    }
    for (index, example) in task.iter().enumerate() {
        let name_example = |error| Error::Input(format!("{}: {error}", example.name(index)));
        check_example(model, example).map_err(name_example)?;
    }
    Example::check_alike(task)?;
    model.changes().iter().try_for_each(|target| target.check_reaches(task, |_| 0))
}

fn check_example(model: &Model, example: &Example) -> Result<()> {
    model.check_tokens(&example.clean)?;
    ensure!(!example.answers.is_empty(), "attribution needs an `answer`");
    for tokens in example.answers.iter().chain(&example.foils) {
        ensure!(
            tokens.len() == 1,
            "attribution needs answers and foils of one token, not {tokens:?}"
        );
        model.check_ids(tokens)?;
    }
    Ok(())
}

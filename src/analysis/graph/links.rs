//! The links into some targets, from the engine's backward pass.
//!
//! A target is a seed: the direction that it reads. Under the frozen rule, its gradient where an MLP
//! writes says how much any vector written there adds to the target. So the links are the products
//! of those gradients with what the sources write. A hook takes them as the pass goes by:
//!
//! ```text
//! for each batch of targets, as one tall matrix with a row for each target and earlier position:
//!     for each earlier layer, from the last:
//!         for each position: links += gradients there · what the sources there write
//!         a skip transcoder hands the gradient on to its input
//!         the engine goes back through the frozen attention
//! ```

use std::{collections::BTreeMap, ops::Range};

use super::{
    node::{Feature, Kind, Node},
    prompt::Prompt,
};
use crate::analysis::vectors::SameLength;
use crate::{
    BatchGradient, GradientHook, Model, Objective, Result, Rule, Seed,
    SiteKind::{Embed, Final, Pattern, PleOut},
    analysis::{sae::Active, tokens},
    kernels::Matrix,
};

/// Where the positions have more than one in this many of a layer's neurons among the sources, it is
/// quicker to multiply by all their values than to gather those.
const DENSE: usize = 8;

/// The nodes that write to the stream, numbered: the tokens, and then by layer and by position the
/// features and the error.
pub(super) struct Sources<'a> {
    prompt: &'a Prompt<'a>,
    /// By layer, then position: some or all of the prompt's active features.
    features: &'a [Vec<Active>],
    /// Likewise the number of the first source there. One more entry is the number of them all.
    starts: Vec<usize>,
}

/// A node that reads from the stream.
pub(super) struct Target {
    seed: Seed,
    /// The layers whose features can reach it are those before this one.
    layer: usize,
}

/// The links into a batch of targets, by the number of the first source at a layer and a position.
type Blocks = BTreeMap<usize, Block>;

pub(super) struct Block {
    /// The targets of the batch that are at that position or after it.
    targets: Vec<usize>,
    /// A row for each of those, and a column for each source.
    weights: Matrix,
}

impl<'a> Sources<'a> {
    pub fn new(prompt: &'a Prompt<'a>, features: &'a [Vec<Active>]) -> Self {
        let mut sources = Self { prompt, features, starts: vec![prompt.len()] };
        let mut count = prompt.len();
        for by_position in features {
            for (position, active) in by_position.iter().enumerate() {
                count += active.len() + usize::from(sources.has_error(position));
                sources.starts.push(count);
            }
        }
        sources
    }

    pub fn prompt(&self) -> &Prompt<'a> {
        self.prompt
    }

    fn has_error(&self, position: usize) -> bool {
        !self.prompt.errors.is_empty() && position >= self.prompt.first_position
    }

    pub fn len(&self) -> usize {
        self.before(self.features.len())
    }

    /// The number of sources that come before a layer's.
    fn before(&self, layer: usize) -> usize {
        self.starts[layer.min(self.features.len()) * self.prompt.len()]
    }

    /// The numbers of the features at a layer and a position. An error there has the next.
    pub fn numbers(&self, layer: usize, position: usize) -> Range<usize> {
        let start = self.starts[layer * self.prompt.len() + position];
        start..start + self.features[layer][position].len()
    }

    /// The feature that has a number, unless that is of a token or an error.
    pub fn feature(&self, number: usize) -> Option<Feature> {
        let place = self.starts.partition_point(|&start| start <= number).checked_sub(1)?;
        let layer = place / self.prompt.len();
        let position = place % self.prompt.len();
        let (index, _) = *self.features.get(layer)?[position].get(number - self.starts[place])?;
        Some(Feature { layer, index, position })
    }

    /// The sources in their order, and then the logits.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        let Prompt { basis, trace, .. } = self.prompt;
        let new = |kind, position| Node::new(kind, position, basis.model.dims().layers);
        let tokens = trace.tokens().iter().enumerate();
        let mut nodes: Vec<_> =
            tokens.map(|(position, &id)| new(Kind::Token(id), position)).collect();
        for (layer, by_position) in self.features.iter().enumerate() {
            for (position, active) in by_position.iter().enumerate() {
                for &(index, encoded) in active {
                    let feature = Feature { layer, index, position };
                    nodes.push(Node {
                        activation: self.prompt.activation(feature, encoded),
                        value: basis.value(trace, feature, encoded)?,
                        ..new(Kind::Feature(feature), position)
                    });
                }
                nodes.extend(self.has_error(position).then(|| new(Kind::Error(layer), position)));
            }
        }
        let last = self.prompt.len() - 1;
        for logit in &self.prompt.logits {
            nodes.push(Node {
                activation: logit.probability,
                value: self.prompt.value(logit, &trace.activations(Final.at(0))?[last])?,
                ..new(Kind::Logit(logit.token), last)
            });
        }
        Ok(nodes)
    }

    pub fn feature_target(&self, feature: Feature) -> Result<Target> {
        let seed = self.prompt.basis.seed(&self.prompt.trace, feature)?;
        Ok(Target { seed, layer: feature.layer })
    }

    /// A target for each of the prompt's logits.
    pub fn logit_targets(&self) -> impl DoubleEndedIterator<Item = Result<Target>> {
        let layer = self.features.len();
        let target = move |logit| Ok(Target { seed: self.prompt.seed(logit)?, layer });
        self.prompt.logits.iter().map(target)
    }

    /// Gives `each` the index of every target, in order, and the links into it from the sources
    /// before its layer. A batch goes back from its latest target, so they should be sorted by layer.
    pub fn links_into(
        &self,
        targets: impl Iterator<Item = Result<Target>>,
        mut each: impl FnMut(usize, Vec<f32>),
    ) -> Result<()> {
        /// Seeds are made for this many targets at a time.
        const AT_A_TIME: usize = 1024;
        let Prompt { basis, model, trace, .. } = self.prompt;
        let outputs = basis.layers().map(|layer| basis.output.at(layer));
        let of_tokens = [Embed.at(0)].into_iter().chain(model.sites_of(PleOut));
        let sites: Vec<_> = of_tokens.chain(outputs).collect();
        let rule = Rule::gradient().hold(Pattern).hold(basis.output).hold_norm_scales();
        let at_a_time = model.how_many_fit(8 * model.dims().d_model * size_of::<f32>(), AT_A_TIME);
        let mut targets = targets.peekable();
        let mut done = 0;
        while targets.peek().is_some() {
            let some = targets.by_ref().take(at_a_time).collect::<Result<Vec<_>>>()?;
            let lengths: Vec<_> = some.iter().map(|target| self.before(target.layer)).collect();
            let objectives = some.into_iter().map(|Target { seed, .. }| {
                let earlier = 0..seed.position + 1;
                Objective::new(trace, [seed]).positions(earlier)
            });
            model.backward_hooked(objectives, &sites, rule, self, |batch, blocks| {
                for (target, &length) in lengths[batch.clone()].iter().enumerate() {
                    each(done + batch.start + target, row_of(&blocks, target, length));
                }
                Ok(())
            })?;
            done += lengths.len();
        }
        Ok(())
    }

    /// The links from the sources of one layer and position, as far as they write at the layer `at`.
    /// `gradients` has a row for each target.
    fn links_from(
        &self,
        batch: &BatchGradient,
        gradients: &Matrix,
        [layer, position]: [usize; 2],
        at: usize,
    ) -> Result<Matrix> {
        let Prompt { basis, errors, .. } = self.prompt;
        let kernels = batch.kernels();
        let active = &self.features[layer][position];
        let dots = if active.is_empty() {
            Matrix::zeros(gradients.rows(), 0)
        } else {
            let directions = basis.directions(layer, active.iter().map(|pair| pair.0), at)?;
            kernels.multiply_transposed(gradients, &directions)?
        };
        let activation = |&(index, encoded): &(usize, f32)| {
            self.prompt.activation(Feature { layer, index, position }, encoded)
        };
        let activations: Vec<f32> = active.iter().map(activation).collect();
        let has_error = self.has_error(position);
        Ok(Matrix::from_fn(gradients.rows(), active.len() + usize::from(has_error), |row, out| {
            for ((out, dot), activation) in out.iter_mut().zip(&dots[row]).zip(&activations) {
                *out = activation * dot;
            }
            if has_error && layer == at {
                out[active.len()] = kernels.inner(&gradients[row], &errors[layer][position]);
            }
        }))
    }

    fn at_embedding(&self, blocks: &mut Blocks, batch: &BatchGradient) -> Result<()> {
        let Prompt { model, trace, .. } = self.prompt;
        // With its gate held, what a per-layer embedding adds depends on the token alone.
        let embeddings = match batch.site().kind() {
            PleOut => Matrix::stack(model.dims().d_model, trace.activations(batch.site())?.rows())?,
            _ => tokens::embeddings(model, trace.tokens())?,
        };
        for (position, embedding) in embeddings.iter().enumerate() {
            let (targets, rows): (Vec<_>, Vec<_>) = batch.rows_at(position).unzip();
            let weights = Matrix::from_fn(rows.len(), 1, |row, out| {
                out[0] = batch.kernels().inner(rows[row], embedding);
            });
            match blocks.get_mut(&position) {
                Some(block) => block.weights.add_matrix(&weights)?,
                None => drop(blocks.insert(position, Block { targets, weights })),
            }
        }
        Ok(())
    }

    /// Whether a layer's sources are neurons, and a large part of all that it has.
    fn is_dense(&self, layer: usize) -> bool {
        let count: usize = self.features[layer].iter().map(Vec::len).sum();
        let all = self.prompt.len() * self.prompt.basis.width(layer);
        self.prompt.basis.transcoders.is_none() && count * DENSE > all
    }

    /// Every position has the same neurons, so all the rows share one product.
    fn at_dense_mlp(&self, blocks: &mut Blocks, batch: &BatchGradient, layer: usize) -> Result<()> {
        let model = &self.prompt.model;
        let positions = self.prompt.first_position..self.prompt.len();
        // A target of this layer or an earlier one has no gradient yet.
        let reached_at =
            |position| batch.rows_at(position).filter(|(_, row)| row.iter().any(|&x| x != 0.0));
        let rows: Vec<_> = positions.clone().flat_map(reached_at).map(|(_, row)| row).collect();
        let gradients = Matrix::stack(model.dims().d_model, rows)?;
        let dots = model.mlp(layer)?.dots_with_values(batch.kernels(), &gradients)?;
        let mut first_row = 0;
        for position in positions {
            let targets: Vec<_> = reached_at(position).map(|(target, _)| target).collect();
            let active = &self.features[layer][position];
            let weights = Matrix::from_fn(targets.len(), active.len(), |row, out| {
                let dots = &dots[first_row + row];
                for (out, &(index, activation)) in out.iter_mut().zip(active) {
                    *out = activation * dots[index];
                }
            });
            first_row += targets.len();
            if !active.is_empty() {
                blocks.insert(self.numbers(layer, position).start, Block { targets, weights });
            }
        }
        Ok(())
    }

    fn at_mlp(&self, blocks: &mut Blocks, batch: &mut BatchGradient, at: usize) -> Result<()> {
        let basis = self.prompt.basis;
        for position in self.prompt.first_position..self.prompt.len() {
            let (targets, rows): (Vec<_>, Vec<_>) = batch.rows_at(position).unzip();
            if targets.is_empty() {
                break;
            }
            let gradients = Matrix::stack(basis.model.dims().d_model, rows)?;
            for layer in (0..=at).filter(|&layer| basis.written_layers(layer).contains(&at)) {
                let weights = self.links_from(batch, &gradients, [layer, position], at)?;
                if weights.columns() == 0 {
                    continue;
                }
                let first = self.numbers(layer, position).start;
                match blocks.get_mut(&first) {
                    // A cross-layer feature has written at later layers too.
                    Some(block) => block.weights.add_matrix(&weights)?,
                    None => drop(blocks.insert(first, Block { targets: targets.clone(), weights })),
                }
            }
        }
        if let Some(transcoder) = basis.transcoder(at)
            && let Some(skip) = transcoder.skip()
        {
            let of_input = batch.kernels().multiply(batch.matrix(), skip.weights().transposed())?;
            batch.add_at(transcoder.input(), of_input)?;
        }
        Ok(())
    }
}

/// What the hook takes for one target at a position that has so many sources.
pub(super) fn bytes_per_row(model: &Model, sources: usize, is_any_dense: bool) -> usize {
    let products = if is_any_dense { 2 * model.dims().d_mlp } else { 0 };
    (sources + model.dims().d_model + products) * size_of::<f32>()
}

impl GradientHook for Sources<'_> {
    type State = Blocks;

    fn bytes_per_row(&self) -> usize {
        let at = |position: usize| self.features.iter().map(move |rows| rows[position].len() + 1);
        let most = (0..self.prompt.len()).map(|position| at(position).sum()).max();
        let is_any_dense = (0..self.features.len()).any(|layer| self.is_dense(layer));
        bytes_per_row(&self.prompt.model, most.unwrap_or(0), is_any_dense)
    }

    fn visit(&self, blocks: &mut Blocks, batch: &mut BatchGradient) -> Result<()> {
        match batch.site().layer().filter(|_| batch.site().kind() != PleOut) {
            Some(layer) if self.is_dense(layer) => self.at_dense_mlp(blocks, batch, layer),
            Some(layer) => self.at_mlp(blocks, batch, layer),
            None => self.at_embedding(blocks, batch),
        }
    }
}

/// The links into one target of a batch, from the first `length` sources.
fn row_of(blocks: &Blocks, target: usize, length: usize) -> Vec<f32> {
    let mut links = vec![0.0; length];
    for (&first, block) in blocks.range(..length) {
        if let Ok(row) = block.targets.binary_search(&target) {
            links[first..][..block.weights.columns()].copy_from_slice(&block.weights[row]);
        }
    }
    links
}

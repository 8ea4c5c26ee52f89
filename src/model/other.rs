//! A second model of the same shape, such as a fine-tuned copy or a quantised file: which of its
//! matrices can stand in for this one's, and how its values read here.

use std::collections::HashSet;

use super::{
    block::Block,
    dims::Dims,
    linear::Linear,
    site::{Site, SiteKind},
    transformer::{Model, Parts},
};
use crate::{Result, error::ensure, kernels::Norm};

impl Block {
    /// The number of experts, that of the neurons in the first, and whether their outputs have biases.
    fn mlp_shape(&self) -> Option<(usize, usize, bool)> {
        let (mlp, network) = (self.mlp()?, &self.mlp()?.network);
        Some((
            network.parts().len(),
            network.neurons_of(0).len(),
            mlp.biases_of_experts().is_some(),
        ))
    }
}

impl Parts {
    /// Refuses another model whose layers have other shapes. Its context and vocabulary may differ.
    pub fn check_comparable(&self, other: &Self) -> Result<()> {
        let sizes = |dims: &Dims| {
            let Dims { layers, d_model, heads, kv_heads, d_head, d_mlp, experts, .. } = *dims;
            [
                ("layers", layers),
                ("values in its stream", d_model),
                ("heads", heads),
                ("key-value heads", kv_heads),
                ("values in a head", d_head),
                ("neurons in an MLP", d_mlp),
                ("experts", experts),
            ]
        };
        for ((what, own), (_, theirs)) in sizes(&self.dims).into_iter().zip(sizes(&other.dims)) {
            ensure!(own == theirs, "the other model has {theirs} {what}, and this one has {own}");
        }
        let [own, theirs] = [self, other].map(|parts| parts.dims.each_layer());
        for (layer, (own, theirs)) in own.zip(theirs).enumerate() {
            let take_turns = |dims: &Dims| dims.delta_keys.map(|keys| keys.take_turns);
            ensure!(
                take_turns(&own).zip(take_turns(&theirs)).is_none_or(|(own, theirs)| own == theirs),
                "a GGUF of this model has its DeltaNets' heads in another order than the checkpoint; \
                 compare it with a GGUF in floats"
            );
            ensure!(
                own == Dims { vocab: own.vocab, context: own.context, ..theirs },
                "layer {layer} of the other model has another shape than this one's"
            );
        }
        Ok(())
    }

    /// Refuses a site that no matrix fills, or whose matrix is not like the other model's.
    pub fn check_swap(&self, site: Site, other: &Self) -> Result<()> {
        self.check_comparable(other)?;
        let [own, theirs] = [self, other].map(|parts| &parts.blocks[site.layer]);
        ensure!(
            own.matrices().any(|(_, kind)| kind == site.kind),
            "{site} is not the output of a weight matrix, so it has no weights to swap"
        );
        ensure!(
            own.matrices().eq(theirs.matrices()) && own.mlp_shape() == theirs.mlp_shape(),
            "layer {} of the other model has other matrices than this one's",
            site.layer
        );
        Ok(())
    }

    /// Whether a site has its columns in another order in another model. A GGUF of Llama has the two
    /// dimensions that rotary turns together side by side, and a checkpoint has them half a head apart.
    pub fn orders_differently(&self, other: &Self, site: Site) -> bool {
        use SiteKind::{K, KNormed, Q, QNormed};
        let is_reordered = |parts: &Self| parts.blocks[site.layer].attention.is_reordered;
        matches!(site.kind, Q | K | QNormed | KNormed) && is_reordered(self) != is_reordered(other)
    }

    /// Puts rows of another model's values at a site into this model's order.
    pub fn reorder_from(&self, other: &Self, site: Site, rows: &mut [f32]) {
        if !self.orders_differently(other, site) {
            return;
        }
        let (d_head, is_reordered) =
            (self.dims.d_head, self.blocks[site.layer].attention.is_reordered);
        let mut old = vec![0.0; d_head];
        for head in rows.chunks_mut(d_head) {
            old.copy_from_slice(head);
            for apart in 0..d_head {
                let together = 2 * (apart % (d_head / 2)) + apart / (d_head / 2);
                let (to, from) = if is_reordered { (together, apart) } else { (apart, together) };
                head[to] = old[from];
            }
        }
    }

    /// All that lies outside the layers' matrices.
    fn outside_matrices(&self, context: usize) -> Outside<'_> {
        let mut all = Outside::default();
        let mut settings =
            vec![self.embed_scale, self.logit_cap.unwrap_or(0.0), self.final_norm.epsilon];
        all.linears.push(("embedding", &self.embed));
        all.linears.extend(self.positions.iter().map(|table| ("position embedding", table)));
        all.norms.push(&self.final_norm);
        for block in &self.blocks {
            let (attention, layer) = (&block.attention, block.describe());
            settings.extend([attention.scale, attention.window.min(context) as f64]);
            settings.extend(layer.usual);
            all.linears.extend(layer.linears.iter().filter_map(|&(name, it)| Some((name?, it))));
            all.norms.extend(layer.norms);
            all.numbers.extend(layer.settings.iter().filter_map(|&(it, x)| Some((it.name()?, x))));
        }
        all.linears.push(("unembedding", &self.unembed));
        // The layers share one table of per-layer embeddings, which is compared once.
        let mut seen = HashSet::new();
        all.linears.retain(|&(name, linear)| {
            !name.starts_with("per-layer") || seen.insert(linear.name.clone())
        });
        all.numbers.splice(..0, settings.into_iter().map(|number| ("settings", number)));
        all
    }
}

/// Numbers and weights, each after what it is called.
#[derive(Default)]
struct Outside<'a> {
    numbers: Vec<(&'static str, f64)>,
    linears: Vec<(&'static str, &'a Linear)>,
    norms: Vec<&'a Norm>,
}

impl Model {
    /// Another model, under this one's changes and budget and on its kernels.
    ///
    /// # Errors
    /// If its layers have other shapes. Its context and its vocabulary may differ.
    pub fn with_weights_of(&self, other: &Self) -> Result<Self> {
        self.parts.check_comparable(&other.parts)?;
        Ok(Self { parts: other.parts.clone(), ..self.clone() })
    }

    /// Names what differs in another model outside the layers' [matrices](Block::matrices): other
    /// weights, or the settings. A sweep of the matrices has no cell for these.
    pub fn differs_outside_matrices(&self, other: &Self) -> Vec<&'static str> {
        let context = self.dims().context.min(other.dims().context);
        let [own, theirs] = [self, other].map(|model| model.parts.outside_matrices(context));
        // A GGUF has its settings in `f32`.
        let is_close = |a: f64, b: f64| (a - b).abs() <= 1e-5 * a.abs();
        let same_norm = |a: &Norm, b: &Norm| a.gain == b.gain && a.bias == b.bias;
        let norms =
            [&own, &theirs].map(|all| Vec::from_iter(all.norms.iter().map(|&it| ("norms", it))));
        let mut names = differing([&own.numbers, &theirs.numbers], is_close);
        let in_weights = differing([&own.linears, &theirs.linears], same_weights);
        for name in in_weights.into_iter().chain(differing([&norms[0], &norms[1]], same_norm)) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        // The names come in the order of the pass.
        names.sort_by_key(|&name| name == "unembedding");
        names
    }
}

/// The names under which two lists do not hold the same.
fn differing<T: Copy>(
    lists: [&[(&'static str, T)]; 2],
    is_same: impl Fn(T, T) -> bool,
) -> Vec<&'static str> {
    let mut seen = HashSet::new();
    let names =
        lists.into_iter().flatten().map(|&(name, _)| name).filter(|&name| seen.insert(name));
    let differs = |name: &&str| {
        let [a, b] = lists.map(|list| Vec::from_iter(list.iter().filter(|(own, _)| own == name)));
        a.len() != b.len() || !a.iter().zip(b).all(|(a, b)| is_same(a.1, b.1))
    };
    names.filter(differs).collect()
}

/// Whether two matrices hold the same numbers, however they are stored.
fn same_weights(a: &Linear, b: &Linear) -> bool {
    let sizes = |linear: &Linear| (linear.shape.inputs, linear.shape.outputs);
    let is_same_column = |output| a.weights().column(output).eq(b.weights().column(output));
    sizes(a) == sizes(b) && a.bias == b.bias && (0..a.shape.outputs).all(is_same_column)
}

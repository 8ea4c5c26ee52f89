//! A second model of the same shape, such as a fine-tuned copy or a quantised file: which of its
//! matrices can stand in for this one's, and how its values read here.

use super::{
    block::Block,
    dims::Dims,
    linear::Linear,
    site::{Site, SiteKind},
    transformer::{Model, Parts},
};
use crate::{Result, error::ensure, kernels::Norm};

impl Block {
    /// The number of experts, that of the neurons in each, and whether their outputs have biases.
    fn mlp_shape(&self) -> Option<(usize, usize, bool)> {
        let (mlp, network) = (self.mlp()?, &self.mlp()?.network);
        Some((
            network.parts().len(),
            network.neurons_of(0).len(),
            mlp.biases_of_experts().is_some(),
        ))
    }

    fn norms(&self) -> impl Iterator<Item = &Norm> {
        let attention = &self.attention;
        let of_heads = [&attention.qk_norms, &attention.norms_across_heads].into_iter().flatten();
        let of_mlp = self.mlp.iter().flat_map(|mlp| [&mlp.norm_before, &mlp.norm_after]);
        let around = [&attention.norm_before, &attention.norm_after].into_iter().chain(of_mlp);
        around.flatten().chain(of_heads.flatten())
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

    /// The numbers of a config that change the arithmetic, in some order.
    fn settings(&self, context: usize) -> Vec<f64> {
        let mut all =
            vec![self.embed_scale, self.logit_cap.unwrap_or(0.0), self.final_norm.epsilon];
        for Block { attention, mlp, parallel } in &self.blocks {
            let window = attention.window.min(context) as f64;
            all.extend([
                f64::from(*parallel),
                attention.scale,
                attention.score_cap.unwrap_or(0.0),
                window,
            ]);
            all.extend(mlp.iter().map(|mlp| f64::from(mlp.activation as u8)));
            all.extend(mlp.iter().filter_map(|mlp| Some(mlp.network.router()?.chosen as f64)));
            if let Some(rotation) = &attention.rotation {
                all.extend(
                    rotation.rope.frequencies().into_iter().chain([rotation.rope.amplitude]),
                );
            }
        }
        all
    }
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
        fn all_same<'a, T: 'a, I: IntoIterator<Item = &'a T>>(
            [a, b]: [&'a Parts; 2],
            of: impl Fn(&'a Parts) -> I,
            is_same: impl Fn(&T, &T) -> bool,
        ) -> bool {
            let [a, b] = [a, b].map(|parts| Vec::from_iter(of(parts)));
            a.len() == b.len() && a.into_iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        fn routers(parts: &Parts) -> impl Iterator<Item = &Linear> {
            parts.blocks.iter().filter_map(|block| Some(&block.mlp()?.network.router()?.logits))
        }
        fn norms(parts: &Parts) -> impl Iterator<Item = &Norm> {
            parts.blocks.iter().flat_map(Block::norms).chain([&parts.final_norm])
        }
        let both = [&*self.parts, &*other.parts];
        let same_norm = |a: &Norm, b: &Norm| a.gain == b.gain && a.bias == b.bias;
        let same_sinks = |a: &Block, b: &Block| a.attention.sinks == b.attention.sinks;
        // A GGUF has its settings in `f32`.
        let context = self.dims().context.min(other.dims().context);
        let [own, theirs] = both.map(|parts| parts.settings(context));
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-5 * a.abs();
        let same = [
            ("settings", own.len() == theirs.len() && own.iter().zip(&theirs).all(is_close)),
            ("embedding", all_same(both, |parts| [&parts.embed], same_weights)),
            ("position embedding", all_same(both, |parts| &parts.positions, same_weights)),
            ("norms", all_same(both, norms, same_norm)),
            ("sinks", all_same(both, |parts| &parts.blocks, same_sinks)),
            ("routers", all_same(both, routers, same_weights)),
            ("unembedding", all_same(both, |parts| [&parts.unembed], same_weights)),
        ];
        same.into_iter().filter(|(_, is_same)| !is_same).map(|(name, _)| name).collect()
    }
}

/// Whether two matrices hold the same numbers, however they are stored.
fn same_weights(a: &Linear, b: &Linear) -> bool {
    let sizes = |linear: &Linear| (linear.shape.inputs, linear.shape.outputs);
    let is_same_column = |output| a.weights().column(output).eq(b.weights().column(output));
    sizes(a) == sizes(b) && a.bias == b.bias && (0..a.shape.outputs).all(is_same_column)
}

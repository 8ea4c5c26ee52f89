//! A hash of what a model computes, for caches and for files that belong to one model.

use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{Model, Positions};

impl Model {
    /// Changes with any weight or setting. Stored files hold it, so its recipe must not change.
    pub(crate) fn fingerprint(&self) -> u128 {
        let (parts, dims) = (&*self.parts, self.dims());
        let (mut linears, mut norms) =
            (vec![&parts.embed, &parts.unembed], vec![&parts.final_norm]);
        let mut numbers = vec![dims.heads as f64, dims.d_head as f64, f64::from(parts.parallel)];
        numbers.push(f64::from(parts.activation as u8));
        match &parts.positions {
            Positions::Learned(table) => linears.push(table),
            Positions::Rotary(rope, _) => numbers.extend(rope.frequencies()),
        }
        for block in &parts.blocks {
            let own = [&block.attn_out, &block.mlp_in, &block.mlp_out];
            linears.extend(block.qkv.iter().chain(own).chain(&block.mlp_linear));
            norms.extend(
                [&block.attn_norm, &block.mlp_norm]
                    .into_iter()
                    .chain(block.qk_norms.iter().flatten()),
            );
            numbers.push(block.window.min(dims.context) as f64);
        }
        numbers.extend(norms.iter().map(|norm| norm.epsilon));
        let weights: Vec<u128> =
            linears.par_iter().map(|linear| xxh3_128(linear.bytes.get())).collect();
        let mut hash = Xxh3::new();
        hash.update(bytemuck::cast_slice(&weights));
        hash.update(bytemuck::cast_slice(&numbers));
        let biases = linears.iter().filter_map(|linear| linear.bias.as_ref());
        for vector in biases.chain(norms.iter().flat_map(|norm| [&norm.gain, &norm.bias])) {
            hash.update(bytemuck::cast_slice(vector));
        }
        hash.digest128()
    }
}

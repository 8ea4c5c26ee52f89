//! A hash of what a model computes, for caches and for files that belong to one model.

use std::collections::HashMap;

use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{block::Block, description::Setting, dims::Dims, linear::Linear, transformer::Model};
use crate::kernels::Norm;

/// What is hashed, each list in its order.
#[derive(Default)]
struct Recipe<'a> {
    linears: Vec<&'a Linear>,
    norms: Vec<&'a Norm>,
    settings: Vec<f64>,
}

impl Model {
    /// A hash that changes with any weight or setting, and is the same in every release.
    // Stored files hold it, so the recipe must not change for a model that a release could load.
    // A setting that came later joins it only where it differs from what those models have.
    pub fn fingerprint(&self) -> u128 {
        let parts = &*self.parts;
        let dims = self.dims();
        let mut recipe = Recipe::default();
        recipe.linears.extend([&parts.embed, &parts.unembed]);
        recipe.linears.extend(&parts.positions);
        recipe.norms.push(&parts.final_norm);
        recipe.settings.extend([dims.heads as f64, dims.d_head as f64]);
        let first_layer =
            parts.blocks.first().map(|block| block.describe().usual).unwrap_or_default();
        recipe.settings.extend(&first_layer);
        for block in &parts.blocks {
            recipe.add_layer(block, dims, &first_layer);
        }
        recipe
            .add_later(Setting::EmbedScale, Some(parts.embed_scale).filter(|&scale| scale != 1.0));
        recipe.add_later(Setting::LogitCap, parts.logit_cap);
        // Learned positions used to come only with LayerNorm.
        let rms_norms = recipe.norms.iter().filter(|norm| !norm.centred).count();
        let is_new = parts.positions.is_some() && rms_norms > 0;
        recipe.add_later(Setting::RmsNorms, is_new.then_some(rms_norms as f64));
        recipe.hash()
    }
}

impl<'a> Recipe<'a> {
    fn add_layer(&mut self, block: &'a Block, dims: &Dims, first_layer: &[f64]) {
        let (attention, layer) = (&block.attention, block.describe());
        self.linears.extend(layer.linears.iter().map(|&(_, linear)| linear));
        self.norms.extend(layer.norms);
        self.settings.push(attention.window.min(dims.context) as f64);
        if layer.usual != first_layer {
            self.settings.extend(layer.usual);
        }
        if attention.scale != 1.0 / (dims.d_head as f64).sqrt() {
            self.settings.push(attention.scale);
        }
        layer.settings.into_iter().for_each(|(which, value)| self.add_later(which, Some(value)));
    }

    /// Adds a setting, if the model has it, after a negative number that says which it is.
    fn add_later(&mut self, setting: Setting, value: Option<f64>) {
        if let Some(value) = value {
            self.settings.extend([-1.0 - f64::from(setting as u8), value]);
        }
    }

    fn hash(mut self) -> u128 {
        self.settings.extend(self.norms.iter().map(|norm| norm.epsilon));
        // Tied embeddings and the thirds of a fused projection share a tensor, which is read once.
        let place =
            |linear: &Linear| (linear.bytes.get().as_ptr().addr(), linear.bytes.range.len());
        let tensors: HashMap<_, _> =
            self.linears.iter().map(|&linear| (place(linear), linear)).collect();
        let hash_of = |linear: &Linear| *linear.hash.get_or_init(|| xxh3_128(linear.bytes.get()));
        let hashes: HashMap<_, _> =
            tensors.into_par_iter().map(|(place, linear)| (place, hash_of(linear))).collect();
        let weights: Vec<u128> = self.linears.iter().map(|linear| hashes[&place(linear)]).collect();
        let mut hash = Xxh3::new();
        hash.update(bytemuck::cast_slice(&weights));
        hash.update(bytemuck::cast_slice(&self.settings));
        for bias in self.linears.iter().filter_map(|linear| linear.bias()) {
            hash.update(bytemuck::cast_slice(bias));
        }
        for (index, linear) in (0u64..).zip(&self.linears) {
            linear.scales.iter().for_each(|scales| hash.update(scales.get()));
            if let Some(update) = &linear.update {
                hash.update(&index.to_le_bytes());
                hash.update(bytemuck::cast_slice(&update.of_inputs));
                hash.update(bytemuck::cast_slice(&update.of_outputs));
            }
        }
        for norm in &self.norms {
            hash.update(bytemuck::cast_slice(&norm.gain));
            hash.update(bytemuck::cast_slice(&norm.bias));
        }
        hash.digest128()
    }
}

//! The forward pass. There is only this one: a full pass is the case in which every row is dirty.
//!
//! Each step fills the [`Sheet`] of one site. It computes the rows whose inputs are dirty and that
//! the [`Plan`] needs, applies the interventions at that site, and copies out what is read.

use super::{
    Activations, Work,
    pass::Pass,
    plan::Plan,
    rewire::Rewire,
    sheet::{Sheet, Sheets},
};
use crate::{
    Model,
    SiteKind::*,
    kernels::{Epilogue, Kernels, Matrix},
    model::{Block, Positions},
};

/// Returns, for each run of the plan, a table for each of its reads, and the work that it took.
pub(super) fn forward(
    model: &Model,
    kernels: &Kernels,
    plan: &Plan,
    sheets: &mut Sheets,
) -> (Vec<Vec<Activations>>, Vec<Work>) {
    let Sheets { stream, normed, qkv, z, term, mid, neurons, gate, due, pattern } = sheets;
    let (parts, mut pass) = (&*model.parts, Pass::new(model, kernels, plan));
    // Only there if a run patches edges.
    let mut edges = Rewire::new(model, plan);

    pass.look_up(Embed.at(0), &parts.embed, term); // [d_model]
    if let Positions::Learned(table) = &parts.positions {
        pass.look_up(PosEmbed.at(0), table, mid);
        pass.add(ResidPre.at(0), (term, Some(mid)), stream);
    } else {
        pass.add(ResidPre.at(0), (term, None), stream);
    }
    edges.iter_mut().for_each(|edges| edges.note(plan, stream));

    for (layer, block) in parts.blocks.iter().enumerate() {
        let sites = [Q, K, V].map(|kind| kind.at(layer));
        let projected =
            |slot| stream.dirty[slot] && sites.iter().any(|&site| plan.computes(site, slot));
        pass.normalize(&block.attn_norm, stream, projected, normed);
        pass.project(sites, block.qkv.each_ref(), normed, qkv, |pass, qkv| {
            edges.iter().for_each(|edges| edges.heads(pass, layer, block, stream, qkv));
        }); // [heads · d_head] each
        pass.attend(layer, block, qkv, z, due, pattern); // [heads · d_head]
        edges.iter_mut().for_each(|edges| edges.note_heads(&pass, block, z));
        pass.write(AttnOut.at(layer), &block.attn_out, z, term); // [d_model]
        pass.add(ResidMid.at(layer), (stream, Some(term)), mid);

        let input = if parts.parallel { &*stream } else { &*mid };
        let input = edges.as_mut().map_or(input, |edges| edges.stream(&pass, layer, input));
        let (pre, post) = (MlpPre.at(layer), MlpPost.at(layer));
        let fed = |slot| {
            (input.dirty[slot] && plan.computes(pre, slot))
                || plan.forces(pre, slot)
                || plan.forces(post, slot)
        };
        pass.normalize(&block.mlp_norm, input, fed, normed);
        fire(&mut pass, layer, block, normed, gate, neurons); // [d_mlp]
        // Neurons that were recomputed only to be read change nothing.
        for &slot in &neurons.slots {
            neurons.dirty[slot] &=
                input.dirty[slot] || plan.is_edited(pre, slot) || plan.is_edited(post, slot);
        }
        pass.write(MlpOut.at(layer), &block.mlp_out, neurons, term); // [d_model]
        edges.iter_mut().for_each(|edges| edges.note(plan, term));
        pass.add(ResidPre.at(layer + 1), (mid, Some(term)), stream);
        pass.end_layer();
    }
    if let Some(edges) = &mut edges {
        let last = edges.stream(&pass, parts.dims.layers, stream);
        pass.read(last.site, |run, position, out| {
            out.copy_from_slice(last.at(plan, run, position))
        });
    }
    pass.finish()
}

/// The MLP's neurons, for every row of `normed`.
fn fire(
    pass: &mut Pass,
    layer: usize,
    block: &Block,
    normed: &Sheet,
    gate: &mut Matrix,
    neurons: &mut Sheet,
) {
    let (plan, kernels, activation) = (pass.plan, pass.kernels, pass.model.parts.activation);
    let pre = MlpPre.at(layer);
    // Unless someone looks at its input, the activation function is part of the product.
    let fused = !plan.any_edit(pre) && !plan.any_read(pre);
    neurons.select(plan, pre, plan.dims.d_mlp, |slot| normed.dirty[slot]);
    pass.product(
        &block.mlp_in,
        normed,
        Epilogue { activation: fused.then_some(activation), ..Epilogue::default() },
        neurons,
    );
    if !fused {
        pass.settle(neurons);
        neurons.values.for_each_row(|_, row| kernels.activate(activation, row));
    }
    if block.mlp_linear.is_some() {
        std::mem::swap(gate, &mut neurons.values);
    }
    // The same rows under a new name: the values stay.
    neurons.select(plan, MlpPost.at(layer), plan.dims.d_mlp, |slot| normed.dirty[slot]);
    if let Some(linear) = &block.mlp_linear {
        pass.product(linear, normed, Epilogue { gate: Some(gate), ..Epilogue::default() }, neurons);
    }
    pass.count(neurons);
    pass.settle(neurons);
}

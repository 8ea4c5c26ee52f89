//! The memory for a whole graph, which is asked for once, before the work.
//!
//! A graph with fewer nodes has other figures, so the budget never decides their number. Each step
//! counts here with the least that it can work in, and takes more only if more is free.

use super::{
    basis::Basis,
    links,
    node::Link,
    prompt::{self, ACTIVE_BYTES},
    scaling,
    settings::{CONTEXTS, Settings},
};
use crate::{Error, Keep, Result, Run, analysis::tokens};

/// How many of a transcoder's features are active is known only after a pass. That pass may take so
/// much under any budget, so that a refusal can name what this prompt needs and not what any might.
const COUNTING_BYTES: usize = 256 << 20;
/// What a page or a file takes for a node, and a page for each of a feature's contexts.
const NODE_BYTES: usize = 4 << 10;
const CONTEXT_BYTES: usize = 4 << 10;
const VALUE_BYTES: usize = size_of::<f32>();

/// The most memory for the links among so many nodes, of whose pairs up to half have a weight. The
/// nodes that hold a share of the influence are at most that share of all, and only they keep links.
pub(super) fn of_links(nodes: usize, settings: &Settings) -> usize {
    let kept_links = settings.node_threshold.powi(2) * size_of::<Link>() as f64;
    ((nodes as f64).powi(2) / 2.0 * (VALUE_BYTES as f64 + kept_links)) as usize
}

/// Refuses a graph that does not fit the budget, and names one that it fits.
pub(super) fn check(basis: &Basis, tokens: &[u32], settings: &Settings) -> Result<()> {
    let model = &basis.model;
    let all = basis.layers().map(|layer| basis.width(layer)).sum();
    let mut active = vec![all; tokens.len() - settings.first_position_in(basis, tokens)];
    let needed = |active: &[usize]| needed(basis, tokens.len(), active, settings);
    if basis.transcoders.is_some() && !model.has_room_for(needed(&active)) {
        let roomy = model.with_memory(model.free_memory().max(COUNTING_BYTES));
        match count_active(&Basis { model: roomy, ..basis.clone() }, tokens, settings) {
            Ok(counts) => active = counts[tokens.len() - active.len()..].to_vec(),
            // The budget for every feature being active will do, though it may be generous.
            Err(Error::Memory { .. }) => {}
            Err(other) => return Err(other),
        }
    }
    let features = settings.features_among(basis, active.iter().sum());
    let what = format_args!(
        "a graph of up to {features} features (--max-features) on {} tokens",
        tokens.len()
    );
    model.check_memory(what, needed(&active))
}

/// The number of active features at each position, over all layers.
fn count_active(basis: &Basis, tokens: &[u32], settings: &Settings) -> Result<Vec<usize>> {
    let model = scaling::under_scaled(basis, tokens, &settings.scaled)?;
    let keep = Keep::only(basis.layers().flat_map(|layer| basis.sites(layer)));
    let trace = model.record(Run::new(tokens), &keep)?;
    let mut counts = vec![0; tokens.len()];
    for layer in basis.layers() {
        for (count, active) in counts.iter_mut().zip(basis.encode(&trace, layer)?) {
            *count += active.len();
        }
    }
    Ok(counts)
}

/// For a prompt of `len` tokens, given the number of active features at each position that has any.
fn needed(basis: &Basis, len: usize, active: &[usize], settings: &Settings) -> usize {
    let model = &basis.model;
    let (dims, layers) = (model.dims(), basis.layers().len());
    let errors = if basis.transcoders.is_some() { layers * len } else { 0 };
    let all_active: usize = active.iter().sum();
    let features = settings.features_among(basis, all_active);
    let logits =
        if settings.logits.is_empty() { settings.max_logits } else { settings.logits.len() };
    let nodes = len + errors + features + logits.min(dims.vocab);

    let trace = prompt::keep(basis).and_for_gradients().bytes(model, len);
    let of_prompt = trace + all_active * ACTIVE_BYTES + errors * dims.d_model * VALUE_BYTES;
    let fullest = active.iter().max().unwrap_or(&0) + layers;
    let hook = len * links::bytes_per_row(model, fullest, basis.transcoders.is_none());
    // The backward pass gives its batches up to a third of what is free, and needs its least beside them.
    let backward = model.memory_for_gradients(len) * 3 / 2 + hook;
    let building = of_prompt + backward.max(encoding(basis, len));

    // The prompt's trace has gone by the time that the graph is shown.
    let showing = nodes * NODE_BYTES
        + model.memory_for_pass(1)
        + settings.corpus_len.map_or(0, |len| finding_contexts(basis, len, features));
    of_links(nodes, settings) + building.max(showing)
}

/// For the values of all of a layer's features, at as many positions as are encoded together.
fn encoding(basis: &Basis, len: usize) -> usize {
    let widest = basis.layers().map(|layer| basis.width(layer)).max().unwrap_or(0);
    len.min(tokens::BLOCK) * widest * VALUE_BYTES
}

fn finding_contexts(basis: &Basis, len: usize, features: usize) -> usize {
    let model = &basis.model;
    let read = Keep::only(basis.layers().filter_map(|layer| basis.sites(layer).pop()));
    let contexts = features * CONTEXTS * CONTEXT_BYTES;
    model.memory_for_pass(len) + read.bytes(model, len) + encoding(basis, len) + contexts
}

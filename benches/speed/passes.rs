//! Plain passes: prompts, and the steps of generation.

use std::ops::Range;

use residuum::{
    Model, Sequence,
    weights::{Linear, Qkv},
};

use crate::{
    group::{Group, Work},
    setup::{Lazy, is_named, prompt, smaller_pools, timed},
};

/// The work of running some positions of so many sequences, for the logits of the last. In the last
/// layer, the others need only their keys and values. Experts, gates and recurrences are not counted.
fn work_of(model: &Model, sequences: usize, positions: Range<usize>) -> Work {
    let size = |linear: &Linear| linear.weights().input_count() * linear.weights().output_count();
    let bytes_of = |linear: &Linear| linear.weights().dtype().bytes_for(&[size(linear)]).unwrap();
    let unembedding = model.unembedding();
    let mut multiplications = size(unembedding);
    let mut bytes = bytes_of(unembedding);
    for (layer, block) in model.blocks().iter().enumerate() {
        let (attention, dims) = (block.attention(), model.dims().of_layer(layer));
        let first = if layer + 1 == dims.layers { positions.end - 1 } else { positions.start };
        let mlp = block.mlp().into_iter().flat_map(|mlp| [mlp.input(), mlp.linear(), mlp.output()]);
        let others = [attention.projection(Qkv::Query), attention.output()].into_iter();
        let others = others.chain(mlp.flatten()).map(|linear| (linear, positions.end - first));
        let cached = [Qkv::Key, Qkv::Value].map(|own| (attention.projection(own), positions.len()));
        for (linear, rows) in others.chain(cached) {
            multiplications += rows * size(linear);
            bytes += bytes_of(linear);
        }
        if attention.is_recurrent() {
            continue;
        }
        let visible = |position: usize| attention.window().unwrap_or(usize::MAX).min(position + 1);
        let keys: usize = (first..positions.end).map(visible).sum();
        multiplications += 2 * keys * dims.heads * dims.d_head;
        let earlier_keys = visible(positions.start) - 1;
        bytes += sequences * earlier_keys * 2 * dims.kv_heads * dims.d_head * size_of::<f32>();
    }
    let flop = Some((2 * sequences * multiplications) as f64);
    Work { flop, bytes: Some(bytes as f64), ..Work::of(sequences * positions.len(), "tokens") }
}

/// Some new sequences, after a prompt of their own each.
fn started(model: &Model, count: usize, len: usize) -> Vec<Sequence<'static>> {
    let prompts: Vec<_> = (0..count as u64).map(|seed| prompt(model, len, seed)).collect();
    let mut sequences = vec![model.sequence(); count];
    model.step(&mut sequences, &Vec::from_iter(prompts.iter().map(Vec::as_slice)), &[]).unwrap();
    sequences
}

fn prompts(model: &Lazy, count: usize, len: usize) -> (Work, impl FnMut() + Send) {
    let mut copies = model.0.iter().cycle();
    (work_of(model, count, 0..len), move || drop(started(copies.next().unwrap(), count, len)))
}

/// One more token for each sequence, which is then cut off again. A cut makes a DeltaNet compute its
/// state anew, so a model that has one goes on for a while first.
fn step(model: &Lazy, count: usize, len: usize) -> (Work, impl FnMut() + Send) {
    let mut copies: Vec<_> = model.0.iter().map(|own| (own, started(own, count, len))).collect();
    let is_recurrent = model.blocks().iter().any(|block| block.attention().is_recurrent());
    let longest = if is_recurrent { len + 200 } else { len };
    (work_of(model, count, len..len + 1), move || {
        copies.rotate_left(1);
        let (model, sequences) = &mut copies[0];
        model.step(sequences, &vec![&[7][..]; count], &[]).unwrap();
        let too_long = sequences.iter_mut().filter(|sequence| sequence.tokens().len() > longest);
        too_long.for_each(|sequence| sequence.truncate(len));
    })
}

/// A full pass with the last position's logits.
pub fn forward(group: &mut Group, model: &Lazy) {
    for len in [14, 128, 1024] {
        group.time(len, || {
            let (tokens, mut copies) = (prompt(model, len, 0), model.0.iter().cycle());
            (work_of(model, 1, 0..len), move || copies.next().unwrap().logits(&tokens).unwrap())
        });
    }
}

/// One token, with 30 before it.
pub fn generate(group: &mut Group, model: &Lazy) {
    group.time("token", || step(model, 1, 30));
}

/// Prompts and steps, by the number of sequences and their length.
pub fn sequences(group: &mut Group, model: &Lazy) {
    let longer =
        [(64, 40), (1, 512), (1, 8000)].into_iter().filter(|_| timed() && is_named("llama"));
    for (count, len) in [(1, 128), (1, 2000), (20, 40)].into_iter().chain(longer) {
        group.time(format!("prompts/{count}x{len}"), || prompts(model, count, len));
        group.time(format!("step/{count}x{len}"), || step(model, count, len));
    }
}

/// Those of `sequences`, on fewer threads.
pub fn by_threads(group: &mut Group, model: &Lazy) {
    for pool in smaller_pools() {
        let (pool, threads) = (&pool, pool.current_num_threads());
        group.time(format!("prompts/1x128/{threads}"), || {
            let (work, mut call) = prompts(model, 1, 128);
            (work, move || pool.install(&mut call))
        });
        for (count, len) in [(1, 128), (20, 40)] {
            group.time(format!("step/{count}x{len}/{threads}"), || {
                let (work, mut call) = step(model, count, len);
                (work, move || pool.install(&mut call))
            });
        }
    }
}

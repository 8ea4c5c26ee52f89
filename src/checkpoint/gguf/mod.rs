//! A model from a GGUF file.
//!
//! Its settings and its tensors' names are put into the words of a Hugging Face checkpoint, so that
//! the same code builds each family from either.

pub(super) mod files;
mod names;
mod settings;
mod unlike_layers;

use super::{family, formats::gguf::Gguf, tensors::Origin};
use crate::{
    Result,
    model::{Parts, Rope, Rotation},
};

pub(super) fn build(mut gguf: Gguf) -> Result<Parts> {
    let (architecture, config) = settings::translate(&mut gguf)?;
    let tensors = names::translate(gguf.tensors, architecture, &config)?;
    let mut parts = family::build(&config, &Origin::Gguf(gguf.path, tensors))?;
    if matches!(architecture, "llama" | "smollm3") {
        // The rows of Q and K are stored so that rotary turns neighbours. They stay in the map, so
        // a head's dimensions are in that order here too.
        parts.blocks.iter_mut().for_each(|block| block.attention.is_reordered = true);
        let mut shared = None;
        for rotation in parts.blocks.iter_mut().flat_map(|block| &mut block.attention.rotation) {
            let turning_neighbours =
                || Rotation::new(Rope { interleaved: true, ..rotation.rope.clone() }, &parts.dims);
            *rotation = shared.get_or_insert_with(turning_neighbours).clone();
        }
    }
    Ok(parts)
}

//! The native part of residuum's Python package. It converts, and the library computes.
//!
//! Every method goes through `methods.rs`, which knows none by name. The other files are what only
//! Python has: arrays, hooks and traces.
//!
//! Nothing here is public in Python. `residuum/` gives the calls their names, shapes and docstrings,
//! and `residuum/_native.pyi` lists what this module exports. `job.rs` says how a call runs.

mod changes;
mod errors;
mod gradients;
mod hooks;
mod job;
mod methods;
mod model;
mod options;
mod outcome;
mod passes;
mod pools;
mod products;
mod tables;
mod tokens;
mod weights;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        changes::{change, under},
        errors::InputError,
        gradients::{backward, gradients},
        methods::{Held, call, commands},
        model::{Handle, as_other, check_site, config, load, memory, sites},
        outcome::{Found, heat_map, save_snapshot},
        passes::{Recorded, generate, run, trace, trace_bytes, unembed},
        pools::{get_num_threads, set_num_threads},
        products::{
            HeldProbe, HeldSae, load_sae, save_checkpoint, save_graph, with_edit, with_neuron,
        },
        tokens::{decode, encode, encode_chats, encode_continuation, prompt_warnings, token_texts},
        weights::{bias, carried, folded, head_width, matrix, norm},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::pools::take_logged_warnings();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}

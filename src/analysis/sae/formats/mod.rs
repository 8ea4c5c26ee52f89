//! What a folder says of the autoencoder or transcoder in it, whichever library saved it.
//!
//! Each library's reader accounts for every key of its files, and none reads any weights.

mod gemma_scope;
mod saelens;
mod sparsify;

use std::path::PathBuf;

use super::{coder::Normalization, hooks::Hook, location::Location, origin::Origin};
use crate::{Result, config::Config};

/// A folder that has one of these files holds one dictionary.
pub(super) const MARKS: [&str; 3] = ["cfg.json", "params.npz", "params.safetensors"];

/// The end of the message for a key that no reader knows.
pub(super) const UNKNOWN_KEY: &str = "this key is not known here, and may change the figures. If it \
    does not, remove it from a copy of the file";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Library {
    SaeLens,
    Sparsify,
    GemmaScope,
    GemmaScope2,
}

pub(super) enum Role {
    Autoencoder,
    /// With the place whose values it predicts.
    Transcoder(Hook),
    /// Nothing says, and the two would have the same files.
    Either,
}

/// Which features are active.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activation {
    Relu,
    TopK(usize),
    JumpRelu,
    Gated,
}

pub(super) struct Description {
    pub library: Library,
    pub role: Role,
    /// What it reads, if anything says.
    pub input: Option<Hook>,
    pub activation: Activation,
    /// The width of a row and the number of features, each if it is stated.
    pub sizes: [Option<usize>; 2],
    /// Whether a matrix takes the input straight to the output, if that is stated.
    pub has_skip: Option<bool>,
    /// Whether the decoder's bias is subtracted from the input.
    pub subtracts: bool,
    /// Whether a feature counts in lengths of its direction.
    pub rescales: bool,
    pub normalization: Normalization,
    /// Whether all rows were multiplied in training by one factor, which no file holds.
    pub lacks_factor: bool,
    pub origin: Origin,
    /// The settings that all this is from, for messages.
    pub config: Config,
}

impl Description {
    /// Reads a folder, which must have one of the [`MARKS`].
    pub fn read(location: &Location) -> Result<Self> {
        let (which, path) = location.find(&MARKS)?;
        let description = match which {
            0 => {
                let config = Config::read(path)?;
                // Every release of SAELens writes `d_sae`, and none of sparsify does.
                match config.has("k") && !config.has("d_sae") && !config.has("architecture") {
                    true => sparsify::read(location, config)?,
                    false => saelens::read(&config)?,
                }
            }
            _ => gemma_scope::read(location, &path)?,
        };
        description.config.finish(UNKNOWN_KEY)?;
        Ok(description)
    }

    /// An autoencoder with none of the options.
    fn plain(library: Library, activation: Activation, config: Config) -> Self {
        Self {
            library,
            role: Role::Autoencoder,
            input: None,
            activation,
            sizes: [None; 2],
            has_skip: None,
            subtracts: false,
            rescales: false,
            normalization: Normalization::None,
            lacks_factor: false,
            origin: Origin::default(),
            config,
        }
    }

    /// The file of its weights, downloaded if need be.
    pub fn weights(&self, location: &Location) -> Result<PathBuf> {
        let name = match self.library {
            Library::SaeLens => "sae_weights.safetensors",
            Library::Sparsify => "sae.safetensors",
            Library::GemmaScope => "params.npz",
            Library::GemmaScope2 => "params.safetensors",
        };
        Ok(location.find(&[name])?.1)
    }
}

/// A whole number above 0, if it is stated.
fn size_if_any(config: &Config, key: &str) -> Result<Option<usize>> {
    config.get(&[key])?.map(|_| config.size(&[key], None, usize::MAX)).transpose()
}

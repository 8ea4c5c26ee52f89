//! The names that other libraries give to sites: TransformerLens's hooks, and transformers' modules.

use std::path::{Path, PathBuf};

use crate::{Error, Model, Result, Site, SiteKind, config::Config};

/// A name from a file. It is kept with its source, so that it can be refused by name if it turns out
/// to be needed and not to fit.
#[derive(Clone, Debug)]
pub(super) struct Hook {
    path: PathBuf,
    key: &'static str,
    name: String,
    /// A module's output is taken to lie before a norm, until [`in_model`] finds that there is none.
    pub site: Option<Site>,
}

impl Hook {
    pub fn new(path: &Path, key: &'static str, name: &str) -> Self {
        let site = name.parse().ok().or_else(|| other_site(name));
        Self { path: path.into(), key, name: name.into(), site }
    }

    /// A hook's name within a block.
    pub fn in_layer(path: &Path, key: &'static str, name: &str, layer: usize) -> Self {
        Self { name: name.into(), ..Self::new(path, key, &format!("blocks.{layer}.{name}")) }
    }

    /// A site that a format implies.
    pub fn at(site: Site) -> Self {
        Self::new(Path::new(""), "the site", &site.to_string())
    }

    /// The name under the first of some keys that has one. It overrules the others.
    pub fn first_of(config: &Config, keys: &[&'static str]) -> Result<Option<Self>> {
        let mut first = None;
        for key in keys.iter().rev() {
            let name = config.text_if_any(&[key])?;
            first = name.map(|name| Self::new(config.path(), key, name)).or(first);
        }
        Ok(first)
    }

    /// What the module of this name is given.
    pub fn input_of_module(&self) -> Self {
        Self { site: other_site(&format!("{}.input", self.name)), ..self.clone() }
    }

    pub fn refuse(&self, supported: &str) -> Error {
        Error::unsupported(&self.path, self.key, format_args!("{:?}", self.name), supported)
    }
}

/// The site itself, unless it lies before a norm that the model lacks.
pub(super) fn in_model(site: Site, model: &Model) -> Site {
    let layer = site.layer().unwrap_or(0);
    match site.kind() {
        SiteKind::AttnRaw if !model.has_site(site) => SiteKind::AttnOut.at(layer),
        SiteKind::MlpRaw if !model.has_site(site) => SiteKind::MlpOut.at(layer),
        _ => site,
    }
}

/// The site of a name such as `layers.6`, `h.6.mlp` or `model.layers.7.self_attn.o_proj.input`.
fn other_site(name: &str) -> Option<Site> {
    use SiteKind::*;
    let name = name.strip_suffix(".output").unwrap_or(name);
    let parts: Vec<&str> = name.split('.').collect();
    let Some(at) = parts.iter().position(|part| matches!(*part, "layers" | "h" | "blocks")) else {
        return match parts[..] {
            [.., "embed_tokens" | "embed_in" | "wte"] => Some(Embed.at(0)),
            [.., "wpe"] => Some(PosEmbed.at(0)),
            _ => None,
        };
    };
    let layer = parts.get(at + 1)?.parse().ok()?;
    let kind = match parts[at + 2..] {
        [] => ResidPost,
        ["input"] => ResidPre,
        ["attn" | "attention" | "self_attn"] | ["self_attn", "o_proj"] => AttnRaw,
        ["self_attn", "o_proj", "input"] => Z,
        ["pre_feedforward_layernorm", "input"] => MlpIn,
        ["pre_feedforward_layernorm" | "ln_2"] | ["mlp", "input"] => MlpNormed,
        ["mlp"] | ["mlp", "hook_out"] => MlpRaw,
        ["post_feedforward_layernorm"] => MlpOut,
        _ => return None,
    };
    Some(kind.at(layer))
}

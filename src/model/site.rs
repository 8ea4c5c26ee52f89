//! The places in a forward pass that can be read and changed.

use std::{fmt, str::FromStr};

use super::{Dims, Model, Positions};
use crate::{Error, Result, error::ensure};

/// What a [`Site`] holds for each position. The kinds are in the order of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum SiteKind {
    /// The token's embedding: `[d_model]`.
    Embed,
    /// The position's embedding, in a model that learns one: `[d_model]`.
    PosEmbed,
    /// The residual stream at a layer's input: `[d_model]`.
    ResidPre,
    /// Queries, before any query-key norm and rotation: `[heads, d_head]`.
    Q,
    /// Keys, before any query-key norm and rotation: `[kv_heads, d_head]`.
    K,
    /// Values: `[kv_heads, d_head]`.
    V,
    /// A query's attention weights after softmax: `[heads, keys]`, with zeros for masked keys.
    Pattern,
    /// Each head's weighted sum of values: `[heads, d_head]`.
    Z,
    /// What attention adds to the stream, its bias included: `[d_model]`.
    AttnOut,
    /// The stream between attention and the MLP, unless the two run in parallel: `[d_model]`.
    ResidMid,
    /// The input of the MLP's activation function: `[d_mlp]`.
    MlpPre,
    /// The MLP's neurons, after the activation function and any gate: `[d_mlp]`.
    MlpPost,
    /// What the MLP adds to the stream, its bias included: `[d_model]`.
    MlpOut,
    /// The stream at a layer's output. It is another name for the next `ResidPre`, or for `Final`.
    ResidPost,
    /// The stream at the input of the final norm: `[d_model]`.
    Final,
}

use SiteKind::*;

/// Each kind with TransformerLens's name for it, in the order of the kinds.
const NAMES: [(SiteKind, &str); 15] = [
    (Embed, "hook_embed"),
    (PosEmbed, "hook_pos_embed"),
    (ResidPre, "hook_resid_pre"),
    (Q, "attn.hook_q"),
    (K, "attn.hook_k"),
    (V, "attn.hook_v"),
    (Pattern, "attn.hook_pattern"),
    (Z, "attn.hook_z"),
    (AttnOut, "hook_attn_out"),
    (ResidMid, "hook_resid_mid"),
    (MlpPre, "mlp.hook_pre"),
    (MlpPost, "mlp.hook_post"),
    (MlpOut, "hook_mlp_out"),
    (ResidPost, "hook_resid_post"),
    (Final, "ln_final.hook_in"),
];

impl SiteKind {
    pub(crate) const COUNT: usize = NAMES.len();

    /// The site of this kind in a layer. `Embed`, `PosEmbed` and `Final` ignore the layer.
    pub const fn at(self, layer: usize) -> Site {
        Site { kind: self, layer: if self.in_layers() { layer } else { 0 } }
    }

    pub(crate) const fn in_layers(self) -> bool {
        !matches!(self, Embed | PosEmbed | Final)
    }

    /// How many heads a site of this kind has, if it is divided into heads.
    pub fn heads(self, dims: &Dims) -> Option<usize> {
        match self {
            Q | Pattern | Z => Some(dims.heads),
            K | V => Some(dims.kv_heads),
            _ => None,
        }
    }

    /// The number of values for each position, in a prompt of `len` tokens.
    pub(crate) fn width(self, dims: &Dims, len: usize) -> usize {
        match self {
            Q | Z => dims.heads * dims.d_head,
            K | V => dims.kv_heads * dims.d_head,
            Pattern => dims.heads * len,
            MlpPre | MlpPost => dims.d_mlp,
            _ => dims.d_model,
        }
    }
}

/// A place in the forward pass. It prints and parses as TransformerLens names it.
///
/// ```
/// use residuum::{Site, SiteKind};
///
/// assert_eq!("blocks.9.attn.hook_z".parse::<Site>()?, SiteKind::Z.at(9));
/// assert_eq!(SiteKind::MlpOut.at(3).to_string(), "blocks.3.hook_mlp_out");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub(crate) kind: SiteKind,
    pub(crate) layer: usize,
}

impl Site {
    /// What the site holds.
    pub fn kind(self) -> SiteKind {
        self.kind
    }

    /// The site's layer, if it lies in one.
    pub fn layer(self) -> Option<usize> {
        self.kind.in_layers().then_some(self.layer)
    }

    /// Sorts canonical sites in the order of the forward pass.
    pub(crate) fn order(self) -> (usize, SiteKind) {
        (self.layer, self.kind)
    }

    /// The engine's one name for the site: the stream after `n` layers is `ResidPre` of layer `n`,
    /// even after the last.
    pub(crate) fn canonical(self, dims: &Dims) -> Self {
        match self.kind {
            ResidPost => ResidPre.at(self.layer.saturating_add(1)),
            Final => ResidPre.at(dims.layers),
            _ => self,
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = NAMES[self.kind as usize].1;
        match self.layer() {
            Some(layer) => f.pad(&format!("blocks.{layer}.{name}")),
            None => f.pad(name),
        }
    }
}

impl FromStr for Site {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let number =
            name.strip_prefix("blocks.").and_then(|rest| rest.split('.').next()?.parse().ok());
        let mut sites = NAMES.iter().map(|(kind, _)| kind.at(number.unwrap_or(0)));
        sites.clone().find(|site| site.to_string() == name).ok_or_else(|| {
            let known: Vec<_> = sites.by_ref().map(|site| site.to_string()).collect();
            Error::Input(format!(
                "{name:?} is not a site; sites are named like {}",
                known.join(", ")
            ))
        })
    }
}

impl Model {
    /// Every site of this model, in the order of the forward pass.
    pub fn sites(&self) -> Vec<Site> {
        let kinds = NAMES.iter().map(|(kind, _)| *kind).filter(|kind| kind.in_layers());
        let layers =
            (0..self.dims().layers).flat_map(|layer| kinds.clone().map(move |kind| kind.at(layer)));
        let all = [Embed.at(0), PosEmbed.at(0)].into_iter().chain(layers).chain([Final.at(0)]);
        all.filter(|&site| self.check_site(site).is_ok()).collect()
    }

    /// The site of the stream after some layers.
    pub(crate) fn stream(&self, layers: usize) -> Site {
        if layers < self.dims().layers { ResidPre.at(layers) } else { Final.at(0) }
    }

    pub(crate) fn check_site(&self, site: Site) -> Result<()> {
        let layers = self.dims().layers;
        ensure!(
            site.layer().is_none_or(|layer| layer < layers),
            "there is no {site}: the model has {layers} layers"
        );
        ensure!(
            site.kind != ResidMid || !self.parts.parallel,
            "there is no {site}: this model runs attention and the MLP in parallel"
        );
        ensure!(
            site.kind != PosEmbed || matches!(self.parts.positions, Positions::Learned(_)),
            "there is no {site}: this model's positions are rotary"
        );
        Ok(())
    }
}

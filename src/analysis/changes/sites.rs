//! The names by which people call sites.

use std::{fmt, str::FromStr};

use crate::{Error, GridLayout, Indices, Model, Result, Site, SiteKind};

/// A kind of site, in any layer.
///
/// It parses from `head`, `q`, `k`, `v`, `pattern`, `attn`, `mlp`, `resid` or `neuron`, or from a
/// [`Site`]'s name without its layer, such as `hook_resid_mid`.
///
/// ```
/// use residuum::{SiteKind, analysis::changes::SiteName};
///
/// assert_eq!("mlp".parse::<SiteName>()?.kind(), SiteKind::MlpOut);
/// assert_eq!("attn.hook_z".parse::<SiteName>()?.to_string(), "head");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SiteName(SiteKind);

const SHORT_NAMES: [(&str, SiteKind); 9] = [
    ("head", SiteKind::Z),
    ("q", SiteKind::Q),
    ("k", SiteKind::K),
    ("v", SiteKind::V),
    ("pattern", SiteKind::Pattern),
    ("attn", SiteKind::AttnOut),
    ("mlp", SiteKind::MlpOut),
    ("resid", SiteKind::ResidPre),
    ("neuron", SiteKind::MlpPost),
];

impl SiteName {
    /// The kind that it names.
    pub fn kind(self) -> SiteKind {
        self.0
    }

    /// A sweep of it: of each neuron for `neuron`, and otherwise of each head or layer.
    pub fn layout(self) -> GridLayout {
        if self.0 == SiteKind::MlpPost { GridLayout::neurons() } else { GridLayout::sites(self.0) }
    }
}

/// The heads' `z`.
impl Default for SiteName {
    fn default() -> Self {
        Self(SiteKind::Z)
    }
}

impl From<SiteKind> for SiteName {
    fn from(kind: SiteKind) -> Self {
        Self(kind)
    }
}

impl FromStr for SiteName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase();
        let singular = name.strip_suffix('s').unwrap_or(&name);
        let short = SHORT_NAMES.iter().find(|(known, _)| *known == singular).map(|&(_, kind)| kind);
        let in_layer = || format!("blocks.0.{name}").parse().ok().map(Site::kind);
        let outside = || name.parse().ok().filter(|site: &Site| site.layer().is_none());
        let kind = short.or_else(in_layer).or_else(|| outside().map(Site::kind));
        kind.map(Self).ok_or_else(|| {
            if let Ok(site) = name.parse::<Site>() {
                let kind = Self(site.kind());
                return Error::Input(format!(
                    "{site} is the site of one layer; here give only its kind, {kind}"
                ));
            }
            let names = SHORT_NAMES.map(|(name, _)| name).join(", ");
            Error::Input(format!(
                "there is no site {text:?}; the sites are {names}, and those that `info` lists, \
                 such as hook_resid_mid"
            ))
        })
    }
}

impl fmt::Display for SiteName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let full = self.0.at(0).to_string();
        let short = SHORT_NAMES.iter().find(|&&(_, kind)| kind == self.0).map(|&(name, _)| name);
        f.pad(short.or(full.strip_prefix("blocks.0.")).unwrap_or(&full))
    }
}

/// One kind of site in some layers.
///
/// It parses as a [`Site`] does, with `*` or a range in place of the layer.
///
/// ```
/// use residuum::{SiteKind, analysis::changes::Sites};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let sites: Sites = "blocks.*.hook_mlp_out".parse()?;
/// assert_eq!(sites.of(&model)?, [SiteKind::MlpOut.at(0), SiteKind::MlpOut.at(1)]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sites {
    pub(super) kind: SiteKind,
    /// `None` for a site that lies in no layer.
    pub(super) layers: Option<Indices>,
}

impl Sites {
    /// Each of the sites.
    ///
    /// # Errors
    /// If the model lacks one.
    pub fn of(&self, model: &Model) -> Result<Vec<Site>> {
        let layers = match &self.layers {
            Some(layers) if *layers == Indices::all() && model.sites_of(self.kind).count() > 0 => {
                return Ok(model.sites_of(self.kind).collect());
            }
            Some(layers) => layers.among(model.dims().layers, "layer")?,
            None => vec![0],
        };
        let checked = |site| model.check_site(site).map(|()| site);
        layers.into_iter().map(|layer| checked(self.kind.at(layer))).collect()
    }
}

impl FromStr for Sites {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let in_layers = text.strip_prefix("blocks.").and_then(|rest| {
            let (layers, name) = rest.split_at(rest.find(char::is_alphabetic)?);
            Some((layers.strip_suffix('.')?, name))
        });
        let Some((layers, name)) = in_layers else {
            return Ok(Self { kind: text.parse::<Site>()?.kind(), layers: None });
        };
        let kind = format!("blocks.0.{name}").parse::<Site>().or_else(|_| text.parse())?.kind();
        let layers = if layers == "*" { Indices::all() } else { layers.parse()? };
        Ok(Self { kind, layers: Some(layers) })
    }
}

impl fmt::Display for Sites {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let first = self.kind.at(0).to_string();
        match self.layers.as_ref().zip(first.strip_prefix("blocks.0.")) {
            Some((layers, name)) if *layers == Indices::all() => write!(f, "blocks.*.{name}"),
            Some((layers, name)) => write!(f, "blocks.{layers}.{name}"),
            None => f.pad(&first),
        }
    }
}

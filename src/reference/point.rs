//! The places at which an implementation can be checked.

use std::fmt;

use crate::{
    Dims, Model, Site,
    SiteKind::{self, *},
};

/// A site, or one of the few other tables that implementations have and that no run can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Point {
    Site(Site),
    /// A layer's queries or keys as they enter the scores: after any norm, and the rotation.
    RotatedQ(usize),
    RotatedK(usize),
    /// What a layer chooses its experts by. No dump has it.
    RouterLogits(usize),
    /// The output of the final norm.
    FinalNormed,
    Logits,
}

impl From<Site> for Point {
    fn from(site: Site) -> Self {
        Self::Site(site)
    }
}

impl Point {
    /// Every point of a model, in the order of the forward pass.
    pub fn all(model: &Model) -> Vec<Self> {
        let mut points = Vec::new();
        for site in model.all_sites() {
            if site.kind == Scores {
                points.push(Self::RotatedQ(site.layer));
                points
                    .extend(model.has_site(K.at(site.layer)).then_some(Self::RotatedK(site.layer)));
            }
            points.push(site.into());
        }
        points.extend([Self::FinalNormed, Self::Logits]);
        points
    }

    pub fn site(self) -> Option<Site> {
        if let Self::Site(site) = self { Some(site) } else { None }
    }

    pub fn kind(self) -> Option<SiteKind> {
        self.site().map(|site| site.kind)
    }

    pub fn layer(self) -> Option<usize> {
        match self {
            Self::Site(site) => site.layer(),
            Self::RotatedQ(layer) | Self::RotatedK(layer) | Self::RouterLogits(layer) => {
                Some(layer)
            }
            Self::FinalNormed | Self::Logits => None,
        }
    }

    /// The same point in another layer.
    pub fn in_layer(self, layer: usize) -> Self {
        match self {
            Self::Site(site) => site.kind.at(layer).into(),
            Self::RotatedQ(_) => Self::RotatedQ(layer),
            Self::RotatedK(_) => Self::RotatedK(layer),
            other => other,
        }
    }

    /// The embeddings are stage 0, each layer is the next, and the unembedding is the last.
    pub fn stage(self, model: &Model) -> usize {
        let outside =
            if matches!(self.kind(), Some(Embed | PosEmbed)) { 0 } else { model.dims().layers + 1 };
        self.layer().map_or(outside, |layer| layer + 1)
    }

    /// Whether this is the stream as a stage takes it in, which the stage before has computed.
    pub fn is_input_of_stage(self) -> bool {
        matches!(self.kind(), Some(ResidPre | Final))
    }

    /// Whether this is the whole stream.
    pub fn is_stream(self) -> bool {
        matches!(self.kind(), Some(ResidPre | ResidMid | ResidLate | ResidPost | Final))
    }

    /// Whether this is the stream under a norm, with or without its gain.
    pub fn is_normed(self) -> bool {
        self == Self::FinalNormed
            || matches!(self.kind(), Some(AttnUnit | AttnNormed | MlpUnit | MlpNormed))
    }

    /// The kind of site that has this point's shape. The logits have none.
    fn shaped_as(self) -> Option<SiteKind> {
        match self {
            Self::Site(site) => Some(site.kind),
            Self::RotatedQ(_) => Some(Q),
            Self::RotatedK(_) => Some(K),
            Self::RouterLogits(_) => Some(Routing),
            Self::FinalNormed => Some(Final),
            Self::Logits => None,
        }
    }

    /// The sizes of its layer.
    pub fn dims(self, model: &Model) -> Dims {
        model.dims().of_layer(self.layer().unwrap_or(0))
    }

    pub fn width(self, model: &Model, len: usize) -> usize {
        self.shaped_as().map_or(model.dims().vocab, |kind| kind.width(&self.dims(model), len))
    }

    pub fn heads(self, model: &Model) -> Option<usize> {
        self.shaped_as()?.heads(&self.dims(model))
    }
}

/// TransformerLens's name, where it has one.
impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Site(site) => site.fmt(f),
            Self::RotatedQ(layer) => write!(f, "blocks.{layer}.attn.hook_rot_q"),
            Self::RotatedK(layer) => write!(f, "blocks.{layer}.attn.hook_rot_k"),
            Self::RouterLogits(layer) => write!(f, "the router's logits in layer {layer}"),
            Self::FinalNormed => f.write_str("unembed.hook_in"),
            Self::Logits => f.write_str("logits"),
        }
    }
}

//! The terms of the residual sum.

use std::fmt;

use super::{Activations, Trace, intervention::Part};
use crate::{Model, Result, SiteKind};

/// One term of the sum that the residual stream is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Term {
    /// The token's embedding, and the position's if the model learns one.
    Embed,
    /// One head's `z · W_O[head]`.
    Head {
        /// The head's layer.
        layer: usize,
        /// The head.
        head: usize,
    },
    /// The bias of a layer's attention output, which belongs to no head. Zero if there is none.
    AttnBias(usize),
    /// A layer's MLP, with its output bias.
    Mlp(usize),
}

impl Term {
    /// The layer that adds this term, if one does.
    pub fn layer(self) -> Option<usize> {
        match self {
            Self::Embed => None,
            Self::Head { layer, .. } | Self::AttnBias(layer) | Self::Mlp(layer) => Some(layer),
        }
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&match self {
            Self::Embed => "embed".into(),
            Self::Head { layer, head } => format!("head {layer}.{head}"),
            Self::AttnBias(layer) => format!("attention bias {layer}"),
            Self::Mlp(layer) => format!("mlp {layer}"),
        })
    }
}

impl Model {
    /// Every term of the final stream, in the order in which they are added.
    pub fn terms(&self) -> Vec<Term> {
        let dims = self.dims();
        let of_layer = |layer| {
            (0..dims.heads)
                .map(move |head| Term::Head { layer, head })
                .chain([Term::AttnBias(layer), Term::Mlp(layer)])
        };
        std::iter::once(Term::Embed).chain((0..dims.layers).flat_map(of_layer)).collect()
    }
}

impl Trace {
    /// What a term adds to the stream: `[position, d_model]`.
    ///
    /// The terms up to a layer sum to the stream there, up to rounding.
    ///
    /// # Errors
    /// If the model has no such layer or head.
    pub fn term(&self, term: Term) -> Result<Activations> {
        let (model, dims, len) = (&self.model, self.model.dims(), self.tokens().len());
        let values = match term {
            Term::Embed => return self.activations(model.stream(0)).cloned(),
            Term::Mlp(layer) => return self.activations(SiteKind::MlpOut.at(layer)).cloned(),
            Term::AttnBias(layer) => {
                model.check_site(SiteKind::AttnOut.at(layer))?;
                let bias = model.parts.blocks[layer].attn_out.bias.as_ref();
                bias.map_or_else(|| vec![0.0; len * dims.d_model], |bias| bias.repeat(len))
            }
            Term::Head { layer, head } => {
                Part::Head(head).check(model, SiteKind::Z.at(layer))?;
                let (z, own) = (self.activations(SiteKind::Z.at(layer))?, dims.columns(head));
                let w_o = model.parts.blocks[layer].attn_out.rows(own.clone());
                model
                    .kernels
                    .clone()
                    .affine(len, |row| &z.row(row)[own.clone()], w_o, None)
                    .to_vec()
            }
        };
        Activations::new(values, dims.d_model)
    }
}

//! The terms of the residual sum.

use std::fmt;

use crate::{
    Model, Result, SiteKind,
    engine::run::{Activations, Trace},
    kernels::Matrix,
};

/// One term of the sum that the residual stream is.
///
/// ```
/// use residuum::{Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let mut sum = 0.0;
/// for term in model.terms() {
///     sum += trace.term(term)?[2][0];
/// }
/// assert!((sum - trace.activations(SiteKind::Final.at(0))?[2][0]).abs() < 1e-4);
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// A layer's own embedding of the token, as the stream gates it.
    Ple(usize),
}

impl Term {
    /// The layer that adds this term, if one does.
    pub fn layer(self) -> Option<usize> {
        match self {
            Self::Embed => None,
            Self::Head { layer, .. } | Self::AttnBias(layer) => Some(layer),
            Self::Mlp(layer) | Self::Ple(layer) => Some(layer),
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
            Self::Ple(layer) => format!("per-layer embedding {layer}"),
        })
    }
}

impl Model {
    /// Every term of the final stream, in the order in which they are added.
    pub fn terms(&self) -> Vec<Term> {
        let mut terms = vec![Term::Embed];
        for (layer, block) in self.blocks().iter().enumerate() {
            let heads = 0..self.dims().of_layer(layer).heads;
            terms.extend(heads.map(|head| Term::Head { layer, head }));
            terms.push(Term::AttnBias(layer));
            terms.extend(block.mlp().map(|_| Term::Mlp(layer)));
            terms.extend(block.ple.as_ref().map(|_| Term::Ple(layer)));
        }
        terms
    }
}

impl Trace {
    /// What a term adds to the stream: `[position, d_model]`.
    ///
    /// The terms up to a layer sum to the stream there, up to rounding, unless the trace was recorded
    /// under an intervention on the stream or on attention's whole output. Where a norm follows
    /// attention, a head's term has passed through it, with the scale that it had in this run.
    ///
    /// Where layers scale the stream, a term is given as it is in the final one. The sum up to a layer is
    /// then the stream there times what the later ones [carry](Model::carried) it by.
    ///
    /// # Errors
    /// If the model has no such layer or head.
    pub fn term(&self, term: Term) -> Result<Activations> {
        let mut added = self.as_added(term)?;
        let factor = self.model().carried(term.layer().unwrap_or(0)..) as f32;
        if factor != 1.0 {
            added.as_mut_slice().iter_mut().for_each(|x| *x *= factor);
        }
        Ok(added)
    }

    fn as_added(&self, term: Term) -> Result<Activations> {
        let model = self.model();
        match term {
            Term::Embed => self.activations(model.stream(0)).cloned(),
            Term::Mlp(layer) => self.activations(SiteKind::MlpOut.at(layer)).cloned(),
            Term::Ple(layer) => self.activations(SiteKind::PleOut.at(layer)).cloned(),
            Term::AttnBias(layer) => {
                model.check_site(SiteKind::AttnOut.at(layer))?;
                let attention = &model.blocks()[layer].attention;
                let mut rows =
                    Matrix::from_fn(self.tokens().len(), model.dims().d_model, |_, row| {
                        attention.output.bias().inspect(|bias| row.copy_from_slice(bias));
                    });
                self.pass_through_norm(layer, &mut rows)?;
                if let Some(norm) = attention.norm_after() {
                    rows.for_each_row(|_, row| model.kernels.add_multiple(row, 1.0, &norm.bias));
                }
                Ok(Activations::from(&rows))
            }
            Term::Head { layer, head } => {
                model.check_head(SiteKind::Z.at(layer), head)?;
                let mut rows = self.result_of_head(layer, head)?;
                self.pass_through_norm(layer, &mut rows)?;
                Ok(Activations::from(&rows))
            }
        }
    }

    fn result_of_head(&self, layer: usize, head: usize) -> Result<Matrix> {
        let model = self.model();
        let dims = model.dims().of_layer(layer);
        let results = SiteKind::AttnResult.at(layer);
        if self.interventions.iter().any(|intervention| intervention.site == results) {
            let rows = self.activations(results)?.rows();
            let of_head = rows.map(|row| &row[head * dims.d_model..][..dims.d_model]);
            return Ok(Matrix::from_rows(dims.d_model, of_head));
        }
        let z = self.activations(SiteKind::Z.at(layer))?;
        let w_o = model.blocks()[layer].attention.output.rows(dims.columns(head));
        Ok(model.kernels.affine(z.positions(), |row| &z[row][dims.columns(head)], w_o, None))
    }

    /// Takes a part of attention's output through the norm that follows, if there is one, with the
    /// scale that the whole output gave that norm.
    fn pass_through_norm(&self, layer: usize, part: &mut Matrix) -> Result<()> {
        let model = self.model();
        if let Some(norm) = model.blocks()[layer].attention.norm_after() {
            let whole = self.activations(SiteKind::AttnRaw.at(layer))?;
            part.for_each_row(|position, row| {
                norm.apply_with_scale(model.kernels.norm_scale(norm, &whole[position]), row);
            });
        }
        Ok(())
    }
}

//! The model in which some of a graph's features are multiplied by a factor.

use super::{basis::Basis, node::Feature};
use crate::{Keep, Model, Result, Run, analysis::sae::Transcoders, error::ensure};

/// The same model, in which each of some features of one prompt's graph is multiplied by a factor.
///
/// A transcoder's feature is changed by adding its decoder's rows, times its activation on `tokens`
/// after the changes in earlier layers. So the result is for that prompt and what follows it.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let tokens = [5, 17, 42];
/// let graph = graph::attribute(&model, &tokens, None, &Settings::default(), &|_, _| ())?;
/// let strongest = graph.nodes()[graph.ablations()[0].node].feature().unwrap();
/// let louder = graph::scale(&model, &tokens, None, &[(strongest, 2.0)])?;
/// assert_ne!(louder.logits(&tokens)?, model.logits(&tokens)?);
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// If there is no such feature or position, a transcoder's feature is not active there, or the model
/// already changes a site at which that writes.
pub fn scale(
    model: &Model,
    tokens: &[u32],
    transcoders: Option<&Transcoders>,
    features: &[(Feature, f32)],
) -> Result<Model> {
    under_scaled(&Basis::new(model, transcoders)?, tokens, features)
}

pub(super) fn under_scaled(
    basis: &Basis,
    tokens: &[u32],
    features: &[(Feature, f32)],
) -> Result<Model> {
    let mut in_order = features.to_vec();
    in_order.sort_by_key(|(feature, _)| feature.layer);
    let mut model = basis.model.clone();
    for (nth, &(feature, factor)) in in_order.iter().enumerate() {
        let Feature { layer, index, position } = feature;
        let len = tokens.len();
        ensure!(position < len, "{feature} is at position {position}, past the {len} tokens");
        ensure!(factor.is_finite(), "{feature} cannot be scaled by {factor}");
        let Some(transcoders) = &basis.transcoders else {
            model = model.under([feature.scaled_neuron(factor)])?;
            continue;
        };
        transcoders.require(layer)?.encoder_rows([index])?;
        ensure!(
            !basis.written_layers(layer).any(|at| is_changed_after_features(basis, at)),
            "{feature} cannot be scaled while the output of an MLP that it writes to is changed"
        );
        let trace = model.record(Run::new(tokens), &Keep::only(basis.sites(layer)))?;
        let active = basis.encode(&trace, layer)?.swap_remove(position);
        let encoded = active.iter().find(|(active, _)| *active == index).map_or(0.0, |pair| pair.1);
        ensure!(encoded != 0.0, "{feature} is not active on this prompt, so it cannot be scaled");
        let earlier = in_order[..nth].iter().filter(|(other, _)| *other == feature);
        let activation = earlier.fold(encoded, |activation, (_, factor)| activation * factor);
        model = model.under(feature.shifted(transcoders, (factor - 1.0) * activation)?)?;
    }
    Ok(model)
}

/// Whether the model changes the site at which transcoders' features write in a layer.
pub(super) fn is_changed_after_features(basis: &Basis, layer: usize) -> bool {
    let changes = basis.model.changes();
    basis.transcoders.is_some() && changes.iter().any(|any| any.site() == basis.output.at(layer))
}

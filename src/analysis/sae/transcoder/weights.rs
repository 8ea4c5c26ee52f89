//! One layer's tensors, under each library's names.

use std::{collections::BTreeSet, path::Path};

use super::{Decoder, Gate, Place, Transcoder};
use crate::{
    Error, Model, Result, Site, SiteKind,
    analysis::sae::{
        hooks::{Hook, in_model},
        origin::Origin,
    },
    tensors::{StoredMatrix, TensorFile},
};

/// What a library calls a transcoder's tensors, and which way round it stores the matrices.
pub(super) struct Names<'a> {
    pub encoder: &'a str,
    /// Whether the encoder is `[features, d_model]`, and not the other way round.
    pub encoder_by_feature: bool,
    pub encoder_bias: &'a str,
    pub threshold: &'a str,
    pub decoder: &'a str,
    pub decoder_bias: &'a str,
    pub skip: &'a str,
    /// Whether the skip matrix is `[input, output]`, and not the other way round.
    pub skip_by_input: bool,
}

pub(super) const CIRCUIT_TRACER: Names = Names {
    encoder: "W_enc",
    encoder_by_feature: true,
    encoder_bias: "b_enc",
    threshold: "activation_function.threshold",
    decoder: "W_dec",
    decoder_bias: "b_dec",
    skip: "W_skip",
    skip_by_input: false,
};
/// The first release of Gemma Scope has these names too.
pub(super) const SAELENS: Names =
    Names { encoder_by_feature: false, threshold: "threshold", ..CIRCUIT_TRACER };
pub(super) const SPARSIFY: Names =
    Names { encoder: "encoder.weight", encoder_bias: "encoder.bias", ..CIRCUIT_TRACER };
pub(super) const GEMMA_SCOPE_2: Names = Names {
    encoder: "w_enc",
    decoder: "w_dec",
    skip: "affine_skip_connection",
    skip_by_input: true,
    ..SAELENS
};

/// Opens a file of tensors so that a row of a decoder costs little more than its own bytes.
pub(super) fn open(path: &Path) -> Result<TensorFile> {
    let is_npz = path.extension().is_some_and(|extension| extension == "npz");
    if is_npz { TensorFile::open_npz(path) } else { TensorFile::open_for_rows(path) }
}

impl Place {
    /// Where two hooks lie in a model.
    pub(super) fn of_hooks(model: &Model, [input, output]: [&Hook; 2]) -> Result<Self> {
        use SiteKind::*;
        let supported = "a transcoder may read mlp.hook_in, ln2.hook_normalized, hook_resid_mid or \
                         hook_mlp_in, and predict mlp.hook_out or hook_mlp_out of the same layer. \
                         sparsify's is in a folder that is named like layers.7.mlp";
        let read =
            input.site.filter(|site| matches!(site.kind(), MlpNormed | MlpUnit | ResidMid | MlpIn));
        let read = read.ok_or_else(|| input.refuse(supported))?;
        let fits =
            |site: &Site| matches!(site.kind(), MlpRaw | MlpOut) && site.layer() == read.layer();
        let predicted = output.site.filter(fits).ok_or_else(|| output.refuse(supported))?;
        let output = in_model(predicted, model).kind();
        Ok(Self { layer: read.layer().unwrap_or(0), input: read.kind(), output })
    }
}

/// Refuses a file that lacks a tensor which its config calls for, or has one that it rules out.
pub(super) fn check_presence(file: &TensorFile, name: &str, is_wanted: Option<bool>) -> Result<()> {
    let problem = match (file.shape(name), is_wanted) {
        (None, Some(true)) => "is missing, and the config calls for it",
        (Some(_), Some(false)) => "has no place in the transcoder that the config describes",
        _ => return Ok(()),
    };
    Err(Error::file(file.path(), format!("tensor `{name}` {problem}")))
}

/// Reads a transcoder from one file, or from two if its decoder has a file of its own. Without a
/// tensor of thresholds, its gate is ReLU.
pub(super) fn read(
    model: &Model,
    place: Place,
    names: &Names,
    file: &TensorFile,
    decoder_file: Option<&TensorFile>,
) -> Result<Transcoder> {
    refuse_unknown(names, file)?;
    let encoder = file.mapped(names.encoder)?;
    let encoder = if names.encoder_by_feature { encoder } else { encoder.transposed() };
    let features = encoder.rows();
    let width = encoder.columns();
    let vector = |name: &str, len: usize| {
        check_shape(file, name, &[len])?;
        file.values(name)
    };
    let thresholds = match file.shape(names.threshold) {
        None => vec![0.0; features],
        Some([] | [1]) => vec![file.values(names.threshold)?[0]; features],
        Some(_) => vector(names.threshold, features)?,
    };
    let skip = |_| {
        check_shape(file, names.skip, &[width, width])?;
        let skip: StoredMatrix = file.mapped(names.skip)?;
        Ok::<_, Error>(if names.skip_by_input { skip } else { skip.transposed() })
    };
    decoder_file.map(|file| refuse_unknown(names, file)).transpose()?;
    let decoder_file = decoder_file.unwrap_or(file);
    Ok(Transcoder {
        place,
        encoder_bias: vector(names.encoder_bias, features)?,
        gate: Gate::Above(thresholds),
        decoder: decoder(model, place.layer, decoder_file, names.decoder, &encoder)?,
        decoder_bias: vector(names.decoder_bias, width)?,
        skip: file.shape(names.skip).map(skip).transpose()?,
        encoder,
        origin: Origin::default(),
        kernels: model.kernels().clone(),
    })
}

/// A cross-layer decoder has a middle axis: of the layers from its own on, as in circuit-tracer, or
/// of all the layers, as in Gemma Scope 2.
fn decoder(
    model: &Model,
    layer: usize,
    file: &TensorFile,
    name: &str,
    encoder: &StoredMatrix,
) -> Result<Decoder> {
    let layers = model.dims().layers;
    let features = encoder.rows();
    let width = encoder.columns();
    let (shape, stride, own) = match file.shape(name) {
        Some(&[_, stride, _]) if stride == layers && layer < layers => {
            (vec![features, stride, width], stride, layer)
        }
        Some([_, _, _]) => {
            let stride = layers.saturating_sub(layer);
            (vec![features, stride, width], stride, 0)
        }
        _ => (vec![features, width], 1, 0),
    };
    check_shape(file, name, &shape)?;
    Ok(Decoder { rows: file.mapped(name)?, stride, own })
}

fn check_shape(file: &TensorFile, name: &str, shape: &[usize]) -> Result<()> {
    let Some(stored) = file.shape(name).filter(|&stored| stored != shape) else { return Ok(()) };
    let problem = format!(
        "tensor `{name}` has shape {stored:?}, but the encoder and the model call for {shape:?}"
    );
    Err(Error::file(file.path(), problem))
}

/// Refuses any tensor that has no place, since it would change the arithmetic.
fn refuse_unknown(names: &Names, file: &TensorFile) -> Result<()> {
    let Names { encoder, encoder_bias, threshold, decoder, decoder_bias, skip, .. } = *names;
    let known = BTreeSet::from([encoder, encoder_bias, threshold, decoder, decoder_bias, skip]);
    let Some(name) = file.names().find(|name| !known.contains(name)) else { return Ok(()) };
    let problem = format!("tensor `{name}` has no place in this kind of transcoder");
    Err(Error::file(file.path(), problem))
}

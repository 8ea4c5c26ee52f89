//! An edit as a value and as a file.

use std::path::Path;

use serde_json::json;

use crate::analysis::vectors::SameLength;
use crate::{
    Error, Model, Repo, Result, Warnings,
    analysis::neurons::{self, Neuron},
    error::ensure,
    kernels::Matrix,
    tensors::{TensorFile, TensorWriter},
};

const FORMAT: &str = "residuum-edit";

/// Low-rank changes to the output matrices of one model's MLPs.
///
/// ```
/// use residuum::analysis::{edit::Edit, neurons};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let zeros = vec![0.0; model.dims().d_model];
/// let edited = Edit::set_value(&model, (1, 7), &zeros)?.apply(&model)?;
/// assert_eq!(neurons::value(&edited, (1, 7))?, zeros);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Edit {
    /// The fingerprint of that model.
    base: String,
    /// In the order in which they are applied.
    pub(super) updates: Vec<Update>,
    warnings: Warnings,
}

/// `keysᵀ · values` is added to the output matrix of one layer's MLP.
#[derive(Clone, Debug)]
pub(super) struct Update {
    pub layer: usize,
    pub keys: Matrix,
    pub values: Matrix,
}

fn fingerprint(model: &Model) -> String {
    format!("{:032x}", model.fingerprint())
}

impl Edit {
    pub(super) fn none(model: &Model) -> Self {
        Self { base: fingerprint(model), updates: Vec::new(), warnings: model.warnings().clone() }
    }

    /// Sets one neuron's value vector, up to rounding. To scale it, scale [`neurons::value`].
    ///
    /// # Errors
    /// If the model has no such neuron, or the vector is not finite and as wide as the stream.
    pub fn set_value(model: &Model, neuron: Neuron, value: &[f32]) -> Result<Self> {
        let old = neurons::value(model, neuron)?;
        ensure!(
            value.len() == old.len(),
            "a value vector needs {} numbers, not {}",
            old.len(),
            value.len()
        );
        ensure!(value.iter().all(|x| x.is_finite()), "a value vector must be finite");
        let (layer, index) = neuron;
        let keys =
            Matrix::from_fn(1, model.dims().of_layer(layer).d_mlp, |_, key| key[index] = 1.0);
        let mut values = Matrix::of_row(value);
        model.kernels().add_times(&mut values[0], -1.0, &old);
        Ok(Self { updates: vec![Update { layer, keys, values }], ..Self::none(model) })
    }

    /// The edited model. It shares every other weight with `model`, whose files are not touched.
    ///
    /// # Errors
    /// If the edit was made for other weights.
    pub fn apply(&self, model: &Model) -> Result<Model> {
        let dims = model.dims();
        let fits = |Update { layer, keys, values }: &Update| {
            *layer < dims.layers
                && (keys.columns(), values.columns()) == (dims.of_layer(*layer).d_mlp, dims.d_model)
        };
        ensure!(
            self.base == fingerprint(model) && self.updates.iter().all(fits),
            "the edit was made for other weights than this model's, or under other edits"
        );
        self.updates.iter().try_fold(model.clone(), |model, Update { layer, keys, values }| {
            model.with_mlp_update(*layer, keys, values)
        })
    }

    /// Writes the edit as a small safetensors file.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let layers: Vec<_> = self.updates.iter().map(|update| update.layer).collect();
        let mut description =
            json!({"format": FORMAT, "version": 1, "model": self.base, "layers": layers});
        self.warnings.store(&mut description, "warnings");
        let mut file = TensorWriter::new().description(&description);
        for (index, update) in self.updates.iter().enumerate() {
            file = file.matrix(&format!("{index}.keys"), &update.keys);
            file = file.matrix(&format!("{index}.values"), &update.values);
        }
        file.write(path)
    }

    /// Reads what [`save`](Self::save) wrote.
    ///
    /// # Errors
    /// If the file is anything else, or of a later version.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let file = TensorFile::open_described(path, FORMAT, 1)?;
        Self::read(&file).ok_or_else(|| Error::file(file.path(), "the edit is damaged"))
    }

    fn read(file: &TensorFile) -> Option<Self> {
        let mut updates = Vec::new();
        for (index, layer) in file.description()["layers"].as_array()?.iter().enumerate() {
            let keys = file.matrix(&format!("{index}.keys")).ok()?;
            let values = file.matrix(&format!("{index}.values")).ok()?;
            if keys.rows() != values.rows() {
                return None;
            }
            updates.push(Update { layer: layer.as_u64()? as usize, keys, values });
        }
        let warnings = Warnings::restore(&file.description()["warnings"], file.path());
        Some(Self { base: file.description()["model"].as_str()?.into(), updates, warnings })
    }
}

/// Writes an edited model into a new folder as a complete checkpoint, with its tokenizer. `source`
/// is where the model was loaded from. Edited matrices are stored as `f32`, and the rest as they were.
///
/// # Errors
/// If the folder holds anything or cannot be written, or `source` is another model's.
pub fn save_checkpoint(model: &Model, source: &Repo, folder: impl AsRef<Path>) -> Result<()> {
    model.save(source, folder)
}

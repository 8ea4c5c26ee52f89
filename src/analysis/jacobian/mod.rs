//! The Jacobian lens: a layer's stream, read through the mean Jacobian from there to the last layer.

mod fit;

use std::{collections::BTreeMap, path::Path};

pub use fit::Fitting;

use super::{Prediction, Progress, Tracked, lens::lens_through, track::track_through};
use crate::{
    Columns, Error, Example, Model, Result,
    error::ensure,
    kernels::Matrix,
    tensors::{StoredMatrix, TensorFile},
};

const FORMAT: &str = "residuum-jacobian";
const VERSION: u32 = 1;
/// What comes before the layer in a matrix's name.
const MATRIX: &str = "J.";

/// For some layers, the matrix that takes their output to the last layer's, to first order and on
/// average over a corpus. The matrices stay in their file.
///
/// ```
/// use residuum::analysis::jacobian::{Fitting, JacobianLens};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let folder = tempfile::tempdir().unwrap();
/// let corpus = vec![vec![5, 17, 42, 8, 9]];
/// let path = folder.path().join("lens.safetensors");
/// let lens = JacobianLens::fit(&model, &corpus, &Fitting::default().skip(1), &path, &|_, _| ())?;
/// let by_layer = lens.read(&model, &[5, 17], 3)?;
/// assert_eq!(by_layer.len(), lens.layers(&model)?.len());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
pub struct JacobianLens {
    file: TensorFile,
    matrices: BTreeMap<usize, StoredMatrix>,
}

impl JacobianLens {
    /// Opens what [`fit`](Self::fit) wrote, or a published `.pt` file, such as TransformerLens saves.
    ///
    /// # Errors
    /// If it is neither.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let file = TensorFile::open_described_or_saved(&path, FORMAT, VERSION)?;
        let matrix = |name| Some((str::strip_prefix(name, MATRIX)?.parse().ok()?, name));
        let matrices =
            file.names().filter_map(matrix).map(|(layer, name)| Ok((layer, file.mapped(name)?)));
        let matrices: BTreeMap<_, _> = matrices.collect::<Result<_>>()?;
        if matrices.is_empty() {
            return Err(Error::file(
                path.as_ref(),
                "expected a Jacobian lens, with a matrix for each layer under `J`",
            ));
        }
        Ok(Self { file, matrices })
    }

    /// A layer's matrix, with a row for each dimension of the last layer's output.
    pub fn matrix(&self, layer: usize) -> Option<&StoredMatrix> {
        self.matrices.get(&layer)
    }

    /// The number of sequences that it is a mean over, if its file says.
    pub fn sequences(&self) -> Option<u64> {
        self.file.description()["n_prompts"].as_u64()
    }

    /// The layers that it reads: those that have a matrix, and the last, which needs none.
    ///
    /// # Errors
    /// If it does not fit the model's sizes, or leads to another layer than the last.
    pub fn layers(&self, model: &Model) -> Result<Vec<usize>> {
        let (width, last) = (model.dims().d_model, model.dims().layers.saturating_sub(1));
        let check = || {
            for (&layer, matrix) in &self.matrices {
                let shape = [matrix.rows(), matrix.columns()];
                ensure!(
                    shape == [width; 2],
                    "its matrices are {shape:?}, and this model's stream is {width} wide"
                );
                ensure!(
                    layer < last,
                    "it has a matrix for layer {layer}, and this model's last layer is {last}"
                );
            }
            let keys = ["target_layer", "metadata.target_layer", "provenance.target_layer"];
            for target in keys.iter().filter_map(|key| self.file.description()[key].as_i64()) {
                ensure!(
                    target == last as i64 || target == -1,
                    "it leads to layer {target}, and this model's last layer is {last}"
                );
            }
            Ok(())
        };
        check().map_err(|error| Error::file(self.file.path(), error))?;
        Ok(self.matrices.keys().copied().chain([last]).collect())
    }

    /// A reason to think that it was fitted to other weights than these, which are called `name`.
    pub fn doubt(&self, model: &Model, name: &str) -> Option<String> {
        let about = self.file.description();
        let bare = |name: &str| Path::new(name).file_name().map(|name| name.to_ascii_lowercase());
        match (about["model"].as_str(), about["metadata.model_name"].as_str()) {
            (Some(hash), _) if hash != model.fingerprint().to_string() => {
                Some("this lens was fitted to other weights".into())
            }
            (_, Some(own)) if bare(own) != bare(name) => {
                Some(format!("this lens was fitted to {own}, and the model is {name}"))
            }
            _ => None,
        }
    }

    /// Like the [logit lens](super::lens), for each of its [`layers`](Self::layers).
    ///
    /// # Errors
    /// As for those two.
    pub fn read(
        &self,
        model: &Model,
        tokens: &[u32],
        count: usize,
    ) -> Result<Vec<Vec<Prediction>>> {
        lens_through(Some(self), model, tokens, count)
    }

    /// Like [`track`](super::track), for each of its [`layers`](Self::layers).
    ///
    /// # Errors
    /// As for those two.
    pub fn track(
        &self,
        model: &Model,
        task: &[Example],
        token: Option<u32>,
        columns: &Columns,
        progress: Progress,
    ) -> Result<Tracked> {
        track_through(Some(self), model, task, token, columns, progress)
    }

    /// Some rows of a layer's output as the last layer's, unless they are that already.
    pub(super) fn carry(
        &self,
        model: &Model,
        layer: usize,
        rows: &[&[f32]],
    ) -> Result<Option<Matrix>> {
        let carry = |matrix: &StoredMatrix| {
            model.kernels().multiply_rows(rows.iter().copied(), matrix.weights().transposed(), None)
        };
        let carried = self.matrix(layer).map(carry).transpose()?;
        let is_finite = |row: &[f32]| row.iter().all(|x| x.is_finite());
        if rows.iter().all(|row| is_finite(row))
            && !carried.iter().flat_map(Matrix::iter).all(is_finite)
        {
            return Err(Error::file(
                self.file.path(),
                format!("the matrix of layer {layer} is not finite"),
            ));
        }
        Ok(carried)
    }
}

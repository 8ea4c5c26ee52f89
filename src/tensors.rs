//! Reading and writing safetensors files, for whatever a method learns or records.
//!
//! ```
//! use residuum::tensors::{TensorFile, TensorWriter};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let path = folder.path().join("direction.safetensors");
//! TensorWriter::new().tensor("direction", &[2], &[0.6, 0.8][..]).write(&path)?;
//! assert_eq!(TensorFile::open(&path)?.values("direction")?, [0.6, 0.8]);
//! # Ok::<(), residuum::Error>(())
//! ```

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::File,
    io::{BufWriter, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::{
    Error, Repo, Result,
    checkpoint::{
        formats::{self, Stored, npz},
        save,
    },
    error::ensure,
    files,
    kernels::{self, Layout, Matrix, Shape, Weights},
    model::Bytes,
    read,
};

/// The tensors of one file. It is mapped, so a tensor is read only when it is asked for, and the
/// file must not be changed in place meanwhile.
///
/// ```
/// let file = residuum::tensors::TensorFile::open("tests/reference/tiny/gpt2-relu/model.safetensors")?;
/// let name = file.names().find(|name| name.ends_with("wte.weight")).unwrap();
/// assert_eq!(file.shape(name), Some(&[97, 48][..]));
/// assert_eq!(file.matrix(name)?.rows(), 97);
/// # Ok::<(), residuum::Error>(())
/// ```
pub struct TensorFile {
    path: PathBuf,
    description: Value,
    tensors: BTreeMap<String, Stored>,
}

impl TensorFile {
    /// Opens a safetensors file, or one from `torch.save` if its extension says so.
    ///
    /// # Errors
    /// If it cannot be read, or is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: path.into(), description: Value::Null, tensors: formats::open(path)? })
    }

    /// Opens a safetensors file of which only scattered rows will be used. [`open`](Self::open) asks
    /// the system to read megabytes around whatever is touched, and this does not.
    ///
    /// # Errors
    /// If it cannot be read, or is damaged.
    pub fn open_for_rows(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let tensors = formats::open_for_rows(path)?;
        Ok(Self { path: path.into(), description: Value::Null, tensors })
    }

    /// Like [`open`](Self::open), for the arrays of NumPy's `.npz`.
    ///
    /// # Errors
    /// If the file is unreadable, or holds anything but plain arrays.
    pub fn open_npz(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: path.into(), description: Value::Null, tensors: npz::open(path)? })
    }

    /// Opens a file that was written with a [`description`](TensorWriter::description).
    ///
    /// # Errors
    /// As for [`open`](Self::open) and for [`files::check_format`].
    pub fn open_described(path: impl AsRef<Path>, format: &str, latest: u32) -> Result<Self> {
        let path = path.as_ref();
        let (description, tensors) = formats::open_own(path, format, latest)?;
        Ok(Self { path: path.into(), description, tensors })
    }

    /// The same, or else a dict that `torch.save` wrote. Its integers and texts are the description, and
    /// what lies in an inner dict is named `OUTER.INNER`.
    ///
    /// # Errors
    /// If the file is neither.
    pub fn open_described_or_saved(
        path: impl AsRef<Path>,
        format: &str,
        latest: u32,
    ) -> Result<Self> {
        let path = path.as_ref();
        let (description, tensors) = formats::open_own_or_saved(path, format, latest)?;
        Ok(Self { path: path.into(), description, tensors })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What [`open_described`](Self::open_described) read. It is `null` after [`open`](Self::open).
    pub fn description(&self) -> &Value {
        &self.description
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// A tensor's shape, if there is such a tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.shape)
    }

    /// A tensor's values in row-major order, widened to `f32`.
    ///
    /// # Errors
    /// If there is no such tensor, or it is not of `f32`, `f16` or `bf16`.
    pub fn values(&self, name: &str) -> Result<Vec<f32>> {
        self.stored(name)?.to_vec()
    }

    /// A tensor of two axes.
    ///
    /// # Errors
    /// As for [`values`](Self::values), and if the tensor has other axes or no columns.
    pub fn matrix(&self, name: &str) -> Result<Matrix> {
        let tensor = self.stored(name)?;
        tensor.float_type()?;
        tensor.to_matrix().ok_or_else(|| self.not_a_matrix(tensor))
    }

    /// The same tensor as weights from its rows to its columns, in place in the mapped file.
    ///
    /// # Errors
    /// As for [`matrix`](Self::matrix).
    pub fn weights(&self, name: &str) -> Result<Weights<'_>> {
        let tensor = self.stored(name)?;
        let [rows @ (1..), columns @ (1..)] = tensor.shape[..] else {
            return Err(self.not_a_matrix(tensor));
        };
        Weights::new(tensor.bytes.get(), tensor.float_type()?, Layout::InOut, rows, columns)
    }

    fn not_a_matrix(&self, Stored { name, shape, .. }: &Stored) -> Error {
        Error::file(&self.path, format!("tensor `{name}` of shape {shape:?} is not a matrix"))
    }

    /// A tensor as a matrix that stays in the file, so that only the rows which are used are read.
    /// Its last axis gives the columns, and all the others the rows.
    ///
    /// # Errors
    /// As for [`values`](Self::values), and if the tensor is empty or has fewer than two axes.
    pub fn mapped(&self, name: &str) -> Result<StoredMatrix> {
        let tensor = self.stored(name)?;
        let dtype = tensor.float_type()?;
        match &tensor.shape[..] {
            [leading @ .., columns] if !leading.is_empty() && !tensor.shape.contains(&0) => {
                let shape = Shape::new(dtype, Layout::InOut, leading.iter().product(), *columns);
                Ok(StoredMatrix { bytes: tensor.bytes.clone(), shape })
            }
            shape => {
                let problem = format!("tensor `{name}` of shape {shape:?} is not a matrix");
                Err(Error::file(&self.path, problem))
            }
        }
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        let missing = || Error::file(&self.path, format!("tensor `{name}` is missing"));
        self.tensors.get(name).ok_or_else(missing)
    }
}

impl fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("TensorFile").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A matrix in the type that it was stored in, which keeps its file mapped. Cloning is cheap.
///
/// ```
/// let file = residuum::tensors::TensorFile::open("tests/reference/tiny/gpt2-relu/model.safetensors")?;
/// let name = file.names().find(|name| name.ends_with("wte.weight")).unwrap();
/// let embeddings = file.mapped(name)?.gather_rows([5, 17])?;
/// assert_eq!(embeddings[1], file.matrix(name)?[17]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct StoredMatrix {
    bytes: Bytes,
    shape: Shape,
}

impl StoredMatrix {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.shape.inputs
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.shape.outputs
    }

    /// The matrix as the right side of a product.
    pub fn weights(&self) -> Weights<'_> {
        self.shape.over(self.bytes.get())
    }

    /// The same values, with rows for columns. Nothing is copied.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { shape: self.shape.transposed(), ..self }
    }

    /// Some of the rows, widened to `f32`.
    ///
    /// # Errors
    /// If there is no such row.
    pub fn gather_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        self.weights().transposed().gather_outputs(rows)
    }
}

/// A copy, in memory.
impl From<&Matrix> for StoredMatrix {
    fn from(matrix: &Matrix) -> Self {
        let values = matrix.iter().flatten();
        let bytes: Vec<u8> = values.flat_map(|value| value.to_le_bytes()).collect();
        let shape = Shape::new(kernels::Dtype::F32, Layout::InOut, matrix.rows(), matrix.columns());
        Self { bytes: bytes.into(), shape }
    }
}

impl fmt::Debug for StoredMatrix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.shape.fmt(f)
    }
}

/// The tensors of a file that is still to be written, in their order.
///
/// ```
/// use residuum::{kernels::Matrix, tensors::{TensorFile, TensorWriter}};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("lens.safetensors");
/// TensorWriter::new()
///     .description(&serde_json::json!({"format": "my-lens", "version": 1, "layer": 3}))
///     .matrix("weights", &Matrix::zeros(4, 4))
///     .write(&path)?;
/// assert_eq!(TensorFile::open_described(&path, "my-lens", 1)?.description()["layer"], 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TensorWriter<'a> {
    tensors: Vec<NewTensor<'a>>,
    metadata: (String, String),
}

#[derive(Clone, Debug)]
struct NewTensor<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    /// Nothing, for a tensor that is streamed.
    values: Cow<'a, [f32]>,
}

/// Both types that are written take this many bytes.
const VALUE_BYTES: u64 = 4;

impl Default for TensorWriter<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> TensorWriter<'a> {
    /// No tensors yet, and the metadata that PyTorch's loaders expect.
    pub fn new() -> Self {
        Self { tensors: Vec::new(), metadata: ("format".into(), "pt".into()) }
    }

    /// Replaces the file's one entry of metadata.
    pub fn metadata(self, key: &str, value: &str) -> Self {
        Self { metadata: (key.into(), value.into()), ..self }
    }

    /// Makes the metadata a JSON object, which should state a `format` and a `version`.
    pub fn description(self, description: &Value) -> Self {
        self.metadata(read::ABOUT, &description.to_string())
    }

    /// Adds a tensor of `f32`, with its values in row-major order.
    pub fn tensor(self, name: &str, shape: &[usize], values: impl Into<Cow<'a, [f32]>>) -> Self {
        self.with(name, Dtype::F32, shape, values.into())
    }

    /// Adds a copy of a matrix.
    pub fn matrix(self, name: &str, matrix: &Matrix) -> Self {
        self.tensor(name, &[matrix.rows(), matrix.columns()], matrix.to_vec())
    }

    /// Adds a tensor of `f32` whose values come later, through [`TensorStream::append`].
    pub fn streamed(self, name: &str, shape: &[usize]) -> Self {
        self.with(name, Dtype::F32, shape, Cow::default())
    }

    /// Likewise of `i32`, for [`TensorStream::append_integers`].
    pub fn streamed_integers(self, name: &str, shape: &[usize]) -> Self {
        self.with(name, Dtype::I32, shape, Cow::default())
    }

    fn with(mut self, name: &str, dtype: Dtype, shape: &[usize], values: Cow<'a, [f32]>) -> Self {
        self.tensors.push(NewTensor { name: name.into(), dtype, shape: shape.into(), values });
        self
    }

    /// Writes the file atomically.
    ///
    /// # Errors
    /// If a name is given twice, a tensor's values do not fill its shape, or the file cannot be written.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write_streamed(path, |_| Ok(()))
    }

    /// Like [`write`](Self::write), for tensors too large for memory. `fill` gives their values.
    ///
    /// # Errors
    /// As for [`write`](Self::write), and if `fill` fails.
    pub fn write_streamed<T>(
        &self,
        path: impl AsRef<Path>,
        fill: impl FnOnce(&mut TensorStream) -> Result<T>,
    ) -> Result<T> {
        let path = path.as_ref();
        self.check()?;
        let layout =
            self.tensors.iter().map(|new| (new.name.clone(), new.dtype, new.shape.clone()));
        let (header, offsets) = files::tensors_header(layout, (&self.metadata.0, &self.metadata.1));
        files::write_with(path, |out| {
            out.write_all(&header).map_err(Error::io(path))?;
            let unwritten = offsets.windows(2).map(|ends| ends[0]..ends[1]).collect();
            let mut stream = TensorStream { path, out, tensors: &self.tensors, unwritten };
            for (index, tensor) in self.tensors.iter().enumerate() {
                stream.append_bytes(index, tensor.dtype, bytemuck::cast_slice(&tensor.values))?;
            }
            let result = fill(&mut stream)?;
            for (NewTensor { name, shape, .. }, rest) in self.tensors.iter().zip(&stream.unwritten)
            {
                ensure!(rest.is_empty(), "tensor `{name}` has too few values for {shape:?}");
            }
            Ok(result)
        })
    }

    /// Writes a new folder that transformers loads: these tensors as its weights, a `config.json`,
    /// and the tokenizer's files of another checkpoint.
    ///
    /// # Errors
    /// As for [`write`](Self::write), and if the folder holds anything.
    pub fn write_checkpoint(
        &self,
        folder: impl AsRef<Path>,
        config: Map<String, Value>,
        tokenizer: Option<&Repo>,
    ) -> Result<()> {
        save::save(folder.as_ref(), config.into(), tokenizer, |path| self.write(path))
    }

    fn check(&self) -> Result<()> {
        /// No file system holds more, and the header's sums cannot overflow below it.
        const MOST_VALUES: usize = usize::MAX / 64;
        let mut names = BTreeSet::from(["__metadata__"]);
        let mut total = 0usize;
        for NewTensor { name, shape, .. } in &self.tensors {
            ensure!(names.insert(name), "the name `{name}` is taken");
            let count = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len.max(1)));
            total = total.saturating_add(count);
            ensure!(total <= MOST_VALUES, "tensor `{name}` of {shape:?} is too large for any file");
        }
        Ok(())
    }
}

/// A file that is being written. A tensor is named by its place in the [`TensorWriter`].
///
/// ```
/// use residuum::tensors::{TensorFile, TensorWriter};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("rows.safetensors");
/// TensorWriter::new().streamed("rows", &[2, 2]).write_streamed(&path, |stream| {
///     stream.append(0, &[1.0, 2.0])?;
///     stream.append(0, &[3.0, 4.0])
/// })?;
/// assert_eq!(TensorFile::open(&path)?.matrix("rows")?[1], [3.0, 4.0]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
pub struct TensorStream<'s, 'f> {
    path: &'s Path,
    out: &'s mut BufWriter<&'f File>,
    tensors: &'s [NewTensor<'s>],
    /// For each tensor, the bytes of the file that it has still to fill.
    unwritten: Vec<Range<u64>>,
}

impl TensorStream<'_, '_> {
    /// Writes a tensor's next values.
    ///
    /// # Errors
    /// If there is no such tensor of `f32`, it has no room for them, or the file cannot be written.
    pub fn append(&mut self, tensor: usize, values: &[f32]) -> Result<()> {
        self.append_bytes(tensor, Dtype::F32, bytemuck::cast_slice(values))
    }

    /// Likewise for a tensor of `i32`.
    ///
    /// # Errors
    /// As for [`append`](Self::append).
    pub fn append_integers(&mut self, tensor: usize, values: &[i32]) -> Result<()> {
        self.append_bytes(tensor, Dtype::I32, bytemuck::cast_slice(values))
    }

    fn append_bytes(&mut self, index: usize, dtype: Dtype, bytes: &[u8]) -> Result<()> {
        let Some(tensor) = self.tensors.get(index).filter(|tensor| tensor.dtype == dtype) else {
            return Err(Error::Input(format!("there is no tensor {index} of {dtype}")));
        };
        let rest = &mut self.unwritten[index];
        let room = rest.end - rest.start;
        ensure!(
            bytes.len() as u64 <= room,
            "tensor `{}` has room for only {} more values",
            tensor.name,
            room / VALUE_BYTES
        );
        self.out.seek(SeekFrom::Start(rest.start)).map_err(Error::io(self.path))?;
        self.out.write_all(bytes).map_err(Error::io(self.path))?;
        rest.start += bytes.len() as u64;
        Ok(())
    }
}

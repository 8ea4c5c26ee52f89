//! Checkpoints in memory, to be altered and then written.

use std::{collections::BTreeMap, fs, path::Path};

use residuum::Model;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Tensor {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: &str, shape: Vec<usize>, values: impl IntoIterator<Item = f32>) -> Self {
        let values = values.into_iter();
        let bytes = match dtype {
            "F16" => values.flat_map(|x| half::f16::from_f32(x).to_le_bytes()).collect(),
            "BF16" => values.flat_map(|x| half::bf16::from_f32(x).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        };
        Self { dtype: dtype.into(), shape, bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        match self.dtype.as_str() {
            "F16" => self
                .bytes
                .as_chunks()
                .0
                .iter()
                .map(|&x| half::f16::from_le_bytes(x).to_f32())
                .collect(),
            "BF16" => self
                .bytes
                .as_chunks()
                .0
                .iter()
                .map(|&x| half::bf16::from_le_bytes(x).to_f32())
                .collect(),
            _ => self.bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
        }
    }
}

/// The bytes of a safetensors file whose data starts `misalignment` bytes past a multiple of 8.
pub fn safetensors(tensors: &BTreeMap<String, Tensor>, misalignment: usize) -> Vec<u8> {
    let (mut header, mut end) = (json!({}), 0);
    for (name, Tensor { dtype, shape, bytes }) in tensors {
        header[name] =
            json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes.len()]});
        end += bytes.len();
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8) + misalignment, b' ');
    let length = (header.len() as u64).to_le_bytes();
    [&length[..], &header]
        .into_iter()
        .chain(tensors.values().map(|tensor| &tensor.bytes[..]))
        .collect::<Vec<_>>()
        .concat()
}

/// A checkpoint in memory, to be altered and then written.
#[derive(Clone)]
pub struct Checkpoint {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
    pub misalignment: usize,
}

impl Checkpoint {
    /// One of `tests/reference/tiny`.
    pub fn tiny(name: &str) -> Self {
        Self::read(&Path::new("tests/reference/tiny").join(name))
    }

    /// A folder whose weights are in safetensors files.
    pub fn read(folder: &Path) -> Self {
        let mut tensors = BTreeMap::new();
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                for (name, view) in
                    safetensors::SafeTensors::deserialize(&fs::read(path).unwrap()).unwrap().iter()
                {
                    let tensor = Tensor {
                        dtype: view.dtype().to_string(),
                        shape: view.shape().into(),
                        bytes: view.data().into(),
                    };
                    tensors.insert(name.to_owned(), tensor);
                }
            }
        }
        Self { config: read_json(folder.join("config.json")), tensors, misalignment: 0 }
    }

    /// Changes one tensor's values.
    pub fn edit(&mut self, name: &str, change: impl FnOnce(&mut [f32])) {
        let tensor = self.tensors.get_mut(name).unwrap();
        let mut values = tensor.values();
        change(&mut values);
        *tensor = Tensor::new(&tensor.dtype, tensor.shape.clone(), values);
    }

    pub fn write(&self) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        fs::write(
            folder.path().join("model.safetensors"),
            safetensors(&self.tensors, self.misalignment),
        )
        .unwrap();
        folder
    }

    /// The folder is gone on return, and the map keeps its file alive.
    pub fn load(&self) -> residuum::Result<Model> {
        Model::load(self.write().path())
    }
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

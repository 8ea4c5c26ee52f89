//! GGUF, llama.cpp's format: a table of settings, a table of tensors, and then the tensors' bytes.

use std::{path::Path, sync::Arc};

use serde_json::{Map, Value};

use super::stored::{Stored, cut_off};
use crate::{Error, Result, kernels::Dtype, limits, model::Bytes};

/// That of each tensor, unless a setting names another.
const ALIGNMENT: u64 = 32;

/// The number of each type of tensor that is read.
const TYPES: [(u32, Dtype); 14] = [
    (0, Dtype::F32),
    (1, Dtype::F16),
    (30, Dtype::Bf16),
    (8, Dtype::Q8_0),
    (2, Dtype::Q4_0),
    (3, Dtype::Q4_1),
    (6, Dtype::Q5_0),
    (7, Dtype::Q5_1),
    (10, Dtype::Q2K),
    (11, Dtype::Q3K),
    (12, Dtype::Q4K),
    (13, Dtype::Q5K),
    (14, Dtype::Q6K),
    (39, Dtype::Mxfp4Inline),
];

/// The names of the others, by their numbers from 9 on.
const OTHER_TYPES: &str = "Q8_1 - - - - - Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS \
    I8 I16 I32 I64 F64 IQ1_M - - - - TQ1_0 TQ2_0 - - - - NVFP4 Q1_0 Q2_0 F8_E4M3";

/// One file's contents. Shapes are in PyTorch's order, with a stored row last.
pub(crate) struct Gguf {
    pub path: Arc<Path>,
    pub settings: Map<String, Value>,
    pub tensors: Vec<Stored>,
}

impl Gguf {
    /// Reads the two tables, and checks that every tensor lies within the file.
    pub fn parse(path: &Path, file: &Bytes) -> Result<Self> {
        let mut reader = Reader { path, rest: file.get(), values: 0 };
        if reader.array()? != *b"GGUF" {
            return Err(Error::file(path, "not a GGUF file: it does not start with `GGUF`"));
        }
        let version = reader.word()?;
        if !matches!(version, 2 | 3) {
            let supported = "versions 2 and 3 are read, in little-endian order";
            return Err(Error::unsupported(path, "the version of GGUF", version, supported));
        }
        let [tensor_count, setting_count] = [reader.count()?, reader.count()?];
        let mut settings = Map::new();
        for _ in 0..setting_count {
            let (key, kind) = (reader.text()?, reader.word()?);
            if settings.insert(key.clone(), reader.value(kind)?).is_some() {
                return Err(Error::file(path, format!("{key:?} is set twice")));
            }
        }
        let entries: Vec<_> = (0..tensor_count).map(|_| reader.entry()).collect::<Result<_>>()?;

        let alignment = settings.get("general.alignment").map_or(Some(ALIGNMENT), Value::as_u64);
        let alignment = alignment.and_then(|bytes| u32::try_from(bytes).ok());
        let Some(alignment) = alignment.filter(|bytes| bytes.is_power_of_two()) else {
            return Err(Error::file(path, "expected `general.alignment` to be a power of two"));
        };
        let start = (file.get().len() - reader.rest.len()).next_multiple_of(alignment as usize);
        let shared_path: Arc<Path> = path.into();
        let tensor = |Entry { name, shape, dtype, offset }| {
            let Some(size @ 1..) = dtype.bytes_for(&shape) else {
                let problem = format!("tensor {name:?} of {dtype} cannot have the shape {shape:?}");
                return Err(Error::file(path, problem));
            };
            let bytes = file.part(start.saturating_add(offset), size);
            let past_end =
                || cut_off(path, format_args!("tensor {name:?} lies past the file's end"));
            let bytes = bytes.ok_or_else(past_end)?;
            Ok(Stored::of_weights(shared_path.clone(), name, dtype, shape, bytes))
        };
        let tensors: Vec<Stored> = entries.into_iter().map(tensor).collect::<Result<_>>()?;
        // Some tensors are copied, so sharing bytes would let a small file take any amount of memory.
        let sizes = tensors.iter().map(|tensor| tensor.bytes.range.len());
        if sizes.fold(0, usize::saturating_add) > file.get().len() {
            return Err(cut_off(path, "the tensors overlap"));
        }
        Ok(Self { path: shared_path, settings, tensors })
    }

    /// A setting, or null.
    pub fn setting(&self, key: &str) -> &Value {
        self.settings.get(key).unwrap_or(&Value::Null)
    }

    /// A setting that is a list, or no items.
    pub fn list(&self, key: &str) -> &[Value] {
        self.setting(key).as_array().map_or(&[], Vec::as_slice)
    }

    /// The id of a special token, such as `bos`.
    pub fn token_id(&self, name: &str) -> Option<u32> {
        self.setting(&format!("tokenizer.ggml.{name}_token_id")).as_u64()?.try_into().ok()
    }
}

/// The bytes of a file that holds some vectors of `f32`.
#[cfg(feature = "analysis")]
pub(crate) fn of_vectors(architecture: &str, vectors: &[(String, &[f32])]) -> Vec<u8> {
    let [version, text_type, f32_type, one_axis] = [3, 8, 0, 1].map(u32::to_le_bytes);
    let size = |size: usize| (size as u64).to_le_bytes();
    let text = |text: &str| [&size(text.len()), text.as_bytes()].concat();
    let mut header = [&b"GGUF"[..], &version, &size(vectors.len()), &size(1)].concat();
    header.extend([&text("general.architecture")[..], &text_type, &text(architecture)].concat());
    let mut data = Vec::new();
    for (name, vector) in vectors {
        let [len, offset] = [vector.len(), data.len()].map(size);
        header.extend([&text(name)[..], &one_axis, &len, &f32_type, &offset].concat());
        data.extend(vector.iter().flat_map(|value| value.to_le_bytes()));
        data.resize(data.len().next_multiple_of(ALIGNMENT as usize), 0);
    }
    header.resize(header.len().next_multiple_of(ALIGNMENT as usize), 0);
    [header, data].concat()
}

/// A line of the table of tensors.
struct Entry {
    name: String,
    shape: Vec<usize>,
    dtype: Dtype,
    offset: usize,
}

struct Reader<'a> {
    path: &'a Path,
    rest: &'a [u8],
    /// The items of all the lists so far. Each takes more memory than it does bytes in the file.
    values: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| cut_off(self.path, "the header ends too early"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| bytes.as_chunks().0[0])
    }

    fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into().unwrap_or(usize::MAX))
    }

    /// The length of a table or a list.
    fn count(&mut self) -> Result<usize> {
        let count = self.size()?;
        self.values = self.values.saturating_add(count);
        if self.values > limits::GGUF_VALUES {
            let most = limits::GGUF_VALUES;
            let problem =
                format!("the header is damaged, or has more than the limit of {most} values");
            return Err(Error::file(self.path, problem));
        }
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let len = self.size()?;
        limits::check("the bytes of a text in a GGUF's header", len, limits::TOKENIZER_BYTES)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        const LIST: u32 = 9;
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f64::from(f32::from_le_bytes(self.array()?)).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.text()?.into(),
            LIST => match (self.word()?, self.count()?) {
                (LIST, _) => return Err(Error::file(self.path, "a setting is a list of lists")),
                (kind, count) => (0..count).map(|_| self.value(kind)).collect::<Result<_>>()?,
            },
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => return Err(cut_off(self.path, format_args!("a setting has no type {kind}"))),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, axes) = (self.text()?, self.word()?);
        if axes > 4 {
            return Err(cut_off(self.path, format_args!("tensor {name:?} has {axes} axes")));
        }
        let mut shape: Vec<usize> = (0..axes).map(|_| self.size()).collect::<Result<_>>()?;
        shape.reverse();
        let number = self.word()?;
        let Some(&(_, dtype)) = TYPES.iter().find(|&&(known, _)| known == number) else {
            let known =
                OTHER_TYPES.split(' ').zip(9..).find(|&(name, at)| at == number && name != "-");
            let stored = known.map_or(format!("type {number}"), |(name, _)| name.into());
            let types = TYPES.map(|(_, dtype)| dtype.to_string()).join(", ");
            let supported = format!("the types are {types}");
            return Err(Error::unsupported(
                self.path,
                &name,
                format!("stored as {stored}"),
                &supported,
            ));
        };
        Ok(Entry { name, shape, dtype, offset: self.size()? })
    }
}

//! Vectors in files: JSON, NumPy's `.npy`, safetensors, what `torch.save` wrote, or llama.cpp's control
//! vectors. The file's content says which.

use std::{collections::BTreeSet, path::Path};

use npyz::{NpyFile, Order};
use safetensors::{Dtype, SafeTensors};

use super::printable::excerpt;
use crate::{
    Activations, Error, Result,
    checkpoint::formats::{gguf::Gguf, torch},
    limits, read,
};

/// Reads a file of [`read_vectors`] that holds just one.
///
/// # Errors
/// As for that, and if it holds several.
pub fn read_vector(path: impl AsRef<Path>) -> Result<Vec<f32>> {
    let rows = read_vectors(&path)?;
    if rows.positions() > 1 {
        let problem =
            format!("expected one vector, not {} of {} numbers", rows.positions(), rows.width());
        return Err(Error::file(path.as_ref(), problem));
    }
    Ok(rows.into_vec())
}

/// Reads vectors of one length: a JSON list of numbers or of such lists, or an array from NumPy,
/// safetensors or `torch.save`, along whose last axis they lie. Several tensors must be numbered from 0.
///
/// # Errors
/// If the file holds anything else or a value that is not finite, or is larger than a task file
/// may be.
pub fn read_vectors(path: impl AsRef<Path>) -> Result<Activations> {
    let path = path.as_ref();
    let array = read_array(path)?;
    if array.keys.len() > 1 && !array.keys.iter().map(|(layer, _)| *layer).eq(0..array.keys.len()) {
        return Err(Error::file(path, not_numbered(array.keys.iter().map(|(_, key)| &**key))));
    }
    array.into_rows()
}

/// The vectors of a file to steer with. See [`read_vectors_by_layer`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerVectors {
    /// The vectors.
    pub rows: Activations,
    /// Each one's layer and its key in the file, rising. It is empty unless the keys name layers.
    pub keys: Vec<(usize, String)>,
}

/// What comes before the layer in the keys of a control vector. No other file's keys name layers so.
const CONTROL_KEY: &str = "direction.";

impl LayerVectors {
    /// Whether they are a control vector of llama.cpp, which is added to the stream after each layer.
    pub fn are_control_vector(&self) -> bool {
        self.keys.first().is_some_and(|(_, key)| key.starts_with(CONTROL_KEY))
    }
}

/// Like [`read_vectors`], for a file whose tensors may be the vectors of only some layers, under keys
/// such as `3`, `layer_3` or `blocks.3.hook_resid_pre`.
///
/// ```
/// let found = residuum::text::read_vectors_by_layer("tests/fixtures/vectors/by-layer.pt")?;
/// assert_eq!(found.keys.len(), found.rows.positions());
/// # Ok::<(), residuum::Error>(())
/// ```
///
/// # Errors
/// As for that, and if two keys name one layer.
pub fn read_vectors_by_layer(path: impl AsRef<Path>) -> Result<LayerVectors> {
    let mut array = read_array(path.as_ref())?;
    let keys = std::mem::take(&mut array.keys);
    let rows = match keys.len() {
        0 => array.into_rows()?,
        count => {
            let width = array.values.len() / count;
            Activations::new(array.values, width)?
        }
    };
    Ok(LayerVectors { rows, keys })
}

/// Writes a control vector for llama.cpp: for some layers, what is added to the stream after each.
/// Layer 0 is left out, since the format has no place for it.
///
/// # Errors
/// If no other layer is given, or the file cannot be written.
#[cfg(feature = "analysis")]
pub fn write_control_vector<'a>(
    path: impl AsRef<Path>,
    layers: impl IntoIterator<Item = (usize, &'a [f32])>,
) -> Result<()> {
    let named = |(layer, vector)| (layer > 0).then(|| (format!("{CONTROL_KEY}{layer}"), vector));
    let vectors: Vec<_> = layers.into_iter().filter_map(named).collect();
    if vectors.is_empty() {
        return Err(Error::file(path.as_ref(), "a control vector needs the stream after layer 1"));
    }
    let bytes = crate::checkpoint::formats::gguf::of_vectors("controlvector", &vectors);
    crate::files::write(path.as_ref(), &bytes)
}

fn read_array(path: &Path) -> Result<Array> {
    let bytes = read::bytes(path, limits::TASK_BYTES)?;
    let array = match &bytes[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Array::from_npy(&bytes),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Array::from_safetensors(&bytes),
        [b'G', b'G', b'U', b'F', ..] => {
            Array::from_control_vector(&Gguf::parse(path, &bytes.into())?)
        }
        _ if torch::is_saved(&bytes) => {
            let tensors = torch::open_plain(path, &bytes.into())?;
            Array::stack(
                tensors
                    .iter()
                    .map(|(name, one)| (&**name, one.dtype, &one.shape[..], one.bytes.get())),
            )
        }
        _ => Array::from_json(&read::decode(path, &bytes)?),
    };
    let array = array.map_err(|problem| Error::file(path, problem))?;
    if array.values.is_empty() {
        return Err(Error::file(path, "holds no numbers"));
    }
    if !array.values.iter().all(|value| value.is_finite()) {
        return Err(Error::file(path, "holds NaN, infinity, or a number too large for f32"));
    }
    Ok(array)
}

/// An array from a file, with its last axis running fastest.
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
    /// The layer and the key of each tensor that it was made of, if their keys name layers.
    keys: Vec<(usize, String)>,
}

impl Array {
    fn new(shape: Vec<usize>, values: Vec<f32>) -> Self {
        Self { shape, values, keys: Vec::new() }
    }

    fn into_rows(self) -> Result<Activations> {
        let Self { shape, values, .. } = self;
        // A column is one vector too.
        let width = if shape.contains(&values.len()) {
            values.len()
        } else {
            shape.last().map_or(1, |&last| last)
        };
        Activations::new(values, width)
    }

    fn from_json(text: &str) -> Result<Self, String> {
        let start: String = text.chars().filter(|c| !c.is_whitespace()).take(2).collect();
        let not_numbers = |error| {
            format!(
                "expected a JSON list of numbers, such as [0.5, -1], or a list of those: {error}"
            )
        };
        if start.starts_with('{') {
            // It was probably meant for a saved direction, so its own fault is named.
            serde_json::from_str::<serde_json::Value>(text)
                .map_err(|error| format!("is not valid JSON: {error}"))?;
            return Err(
                "expected a JSON list of numbers, not an object; a direction is saved with \
                 `direction --out`, and read by `--do`"
                    .into(),
            );
        }
        if start != "[[" {
            let values: Vec<f32> = serde_json::from_str(text).map_err(not_numbers)?;
            return Ok(Self::new(vec![values.len()], values));
        }
        Self::of_rows(serde_json::from_str(text).map_err(not_numbers)?)
    }

    fn of_rows(rows: Vec<Vec<f32>>) -> Result<Self, String> {
        let width = rows.first().map_or(0, Vec::len);
        match rows.iter().position(|row| row.len() != width) {
            Some(odd) => Err(format!(
                "vector {odd} has {} numbers, and the first has {width}",
                rows[odd].len()
            )),
            None => Ok(Self::new(vec![rows.len(), width], rows.concat())),
        }
    }

    /// The one tensor of a file, or several as rows. Their names must each name a layer, or else end
    /// in the numbers from 0 on.
    fn stack<'a>(
        tensors: impl Iterator<Item = (&'a str, Dtype, &'a [usize], &'a [u8])>,
    ) -> Result<Self, String> {
        let number = |name: &str| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            name[stem.len()..].parse::<usize>().ok()
        };
        let mut tensors: Vec<_> = tensors.collect();
        if let Some((name, ..)) =
            tensors.iter().find(|(name, ..)| name.parse().is_ok_and(i64::is_negative))
        {
            return Err(format!("has the key {name}; number the layers from 0, not from the end"));
        }
        tensors.sort_by_key(|&(name, ..)| (layer_of(name), number(name), name));
        let keys = tensors.iter().map(|&(name, ..)| Some((layer_of(name)?, name.to_owned())));
        let keys: Vec<_> = keys.collect::<Option<_>>().unwrap_or_default();
        if let [(_, dtype, shape, data)] = tensors[..] {
            return Ok(Self { shape: shape.into(), values: floats(dtype, data)?, keys });
        }
        let layers: BTreeSet<_> = keys.iter().map(|(layer, _)| layer).collect();
        let is_list = || (0..).zip(&tensors).all(|(index, (name, ..))| number(name) == Some(index));
        if layers.len() < tensors.len() && !(keys.is_empty() && is_list()) {
            return Err(not_numbered(tensors.iter().map(|&(name, ..)| name)));
        }
        let rows = tensors.into_iter().map(|(_, dtype, _, data)| floats(dtype, data));
        Ok(Self { keys, ..Self::of_rows(rows.collect::<Result<_, _>>()?)? })
    }

    fn from_control_vector(file: &Gguf) -> Result<Self, String> {
        let numbered = file.tensors.iter().map(|one| {
            let layer =
                one.name.strip_prefix(CONTROL_KEY).filter(|layer| layer_of(layer).is_some())?;
            Some((layer, one.dtype, &one.shape[..], one.bytes.get()))
        });
        let numbered: Vec<_> = (numbered.collect::<Option<_>>())
            .ok_or("is a GGUF, and no control vector: expected tensors named `direction.N`")?;
        let mut array = Self::stack(numbered.into_iter())?;
        array.keys.iter_mut().for_each(|(_, key)| key.insert_str(0, CONTROL_KEY));
        Ok(array)
    }

    fn from_npy(bytes: &[u8]) -> Result<Self, String> {
        if !has_plain_npy_header(bytes) {
            return Err("is not a .npy file of one plain array of floats".into());
        }
        let unreadable = |error: std::io::Error| format!("is not a whole .npy file ({error})");
        let file = NpyFile::new(bytes).map_err(unreadable)?;
        let shape: Vec<usize> = file.shape().iter().map(|&length| length as usize).collect();
        if file.len() > bytes.len() as u64 {
            return Err(format!("is too short for an array of shape {shape:?}"));
        }
        let order = file.order();
        let dtype = file.dtype().descr();
        let values: Vec<f32> = match dtype.trim_matches(['\'', '<', '>']) {
            "f2" => file
                .into_vec::<npyz::half::f16>()
                .map(|all| all.into_iter().map(f32::from).collect()),
            "f4" => file.into_vec(),
            "f8" => file.into_vec::<f64>().map(|all| all.into_iter().map(|x| x as f32).collect()),
            _ => {
                return Err(format!(
                    "holds {}; expected float16, float32 or float64",
                    excerpt(&dtype)
                ));
            }
        }
        .map_err(unreadable)?;
        let values =
            if order == Order::Fortran { from_fortran_order(&values, &shape) } else { values };
        Ok(Self::new(shape, values))
    }

    fn from_safetensors(bytes: &[u8]) -> Result<Self, String> {
        let file = SafeTensors::deserialize(bytes)
            .map_err(|error| format!("is not a whole safetensors file ({error})"))?;
        let tensors = file.tensors();
        Self::stack(
            tensors.iter().map(|(name, one)| (&**name, one.dtype(), one.shape(), one.data())),
        )
    }
}

/// The layer that a key names: a bare number, or the first after a word such as `layer` or `blocks`.
/// The digit of `gpt2` or `v1` is none.
fn layer_of(key: &str) -> Option<usize> {
    const WORDS: [&str; 6] = ["layer", "layers", "block", "blocks", "h", "l"];
    let key = key.to_ascii_lowercase();
    let words: Vec<_> = key.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    let after_word = |(index, word): (usize, &&str)| {
        let stem = word.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = if stem == *word { words.get(index + 1)? } else { &word[stem.len()..] };
        digits.parse().ok().filter(|_| WORDS.contains(&stem))
    };
    key.parse().ok().or_else(|| words.iter().enumerate().find_map(after_word))
}

fn not_numbered<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.collect();
    format!(
        "holds {} tensors ({}); expected one, or several that are numbered from 0, or to steer \
         with, one for each layer under a key such as `3` or `blocks.3.hook_resid_pre`",
        names.len(),
        excerpt(&names.join(", "))
    )
}

fn floats(dtype: Dtype, data: &[u8]) -> Result<Vec<f32>, String> {
    Ok(match dtype {
        Dtype::F16 => widen(data, |bytes| half::f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => widen(data, |bytes| half::bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F32 => widen(data, f32::from_le_bytes),
        Dtype::F64 => widen(data, |bytes| f64::from_le_bytes(bytes) as f32),
        other => return Err(format!("holds {other}; expected F16, BF16, F32 or F64")),
    })
}

fn widen<const N: usize>(data: &[u8], element: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    data.as_chunks().0.iter().copied().map(element).collect()
}

/// The header is a Python literal, whose parser recurses without a bound and whose sizes are
/// multiplied unchecked. That of a plain array has version 1, two opening brackets and few digits.
fn has_plain_npy_header(bytes: &[u8]) -> bool {
    let [_, _, _, _, _, _, 1, _, low, high, rest @ ..] = bytes else { return false };
    let Some(header) = rest.get(..u16::from_le_bytes([*low, *high]).into()) else { return false };
    let brackets = header.iter().filter(|byte| b"{[(".contains(byte)).count();
    let digits = header.iter().filter(|byte| byte.is_ascii_digit()).count();
    brackets == 2 && digits < 20 && !header.contains(&b'x')
}

/// Reorders values in which the first axis runs fastest, as NumPy saves a transposed array.
fn from_fortran_order(values: &[f32], shape: &[usize]) -> Vec<f32> {
    let stored_index = |mut index: usize| {
        let mut stored = 0;
        for &length in shape.iter().rev() {
            stored = stored * length + index % length;
            index /= length;
        }
        stored
    };
    (0..values.len()).map(|index| values[stored_index(index)]).collect()
}

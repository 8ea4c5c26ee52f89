//! Vectors in files: JSON, NumPy's `.npy`, safetensors, or what `torch.save` wrote. The file's
//! content says which.

use std::path::Path;

use npyz::{NpyFile, Order};
use safetensors::{Dtype, SafeTensors};

use super::printable::excerpt;
use crate::{Activations, Error, Result, checkpoint::formats::torch, limits, read};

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
    let bytes = read::bytes(path, limits::TASK_BYTES)?;
    let array = match &bytes[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Array::from_npy(&bytes),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Array::from_safetensors(&bytes),
        [b'G', b'G', b'U', b'F', ..] => {
            Err("is a GGUF control vector, which is not read; save it as .npy or safetensors"
                .into())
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
    let Array { shape, values } = array.map_err(|problem| Error::file(path, problem))?;
    if values.is_empty() {
        return Err(Error::file(path, "holds no numbers"));
    }
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Error::file(path, "holds NaN, infinity, or a number too large for f32"));
    }
    // A column is one vector too.
    let width = if shape.contains(&values.len()) {
        values.len()
    } else {
        shape.last().map_or(1, |&last| last)
    };
    Activations::new(values, width)
}

/// An array from a file, with its last axis running fastest.
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Array {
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
            return Ok(Self { shape: vec![values.len()], values });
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
            None => Ok(Self { shape: vec![rows.len(), width], values: rows.concat() }),
        }
    }

    /// The one tensor of a file, or those whose names end in the numbers from 0 on, as rows.
    fn stack<'a>(
        tensors: impl Iterator<Item = (&'a str, Dtype, &'a [usize], &'a [u8])>,
    ) -> Result<Self, String> {
        let number = |name: &str| {
            let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
            name[stem.len()..].parse::<usize>().ok()
        };
        let mut tensors: Vec<_> = tensors.collect();
        tensors.sort_by_key(|&(name, ..)| (number(name), name));
        if let [(_, dtype, shape, data)] = tensors[..] {
            return Ok(Self { shape: shape.into(), values: floats(dtype, data)? });
        }
        if !tensors.iter().enumerate().all(|(index, (name, ..))| number(name) == Some(index)) {
            let names: Vec<_> = tensors.iter().map(|&(name, ..)| name).collect();
            return Err(format!(
                "holds {} tensors ({}); expected one, or one for each layer, numbered from 0",
                names.len(),
                excerpt(&names.join(", "))
            ));
        }
        Self::of_rows(
            tensors
                .into_iter()
                .map(|(_, dtype, _, data)| floats(dtype, data))
                .collect::<Result<_, _>>()?,
        )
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
        Ok(Self { shape, values })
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

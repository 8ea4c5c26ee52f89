//! What a pickle from `torch.save` says about its tensors.
//!
//! A tensor is pickled as a call, `_rebuild_tensor_v2(storage, offset, shape, strides, …)`. Its
//! storage is a reference to bytes outside the pickle, `("storage", type, key, device, length)`.

use std::{collections::BTreeMap, path::Path};

use safetensors::Dtype;

use super::pickle::{Id, NAME_BYTES, Object, Pickle};
use crate::{
    Error, Result,
    checkpoint::formats::strided::{RANK, View},
};

/// The keys under which training scripts keep the state dict, beside the optimiser and the step.
const WRAPPERS: [&str; 5] = ["state_dict", "model_state_dict", "model", "module", "model_state"];
/// The most wrappers around a state dict.
const WRAPPER_DEPTH: usize = 4;

/// The classes of storage in `torch`.
const STORAGES: [(&str, Dtype); 10] = [
    ("FloatStorage", Dtype::F32),
    ("HalfStorage", Dtype::F16),
    ("BFloat16Storage", Dtype::BF16),
    ("DoubleStorage", Dtype::F64),
    ("BoolStorage", Dtype::BOOL),
    ("ByteStorage", Dtype::U8),
    ("CharStorage", Dtype::I8),
    ("ShortStorage", Dtype::I16),
    ("IntStorage", Dtype::I32),
    ("LongStorage", Dtype::I64),
];

/// The types in `torch`, which a tensor names if its storage is untyped.
const DTYPES: [(&str, Dtype); 15] = [
    ("float32", Dtype::F32),
    ("float16", Dtype::F16),
    ("bfloat16", Dtype::BF16),
    ("float64", Dtype::F64),
    ("float8_e4m3fn", Dtype::F8_E4M3),
    ("float8_e5m2", Dtype::F8_E5M2),
    ("bool", Dtype::BOOL),
    ("uint8", Dtype::U8),
    ("uint16", Dtype::U16),
    ("uint32", Dtype::U32),
    ("uint64", Dtype::U64),
    ("int8", Dtype::I8),
    ("int16", Dtype::I16),
    ("int32", Dtype::I32),
    ("int64", Dtype::I64),
];

fn dtype_named(table: &[(&str, Dtype)], name: &str) -> Option<Dtype> {
    table.iter().find(|(entry, _)| *entry == name).map(|(_, dtype)| *dtype)
}

/// Whether a global describes a tensor or plain data. No name here belongs to two modules with two
/// meanings, so the rest of this file tells them apart by name alone.
pub fn is_known(module: &str, name: &str) -> bool {
    match module {
        "torch" => {
            matches!(name, "Size" | "Tensor" | "device")
                || dtype_named(&STORAGES, name).or(dtype_named(&DTYPES, name)).is_some()
        }
        "torch._utils" => matches!(
            name,
            "_rebuild_tensor"
                | "_rebuild_tensor_v2"
                | "_rebuild_tensor_v3"
                | "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
        ),
        "torch._tensor" => name == "_rebuild_from_type_v2",
        "torch.storage" => name == "UntypedStorage",
        // Protocol 2 has no instruction for a set or for bytes, and writes these calls instead.
        "__builtin__" | "builtins" => matches!(name, "set" | "bytes"),
        "_codecs" => name == "encode",
        _ => false,
    }
}

/// A buffer that any number of tensors may view.
pub struct Storage<'a> {
    pub key: &'a str,
    pub dtype: Dtype,
}

impl<'a> Storage<'a> {
    /// Reads the tuple that stands for a storage.
    pub fn from_reference(pickle: &Pickle<'a>, reference: Id) -> Option<Self> {
        let &[tag, class, key, _device, _length, ref parent @ ..] = pickle.sequence(reference)?
        else {
            return None;
        };
        // Before PyTorch 0.4 a storage could be a part of another, which is not read.
        let is_whole = parent.first().is_none_or(|&id| matches!(pickle.get(id), Object::None));
        let dtype = match pickle.global(class)? {
            "UntypedStorage" => Dtype::U8,
            class => dtype_named(&STORAGES, class)?,
        };
        let key = pickle.text(key).filter(|key| key.len() <= NAME_BYTES)?;
        (is_whole && pickle.text(tag)? == "storage").then_some(Self { key, dtype })
    }
}

/// A tensor's storage, by its key, and where in it the elements are.
pub type Tensor<'a> = (&'a str, View);

/// The state dict's tensors, by name.
pub fn tensors<'a>(path: &Path, pickle: &Pickle<'a>) -> Result<BTreeMap<&'a str, Tensor<'a>>> {
    let expected = format!(
        "expected a dict from names to tensors, alone or under one of the keys {WRAPPERS:?}"
    );
    let refuse = |problem: &str| Error::file(path, format!("{problem}; {expected}"));
    let state_dict =
        pickle.dict(unwrap(path, pickle)?).ok_or_else(|| refuse("it holds no dict"))?;
    let mut tensors = BTreeMap::new();
    for &[key, value] in state_dict {
        let name = pickle.text(key).filter(|name| name.len() <= NAME_BYTES);
        let name = name.filter(|name| !name.contains(char::is_control));
        let name = name.ok_or_else(|| refuse("one of its keys is not a name"))?;
        // A step count or a version beside the tensors holds no weights. A container might.
        if is_scalar(pickle.get(value)) {
            continue;
        }
        let tensor = tensor(pickle, value);
        tensors.insert(
            name,
            tensor.ok_or_else(|| refuse(&format!("`{name}` is not a plain tensor")))?,
        );
    }
    if tensors.is_empty() {
        return Err(refuse("it holds no tensors"));
    }
    Ok(tensors)
}

/// A lone tensor, or those of a list or a dict, as people save steering vectors.
pub fn plain_tensors<'a>(path: &Path, pickle: &Pickle<'a>) -> Result<Vec<(String, Tensor<'a>)>> {
    let name = |key| name_of(pickle, key);
    let named: Vec<(Option<String>, Id)> = match pickle.get(pickle.root) {
        Object::Sequence(items) => {
            // A place in a list is no key, so its name is not a bare number.
            let names = (0..).map(|index: usize| Some(format!("item {index}")));
            names.zip(items.iter().copied()).collect()
        }
        Object::Dict(entries) => entries.iter().map(|&[key, value]| (name(key), value)).collect(),
        _ => vec![(Some(String::new()), pickle.root)],
    };
    let tensors = named.into_iter().filter(|&(_, value)| !is_scalar(pickle.get(value)));
    let tensors = tensors.map(|(name, value)| name.zip(tensor(pickle, value)));
    let expected = "expected a tensor, or a list or a dict of tensors";
    tensors.collect::<Option<_>>().ok_or_else(|| Error::file(path, expected))
}

/// A key that is a text or a number.
fn name_of(pickle: &Pickle, key: Id) -> Option<String> {
    let text = pickle.text(key).filter(|name| name.len() <= NAME_BYTES).map(String::from);
    text.or_else(|| Some(pickle.count(key)?.to_string()))
}

/// The tensors of a dict and of the dicts in it. Their integers and short texts go into `plain`.
#[cfg(feature = "analysis")]
pub fn nested<'a>(
    path: &Path,
    pickle: &Pickle<'a>,
    plain: &mut serde_json::Map<String, serde_json::Value>,
) -> Result<Vec<(String, Tensor<'a>)>> {
    let entries = |dict| {
        let entries = pickle.dict(dict).unwrap_or_default().iter();
        entries.filter_map(|&[key, value]| Some((name_of(pickle, key)?, value)))
    };
    let inner = entries(pickle.root).flat_map(|(outer, dict)| {
        entries(dict).map(move |(inner, value)| (format!("{outer}.{inner}"), value))
    });
    let mut tensors = Vec::new();
    // Many keys may stand for one dict, so the file's size is no bound on this.
    const MOST: usize = 1 << 16;
    let sizes = entries(pickle.root).map(|(_, dict)| 1 + pickle.dict(dict).map_or(0, <[_]>::len));
    if sizes.sum::<usize>() > MOST {
        return Err(Error::file(path, format!("it has more than {MOST} entries")));
    }
    for (name, value) in entries(pickle.root).chain(inner) {
        match *pickle.get(value) {
            Object::Integer(number) => plain.extend([(name, number.into())]),
            Object::Text(text) if text.len() <= NAME_BYTES => plain.extend([(name, text.into())]),
            _ => tensors.extend(tensor(pickle, value).map(|tensor| (name, tensor))),
        }
    }
    Ok(tensors)
}

fn is_scalar(object: &Object) -> bool {
    matches!(object, Object::None | Object::Integer(_) | Object::Text(_) | Object::OtherScalar)
}

/// The object inside all the wrappers.
fn unwrap(path: &Path, pickle: &Pickle) -> Result<Id> {
    let mut outer = pickle.root;
    for _ in 0..WRAPPER_DEPTH {
        let mut inner = WRAPPERS.iter().filter_map(|key| {
            let value = pickle.entry(outer, key)?;
            // Under `model` there may just as well be the model's settings.
            let holds_more_than_scalars =
                pickle.dict(value)?.iter().any(|&[_, item]| !is_scalar(pickle.get(item)));
            holds_more_than_scalars.then_some((key, value))
        });
        match (inner.next(), inner.next()) {
            (None, _) => break,
            (Some((_, value)), None) => outer = value,
            (Some((first, _)), Some((second, _))) => {
                let problem = format!(
                    "both `{first}` and `{second}` could be the state dict; save the right one alone"
                );
                return Err(Error::file(path, problem));
            }
        }
    }
    Ok(outer)
}

fn tensor<'a>(pickle: &Pickle<'a>, id: Id) -> Option<Tensor<'a>> {
    let (function, arguments) = match pickle.call(id)? {
        ("_rebuild_parameter" | "_rebuild_parameter_with_state", &[data, ..]) => {
            pickle.call(data)?
        }
        // A tensor with attributes of its own holds the usual function and arguments.
        ("_rebuild_from_type_v2", &[function, _class, arguments, _attributes]) => {
            (pickle.global(function)?, pickle.sequence(arguments)?)
        }
        call => call,
    };
    let &[storage, offset, shape, strides, ref rest @ ..] = arguments else { return None };
    let &Object::Persistent(reference) = pickle.get(storage) else { return None };
    let storage = Storage::from_reference(pickle, reference)?;
    // A further argument marks a tensor as negated or conjugated, so that its stored values are not
    // its values. Such a tensor matches nothing here.
    let dtype = match (function, rest) {
        ("_rebuild_tensor", []) => storage.dtype,
        ("_rebuild_tensor_v2", [_requires_grad, _hooks]) => storage.dtype,
        ("_rebuild_tensor_v3", &[_requires_grad, _hooks, dtype]) => {
            dtype_named(&DTYPES, pickle.global(dtype)?)?
        }
        _ => return None,
    };
    let view = View {
        dtype,
        offset: pickle.count(offset)?,
        shape: counts(pickle, shape)?,
        strides: counts(pickle, strides)?,
    };
    (view.shape.len() == view.strides.len()).then_some((storage.key, view))
}

/// A shape or its strides, as a tuple or a `torch.Size`.
fn counts(pickle: &Pickle, id: Id) -> Option<Vec<usize>> {
    let tuple = match pickle.call(id) {
        Some(("Size", &[tuple])) => tuple,
        _ => id,
    };
    let items = pickle.sequence(tuple).filter(|items| items.len() <= RANK)?;
    items.iter().map(|&item| pickle.count(item)).collect()
}

//! The formats in which an implementation computes.

use std::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::{Error, Result, error::ensure, kernels::Dtype};

/// How numbers are rounded, from the finest to the coarsest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Format {
    #[default]
    F32,
    F16,
    Bf16,
    /// Blocks of bytes with a scale each. What is not rounded so is taken to be in `f16`.
    Q8,
}

impl Format {
    /// The largest relative error of one rounding.
    pub fn unit(self) -> f64 {
        match self {
            Self::F32 => 1.0 / 16_777_216.0,
            Self::F16 | Self::Q8 => 1.0 / 2048.0,
            Self::Bf16 => 1.0 / 256.0,
        }
    }

    /// Whether a number needs no rounding.
    pub fn holds(self, x: f64) -> bool {
        x == match self {
            Self::F32 => f64::from(x as f32),
            Self::F16 | Self::Q8 => f16::from_f32(x as f32).to_f64(),
            Self::Bf16 => bf16::from_f32(x as f32).to_f64(),
        }
    }

    /// The format of values of a type, or of the activations that llama.cpp multiplies them by.
    pub fn of(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::F16 => Self::F16,
            Dtype::Bf16 => Self::Bf16,
            _ => Self::Q8,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = [Self::F32, Self::F16, Self::Bf16, Self::Q8].into_iter();
        let known = all.find(|format| format.to_string().eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| Error::Input(format!("{name:?} is not one of f32, f16, bf16, q8")))
    }
}

/// The precision in which an implementation computes. Sums are taken to run in `f32`.
///
/// It is one format, or one for each part: the `products`, the `cache` of keys and values, and the
/// `stream`. Products and the cache may be `q8`, which is blocks of bytes as in llama.cpp. A stream
/// that is not named is `f32`, products are like the stream, and the cache is like the products.
///
/// ```
/// use residuum::reference::Precision;
///
/// let mixed: Precision = "products=bf16".parse()?;
/// assert_eq!(mixed.to_string(), "products=bf16,cache=bf16,stream=f32");
/// assert_eq!("stream=f16".parse::<Precision>()?, Precision::F16);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Precision {
    pub(super) products: Format,
    pub(super) cache: Format,
    pub(super) stream: Format,
}

impl Precision {
    /// 24 significant bits throughout.
    pub const F32: Self = Self::throughout(Format::F32);
    /// 11 significant bits throughout. It serves for TF32 too.
    pub const F16: Self = Self::throughout(Format::F16);
    /// 8 significant bits throughout.
    #[expect(non_upper_case_globals, reason = "it is spelled as `Dtype::Bf16` is")]
    pub const Bf16: Self = Self::throughout(Format::Bf16);

    pub(super) const fn throughout(format: Format) -> Self {
        Self { products: format, cache: format, stream: format }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { products, cache, stream } = self;
        if *self == Self::throughout(*stream) {
            return stream.fmt(f);
        }
        f.pad(&format!("products={products},cache={cache},stream={stream}"))
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const PARTS: [&str; 3] = ["products", "cache", "stream"];
        let mut formats = [None; 3];
        for item in text.split(',') {
            let (part, format) = item.split_once('=').unwrap_or(("stream", item));
            let Some(index) = PARTS.iter().position(|known| *known == part.trim()) else {
                return Err(Error::Input(format!("{part:?} is not one of {}", PARTS.join(", "))));
            };
            let earlier = formats[index].replace(format.parse()?);
            ensure!(earlier.is_none(), "{text:?} gives two precisions for the {}", PARTS[index]);
        }
        let stream = formats[2].unwrap_or_default();
        ensure!(stream != Format::Q8, "the stream cannot be q8: write products=q8");
        let products = formats[0].unwrap_or(stream);
        let cache =
            formats[1].unwrap_or(if products == Format::Q8 { Format::F16 } else { products });
        Ok(Self { products, cache, stream })
    }
}

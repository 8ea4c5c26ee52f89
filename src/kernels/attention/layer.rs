//! The settings of one layer's attention, and what they do to a query or a key before its scores.

use crate::{
    Result,
    error::ensure,
    kernels::{
        Kernels, Norm, Rotary,
        norm::Normalize,
        simd::{Job, Simd},
    },
    limits,
};

/// The index of the queries' norm in [`CausalAttention::norms`].
pub(super) const QUERY: usize = 0;
/// The index of the keys' norm.
pub(super) const KEY: usize = 1;

/// One layer's attention, for [`Kernels::attend`].
///
/// ```
/// use residuum::kernels::{CausalAttention, Rotary};
///
/// let rotary = Rotary::new(10_000.0, 64, 4096)?;
/// let layer = CausalAttention::new(32, 8, 64)?.window(512)?.rotary(&rotary)?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CausalAttention<'a> {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) d_head: usize,
    pub(crate) scale: f32,
    pub(crate) cap: Option<f32>,
    /// For each head, a score that joins its softmax and has no value.
    pub(crate) sinks: Option<&'a [f32]>,
    pub(crate) window: usize,
    pub(crate) norms: Option<&'a [Norm; 2]>,
    pub(crate) rotary: Option<&'a Rotary>,
}

impl<'a> CausalAttention<'a> {
    /// Plain attention, whose scores are scaled by `1 / √d_head`. Each key-value head serves
    /// `heads / kv_heads` neighbouring heads.
    ///
    /// # Errors
    /// If a size is zero or past its [limit](crate::limits), or `kv_heads` does not divide `heads`.
    pub fn new(heads: usize, kv_heads: usize, d_head: usize) -> Result<Self> {
        ensure!(heads > 0 && d_head > 0, "attention needs at least one head of one dimension");
        ensure!(
            heads.is_multiple_of(kv_heads),
            "{heads} heads cannot share {kv_heads} key-value heads equally"
        );
        limits::check("the number of heads", heads, limits::HEADS)?;
        limits::check("the width of a head", d_head, limits::WIDTH)?;
        let scale = (1.0 / (d_head as f64).sqrt()) as f32;
        let window = usize::MAX;
        Ok(Self {
            heads,
            kv_heads,
            d_head,
            scale,
            cap: None,
            sinks: None,
            window,
            norms: None,
            rotary: None,
        })
    }

    /// Multiplies the product of a query and a key by this factor instead.
    ///
    /// # Errors
    /// If it is not positive and finite.
    pub fn scale(self, scale: f32) -> Result<Self> {
        ensure!(scale > 0.0 && scale.is_finite(), "the scale is {scale}; expected more than 0");
        Ok(Self { scale, ..self })
    }

    /// Turns each scaled score `s` into `cap · tanh(s / cap)`.
    ///
    /// # Errors
    /// If the cap is not positive and finite.
    pub fn cap(self, cap: f32) -> Result<Self> {
        ensure!(cap > 0.0 && cap.is_finite(), "the cap is {cap}; expected more than 0");
        Ok(Self { cap: Some(cap), ..self })
    }

    /// Lets a query see only so many keys, its own included.
    ///
    /// # Errors
    /// If that is none.
    pub fn window(self, window: usize) -> Result<Self> {
        ensure!(window > 0, "a window needs at least the query's own key");
        Ok(Self { window, ..self })
    }

    /// Puts each head's query through the first norm and its key through the second, before any
    /// rotation.
    ///
    /// # Errors
    /// If one is not as wide as a head.
    pub fn norms(self, norms: &'a [Norm; 2]) -> Result<Self> {
        let d_head = self.d_head;
        ensure!(
            norms.iter().all(|norm| norm.gain.len() == d_head),
            "the norms of queries and keys need {d_head} gains each"
        );
        Ok(Self { norms: Some(norms), ..self })
    }

    /// Rotates queries and keys by their positions.
    ///
    /// # Errors
    /// If it turns more dimensions than a head has.
    pub fn rotary(self, rotary: &'a Rotary) -> Result<Self> {
        rotary.check_width(self.d_head)?;
        Ok(Self { rotary: Some(rotary), ..self })
    }

    /// A head's columns in a row of queries, keys, values or `z`.
    #[inline(always)]
    pub(super) fn columns(&self, head: usize) -> std::ops::Range<usize> {
        head * self.d_head..(head + 1) * self.d_head
    }
}

impl Kernels {
    /// Sets `out` to one head's query or key as it enters a score: after its norm, and rotated for
    /// `position`. `which` is [`QUERY`] or [`KEY`].
    pub(super) fn prepare(
        &self,
        layer: &CausalAttention,
        which: usize,
        position: usize,
        stored: &[f32],
        out: &mut [f32],
    ) {
        self.backend.run(Prepare { layer, which, position, stored, out });
    }
}

/// The job of [`Kernels::prepare`].
pub(super) struct Prepare<'a> {
    pub layer: &'a CausalAttention<'a>,
    pub which: usize,
    pub position: usize,
    pub stored: &'a [f32],
    pub out: &'a mut [f32],
}

impl Job for Prepare<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { layer, which, position, stored, out } = self;
        match layer.norms {
            Some(norms) => simd.run(Normalize(&norms[which], stored, out)),
            None => out.copy_from_slice(stored),
        }
        if let Some(rotary) = layer.rotary {
            rotary.rotate(simd, position, out);
        }
    }
}

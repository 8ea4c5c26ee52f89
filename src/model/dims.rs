//! A model's sizes.

use std::ops::Range;

use super::attention::Qkv;

/// A model's sizes.
///
/// In Gemma 4 and Qwen3.5 the heads and the neurons differ from layer to layer. The fields then hold
/// the largest of each, and [`of_layer`](Self::of_layer) gives one layer's own.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let dims = model.dims();
/// assert_eq!(dims.columns(1), dims.d_head..2 * dims.d_head);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dims {
    /// Layers; there may be none.
    pub layers: usize,
    /// Attention heads in a layer.
    pub heads: usize,
    /// Key-value heads in a layer: fewer than `heads` under grouped-query attention.
    pub kv_heads: usize,
    /// The width of a head.
    pub d_head: usize,
    /// The width of the residual stream.
    pub d_model: usize,
    /// Neurons in an MLP. In a mixture of experts they are those of all the experts, one expert
    /// after another, and a layer that has fewer is padded with neurons that are always zero.
    pub d_mlp: usize,
    /// Experts in a layer that has them, a shared one included, and otherwise zero.
    pub experts: usize,
    /// The width of a per-layer embedding, in a model that has them, and otherwise zero.
    pub d_ple: usize,
    /// Tokens in the vocabulary.
    pub vocab: usize,
    /// The most tokens in a prompt.
    pub context: usize,
    /// Set in the sizes of one DeltaNet layer.
    pub(crate) delta_keys: Option<DeltaKeys>,
    pub(crate) by_layer: Option<ByLayer>,
}

/// A DeltaNet's queries and keys. Each head has a value of its own, and shares these with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeltaKeys {
    pub heads: usize,
    pub width: usize,
    /// Whether head `h` reads key `h mod heads`, as in a GGUF, so that neighbours do not share one.
    pub take_turns: bool,
}

/// The sizes of layers that are not all alike. It has a fixed size, so that [`Dims`] can be copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ByLayer {
    shapes: [LayerShape; 4],
    shape_of_layer: [u8; Dims::MOST_UNLIKE_LAYERS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct LayerShape {
    heads: usize,
    kv_heads: usize,
    d_head: usize,
    d_mlp: usize,
    delta_keys: Option<DeltaKeys>,
}

impl Dims {
    pub(crate) const MOST_UNLIKE_LAYERS: usize = 128;

    /// These sizes, in a model whose layers have those of `layers`. There are none if the layers differ
    /// and are too many, or have more than four shapes.
    pub(crate) fn with_layers(self, layers: impl IntoIterator<Item = Self>) -> Option<Self> {
        let shape = |Self { heads, kv_heads, d_head, d_mlp, delta_keys, .. }| LayerShape {
            heads,
            kv_heads,
            d_head,
            d_mlp,
            delta_keys,
        };
        let layers = Vec::from_iter(layers.into_iter().map(shape));
        let Some(&first) = layers.first() else { return Some(self) };
        if first.delta_keys.is_none() && layers.iter().all(|&layer| layer == first) {
            return Some(self.with_shape(first));
        }
        let mut shapes = Vec::new();
        let mut by_layer =
            ByLayer { shapes: [first; 4], shape_of_layer: [0; Self::MOST_UNLIKE_LAYERS] };
        for (layer, &shape) in layers.iter().enumerate() {
            if !shapes.contains(&shape) {
                *by_layer.shapes.get_mut(shapes.len())? = shape;
                shapes.push(shape);
            }
            let index = shapes.iter().position(|&known| known == shape)?;
            *by_layer.shape_of_layer.get_mut(layer)? = index as u8;
        }
        let most = |size: fn(&LayerShape) -> usize| shapes.iter().map(size).max().unwrap_or(0);
        Some(Self {
            heads: most(|shape| shape.heads),
            kv_heads: most(|shape| shape.kv_heads),
            d_head: most(|shape| shape.d_head),
            d_mlp: most(|shape| shape.d_mlp),
            delta_keys: None,
            by_layer: Some(by_layer),
            ..self
        })
    }

    #[inline]
    fn with_shape(&self, shape: LayerShape) -> Self {
        let LayerShape { heads, kv_heads, d_head, d_mlp, delta_keys } = shape;
        Self { heads, kv_heads, d_head, d_mlp, delta_keys, by_layer: None, ..*self }
    }

    /// The sizes with one layer's own heads and neurons.
    #[inline]
    #[must_use]
    pub fn of_layer(&self, layer: usize) -> Self {
        let Some(ByLayer { shapes, shape_of_layer }) = &self.by_layer else {
            return Self { by_layer: None, ..*self };
        };
        self.with_shape(shapes[shape_of_layer.get(layer).map_or(0, |&index| index.into())])
    }

    /// Each layer's own sizes.
    pub fn each_layer(&self) -> impl Iterator<Item = Self> + Clone {
        (0..self.layers).map(|layer| self.of_layer(layer))
    }

    /// Whether [`of_layer`](Self::of_layer) can give anything else than these sizes.
    pub fn differ_by_layer(&self) -> bool {
        self.by_layer.is_some()
    }

    /// The sizes of [`Model::ungrouped`](crate::Model::ungrouped).
    #[must_use]
    pub fn ungrouped(&self) -> Self {
        let mut dims = Self { kv_heads: self.heads, ..*self };
        let shapes = dims.by_layer.iter_mut().flat_map(|by_layer| &mut by_layer.shapes);
        shapes.for_each(|shape| shape.kv_heads = shape.heads);
        dims
    }

    /// Which of a layer's queries, keys or values a head reads.
    pub fn head_read_by(&self, head: usize, input: Qkv) -> usize {
        match (input, self.delta_keys) {
            (Qkv::Query | Qkv::Key, Some(keys)) if keys.take_turns => head % keys.heads,
            (Qkv::Query | Qkv::Key, Some(keys)) => head / (self.heads / keys.heads).max(1),
            (Qkv::Query, None) => head,
            _ => self.kv_head(head),
        }
    }

    /// Where a head lies in a row of queries, keys, values or `z`. If the layers differ, see
    /// [`Site::columns`](crate::Site::columns).
    pub fn columns(&self, head: usize) -> Range<usize> {
        let start = head.saturating_mul(self.d_head);
        start..start.saturating_add(self.d_head)
    }

    /// The key-value head that a head reads.
    pub fn kv_head(&self, head: usize) -> usize {
        head / self.group_size()
    }

    /// The heads that read a key-value head.
    pub(crate) fn heads_of(&self, kv_head: usize) -> Range<usize> {
        kv_head * self.group_size()..(kv_head + 1) * self.group_size()
    }

    /// How many heads share each key-value head. The fields are public, so neither may be trusted
    /// to be positive.
    fn group_size(&self) -> usize {
        (self.heads / self.kv_heads.max(1)).max(1)
    }
}

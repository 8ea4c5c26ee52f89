//! All that decides a random model.

#[derive(Clone, Debug)]
pub struct Spec {
    pub family: &'static str,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub d_head: usize,
    pub d_model: usize,
    pub d_mlp: usize,
    pub vocab: usize,
    pub context: usize,
    pub activation: &'static str,
    pub dtype: &'static str,
    /// The window of Mistral and Gemma 2.
    pub window: usize,
    /// The family's option, which its function in `draw.rs` describes.
    pub variant: bool,
    pub seed: u64,
}

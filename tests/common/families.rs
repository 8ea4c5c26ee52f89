//! The families that the tests know, and how a model of each is made.

use std::path::Path;

use residuum::Model;

use super::{
    checkpoint::Checkpoint,
    draw::{self, Draw},
    spec::Spec,
};

/// The property tests, the digests and the test of thread counts run on each of these.
///
/// A new family needs only a line at the end, which names its tiny checkpoint. To have it
/// tried in other shapes as well, give it a function in `draw.rs` instead.
pub const EVERY_FAMILY: &[Family] = &[
    Family::drawn("gpt2", draw::gpt2, Heads::Plain),
    Family::drawn("gpt_neox", draw::gpt_neox, Heads::Plain),
    Family::drawn("llama", draw::llama, Heads::Grouped),
    Family::drawn("mistral", draw::mistral, Heads::Grouped),
    Family::drawn("qwen2", draw::qwen2, Heads::Grouped),
    Family::drawn("qwen3", draw::qwen3, Heads::Grouped),
    Family::drawn("gemma2", draw::gemma2, Heads::Grouped),
    Family::drawn("olmo2", draw::olmo2, Heads::Grouped),
    Family::drawn("qwen3_moe", draw::qwen3_moe, Heads::Grouped),
    Family::drawn("gptj", draw::gptj, Heads::Plain),
    Family::drawn("toy", draw::toy_without_mlps, Heads::Plain),
    Family::stored("gemma", "gemma"),
    Family::stored("gemma3", "gemma3-multimodal"),
    Family::stored("gemma3_text", "gemma3"),
    Family::stored("gpt_neo", "gpt-neo-bin"),
    Family::stored("mixtral", "mixtral"),
    Family::stored("olmoe", "olmoe"),
    Family::stored("opt", "opt-bin"),
    Family::stored("phi", "phi-qk-norms"),
    Family::stored("phi3", "phi3"),
    Family::stored("toy_with_mlps", "toy-gelu"),
    Family::drawn("olmo3", draw::olmo3, Heads::Grouped),
    Family::drawn("smollm3", draw::smollm3, Heads::Grouped),
    Family::drawn("gpt_oss", draw::gpt_oss, Heads::Grouped),
    Family::drawn("gemma4_text", draw::gemma4, Heads::Grouped),
    Family::stored("gemma4", "gemma4-multimodal"),
    Family::stored("gemma4_with_experts", "gemma4-moe"),
    Family::drawn("qwen3_5_text", draw::qwen3_5, Heads::Grouped),
    Family::stored("qwen3_5", "qwen3.5-multimodal"),
    Family::stored("qwen3_5_moe_text", "qwen3.5-moe"),
];

/// The families of the first release. All have dense MLPs, and norms only before a branch.
pub const FIRST_FAMILIES: [&str; 6] = ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"];

/// The names of all the families that a [`Spec`] can draw.
pub fn all_families() -> impl Iterator<Item = &'static str> + Clone {
    let is_drawn = |family: &&Family| matches!(family.weights, Weights::Drawn(..));
    EVERY_FAMILY.iter().filter(is_drawn).map(|family| family.name)
}

pub struct Family {
    /// The config's `model_type`, if it has one.
    pub name: &'static str,
    pub(super) weights: Weights,
}

#[derive(Clone, Copy)]
pub(super) enum Weights {
    /// A function draws them in any shape.
    Drawn(fn(&mut Draw), Heads),
    /// They lie in this folder of `tests/reference/families`.
    Stored(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Heads {
    /// Each head has its own keys and values, and the heads divide the stream.
    Plain,
    /// Heads may share keys and values, and the stream may have any width.
    Grouped,
}

impl Family {
    const fn drawn(name: &'static str, draw: fn(&mut Draw), heads: Heads) -> Self {
        Self { name, weights: Weights::Drawn(draw, heads) }
    }

    const fn stored(name: &'static str, folder: &'static str) -> Self {
        Self { name, weights: Weights::Stored(folder) }
    }

    /// One small model of this family.
    pub fn tiny(&self) -> Recipe {
        match self.weights {
            Weights::Drawn(..) => Recipe::Drawn(Spec::tiny(self.name)),
            Weights::Stored(folder) => Recipe::Stored(folder),
        }
    }
}

/// How to make one model. A property test that fails prints this.
#[derive(Clone, Debug)]
pub enum Recipe {
    Drawn(Spec),
    Stored(&'static str),
}

impl Recipe {
    pub fn model(&self) -> Model {
        match self {
            Self::Drawn(spec) => spec.model(),
            Self::Stored(folder) => {
                Model::load(Path::new("tests/reference/families").join(folder)).unwrap()
            }
        }
    }
}

impl Spec {
    pub fn tiny(family: &'static str) -> Self {
        let spec = Self {
            family,
            layers: 3,
            heads: 4,
            kv_heads: 2,
            d_head: 12,
            d_model: 48,
            d_mlp: 70,
            vocab: 45,
            context: 300,
            activation: "gelu",
            dtype: "F32",
            window: 19,
            variant: true,
            seed: 0,
        };
        spec.within_family()
    }

    pub fn gpt2_small() -> Self {
        Self {
            layers: 12,
            heads: 12,
            kv_heads: 12,
            d_head: 64,
            d_model: 768,
            d_mlp: 3072,
            vocab: 50257,
            context: 1024,
            activation: "gelu_new",
            ..Self::tiny("gpt2")
        }
    }

    /// The same, but with the sizes that its family derives from the others.
    pub(super) fn within_family(self) -> Self {
        match self.drawing().1 {
            Heads::Plain => {
                Self { kv_heads: self.heads, d_model: self.heads * self.d_head, ..self }
            }
            Heads::Grouped => self,
        }
    }

    fn drawing(&self) -> (fn(&mut Draw), Heads) {
        match EVERY_FAMILY.iter().find(|family| family.name == self.family) {
            Some(&Family { weights: Weights::Drawn(draw, heads), .. }) => (draw, heads),
            _ => panic!("no function draws the weights of {}", self.family),
        }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Draw::checkpoint(self, self.drawing().0)
    }

    pub fn model(&self) -> Model {
        self.checkpoint().load().unwrap()
    }
}

//! The usual mistakes of an implementation, each as a change to the model.

use super::{point::Point, step::Step};
use crate::{
    Model,
    SiteKind::{self, *},
    kernels::{Activation, Norm},
    model::{Block, Linear, Parts, Rope, Rotation, Scaling},
};

pub(super) struct Mistake {
    /// What it is, as a sentence without its full stop.
    pub words: String,
    pub change: Box<dyn Fn(&mut Parts) + Send + Sync>,
}

/// The mistakes that could be made in a step, where the fault first shows at `position`.
pub(super) fn possible_in(model: &Model, step: &Step, position: usize) -> Vec<Mistake> {
    let mut list = List { model, step, layers: step.layers(), mistakes: Vec::new() };
    list.of_norms();
    list.of_ends();
    if let Some(&layer) = list.layers.last() {
        list.of_rotation(&model.blocks()[layer]);
        list.of_attention(&model.blocks()[layer], position);
        list.of_mlp(&model.blocks()[layer]);
        list.of_tensors(layer);
    }
    list.mistakes
}

struct List<'a> {
    model: &'a Model,
    step: &'a Step,
    layers: Vec<usize>,
    mistakes: Vec<Mistake>,
}

type Pick<T> = fn(&mut Block) -> Option<&mut T>;

/// Each projection of a layer, after the site that it computes.
const PROJECTIONS: [(SiteKind, Pick<Linear>); 7] = [
    (Q, |block| Some(&mut block.attention.qkv[0])),
    (K, |block| Some(&mut block.attention.qkv[1])),
    (V, |block| Some(&mut block.attention.qkv[2])),
    (AttnRaw, |block| Some(&mut block.attention.output)),
    (MlpPre, |block| Some(&mut block.mlp.as_mut()?.network.parts_mut()[0].input)),
    (MlpLinear, |block| block.mlp.as_mut()?.network.parts_mut()[0].linear.as_mut()),
    (MlpRaw, |block| Some(&mut block.mlp.as_mut()?.network.parts_mut()[0].output)),
];

/// Each norm of a layer, after the site that it computes and its name.
const NORMS: [(SiteKind, &str, Pick<Norm>); 4] = [
    (AttnNormed, "before attention", |block| block.attention.norm_before.as_mut()),
    (AttnOut, "after attention", |block| block.attention.norm_after.as_mut()),
    (MlpNormed, "before the MLP", |block| block.mlp.as_mut()?.norm_before.as_mut()),
    (MlpOut, "after the MLP", |block| block.mlp.as_mut()?.norm_after.as_mut()),
];

impl List<'_> {
    fn add(&mut self, words: impl ToString, change: impl Fn(&mut Parts) + Send + Sync + 'static) {
        self.mistakes.push(Mistake { words: words.to_string(), change: Box::new(change) });
    }

    /// A mistake that is made in every layer.
    fn in_blocks(
        &mut self,
        words: impl ToString,
        change: impl Fn(&mut Block) + Send + Sync + 'static,
    ) {
        self.add(words, move |parts| parts.blocks.iter_mut().for_each(&change));
    }

    fn in_norms(
        &mut self,
        words: impl ToString,
        change: impl Fn(&mut Norm) + Send + Sync + 'static,
    ) {
        self.add(words, move |parts| {
            change(&mut parts.final_norm);
            for block in &mut parts.blocks {
                NORMS.iter().for_each(|(_, _, pick)| pick(block).into_iter().for_each(&change));
                let attention = &mut block.attention;
                let of_heads =
                    attention.qk_norms.iter_mut().chain(&mut attention.norms_across_heads);
                of_heads.flatten().for_each(&change);
            }
        });
    }

    fn has(&self, kind: SiteKind) -> bool {
        self.layers.iter().any(|&layer| self.step.contains(kind.at(layer)))
    }

    fn of_norms(&mut self) {
        let norm = self.model.final_norm();
        let own = norm.epsilon;
        let others = [0.0, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3].into_iter();
        for epsilon in others.filter(|epsilon| (epsilon - own).abs() > 0.01 * own) {
            let words = format!("The norm's epsilon is {epsilon:.0e}, not {own:.0e}");
            self.in_norms(words, move |norm| norm.epsilon = epsilon);
        }
        let centring = if norm.centred { "does not subtract" } else { "subtracts" };
        self.in_norms(format!("The norm {centring} the mean"), |norm| norm.centred ^= true);
        self.in_norms("The norm's gain is left out", |norm| norm.gain.fill(1.0));
        self.in_norms("The norm's bias is left out", |norm| norm.bias.fill(0.0));
        for (words, shift) in [("1 too large", 1.0), ("1 too small, as Gemma stores it", -1.0)] {
            let change =
                move |norm: &mut Norm| norm.gain.iter_mut().for_each(|gain| *gain += shift);
            self.in_norms(format!("The norm's gain is {words}"), change);
        }
        if self.model.blocks().iter().any(|block| block.attention.qk_norms.is_some()) {
            self.in_blocks("Each head's norm is left out", |block| block.attention.qk_norms = None);
        }
        if self.has(VNormed) && self.model.sites_of(VNormed).next().is_some() {
            self.in_blocks("The values' norm is left out", |block| {
                block.attention.value_norm = None
            });
        }
    }

    fn of_ends(&mut self) {
        if self.step.contains(Embed.at(0)) && self.model.embedding_scale() != 1.0 {
            self.add("The embedding is not scaled", |parts| parts.embed_scale = 1.0);
        }
        if self.has(ResidPost) && self.model.blocks().iter().any(|block| block.scale != 1.0) {
            self.in_blocks("The layer's scale is left out", |block| block.scale = 1.0);
        }
        if self.step.contains(Point::Logits) {
            self.add("The logits are not capped", |parts| parts.logit_cap = None);
            self.add("The unembedding's bias is left out", |parts| parts.unembed.bias = None);
            let words = "The unembedding is tied to the embedding, though it has its own weights";
            self.add(words, |parts| parts.unembed = parts.embed.clone());
        }
    }

    fn in_rope(
        &mut self,
        words: impl ToString,
        change: impl Fn(&mut Rope) + Send + Sync + 'static,
    ) {
        let dims = *self.model.dims();
        self.in_blocks(words, move |block| {
            if let Some(rotation) = &mut block.attention.rotation {
                let mut rope = rotation.rope.clone();
                change(&mut rope);
                *rotation = Rotation::new(rope, &dims);
            }
        });
    }

    fn of_rotation(&mut self, block: &Block) {
        let turns = |&layer: &usize| {
            self.step.contains(Point::RotatedQ(layer)) || self.step.contains(Point::RotatedK(layer))
        };
        let rotation = block.attention.rotation.as_ref().filter(|_| self.layers.iter().any(turns));
        let Some(Rotation { rope, .. }) = rotation.map(AsRef::as_ref) else { return };
        for base in
            [1e4, 5e4, 1e5, 1.3e5, 5e5, 1e6, 1e7].into_iter().filter(|&base| base != rope.theta)
        {
            let words = format!("The rotary base is {base}, not {}", rope.theta);
            self.in_rope(words, move |rope| rope.theta = base);
        }
        let mut pairings = ["one dimension from each half of a head", "neighbouring dimensions"];
        pairings.rotate_left(usize::from(!rope.interleaved));
        let words = format!("Rotary pairs {}, not {}", pairings[0], pairings[1]);
        self.in_rope(words, |rope| rope.interleaved ^= true);
        self.in_rope("The rotary scaling is left out", |rope| {
            (rope.scaling, rope.amplitude) = (Scaling::None, 1.0);
        });
        self.in_rope("The rotary scaling's attention factor is left out", |rope| {
            rope.amplitude = 1.0
        });
        for factor in [2.0, 4.0, 8.0, -1.0] {
            let words = match factor {
                ..0.0 => "Rotary turns the other way".into(),
                _ => format!("Rotary's positions are divided by {factor}"),
            };
            self.in_rope(words, move |rope| rope.scaling = Scaling::Linear { factor });
        }
        // The change is made in every layer, so it has to fit the narrowest heads.
        let d_head = self.model.dims().each_layer().map(|dims| dims.d_head).min().unwrap_or(0);
        for dims in
            [d_head, d_head / 2].into_iter().filter(|&dims| dims != rope.dims && dims % 2 == 0)
        {
            let words = format!("Rotary turns {dims} of a head's dimensions, not {}", rope.dims);
            self.in_rope(words, move |rope| {
                *rope = Rope { dims, scaling: Scaling::None, ..rope.clone() }
            });
        }
        self.in_blocks("The rotation is left out", |block| block.attention.rotation = None);
    }

    fn of_attention(&mut self, block: &Block, position: usize) {
        if !self.has(Scores) && !self.has(Pattern) {
            return;
        }
        let (dims, own) =
            (self.model.dims().of_layer(self.layers[self.layers.len() - 1]), block.attention.scale);
        let (d_head, d_model) = (dims.d_head as f64, dims.d_model as f64);
        let scales = [
            ("1", 1.0),
            ("1 / √d_head", d_head.sqrt().recip()),
            ("1 / d_head", d_head.recip()),
            ("1 / √d_model", d_model.sqrt().recip()),
        ];
        for (name, scale) in scales.into_iter().filter(|&(_, scale)| scale != own) {
            let words = format!("The scores are scaled by {name}, not by {own:.4}");
            self.in_blocks(words, move |block| block.attention.scale = scale);
        }
        self.in_blocks("The scores are not capped", |block| block.attention.score_cap = None);
        self.in_blocks("The sliding window is left out", |block| {
            block.attention.window = usize::MAX
        });
        // A window that is too short first shows at the position that equals it, or soon after.
        let shorter = position.saturating_sub(2).max(1)..=position;
        for window in shorter.chain(block.attention.window().map(|own| own + 1)) {
            let words = format!("A query sees {window} keys, its own included");
            self.in_blocks(words, move |block| block.attention.window = window);
        }
    }

    fn of_mlp(&mut self, block: &Block) {
        use Activation::*;
        let Some(mlp) = block.mlp() else { return };
        let name = |activation| match activation {
            Relu => "ReLU",
            Gelu => "the exact GELU",
            GeluTanh => "the tanh form of GELU",
            Silu => "SiLU",
            Tanh => "tanh",
            Sigmoid => "the sigmoid",
        };
        for activation in [Relu, Gelu, GeluTanh, Silu] {
            if self.has(MlpPost) && activation != mlp.activation {
                let words =
                    format!("The activation is {}, not {}", name(activation), name(mlp.activation));
                self.in_blocks(words, move |block| {
                    block.mlp.iter_mut().for_each(|mlp| mlp.activation = activation);
                });
            }
        }
        if mlp.network.is_gated() && (self.has(MlpPre) || self.has(MlpLinear)) {
            self.in_blocks("The MLP's gate and up projections are swapped", |block| {
                for part in block.mlp.iter_mut().flat_map(|mlp| mlp.network.parts_mut()) {
                    part.linear.iter_mut().for_each(|up| std::mem::swap(up, &mut part.input));
                }
            });
        }
        if self.has(MlpIn) {
            let order = if block.parallel { "after" } else { "beside" };
            self.in_blocks(format!("The MLP runs {order} attention"), |block| {
                block.parallel ^= true
            });
        }
    }

    /// Another layer's tensors are tried only in the last layer of the step.
    fn of_tensors(&mut self, layer: usize) {
        let blocks = self.model.blocks();
        let neighbours =
            [layer.wrapping_sub(1), layer + 1].into_iter().filter(|&at| at < blocks.len());
        for (kind, pick) in PROJECTIONS {
            let own = pick(&mut blocks[layer].clone()).filter(|_| self.has(kind)).cloned();
            let Some(Linear { name, shape, bias, .. }) = own else { continue };
            if bias.is_some() {
                self.in_blocks(
                    format!("The bias that goes with {name} is left out"),
                    move |block| {
                        pick(block).into_iter().for_each(|linear| linear.bias = None);
                    },
                );
            }
            if shape.inputs == shape.outputs {
                self.in_blocks(format!("{name} is transposed"), move |block| {
                    let is_square =
                        |linear: &&mut Linear| linear.shape.inputs == linear.shape.outputs;
                    let square = pick(block).filter(is_square);
                    square.into_iter().for_each(|linear| linear.shape = linear.shape.transposed());
                });
            }
            for other in neighbours.clone() {
                let theirs = pick(&mut blocks[other].clone()).cloned();
                let fits =
                    |t: &Linear| (t.shape.inputs, t.shape.outputs) == (shape.inputs, shape.outputs);
                let Some(theirs) = theirs.filter(fits) else { continue };
                self.add(format!("{} is used in place of {name}", theirs.name), move |parts| {
                    let own = pick(&mut parts.blocks[layer]);
                    own.into_iter()
                        .for_each(|own| *own = Linear { bias: own.bias.take(), ..theirs.clone() });
                });
            }
        }
        for (kind, place, pick) in NORMS {
            for other in neighbours.clone() {
                let theirs = pick(&mut blocks[other].clone()).filter(|_| self.has(kind)).cloned();
                let Some(theirs) = theirs else { continue };
                self.add(format!("The norm {place} is that of layer {other}"), move |parts| {
                    pick(&mut parts.blocks[layer])
                        .into_iter()
                        .for_each(|own| *own = theirs.clone());
                });
            }
        }
    }
}

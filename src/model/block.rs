//! What one layer has. Every setting may differ from layer to layer.

use super::{
    attention::Attention,
    description::{Description, Setting},
    linear::Linear,
    mlp::Mlp,
    ple::PerLayerEmbedding,
    site::{Kinds, SiteKind},
};

/// One layer: attention, and usually an MLP.
///
/// ```
/// use residuum::{Model, weights::Qkv};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let block = model.block(0)?;
/// let query_bias = block.attention().projection(Qkv::Query).bias();
/// assert_eq!(query_bias.map(<[f32]>::len), Some(model.dims().d_model));
/// assert!(block.mlp().is_some() && !block.is_parallel());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Block {
    pub(crate) attention: Attention,
    pub(crate) mlp: Option<Mlp>,
    pub(crate) parallel: bool,
    pub(crate) ple: Option<PerLayerEmbedding>,
    pub(crate) scale: f32,
}

impl Block {
    /// The plainest layer. A family sets what it has beyond this.
    pub(crate) fn new(attention: Attention, mlp: Option<Mlp>) -> Self {
        Self { attention, mlp, parallel: false, ple: None, scale: 1.0 }
    }

    /// The layer's attention.
    pub fn attention(&self) -> &Attention {
        &self.attention
    }

    /// The layer's MLP, unless the model is attention-only.
    pub fn mlp(&self) -> Option<&Mlp> {
        self.mlp.as_ref()
    }

    /// Whether the MLP reads the layer's input, beside attention, rather than after it.
    pub fn is_parallel(&self) -> bool {
        self.parallel
    }

    /// What the stream is multiplied by at the layer's end: 1, except in Gemma 4.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// The sites of this layer that a site is computed from.
    pub(crate) fn inputs(&self, kind: SiteKind) -> Kinds {
        use SiteKind::*;
        let has = |kind| self.lacks(kind).is_none();
        match kind {
            Scores if self.attention.lender.is_some() => Kinds::of(&[QNormed]),
            Ungated if self.attention.is_recurrent() => Kinds::of(&Attention::RECURRENT_INPUTS),
            Z if has(AttnGate) => Kinds::of(&[Ungated, AttnGate]),
            MlpIn if self.parallel => Kinds::of(&[ResidPre]),
            Routing if !has(kind) => Kinds::default(),
            MlpRaw if has(MlpParts) => Kinds::of(&[MlpParts]),
            MlpRaw if self.mlp().and_then(Mlp::biases_of_experts).is_some() => {
                Kinds::of(&[MlpPost, Routing])
            }
            ResidPost if has(PleOut) => Kinds::of(&[ResidLate, PleOut]),
            _ => kind.inputs(),
        }
    }

    /// The layer's weight matrices, each as its usual name and the kind of site that holds its
    /// output. An MLP without a gate has only `up` and `down`. Each of an MLP's names covers all its
    /// experts, as one tensor of a GGUF does.
    pub fn matrices(&self) -> impl Iterator<Item = (&'static str, SiteKind)> + use<> {
        use SiteKind::*;
        let has = |kind: &SiteKind| self.lacks(*kind).is_none();
        let is_gated = has(&MlpLinear);
        // A projection fills the first of its sites that the layer has.
        let all: [(_, &[SiteKind]); 12] = [
            ("q", &[Q]),
            ("k", &[K]),
            ("v", &[V]),
            ("attn_gate", &[AttnGate]),
            ("decay", &[Decay]),
            ("strength", &[Strength]),
            ("o", &[AttnRaw, AttnOut]),
            (if is_gated { "gate" } else { "up" }, &[MlpPre]),
            ("up", &[MlpLinear]),
            ("down", &[MlpParts, MlpRaw, MlpOut]),
            ("ple_gate", &[PlePre]),
            ("ple_out", &[PleRaw]),
        ];
        all.map(|(name, sites)| Some((name, sites.iter().copied().find(has)?)))
            .into_iter()
            .flatten()
    }

    /// The projection whose output is one of the [`matrices`](Self::matrices)' sites. In an MLP it is
    /// that of one expert, or with 0 the only one.
    pub(crate) fn matrix(&self, kind: SiteKind, expert: usize) -> &Linear {
        use SiteKind::*;
        let part = || &self.mlp.as_ref().expect("the site is an MLP's").network.parts()[expert];
        match (kind, &self.ple) {
            (AttnRaw | AttnOut, _) => &self.attention.output,
            (MlpPre, _) => &part().input,
            (MlpLinear, _) => part().gate(),
            (MlpParts | MlpRaw | MlpOut, _) => &part().output,
            (PlePre, Some(ple)) => &ple.gate,
            (PleRaw, Some(ple)) => &ple.output,
            _ => {
                let reader = self.attention.readers().find(|reader| reader.kind == kind);
                reader.expect("the site is a projection's output").projection
            }
        }
    }

    /// Each projection but those of experts, after the kind of site that holds its output.
    pub(crate) fn projections(&self) -> impl Iterator<Item = (SiteKind, &Linear)> {
        let is_dense = self.mlp.as_ref().is_some_and(|mlp| mlp.network.dense().is_some());
        let kinds = self.matrices().map(|(_, kind)| kind);
        let is_of_mlp = |kind| (SiteKind::MlpIn..=SiteKind::MlpOut).contains(&kind);
        let kinds = kinds.filter(move |&kind| is_dense || !is_of_mlp(kind));
        kinds.map(|kind| (kind, self.matrix(kind, 0)))
    }

    /// Why this layer has no site of some kind, if it has none.
    pub(crate) fn lacks(&self, kind: SiteKind) -> Option<&'static str> {
        use SiteKind::*;
        let attention = &self.attention;
        let (has_it, reason) = match (kind, &self.mlp) {
            (AttnUnit, _) => {
                (attention.norm_before.is_some(), "this model has no norm before attention")
            }
            (AttnRaw, _) => {
                (attention.norm_after.is_some(), "this model has no norm after attention")
            }
            (K | V | KNormed | VNormed, _) if attention.lender.is_some() => {
                (false, "this layer reads the keys and values of an earlier one")
            }
            (QNormed | KNormed, _) => {
                (attention.norms_across_heads.is_some(), "this model has no norm across heads")
            }
            (VNormed, _) => (attention.value_norm.is_some(), "this model has no norm on values"),
            (Scores | Pattern, _) => {
                (!attention.is_recurrent(), "this layer is a DeltaNet, which has no pattern")
            }
            (Decay | Strength, _) => (attention.is_recurrent(), "this layer is no DeltaNet"),
            (AttnGate | Ungated, _) => {
                (attention.gate.is_some(), "this model's heads have no gate")
            }
            (ResidLate | PleEmbed | PleIn | PlePre | PlePost | PleRaw | PleOut, _) => {
                (self.ple.is_some(), "this model has no per-layer embeddings")
            }
            (_, None) => (!(MlpIn..=MlpOut).contains(&kind), "this model has no MLPs"),
            (ResidMid, _) => (!self.parallel, "this model runs attention and the MLP in parallel"),
            (MlpUnit, Some(mlp)) => {
                (mlp.norm_before.is_some(), "this model has no norm before the MLP")
            }
            (Routing, Some(mlp)) => (mlp.network.router().is_some(), "this layer has no experts"),
            (MlpLinear, Some(mlp)) => (mlp.network.is_gated(), "this model's MLPs are not gated"),
            (MlpParts, Some(mlp)) => {
                (mlp.network.branches().is_some(), "this model has no norms inside its MLPs")
            }
            (MlpRaw, Some(mlp)) => {
                (mlp.norm_after.is_some(), "this model has no norm after the MLP")
            }
            _ => return None,
        };
        (!has_it).then_some(reason)
    }

    /// Lists the layer's weights and settings. Stored fingerprints depend on the order, so whatever is
    /// new goes last, and is listed only by the layers that have it.
    pub(super) fn describe(&self) -> Description<'_> {
        let (attention, mut all) = (&self.attention, Description::default());
        let flag = |is_set: bool| is_set.then_some(1.0);
        let rope = attention.rotation.as_ref().map(|rotation| &rotation.rope);
        all.usual.push(f64::from(self.parallel));
        all.usual.extend(self.mlp.iter().map(|mlp| f64::from(mlp.activation as u8)));
        all.usual.extend(rope.iter().flat_map(|rope| rope.frequencies()));

        all.matrices(attention.qkv.iter().chain([&attention.output]));
        all.norms.extend(&attention.norm_before);
        if let Some(mlp) = &self.mlp {
            for part in mlp.network.parts() {
                all.matrices([&part.input, &part.output].into_iter().chain(&part.linear));
            }
            all.norms.extend(mlp.norm_before.iter().chain(&mlp.norm_after));
        }
        all.norms.extend(attention.qk_norms.iter().flatten().chain(&attention.norm_after));
        all.norms.extend(attention.norms_across_heads.iter().flatten());
        all.set(Setting::ScoreCap, attention.score_cap);
        all.set(Setting::NoNormBefore, flag(attention.norm_before.is_none()));
        all.set(Setting::NormsAcrossHeads, flag(attention.norms_across_heads.is_some()));
        all.set(Setting::Amplitude, rope.map(|rope| rope.amplitude).filter(|&it| it != 1.0));
        all.set(Setting::Interleaved, flag(rope.is_some_and(|rope| rope.interleaved)));
        all.set(Setting::Sink, attention.sinks.iter().flatten().map(|&sink| sink.into()));
        if let Some(experts) = self.mlp().and_then(|mlp| mlp.network.experts()) {
            experts.describe(&mut all);
        }

        let readers = attention.readers().filter(|reader| reader.kind > SiteKind::V);
        all.matrices(readers.map(|reader| reader.projection));
        all.norms.extend(&attention.value_norm);
        all.norms.extend(attention.gate.iter().flat_map(|gate| &gate.norm));
        all.set(Setting::Lender, attention.lender.map(|layer| layer as f64));
        all.set(Setting::Recurrence, attention.delta.iter().flat_map(|it| it.rule.numbers()));
        all.set(Setting::LayerScale, (self.scale != 1.0).then_some(self.scale.into()));
        if let Some(ple) = &self.ple {
            all.matrices([&ple.gate, &ple.output]);
            all.others("per-layer embeddings", [&ple.table, &ple.from_embedding]);
            all.norms.extend([&ple.norm_of_embedding, &ple.norm_after]);
        }
        all
    }
}

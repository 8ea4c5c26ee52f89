//! The places in a forward pass that can be read and changed, and which feeds which.

use std::{
    cmp::Ordering,
    fmt,
    ops::{BitAnd, BitOr, BitOrAssign, Range, Sub},
    str::FromStr,
};

use super::dims::Dims;
use crate::{Error, Result};

/// What a [`Site`] holds for each position. Kinds compare in the order of the forward pass.
///
/// ```
/// use residuum::SiteKind;
///
/// assert!(SiteKind::Z < SiteKind::MlpNormed && SiteKind::MlpNormed < SiteKind::MlpPre);
/// assert_eq!(SiteKind::Z.at(9).layer(), Some(9));
/// ```
// A new kind goes at the end, so that the released ones keep their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SiteKind {
    /// The token's embedding: `[d_model]`.
    Embed,
    /// The position's embedding, in a model that learns one: `[d_model]`.
    PosEmbed,
    /// The residual stream at a layer's input: `[d_model]`.
    ResidPre,
    /// Queries, before any query-key norm and rotation: `[heads, d_head]`.
    Q,
    /// Keys, before any query-key norm and rotation: `[kv_heads, d_head]`.
    K,
    /// Values: `[kv_heads, d_head]`.
    V,
    /// A query's attention weights after softmax: `[heads, keys]`, with zeros for masked keys.
    Pattern,
    /// Each head's weighted sum of values, after any gate: `[heads, d_head]`. It is what `W_O` takes.
    Z,
    /// What attention adds to the stream, its bias included: `[d_model]`.
    AttnOut,
    /// The stream between attention and the MLP, unless the two run in parallel: `[d_model]`.
    ResidMid,
    /// The input of the MLP's activation function: `[d_mlp]`.
    MlpPre,
    /// The MLP's neurons, after the activation function, any gate and any expert's weight: `[d_mlp]`.
    MlpPost,
    /// What the MLP adds to the stream, its bias included: `[d_model]`.
    MlpOut,
    /// The stream at a layer's output. It is another name for the next `ResidPre`, or for `Final`.
    ResidPost,
    /// The stream at the input of the final norm: `[d_model]`.
    Final,
    /// What queries, keys and values are projected from: the stream after attention's norm, gain
    /// and bias included: `[d_model]`.
    AttnNormed,
    /// Attention's output before the norm that follows it, in a model that has one: `[d_model]`.
    AttnRaw,
    /// The MLP's own copy of the stream, before its norm. A change here reaches only the MLP:
    /// `[d_model]`.
    MlpIn,
    /// What neurons are projected from: [`MlpIn`](Self::MlpIn) after the MLP's norm, gain and bias
    /// included: `[d_model]`.
    MlpNormed,
    /// In a gated MLP, the projection that multiplies the activations: `[d_mlp]`.
    MlpLinear,
    /// The MLP's output before the norm that follows it, in a model that has one: `[d_model]`.
    MlpRaw,
    /// A query's scores before softmax, after their scale and any cap: `[heads, keys]`, with minus
    /// infinity for masked keys.
    Scores,
    /// Each head's `z · W_O[head]`, before any norm that follows attention: `[heads, d_model]`.
    AttnResult,
    /// The stream inside attention's norm, at unit variance and before the gain and bias: `[d_model]`.
    AttnUnit,
    /// The stream inside the MLP's norm, at unit variance and before the gain and bias: `[d_model]`.
    MlpUnit,
    /// Queries after a norm across all the heads, in a model that has one: `[heads, d_head]`.
    QNormed,
    /// Keys after a norm across all the heads, in a model that has one: `[kv_heads, d_head]`.
    KNormed,
    /// In a mixture of experts, each expert's weight: `[experts]`. An expert runs where its weight
    /// is not zero. A gradient holds that choice fixed, and so is zero for the other experts.
    Routing,
    /// What each head's output is gated by, before its activation function: `[heads, d_head]`.
    AttnGate,
    /// In a DeltaNet, the projection that sets how much of each head's state is kept: `[heads, 1]`.
    Decay,
    /// In a DeltaNet, the projection that sets how strongly each head writes, its `β`: `[heads, 1]`.
    Strength,
    /// Values after each head's norm, in a model that has one: `[kv_heads, d_head]`.
    VNormed,
    /// Each head's output before its gate and any norm, in a layer with a gate: `[heads, d_head]`.
    Ungated,
    /// The sum of the routed experts' outputs, and then the shared one's, in a model that gives each
    /// a norm of its own: `[2 · d_model]`.
    MlpParts,
    /// The stream between the MLP and the per-layer embedding: `[d_model]`.
    ResidLate,
    /// The token's per-layer embedding, mixed with a projection of its usual one: `[d_ple]`.
    PleEmbed,
    /// The copy of the stream that gates the per-layer embedding: `[d_model]`.
    PleIn,
    /// That gate, before its activation function: `[d_ple]`.
    PlePre,
    /// The gated per-layer embedding: `[d_ple]`.
    PlePost,
    /// Its projection to the stream, before the norm that follows: `[d_model]`.
    PleRaw,
    /// What the per-layer embedding adds to the stream: `[d_model]`.
    PleOut,
}

use SiteKind::*;

/// One row of [`SITES`].
struct Entry {
    kind: SiteKind,
    /// TransformerLens's name, after `blocks.N.` for a site in a layer.
    name: &'static str,
    width: Width,
    /// The sites of the same layer and position that it is computed from.
    inputs: Kinds,
    kept: &'static [Kept],
}

/// How many values a site has at each position.
#[derive(Clone, Copy)]
enum Width {
    Stream,
    Heads,
    KvHeads,
    /// As `Heads` and `KvHeads`, except in a DeltaNet.
    Queries,
    HeadKeys,
    OneForAHead,
    /// One for each head and key.
    Keys,
    /// As many as the stream has, for each head.
    HeadStreams,
    Neurons,
    Experts,
    TwoStreams,
    Ple,
}

/// What a trace keeps a site for. Any other is recomputed from its inputs when it is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kept {
    /// Later rows read it while it is clean.
    ForResuming,
    /// It is the input of a step that is not linear.
    ForGradients,
    /// It is the input or the output of a projection, and is not kept for resuming.
    ForInt8,
}

/// The wiring of a layer, in the order of the forward pass.
///
/// Three things do not fit a row. A layer's `ResidPre` is the `ResidPost` of the layer before, and
/// only the first is the sum of the embeddings. Scores read the keys and values of earlier
/// positions too. And some layers are wired otherwise, as [`Block::inputs`](super::Block) says.
///
/// A site that a model lacks is passed over: without a norm after it, `AttnOut` comes from `Z`.
/// Scores do not depend on values, but one kernel computes them, the pattern and `Z` together.
#[rustfmt::skip]
const SITES: [Entry; 41] = {
    use {Kept::{ForGradients as G, ForInt8 as I, ForResuming as R}, Width::*};
    const fn site(kind: SiteKind, name: &'static str, width: Width, inputs: &[SiteKind], kept: &'static [Kept]) -> Entry {
        Entry { kind, name, width, inputs: Kinds::of(inputs), kept }
    }
    [
        site(Embed,      "hook_embed",            Stream,      &[],                            &[R]),
        site(PosEmbed,   "hook_pos_embed",        Stream,      &[],                            &[R]),
        site(ResidPre,   "hook_resid_pre",        Stream,      &[Embed, PosEmbed],             &[R, G]),
        site(AttnUnit,   "ln1.hook_normalized",   Stream,      &[ResidPre],                    &[]),
        site(AttnNormed, "attn.hook_in",          Stream,      &[AttnUnit],                    &[I]),
        site(Q,          "attn.hook_q",           Queries,     &[AttnNormed],                  &[R, G]),
        site(K,          "attn.hook_k",           HeadKeys,    &[AttnNormed],                  &[R, G]),
        site(V,          "attn.hook_v",           KvHeads,     &[AttnNormed],                  &[R, G]),
        site(AttnGate,   "attn.hook_gate",        Heads,       &[AttnNormed],                  &[R, G]),
        site(Decay,      "attn.hook_decay",       OneForAHead, &[AttnNormed],                  &[R, G]),
        site(Strength,   "attn.hook_strength",    OneForAHead, &[AttnNormed],                  &[R, G]),
        site(QNormed,    "attn.hook_q_normed",    Heads,       &[Q],                           &[R, G]),
        site(KNormed,    "attn.hook_k_normed",    KvHeads,     &[K],                           &[R, G]),
        site(VNormed,    "attn.hook_v_normed",    KvHeads,     &[V],                           &[R, G]),
        site(Scores,     "attn.hook_attn_scores", Keys,        &[QNormed, KNormed, VNormed],   &[]),
        site(Pattern,    "attn.hook_pattern",     Keys,        &[Scores],                      &[]),
        site(Ungated,    "attn.hook_ungated",     Heads,       &[Pattern],                     &[R, G]),
        site(Z,          "attn.hook_z",           Heads,       &[Pattern],                     &[R]),
        site(AttnResult, "attn.hook_result",      HeadStreams, &[Z],                           &[]),
        site(AttnRaw,    "ln1_post.hook_in",      Stream,      &[Z, AttnResult],               &[R, G]),
        site(AttnOut,    "hook_attn_out",         Stream,      &[AttnRaw],                     &[R]),
        site(ResidMid,   "hook_resid_mid",        Stream,      &[ResidPre, AttnOut],           &[R]),
        site(MlpIn,      "hook_mlp_in",           Stream,      &[ResidMid],                    &[G]),
        site(MlpUnit,    "ln2.hook_normalized",   Stream,      &[MlpIn],                       &[]),
        site(MlpNormed,  "mlp.hook_in",           Stream,      &[MlpUnit],                     &[I]),
        site(Routing,    "mlp.hook_routing",      Experts,     &[MlpNormed],                   &[G]),
        site(MlpPre,     "mlp.hook_pre",          Neurons,     &[MlpNormed, Routing],          &[G, I]),
        site(MlpLinear,  "mlp.hook_pre_linear",   Neurons,     &[MlpNormed, Routing],          &[G, I]),
        site(MlpPost,    "mlp.hook_post",         Neurons,     &[MlpPre, MlpLinear, Routing],  &[I]),
        site(MlpParts,   "mlp.hook_parts",        TwoStreams,  &[MlpPost],                     &[G]),
        site(MlpRaw,     "ln2_post.hook_in",      Stream,      &[MlpPost],                     &[G, I]),
        site(MlpOut,     "hook_mlp_out",          Stream,      &[MlpRaw],                      &[R]),
        site(ResidLate,  "hook_resid_late",       Stream,      &[ResidMid, MlpOut],            &[R]),
        site(PleEmbed,   "ple.hook_embed",        Ple,         &[],                            &[R, G]),
        site(PleIn,      "hook_ple_in",           Stream,      &[ResidLate],                   &[I]),
        site(PlePre,     "ple.hook_pre",          Ple,         &[PleIn],                       &[R, G]),
        site(PlePost,    "ple.hook_post",         Ple,         &[PleEmbed, PlePre],            &[I]),
        site(PleRaw,     "ple_post.hook_in",      Stream,      &[PlePost],                     &[G, I]),
        site(PleOut,     "hook_ple_out",          Stream,      &[PleRaw],                      &[R]),
        site(ResidPost,  "hook_resid_post",       Stream,      &[ResidMid, MlpOut],            &[R]),
        site(Final,      "ln_final.hook_in",      Stream,      &[],                            &[R, G]),
    ]
};

/// For each kind, by its number, its row in [`SITES`].
const ROW_OF_KIND: [usize; SITES.len()] = {
    let mut rows = [0; SITES.len()];
    let mut row = 0;
    while row < SITES.len() {
        rows[SITES[row].kind as usize] = row;
        row += 1;
    }
    rows
};

impl SiteKind {
    pub(crate) const COUNT: usize = SITES.len();

    /// Every kind, in the order of the forward pass.
    pub(crate) fn all() -> impl DoubleEndedIterator<Item = Self> + Clone {
        SITES.iter().map(|entry| entry.kind)
    }

    fn entry(self) -> &'static Entry {
        &SITES[ROW_OF_KIND[self as usize]]
    }

    /// The site of this kind in a layer. `Embed`, `PosEmbed` and `Final` ignore the layer.
    pub const fn at(self, layer: usize) -> Site {
        Site { kind: self, layer: if self.in_layers() { layer } else { 0 } }
    }

    pub(crate) const fn in_layers(self) -> bool {
        !matches!(self, Embed | PosEmbed | Final)
    }

    /// Whether sites of this kind are among [`Model::sites`](crate::Model::sites), which lists
    /// those of the first release.
    pub(crate) const fn is_main(self) -> bool {
        self as usize <= Final as usize
    }

    /// The sites that this one is computed from, in a layer whose MLP follows attention.
    pub(crate) fn inputs(self) -> Kinds {
        self.entry().inputs
    }

    pub(crate) fn is_kept(self, purpose: Kept) -> bool {
        self.entry().kept.contains(&purpose)
    }

    /// How many heads a site of this kind has, if it is divided into heads. If the layers differ, see
    /// [`Site::heads`].
    pub fn heads(self, dims: &Dims) -> Option<usize> {
        use Width::*;
        match (self.entry().width, dims.delta_keys) {
            (Queries | HeadKeys, Some(keys)) => Some(keys.heads),
            (Heads | Queries | OneForAHead | Keys | HeadStreams, _) => Some(dims.heads),
            (KvHeads | HeadKeys, _) => Some(dims.kv_heads),
            (Stream | Neurons | Experts | TwoStreams | Ple, _) => None,
        }
    }

    /// Whether a site of this kind is the residual stream or is added to it, so that one direction
    /// means the same at them all.
    pub fn is_of_stream(self) -> bool {
        matches!(
            self,
            Embed | PosEmbed | ResidPre | AttnOut | ResidMid | MlpIn | MlpOut | ResidPost | Final
        ) || matches!(self, ResidLate | PleIn | PleOut)
    }

    /// Whether a site of this kind has a value for each neuron.
    pub fn has_neurons(self) -> bool {
        matches!(self.entry().width, Width::Neurons)
    }

    /// Whether a site of this kind has a value for each key, so that its width depends on the prompt.
    pub fn has_keys(self) -> bool {
        matches!(self.entry().width, Width::Keys)
    }

    /// The number of values for each position, in a prompt of `len` tokens. If the layers differ, see
    /// [`Site::width`].
    pub fn width(self, dims: &Dims, len: usize) -> usize {
        self.heads(dims).unwrap_or(1).saturating_mul(self.width_of_head(dims, len))
    }

    /// That of one head, or of the whole site if it has none.
    fn width_of_head(self, dims: &Dims, len: usize) -> usize {
        use Width::*;
        match self.entry().width {
            Stream | HeadStreams => dims.d_model,
            Heads | KvHeads => dims.d_head,
            Queries | HeadKeys => dims.delta_keys.map_or(dims.d_head, |keys| keys.width),
            OneForAHead => 1,
            Keys => len,
            Neurons => dims.d_mlp,
            Experts => dims.experts,
            TwoStreams => dims.d_model.saturating_mul(2),
            Ple => dims.d_ple,
        }
    }
}

impl Ord for SiteKind {
    fn cmp(&self, other: &Self) -> Ordering {
        ROW_OF_KIND[*self as usize].cmp(&ROW_OF_KIND[*other as usize])
    }
}

impl PartialOrd for SiteKind {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A set of kinds of site, a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Kinds(u64);

const _: () = assert!(SiteKind::COUNT <= u64::BITS as usize, "widen `Kinds`");

impl Kinds {
    pub const fn of(kinds: &[SiteKind]) -> Self {
        let mut bits = 0;
        let mut index = 0;
        while index < kinds.len() {
            bits |= 1 << kinds[index] as u32;
            index += 1;
        }
        Self(bits)
    }

    pub fn contains(self, kind: SiteKind) -> bool {
        self.0 & 1 << kind as u32 != 0
    }

    pub fn insert(&mut self, kind: SiteKind) {
        self.0 |= 1 << kind as u32;
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<SiteKind> for Kinds {
    fn from_iter<I: IntoIterator<Item = SiteKind>>(kinds: I) -> Self {
        kinds.into_iter().fold(Self::default(), |set, kind| set | Self::of(&[kind]))
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Kinds {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Kinds {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// A place in the forward pass. It prints and parses as TransformerLens names it.
///
/// ```
/// use residuum::{Site, SiteKind};
///
/// assert_eq!("blocks.9.attn.hook_z".parse::<Site>()?, SiteKind::Z.at(9));
/// assert_eq!(SiteKind::MlpOut.at(3).to_string(), "blocks.3.hook_mlp_out");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub(crate) kind: SiteKind,
    pub(crate) layer: usize,
}

impl Site {
    /// What the site holds.
    pub fn kind(self) -> SiteKind {
        self.kind
    }

    /// The site's layer, if it lies in one.
    pub fn layer(self) -> Option<usize> {
        self.kind.in_layers().then_some(self.layer)
    }

    /// The number of values for each position, in a model of these sizes and a prompt of `len` tokens.
    pub fn width(self, dims: &Dims, len: usize) -> usize {
        self.kind.width(&dims.of_layer(self.layer), len)
    }

    /// How many heads the site has, if it is divided into heads.
    pub fn heads(self, dims: &Dims) -> Option<usize> {
        self.kind.heads(&dims.of_layer(self.layer))
    }

    /// How many heads or neurons it is divided into, if it has either.
    pub fn members(self, dims: &Dims) -> Option<usize> {
        self.heads(dims).or_else(|| self.kind.has_neurons().then(|| self.width(dims, 0)))
    }

    /// Where a head lies in a row of any site but scores or a pattern.
    pub fn columns(self, dims: &Dims, head: usize) -> Range<usize> {
        let width = self.kind.width_of_head(&dims.of_layer(self.layer), 0);
        let start = head.saturating_mul(width);
        start..start.saturating_add(width)
    }

    /// Sorts canonical sites in the order of the forward pass.
    pub(crate) fn order(self) -> (usize, SiteKind) {
        (self.layer, self.kind)
    }

    /// The engine's one name for the site: the stream after `n` layers is `ResidPre` of layer `n`,
    /// even after the last.
    pub(crate) fn canonical(self, dims: &Dims) -> Self {
        match self.kind {
            ResidPost => ResidPre.at(self.layer.saturating_add(1)),
            Final => ResidPre.at(dims.layers),
            _ => self,
        }
    }

    /// Sorts sites in the order of the forward pass, with each name of the stream in its own turn.
    pub(crate) fn place_in_pass(self, dims: &Dims) -> ((usize, SiteKind), u8) {
        let turn = match self.kind {
            ResidPost => 0,
            Final => 2,
            _ => 1,
        };
        (self.canonical(dims).order(), turn)
    }

    /// Whether two sites are the same place in a model of these sizes. A layer's `ResidPost` is the
    /// next layer's `ResidPre`, and the last layer's is `Final`.
    pub fn is_same_as(self, other: Self, dims: &Dims) -> bool {
        self.canonical(dims) == other.canonical(dims)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.kind.entry().name;
        match self.layer() {
            Some(layer) => f.pad(&format!("blocks.{layer}.{name}")),
            None => f.pad(name),
        }
    }
}

impl FromStr for Site {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let after_blocks = name.strip_prefix("blocks.");
        let layer = after_blocks.and_then(|rest| rest.split('.').next()?.parse().ok());
        let sites = SiteKind::all().map(|kind| kind.at(layer.unwrap_or(0)));
        sites.clone().find(|site| site.to_string() == name).ok_or_else(|| {
            let known: Vec<_> = sites.map(|site| site.to_string()).collect();
            let known = known.join(", ");
            Error::Input(format!("{name:?} is not a site; sites are named like {known}"))
        })
    }
}

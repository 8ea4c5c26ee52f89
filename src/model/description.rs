//! A flat list of what a layer holds, from which models are hashed and compared.

use super::linear::Linear;
use crate::kernels::Norm;

/// See [`Block::describe`](super::Block).
#[derive(Default)]
pub(super) struct Description<'a> {
    /// Each with what it is called, unless it is one of the layer's [matrices](super::Block::matrices).
    pub linears: Vec<(Option<&'static str>, &'a Linear)>,
    pub norms: Vec<&'a Norm>,
    /// The settings of the first release, which most models have alike in all their layers.
    pub usual: Vec<f64>,
    pub settings: Vec<(Setting, f64)>,
}

/// The settings that came after the first release. Their numbers are hashed, so a new one goes last.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "analysis"), expect(dead_code, reason = "only a hash has the first few"))]
pub(super) enum Setting {
    EmbedScale,
    LogitCap,
    RmsNorms,
    ScoreCap,
    NoNormBefore,
    NormsAcrossHeads,
    Amplitude,
    Interleaved,
    ChosenExperts,
    Renormalizes,
    Sink,
    Clamp,
    Lender,
    Recurrence,
    LayerScale,
    RouterScale,
    BranchGain,
}

impl Setting {
    /// What a difference in it is called, unless it only says how weights are stored.
    pub fn name(self) -> Option<&'static str> {
        Some(match self {
            Self::Interleaved => return None,
            Self::Sink => "sinks",
            Self::Recurrence => "convolutions and rates of decay",
            Self::LayerScale => "layers' scales",
            Self::RouterScale => "routers",
            Self::BranchGain => "norms",
            _ => "settings",
        })
    }
}

impl<'a> Description<'a> {
    pub fn matrices(&mut self, linears: impl IntoIterator<Item = &'a Linear>) {
        self.linears.extend(linears.into_iter().map(|linear| (None, linear)));
    }

    pub fn others(&mut self, name: &'static str, linears: impl IntoIterator<Item = &'a Linear>) {
        self.linears.extend(linears.into_iter().map(|linear| (Some(name), linear)));
    }

    pub fn set(&mut self, setting: Setting, values: impl IntoIterator<Item = f64>) {
        self.settings.extend(values.into_iter().map(|value| (setting, value)));
    }
}

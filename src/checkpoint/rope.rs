//! Rotary settings, read from the places where transformers reads them.
//!
//! A setting lies in an object, `rope_parameters` or the older `rope_scaling`, or else at the top of
//! the config. Each family has names of its own at the top, and ignores those of the others.

use std::{f64::consts::TAU, sync::Arc};

use serde_json::Value;

use super::config::Config;
use crate::{
    Dims, Result,
    model::{Rope, Rotation, Scaling},
};

/// The names at the top of a config.
struct Spelling {
    theta: &'static str,
    /// The share of a head that is rotated.
    share: &'static str,
}

const NEOX: Spelling = Spelling { theta: "rotary_emb_base", share: "rotary_pct" };
const USUAL: Spelling = Spelling { theta: "rope_theta", share: "partial_rotary_factor" };

const COMMON_KEYS: &str = "rope_type type rope_theta partial_rotary_factor";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// What a family has unless its config says otherwise.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub theta: f64,
    /// The share of a head that is rotated, or `None` if that is always the whole head.
    pub share: Option<f64>,
}

impl Defaults {
    pub const WHOLE_HEAD: Self = Self { theta: 10_000.0, share: None };

    pub const fn share(share: f64) -> Self {
        Self { share: Some(share), ..Self::WHOLE_HEAD }
    }
}

/// Under LongRoPE this shortens the context in `dims`; see [`Settings::long_rope`].
pub(super) fn read(config: &Config, dims: &mut Dims, defaults: Defaults) -> Result<Arc<Rotation>> {
    let default_share = defaults.share;
    let family = config.text(&["model_type"], None)?;
    let (spelling, foreign) = if family == "gpt_neox" { (NEOX, USUAL) } else { (USUAL, NEOX) };
    let object = settings_object(config)?;
    let settings = Settings { config, object };
    let rope_type = settings.rope_type(family)?;

    let theta_names = [&*format!("{object}.rope_theta"), spelling.theta];
    let theta = config.positive(&theta_names, Some(defaults.theta))?;

    let share_names = [&*format!("{object}.partial_rotary_factor"), spelling.share];
    let stated_share = config.non_negative(&share_names, default_share.unwrap_or(1.0))?;
    let share_name = config.get(&share_names)?.map_or(spelling.share, |(name, _)| name);
    if rope_type == Type::Proportional {
        // The pairs lie across the whole head, and only the first share of them turns.
        let pairs = (dims.d_head as f64 * stated_share.min(1.0) / 2.0) as usize;
        let scaling = Scaling::First { pairs, factor: settings.number("factor", Some(1.0))? };
        config.divides(("a pair", 2), ("head_dim", dims.d_head))?;
        return Ok(Rotation::new(Rope { scaling, ..Rope::plain(theta, dims.d_head) }, dims));
    }
    // Where the whole head is rotated, transformers ignores the share. A scaling is the
    // exception: it reads the share, and the model then fails.
    let share =
        if default_share.is_none() && rope_type == Type::Default { 1.0 } else { stated_share };
    if share > 1.0 || (default_share.is_none() && share != 1.0) {
        let supported =
            "GPT-NeoX, Phi, Phi-3 and Qwen3.5 turn at most the whole head, and others all of it";
        return Err(config.unsupported(share_name, share, supported));
    }
    let rotated = (dims.d_head as f64 * share) as usize;
    if !rotated.is_multiple_of(2) {
        return Err(config.invalid(format!(
            "rotary would turn {rotated} dimensions of a head; expected an even number"
        )));
    }

    for (name, used) in [(foreign.theta, theta), (foreign.share, share), (share_name, share)] {
        if config.get(&[name])?.is_some_and(|(_, stated)| stated.as_f64() != Some(used)) {
            config.overrule(name, &format!("for {family}; {used} is used"))?;
        }
    }
    let plain = Rope::plain(theta, rotated);
    let rope = match rope_type {
        // Dynamic scaling starts only past the context, and no prompt is that long.
        Type::Default | Type::Dynamic | Type::Proportional => plain,
        Type::Linear => {
            Rope { scaling: Scaling::Linear { factor: settings.number("factor", None)? }, ..plain }
        }
        Type::Llama3 => Rope { scaling: settings.llama3(dims)?, ..plain },
        Type::Yarn => settings.yarn(plain, dims)?,
        Type::LongRope => settings.long_rope(plain, dims)?,
    };
    Ok(Rotation::new(rope, dims))
}

/// For a family whose layers with a window have settings of their own: the config of those without, and
/// that of those with. Each has its settings where other families have their only ones.
pub(super) fn by_type_of_layer(config: &Config) -> Result<[Config; 2]> {
    let by_type = config.inner("rope_parameters")?;
    let mut settings = ["full_attention", "sliding_attention"].map(|name| by_type.inner(name));
    by_type.finish("this family has an object for full_attention and one for sliding_attention")?;
    if let Ok(full) = &mut settings[0] {
        full.values.extend(config.inner("rope_scaling")?.values);
    }
    let [full, sliding] = settings.map(|settings| -> Result<Config> {
        let mut flat = config.clone();
        flat.values.remove("rope_scaling");
        flat.values.insert("rope_parameters".into(), settings?.values.into());
        Ok(flat)
    });
    Ok([full?, sliding?])
}

/// The name of the object that counts. A `rope_scaling` that holds anything takes the place of
/// `rope_parameters` as a whole.
fn settings_object(config: &Config) -> Result<&'static str> {
    let filled = |name: &'static str| match config.get(&[name])? {
        Some((_, Value::Object(object))) => Ok(Some(object).filter(|object| !object.is_empty())),
        Some((_, other)) => Err(config.invalid(format!("`{name}` is {other}; expected an object"))),
        None => Ok(None),
    };
    let Some(scaling) = filled("rope_scaling")? else {
        return filled("rope_parameters").map(|_| "rope_parameters");
    };
    if filled("rope_parameters")?.is_some_and(|parameters| parameters != scaling) {
        config.overrule("rope_parameters", "beside `rope_scaling`")?;
    }
    Ok("rope_scaling")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Default,
    Linear,
    Dynamic,
    Llama3,
    Yarn,
    LongRope,
    Proportional,
}

impl Type {
    /// The keys that this type has, beside [`COMMON_KEYS`].
    fn keys(self) -> &'static str {
        match self {
            Self::Default => "",
            Self::Linear | Self::Dynamic | Self::Proportional => "factor",
            Self::Llama3 => {
                "factor original_max_position_embeddings low_freq_factor high_freq_factor"
            }
            Self::Yarn => {
                "factor original_max_position_embeddings attention_factor beta_fast beta_slow \
                 mscale mscale_all_dim truncate finetuned"
            }
            Self::LongRope => {
                "factor original_max_position_embeddings attention_factor short_factor long_factor"
            }
        }
    }
}

/// The object that holds the rotary settings.
struct Settings<'a> {
    config: &'a Config,
    object: &'a str,
}

impl Settings<'_> {
    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.object)
    }

    fn number(&self, key: &str, default: Option<f64>) -> Result<f64> {
        self.config.positive(&[&self.name(key)], default)
    }

    fn original_context(&self, dims: &Dims) -> Result<f64> {
        self.config
            .positive(&[&self.name(ORIGINAL_CONTEXT), ORIGINAL_CONTEXT], Some(dims.context as f64))
    }

    /// Reads the rotary type, and refuses any key that this type does not have.
    fn rope_type(&self, family: &str) -> Result<Type> {
        let config = self.config;
        let names = [&*self.name("rope_type"), &*self.name("type")];
        // Phi-3's first configs had other names for LongRoPE, and a saved copy has both.
        let names = if family == "phi3" && config.get(&names[..1])?.is_some() {
            &names[..1]
        } else {
            &names
        };
        let rope_type = match config.text(names, Some("default"))? {
            "su" | "yarn" if family == "phi3" => Type::LongRope,
            "default" => Type::Default,
            "linear" => Type::Linear,
            "dynamic" => Type::Dynamic,
            "llama3" => Type::Llama3,
            "yarn" => Type::Yarn,
            "longrope" => Type::LongRope,
            "proportional" if family == "gemma4_text" => Type::Proportional,
            other => {
                let name = config.get(names)?.map_or(names[0], |(name, _)| name);
                let supported =
                    "the rotary types are default, linear, dynamic, llama3, yarn and longrope";
                return Err(config.unsupported(name, other, supported));
            }
        };
        let object = config.inner(self.object)?;
        object.ignore(COMMON_KEYS);
        object.ignore(rope_type.keys());
        object.finish("this rotary type has no such setting")?;
        Ok(rope_type)
    }

    fn llama3(&self, dims: &Dims) -> Result<Scaling> {
        let factor = self.number("factor", None)?;
        let low = self.number("low_freq_factor", None)?;
        let high = self.number("high_freq_factor", None)?;
        if high <= low {
            return Err(self
                .config
                .invalid("expected `high_freq_factor` to be above `low_freq_factor`".into()));
        }
        Ok(Scaling::Llama3 { factor, low, high, original_context: self.original_context(dims)? })
    }

    fn yarn(&self, plain: Rope, dims: &Dims) -> Result<Rope> {
        let original_context = self.original_context(dims)?;
        let factor = self.number("factor", Some(dims.context as f64 / original_context))?;

        // The pair of dimensions that makes a given number of turns in the original context.
        let pair_with = |turns: f64| {
            plain.dims as f64 * libm::log(original_context / (turns * TAU))
                / (2.0 * libm::log(plain.theta))
        };
        let mut first = pair_with(self.number("beta_fast", Some(32.0))?);
        let mut last = pair_with(self.number("beta_slow", Some(1.0))?);
        if self.config.flag(&self.name("truncate"), true)? {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(plain.dims as f64 - 1.0);
        let last = if last == first { last + 0.001 } else { last };

        let growth = |rate: f64| 1.0 + 0.1 * rate * libm::log(factor.max(1.0));
        let rate = |key| self.config.non_negative(&[&self.name(key)], 0.0);
        let usual_amplitude = match (rate("mscale")?, rate("mscale_all_dim")?) {
            (0.0, _) | (_, 0.0) => growth(1.0),
            (turned, all) => growth(turned) / growth(all),
        };
        let amplitude = self.number("attention_factor", Some(usual_amplitude))?;
        Ok(Rope { scaling: Scaling::Yarn { factor, first, last }, amplitude, ..plain })
    }

    /// In transformers, a sequence that is longer than the original context takes `long_factor` at
    /// every position, so that a later token changes earlier activations. Nothing could be resumed
    /// from a trace then, so the context ends where `short_factor` stops being used.
    fn long_rope(&self, plain: Rope, dims: &mut Dims) -> Result<Rope> {
        let original_context = self.original_context(dims)?;
        let factor = self.number("factor", Some(dims.context as f64 / original_context))?;
        let name = self.name("short_factor");
        let factors =
            self.config.list(&name, "positive numbers", |x| x.as_f64().filter(|&x| x > 0.0))?;
        let pairs = plain.dims / 2;
        let factors = factors.filter(|factors| factors.len() == pairs).ok_or_else(|| {
            self.config.invalid(format!("expected `{name}` to list {pairs} numbers"))
        })?;
        let usual_amplitude =
            (1.0 + libm::log(factor.max(1.0)) / libm::log(original_context)).sqrt();
        let amplitude = self.number("attention_factor", Some(usual_amplitude))?;
        dims.context = dims.context.min(original_context as usize).max(1);
        Ok(Rope { scaling: Scaling::EachPair { factors }, amplitude, ..plain })
    }
}

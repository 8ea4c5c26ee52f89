//! Rotary settings, in their old spellings and their new one.

use super::config::Config;
use crate::{
    Dims, Result,
    model::{Llama3, Positions, Rope},
};

/// The spellings of a setting that lies inside `rope_parameters`, or the older `rope_scaling`.
macro_rules! nested {
    ($name:literal $(, $other:literal)*) => {
        &[concat!("rope_parameters.", $name), concat!("rope_scaling.", $name) $(, $other)*]
    };
}

const PARTIAL: &[&str] = nested!("partial_rotary_factor", "partial_rotary_factor", "rotary_pct");

/// `partial` is the family's default share of a head that is turned, if it may turn less than all.
pub(super) fn read(config: &Config, dims: &Dims, partial: Option<f64>) -> Result<Positions> {
    let kind = nested!("rope_type", "rope_parameters.type", "rope_scaling.type");
    let (llama3, own): (_, &[&str]) = match config.text(kind, Some("default"))? {
        "default" => (None, &[]),
        "llama3" => (
            Some(llama3(config)?),
            &["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
        ),
        other => {
            let name = config.get(kind)?.map_or(kind[0], |(name, _)| name);
            return Err(config.unsupported(name, other, "the rotary types are default and llama3"));
        }
    };
    for outer in ["rope_parameters", "rope_scaling"] {
        let Some((_, value)) = config.get(&[outer])? else { continue };
        let inner = value
            .as_object()
            .ok_or_else(|| config.invalid(format!("`{outer}` is {value}; expected an object")))?;
        let known = |key: &str| {
            ["rope_type", "type", "rope_theta", "partial_rotary_factor"].contains(&key)
                || own.contains(&key)
        };
        if let Some((key, value)) =
            inner.iter().find(|(key, value)| !known(key) && !value.is_null())
        {
            return Err(config.unsupported(
                &format!("{outer}.{key}"),
                value.clone(),
                "this rotary type has no such setting",
            ));
        }
    }

    let share = config.non_negative(PARTIAL, partial.unwrap_or(1.0))?;
    let turned = (dims.d_head as f64 * share) as usize;
    if share > 1.0 || (partial.is_none() && share != 1.0) {
        let name = config.get(PARTIAL)?.map_or(PARTIAL[0], |(name, _)| name);
        return Err(config.unsupported(
            name,
            share,
            "GPT-NeoX turns at most the whole head, and other families all of it",
        ));
    }
    if !turned.is_multiple_of(2) {
        return Err(config.invalid(format!(
            "rotary would turn {turned} dimensions of a head; expected an even number"
        )));
    }
    let theta =
        config.positive(nested!("rope_theta", "rope_theta", "rotary_emb_base"), Some(10_000.0))?;
    Ok(Positions::rotary(Rope { theta, dims: turned, llama3 }, dims))
}

fn llama3(config: &Config) -> Result<Llama3> {
    let scaling = Llama3 {
        factor: config.positive(nested!("factor"), None)?,
        low: config.positive(nested!("low_freq_factor"), None)?,
        high: config.positive(nested!("high_freq_factor"), None)?,
        original_context: config.positive(
            nested!("original_max_position_embeddings", "original_max_position_embeddings"),
            None,
        )?,
    };
    if scaling.high <= scaling.low {
        return Err(
            config.invalid("expected `high_freq_factor` to be above `low_freq_factor`".into())
        );
    }
    Ok(scaling)
}

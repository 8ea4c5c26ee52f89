//! Results that describe themselves: figures on named axes, as CSV and as a page.
//!
//! [`Figures`] holds the numbers. A [`View`] says how they are shown, as text, tables and drawings.
//! An [`Outcome`] is a view with the fields of a result's JSON. Nothing here knows any method.
//!
//! ```
//! use residuum::report::{Figures, View};
//!
//! let figures = Figures::new()
//!     .axis("layer", 0..2)
//!     .axis("position", 0..2)
//!     .label("token", ["Hello", " world"])?
//!     .value("effect", [0.5, 0.0, 0.25, -1.0])?;
//!
//! let mut view = View::default();
//! view.about("model", "openai-community/gpt2");
//! view.heat_map("The effect of each layer", &figures, "effect")?;
//! view.add_figures(figures);
//!
//! assert!(view.to_csv().starts_with("layer,position,token,effect\n0,0,\"Hello\",0.5\n"));
//! assert!(view.to_html("My sweep").starts_with("<!DOCTYPE html>"));
//! # Ok::<(), residuum::Error>(())
//! ```

mod csv;
mod drawings;
mod fast;
mod field;
mod figures;
mod layout;
mod outcome;
mod page;
mod positions;
mod section;
#[cfg(feature = "svg")]
mod svg;
mod sweep;
mod terminal;
pub mod tokens;
mod values;
mod view;
pub mod words;

pub use field::{Field, JsonWriter};
pub use figures::{Column, Figures};
pub use outcome::Outcome;
pub use page::{PAGE_SCRIPT, embed};
pub use positions::PromptLabels;
#[cfg(feature = "svg")]
pub use svg::pictures;
pub use sweep::SweepReport;
pub use values::Values;
pub use view::View;

/// The largest finite magnitude.
fn largest(values: &[f64]) -> f64 {
    values.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| most.max(value.abs()))
}

/// Enough decimals for three significant digits in the largest value.
fn decimals(values: &[f64]) -> usize {
    let largest = largest(values);
    if largest > 0.0 { (2.0 - largest.log10().floor()).clamp(0.0, 8.0) as usize } else { 2 }
}

//! What is said beside figures that were not computed exactly.

use serde_json::{Value, json};

use super::View;
use crate::FastReport;

impl View {
    /// Says how far off the figures may be, unless they are all exact.
    pub fn fast(&mut self, fast: &FastReport) {
        let FastReport { approximated, checked, max_error, largest_effect, .. } = *fast;
        if approximated > 0 {
            self.text(format!(
                "{approximated} cells are approximate, for {:.0}% of the exact multiplications. On {checked} cells \
                 checked in f32, the largest error was {max_error:.2e}, or {:.2}% of the largest effect. For the \
                 rest, 2% is expected, not proved.",
                100.0 * fast.work(),
                100.0 * max_error / largest_effect.max(f64::MIN_POSITIVE)
            ));
        }
    }
}

impl FastReport {
    /// The report as the command line's JSON has it, under the key `fast`.
    pub fn to_json(&self) -> Value {
        json!({
            "arithmetic": self.arithmetic.to_string(),
            "widened": self.widened.map(|reason| reason.to_string()),
            "approximated": self.approximated,
            "work": self.work(),
            "checked": self.checked,
            "max_error": self.max_error,
            "largest_effect": self.largest_effect,
        })
    }
}

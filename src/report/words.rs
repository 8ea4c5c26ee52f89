//! Numbers and names as results write them.

use crate::Figure;

/// A layer and a head or neuron in it: `9.6`.
pub fn dotted((layer, index): (usize, usize)) -> String {
    format!("{layer}.{index}")
}

/// `1 head`, `2 heads`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A mean, with its standard error if it has one.
pub fn with_error(Figure { mean, error, .. }: &Figure) -> String {
    error.map_or_else(|| format!("{mean:.4}"), |error| format!("{mean:.4} ± {error:.4}"))
}

/// The indices of some values, from the largest in magnitude, as a table lists them.
pub fn largest_first(values: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
    order
}

//! Labels and groups, which people spell in several ways.

use std::collections::HashMap;

use super::records::{fold, without_zero_fraction};

/// Takes names for the same if they differ only in case, in Unicode form, in the spaces around
/// them, or by a final `.` or `.0`.
///
/// ```
/// let mut labels = residuum::text::Spellings::default();
/// assert_eq!(labels.first("Pos "), "Pos");
/// assert_eq!(labels.first("POS"), "Pos");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Spellings(HashMap<String, String>);

impl Spellings {
    /// How this name was spelled the first time that it was given.
    pub fn first(&mut self, name: &str) -> &str {
        let number = without_zero_fraction(name);
        // Full stops alone are labels of their own in many treebanks.
        let bare = number.strip_suffix('.').filter(|bare| bare.ends_with(char::is_alphanumeric));
        self.0.entry(fold(bare.unwrap_or(number))).or_insert_with(|| number.trim().into())
    }
}

//! The name of a key or a column, and when two names are the same.

use unicode_normalization::UnicodeNormalization;

/// A key of an object, or a name in a header.
#[derive(PartialEq)]
pub(super) struct Name {
    /// As the file spells it.
    pub spelled: String,
    /// As it is compared.
    pub folded: String,
}

impl Name {
    pub fn new(spelled: &str) -> Self {
        Self { spelled: spelled.into(), folded: fold(spelled) }
    }
}

/// Names match whatever their case, their Unicode form and the spaces around them.
pub fn fold(name: &str) -> String {
    let name = name.trim().to_lowercase();
    if name.is_ascii() { name } else { name.nfkc().collect() }
}

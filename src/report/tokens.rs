//! Tokens as results show them. Without a tokenizer, a token is its id.

use super::Figures;
use crate::{
    Result,
    text::{Tokenizer, printable},
};

/// A token's text, or `#17`.
pub fn text_of(tokenizer: Option<&Tokenizer>, id: u32) -> String {
    tokenizer.map_or_else(|| format!("#{id}"), |tokenizer| tokenizer.token(id))
}

/// [`text_of`] each token.
pub fn texts_of(tokenizer: Option<&Tokenizer>, ids: &[u32]) -> Vec<String> {
    ids.iter().map(|&id| text_of(tokenizer, id)).collect()
}

/// A token as a piece of running text, in which an id needs a space before it.
pub fn piece_of(tokenizer: Option<&Tokenizer>, id: u32) -> String {
    tokenizer.map_or_else(|| format!(" #{id}"), |tokenizer| tokenizer.token(id))
}

/// A token's text as JSON has it, where it is `null` without a tokenizer.
pub fn text_if_any(tokenizer: Option<&Tokenizer>, id: u32) -> Option<String> {
    tokenizer.map(|tokenizer| tokenizer.token(id))
}

/// [`text_if_any`] of each token.
pub fn texts_if_any(tokenizer: Option<&Tokenizer>, ids: &[u32]) -> Vec<Option<String>> {
    ids.iter().map(|&id| text_if_any(tokenizer, id)).collect()
}

/// A token as a table shows it. Its spaces can be seen only between quotes.
pub fn quoted(tokenizer: Option<&Tokenizer>, id: u32) -> String {
    let text = printable(&text_of(tokenizer, id));
    if tokenizer.is_some() { format!("\"{text}\"") } else { text }
}

/// Each token, [`quoted`].
pub fn quoted_all(tokenizer: Option<&Tokenizer>, ids: &[u32]) -> Vec<String> {
    ids.iter().map(|&id| quoted(tokenizer, id)).collect()
}

/// Some tokens as running text, or as a list of ids.
pub fn decoded(tokenizer: Option<&Tokenizer>, ids: &[u32]) -> String {
    tokenizer.map_or_else(|| texts_of(None, ids).join(" "), |tokenizer| tokenizer.decode(ids))
}

/// The end of a prompt, which is what a table has room for.
pub fn end_of(tokenizer: Option<&Tokenizer>, prompt: &[u32]) -> String {
    const MOST: usize = 72;
    let text = decoded(tokenizer, prompt);
    match text.chars().count().checked_sub(MOST) {
        Some(cut @ 1..) => format!("…{}", text.chars().skip(cut).collect::<String>()),
        _ => text,
    }
}

impl Figures {
    /// Adds a token to each cell, as the values `id` and `token` after a prefix.
    ///
    /// # Errors
    /// If there is not one for each cell.
    pub fn tokens(
        self,
        prefix: &str,
        ids: impl Iterator<Item = u32> + Clone,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Self> {
        (self.value(&format!("{prefix}id"), ids.clone())?)
            .value(&format!("{prefix}token"), ids.map(|id| text_if_any(tokenizer, id)))
    }
}

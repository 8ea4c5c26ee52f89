//! The space between a prompt and its answer, where a file does not show it.
//!
//! Nobody types a space at the start of a table's cell, and nobody sees one at its end.

use super::row::Part;

/// Drops the spaces at the end of a prompt, and returns whether it had any.
pub fn trim(prompt: &mut Part) -> bool {
    let Part::Text(text) = prompt else { return false };
    let had_space = text.ends_with(' ');
    text.truncate(text.trim_end_matches(' ').len());
    had_space
}

/// Makes an answer start a new word, wherever writing would have a space before it. If the prompt
/// `had_space` before it was [trimmed](trim), that says so for any word or number.
pub fn as_word(prompt: &Part, had_space: bool, answer: Part) -> Part {
    let Part::Text(text) = &answer else { return answer };
    let Some(text) = Some(text.trim_end_matches(' ')).filter(|text| !text.is_empty()) else {
        return answer;
    };
    let unsigned = text.strip_prefix(['-', '−', '+', '$', '€', '£']).unwrap_or(text);
    let starts_word = if text.starts_with(is_spaced_letter) {
        had_space || prompt.text().is_none_or(is_spaced_before_word)
    } else if unsigned.starts_with(|first: char| first.is_ascii_digit()) {
        had_space || prompt.text().is_some_and(is_spaced_before_number)
    } else {
        false
    };
    if starts_word { Part::Word(format!(" {text}")) } else { Part::Text(text.into()) }
}

fn is_spaced_before_word(prompt: &str) -> bool {
    let mut from_the_end = prompt.chars().rev();
    match from_the_end.next() {
        Some('(' | '[' | '{' | '<' | '¿' | '¡' | '„' | '‚') => false,
        Some('-' | '‐' | '‑' | '/' | '\'' | '’' | 'ʼ') => false,
        // These open a quotation in one place or language, and close it in another.
        Some('"' | '`' | '“' | '”' | '‘' | '«' | '»' | '‹' | '›') => from_the_end
            .next()
            .is_some_and(|before| before.is_alphanumeric() || ".,!?…)]".contains(before)),
        last => last.is_none_or(|last| !last.is_whitespace() && has_spaces(last)),
    }
}

/// After a digit or a sign, a number may well go on without a space, as in "17" and "32".
fn is_spaced_before_number(prompt: &str) -> bool {
    prompt.ends_with('?') || prompt.trim_end_matches([',', ':', ';']).ends_with(is_spaced_letter)
}

fn is_spaced_letter(character: char) -> bool {
    character.is_alphabetic() && has_spaces(character)
}

/// False for the letters and punctuation of Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese.
fn has_spaces(character: char) -> bool {
    !matches!(
        u32::from(character),
        0x0E00..=0x109F | 0x1780..=0x17FF | 0x2E80..=0x312F | 0x3190..=0x9FFF | 0xF900..=0xFAFF | 0xFF00..=0xFF9F | 0x20000..=0x3FFFF
    )
}

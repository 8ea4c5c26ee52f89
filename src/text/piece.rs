//! From a vocabulary's spelling of a token to the text that it stands for.

use tokenizers::DecoderWrapper;

/// Whether the vocabulary spells each byte as one character, as GPT-2's does.
pub fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::ByteLevel(_) => true,
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        _ => false,
    }
}

/// The token's text, with `\xE6` for a byte that is only part of a character.
pub fn text(piece: &str, byte_level: bool) -> String {
    let bytes = if byte_level {
        piece.chars().map(byte).collect::<Option<_>>().unwrap_or_else(|| piece.into())
    } else {
        fallback_byte(piece).map_or_else(|| piece.replace('▁', " ").into_bytes(), |byte| vec![byte])
    };
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    text
}

/// Visible Latin-1 characters stand for themselves; the other bytes are numbered from U+0100.
fn byte(c: char) -> Option<u8> {
    let visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    match u8::try_from(c) {
        Ok(byte) => Some(byte).filter(visible),
        Err(_) => (0..=u8::MAX).filter(|byte| !visible(byte)).nth(c as usize - 0x100),
    }
}

/// SentencePiece spells a raw byte `<0xE6>`.
fn fallback_byte(piece: &str) -> Option<u8> {
    u8::from_str_radix(piece.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

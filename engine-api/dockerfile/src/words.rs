//! Splits an instruction's arguments into words, and quotes text as one word. `expand.rs` gives a word its value.

/// Splits at the whitespace that is neither quoted nor escaped. The words keep their quotes and escapes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let mut open_quote = None;
    let mut is_escaped = false;
    // `str::split` calls this once for each character, in order.
    let is_separator = |character: char| {
        if is_escaped {
            is_escaped = false;
            return false;
        }
        match (open_quote, character) {
            (None | Some('"'), _) if character == escape => is_escaped = true,
            (None, '"' | '\'') => open_quote = Some(character),
            (None, _) => return character.is_whitespace(),
            (Some(quote), _) if character == quote => open_quote = None,
            (Some(_), _) => {}
        }
        false
    };
    text.split(is_separator)
        .filter(|word| !word.is_empty())
        .collect()
}

/// Returns a word that expands to exactly `text`, whatever the escape character is.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', "'\"'\"'"))
}

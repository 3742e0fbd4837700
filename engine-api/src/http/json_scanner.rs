//! Scans a JSON body as it arrives, to find where its value ends without parsing it all again for each chunk.

use crate::error::{Error, Result};

/// How deeply objects and arrays may be nested.
const MAX_DEPTH: usize = 100;

/// Tracks just enough of JSON's syntax to match brackets. It leaves validation to the parser.
#[derive(Default)]
pub struct JsonScanner {
    depth: usize,
    state: State,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
}

impl JsonScanner {
    /// Scans the next chunk, and returns whether the outermost object or array ends in it.
    pub fn feed(&mut self, chunk: &[u8]) -> Result<bool> {
        for byte in chunk {
            match (self.state, byte) {
                (State::OutsideString, b'{' | b'[') if self.depth == MAX_DEPTH => {
                    return Err(Error::Invalid(format!(
                        "the request's body is nested over the limit of {MAX_DEPTH} levels"
                    )));
                }
                (State::OutsideString, b'{' | b'[') => self.depth += 1,
                (State::OutsideString, b'}' | b']') if self.depth <= 1 => return Ok(true),
                (State::OutsideString, b'}' | b']') => self.depth -= 1,
                (State::OutsideString, b'"') | (State::AfterBackslash, _) => {
                    self.state = State::InString
                }
                (State::InString, b'"') => self.state = State::OutsideString,
                (State::InString, b'\\') => self.state = State::AfterBackslash,
                _ => {}
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_ends_with_its_last_byte(key in r#"[\]\[{}"\\a]{0,6}"#, text in r#"[\]\[{}"\\a]{0,6}"#) {
            let json = serde_json::json!({key: [text, {}]}).to_string();
            let mut scanner = JsonScanner::default();
            let end = json.bytes().position(|byte| scanner.feed(&[byte]).unwrap());
            prop_assert_eq!(end, Some(json.len() - 1));
        }
    }
}

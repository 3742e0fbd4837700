//! Follows JSON as it arrives, to find where its value ends without parsing it again for each chunk.

use crate::error::{Error, Result};

const MAX_DEPTH: usize = 100;

#[derive(Default)]
pub struct Nesting {
    depth: usize,
    place: Place,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Between,
    InString,
    AfterBackslash,
}

impl Nesting {
    /// Says whether the outermost object or array ends in `chunk`.
    pub fn follow(&mut self, chunk: &[u8]) -> Result<bool> {
        for byte in chunk {
            match (self.place, byte) {
                (Place::Between, b'{' | b'[') if self.depth == MAX_DEPTH => {
                    return Err(Error::Invalid(format!(
                        "the request's body is nested over the limit of {MAX_DEPTH} levels"
                    )));
                }
                (Place::Between, b'{' | b'[') => self.depth += 1,
                (Place::Between, b'}' | b']') if self.depth <= 1 => return Ok(true),
                (Place::Between, b'}' | b']') => self.depth -= 1,
                (Place::Between, b'"') | (Place::AfterBackslash, _) => self.place = Place::InString,
                (Place::InString, b'"') => self.place = Place::Between,
                (Place::InString, b'\\') => self.place = Place::AfterBackslash,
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
            let (json, mut nesting) = (serde_json::json!({key: [text, {}]}).to_string(), Nesting::default());
            let end = json.bytes().position(|byte| nesting.follow(&[byte]).unwrap());
            prop_assert_eq!(end, Some(json.len() - 1));
        }
    }
}

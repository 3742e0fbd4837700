//! The sequence of keys, `ctrl-p,ctrl-q` by default, that leaves an attached terminal without ending its process.

use crate::error::{Error, Result};

const DEFAULT_KEYS: &str = "ctrl-p,ctrl-q";
const ASCII_DEL: u8 = 0x7f;
/// The bits of a character that remain when it is typed with the control key.
const CONTROL_MASK: u8 = 0x1f;

/// Watches a client's input for the sequence.
#[derive(Default)]
pub struct DetachKeys {
    /// The sequence, which is empty if there is no way to detach.
    keys: Vec<u8>,
    /// How many of the keys have just been typed, and are being held back.
    matched: usize,
}

fn parse_key(name: &str) -> Option<u8> {
    if let Some(letter) = name.strip_prefix("ctrl-") {
        return match letter.as_bytes() {
            [letter @ (b'a'..=b'z' | b'@' | b'['..=b'_')] => Some(letter & CONTROL_MASK),
            _ => None,
        };
    }
    match name.as_bytes() {
        [letter] => Some(*letter),
        b"DEL" => Some(ASCII_DEL),
        _ => None,
    }
}

impl DetachKeys {
    /// Parses a list such as `ctrl-a,d`. Without a terminal, input is data, so the list is checked but does not apply.
    pub fn parse(text: Option<&str>, tty: bool) -> Result<Self> {
        let text = text.filter(|text| !text.is_empty()).unwrap_or(DEFAULT_KEYS);
        let Some(keys) = text.split(',').map(parse_key).collect() else {
            return Err(Error::Invalid(format!(
                "Invalid detach keys ({text}) provided"
            )));
        };
        Ok(if tty {
            Self { keys, matched: 0 }
        } else {
            Self::default()
        })
    }

    /// Returns the bytes to pass on to the process, and whether the whole sequence has now been typed. Bytes that may
    /// be its start are held back until the next one shows whether they are.
    pub fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        if self.keys.is_empty() {
            return (typed.to_vec(), false);
        }
        let mut passed = Vec::new();
        for &byte in typed {
            if byte != self.keys[self.matched] {
                passed.extend(&self.keys[..std::mem::take(&mut self.matched)]);
            }
            if byte == self.keys[self.matched] {
                self.matched += 1
            } else {
                passed.push(byte)
            }
            if self.matched == self.keys.len() {
                return (passed, true);
            }
        }
        (passed, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detach_keys_are_found_across_reads_and_a_false_start_is_passed_on() {
        let mut keys = DetachKeys::parse(None, true).unwrap();
        assert_eq!(keys.filter(b"a\x10"), (b"a".to_vec(), false));
        assert_eq!(keys.filter(b"b\x10\x10"), (b"\x10b\x10".to_vec(), false));
        assert_eq!(keys.filter(b"\x11c"), (vec![], true));
    }
}

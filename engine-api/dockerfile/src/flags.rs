//! The flags that come between an instruction's keyword and its arguments, such as `--from=stage`.

use crate::words::split;
use crate::{Error, Result};

/// Flags that BuildKit takes, and we do not. The error for one of these says so.
const UNSUPPORTED: [&str; 2] = ["security", "device"];

/// The flags of one instruction that have not been used yet. The instruction's parser takes those that it knows, and
/// any that remain are an error.
pub struct Flags<'a>(Vec<Flag<'a>>);

struct Flag<'a> {
    name: &'a str,
    /// `None` if the flag has no `=`.
    value: Option<&'a str>,
}

impl<'a> Flags<'a> {
    /// Reads the flags at the start of `text`, and returns them with the rest of it. A bare `--` ends them.
    pub fn parse(text: &'a str, escape: char) -> (Self, &'a str) {
        let mut flags = Vec::new();
        let mut rest = text;
        for word in split(text, escape) {
            let Some(flag) = word.strip_prefix("--") else {
                break;
            };
            rest = rest[word.len()..].trim_start();
            if flag.is_empty() {
                break;
            }
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (flag, None),
            };
            flags.push(Flag { name, value });
        }
        (Self(flags), rest)
    }

    /// Takes a flag that needs a value, and returns that. Returns `None` if the flag was not given.
    pub fn take(&mut self, name: &str) -> Result<Option<String>> {
        let Some(flag) = self.remove(name)? else {
            return Ok(None);
        };
        match flag.value {
            Some(value) => Ok(Some(value.to_owned())),
            None => Err(Error(format!("missing a value on flag: {name}"))),
        }
    }

    /// Takes a flag that may be given several times, and returns its values.
    pub fn take_all(&mut self, name: &str) -> Result<Vec<String>> {
        let given = self.0.extract_if(.., |flag| flag.name == name);
        let values: Option<_> = given.map(|flag| flag.value.map(str::to_owned)).collect();
        values.ok_or_else(|| Error(format!("missing a value on flag: {name}")))
    }

    /// Takes a flag that is true or false, and true if it has no value. Returns `None` if it was not given.
    pub fn take_boolean(&mut self, name: &str) -> Result<Option<bool>> {
        let Some(flag) = self.remove(name)? else {
            return Ok(None);
        };
        match flag.value.unwrap_or("true").to_lowercase().parse() {
            Ok(value) => Ok(Some(value)),
            Err(_) => Err(Error(format!("--{name} must be true or false"))),
        }
    }

    /// Accepts a flag that has no effect here, with or without a value.
    pub fn ignore(&mut self, name: &str) -> Result<()> {
        self.remove(name)?;
        Ok(())
    }

    fn remove(&mut self, name: &str) -> Result<Option<Flag<'a>>> {
        let mut given: Vec<_> = self.0.extract_if(.., |flag| flag.name == name).collect();
        if given.len() > 1 {
            return Err(Error(format!("duplicate flag specified: {name}")));
        }
        Ok(given.pop())
    }

    /// Fails if a flag has not been taken.
    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            None => Ok(()),
            Some(Flag { name, .. }) if UNSUPPORTED.contains(name) => Err(Error(format!(
                "Bulkhead does not support the --{name} option"
            ))),
            Some(Flag { name, .. }) => Err(Error(format!("unknown flag: {name}"))),
        }
    }
}

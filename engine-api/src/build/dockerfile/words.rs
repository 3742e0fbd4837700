//! Quotes, escapes and variables in an instruction's arguments.

use std::iter::Peekable;
use std::str::Chars;

use crate::error::{Error, Result};

const MAX_DEPTH: usize = 32;
/// A few lines that each double a variable must not fill the memory.
const MAX_LENGTH: usize = 4 << 20;
/// Cutting a pattern off a value tries every length.
const MAX_TRIMMED: usize = 4096;

/// Splits at spaces outside quotes. The words keep their quotes and escapes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let is_break = |found: char| {
        match (quote, found) {
            _ if std::mem::take(&mut escaped) => {}
            (None | Some('"'), _) if found == escape => escaped = true,
            (None, '"' | '\'') => quote = Some(found),
            (None, _) => return found.is_whitespace(),
            (Some(open), _) => quote = quote.filter(|_| open != found),
        }
        false
    };
    text.split(is_break)
        .filter(|word| !word.is_empty())
        .collect()
}

/// A word that expands to exactly `text`.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', "'\"'\"'"))
}

pub struct Expander {
    pub escape: char,
    /// Each is `NAME=value`. The first of a name counts.
    pub variables: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Within {
    Word,
    DoubleQuotes,
    Braces,
    Heredoc,
}

type Rest<'a> = Peekable<Chars<'a>>;

fn unclosed(what: &str) -> Error {
    Error::Invalid(format!(
        "unexpected end of statement while looking for matching {what}"
    ))
}

fn take_name(rest: &mut Rest) -> String {
    if let Some(special) = rest.next_if(|found| "@*#?-$!".contains(*found)) {
        return special.to_string();
    }
    let is_number = rest.peek().is_some_and(char::is_ascii_digit);
    let belongs = |found: &char| {
        found.is_ascii_digit() || !is_number && (found.is_alphanumeric() || *found == '_')
    };
    std::iter::from_fn(|| rest.next_if(belongs)).collect()
}

/// `value` without the prefix (`#`) or suffix (`%`) that `pattern` matches.
fn trim<'a>(value: &'a str, operator: char, longest: bool, pattern: &str) -> Result<&'a str> {
    if value.len().max(pattern.len()) > MAX_TRIMMED {
        return Err(Error::Invalid(format!(
            "the modifier {operator} takes at most {MAX_TRIMMED} bytes"
        )));
    }
    let cuts = (0..=value.len()).filter_map(|place| value.split_at_checked(place));
    let cuts = cuts.map(|(start, end)| {
        if operator == '#' {
            (start, end)
        } else {
            (end, start)
        }
    });
    let kept = cuts
        .filter(|(cut, _)| bulkhead_tar::matches(pattern, cut))
        .map(|(_, kept)| kept);
    let kept = if longest {
        kept.min_by_key(|kept| kept.len())
    } else {
        kept.max_by_key(|kept| kept.len())
    };
    Ok(kept.unwrap_or(value))
}

impl Expander {
    pub fn without_variables(escape: char) -> Self {
        Self {
            escape,
            variables: Vec::new(),
        }
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.variables
            .iter()
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn word(&self, text: &str) -> Result<String> {
        let expanded = self.scan(&mut text.chars().peekable(), Within::Word, 0);
        expanded.map_err(|error| error.prefixed(format_args!("failed to process {text:?}")))
    }

    /// Quotes are ordinary characters in a heredoc.
    pub fn heredoc(&self, text: &str) -> Result<String> {
        self.scan(&mut text.chars().peekable(), Within::Heredoc, 0)
    }

    fn scan(&self, rest: &mut Rest, within: Within, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            return Err(Error::invalid("substitutions are nested too deeply"));
        }
        let mut text = String::new();
        loop {
            match (rest.next(), within) {
                (None, Within::DoubleQuotes) => return Err(unclosed("double-quote")),
                (None, Within::Braces) => return Err(Error::invalid("syntax error: missing '}'")),
                (None, _) | (Some('"'), Within::DoubleQuotes) | (Some('}'), Within::Braces) => {
                    return Ok(text);
                }
                (Some('$'), _) => text += &self.substitute(rest, depth)?,
                (Some('"'), Within::Word | Within::Braces) => {
                    text += &self.scan(rest, Within::DoubleQuotes, depth + 1)?
                }
                (Some('\''), Within::Word | Within::Braces) => {
                    text.extend(std::iter::from_fn(|| rest.next_if(|found| *found != '\'')));
                    rest.next().ok_or_else(|| unclosed("single-quote"))?;
                }
                (Some(found), Within::Word | Within::Braces) if found == self.escape => {
                    text.extend(rest.next())
                }
                (Some(found), _) if found == self.escape => {
                    let is_special = |next: &char| {
                        ['$', self.escape].contains(next)
                            || (*next, within) == ('"', Within::DoubleQuotes)
                    };
                    text.push(rest.next_if(is_special).unwrap_or(found));
                }
                (Some(found), _) => text.push(found),
            }
            if text.len() > MAX_LENGTH {
                return Err(Error::Invalid(format!(
                    "the result is over the limit of {MAX_LENGTH} bytes"
                )));
            }
        }
    }

    /// What follows a dollar sign.
    fn substitute(&self, rest: &mut Rest, depth: usize) -> Result<String> {
        let (has_braces, name) = (rest.next_if_eq(&'{').is_some(), take_name(rest));
        let value = self.value(&name);
        match (name.is_empty(), has_braces) {
            (true, false) => return Ok("$".to_owned()),
            (true, true) => return Err(Error::invalid("syntax error: bad substitution")),
            _ if !has_braces || rest.next_if_eq(&'}').is_some() => {
                return Ok(value.unwrap_or_default().to_owned());
            }
            _ => {}
        }
        let has_colon = rest.next_if_eq(&':').is_some();
        let operator = rest
            .next()
            .ok_or_else(|| Error::invalid("syntax error: missing '}'"))?;
        let is_doubled = "#%".contains(operator) && rest.next_if_eq(&operator).is_some();
        let word = self.scan(rest, Within::Braces, depth + 1)?;
        match (
            operator,
            value.filter(|value| !(has_colon && value.is_empty())),
        ) {
            ('-' | '?', Some(value)) => Ok(value.to_owned()),
            ('-', None) | ('+', Some(_)) => Ok(word),
            ('+', None) => Ok(String::new()),
            ('?', None) if word.is_empty() => Err(Error::Invalid(format!(
                "{name}: is not allowed to be unset"
            ))),
            ('?', None) => Err(Error::Invalid(format!("{name}: {word}"))),
            ('#' | '%', value) if !has_colon => {
                trim(value.unwrap_or_default(), operator, is_doubled, &word).map(str::to_owned)
            }
            _ => Err(Error::Invalid(format!(
                "unsupported modifier ({operator}) in substitution"
            ))),
        }
    }
}

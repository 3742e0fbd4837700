//! Quotes, escapes and variables in an instruction's arguments.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering};

use regex_lite::{NoExpand, Regex};

use crate::{Error, Result};

const MAX_DEPTH: usize = 32;
/// For one instruction. A few lines that each double a variable must not fill the memory.
const MAX_SUBSTITUTED: usize = 4 << 20;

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

/// Expands the words of one instruction.
pub struct Expander {
    escape: char,
    variables: HashMap<String, String>,
    substituted: AtomicUsize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Within {
    Word,
    DoubleQuotes,
    Braces,
    /// Up to this character.
    Pattern(char),
    Heredoc,
}

type Rest<'a> = Peekable<Chars<'a>>;

fn unclosed(what: &str) -> Error {
    Error(format!(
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

/// The shell's `pattern` between two pieces of a regular expression. Each `*` becomes `star`.
fn compile(before: &str, pattern: &str, star: &str, after: &str) -> Result<Regex> {
    let (mut expression, mut rest) = (format!("(?s){before}"), pattern.chars().peekable());
    while let Some(found) = rest.next() {
        let escaped = rest.next_if(|next| found == '\\' && "*?".contains(*next));
        match found {
            '*' => expression += star,
            '?' => expression += ".",
            _ => expression += &regex_lite::escape(&escaped.unwrap_or(found).to_string()),
        }
    }
    Regex::new(&(expression + after)).map_err(|_| Error::new("the pattern is too long"))
}

/// `value` without the prefix (`#`) or suffix (`%`) that `pattern` matches.
fn trim(value: &str, operator: char, longest: bool, pattern: &str) -> Result<String> {
    let expression = match (operator, longest) {
        ('#', true) => compile("^", pattern, ".*", "(.*)$"),
        ('#', false) => compile("^", pattern, ".*?", "(.*)$"),
        (_, true) => compile("^(.*?)", pattern, ".*", "$"),
        (_, false) => compile("^(.*)", pattern, ".*", "$"),
    };
    Ok(expression?.replace(value, "$1").into_owned())
}

impl Expander {
    /// Each variable is `NAME=value`. The first of a name counts.
    pub fn new(escape: char, variables: &[String]) -> Self {
        let pairs = variables
            .iter()
            .rev()
            .filter_map(|entry| entry.split_once('='));
        Self {
            escape,
            variables: pairs
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .collect(),
            substituted: AtomicUsize::new(0),
        }
    }

    /// Comes before work that is worth this many bytes.
    fn spend(&self, bytes: usize) -> Result<()> {
        let total = self
            .substituted
            .load(Ordering::Relaxed)
            .saturating_add(bytes);
        self.substituted.store(total, Ordering::Relaxed);
        if total > MAX_SUBSTITUTED {
            return Err(Error(format!(
                "its substitutions are over the limit of {MAX_SUBSTITUTED} bytes"
            )));
        }
        Ok(())
    }

    fn replace(
        &self,
        value: &str,
        everywhere: bool,
        pattern: &str,
        replacement: &str,
    ) -> Result<String> {
        let expression = compile("", pattern, ".*", "")?;
        let count = if everywhere {
            expression.find_iter(value).count()
        } else {
            1
        };
        self.spend(count.saturating_mul(replacement.len()))?;
        Ok(expression
            .replacen(value, count, NoExpand(replacement))
            .into_owned())
    }

    /// Removes quotes and escapes, and puts in the values of variables.
    pub fn word(&self, text: &str) -> Result<String> {
        let expanded = self.scan(&mut text.chars().peekable(), Within::Word, 0);
        expanded.map_err(|error| {
            let start: String = text.chars().take(200).collect();
            Error(format!("failed to process {start:?}: {error}"))
        })
    }

    /// Quotes are ordinary characters in a heredoc.
    pub fn heredoc(&self, text: &str) -> Result<String> {
        self.scan(&mut text.chars().peekable(), Within::Heredoc, 0)
    }

    fn scan(&self, rest: &mut Rest, within: Within, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            return Err(Error(format!(
                "substitutions are nested over the limit of {MAX_DEPTH} levels"
            )));
        }
        let mut text = String::new();
        let is_bare = !matches!(within, Within::DoubleQuotes | Within::Heredoc);
        loop {
            match (rest.next(), within) {
                (None, Within::DoubleQuotes) => return Err(unclosed("double-quote")),
                (None, Within::Pattern(end)) => {
                    return Err(Error(format!("syntax error: missing '{end}'")));
                }
                (None, Within::Braces) => return Err(Error::new("syntax error: missing '}'")),
                (None, _) | (Some('"'), Within::DoubleQuotes) | (Some('}'), Within::Braces) => {
                    return Ok(text);
                }
                (Some(found), Within::Pattern(end)) if found == end => return Ok(text),
                (Some('$'), _) => text += &self.substitute(rest, depth)?,
                (Some('"'), _) if is_bare => {
                    text += &self.scan(rest, Within::DoubleQuotes, depth + 1)?
                }
                (Some('\''), _) if is_bare => {
                    text.extend(std::iter::from_fn(|| rest.next_if(|found| *found != '\'')));
                    rest.next().ok_or_else(|| unclosed("single-quote"))?;
                }
                (Some(found), Within::Pattern(_))
                    if found == self.escape && matches!(rest.peek(), Some('*' | '?')) =>
                {
                    text.push('\\')
                }
                (Some(found), _) if is_bare && found == self.escape => text.extend(rest.next()),
                (Some(found), _) if found == self.escape => {
                    let is_special = |next: &char| {
                        ['$', self.escape].contains(next)
                            || (*next, within) == ('"', Within::DoubleQuotes)
                    };
                    text.push(rest.next_if(is_special).unwrap_or(found));
                }
                (Some(found), _) => text.push(found),
            }
        }
    }

    /// What follows a dollar sign.
    fn substitute(&self, rest: &mut Rest, depth: usize) -> Result<String> {
        let (has_braces, name) = (rest.next_if_eq(&'{').is_some(), take_name(rest));
        let value = self.variables.get(&name).map(String::as_str);
        self.spend(value.map_or(0, str::len))?;
        match (name.is_empty(), has_braces) {
            (true, false) => return Ok("$".to_owned()),
            (true, true) => return Err(Error::new("syntax error: bad substitution")),
            _ if !has_braces || rest.next_if_eq(&'}').is_some() => {
                return Ok(value.unwrap_or_default().to_owned());
            }
            _ => {}
        }
        let has_colon = rest.next_if_eq(&':').is_some();
        let operator = rest
            .next()
            .ok_or_else(|| Error::new("syntax error: missing '}'"))?;
        if !has_colon && "#%/".contains(operator) {
            let (value, is_doubled) = (
                value.unwrap_or_default(),
                rest.next_if_eq(&operator).is_some(),
            );
            let pattern = self.scan(
                rest,
                Within::Pattern(if operator == '/' { '/' } else { '}' }),
                depth + 1,
            )?;
            // Matching takes a step for each pair of their characters.
            self.spend(value.len().saturating_mul(pattern.len()))?;
            return match operator {
                '/' => self.replace(
                    value,
                    is_doubled,
                    &pattern,
                    &self.scan(rest, Within::Braces, depth + 1)?,
                ),
                _ => trim(value, operator, is_doubled, &pattern),
            };
        }
        let word = self.scan(rest, Within::Braces, depth + 1)?;
        match (
            operator,
            value.filter(|value| !(has_colon && value.is_empty())),
        ) {
            ('-' | '?', Some(value)) => Ok(value.to_owned()),
            ('-', None) | ('+', Some(_)) => Ok(word),
            ('+', None) => Ok(String::new()),
            ('?', None) if word.is_empty() => {
                Err(Error(format!("{name}: is not allowed to be unset")))
            }
            ('?', None) => Err(Error(format!("{name}: {word}"))),
            _ => Err(Error(format!(
                "unsupported modifier ({operator}) in substitution"
            ))),
        }
    }
}

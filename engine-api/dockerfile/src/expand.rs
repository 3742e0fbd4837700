//! Expands a word as a shell would: removes its quotes and escapes, and substitutes variables such as `$name` and
//! `${name:-default}`.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering};

use regex_lite::NoExpand;

use crate::pattern::{self, Match};
use crate::{Error, Result};

/// How deeply quotes and substitutions may nest, since each level takes stack.
const MAX_DEPTH: usize = 32;
/// The most bytes that one instruction may substitute. Without a limit, a few lines that each double a variable would
/// fill the memory.
const MAX_SUBSTITUTED: usize = 4 << 20;
/// How many characters of a word an error shows.
const MAX_QUOTED_CHARS: usize = 200;
/// The shell's special parameters, such as `$?`, whose names are one of these characters.
const SPECIAL_PARAMETERS: &str = "@*#?-$!";

/// Expands the words of one instruction, which share a limit on how much they may substitute.
pub struct Expander {
    escape: char,
    variables: HashMap<String, String>,
    /// The bytes that count against [`MAX_SUBSTITUTED`] so far. It is atomic only so that the type is `Sync`.
    substituted: AtomicUsize,
}

/// What is being scanned, which decides where it ends and what its quotes and escapes mean.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Context {
    Word,
    DoubleQuotes,
    /// The last operand of a `${…}`, which ends at the closing brace.
    Braces,
    /// The pattern of a `${…}`, which ends at this character.
    Pattern(char),
    Heredoc,
}

/// The characters that have not been scanned yet.
type Input<'a> = Peekable<Chars<'a>>;

impl Expander {
    /// Each of `variables` is `NAME=value`. If a name comes more than once, its first value counts.
    pub fn new(escape: char, variables: &[String]) -> Self {
        let mut values = HashMap::new();
        for (name, value) in variables.iter().filter_map(|entry| entry.split_once('=')) {
            values
                .entry(name.to_owned())
                .or_insert_with(|| value.to_owned());
        }
        Self {
            escape,
            variables: values,
            substituted: AtomicUsize::new(0),
        }
    }

    /// Expands a word. Whitespace in it, or in a variable's value, is kept.
    pub fn word(&self, text: &str) -> Result<String> {
        let expanded = self.scan(&mut text.chars().peekable(), Context::Word, 0);
        expanded.map_err(|error| {
            let start: String = text.chars().take(MAX_QUOTED_CHARS).collect();
            Error(format!("failed to process {start:?}: {error}"))
        })
    }

    /// Expands the content of a heredoc, in which quotes are ordinary characters.
    pub fn heredoc(&self, text: &str) -> Result<String> {
        self.scan(&mut text.chars().peekable(), Context::Heredoc, 0)
    }

    /// Expands `input` up to the end of `context`, and consumes the character that ends that.
    fn scan(&self, input: &mut Input, context: Context, depth: usize) -> Result<String> {
        if depth > MAX_DEPTH {
            return Err(Error(format!(
                "substitutions are nested over the limit of {MAX_DEPTH} levels"
            )));
        }
        let terminator = match context {
            Context::Word | Context::Heredoc => None,
            Context::DoubleQuotes => Some('"'),
            Context::Braces => Some('}'),
            Context::Pattern(end) => Some(end),
        };
        let is_unquoted = !matches!(context, Context::DoubleQuotes | Context::Heredoc);
        let mut text = String::new();
        while let Some(character) = input.next() {
            match character {
                _ if Some(character) == terminator => return Ok(text),
                '$' => text += &self.substitute(input, depth)?,
                '"' if is_unquoted => {
                    text += &self.scan(input, Context::DoubleQuotes, depth + 1)?
                }
                '\'' if is_unquoted => text += &take_single_quoted(input)?,
                _ if character == self.escape => text.extend(self.unescape(input, context)),
                _ => text.push(character),
            }
        }
        match terminator {
            None => Ok(text),
            Some('"') => Err(unclosed("double-quote")),
            Some(end) => Err(Error(format!("syntax error: missing '{end}'"))),
        }
    }

    /// Returns what an escape character that has just been read stands for, and consumes the character that it escapes.
    fn unescape(&self, input: &mut Input, context: Context) -> Option<char> {
        match context {
            // An escaped wildcard stays escaped, with a backslash, until the pattern is matched.
            Context::Pattern(_) if matches!(input.peek(), Some('*' | '?')) => Some('\\'),
            Context::Word | Context::Braces | Context::Pattern(_) => input.next(),
            // Here only the characters that have a meaning can be escaped. Before any other, the escape is kept.
            Context::DoubleQuotes | Context::Heredoc => {
                let has_meaning = |next: &char| match next {
                    '$' => true,
                    '"' => context == Context::DoubleQuotes,
                    _ => *next == self.escape,
                };
                Some(input.next_if(has_meaning).unwrap_or(self.escape))
            }
        }
    }

    /// Expands what follows a dollar sign. A variable that is not set expands to nothing.
    fn substitute(&self, input: &mut Input, depth: usize) -> Result<String> {
        let has_braces = input.next_if_eq(&'{').is_some();
        let name = take_name(input);
        let value = self.variables.get(&name).map(String::as_str);
        self.charge(value.map_or(0, str::len))?;
        if name.is_empty() && has_braces {
            return Err(Error::new("syntax error: bad substitution"));
        }
        if name.is_empty() {
            return Ok("$".to_owned());
        }
        if !has_braces || input.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default().to_owned());
        }

        let has_colon = input.next_if_eq(&':').is_some();
        let operator = input
            .next()
            .ok_or_else(|| Error::new("syntax error: missing '}'"))?;
        if !has_colon && matches!(operator, '#' | '%' | '/') {
            return self.apply_pattern(value.unwrap_or_default(), operator, input, depth);
        }
        let word = self.scan(input, Context::Braces, depth + 1)?;
        // After a colon, an empty variable counts as one that is not set.
        let value = value.filter(|value| !(has_colon && value.is_empty()));
        match (operator, value) {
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

    /// Expands the rest of a `${…}` whose `operator`, which has just been read, is `#`, `%` or `/`.
    fn apply_pattern(
        &self,
        value: &str,
        operator: char,
        input: &mut Input,
        depth: usize,
    ) -> Result<String> {
        let is_doubled = input.next_if_eq(&operator).is_some();
        let end = if operator == '/' { '/' } else { '}' };
        let pattern = self.scan(input, Context::Pattern(end), depth + 1)?;
        // Matching takes a step for each pair of a character of the value and one of the pattern.
        self.charge(value.len().saturating_mul(pattern.len()))?;
        let wanted = if is_doubled {
            Match::Longest
        } else {
            Match::Shortest
        };
        match operator {
            '#' => pattern::remove_prefix(value, &pattern, wanted),
            '%' => pattern::remove_suffix(value, &pattern, wanted),
            _ => {
                let replacement = self.scan(input, Context::Braces, depth + 1)?;
                let expression = pattern::unanchored(&pattern)?;
                // `//` replaces every match, and `/` the first.
                let count = if is_doubled {
                    expression.find_iter(value).count()
                } else {
                    1
                };
                self.charge(count.saturating_mul(replacement.len()))?;
                let replaced = expression.replacen(value, count, NoExpand(&replacement));
                Ok(replaced.into_owned())
            }
        }
    }

    /// Counts `bytes` against the instruction's limit. It is called before the work that they stand for is done.
    fn charge(&self, bytes: usize) -> Result<()> {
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
}

/// Consumes a variable's name: a special parameter, a number, or letters, digits and underscores. It may be empty.
fn take_name(input: &mut Input) -> String {
    if let Some(special) = input.next_if(|next| SPECIAL_PARAMETERS.contains(*next)) {
        return special.to_string();
    }
    let is_number = input.peek().is_some_and(char::is_ascii_digit);
    let is_in_name = |next: &char| {
        if is_number {
            next.is_ascii_digit()
        } else {
            next.is_alphanumeric() || *next == '_'
        }
    };
    std::iter::from_fn(|| input.next_if(is_in_name)).collect()
}

/// Consumes text up to and including a closing single quote, and returns the text as it is.
fn take_single_quoted(input: &mut Input) -> Result<String> {
    let mut text = String::new();
    for character in input {
        if character == '\'' {
            return Ok(text);
        }
        text.push(character);
    }
    Err(unclosed("single-quote"))
}

fn unclosed(quote: &str) -> Error {
    Error(format!(
        "unexpected end of statement while looking for matching {quote}"
    ))
}

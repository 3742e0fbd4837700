//! The shell's patterns in `${name#pattern}`, `${name%pattern}` and `${name/pattern/replacement}`, which are matched
//! as regular expressions. `*` stands for any text and `?` for any character, unless a backslash comes before them.

use regex_lite::Regex;

use crate::{Error, Result};

/// Which match is removed if a pattern has several. A doubled operator, such as `##`, asks for the longest.
#[derive(Clone, Copy)]
pub enum Match {
    Shortest,
    Longest,
}

/// Returns `value` without the prefix that `pattern` matches.
pub fn remove_prefix(value: &str, pattern: &str, wanted: Match) -> Result<String> {
    let prefix = translate(pattern, wanted);
    first_group(&format!("^{prefix}(.*)$"), value)
}

/// Returns `value` without the suffix that `pattern` matches.
pub fn remove_suffix(value: &str, pattern: &str, wanted: Match) -> Result<String> {
    // The suffix is longest when the part before it is shortest.
    let kept = match wanted {
        Match::Longest => "(.*?)",
        Match::Shortest => "(.*)",
    };
    let suffix = translate(pattern, Match::Longest);
    first_group(&format!("^{kept}{suffix}$"), value)
}

/// Returns a regular expression that finds `pattern` anywhere in a text.
pub fn unanchored(pattern: &str) -> Result<Regex> {
    compile(&translate(pattern, Match::Longest))
}

/// Returns what the first group of `expression` captures in `value`, or all of `value` if it does not match.
fn first_group(expression: &str, value: &str) -> Result<String> {
    Ok(compile(expression)?.replace(value, "$1").into_owned())
}

fn compile(expression: &str) -> Result<Regex> {
    // The flag lets `.` match a newline. A translated pattern is always valid, so only its size can be refused.
    Regex::new(&format!("(?s){expression}")).map_err(|_| Error::new("the pattern is too long"))
}

/// Writes `pattern` in the syntax of regular expressions.
fn translate(pattern: &str, wanted: Match) -> String {
    let literal = |character: char| regex_lite::escape(&character.to_string());
    let mut expression = String::new();
    let mut rest = pattern.chars().peekable();
    while let Some(character) = rest.next() {
        match (character, wanted) {
            ('*', Match::Longest) => expression += ".*",
            ('*', Match::Shortest) => expression += ".*?",
            ('?', _) => expression += ".",
            ('\\', _) => {
                let wildcard = rest.next_if(|next| matches!(next, '*' | '?'));
                expression += &literal(wildcard.unwrap_or('\\'));
            }
            _ => expression += &literal(character),
        }
    }
    expression
}

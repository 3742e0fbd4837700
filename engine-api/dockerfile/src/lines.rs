//! From a file's lines to its statements: directives, comments, continuations and heredocs.

use std::iter::{Enumerate, Peekable};

use crate::words::{Expander, split};
use crate::{DEFAULT_ESCAPE, Error, Heredoc, Result, error_at};

/// `syntax` and `check` are for BuildKit's front end, and mean nothing to Docker's classic builder either.
const DIRECTIVES: [&str; 3] = ["escape", "syntax", "check"];
const MAX_HEREDOCS: usize = 100;

pub struct Lines<'a> {
    rest: Peekable<Enumerate<std::str::Lines<'a>>>,
    pub escape: char,
    pub gaps: Vec<usize>,
}

fn directive(line: &str) -> Option<(String, &str)> {
    let (name, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
    let name = name.trim().to_lowercase();
    DIRECTIVES
        .contains(&name.as_str())
        .then(|| (name, value.trim()))
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

/// What follows the `<<` of a word that begins with one, perhaps after the number of a descriptor.
fn after_arrows(word: &str) -> Option<&str> {
    let rest = word
        .trim_start_matches(|digit: char| digit.is_ascii_digit())
        .strip_prefix("<<")?;
    (!rest.contains('<')).then_some(rest)
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        let mut rest = text
            .trim_start_matches('\u{feff}')
            .lines()
            .enumerate()
            .peekable();
        let (mut escape, mut seen) = (DEFAULT_ESCAPE, Vec::new());
        while let Some((index, (name, value))) = rest
            .peek()
            .and_then(|(index, line)| Some((*index, directive(line)?)))
        {
            escape = match (name.as_str(), value) {
                _ if seen.contains(&name) => {
                    return Err(error_at(
                        index + 1,
                        format_args!("only one {name} parser directive can be used"),
                    ));
                }
                ("escape", "`") => '`',
                ("escape", other) if other != "\\" => {
                    return Err(error_at(
                        index + 1,
                        format_args!("invalid escape token '{other}' does not match ` or \\"),
                    ));
                }
                _ => escape,
            };
            seen.push(name);
            rest.next();
        }
        Ok(Self {
            rest,
            escape,
            gaps: Vec::new(),
        })
    }

    /// The line without its final escape, if that joins it to the next. An escaped escape does not.
    fn continued<'b>(&self, line: &'b str) -> Option<&'b str> {
        line.trim_end_matches([' ', '\t'])
            .strip_suffix(self.escape)
            .filter(|start| !start.ends_with(self.escape))
    }

    /// The number of its first line, and its text on one line.
    pub fn next_statement(&mut self) -> Option<(usize, String)> {
        let (mut text, mut first) = (String::new(), None);
        while let Some((index, line)) = self.rest.find(|(_, line)| !is_comment(line)) {
            if line.trim().is_empty() {
                self.gaps
                    .extend(first.filter(|first| self.gaps.last() != Some(first)));
                continue;
            }
            first.get_or_insert(index + 1);
            let continued = self.continued(line);
            text += continued.unwrap_or(line);
            if continued.is_none() {
                break;
            }
        }
        Some((first?, text.trim().to_owned())).filter(|(_, text)| !text.is_empty())
    }

    /// Takes the lines of each heredoc that `arguments` opens.
    pub fn heredocs(&mut self, arguments: &str) -> Result<Vec<Heredoc>> {
        let (mut heredocs, mut words) = (Vec::new(), split(arguments, self.escape).into_iter());
        let mut in_arithmetic = false;
        while let Some(opener) = words.next() {
            // In the shell's arithmetic, the arrows are a shift.
            let Some(rest) = after_arrows(opener).filter(|_| !in_arithmetic) else {
                in_arithmetic = (in_arithmetic || opener.contains("((")) && !opener.contains("))");
                continue;
            };
            if heredocs.len() == MAX_HEREDOCS {
                return Err(Error(format!(
                    "the instruction is over the limit of {MAX_HEREDOCS} heredocs"
                )));
            }
            let (strips_tabs, written) = rest
                .strip_prefix('-')
                .map_or((false, rest), |name| (true, name));
            let written = match written {
                "" => words.next().unwrap_or_default(),
                attached => attached,
            };
            let name = Expander::new(self.escape, &[]).word(written)?;
            let mut content = String::new();
            loop {
                let (_, line) = self.rest.next().ok_or_else(|| {
                    Error(format!(
                        "unterminated heredoc: no line is exactly {name:?}, without spaces"
                    ))
                })?;
                let line = if strips_tabs {
                    line.trim_start_matches('\t')
                } else {
                    line
                };
                if line == name {
                    break;
                }
                content.extend([line, "\n"]);
            }
            heredocs.push(Heredoc {
                opener: opener.to_owned(),
                expands: name == written,
                name,
                content,
            });
        }
        Ok(heredocs)
    }
}

//! Reads a Dockerfile line by line. It deals with parser directives, comments, continued lines and heredocs, and
//! yields the text of each statement.

use std::iter::{Enumerate, Peekable};

use crate::expand::Expander;
use crate::words::split;
use crate::{DEFAULT_ESCAPE, Error, Heredoc, Result, error_at};

/// The parser directives that Docker knows. `check` configures BuildKit's linter, which we do not have.
const DIRECTIVES: [&str; 3] = ["escape", "syntax", "check"];
/// The most heredocs that one instruction may have.
const MAX_HEREDOCS: usize = 100;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The part of a Dockerfile that has not been read yet.
pub struct Lines<'a> {
    /// Each line, with its index from 0.
    rest: Peekable<Enumerate<std::str::Lines<'a>>>,
    line_count: usize,
    /// The value of the `syntax` directive.
    pub syntax: Option<String>,
    /// The escape character, which the `escape` directive may have changed.
    pub escape: char,
    /// The first line of each statement so far that is continued across an empty line.
    pub empty_continuations: Vec<usize>,
}

/// A statement whose continued lines have been joined.
pub struct LogicalLine {
    /// The number of its first line, counting from 1.
    pub number: usize,
    pub text: String,
}

/// A comment of the form `# name=value`, which at the top of the file is an instruction to the parser.
struct Directive<'a> {
    /// One of [`DIRECTIVES`].
    name: String,
    value: &'a str,
}

impl<'a> Directive<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
        let name = name.trim().to_lowercase();
        let value = value.trim();
        DIRECTIVES
            .contains(&name.as_str())
            .then_some(Self { name, value })
    }
}

impl<'a> Lines<'a> {
    /// Starts to read `text`, and applies the directives at its top.
    pub fn new(text: &'a str) -> Result<Self> {
        let text = text.trim_start_matches(BYTE_ORDER_MARK);
        let mut lines = Self {
            rest: text.lines().enumerate().peekable(),
            line_count: text.lines().count(),
            syntax: None,
            escape: DEFAULT_ESCAPE,
            empty_continuations: Vec::new(),
        };
        lines.read_directives()?;
        Ok(lines)
    }

    fn read_directives(&mut self) -> Result<()> {
        let mut seen = Vec::new();
        while let Some(&(index, line)) = self.rest.peek()
            && let Some(Directive { name, value }) = Directive::parse(line)
        {
            if seen.contains(&name) {
                let cause = format!("only one {name} parser directive can be used");
                return Err(error_at(index + 1, cause));
            }
            if name == "escape" {
                self.escape = match value {
                    "`" => '`',
                    "\\" => '\\',
                    _ => {
                        let cause =
                            format!("invalid escape token '{value}' does not match ` or \\");
                        return Err(error_at(index + 1, cause));
                    }
                };
            }
            if name == "syntax" {
                self.syntax = Some(value.to_owned());
            }
            seen.push(name);
            self.rest.next();
        }
        Ok(())
    }

    /// Returns the number of the last line that has been read.
    pub fn last_read(&mut self) -> usize {
        self.rest
            .peek()
            .map_or(self.line_count, |(index, _)| *index)
    }

    /// Reads the next statement, and skips the comments and empty lines before and within it.
    pub fn next_statement(&mut self) -> Option<LogicalLine> {
        let mut text = String::new();
        let mut first_line = None;
        while let Some((index, line)) = self.rest.find(|(_, line)| !is_comment(line)) {
            if line.trim().is_empty() {
                if let Some(number) = first_line
                    && self.empty_continuations.last() != Some(&number)
                {
                    self.empty_continuations.push(number);
                }
                continue;
            }
            first_line.get_or_insert(index + 1);
            let Some(start) = self.strip_continuation(line) else {
                text += line;
                break;
            };
            text += start;
        }
        let text = text.trim();
        if text.is_empty() {
            return None;
        }
        Some(LogicalLine {
            number: first_line?,
            text: text.to_owned(),
        })
    }

    /// If the line ends in an escape, which joins it to the next, returns it without that. An escaped escape does not
    /// join lines.
    fn strip_continuation<'b>(&self, line: &'b str) -> Option<&'b str> {
        line.trim_end_matches([' ', '\t'])
            .strip_suffix(self.escape)
            .filter(|start| !start.ends_with(self.escape))
    }

    /// Reads the lines of each heredoc that the `arguments` of the last statement open.
    pub fn take_heredocs(&mut self, arguments: &str) -> Result<Vec<Heredoc>> {
        let mut heredocs = Vec::new();
        let mut words = split(arguments, self.escape).into_iter();
        // Within the shell's `((` and `))`, `<<` is a shift.
        let mut in_arithmetic = false;
        while let Some(word) = words.next() {
            let Some(rest) = strip_heredoc_operator(word).filter(|_| !in_arithmetic) else {
                in_arithmetic = (in_arithmetic || word.contains("((")) && !word.contains("))");
                continue;
            };
            if heredocs.len() == MAX_HEREDOCS {
                return Err(Error(format!(
                    "the instruction is over the limit of {MAX_HEREDOCS} heredocs"
                )));
            }
            // `<<-` strips the tabs at the start of each line.
            let indent: &[char] = if rest.starts_with('-') { &['\t'] } else { &[] };
            let written_name = match rest.strip_prefix('-').unwrap_or(rest) {
                "" => words.next().unwrap_or_default(),
                attached => attached,
            };
            let name = Expander::new(self.escape, &[]).word(written_name)?;
            heredocs.push(Heredoc {
                opener: word.to_owned(),
                content: self.read_until(&name, indent)?,
                expands: name == written_name,
                name,
            });
        }
        Ok(heredocs)
    }

    /// Reads up to and including the line `name`, and returns the lines before it. The characters in `indent` are
    /// stripped from the start of every line.
    fn read_until(&mut self, name: &str, indent: &[char]) -> Result<String> {
        let mut content = String::new();
        for (_, line) in &mut self.rest {
            let line = line.trim_start_matches(indent);
            if line == name {
                return Ok(content);
            }
            content.extend([line, "\n"]);
        }
        Err(Error(format!(
            "unterminated heredoc: no line is exactly {name:?}, without spaces"
        )))
    }
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

/// If a word begins with `<<`, perhaps after the number of a file descriptor, returns what follows that. `<<<` is
/// another operator.
fn strip_heredoc_operator(word: &str) -> Option<&str> {
    word.trim_start_matches(|digit: char| digit.is_ascii_digit())
        .strip_prefix("<<")
        .filter(|rest| !rest.contains('<'))
}

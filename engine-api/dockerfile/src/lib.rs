//! A Dockerfile's syntax. All that can be checked without an image is checked here, before any step runs.

mod instruction;
mod lines;
mod syntax;
#[cfg(test)]
mod tests;
mod words;

use std::fmt::Display;

use self::lines::Lines;
pub use self::syntax::{Base, Command, Copy, Healthcheck, Heredoc, Instruction, Run, Setting};
pub use self::words::{Expander, quote};

/// The most bytes that a Dockerfile may have.
pub const MAX_SIZE: u64 = 4 << 20;
/// Each step makes an image that holds the history of all before it, so their cost grows with the square.
const MAX_INSTRUCTIONS: usize = 2000;
const DEFAULT_ESCAPE: char = '\\';

/// What is wrong with a Dockerfile, in Docker's words where it has them.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn new(message: &str) -> Self {
        Self(message.to_owned())
    }
}

/// An error in the statement that starts on `line`.
pub fn error_at(line: usize, cause: impl Display) -> Error {
    Error(format!("dockerfile parse error on line {line}: {cause}"))
}

/// An instruction in its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// Where it starts, counting from 1.
    pub line: usize,
    /// As the user sees it in the progress.
    pub text: String,
    /// What it says.
    pub instruction: Instruction,
}

/// A whole file.
#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    /// The character that joins lines, and makes the next one plain.
    pub escape: char,
    /// In order.
    pub statements: Vec<Statement>,
    /// The lines of statements that have an empty line within them, which Docker warns of.
    pub gaps: Vec<usize>,
}

impl Dockerfile {
    /// Stops at the first error.
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(index) = text.lines().position(|line| line.contains('\0')) {
            return Err(error_at(
                index + 1,
                "the file holds a NUL byte: if it is UTF-16, save it as UTF-8",
            ));
        }
        if !text.contains('\n') && text.trim_end().contains('\r') {
            return Err(error_at(
                1,
                "the lines end in CR alone: save the file with LF or CRLF",
            ));
        }
        let mut lines = Lines::new(text)?;
        let (mut statements, mut count) = (Vec::new(), 0);
        while let Some((line, text)) = lines.next_statement() {
            let instruction =
                Instruction::parse(&text, &mut lines).map_err(|error| error_at(line, error))?;
            count += if let Instruction::Arg(names) = &instruction {
                names.len()
            } else {
                1
            };
            if count > MAX_INSTRUCTIONS {
                return Err(error_at(
                    line,
                    format_args!(
                        "the file is over the limit of {MAX_INSTRUCTIONS} instructions and arguments"
                    ),
                ));
            }
            statements.push(Statement {
                line,
                text,
                instruction,
            });
        }
        Ok(Self {
            escape: lines.escape,
            statements,
            gaps: lines.gaps,
        })
    }
}

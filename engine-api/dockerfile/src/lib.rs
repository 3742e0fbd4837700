//! Parses Dockerfiles, for the daemon's builder. All that can be checked without an image is checked here, before any
//! step runs.
//!
//! [`Dockerfile::parse`] gives the instructions with their arguments as they were written. The builder expands those
//! with an [`Expander`] as it reaches each step.

mod expand;
mod flags;
mod instruction;
mod lines;
mod mount;
mod pattern;
mod syntax;
#[cfg(test)]
mod tests;
mod words;

use std::fmt::Display;

pub use self::expand::Expander;
use self::lines::{Lines, LogicalLine};
pub use self::mount::{Access, Mount, MountKind};
pub use self::syntax::{
    ArgDeclaration, Base, Command, ConfigChange, Copy, Healthcheck, Heredoc, Instruction, KeyValue,
    Run,
};
pub use self::words::quote;

/// The most bytes that a Dockerfile may have.
pub const MAX_SIZE: u64 = 4 << 20;
/// The most instructions that a Dockerfile may have, where each name of an `ARG` counts as one. Each step makes an
/// image that holds the history of all before it, so a build's cost grows with the square of their number.
const MAX_INSTRUCTIONS: usize = 2000;
const DEFAULT_ESCAPE: char = '\\';
const LINE_PREFIX: &str = "dockerfile parse error on line ";

/// What is wrong with a Dockerfile, in Docker's words where it has them.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn new(message: &str) -> Self {
        Self(message.to_owned())
    }

    /// Returns the line that [`error_at`] has put the error on.
    pub fn line(&self) -> Option<usize> {
        let (line, _) = self.0.strip_prefix(LINE_PREFIX)?.split_once(':')?;
        line.parse().ok()
    }
}

/// Returns an error in the statement that starts on `line`.
pub fn error_at(line: usize, cause: impl Display) -> Error {
    Error(format!("{LINE_PREFIX}{line}: {cause}"))
}

/// An instruction, with where and how the Dockerfile has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// The number of its first line, counting from 1.
    pub line: usize,
    /// The number of its last line, which may be the one that ends a heredoc.
    pub last_line: usize,
    /// Its text on one line and without its heredocs, which is how a build's progress shows it.
    pub text: String,
    /// The parsed form of that text.
    pub instruction: Instruction,
}

/// A parsed Dockerfile.
#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    /// The character that continues a line, and that takes any special meaning from the character after it.
    pub escape: char,
    /// The value of the `syntax` directive, which names the image of a BuildKit frontend.
    pub syntax: Option<String>,
    /// The statements, in the file's order.
    pub statements: Vec<Statement>,
    /// The first line of each statement that is continued across an empty line, which Docker warns of.
    pub empty_continuations: Vec<usize>,
}

impl Dockerfile {
    /// Parses a whole file. It stops at the first error, which names its line.
    pub fn parse(text: &str) -> Result<Self> {
        check_encoding(text)?;
        let mut lines = Lines::new(text)?;
        let mut statements = Vec::new();
        let mut count = 0;
        while let Some(LogicalLine { number: line, text }) = lines.next_statement() {
            let instruction =
                Instruction::parse(&text, &mut lines).map_err(|error| error_at(line, error))?;
            count += match &instruction {
                Instruction::Arg(declarations) => declarations.len(),
                _ => 1,
            };
            if count > MAX_INSTRUCTIONS {
                let cause = format!(
                    "the file is over the limit of {MAX_INSTRUCTIONS} instructions and arguments"
                );
                return Err(error_at(line, cause));
            }
            statements.push(Statement {
                line,
                last_line: lines.last_read(),
                text,
                instruction,
            });
        }
        Ok(Self {
            escape: lines.escape,
            syntax: lines.syntax,
            statements,
            empty_continuations: lines.empty_continuations,
        })
    }
}

/// Refuses a file that an editor has saved in a form that would otherwise give a misleading error, or none.
fn check_encoding(text: &str) -> Result<()> {
    if let Some(index) = text.lines().position(|line| line.contains('\0')) {
        let cause = "the file holds a NUL byte: if it is UTF-16, save it as UTF-8";
        return Err(error_at(index + 1, cause));
    }
    if !text.contains('\n') && text.trim_end().contains('\r') {
        let cause = "the lines end in CR alone: save the file with LF or CRLF";
        return Err(error_at(1, cause));
    }
    Ok(())
}

//! A Dockerfile's syntax. All that can be checked without an image is checked here, before any step runs.

mod instruction;
mod lines;
#[cfg(test)]
mod tests;
mod words;

pub use self::instruction::{Base, Command, Copy, Instruction, Run, Setting};
pub use self::lines::Heredoc;
use self::lines::Lines;
pub use self::words::{Expander, quote};
use crate::error::{Error, Result};

pub const MAX_SIZE: u64 = 4 << 20;
pub const DEFAULT_ESCAPE: char = '\\';

#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// Where it starts, counting from 1.
    pub line: usize,
    /// As the user sees it in the progress.
    pub text: String,
    pub instruction: Instruction,
}

#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub escape: char,
    pub statements: Vec<Statement>,
    /// The lines of statements that have an empty line within them, which Docker warns of.
    pub gaps: Vec<usize>,
}

pub fn error_at(line: usize, cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("dockerfile parse error on line {line}: {cause}"))
}

impl Dockerfile {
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
        let mut statements = Vec::new();
        while let Some((line, text)) = lines.next_statement() {
            let instruction =
                Instruction::parse(&text, &mut lines).map_err(|error| error_at(line, error))?;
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

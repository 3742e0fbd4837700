//! Failures worded as Docker words them, since clients match on the text.

use std::fmt::Display;
use std::io;

use bulkhead_protocol::{Failure, Reply};

/// An error's text as Go would give it: lower case, and without the number.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        Some((cause, _)) => cause.to_lowercase(),
        None => text,
    }
}

/// Names the action that an I/O error interrupted.
pub trait Context<T> {
    fn context(self, action: impl Display) -> Reply<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Reply<T> {
        self.map_err(|error| Failure::other(format!("{action}: {}", describe(&error.into()))))
    }
}

/// The result of a libc call that returns -1 and sets `errno`.
pub fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

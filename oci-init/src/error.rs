//! How init reports errors: to the host, worded as Docker words them since clients match on the text, or else on the
//! console.

use std::fmt::Display;
use std::io;

use bulkhead_protocol::{Failure, Reply};

/// Returns an error's text as Go would give it: in lower case, and without the number.
pub fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    match text.split_once(" (os error") {
        Some((cause, _)) => cause.to_lowercase(),
        None => text,
    }
}

/// Writes an error that no request can return to init's standard error. That is the guest's console, which the runner
/// logs. A child that is becoming a container's process must not call this, since its standard error is the user's.
pub fn log(error: impl Display) {
    // Unlike `eprintln!`, this takes no lock that a fork could inherit, and cannot panic and so end the guest.
    let line = format!("oci-init: {error}\n");
    // There is nowhere left to report a failure of the console.
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}

/// Logs the error of an action whose failure must not stop its caller.
pub fn log_if_failed<T>(result: Reply<T>) {
    if let Err(failure) = result {
        log(failure);
    }
}

/// Names the action that an I/O error interrupted.
pub trait Context<T> {
    /// Turns an error into a failure that reads `ACTION: CAUSE`.
    fn context(self, action: impl Display) -> Reply<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Reply<T> {
        self.map_err(|error| Failure::other(format!("{action}: {}", describe(&error.into()))))
    }
}

/// Converts the result of a libc call that fails by returning -1 and setting `errno`.
pub fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}

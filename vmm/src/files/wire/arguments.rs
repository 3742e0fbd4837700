//! Takes a request's arguments apart, and checks the names in it.

use std::ffi::CStr;

use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

/// A cursor over the unread part of a request. Each method fails with `EINVAL` if the request is malformed.
pub struct Arguments<'a>(pub &'a [u8]);

/// One component of a path: not empty, not `.` or `..`, and without a slash. The server opens files only by these, so
/// no name leads out of a share.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a CStr);

impl<'a> Name<'a> {
    /// Returns `None` unless `text` is one component of a path.
    pub fn new(text: &'a CStr) -> Option<Self> {
        let bytes = text.to_bytes();
        (!matches!(bytes, b"" | b"." | b"..") && !bytes.contains(&b'/')).then_some(Self(text))
    }

    /// Returns the name, for a system call.
    pub fn as_c_str(self) -> &'a CStr {
        self.0
    }
}

fn malformed(reason: &str) -> Errno {
    tracing::warn!("the guest sent a malformed file request: {reason}");
    Errno::INVAL
}

impl<'a> Arguments<'a> {
    /// Takes a value of fixed size.
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) =
            T::read_from_prefix(self.0).map_err(|_| malformed("it is too short"))?;
        self.0 = rest;
        Ok(value)
    }

    /// Takes a string that ends with a NUL.
    pub fn take_string(&mut self) -> Result<&'a CStr> {
        let string =
            CStr::from_bytes_until_nul(self.0).map_err(|_| malformed("a string has no end"))?;
        self.0 = &self.0[string.count_bytes() + 1..];
        Ok(string)
    }

    /// Takes a string that must be one component of a path.
    pub fn take_name(&mut self) -> Result<Name<'a>> {
        Name::new(self.take_string()?)
            .ok_or_else(|| malformed("a name is not one component of a path"))
    }

    /// Returns the `length` bytes of data that end the request.
    pub fn data(&self, length: u32) -> Result<&'a [u8]> {
        self.0
            .get(..length as usize)
            .ok_or_else(|| malformed("its data is too short"))
    }
}

//! Every VM that the daemon starts.

mod builders;

pub use self::builders::Builders;

//! Refusing the options of Docker's that Bulkhead cannot honour, so that none is ignored in silence.
//!
//! Clients send every option, with a zero value for those that the user left alone. So an option counts as used only
//! if it has some other value.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::go_json::member;

/// Returns whether `field` of a request's JSON `object` has a value other than its type's zero.
pub fn is_used(object: &Value, field: &str) -> bool {
    match member(object, field) {
        None | Some(Value::Null) => false,
        Some(Value::Bool(set)) => *set,
        // The CLI sends -1 to leave `MemorySwappiness` alone.
        Some(Value::Number(number)) => !matches!(number.as_i64(), Some(0 | -1)),
        Some(Value::String(text)) => !text.is_empty(),
        Some(Value::Array(items)) => !items.is_empty(),
        Some(Value::Object(members)) => !members.is_empty(),
    }
}

/// Returns the error for a request that uses `option`. `reason` says why it is refused, or what to do instead.
pub fn unsupported(option: &str, reason: &str) -> Error {
    Error::Invalid(format!("Bulkhead does not support {option}: {reason}"))
}

/// Fails if `field` of a request's JSON `object` is used.
pub fn refuse_field(object: &Value, field: &str, reason: &str) -> Result<()> {
    if is_used(object, field) {
        return Err(unsupported(field, reason));
    }
    Ok(())
}

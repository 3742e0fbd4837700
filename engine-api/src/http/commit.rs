//! `/commit`.

use super::request::Request;
use super::response::Answer;
use crate::error::{Error, Result};

pub async fn commit(_: Request) -> Result<Answer> {
    Err(Error::Unsupported("not implemented".to_owned()))
}

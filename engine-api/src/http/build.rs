//! `/build`.

use super::request::Request;
use super::response::Answer;
use crate::error::{Error, Result};

pub async fn build(_: Request) -> Result<Answer> {
    Err(Error::Unsupported("not implemented".to_owned()))
}

pub async fn prune(_: Request) -> Result<Answer> {
    Err(Error::Unsupported("not implemented".to_owned()))
}

//! `/containers/{name}/checkpoints`.

use super::request::Request;
use super::response::Answer;
use crate::error::{Error, Result};

pub async fn list(_: Request) -> Result<Answer> {
    Err(Error::Unsupported("not implemented".to_owned()))
}

pub async fn create(_: Request) -> Result<Answer> {
    Err(Error::Unsupported("not implemented".to_owned()))
}

pub async fn remove(_: Request) -> Result<Answer> {
    Err(Error::Unsupported("not implemented".to_owned()))
}

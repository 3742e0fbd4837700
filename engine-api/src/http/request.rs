//! A request, read as leniently as Docker reads it.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_protocol::TerminalSize;
use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body as _, Incoming};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Handle;

use super::nesting::Nesting;
use crate::containers::{Caller, Container};
use crate::engine::Engine;
use crate::error::{Error, Result, chain};
use crate::filters::{Filters, parse_time};
use crate::go_json;

const MAX_JSON: usize = 4 << 20;

pub struct Request {
    pub engine: Arc<Engine>,
    pub caller: Caller,
    /// The `{name}` of the route.
    pub name: String,
    /// The `{item}` of the route.
    pub item: String,
    /// That of the API, if the path names one.
    pub version: Option<(u32, u32)>,
    pub headers: HeaderMap,
    query: Vec<(String, String)>,
    pub body: Body,
}

/// What has been read of a body, and the rest.
pub struct Body {
    pub start: Bytes,
    pub rest: Option<Incoming>,
}

fn unreadable(error: hyper::Error) -> Error {
    Error::Invalid(format!("read the request: {}", chain(&error)))
}

impl Request {
    /// A small body of known length is always read: dockerode sends one to routes that take none, and left unread it
    /// would end the connection or be taken for standard input.
    pub async fn read(
        engine: Arc<Engine>,
        caller: Caller,
        (name, item): (String, String),
        request: hyper::Request<Incoming>,
    ) -> Result<Self> {
        let (head, body) = request.into_parts();
        let body = match body.size_hint().exact() {
            Some(length) if length <= MAX_JSON as u64 => Body {
                start: body.collect().await.map_err(unreadable)?.to_bytes(),
                rest: None,
            },
            _ => Body {
                start: Bytes::new(),
                rest: Some(body),
            },
        };
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        Ok(Self {
            engine,
            caller,
            name,
            item,
            version: super::routes::split_version(head.uri.path()).map(|(_, version, _)| version),
            headers: head.headers,
            query,
            body,
        })
    }

    pub fn container(&self) -> Result<Arc<Container>> {
        self.engine.containers.find(&self.name)
    }

    /// An empty value counts as none.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.query
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value.as_str())
            .filter(|value| !value.is_empty())
    }

    /// Every value of a key that may be repeated.
    pub fn texts(&self, key: &str) -> Vec<String> {
        let given = self
            .query
            .iter()
            .filter(|(name, value)| name == key && !value.is_empty());
        given.map(|(_, value)| value.clone()).collect()
    }

    pub fn set_text(&mut self, key: &str, value: &str) {
        self.query.insert(0, (key.to_owned(), value.to_owned()));
    }

    pub fn flag(&self, key: &str) -> bool {
        self.text(key).is_some_and(|value| {
            !["", "0", "no", "false", "none"].contains(&value.trim().to_lowercase().as_str())
        })
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        self.text(key)
            .map(|text| {
                text.parse()
                    .map_err(|_| Error::Invalid(format!("invalid value for {key}: {text:?}")))
            })
            .transpose()
    }

    pub fn parsed<T: FromStr<Err = Error>>(&self, key: &str) -> Result<Option<T>> {
        self.text(key).map(str::parse).transpose()
    }

    /// Zero counts as none.
    pub fn time(&self, key: &str) -> Result<Option<SystemTime>> {
        let parse = |text| {
            parse_time(text)
                .ok_or_else(|| Error::Invalid(format!("invalid value for {key}: {text:?}")))
        };
        Ok(self
            .text(key)
            .map(parse)
            .transpose()?
            .filter(|time| *time != UNIX_EPOCH))
    }

    pub fn terminal_size(&self) -> Result<TerminalSize> {
        let side = |key| {
            self.number(key)?
                .ok_or_else(|| Error::Invalid(format!("the size needs {key}")))
        };
        Ok(TerminalSize {
            rows: side("h")?,
            columns: side("w")?,
        })
    }

    pub fn filters(&self) -> Result<Filters> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Values {
            List(Vec<String>),
            Set(BTreeMap<String, bool>),
            Null,
        }
        let given: Option<BTreeMap<String, Values>> =
            serde_json::from_str(self.text("filters").unwrap_or("null")).map_err(|_| {
                Error::invalid("invalid filter: expected a JSON object of lists or of sets")
            })?;
        let values = |values| match values {
            Values::List(list) => list,
            Values::Set(set) => set.into_keys().collect(),
            Values::Null => Vec::new(),
        };
        Ok(Filters(
            given
                .into_iter()
                .flatten()
                .map(|(key, given)| (key, values(given)))
                .collect(),
        ))
    }

    /// The body's one value, or null if it is empty. A client that hijacks may never end its body, so this reads no
    /// further than that value.
    pub async fn json(&mut self) -> Result<Value> {
        let (mut bytes, mut nesting) = (self.body.start.to_vec(), Nesting::default());
        let mut is_whole = nesting.follow(&bytes)?;
        while !is_whole
            && let Some(rest) = &mut self.body.rest
            && let Some(frame) = rest.frame().await
        {
            let chunk = frame.map_err(unreadable)?.into_data().unwrap_or_default();
            is_whole = nesting.follow(&chunk)?;
            bytes.extend(chunk);
            if bytes.len() > MAX_JSON {
                return Err(Error::Invalid(format!(
                    "the request's body is over the limit of {MAX_JSON} bytes"
                )));
            }
        }
        if bytes.trim_ascii().is_empty() {
            Ok(Value::Null)
        } else {
            serde_json::from_slice(&bytes).map_err(invalid_json)
        }
    }
}

fn invalid_json(error: serde_json::Error) -> Error {
    Error::Invalid(format!("invalid JSON: {error}"))
}

pub fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    go_json::from_value(value).map_err(invalid_json)
}

/// For one of the runtime's blocking threads.
impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.start.is_empty()
            && let Some(frame) = self
                .rest
                .as_mut()
                .and_then(|rest| Handle::current().block_on(rest.frame()))
        {
            self.start = frame
                .map_err(io::Error::other)?
                .into_data()
                .unwrap_or_default();
        }
        (&mut self.start).reader().read(buffer)
    }
}

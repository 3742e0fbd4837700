//! A request as a handler sees it: its path's placeholders, its query and its body, parsed as leniently as Docker
//! parses them.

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

use super::body_budget::{self, Reservation};
use super::json_scanner::JsonScanner;
use super::version::{self, ApiVersion};
use crate::containers::{Caller, Container};
use crate::engine::Engine;
use crate::error::{Error, Result, chain};
use crate::filters::{Filters, parse_time};
use crate::go_json;
use crate::images::Platform;

/// The most bytes of a body that are held in memory, which is also the limit on a JSON body.
const MAX_JSON_SIZE: usize = 4 << 20;

/// The values of the placeholders in a route's pattern. One that the pattern lacks is empty.
pub struct PathParams {
    pub name: String,
    pub item: String,
}

/// Everything that a handler is given.
pub struct Request {
    pub engine: Arc<Engine>,
    pub caller: Caller,
    /// The part of the path that matched the route's `{name}`.
    pub name: String,
    /// The part of the path that matched the route's `{item}`.
    pub item: String,
    /// The version of the API that the path starts with, if it has one.
    pub version: Option<ApiVersion>,
    pub headers: HeaderMap,
    query: Vec<(String, String)>,
    pub body: Body,
}

/// A request's body, of which a first part may already be in memory.
pub struct Body {
    /// The bytes that have been received and not yet consumed.
    pub buffered: Bytes,
    /// The stream of the remaining bytes, or `None` if `buffered` is the whole body.
    pub rest: Option<Incoming>,
    /// Counts the part that is held in memory, for as long as the request lasts.
    reservation: Option<Reservation>,
}

fn unreadable(error: hyper::Error) -> Error {
    Error::Invalid(format!("read the request: {}", chain(&error)))
}

fn invalid_param(key: &str, value: &str) -> Error {
    Error::Invalid(format!("invalid value for {key}: {value:?}"))
}

fn invalid_json(error: serde_json::Error) -> Error {
    Error::Invalid(format!("invalid JSON: {error}"))
}

impl Request {
    /// Parses the query, and receives the body if it is small and of known length. That is done for every route:
    /// dockerode sends a body to routes that take none, and left unread it would end the connection or be taken for
    /// standard input.
    pub async fn read(
        engine: Arc<Engine>,
        caller: Caller,
        params: PathParams,
        request: hyper::Request<Incoming>,
    ) -> Result<Self> {
        let (head, body) = request.into_parts();
        let length = body
            .size_hint()
            .exact()
            .and_then(|length| usize::try_from(length).ok());
        let body = match length {
            Some(length) if length <= MAX_JSON_SIZE => Body {
                reservation: body_budget::reserve(length).await?,
                buffered: body.collect().await.map_err(unreadable)?.to_bytes(),
                rest: None,
            },
            _ => Body {
                buffered: Bytes::new(),
                rest: Some(body),
                reservation: None,
            },
        };
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        Ok(Self {
            engine,
            caller,
            name: params.name,
            item: params.item,
            version: version::of_path(head.uri.path()),
            headers: head.headers,
            query,
            body,
        })
    }

    /// Finds the container that the path names.
    pub fn container(&self) -> Result<Arc<Container>> {
        self.engine.containers.find(&self.name)
    }

    /// Returns the first value of a query parameter. An empty value counts as none.
    pub fn param(&self, key: &str) -> Option<&str> {
        let (_, value) = self.query.iter().find(|(name, _)| name == key)?;
        Some(value.as_str()).filter(|value| !value.is_empty())
    }

    /// Returns every value that is not empty of a query parameter that may be repeated.
    pub fn params(&self, key: &str) -> Vec<String> {
        self.query
            .iter()
            .filter(|(name, value)| name == key && !value.is_empty())
            .map(|(_, value)| value.clone())
            .collect()
    }

    /// Makes `param(key)` return `value`, whatever the client sent.
    pub fn override_param(&mut self, key: &str, value: &str) {
        self.query.insert(0, (key.to_owned(), value.to_owned()));
    }

    /// Reads a boolean query parameter that is off by default. As on Docker, any word but a few turns it on.
    pub fn flag(&self, key: &str) -> bool {
        self.param(key).is_some_and(is_on)
    }

    /// Reads a boolean query parameter that is on by default.
    pub fn flag_unless_off(&self, key: &str) -> bool {
        self.param(key).is_none() || self.flag(key)
    }

    /// Parses a query parameter as a number. The error names the parameter.
    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        self.param(key)
            .map(|value| value.parse().map_err(|_| invalid_param(key, value)))
            .transpose()
    }

    /// Parses a query parameter as one of the daemon's own types, which words the error itself.
    pub fn parsed<T: FromStr<Err = Error>>(&self, key: &str) -> Result<Option<T>> {
        self.param(key).map(str::parse).transpose()
    }

    /// Whether the client asks for this version of the API or a later one. A path without a version means the newest.
    pub fn is_at_least(&self, version: ApiVersion) -> bool {
        self.version.is_none_or(|asked| asked >= version)
    }

    /// Parses a query parameter that holds a platform in JSON. Images here have one platform, so only one can be named.
    pub fn json_platform(&self, key: &str) -> Result<Option<Platform>> {
        let platform: Platform = match &self.params(key)[..] {
            [] => return Ok(None),
            [text] => go_json::from_slice(text.as_bytes())
                .map_err(|error| Error::Invalid(format!("failed to parse platform: {error}")))?,
            _ => return Err(Error::invalid("multiple platforms are not supported")),
        };
        if platform.os.is_empty() || platform.architecture.is_empty() {
            return Err(Error::invalid("both OS and Architecture must be provided"));
        }
        Ok(Some(platform))
    }

    /// Parses a query parameter as a time. Zero, the Unix epoch, counts as none.
    pub fn time(&self, key: &str) -> Result<Option<SystemTime>> {
        let Some(value) = self.param(key) else {
            return Ok(None);
        };
        let time = parse_time(value).ok_or_else(|| invalid_param(key, value))?;
        Ok((time != UNIX_EPOCH).then_some(time))
    }

    /// Parses the `h` and `w` of a resize request, which are both required.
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

    /// Parses the `filters` parameter. Clients write a key's values as `["a"]` or as `{"a": true}`.
    pub fn filters(&self) -> Result<Filters> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Values {
            List(Vec<String>),
            Set(BTreeMap<String, bool>),
            Null,
        }
        let given: Option<BTreeMap<String, Values>> =
            serde_json::from_str(self.param("filters").unwrap_or("null")).map_err(|_| {
                Error::invalid("invalid filter: expected a JSON object of lists or of sets")
            })?;
        let mut filters = Filters::default();
        for (key, values) in given.unwrap_or_default() {
            let values = match values {
                Values::List(list) => list,
                Values::Set(set) => set.into_keys().collect(),
                Values::Null => Vec::new(),
            };
            filters.0.insert(key, values);
        }
        Ok(filters)
    }

    /// Reads the body as one JSON value, which is null if the body is empty. A client that hijacks the connection may
    /// never end its body, so this reads no further than the end of that value.
    pub async fn json(&mut self) -> Result<Value> {
        let mut bytes = self.body.buffered.to_vec();
        let mut scanner = JsonScanner::default();
        let mut is_complete = scanner.feed(&bytes)?;
        while !is_complete
            && let Some(rest) = &mut self.body.rest
            && let Some(frame) = rest.frame().await
        {
            let chunk = frame.map_err(unreadable)?.into_data().unwrap_or_default();
            is_complete = scanner.feed(&chunk)?;
            bytes.extend(chunk);
            if bytes.len() > body_budget::UNCOUNTED && self.body.reservation.is_none() {
                self.body.reservation = body_budget::reserve(MAX_JSON_SIZE).await?;
            }
            if bytes.len() > MAX_JSON_SIZE {
                return Err(Error::Invalid(format!(
                    "the request's body is over the limit of {MAX_JSON_SIZE} bytes"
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

/// Whether the value of a boolean query parameter means true, by Docker's rule.
pub fn is_on(value: &str) -> bool {
    !["", "0", "no", "false", "none"].contains(&value.trim().to_lowercase().as_str())
}

/// Converts JSON from a request to a struct, by Go's rules. A mismatch is the client's error.
pub fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    go_json::from_value(value).map_err(invalid_json)
}

/// Reading blocks until the client sends more, so it must be done on one of the runtime's blocking threads.
impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.buffered.is_empty()
            && let Some(rest) = &mut self.rest
            && let Some(frame) = Handle::current().block_on(rest.frame())
        {
            self.buffered = frame
                .map_err(io::Error::other)?
                .into_data()
                .unwrap_or_default();
        }
        (&mut self.buffered).reader().read(buffer)
    }
}

//! Conversions to the field types of bollard-stubs' models, which are generated from Docker's API specification.
//!
//! An answer is such a model wherever the model can say what Docker says. A model leaves out every field that is
//! `None`, so an answer that needs a `null`, a legacy field or a field of our own is a struct beside its handler, with
//! the model flattened into it.

use std::collections::{BTreeMap, HashMap};

use bollard_stubs::models::DriverData;
use serde::Serialize;

/// The name that is shown where Docker shows `overlay2`.
pub const STORAGE_DRIVER: &str = "bulkhead";

/// The answer to a request that creates an exec or an image. bollard-stubs' `IdResponse` writes the key as `id`.
#[derive(Serialize)]
pub struct IdResponse {
    #[serde(rename = "Id")]
    pub id: String,
}

/// Converts a size or a count to Go's `int64`. One too large for that, which no Go client could read, is capped.
pub fn int64(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// Copies a map, such as an object's labels, with its values as text.
pub fn string_map(map: &BTreeMap<String, impl ToString>) -> HashMap<String, String> {
    map.iter()
        .map(|(key, value)| (key.clone(), value.to_string()))
        .collect()
}

/// Copies a list with its items as text.
pub fn strings(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

/// Returns `None` for an empty list, for a field in which Docker then has `null`.
pub fn non_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}

/// Returns `None` for an empty map, for a field in which Docker then has `null` or nothing.
pub fn non_empty_map(map: &BTreeMap<String, impl ToString>) -> Option<HashMap<String, String>> {
    (!map.is_empty()).then(|| string_map(map))
}

/// Returns the `GraphDriver` of every container and image.
pub fn graph_driver() -> DriverData {
    DriverData {
        name: STORAGE_DRIVER.to_owned(),
        data: HashMap::new(),
    }
}

//! Deserializes JSON by the rules of Go's `encoding/json`: a key matches a field in any letter case, and `null` leaves a
//! field at its default. Requests, manifests and images' configurations rely on those rules, because they were written
//! by Go programs or tested only against them.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Error as _, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Value};

/// Parses `bytes` as JSON, and converts that to a `T` by Go's rules.
pub fn from_slice<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    from_value(&serde_json::from_slice(bytes)?)
}

/// Converts parsed JSON to a `T` by Go's rules.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T, Error> {
    T::deserialize(GoDeserializer {
        value,
        field: "the body",
    })
}

/// Returns the member of `object` that Go would take for the field `name`. Null members are passed over, and a key in
/// exactly that letter case wins over others.
pub fn member<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let members = object
        .as_object()?
        .iter()
        .filter(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null());
    members
        .max_by_key(|(key, _)| *key == name)
        .map(|(_, value)| value)
}

/// A deserializer over a parsed value, which applies Go's rules to structs and strings at every depth.
#[derive(Clone, Copy)]
struct GoDeserializer<'a> {
    value: &'a Value,
    /// The innermost struct field that holds this value, which errors name.
    field: &'static str,
}

impl<'de> IntoDeserializer<'de, Error> for GoDeserializer<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for GoDeserializer<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let within = |value| Self { value, ..self };
        match self.value {
            Value::Array(items) => {
                visitor.visit_seq(SeqDeserializer::new(items.iter().map(within)))
            }
            Value::Object(members) => visitor.visit_map(MapDeserializer::new(
                members
                    .iter()
                    .map(|(key, value)| (key.as_str(), within(value))),
            )),
            scalar => scalar
                .deserialize_any(visitor)
                .map_err(|error| Error::custom(format_args!("{error} in {}", self.field))),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if !self.value.is_object() && !self.value.is_null() {
            return Err(Error::custom(format_args!(
                "expected an object in {}",
                self.field
            )));
        }
        let members = fields.iter().filter_map(|&field| {
            Some((
                field,
                Self {
                    value: member(self.value, field)?,
                    field,
                },
            ))
        });
        visitor.visit_map(MapDeserializer::new(members))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.value.is_null() {
            visitor.visit_str("")
        } else {
            self.deserialize_any(visitor)
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct seq tuple
        tuple_struct map enum identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Config {
        user: String,
        tty: bool,
        #[serde(deserialize_with = "one_word")]
        cmd: Option<Vec<String>>,
        labels: BTreeMap<String, String>,
        healthcheck: Option<Healthcheck>,
    }

    #[derive(Debug, Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Healthcheck {
        retries: i64,
    }

    /// Stands for the fields that have a deserializer of their own.
    fn one_word<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Vec<String>>, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(|word| vec![word]))
    }

    #[test]
    fn nulls_and_unknown_keys_are_passed_over_but_map_keys_keep_their_case() {
        let given = json!({"Tty": null, "Cmd": "a b", "Later": 1, "labels": {"Key": null}});
        let config: Config = from_value(&given).unwrap();
        assert_eq!(config.cmd.unwrap(), ["a b"]);
        assert_eq!(config.labels, [("Key".to_owned(), String::new())].into());
    }

    #[test]
    fn a_wrong_type_names_its_field() {
        let error = from_value::<Config>(&json!({"healthcheck": {"Retries": "3"}})).unwrap_err();
        assert!(error.to_string().ends_with("in Retries"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_matches_in_any_case(key in "[uU][sS][eE][rR]", value in ".{0,8}") {
            prop_assert_eq!(from_value::<Config>(&json!({key: value})).unwrap().user, value);
        }
    }
}

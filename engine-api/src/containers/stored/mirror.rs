//! Declares a stored struct that has the same fields as a struct of the API, with the conversions both ways.
//!
//! A field that is added to the API's struct does not compile until the stored one has it too. So the stored format
//! changes only where someone has meant it to.

use std::collections::BTreeMap;

/// Converts between a value of the API and its stored form. It is like `Into`, but reaches into collections.
pub trait Convert<T> {
    fn convert(self) -> T;
}

macro_rules! stored_as_they_are {
    ($($plain:ty),*) => {$(
        impl Convert<$plain> for $plain {
            fn convert(self) -> $plain {
                self
            }
        }
    )*};
}
stored_as_they_are!(bool, i32, i64, u32, u64, [u16; 2], String);

impl<A: Convert<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(A::convert)
    }
}

impl<A: Convert<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<A: Convert<B>, B> Convert<BTreeMap<String, B>> for BTreeMap<String, A> {
    fn convert(self) -> BTreeMap<String, B> {
        self.into_iter()
            .map(|(key, value)| (key, value.convert()))
            .collect()
    }
}

/// `struct Stored for Api { fields }` declares `Stored`. Its keys are its fields' names in PascalCase, and a key that is
/// missing reads as the field's default.
macro_rules! mirror {
    ($(struct $stored:ident for $api:ident { $($(#[$attribute:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Default, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub struct $stored {
            $($(#[$attribute])* $field: $kind,)*
        }

        impl Convert<$stored> for $api {
            fn convert(self) -> $stored {
                $stored { $($field: self.$field.convert(),)* }
            }
        }

        impl Convert<$api> for $stored {
            fn convert(self) -> $api {
                $api { $($field: self.$field.convert(),)* }
            }
        }
    )*};
}
pub(super) use mirror;

//! The operating system and CPU that an image is for, and how well one platform can stand in for another.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A platform as the OCI image specification has it, written `linux/arm/v7` in the API.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    /// The version of the CPU, such as `v7`, or empty for the architecture's default.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub variant: String,
}

impl Platform {
    /// Returns the platform that guests run.
    pub fn host() -> Self {
        Self {
            os: "linux".to_owned(),
            architecture: "amd64".to_owned(),
            variant: String::new(),
        }
    }

    /// Returns the architecture and variant, with aliases and defaults resolved.
    fn normalized_cpu(&self) -> (&str, &str) {
        match (self.architecture.as_str(), self.variant.as_str()) {
            ("amd64" | "x86_64" | "x86-64", "" | "v1") => ("amd64", ""),
            ("arm64" | "aarch64", "" | "v8") => ("arm64", ""),
            ("i386", _) => ("386", ""),
            ("arm", "") => ("arm", "v7"),
            other => other,
        }
    }

    /// Ranks an image for `offered` when this platform is wanted. Lower is better, and `None` means that it cannot run.
    pub fn distance(&self, offered: &Self) -> Option<u8> {
        match (self.normalized_cpu(), offered.normalized_cpu()) {
            _ if self.os != offered.os => None,
            (wanted, offered) if wanted == offered => Some(0),
            // An x86-64 level (v2, v3, v4) includes those below it.
            (("amd64", wanted), ("amd64", offered)) if offered < wanted => Some(1),
            (("amd64", _), ("386", _)) => Some(2),
            _ => None,
        }
    }
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_lowercase();
        let (os, architecture, variant) = match lower.split('/').collect::<Vec<_>>()[..] {
            [os @ ("linux" | "windows")] => (os, "amd64", ""),
            [architecture] => ("linux", architecture, ""),
            [os, architecture] => (os, architecture, ""),
            [os, architecture, variant] => (os, architecture, variant),
            _ => {
                return Err(Error::Invalid(format!(
                    "{text:?}: cannot parse platform specifier"
                )));
            }
        };
        Ok(Self {
            os: os.to_owned(),
            architecture: architecture.to_owned(),
            variant: variant.to_owned(),
        })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.variant.is_empty() { "" } else { "/" };
        write!(
            formatter,
            "{}/{}{separator}{}",
            self.os, self.architecture, self.variant
        )
    }
}

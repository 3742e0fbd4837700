//! The operating system and CPU that an image is for, and how well one platform can stand in for another.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The names that may stand alone for a platform: Go's, and the aliases that Docker takes.
const SYSTEMS: &str = "aix android darwin dragonfly freebsd hurd illumos ios js linux macos nacl netbsd openbsd plan9 \
    solaris windows zos";
const ARCHITECTURES: &str = "386 i386 amd64 x86_64 x86-64 amd64p32 arm armbe armel armhf arm64 aarch64 arm64be loong64 \
    mips mipsle mips64 mips64le mips64p32 mips64p32le ppc ppc64 ppc64le riscv riscv64 s390 s390x sparc sparc64 wasm";
/// The levels of x86-64, each of which includes those before it.
const AMD64_LEVELS: [&str; 4] = ["", "v2", "v3", "v4"];
/// The rank of a 32-bit image on a 64-bit CPU, which is behind that of every level.
const RANK_386: u8 = 4;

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

    /// Returns the most that guests can run: the host's platform at this level of x86-64, from 1 to 4.
    pub fn host_at_level(level: u8) -> Self {
        let variant = AMD64_LEVELS.get(usize::from(level).saturating_sub(1));
        Self {
            variant: variant.copied().unwrap_or_default().to_owned(),
            ..Self::host()
        }
    }

    /// Returns the architecture and variant, with aliases and defaults resolved.
    fn normalized_cpu(&self) -> (&str, &str) {
        match (self.architecture.as_str(), self.variant.as_str()) {
            ("amd64" | "x86_64" | "x86-64", "" | "v1") => ("amd64", ""),
            ("arm64" | "aarch64", "" | "v8") => ("arm64", ""),
            ("i386", _) => ("386", ""),
            ("arm" | "armhf", "") => ("arm", "v7"),
            ("armel", "") => ("arm", "v6"),
            other => other,
        }
    }

    /// Returns the architecture under its usual name.
    pub fn normalized_architecture(&self) -> &str {
        self.normalized_cpu().0
    }

    /// Whether both have the same system and architecture, whatever their variants.
    pub fn has_cpu_of(&self, other: &Self) -> bool {
        self.os == other.os && self.normalized_cpu().0 == other.normalized_cpu().0
    }

    /// Ranks an image for `offered` when this platform is wanted. Lower is better, and `None` means that it cannot run.
    pub fn distance(&self, offered: &Self) -> Option<u8> {
        match (self.normalized_cpu(), offered.normalized_cpu()) {
            _ if self.os != offered.os => None,
            (wanted, offered) if wanted == offered => Some(0),
            (("amd64", wanted), ("amd64", offered)) => {
                let level = |variant| AMD64_LEVELS.iter().position(|level| *level == variant);
                level(wanted)?.checked_sub(level(offered)?)?.try_into().ok()
            }
            (("amd64", _), ("386", _)) => Some(RANK_386),
            _ => None,
        }
    }
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |cause: &str| Error::Invalid(format!("{text:?}: {cause}: invalid argument"));
        let lower = text.to_lowercase();
        let parts: Vec<_> = lower.split('/').collect();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
        if parts
            .iter()
            .any(|part| part.is_empty() || !part.chars().all(is_plain))
        {
            return Err(invalid(
                "a platform's parts may hold only letters, digits, '_', '.' and '-'",
            ));
        }
        let is_among = |list: &str, word| list.split_whitespace().any(|known| known == word);
        let (os, architecture, variant) = match parts[..] {
            [os] if is_among(SYSTEMS, os) => (os, "amd64", ""),
            [architecture] if is_among(ARCHITECTURES, architecture) => ("linux", architecture, ""),
            [_] => return Err(invalid("unknown operating system or architecture")),
            [os, architecture] => (os, architecture, ""),
            [os, architecture, variant] => (os, architecture, variant),
            _ => return Err(invalid("cannot parse platform specifier")),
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

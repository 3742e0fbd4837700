//! `--device` and `--device-cgroup-rule`. A VM has none of the host's hardware, so only the devices that every Linux
//! kernel provides by itself can be given, and a container gets its guest's.

use bulkhead_protocol::{Device, DeviceRule};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::Options;
use crate::error::{Error, Result};

/// The name below `/dev`, the mode, and the major and minor number of each character device that can be given.
const CHARACTER_DEVICES: [(&str, u32, u32, u32); 10] = [
    ("full", 0o666, 1, 7),
    ("fuse", 0o666, 10, 229),
    ("kmsg", 0o644, 1, 11),
    ("loop-control", 0o660, 10, 237),
    ("net/tun", 0o666, 10, 200),
    ("null", 0o666, 1, 3),
    ("random", 0o666, 1, 8),
    ("tty", 0o666, 5, 0),
    ("urandom", 0o666, 1, 9),
    ("zero", 0o666, 1, 5),
];
const LOOP_MAJOR: u32 = 7;
/// The most devices and rules together.
const MAX_RULES: usize = 1024;

/// One `--device`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DeviceMapping {
    pub path_on_host: String,
    pub path_in_container: String,
    /// Any of the letters `r`, `w` and `m`.
    pub cgroup_permissions: String,
}

fn parse_access(letters: &str) -> Option<u8> {
    let bit = |letter| match letter {
        'r' => Some(DeviceRule::READ),
        'w' => Some(DeviceRule::WRITE),
        'm' => Some(DeviceRule::MKNOD),
        _ => None,
    };
    let access = letters
        .chars()
        .try_fold(0, |access, letter| Some(access | bit(letter)?));
    access.filter(|access| *access != 0)
}

/// Parses a rule such as `c 10:229 rwm` or `b 7:* r`.
fn parse_rule(text: &str) -> Option<DeviceRule> {
    let [kind, numbers, access] = text.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let number = |text: &str| match text {
        "*" => Some(None),
        _ => text.parse().ok().map(Some),
    };
    let (major, minor) = numbers.split_once(':')?;
    Some(DeviceRule {
        is_block: match kind {
            "a" => None,
            "b" => Some(true),
            "c" => Some(false),
            _ => return None,
        },
        major: number(major)?,
        minor: number(minor)?,
        access: parse_access(access)?,
    })
}

impl DeviceMapping {
    /// Returns the node to make, and the rule that lets the container use it.
    fn resolve(&self) -> Result<(Device, DeviceRule)> {
        let source = &self.path_on_host;
        let name = source.strip_prefix("/dev/").unwrap_or_default();
        let character = CHARACTER_DEVICES
            .into_iter()
            .find(|(known, ..)| *known == name);
        let loop_number = name
            .strip_prefix("loop")
            .and_then(|digits| digits.parse::<u16>().ok());
        let (kind, mode, major, minor) = match (character, loop_number) {
            (Some((_, mode, major, minor)), _) => (FileType::CharacterDevice, mode, major, minor),
            (None, Some(number)) => (FileType::BlockDevice, 0o660, LOOP_MAJOR, number.into()),
            (None, None) => {
                let known = CHARACTER_DEVICES.map(|(name, ..)| name).join(", ");
                return Err(Error::Invalid(format!(
                    "Bulkhead does not support {source:?} in Devices: a VM has none of the host's hardware, and its own \
                     /dev has {known} and loopN"
                )));
            }
        };
        let path = match self.path_in_container.as_str() {
            "" => source,
            path if path.starts_with('/') && !path.ends_with('/') => path,
            path => {
                return Err(Error::Invalid(format!(
                    "invalid Devices: {path:?} is not a file's absolute path"
                )));
            }
        };
        let access = match self.cgroup_permissions.as_str() {
            "" => DeviceRule::ALL.access,
            letters => parse_access(letters).ok_or_else(|| {
                Error::Invalid(format!("invalid Devices: bad permissions {letters:?}"))
            })?,
        };
        let device = Device {
            path: path.to_owned(),
            mode: kind.as_raw_mode() | mode,
            major,
            minor,
        };
        let rule = DeviceRule {
            is_block: Some(kind == FileType::BlockDevice),
            major: Some(major),
            minor: Some(minor),
            access,
        };
        Ok((device, rule))
    }
}

impl Options {
    /// Returns the device nodes that the container asks for, and all its rules for devices.
    pub(super) fn devices_and_rules(&self) -> Result<(Vec<Device>, Vec<DeviceRule>)> {
        if self.devices.len() + self.device_cgroup_rules.len() > MAX_RULES {
            return Err(Error::Invalid(format!(
                "Devices and DeviceCgroupRules are over the limit of {MAX_RULES} together"
            )));
        }
        let (devices, mut rules): (_, Vec<_>) = self
            .devices
            .iter()
            .map(DeviceMapping::resolve)
            .collect::<Result<_>>()?;
        for text in &self.device_cgroup_rules {
            let invalid = || Error::Invalid(format!("invalid device cgroup rule format: '{text}'"));
            rules.push(parse_rule(text).ok_or_else(invalid)?);
        }
        Ok((devices, rules))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_rule_has_a_kind_two_numbers_and_an_access() {
        let any_loop = DeviceRule {
            is_block: Some(true),
            major: Some(7),
            minor: None,
            access: DeviceRule::READ | DeviceRule::MKNOD,
        };
        assert_eq!(parse_rule("b 7:* mr"), Some(any_loop));
        assert_eq!(parse_rule("a *:* rwm"), Some(DeviceRule::ALL));
        for bad in [
            "",
            "c 1:3",
            "c 1 r",
            "x 1:3 r",
            "c 1:3 x",
            "c 1:-3 r",
            "c 1:3 r w",
        ] {
            assert_eq!(parse_rule(bad), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_rule_that_parses_allows_some_of_the_three_accesses(text in "[abcx] {1,2}[0-9*]{0,11}:?[0-9*]{0,2} [rwmx]{0,4}") {
            if let Some(rule) = parse_rule(&text) {
                prop_assert!((1..=DeviceRule::ALL.access).contains(&rule.access));
            }
        }
    }
}

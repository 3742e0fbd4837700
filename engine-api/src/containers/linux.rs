//! The guest kernel's numbers for the signals, capabilities and limits that users give by name.

use crate::error::{Error, Result};

pub const SIGKILL: i32 = 9;
pub const SIGTERM: i32 = 15;
/// As glibc and Docker count it, after the two real-time signals that glibc keeps for itself.
const SIGRTMIN: i32 = 34;
const SIGRTMAX: i32 = 64;
/// The exit code of a process that SIGKILL has ended: 128 plus the signal's number.
pub const EXIT_KILLED: u8 = 137;

/// Each list is in the order of its numbers. Signals start at 1, the others at 0.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
    TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO \
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE \
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF \
    CHECKPOINT_RESTORE";
const RESOURCES: &str = "cpu fsize data stack core rss nproc nofile memlock as \
    locks sigpending msgqueue nice rtprio rttime";
const DEFAULT_CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP \
    NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";

/// A set of capabilities has one bit for each, by its number.
pub const ALL_CAPABILITIES: u64 = u64::MAX;

fn position(list: &str, name: &str) -> Option<u8> {
    list.split_whitespace()
        .position(|known| known == name)?
        .try_into()
        .ok()
}

/// Parses a signal's number or its name, in any case and with or without `SIG`.
pub fn signal(text: &str) -> Result<i32> {
    let upper = text.to_uppercase();
    let relative = |base: i32, offset: &str| {
        base.checked_add(if offset.is_empty() {
            0
        } else {
            offset.parse().ok()?
        })
    };
    let number = match upper.strip_prefix("SIG").unwrap_or(&upper) {
        "IOT" => return signal("ABRT"),
        "CLD" => return signal("CHLD"),
        "POLL" => return signal("IO"),
        name => match name.split_at_checked(5) {
            Some(("RTMIN", offset)) => relative(SIGRTMIN, offset),
            Some(("RTMAX", offset)) => relative(SIGRTMAX, offset),
            _ => position(SIGNALS, name)
                .map(|index| i32::from(index) + 1)
                .or(text.parse().ok()),
        },
    };
    number
        .filter(|number| (1..=SIGRTMAX).contains(number))
        .ok_or_else(|| Error::Invalid(format!("invalid signal: {text}")))
}

/// Returns the `RLIMIT_` number for the name of a ulimit.
pub fn resource(name: &str) -> Result<u32> {
    position(RESOURCES, name)
        .map(u32::from)
        .ok_or_else(|| Error::Invalid(format!("invalid ulimit type: {name}")))
}

/// The named capabilities, and whether `ALL` was among them.
fn capability_set<'a>(names: impl Iterator<Item = &'a str>, field: &str) -> Result<(u64, bool)> {
    names
        .map(str::to_uppercase)
        .try_fold((0, false), |(set, all), name| {
            let name = name.strip_prefix("CAP_").unwrap_or(&name);
            match position(CAPABILITIES, name) {
                Some(number) => Ok((set | 1 << number, all)),
                None if name == "ALL" => Ok((set, true)),
                None => Err(Error::Invalid(format!(
                    "invalid {field}: unknown capability: \"CAP_{name}\""
                ))),
            }
        })
}

/// Returns Docker's default set with `--cap-add` and `--cap-drop` applied.
pub fn capabilities(add: &[String], drop: &[String]) -> Result<u64> {
    let (added, add_all) = capability_set(add.iter().map(String::as_str), "CapAdd")?;
    let (dropped, drop_all) = capability_set(drop.iter().map(String::as_str), "CapDrop")?;
    Ok(match (add_all, drop_all) {
        (true, _) => ALL_CAPABILITIES & !dropped,
        (_, true) => added,
        _ => capability_set(DEFAULT_CAPABILITIES.split_whitespace(), "")?.0 & !dropped | added,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_come_by_name_or_number() {
        for (text, number) in [
            ("KILL", 9),
            ("sigwinch", 28),
            ("SYS", 31),
            ("15", 15),
            ("RTMIN+3", 37),
            ("RTMAX", 64),
        ] {
            assert_eq!(signal(text), Ok(number), "{text}");
        }
        assert!(
            ["", "0", "65", "-9", "FOO", "RTMAX+1", "RTMIN+2147483647"]
                .iter()
                .all(|text| signal(text).is_err())
        );
    }

    #[test]
    fn the_default_capabilities_are_dockers() {
        assert_eq!(capabilities(&[], &[]), Ok(0xa804_25fb));
        assert_eq!(
            capabilities(&["cap_sys_admin".into()], &["ALL".into()]),
            Ok(1 << 21)
        );
    }
}

//! Applies a new container's policy to the rest of its record: quotas, the hardened profile, and secrets.

use bulkhead_protocol::WorkspaceRequest;
use bulkhead_vmm::egress::is_private;

use super::Record;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::policy::Quotas;
use crate::settings::{Profile, Size};

/// Whom a hardened container runs as, unless it or its image names a user.
const NOBODY: &str = "65534:65534";
/// Where a hardened container, whose root is read-only, gets a tmpfs to write to, and with which options.
const SCRATCH_DIRECTORIES: [(&str, &str); 2] = [("/tmp", "mode=1777,exec"), ("/run", "mode=1777")];

/// Refuses what the record's policy and its image's `quotas` forbid, and fills in what they prescribe.
pub(super) fn apply(record: &mut Record, quotas: &Quotas, host: &Host) -> Result<()> {
    record.resources.apply_defaults(quotas.default, host);
    record.resources.check_within(quotas.max)?;
    record.policy.max = quotas.max;
    record.policy.disk = requested_disk(record)?.or(quotas.default.disk);
    quotas.max.check_disk(record.policy.disk)?;
    check_name_servers(record)?;
    check_host_network(record, host)?;
    if record.options.privileged {
        record.policy.check_privileged()?;
    }
    if record.policy.profile == Profile::Hardened {
        harden(record)?;
    }
    record.extract_secrets()
}

/// Refuses a container on the host's network, unless the operator allows that and it has no egress list.
pub(super) fn check_host_network(record: &Record, host: &Host) -> Result<()> {
    if !record.is_on_host_network() {
        return Ok(());
    }
    host.settings.check_host_network()?;
    match record.policy.egress.rules {
        Some(_) => Err(Error::refused(
            "egress",
            "a container with an egress list cannot be on the host's network",
        )),
        None => Ok(()),
    }
}

/// The size of `--storage-opt size=`.
fn requested_disk(record: &Record) -> Result<Option<Size>> {
    let mut size = None;
    for (key, value) in &record.options.storage_opt {
        if !key.eq_ignore_ascii_case("size") {
            return Err(Error::Invalid(format!(
                "Bulkhead does not support StorageOpt {key:?}, only size"
            )));
        }
        size = Some(value.parse()?);
    }
    Ok(size)
}

/// Refuses `--dns` where it would be a way round the egress list. The gateway sends its queries to those servers, and
/// opens the list to the addresses that they answer with.
pub(super) fn check_name_servers(record: &Record) -> Result<()> {
    let egress = &record.policy.egress;
    let is_barred = |server: &&String| {
        let is_public = server.parse().is_ok_and(|address| !is_private(address));
        egress.rules.is_some() || (egress.no_private && !is_public)
    };
    let barred = record.options.dns.iter().find(is_barred);
    barred.map_or(Ok(()), |server| {
        Err(Error::refused(
            "egress",
            format_args!("--dns {server} cannot be used where egress is limited"),
        ))
    })
}

/// Applies the hardened profile. A build's step keeps a writable root and its user, since it is there to change the
/// root.
fn harden(record: &mut Record) -> Result<()> {
    let is_build_step = record.is_temporary;
    let Record {
        options, config, ..
    } = record;
    if !options
        .security_opt
        .iter()
        .any(|option| option.starts_with("no-new-privileges"))
    {
        options.security_opt.push("no-new-privileges".to_owned());
    }
    if !options.no_new_privileges()? {
        return Err(Error::refused(
            "profile",
            "a hardened container has no-new-privileges",
        ));
    }
    if !options.devices.is_empty() || !options.device_cgroup_rules.is_empty() {
        return Err(Error::refused(
            "profile",
            "a hardened container gets no further devices",
        ));
    }
    if !is_build_step {
        options.readonly_rootfs = true;
        if config.user.is_empty() {
            NOBODY.clone_into(&mut config.user);
        }
    }
    Ok(())
}

/// Gives a hardened container a tmpfs at each scratch directory where it has no other mount.
pub(super) fn add_scratch_directories(record: &mut Record) {
    for (path, options) in SCRATCH_DIRECTORIES {
        if record.has_workspace() && record.mounts.iter().all(|mount| mount.target != path) {
            let tmpfs = record.options.tmpfs.entry(path.to_owned());
            tmpfs.or_insert_with(|| options.to_owned());
        }
    }
}

impl Record {
    /// Whether the profile has made its root read-only, and so gives its user a home and a working directory.
    pub(super) fn has_workspace(&self) -> bool {
        self.policy.profile == Profile::Hardened && self.options.readonly_rootfs
    }

    pub(super) fn workspace_request(&self) -> WorkspaceRequest {
        WorkspaceRequest {
            user: self.config.user.clone(),
            home: self.variable("HOME").map(str::to_owned),
            working_directory: self.working_directory(),
        }
    }
}

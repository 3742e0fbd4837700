//! Puts a new container under its policy.

use std::net::IpAddr;

use bulkhead_vmm::egress::is_private;

use super::record::variable_name;
use super::{Caller, Containers, Record};
use crate::error::{Error, Result};
use crate::images::Image;
use crate::policy::Policy;
use crate::settings::{Profile, Size};

const NOBODY: &str = "65534:65534";
const SCRATCH_DIRECTORIES: [&str; 2] = ["/tmp", "/run"];

impl Containers {
    /// What a request by `caller` starts from, before its labels.
    pub fn policy_for(&self, caller: &Caller) -> Result<Policy> {
        match &caller.container {
            Some(view) => Ok(Policy {
                creator: Some(view.id.clone()),
                ..view.policy.clone()
            }),
            None => Policy::of_operator(&self.host.settings),
        }
    }

    /// The record has its labels' policy. This adds what follows from that and from the image.
    pub(super) fn govern(
        &self,
        record: &mut Record,
        image: &Image,
        is_build_step: bool,
    ) -> Result<()> {
        self.images.check_allowed(image, &record.config.image)?;
        let (defaults, ceiling) = self
            .host
            .settings
            .resources
            .for_image(&self.images.ancestral_names(image), record.policy.ceiling);
        record.resources.fill_in(defaults, &self.host);
        record.resources.check_within(ceiling)?;
        (record.policy.ceiling, record.policy.disk) =
            (ceiling, requested_disk(record)?.or(defaults.disk));
        ceiling.check_disk(record.policy.disk)?;
        check_name_servers(record)?;
        if record.options.privileged {
            record.policy.check_privileged()?;
        }
        if record.policy.profile == Profile::Hardened {
            harden(record, is_build_step)?;
        }
        let names = &record.policy.secret_env;
        let secrets: Vec<_> = record
            .config
            .env
            .extract_if(.., |entry| names.contains(variable_name(entry)))
            .collect();
        (record.has_secrets, record.secrets) = (!secrets.is_empty(), Some(Ok(secrets)));
        Ok(())
    }
}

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

/// The gateway asks them for the guest, and believes them.
fn check_name_servers(record: &Record) -> Result<()> {
    let egress = &record.policy.egress;
    let is_barred = |server: &&String| {
        let is_public = matches!(server.parse(), Ok(IpAddr::V4(address)) if !is_private(address));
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

/// A build's steps are there to change the root, as its owner.
fn harden(record: &mut Record, is_build_step: bool) -> Result<()> {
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
    if !is_build_step {
        options.readonly_rootfs = true;
        if config.user.is_empty() {
            NOBODY.clone_into(&mut config.user);
        }
    }
    Ok(())
}

/// Once its mounts are known, which take their place.
pub(super) fn add_scratch_directories(record: &mut Record) {
    if record.policy.profile == Profile::Hardened && record.options.readonly_rootfs {
        for path in SCRATCH_DIRECTORIES
            .into_iter()
            .filter(|path| record.mounts.iter().all(|mount| mount.target != *path))
        {
            record
                .options
                .tmpfs
                .entry(path.to_owned())
                .or_insert_with(|| "mode=1777".to_owned());
        }
    }
}

//! `docker create`: merges a request with its image, puts it under policy, and checks the result.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use super::environment::check_environment;
use super::index::Index;
use super::mounting::Mounter;
use super::networking::check_attachment;
use super::secrets::Secrets;
use super::{Caller, Name, Options, Record, Resources, Services, policy, sharing, variable_name};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::host_path;
use crate::images::{Healthcheck, Image, Images, LayerLease, Platform, RunConfig};
use crate::networks::{self, Attachment, HOST, Networks};
use crate::policy::{Policy, Quotas};

/// Linux's `HOST_NAME_MAX`.
const MAX_HOSTNAME: usize = 64;

/// What a container is for. All but an ordinary one belong to a build, and are of no use once that has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Ordinary,
    /// A `RUN` of the classic builder.
    ClassicStep,
    /// A `RUN` of a BuildKit build. It gets no volumes for the image's `VOLUME`s, so what it writes there is kept.
    BuildKitStep {
        /// Whether it is to get secrets or an SSH agent, which puts it out of other containers' reach.
        has_secrets: bool,
    },
    /// Runs a program of the host's for a build, such as `git`. It has the host's programs and libraries mounted
    /// read-only on an empty image, and may get secrets. Neither `allowed-images` nor `allowed-binds` applies to it.
    HostTool,
}

/// A parsed request for a container.
pub struct CreateRequest {
    pub caller: Caller,
    pub purpose: Purpose,
    /// `None` for a random name.
    pub name: Option<Name>,
    /// The platform that the image must be for.
    pub platform: Option<Platform>,
    pub config: RunConfig,
    pub options: Options,
    pub resources: Resources,
    pub attachments: Vec<Attachment>,
}

/// A container that has passed every check, and is neither stored nor findable yet. It holds its volumes already.
pub struct NewContainer {
    /// Its name is not reserved yet.
    pub record: Record,
    /// Keeps the image's layers from being deleted.
    pub layers: LayerLease,
    pub warnings: Vec<String>,
}

/// Turns requests into records. It owns the operator's policy, which every container starts from.
pub struct RecordFactory {
    operator_policy: Policy,
    host: Arc<Host>,
    images: Arc<Images>,
    networks: Arc<Networks>,
    index: Arc<Index>,
    mounter: Arc<Mounter>,
}

impl RecordFactory {
    pub fn new(services: &Services, index: Arc<Index>, mounter: Arc<Mounter>) -> Result<Self> {
        Ok(Self {
            operator_policy: Policy::from_settings(&services.host.settings)?,
            host: services.host.clone(),
            images: services.images.clone(),
            networks: services.networks.clone(),
            index,
            mounter,
        })
    }

    /// The policy before a request's own labels: the operator's, or that of the container which makes the request.
    pub fn policy_for(&self, caller: &Caller) -> Policy {
        let Some(creator) = &caller.container else {
            return self.operator_policy.clone();
        };
        // Its policy may have changed since a long request, such as a build, began.
        let current = self.index.find(creator.id.as_str());
        let creator = current.map_or_else(|_| creator.clone(), |found| found.view());
        let ancestors = self.index.ancestors_of(&creator);
        Policy {
            creator: Some(creator.id.clone()),
            earlier_creators: ancestors.map(|one| one.id.clone()).collect(),
            ..creator.policy.clone()
        }
    }

    pub fn make_record(&self, mut request: CreateRequest) -> Result<NewContainer> {
        let (image, layers) = self.images.find_and_lease(&request.config.image)?;
        let warning = check_platform(&request, &image, &self.images.best_platform)?;
        check_config(&mut request.config)?;
        // Policy goes by the networks' names, so ids are replaced first.
        for attachment in &mut request.attachments {
            check_attachment(&self.networks, attachment)?;
        }
        request
            .options
            .check_conflicts(&request.config, &request.attachments)?;
        request.options.name_owners_by_id(&self.index);
        if request.options.uts_mode == "host"
            || request.attachments.iter().any(|one| one.network == HOST)
        {
            inherit(&mut request.config.hostname, &networks::host::name());
        }
        // Only the request's labels set policy, so this comes before the image's are merged in.
        let policy = self
            .policy_for(&request.caller)
            .tightened(&request.config.labels)?;
        let id = Id::random();
        let mut record = Record {
            config: merge(request.config, &image.config.config, &id),
            id,
            name: request.name.unwrap_or_else(Name::random),
            created: SystemTime::now(),
            image: image.id.clone(),
            layers: layers.to_vec(),
            architecture: image.config.platform().normalized_architecture().to_owned(),
            options: request.options.with_defaults(),
            resources: Resources {
                // Docker shows every way of saying "no limit" as `null`.
                pids_limit: request.resources.pids_limit.filter(|limit| *limit > 0),
                ..request.resources
            },
            attachments: request.attachments,
            mounts: Vec::new(),
            policy,
            secrets: match request.purpose {
                Purpose::BuildKitStep { has_secrets: true } | Purpose::HostTool => Secrets::Mounted,
                _ => Secrets::None,
            },
            is_temporary: request.purpose != Purpose::Ordinary,
            published: Vec::new(),
            links: Default::default(),
            status: Default::default(),
        };
        match request.purpose {
            Purpose::HostTool => {}
            _ => self.images.check_allowed(&image, &record.config.image)?,
        }
        if let Purpose::BuildKitStep { .. } = request.purpose {
            record.config.volumes = None;
        }
        self.apply_policy(&mut record, &image)?;
        self.admit_sharing(&mut record, &request.caller)?;
        self.check(&record)?;
        // The mounts come last, since choosing them creates volumes.
        if let Err(error) = self.mounter.choose(&mut record, &request.caller) {
            self.mounter.undo(&record);
            return Err(error);
        }
        if request.purpose == Purpose::HostTool {
            self.mounter
                .add_host_programs(&mut record, &request.caller)?;
        }
        policy::add_scratch_directories(&mut record);
        Ok(NewContainer {
            warnings: warning.into_iter().chain(warnings_about(&record)).collect(),
            record,
            layers,
        })
    }

    fn apply_policy(&self, record: &mut Record, image: &Image) -> Result<()> {
        let names = self.images.ancestral_names(image);
        let quotas = Quotas::for_image(&self.host.settings.resources, &names, record.policy.max);
        policy::apply(record, &quotas, &self.host)
    }

    /// Checks a container that shares a namespace with the host or another container. To join one counts as entering it.
    fn admit_sharing(&self, record: &mut Record, caller: &Caller) -> Result<()> {
        caller.check_host_network(record)?;
        // An owner that is made later could not be checked against the caller.
        if caller.container.is_some() {
            (record.options.joins()).try_for_each(|(_, name)| self.index.find(name).map(drop))?;
        }
        for owner in self.index.owners_of(record) {
            caller.check_reach(&owner)?;
            // Its packets pass the owner's gateway, so the owner's list is the one that it has.
            if record.joins_network() && record.policy.egress.includes(&owner.policy.egress) {
                record.policy.egress = owner.policy.egress.clone();
            }
            sharing::check_policies(record, &owner)?;
        }
        Ok(())
    }

    fn check(&self, record: &Record) -> Result<()> {
        record.options.check()?;
        record.resources.check(&self.host)?;
        record.check_networking()?;
        record.stop_signal()?;
        record.log_details()?;
        if record
            .task(&self.host)?
            .workload
            .process
            .arguments
            .is_empty()
        {
            return Err(Error::invalid("no command specified"));
        }
        Ok(())
    }
}

/// Returns the warnings about options that do less than they seem to.
fn warnings_about(record: &Record) -> impl Iterator<Item = String> + use<> {
    let options = &record.options;
    let warnings = [
        (
            record.is_on_host_network() && !options.port_bindings.is_empty(),
            "Published ports are discarded when using host network mode",
        ),
        (
            options.pid_mode == "host",
            "PidMode host shows the processes of the container's VM, and none of the host's",
        ),
    ];
    let given = warnings.into_iter().filter(|(applies, _)| *applies);
    given
        .map(|(_, text)| text.to_owned())
        .chain(record.missing_emulator())
        .chain(record.warnings_about_secrets())
}

/// Fails if the image is not for the platform that was asked for. If none was, returns a warning for an image that is
/// not for the host's.
fn check_platform(
    request: &CreateRequest,
    image: &Image,
    best: &Platform,
) -> Result<Option<String>> {
    let actual = image.config.platform();
    let host = Platform::host();
    match &request.platform {
        Some(wanted) => image
            .check_platform(&request.config.image, wanted)
            .map(|()| None),
        None if best.distance(&actual).is_none() => Ok(Some(format!(
            "The requested image's platform ({actual}) does not match the detected host platform ({host}) \
             and no specific platform was requested"
        ))),
        _ => Ok(None),
    }
}

/// Checks what the request itself says, and cleans its working directory.
fn check_config(config: &mut RunConfig) -> Result<()> {
    config.healthcheck.iter().try_for_each(Healthcheck::check)?;
    let directory = &config.working_dir;
    if !directory.is_empty() && !directory.starts_with('/') {
        return Err(Error::Invalid(format!(
            "the working directory '{directory}' is invalid, it needs to be an absolute path"
        )));
    }
    if !directory.is_empty() {
        config.working_dir = host_path::clean(directory)?.to_string_lossy().into_owned();
    }
    // These names go into /etc/hosts, where a space would begin another.
    let is_unfit = |name: &&String| name.len() > MAX_HOSTNAME || name.contains(char::is_whitespace);
    if let Some(name) = [&config.hostname, &config.domainname]
        .into_iter()
        .find(is_unfit)
    {
        return Err(Error::Invalid(format!(
            "invalid host name {name:?}: it may have {MAX_HOSTNAME} bytes, and no spaces"
        )));
    }
    check_environment(&config.env)
}

/// Takes the image's value where the request has left the default.
fn inherit<T: Clone + Default + PartialEq>(own: &mut T, image: &T) {
    if *own == T::default() {
        own.clone_from(image);
    }
}

/// Fills in what a container's `config` leaves unset from its `image`'s, by Docker's rules.
pub(super) fn merge(mut config: RunConfig, image: &RunConfig, id: &Id) -> RunConfig {
    inherit(&mut config.hostname, &id.short().to_owned());
    inherit(&mut config.user, &image.user);
    inherit(&mut config.working_dir, &image.working_dir);
    inherit(&mut config.stop_signal, &image.stop_signal);
    inherit(&mut config.shell, &image.shell);
    let volumes = image
        .volumes
        .clone()
        .into_iter()
        .chain(config.volumes)
        .flatten();
    config.volumes = Some(volumes.collect()).filter(|volumes: &BTreeMap<_, _>| !volumes.is_empty());
    config.exposed_ports.extend(image.exposed_ports.clone());
    config.labels = image
        .labels
        .clone()
        .into_iter()
        .chain(config.labels)
        .collect();
    let own: HashSet<_> = config
        .env
        .iter()
        .map(|entry| variable_name(entry).to_owned())
        .collect();
    config.env.extend(
        image
            .env
            .iter()
            .filter(|entry| !own.contains(variable_name(entry)))
            .cloned(),
    );

    // `[]` clears the entrypoint and still inherits the command; `[""]` clears it and does not.
    if config.entrypoint.as_ref().is_none_or(Vec::is_empty)
        && config.cmd.as_ref().is_none_or(Vec::is_empty)
    {
        config.cmd.clone_from(&image.cmd);
    }
    inherit(&mut config.entrypoint, &image.entrypoint);
    config
        .entrypoint
        .iter_mut()
        .filter(|entrypoint| **entrypoint == [""])
        .for_each(Vec::clear);

    if let Some(image) = &image.healthcheck {
        let own = config.healthcheck.get_or_insert_with(Healthcheck::default);
        inherit(&mut own.test, &image.test);
        inherit(&mut own.interval, &image.interval);
        inherit(&mut own.timeout, &image.timeout);
        inherit(&mut own.start_period, &image.start_period);
        inherit(&mut own.start_interval, &image.start_interval);
        inherit(&mut own.retries, &image.retries);
    }
    config
}

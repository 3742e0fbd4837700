//! `docker create`: merges a request with its image, checks it, and stores it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use serde_json::json;

use super::govern::add_scratch_directories;
use super::networking::check_attachment;
use super::record::variable_name;
use super::{Caller, Container, Containers, Name, Options, Record, Resources};
use crate::digest::Id;
use crate::error::{Error, Result};
use crate::images::{Healthcheck, Pin, Platform, RunConfig};
use crate::lock;
use crate::networks::Attachment;
use crate::store::{Table, Write};

const MAX_HOSTNAME: usize = 64;

pub struct CreateRequest {
    pub caller: Caller,
    pub is_build_step: bool,
    pub name: Option<Name>,
    pub platform: Option<Platform>,
    pub config: RunConfig,
    pub options: Options,
    pub resources: Resources,
    pub attachments: Vec<Attachment>,
}

impl Containers {
    /// Returns the container, and warnings for the user.
    pub fn create(
        self: &Arc<Self>,
        request: CreateRequest,
    ) -> Result<(Arc<Container>, Vec<String>)> {
        let (image, pin) = self.images.find_and_pin(&request.config.image)?;
        let (actual, host) = (image.config.platform(), Platform::host());
        let mut warnings = Vec::new();
        match &request.platform {
            // Not found, so that the client pulls the right one.
            Some(wanted) if wanted.distance(&actual).is_none() => {
                return Err(Error::NotFound(format!(
                    "image with reference {} was found but does not match the specified platform: \
                     wanted {wanted}, actual: {actual}",
                    request.config.image
                )));
            }
            None if host.distance(&actual).is_none() => warnings.push(format!(
                "The requested image's platform ({actual}) does not match the detected host platform ({host}) \
                 and no specific platform was requested"
            )),
            _ => {}
        }
        check_config(&request.config)?;
        let id = Id::random();
        // Before the image's labels are merged in.
        let policy = self
            .policy_for(&request.caller)?
            .tightened(&request.config.labels)?;
        let config = merge(request.config, &image.config.config, &id);
        let mut record = Record {
            id,
            name: request.name.clone().unwrap_or_else(|| Name::random(false)),
            created: SystemTime::now(),
            image: image.id.clone(),
            layers: pin.to_vec(),
            config,
            options: request.options.with_defaults(),
            resources: request.resources,
            attachments: request.attachments,
            mounts: Vec::new(),
            policy,
            has_secrets: false,
            is_temporary: request.is_build_step,
            secrets: None,
            published: Vec::new(),
            linked: Default::default(),
            status: Default::default(),
            runner: None,
        };
        self.govern(&mut record, &image, request.is_build_step)?;
        record.options.check()?;
        record.resources.check(&self.host)?;
        record
            .attachments
            .iter_mut()
            .try_for_each(|attachment| check_attachment(&self.networks, attachment))?;
        record.check_networking()?;
        record.stop_signal()?;
        if record.task()?.workload.process.arguments.is_empty() {
            return Err(Error::invalid("no command specified"));
        }

        let registered = self
            .choose_mounts(&mut record, &request.caller)
            .and_then(|()| {
                add_scratch_directories(&mut record);
                self.register(record.clone(), request.name.is_some(), pin)
            });
        if registered.is_err() {
            self.release_volumes(&record);
            self.remove_anonymous_volumes(&record);
        }
        let container = registered?;
        let details = json!({"container": record.id, "name": container.view().name.as_str(), "image": record.config.image});
        self.audit.note(&request.caller.who, "create", details);
        Ok((container, warnings))
    }

    fn register(
        self: &Arc<Self>,
        mut record: Record,
        is_named: bool,
        pin: Pin,
    ) -> Result<Arc<Container>> {
        let mut index = lock(&self.index);
        while !is_named && index.names.contains_key(&record.name) {
            record.name = Name::random(true);
        }
        index.check_free(&record.name)?;
        if let Some(Ok(secrets)) = record.secrets.as_ref().filter(|_| record.has_secrets) {
            self.vault
                .store(&self.directory.join(record.id.as_str()), secrets)?;
        }
        self.store
            .commit([Write::put(Table::Containers, &record.id, &record)?])?;
        let (container, lifecycle) = self.add(&mut index, record, pin);
        container.announce("create", []);
        self.watch_lifetime(&container);
        tokio::spawn(lifecycle.run());
        Ok(container)
    }
}

pub fn check_environment(environment: &[String]) -> Result<()> {
    let nameless = environment
        .iter()
        .find(|entry| variable_name(entry).is_empty());
    nameless.map_or(Ok(()), |entry| {
        Err(Error::Invalid(format!(
            "invalid environment variable: {entry}"
        )))
    })
}

fn check_config(config: &RunConfig) -> Result<()> {
    let directory = &config.working_dir;
    if !directory.is_empty() && !directory.starts_with('/') {
        return Err(Error::Invalid(format!(
            "the working directory '{directory}' is invalid, it needs to be an absolute path"
        )));
    }
    // They go into /etc/hosts.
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

fn inherit<T: Clone + Default + PartialEq>(own: &mut T, image: &T) {
    if *own == T::default() {
        own.clone_from(image);
    }
}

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

//! What is stored of a container, and what follows from it for the runner.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use bulkhead_protocol::{Process, ResourceLimit, TerminalSize, Tmpfs, Workload};
use bulkhead_vmm::machine::MachineConfig;
use bulkhead_vmm::task::{HealthCheck, Oversight, Status, Task};
use serde::{Deserialize, Serialize};

use super::networking::Linked;
use super::{Name, Options, Resources, linux};
use crate::digest::{Digest, Id};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::images::RunConfig;
use crate::mounts::{Mount, Source};
use crate::networks::{Attachment, Published};
use crate::policy::Policy;

pub const DEFAULT_STOP_TIMEOUT: i64 = 10;
pub const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: Id,
    pub name: Name,
    pub created: SystemTime,
    pub image: Digest,
    /// The image's, which outlast it if it is removed by force.
    pub layers: Vec<Digest>,
    pub config: RunConfig,
    pub options: Options,
    pub resources: Resources,
    pub attachments: Vec<Attachment>,
    pub mounts: Vec<Mount>,
    pub policy: Policy,
    pub has_secrets: bool,
    /// Whether a build is using it, so that it has no use once that build's daemon has gone.
    #[serde(default)]
    pub is_temporary: bool,
    /// The variables that are kept out of `config`, or why they could not be read back.
    #[serde(skip)]
    pub secrets: Option<Result<Vec<String>>>,
    /// While it runs.
    pub published: Vec<Published>,
    pub linked: Linked,
    /// While there is a runner, its journal has the last word.
    pub status: Status,
    /// The pid of the runner that was given the task.
    pub runner: Option<u32>,
}

pub fn variable_name(entry: &str) -> &str {
    entry.split_once('=').map_or(entry, |(name, _)| name)
}

/// A later entry replaces one of the same name, and an entry with no value unsets it.
pub fn overlay_environment(environment: &mut Vec<String>, changes: &[String]) {
    let named = |(index, entry): (usize, &String)| (variable_name(entry).to_owned(), index);
    let mut places: HashMap<_, _> = environment.iter().enumerate().rev().map(named).collect();
    let mut slots: Vec<_> = environment.drain(..).map(Some).collect();
    for change in changes {
        let name = variable_name(change);
        match (places.get(name), change.contains('=')) {
            (Some(&index), true) => slots[index] = Some(change.clone()),
            (Some(&index), false) => {
                slots[index] = None;
                places.remove(name);
            }
            (None, true) => {
                places.insert(name.to_owned(), slots.len());
                slots.push(Some(change.clone()));
            }
            (None, false) => {}
        }
    }
    environment.extend(slots.into_iter().flatten());
}

impl Record {
    pub fn command(&self) -> Vec<String> {
        self.config
            .entrypoint
            .iter()
            .chain(&self.config.cmd)
            .flatten()
            .cloned()
            .collect()
    }

    pub fn machine(&self, host: &Host) -> MachineConfig {
        MachineConfig {
            network: self.has_network_device(),
            ..self.policy.ceiling.bound(self.resources.machine(host))
        }
    }

    pub fn stop_signal(&self) -> Result<i32> {
        if self.config.stop_signal.is_empty() {
            Ok(linux::SIGTERM)
        } else {
            linux::signal(&self.config.stop_signal)
        }
    }

    /// For a stop that no user asked for, which never waits for ever.
    pub fn stop_timeout(&self) -> Duration {
        Duration::from_secs(
            self.config
                .stop_timeout
                .filter(|seconds| *seconds >= 0)
                .unwrap_or(DEFAULT_STOP_TIMEOUT)
                .unsigned_abs(),
        )
    }

    /// A process with the container's environment, user and limits.
    pub fn process(
        &self,
        arguments: Vec<String>,
        terminal: Option<TerminalSize>,
    ) -> Result<Process> {
        let Self {
            config, options, ..
        } = self;
        let mut environment = vec![
            DEFAULT_PATH.to_owned(),
            format!("HOSTNAME={}", config.hostname),
        ];
        environment.extend(terminal.map(|_| "TERM=xterm".to_owned()));
        environment.extend(self.linked.environment.iter().cloned());
        overlay_environment(&mut environment, &config.env);
        overlay_environment(
            &mut environment,
            &self.secrets.clone().transpose()?.unwrap_or_default(),
        );
        let capabilities = linux::capabilities(&options.cap_add, &options.cap_drop)?;
        let limit = |limit: &super::options::Ulimit| {
            // -1 is unlimited.
            let (soft, hard) = (limit.soft.cast_unsigned(), limit.hard.cast_unsigned());
            Ok(ResourceLimit {
                resource: linux::resource(&limit.name)?,
                soft,
                hard,
            })
        };
        Ok(Process {
            arguments,
            environment,
            working_directory: format!("/{}", config.working_dir.trim_start_matches('/')),
            user: config.user.clone(),
            extra_groups: options.group_add.clone(),
            capabilities: if options.privileged {
                linux::ALL_CAPABILITIES
            } else {
                capabilities
            },
            no_new_privileges: options.no_new_privileges()?,
            resource_limits: options.ulimits.iter().map(limit).collect::<Result<_>>()?,
            oom_score_adjustment: options.oom_score_adj,
            terminal,
            stdin: false,
        })
    }

    /// Fails if the options make no sense, so create calls it too.
    pub fn task(&self) -> Result<Task> {
        let Self {
            config, options, ..
        } = self;
        let [rows, columns] = options.console_size;
        let process = self.process(
            self.command(),
            config.tty.then_some(TerminalSize { rows, columns }),
        )?;
        let tmpfs = |(path, options): (&String, &String)| Tmpfs {
            path: path.clone(),
            options: options.split_terminator(',').map(str::to_owned).collect(),
        };
        let mounted_tmpfs = |mount: &Mount| match &mount.source {
            Source::Tmpfs(options) => Some(Tmpfs {
                path: mount.target.clone(),
                options: options.clone(),
            }),
            _ => None,
        };
        let workload = Workload {
            process: Process {
                stdin: config.open_stdin,
                ..process
            },
            hostname: config.hostname.clone(),
            domain_name: config.domainname.clone(),
            init: options.init == Some(true),
            privileged: options.privileged,
            read_only_root: options.readonly_rootfs,
            tmpfs: options
                .tmpfs
                .iter()
                .map(tmpfs)
                .chain(self.mounts.iter().filter_map(mounted_tmpfs))
                .collect(),
            shared_memory_size: options.shm_size,
            sysctls: options.sysctls.clone(),
            masked_paths: options.masked_paths.clone().unwrap_or_default(),
            read_only_paths: options.readonly_paths.clone().unwrap_or_default(),
            limits: self.resources.limits(),
        };
        Ok(Task {
            workload,
            restart: options.restart_policy.policy()?,
            health_check: self.health_check()?,
            log_limit: options.log_config.limit()?,
            status: self.status.clone(),
            oversight: Oversight {
                expires: self.policy.expires,
                stop_unhealthy: self.policy.restart_unhealthy,
                stop_signal: self.stop_signal()?,
                stop_timeout: self.stop_timeout(),
            },
        })
    }

    fn health_check(&self) -> Result<Option<HealthCheck>> {
        let Some(check) = &self.config.healthcheck else {
            return Ok(None);
        };
        let duration = |name: &str, nanoseconds: i64, default_seconds: u64| match nanoseconds {
            0 => Ok(Duration::from_secs(default_seconds)),
            1_000_000.. => Ok(Duration::from_nanos(nanoseconds.unsigned_abs())),
            _ => Err(Error::Invalid(format!(
                "{name} in Healthcheck cannot be less than 1ms"
            ))),
        };
        let arguments = match check
            .test
            .split_first()
            .map(|(kind, rest)| (kind.as_str(), rest))
        {
            None | Some(("NONE", _)) => return Ok(None),
            Some(("CMD", command)) => command.to_vec(),
            Some(("CMD-SHELL", script)) => [&self.config.shell(), script].concat(),
            Some((kind, _)) => {
                return Err(Error::Invalid(format!(
                    "unknown Healthcheck type {kind:?}: use CMD, CMD-SHELL or NONE"
                )));
            }
        };
        let retries = if check.retries == 0 {
            Ok(3)
        } else {
            check.retries.try_into()
        };
        Ok(Some(HealthCheck {
            probe: self.process(arguments, None)?,
            interval: duration("Interval", check.interval, 30)?,
            timeout: duration("Timeout", check.timeout, 30)?,
            start_period: duration("StartPeriod", check.start_period, 0)?,
            start_interval: duration("StartInterval", check.start_interval, 5)?,
            retries: retries
                .map_err(|_| Error::invalid("Retries in Healthcheck cannot be negative"))?,
        }))
    }
}

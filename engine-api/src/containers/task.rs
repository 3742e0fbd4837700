//! Translates a container's record into what its runner and its guest understand: a task, and processes.

use std::time::Duration;

use bulkhead_protocol::{IpcMode, Process, ResourceLimit, TerminalSize, Tmpfs, Workload};
use bulkhead_vmm::task::{HealthCheck, StopPolicy, Task};

use super::options::Ulimit;
use super::{DEFAULT_PATH, Record, linux, overlay_environment};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::mounts::{Mount, Source};

// Docker's defaults for a health check.
const HEALTH_INTERVAL: Duration = Duration::from_secs(30);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(30);
const HEALTH_START_INTERVAL: Duration = Duration::from_secs(5);
const HEALTH_RETRIES: u32 = 3;

impl Record {
    /// Describes a process with the container's environment, user and limits: its workload, an exec or a health check.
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
        environment.extend(self.links.environment.iter().cloned());
        overlay_environment(&mut environment, &config.env);
        self.add_secrets(&mut environment)?;
        let capabilities = linux::capabilities(&options.cap_add, &options.cap_drop)?;
        let limit = |limit: &Ulimit| {
            // Docker's -1 for "unlimited" becomes RLIM_INFINITY.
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
            working_directory: self.working_directory(),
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
            format_advice: self.missing_emulator(),
        })
    }

    /// The absolute path that its processes start in.
    pub(super) fn working_directory(&self) -> String {
        format!("/{}", self.config.working_dir.trim_start_matches('/'))
    }

    /// Says what to install, if the container needs an emulator that the host lacks.
    pub(super) fn missing_emulator(&self) -> Option<String> {
        Some(
            self.emulated_architecture()?
                .find_emulator()
                .err()?
                .to_string(),
        )
    }

    /// Describes the workload and the rules for keeping it running. This fails on options that make no sense, so `create`
    /// calls it as a check.
    pub fn task(&self, host: &Host) -> Result<Task> {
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
        let namespaces = options.namespaces()?;
        let (devices, device_rules) = options.devices_and_rules()?;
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
            // A host's own `/dev/shm` may take half of its memory.
            shared_memory_size: match namespaces.ipc {
                IpcMode::Guest => host.memory / 2,
                _ => options.shm_size,
            },
            sysctls: options.sysctls.clone(),
            masked_paths: options.masked_paths.clone().unwrap_or_default(),
            read_only_paths: options.readonly_paths.clone().unwrap_or_default(),
            limits: self.resources.limits_in(&self.machine(host)),
            namespaces,
            cgroup_path: self.cgroup_path()?,
            devices,
            device_rules,
            trust: self.trust_request(),
        };
        Ok(Task {
            workload,
            restart: options.restart_policy.policy()?,
            health_check: self.health_check()?,
            log_limit: options.log_config.limit()?,
            status: self.status.clone(),
            oversight: StopPolicy {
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
        let duration = |nanoseconds: i64, default: Duration| match nanoseconds {
            0 => default,
            _ => Duration::from_nanos(nanoseconds.unsigned_abs()),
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
        check.check()?;
        Ok(Some(HealthCheck {
            probe: self.process(arguments, None)?,
            interval: duration(check.interval, HEALTH_INTERVAL),
            timeout: duration(check.timeout, HEALTH_TIMEOUT),
            start_period: duration(check.start_period, Duration::ZERO),
            start_interval: duration(check.start_interval, HEALTH_START_INTERVAL),
            retries: match check.retries {
                0 => HEALTH_RETRIES,
                retries => retries.try_into().unwrap_or(u32::MAX),
            },
        }))
    }
}

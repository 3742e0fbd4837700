//! Containers that join another's network, PID or IPC namespace. A namespace belongs to one kernel, so the *joiner* runs
//! in the VM of the *owner*, whose namespace it is.

use std::fmt;
use std::sync::Arc;

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::task::Phase;

use super::index::Index;
use super::timeouts::Busy;
use super::{Container, Options, Record, View};
use crate::error::{Error, Result};

/// What comes before a container's name in `NetworkMode`, `PidMode` and `IpcMode`.
const PREFIX: &str = "container:";

/// A kind of namespace that containers can share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Namespace {
    Network,
    Pid,
    Ipc,
}

impl fmt::Display for Namespace {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Network => "network",
            Self::Pid => "PID",
            Self::Ipc => "IPC",
        })
    }
}

/// Returns the container that a mode such as `container:db` names.
pub fn owner_in(mode: &str) -> Option<&str> {
    mode.strip_prefix(PREFIX)
}

impl Options {
    /// The namespaces that the container joins, each with the name or id of its owner.
    pub fn joins(&self) -> impl Iterator<Item = (Namespace, &str)> {
        let modes = [
            (Namespace::Network, &self.network_mode),
            (Namespace::Pid, &self.pid_mode),
            (Namespace::Ipc, &self.ipc_mode),
        ];
        (modes.into_iter()).filter_map(|(namespace, mode)| Some((namespace, owner_in(mode)?)))
    }

    /// Whether the container runs in another's VM.
    pub fn is_joiner(&self) -> bool {
        self.joins().next().is_some()
    }

    /// Names each owner that exists by its id, so that a rename changes nothing. As on Docker, one that does not exist
    /// is no error until the start.
    pub(super) fn name_owners_by_id(&mut self, index: &Index) {
        for mode in [
            &mut self.network_mode,
            &mut self.pid_mode,
            &mut self.ipc_mode,
        ] {
            if let Some(owner) = owner_in(mode).and_then(|name| index.find(name).ok()) {
                *mode = format!("{PREFIX}{}", owner.id);
            }
        }
    }
}

impl Index {
    fn find_owners(&self, record: &Record) -> impl Iterator<Item = Arc<Container>> {
        (record.options.joins()).filter_map(|(_, name)| self.find(name).ok())
    }

    /// Returns the owners of `record` that exist.
    pub fn owners_of(&self, record: &Record) -> Vec<Arc<View>> {
        self.find_owners(record).map(|owner| owner.view()).collect()
    }

    /// Counts as a use of each owner of `record`. A joiner that is starting is not yet listed in its VM, which could
    /// otherwise be suspended as idle.
    pub(super) fn use_owners_of(&self, record: &Record) -> Vec<Busy> {
        let owners = self.find_owners(record);
        owners.map(|owner| owner.activity.begin()).collect()
    }

    /// Returns the container whose own network `record` is on, if that is another and exists.
    pub fn network_owner_of(&self, record: &Record) -> Option<Arc<View>> {
        let next = |record: &Record| {
            Some(
                self.find(owner_in(&record.options.network_mode)?)
                    .ok()?
                    .view(),
            )
        };
        // Containers that do not run can name each other in a circle.
        std::iter::successors(next(record), |owner| next(owner))
            .take(bulkhead_protocol::Slot::COUNT.into())
            .last()
    }

    /// Returns the other containers that share a VM with `record`, or would if they ran.
    pub fn sharers_of(&self, record: &Record) -> Vec<Arc<View>> {
        let mut others: Vec<_> = self.all().iter().map(|other| other.view()).collect();
        let own = others.extract_if(.., |other| other.id == record.id).last();
        let joins = |joiner: &Record, owner: &Record| {
            self.find_owners(joiner).any(|found| found.id == owner.id)
        };
        let are_linked = |one: &Record, other: &Record| joins(one, other) || joins(other, one);
        // Containers stay in one VM after the owner that brought them together has been removed.
        let is_with = |view: &View, other: &View| {
            view.runner_pid().is_some() && view.runner_pid() == other.runner_pid()
        };
        let is_sharer = |other: &mut Arc<View>| {
            are_linked(record, other) || own.as_ref().is_some_and(|own| is_with(own, other))
        };
        let mut found: Vec<_> = others.extract_if(.., is_sharer).collect();
        let mut followed = 0;
        while let Some(view) = found.get(followed).cloned() {
            found.extend(others.extract_if(.., |other| {
                are_linked(&view, other) || is_with(&view, other)
            }));
            followed += 1;
        }
        found
    }

    /// Returns the runner in whose VM `record` is to start. Its owners must all be running there.
    pub fn runner_to_join(&self, record: &Record) -> Result<Option<Arc<Runner>>> {
        let mut chosen: Option<Arc<Runner>> = None;
        for (namespace, name) in record.options.joins() {
            let action = format!("cannot join the {namespace} namespace of container {name}");
            let owner = self
                .find(name)
                .map_err(|error| error.prefixed(&action))?
                .view();
            let runner = running_owner(record, namespace, &owner)
                .map_err(|error| error.prefixed(&action))?;
            check_policies(record, &owner)?;
            if chosen
                .replace(runner.clone())
                .is_some_and(|other| other.pid() != runner.pid())
            {
                return Err(Error::Conflict(format!(
                    "{action}: it runs in another VM than the other container whose namespace is joined"
                )));
            }
        }
        Ok(chosen)
    }

    /// Whether an owner of `record` does not run now, and its restart policy is about to start it.
    pub fn awaits_owner(&self, record: &Record) -> bool {
        self.owners_of(record).iter().any(|owner| {
            let policy = owner.options.restart_policy.policy().unwrap_or_default();
            match owner.status.phase {
                Phase::Restarting => true,
                Phase::Exited => policy.restarts(&owner.status),
                Phase::Created | Phase::Running | Phase::Paused => false,
            }
        })
    }
}

fn running_owner(joiner: &Record, namespace: Namespace, owner: &View) -> Result<Arc<Runner>> {
    if owner.id == joiner.id {
        return Err(Error::invalid("a container cannot join its own"));
    }
    let Some(runner) = &owner.runner else {
        return Err(Error::Conflict("it is a non running container".to_owned()));
    };
    if namespace == Namespace::Ipc && ["private", "none"].contains(&owner.options.ipc_mode.as_str())
    {
        return Err(Error::invalid(
            "non-shareable IPC (hint: use IpcMode:shareable for the donor container)",
        ));
    }
    Ok(runner.clone())
}

/// Refuses a join that would widen either side's policy. A guest can reach whatever any container in it can.
pub(super) fn check_policies(joiner: &Record, owner: &Record) -> Result<()> {
    if joiner.is_temporary || owner.is_temporary {
        return Err(Error::invalid(
            "Bulkhead does not support shared namespaces in a build's step, which has its VM to itself",
        ));
    }
    let (own, other) = (&joiner.policy, &owner.policy);
    let refuse = |limit, difference: &str| {
        let reason = format!(
            "container {} has {difference}, so the two cannot share a VM",
            owner.name
        );
        Err(Error::refused(limit, reason))
    };
    fn is_above<T: Ord>(vm: Option<T>, allowed: Option<T>) -> bool {
        allowed.is_some_and(|allowed| vm.is_none_or(|vm| vm > allowed))
    }
    if own.profile != other.profile {
        refuse("profile", "another profile")
    } else if !own.egress.includes(&other.egress) || !other.egress.includes(&own.egress) {
        refuse("egress", "another egress list")
    } else if owner.proxied_secrets().is_some() {
        refuse("secret-hosts", "secrets that only it may use")
    } else if joiner.proxied_secrets().is_some() {
        refuse("secret-hosts", "no right to this one's secrets")
    } else if is_above(other.max.memory, own.max.memory) {
        refuse("max-memory", "a higher limit on memory")
    } else if is_above(other.max.cpus, own.max.cpus) {
        refuse("max-cpus", "a higher limit on CPUs")
    } else {
        Ok(())
    }
}

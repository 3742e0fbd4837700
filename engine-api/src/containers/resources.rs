//! The limits on memory, CPU and processes, which can be changed while a container runs.

use std::time::Duration;

use bulkhead_protocol::Limits;
use bulkhead_vmm::machine::{MAX_CPUS, MachineConfig};
use serde::{Deserialize, Serialize};

use crate::cpu_set::CpuSet;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::policy::Quota;
use crate::settings::{Cpus, Size};

/// Docker's lowest memory limit, in bytes.
const MIN_MEMORY: i64 = 6 << 20;
/// The kernel's default period for a CPU quota, in microseconds.
const DEFAULT_PERIOD: u64 = 100_000;
/// The value of `NanoCpus` that is one CPU.
const NANO: i64 = 1_000_000_000;

/// The limits in Docker's `HostConfig`, with its names. Zero means that one is not set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Resources {
    pub memory: i64,
    pub memory_reservation: i64,
    /// Only checked and shown. The guest has no swap, so it keeps any limit on swap.
    pub memory_swap: i64,
    pub nano_cpus: i64,
    pub cpu_period: i64,
    pub cpu_quota: i64,
    /// Only shown. VMs share the host's CPUs evenly.
    pub cpu_shares: i64,
    /// CPUs of the host's.
    pub cpuset_cpus: String,
    pub pids_limit: Option<i64>,
}

fn positive(value: i64) -> Option<u64> {
    value.try_into().ok().filter(|value| *value > 0)
}

impl Resources {
    /// Returns these limits with those that `change` sets in their place.
    pub fn updated(&self, change: Self) -> Self {
        let pick = |new: i64, old: i64| if new == 0 { old } else { new };
        Self {
            memory: pick(change.memory, self.memory),
            memory_reservation: pick(change.memory_reservation, self.memory_reservation),
            memory_swap: pick(change.memory_swap, self.memory_swap),
            nano_cpus: pick(change.nano_cpus, self.nano_cpus),
            cpu_period: pick(change.cpu_period, self.cpu_period),
            cpu_quota: pick(change.cpu_quota, self.cpu_quota),
            cpu_shares: pick(change.cpu_shares, self.cpu_shares),
            cpuset_cpus: if change.cpuset_cpus.is_empty() {
                self.cpuset_cpus.clone()
            } else {
                change.cpuset_cpus
            },
            pids_limit: change.pids_limit.or(self.pids_limit),
        }
    }

    /// The host's CPUs that the container is kept to, if it is.
    pub fn cpu_set(&self) -> Option<CpuSet> {
        CpuSet::parse(&self.cpuset_cpus).filter(|set| !set.0.is_empty())
    }

    /// Applies Docker's rules for limits, with its messages.
    pub fn check(&self, host: &Host) -> Result<()> {
        let cpus = host.cpus.min(MAX_CPUS.into());
        let too_small = |bytes: i64| bytes != 0 && bytes < MIN_MEMORY;
        let cpu_range = format!(
            "Range of CPUs is from 0.01 to {cpus}.00, as there are only {cpus} CPUs available"
        );
        let cpu_set = format!(
            "Requested CPUs are not available - requested {}, available: {}",
            self.cpuset_cpus, host.cpu_set
        );
        let rules = [
            (
                too_small(self.memory),
                "Minimum memory limit allowed is 6MB",
            ),
            (
                too_small(self.memory_reservation),
                "Minimum memory reservation allowed is 6MB",
            ),
            (
                self.memory == 0 && self.memory_swap > 0,
                "You should always set the Memory limit when using Memoryswap limit",
            ),
            (
                (1..self.memory).contains(&self.memory_swap),
                "Minimum memoryswap limit should be larger than memory limit",
            ),
            (
                (1..self.memory_reservation).contains(&self.memory),
                "Minimum memory limit can not be less than memory reservation limit",
            ),
            (
                self.nano_cpus > 0 && self.cpu_period > 0,
                "Conflicting options: Nano CPUs and CPU Period cannot both be set",
            ),
            (
                self.nano_cpus > 0 && self.cpu_quota > 0,
                "Conflicting options: Nano CPUs and CPU Quota cannot both be set",
            ),
            (
                self.nano_cpus != 0
                    && !(NANO / 100..=i64::from(cpus) * NANO).contains(&self.nano_cpus),
                &cpu_range,
            ),
            (
                self.cpu_period != 0 && !(1000..=1_000_000).contains(&self.cpu_period),
                "CPU cfs period must be from 1ms to 1s",
            ),
            (
                (1..1000).contains(&self.cpu_quota),
                "CPU cfs quota can not be less than 1ms (i.e. 1000)",
            ),
            (
                CpuSet::parse(&self.cpuset_cpus)
                    .is_none_or(|set| !set.0.is_subset(&host.cpu_set.0)),
                &cpu_set,
            ),
        ];
        rules
            .iter()
            .find(|(broken, _)| *broken)
            .map_or(Ok(()), |(_, message)| Err(Error::invalid(message)))
    }

    /// Gives the operator's defaults to the memory and the CPUs, where the request has left them unlimited.
    pub fn apply_defaults(&mut self, defaults: Quota, host: &Host) {
        if let Some(memory) = defaults.memory.filter(|_| self.memory == 0) {
            self.memory = memory.0.cast_signed();
        }
        if let Some(cpus) = defaults
            .cpus
            .filter(|_| self.nano_cpus == 0 && self.cpu_quota == 0)
        {
            let nano = cpus
                .0
                .cast_signed()
                .min(i64::from(host.cpus.min(MAX_CPUS.into())) * NANO);
            match self.cpu_period {
                0 => self.nano_cpus = nano,
                period => self.cpu_quota = nano.saturating_mul(period) / NANO,
            }
        }
    }

    /// Refuses limits above the operator's maximum.
    pub fn check_within(&self, max: Quota) -> Result<()> {
        let limits = self.limits();
        let share = |quota: u64| {
            quota.saturating_mul(NANO.unsigned_abs()) / limits.cpu_period.unwrap_or(DEFAULT_PERIOD)
        };
        max.check(
            limits.cpu_quota.map(share).map(Cpus),
            limits.memory.map(Size),
        )
    }

    /// The limits as the guest of `machine` sets them on the workload's cgroup.
    pub fn limits_in(&self, machine: &MachineConfig) -> Limits {
        Limits {
            cpu_set: self
                .cpu_set()
                .map(|set| set.in_guest(machine.cpus.into()).to_string()),
            ..self.limits()
        }
    }

    /// The limits that are the same in any VM.
    pub fn limits(&self) -> Limits {
        let from_cpus =
            positive(self.nano_cpus).map(|nano| nano / (NANO.unsigned_abs() / DEFAULT_PERIOD));
        Limits {
            memory: positive(self.memory),
            memory_reservation: positive(self.memory_reservation),
            cpu_quota: from_cpus.or(positive(self.cpu_quota)),
            cpu_period: positive(self.cpu_period),
            cpu_set: None,
            tasks: self.pids_limit.and_then(positive),
        }
    }

    /// The CPUs that its quota amounts to, or infinity.
    pub fn cpus(&self) -> f64 {
        let limits = self.limits();
        let period = Duration::from_micros(limits.cpu_period.unwrap_or(DEFAULT_PERIOD));
        (limits.cpu_quota).map_or(f64::INFINITY, |quota| {
            Duration::from_micros(quota).div_duration_f64(period)
        })
    }

    /// A VM that these limits fit in.
    pub fn machine(&self, host: &Host) -> MachineConfig {
        let limits = self.limits();
        let by_quota = limits
            .cpu_quota
            .unwrap_or(0)
            .div_ceil(limits.cpu_period.unwrap_or(DEFAULT_PERIOD));
        let by_set = self.cpu_set().map_or(0, |set| set.0.len() as u64);
        let cpus = by_quota.max(by_set).try_into().unwrap_or(u32::MAX);
        host.machine(limits.memory.unwrap_or(0), cpus)
    }
}

//! The limits on memory, CPU and processes, which can be changed while a container runs.

use bulkhead_protocol::Limits;
use bulkhead_vmm::machine::{MAX_CPUS, MachineConfig};
use serde::{Deserialize, Serialize};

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

    /// How many CPUs a VM needs for the set to fit in it. `None` if the set is malformed.
    fn cpus_in_set(&self) -> Option<u32> {
        let end = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (first.parse::<u16>().ok()?, last.parse::<u16>().ok()?);
            (first <= last).then_some(u32::from(last) + 1)
        };
        self.cpuset_cpus
            .split_terminator(',')
            .try_fold(0, |most, range| Some(end(range)?.max(most)))
    }

    /// Applies Docker's rules for limits, with its messages.
    pub fn check(&self, host: &Host) -> Result<()> {
        let cpus = host.cpus.min(MAX_CPUS.into());
        let too_small = |bytes: i64| bytes != 0 && bytes < MIN_MEMORY;
        let cpu_range = format!(
            "Range of CPUs is from 0.01 to {cpus}.00, as there are only {cpus} CPUs available"
        );
        let cpu_set = format!(
            "Requested CPUs are not available - requested {}, available: 0-{}",
            self.cpuset_cpus,
            cpus - 1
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
                self.cpus_in_set().is_none_or(|needed| needed > cpus),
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
        // The VM will have the maximum rounded up, and `--cpuset-cpus` must not name a CPU beyond those.
        let needed = u64::from(self.cpus_in_set().unwrap_or(0));
        if let Some(most) = max.cpus.filter(|most| needed > most.rounded_up()) {
            return Err(Error::refused(
                "max-cpus",
                format_args!("the CPUs {} need more than {most}", self.cpuset_cpus),
            ));
        }
        max.check(
            limits.cpu_quota.map(share).map(Cpus),
            limits.memory.map(Size),
        )
    }

    /// The limits as the guest sets them on the workload's cgroup.
    pub fn limits(&self) -> Limits {
        let from_cpus =
            positive(self.nano_cpus).map(|nano| nano / (NANO.unsigned_abs() / DEFAULT_PERIOD));
        Limits {
            memory: positive(self.memory),
            memory_reservation: positive(self.memory_reservation),
            cpu_quota: from_cpus.or(positive(self.cpu_quota)),
            cpu_period: positive(self.cpu_period),
            cpu_set: Some(self.cpuset_cpus.clone()).filter(|set| !set.is_empty()),
            tasks: self.pids_limit.and_then(positive),
        }
    }

    /// A VM that these limits fit in.
    pub fn machine(&self, host: &Host) -> MachineConfig {
        let limits = self.limits();
        let by_quota = limits
            .cpu_quota
            .unwrap_or(0)
            .div_ceil(limits.cpu_period.unwrap_or(DEFAULT_PERIOD));
        host.machine(
            limits.memory.unwrap_or(0),
            by_quota
                .try_into()
                .unwrap_or(u32::MAX)
                .max(self.cpus_in_set().unwrap_or(0)),
        )
    }
}

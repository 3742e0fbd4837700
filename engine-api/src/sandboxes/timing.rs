//! The phases of a container's start: how long each took, and which one failed.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::metrics::Metrics;

/// Where a sandbox's VM came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Pool,
    Template,
    Cold,
    Checkpoint,
    /// It was restored from a snapshot of another container.
    Fork,
    /// Another container runs in it already.
    Joined,
}

/// The phases, in their order. The first four boot the sandbox, and the rest start the workload in it.
#[derive(Clone, Copy)]
pub enum StartPhase {
    Vm,
    Disks,
    Guest,
    Mounts,
    Network,
    Record,
    Process,
}

/// Times the phases of one start.
pub struct StartTimer {
    pub origin: Origin,
    phases: Vec<(StartPhase, Duration)>,
    phase_began: Instant,
}

impl Origin {
    /// Whether the guest had booted before the container asked for it.
    pub fn is_warm(self) -> bool {
        matches!(self, Self::Pool | Self::Template)
    }

    /// Whether the guest has a workload already, which the start resumes.
    pub fn is_restored(self) -> bool {
        matches!(self, Self::Checkpoint | Self::Fork)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Fork => "fork",
            Self::Pool => "pool",
            Self::Template => "template",
            Self::Cold => "cold",
            Self::Checkpoint => "checkpoint",
            Self::Joined => "joined",
        }
    }
}

impl StartPhase {
    /// The phase's name in the log and in the metrics.
    fn name(self) -> &'static str {
        match self {
            Self::Vm => "vm",
            Self::Disks => "disks",
            Self::Guest => "guest",
            Self::Mounts => "mounts",
            Self::Network => "network",
            Self::Record => "record",
            Self::Process => "process",
        }
    }

    /// What an error in this phase begins with. The texts for the network and the process are Docker's.
    fn failure(self) -> &'static str {
        match self {
            Self::Vm => "failed to start the VM",
            Self::Disks => "failed to prepare the container's disks",
            Self::Guest => "failed to boot the guest",
            Self::Mounts => "failed to set up the container's mounts",
            Self::Network => "failed to set up container networking",
            Self::Record => "failed to record the start",
            Self::Process => "unable to start container process",
        }
    }
}

impl StartTimer {
    /// Begins the first phase. The origin counts as a cold boot until it is set.
    pub fn start() -> Self {
        Self {
            origin: Origin::Cold,
            phases: Vec::new(),
            phase_began: Instant::now(),
        }
    }

    /// Ends `phase` with its result, and begins the next. An error is returned with the phase named in it.
    pub fn end_phase<T>(&mut self, phase: StartPhase, result: Result<T>) -> Result<T> {
        self.phases.push((phase, self.phase_began.elapsed()));
        self.resume();
        result.map_err(|error| error.prefixed(phase.failure()))
    }

    /// Begins the next phase now. The time since the last one, in which the sandbox may have stood idle, is left out.
    pub fn resume(&mut self) {
        self.phase_began = Instant::now();
    }

    /// Reports a start that has succeeded to the metrics and the log. The benchmarks and the tests read that line.
    pub fn report(&self, container: &str, metrics: &Metrics) {
        let mut line = format!("source={}", self.origin.name());
        for (phase, time) in &self.phases {
            metrics.observe_start_phase(phase.name(), *time);
            line += &format!(" {}={:.1}ms", phase.name(), time.as_secs_f64() * 1e3);
        }
        tracing::info!("started container {container}: {line}");
    }
}

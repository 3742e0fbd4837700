//! The vCPU threads of a KVM VM, and how other threads pause, resume and stop them.

use std::io;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;

use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::bus::Bus;
use crate::lock;
use crate::machine::Termination;

/// What the vCPUs should be doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RunState {
    Running,
    #[default]
    Paused,
    /// The threads exit. No other state can follow.
    Stopped,
}

/// The point at which each vCPU thread checks the wanted state before it enters the guest.
#[derive(Default)]
struct Gate {
    state: Mutex<GateState>,
    changed: Condvar,
}

#[derive(Default)]
struct GateState {
    wanted: RunState,
    /// The number of vCPUs that have passed the gate, and so may be running guest code.
    active: usize,
}

/// All of a VM's vCPUs, each with a thread of its own.
pub struct Vcpus {
    gate: Arc<Gate>,
    threads: Vec<VcpuThread>,
}

struct VcpuThread {
    handle: JoinHandle<()>,
    /// The thread holds this lock while it is past the gate.
    vcpu: &'static Mutex<VcpuFd>,
    /// The field of `struct kvm_run` that makes the next `KVM_RUN` return at once.
    immediate_exit: &'static AtomicU8,
}

/// The handler of the signal that kicks a vCPU. The signal's only purpose is to make `KVM_RUN` return `EINTR`.
extern "C" fn handle_kick(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

impl Vcpus {
    /// Starts a paused thread for each vCPU. When the guest ends, its thread reports why to `ending`.
    pub fn start(
        vcpus: Vec<VcpuFd>,
        bus: &Arc<Bus>,
        termination: &Arc<Termination>,
    ) -> io::Result<Self> {
        register_signal_handler(SIGRTMIN(), handle_kick)?;
        let gate = Arc::new(Gate::default());
        let mut threads = Vec::new();
        for vcpu in vcpus {
            // The vCPU is leaked because the flag below must outlive the thread, and a runner has one VM for life.
            let vcpu = &*Box::leak(Box::new(Mutex::new(vcpu)));
            let flag = &raw mut lock(vcpu).get_kvm_run().immediate_exit;
            // SAFETY: the page is shared with the kernel and never unmapped, and we touch this byte only atomically.
            let immediate_exit = unsafe { AtomicU8::from_ptr(flag) };
            let gate = gate.clone();
            let bus = bus.clone();
            let termination = termination.clone();
            let handle = crate::spawn("vcpu", move || {
                while gate.enter(immediate_exit) {
                    let outcome = run(&mut lock(vcpu), &bus);
                    gate.leave();
                    if let Err(reason) = outcome {
                        return termination.report(reason);
                    }
                }
            })?;
            threads.push(VcpuThread {
                handle,
                vcpu,
                immediate_exit,
            });
        }
        Ok(Self { gate, threads })
    }

    /// Calls `read` on each vCPU, which must be paused. A vCPU pauses only when `KVM_RUN` returns `EINTR`, so none is
    /// in the middle of an emulated instruction.
    pub fn inspect<T>(
        &self,
        read: impl Fn(&VcpuFd) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        self.threads
            .iter()
            .map(|thread| read(&lock(thread.vcpu)))
            .collect()
    }

    /// Pauses or resumes the vCPUs. Once a pause returns, no guest code runs.
    pub fn set_paused(&self, paused: bool) {
        self.set_state(if paused {
            RunState::Paused
        } else {
            RunState::Running
        });
    }

    /// Stops the vCPUs for good. Once this returns, no guest code runs.
    pub fn stop(&self) {
        self.set_state(RunState::Stopped);
    }

    fn set_state(&self, wanted: RunState) {
        let mut state = lock(&self.gate.state);
        if state.wanted != RunState::Stopped {
            state.wanted = wanted;
        }
        self.gate.changed.notify_all();
        if wanted != RunState::Running {
            // The signal gets a vCPU out of the guest, and the flag stops one that was about to go in.
            for thread in &self.threads {
                thread.immediate_exit.store(1, Ordering::SeqCst);
                // This fails only for a thread that has exited, which is not in the guest.
                let _ = thread.handle.kill(SIGRTMIN());
            }
            let guard = self
                .gate
                .changed
                .wait_while(state, |state| state.active > 0);
            drop(guard);
        }
    }
}

impl Gate {
    /// Waits while the vCPUs are paused, and returns whether to run. If so, the caller must call [`Self::leave`].
    fn enter(&self, immediate_exit: &AtomicU8) -> bool {
        let mut state = self
            .changed
            .wait_while(lock(&self.state), |state| state.wanted == RunState::Paused)
            .unwrap_or_else(PoisonError::into_inner);
        // The flag is cleared under the lock, so that a later pause cannot be missed.
        immediate_exit.store(0, Ordering::SeqCst);
        let may_run = state.wanted == RunState::Running;
        if may_run {
            state.active += 1;
        }
        may_run
    }

    fn leave(&self) {
        lock(&self.state).active -= 1;
        self.changed.notify_all();
    }
}

/// Runs the guest and serves its device accesses until `KVM_RUN` is interrupted. An error says why the guest ended.
fn run(vcpu: &mut VcpuFd, bus: &Bus) -> Result<(), String> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_mmio(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_mmio(address, data),
            // This is a triple fault, which is how the guest's kernel is set up to panic and to reboot.
            Ok(VcpuExit::Shutdown) => return Err("the guest panicked or reset".to_owned()),
            Ok(VcpuExit::Hlt | VcpuExit::SystemEvent(..)) => {
                return Err("the guest shut down".to_owned());
            }
            Ok(other) => return Err(format!("a vCPU stopped with {other:?}")),
            Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => return Ok(()),
            Err(error) => return Err(format!("a vCPU failed: {error}")),
        }
    }
}

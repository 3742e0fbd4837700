//! The vCPU threads, and how they are brought to a halt.

use std::io;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;

use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::bus::Bus;
use crate::lock;
use crate::machine::Ending;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Order {
    Run,
    #[default]
    Pause,
    Stop,
}

#[derive(Default)]
struct Gate {
    /// The order in force, and how many vCPUs have passed the gate and may be in the guest.
    state: Mutex<(Order, usize)>,
    changed: Condvar,
}

pub struct Vcpus {
    gate: Arc<Gate>,
    /// With each thread, the flag that makes its next `KVM_RUN` return at once.
    threads: Vec<(JoinHandle<()>, &'static AtomicU8)>,
    /// Each is locked by its thread while that is past the gate.
    descriptors: Vec<&'static Mutex<VcpuFd>>,
}

extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

impl Vcpus {
    /// They start paused.
    pub fn start(vcpus: Vec<VcpuFd>, bus: &Arc<Bus>, ending: &Arc<Ending>) -> io::Result<Self> {
        register_signal_handler(SIGRTMIN(), interrupt_only)?;
        let gate = Arc::new(Gate::default());
        let (mut threads, mut descriptors) = (Vec::new(), Vec::new());
        for vcpu in vcpus {
            // A runner has one VM for life, and the flag below must outlive the thread.
            let vcpu = &*Box::leak(Box::new(Mutex::new(vcpu)));
            let flag = &raw mut lock(vcpu).get_kvm_run().immediate_exit;
            // SAFETY: the page is shared with the kernel and never unmapped, and we touch this byte only atomically.
            let leave = unsafe { AtomicU8::from_ptr(flag) };
            let (gate, bus, ending) = (gate.clone(), bus.clone(), ending.clone());
            let thread = crate::spawn("vcpu", move || {
                while gate.enter(leave) {
                    let outcome = run(&mut lock(vcpu), &bus);
                    gate.leave();
                    if let Err(reason) = outcome {
                        return ending.report(reason);
                    }
                }
            })?;
            threads.push((thread, leave));
            descriptors.push(vcpu);
        }
        Ok(Self {
            gate,
            threads,
            descriptors,
        })
    }

    /// They must be paused. A vCPU leaves the guest only by `EINTR`, so none is in the middle of an instruction.
    pub fn inspect<T>(
        &self,
        read: impl Fn(&VcpuFd) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        self.descriptors
            .iter()
            .map(|vcpu| read(&lock(vcpu)))
            .collect()
    }

    pub fn set_paused(&self, paused: bool) {
        self.order(if paused { Order::Pause } else { Order::Run });
    }

    pub fn stop(&self) {
        self.order(Order::Stop);
    }

    /// Unless the order is to run, returns only when no vCPU is in the guest.
    fn order(&self, order: Order) {
        let mut state = lock(&self.gate.state);
        if state.0 != Order::Stop {
            state.0 = order;
        }
        self.gate.changed.notify_all();
        if order != Order::Run {
            // The signal gets a vCPU out of the guest; the flag stops one that was about to go in.
            for (thread, leave) in &self.threads {
                leave.store(1, Ordering::SeqCst);
                let _ = thread.kill(SIGRTMIN());
            }
            drop(
                self.gate
                    .changed
                    .wait_while(state, |(_, inside)| *inside > 0),
            );
        }
    }
}

impl Gate {
    /// Waits out a pause, and says whether to run.
    fn enter(&self, leave: &AtomicU8) -> bool {
        let waited = self
            .changed
            .wait_while(lock(&self.state), |(order, _)| *order == Order::Pause);
        let (order, inside) = &mut *waited.unwrap_or_else(PoisonError::into_inner);
        leave.store(0, Ordering::SeqCst);
        *inside += usize::from(*order == Order::Run);
        *order == Order::Run
    }

    fn leave(&self) {
        lock(&self.state).1 -= 1;
        self.changed.notify_all();
    }
}

/// Runs the guest until it is interrupted, or ends for the returned reason.
fn run(vcpu: &mut VcpuFd, bus: &Bus) -> Result<(), String> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
            // A triple fault, which is also how the guest reboots.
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

//! The thread that runs an active device.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::vigil::Vigil;
use super::{Device, Fault, Virtqueue};
use crate::lock;
use crate::machine::Ending;

const STOP: u64 = 0;
const WORK: u64 = 1;

/// A device that serves its queues, until this is stopped.
pub struct Activation {
    stop: PipeWriter,
    thread: JoinHandle<Vec<Virtqueue>>,
}

impl Activation {
    pub fn start(
        device: Arc<Mutex<dyn Device>>,
        mut queues: Vec<Virtqueue>,
        ending: Arc<Ending>,
    ) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        let thread = crate::spawn("virtio", move || {
            if let Err(fault) = serve(&mut *lock(&device), &mut queues, &stopped) {
                ending.report(format!("a virtio device failed: {fault}"));
            }
            queues
        })?;
        Ok(Self { stop, thread })
    }

    /// Returns the queues, with no request half done.
    pub fn stop(self) -> Vec<Virtqueue> {
        drop(self.stop);
        self.thread.join().unwrap_or_default()
    }
}

fn serve(
    device: &mut dyn Device,
    queues: &mut [Virtqueue],
    stopped: &PipeReader,
) -> Result<(), Fault> {
    let events = watch(device, queues, stopped)?;
    let mut ready = Vec::with_capacity(queues.len() + 2);
    let mut vigil = Vigil::new(device.vigil());
    loop {
        device.process(queues)?;
        queues.iter_mut().try_for_each(Virtqueue::notify)?;

        vigil.wait(device.patience(), |patience| {
            let patience = patience.and_then(|patience| Timespec::try_from(patience).ok());
            ready.clear();
            rustix::io::retry_on_intr(|| {
                epoll::wait(&events, spare_capacity(&mut ready), patience.as_ref())
            })
            .map(|count| count > 0)
            .map_err(io::Error::from)
        })?;
        if ready.iter().any(|event| event.data.u64() == STOP) {
            return Ok(());
        }
    }
}

fn watch(device: &dyn Device, queues: &[Virtqueue], stopped: &PipeReader) -> io::Result<OwnedFd> {
    let (events, work) = (
        epoll::create(epoll::CreateFlags::CLOEXEC)?,
        EventData::new_u64(WORK),
    );
    epoll::add(&events, stopped, EventData::new_u64(STOP), EventFlags::IN)?;
    for queue in queues {
        // By edge, so that its counter never has to be read.
        epoll::add(&events, &queue.kick, work, EventFlags::IN | EventFlags::ET)?;
    }
    if let Some(host) = device.host_events() {
        epoll::add(&events, host, work, EventFlags::IN)?;
    }
    Ok(events)
}

//! The thread that runs a device. A transport starts it once the driver has set up the queues, and stops it for a
//! reset, a reconfiguration or a snapshot.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::{Device, DeviceError, Virtqueue};
use crate::console::Termination;
use crate::lock;

/// The epoll token of the pipe that tells the thread to stop.
const STOP_TOKEN: u64 = 0;
/// The epoll token of everything else: a device looks at all its sources after any event.
const WORK_TOKEN: u64 = 1;

/// A running device thread, which holds the device's lock until it is stopped.
pub struct Worker {
    /// Closing this pipe stops the thread.
    stop: PipeWriter,
    thread: JoinHandle<Vec<Virtqueue>>,
}

impl Worker {
    /// Starts serving `queues`. A [`DeviceError`] stops the thread and is reported to `ending`, which ends the VM.
    pub fn start(
        device: Arc<Mutex<dyn Device>>,
        mut queues: Vec<Virtqueue>,
        termination: Arc<Termination>,
    ) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        let thread = crate::spawn("virtio", move || {
            if let Err(error) = serve(&mut *lock(&device), &mut queues, &stopped) {
                termination.report(format!("a virtio device failed: {error}"));
            }
            queues
        })?;
        Ok(Self { stop, thread })
    }

    /// Stops the thread between two requests, and returns the queues.
    pub fn stop(self) -> Vec<Virtqueue> {
        drop(self.stop);
        self.thread.join().unwrap_or_default()
    }
}

/// Runs the device after each event, until the other end of `stopped` is closed.
fn serve(
    device: &mut dyn Device,
    queues: &mut [Virtqueue],
    stopped: &PipeReader,
) -> Result<(), DeviceError> {
    let epoll_fd = watch(device, queues, stopped)?;
    let mut ready = Vec::with_capacity(queues.len() + 2);
    loop {
        device.process(queues)?;
        for queue in queues.iter_mut() {
            queue.notify()?;
        }

        let timeout = device
            .timeout()
            .and_then(|timeout| Timespec::try_from(timeout).ok());
        ready.clear();
        rustix::io::retry_on_intr(|| {
            epoll::wait(&epoll_fd, spare_capacity(&mut ready), timeout.as_ref())
        })
        .map_err(io::Error::from)?;
        if ready.iter().any(|event| event.data.u64() == STOP_TOKEN) {
            device.drain(queues)?;
            return queues.iter_mut().try_for_each(Virtqueue::notify);
        }
    }
}

/// Returns an epoll instance that watches the stop pipe, the queues' kicks and the device's host side.
fn watch(device: &dyn Device, queues: &[Virtqueue], stopped: &PipeReader) -> io::Result<OwnedFd> {
    let epoll_fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let work = EventData::new_u64(WORK_TOKEN);
    epoll::add(
        &epoll_fd,
        stopped,
        EventData::new_u64(STOP_TOKEN),
        EventFlags::IN,
    )?;
    for queue in queues {
        // The kick is edge-triggered, so that the eventfd's counter never has to be read.
        epoll::add(
            &epoll_fd,
            &queue.kick,
            work,
            EventFlags::IN | EventFlags::ET,
        )?;
    }
    if let Some(host) = device.host_events() {
        epoll::add(&epoll_fd, host, work, EventFlags::IN)?;
    }
    Ok(epoll_fd)
}

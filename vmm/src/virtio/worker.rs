//! The thread that runs an active device.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Device, Fault, Virtqueue};
use crate::lock;
use crate::machine::Ending;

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
    let kicks: Vec<Arc<File>> = queues.iter().map(|queue| queue.kick.clone()).collect();
    loop {
        device.process(queues)?;
        queues.iter_mut().try_for_each(Virtqueue::notify)?;

        let mut watched = vec![PollFd::new(stopped, PollFlags::IN)];
        watched.extend(kicks.iter().map(|kick| PollFd::new(kick, PollFlags::IN)));
        watched.extend(
            device
                .host_events()
                .map(|events| PollFd::from_borrowed_fd(events, PollFlags::IN)),
        );
        let patience = device
            .patience()
            .and_then(|patience| Timespec::try_from(patience).ok());
        rustix::io::retry_on_intr(|| poll(&mut watched, patience.as_ref()))
            .map_err(io::Error::from)?;
        if !watched[0].revents().is_empty() {
            return Ok(());
        }
        for (kick, _) in kicks
            .iter()
            .zip(&watched[1..])
            .filter(|(_, watched)| !watched.revents().is_empty())
        {
            // Only clears the counter, which QEMU may have done first.
            let _ = (&**kick).read(&mut [0; 8]);
        }
    }
}

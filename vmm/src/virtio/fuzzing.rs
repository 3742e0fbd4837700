//! The devices against a guest whose memory is the fuzzer's input.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::balloon::Balloon;
use super::block::Block;
use super::fs::{Dock, FileSystem};
use super::mmio::Transport;
use super::net::Net;
use super::vsock::{Switchboard, Vsock};
use super::{Device, Memory, Virtqueue};
use crate::disk::{Disk, FlatDisk, LayeredDisk};

const MEMORY: usize = 128 << 10;
/// Each round overwrites this much at the start of memory: 128 bytes for each queue's rings, and then buffers.
const ROUND: usize = 640;
const MAX_ROUNDS: usize = 8;

fn event() -> anyhow::Result<Arc<File>> {
    Ok(Arc::new(eventfd(0, EventfdFlags::NONBLOCK)?.into()))
}

fn block(disk: impl Disk + 'static) -> Arc<Mutex<dyn Device>> {
    Arc::new(Mutex::new(Block::new(Arc::new(Mutex::new(Some(
        Box::new(disk),
    ))))))
}

/// `host` is the other end of whatever the device leads to.
fn device(choice: u8, host: UnixStream) -> anyhow::Result<Arc<Mutex<dyn Device>>> {
    let file = || memfd_create("disk", MemfdFlags::CLOEXEC).map(File::from);
    Ok(match choice % 6 {
        0 => {
            let file = file()?;
            file.set_len(1 << 20)?;
            block(FlatDisk::new(file)?)
        }
        1 => block(LayeredDisk::new(Vec::new(), Some(file()?))?),
        2 => {
            let switchboard = Switchboard::new()?;
            switchboard.listen(0, drop);
            switchboard.dial(0, host, None)?;
            Arc::new(Mutex::new(Vsock::new(switchboard)))
        }
        3 => {
            let dock = Dock::new()?;
            dock.attach(host)?;
            Arc::new(Mutex::new(FileSystem::new(dock)))
        }
        4 => Arc::new(Mutex::new(Net::new(host)?)),
        _ => Arc::new(Mutex::new(Balloon)),
    })
}

fn queue(index: usize, memory: &Arc<Memory>) -> anyhow::Result<Virtqueue> {
    let (mut ring, at) = (Queue::new(4)?, |offset| {
        GuestAddress(128 * index as u64 + offset)
    });
    ring.try_set_desc_table_address(at(0))?;
    ring.try_set_avail_ring_address(at(64))?;
    ring.try_set_used_ring_address(at(80))?;
    ring.set_ready(true);
    Ok(Virtqueue::new(
        ring,
        memory.clone(),
        event()?,
        Arc::new(|| ()),
    )?)
}

/// The first byte chooses a device, and whether its queues or its registers get the rest. Only setting up may fail.
pub fn fuzz_devices(input: &[u8]) -> anyhow::Result<()> {
    let Some((&choice, input)) = input.split_first() else {
        return Ok(());
    };
    let (ours, mut host) = UnixStream::pair()?;
    let (device, memory) = (
        device(choice & 0x7f, ours)?,
        Arc::new(Memory::from_ranges(&[(GuestAddress(0), MEMORY)])?),
    );
    let count = crate::lock(&device).describe().queues;
    if choice >= 0x80 {
        let kicks = (0..count).map(|_| event()).collect::<Result<_, _>>()?;
        let mut transport = Transport::new(device, memory, kicks, event()?, Arc::default());
        for [register, value @ ..] in input.as_chunks::<5>().0.iter().take(64) {
            transport.write(u32::from(*register) * 4, value);
            transport.read(
                u32::from(*register) * 4,
                &mut [0; 8][..usize::from(value[0] % 9)],
            );
        }
        transport.halt();
        return Ok(());
    }
    let mut queues = (0..count)
        .map(|index| queue(index, &memory))
        .collect::<Result<Vec<_>, _>>()?;
    for round in input.chunks(ROUND).take(MAX_ROUNDS) {
        memory.write_slice(round, GuestAddress(0))?;
        // A device that leads nowhere has dropped its end.
        let _ = host.write_all(round.get(ROUND - 64..).unwrap_or_default());
        if crate::lock(&device)
            .process(&mut queues)
            .and_then(|()| queues.iter_mut().try_for_each(Virtqueue::notify))
            .is_err()
        {
            break;
        }
    }
    Ok(())
}

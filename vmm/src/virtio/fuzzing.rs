//! The entry point of the `devices` fuzz target, which runs a device against a guest whose memory or register accesses
//! are the fuzzer's input.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::balloon::Balloon;
use super::block::{Block, Drive};
use super::fs::{FileServers, FileSystem};
use super::mmio::Transport;
use super::net::Net;
use super::vsock::{Vsock, VsockMuxer};
use super::{Device, Memory, Virtqueue};
use crate::disk::{Disk, FlatDisk, LayeredDisk};

const MEMORY_SIZE: usize = 128 << 10;
/// How many bytes of input each round writes to the start of memory: the rings of each queue, and then buffers.
const ROUND_SIZE: usize = 640;
const MAX_ROUNDS: usize = 8;
/// This many bytes at the end of each round are also sent to the device from the host's side.
const HOST_BYTES: usize = 64;
/// The memory that one queue's descriptor table and rings take.
const QUEUE_STRIDE: u64 = 128;
/// The bit of the input's first byte that selects the MMIO registers and not the queues.
const FUZZ_REGISTERS: u8 = 0x80;

fn event() -> anyhow::Result<Arc<File>> {
    Ok(Arc::new(eventfd(0, EventfdFlags::NONBLOCK)?.into()))
}

fn block(disk: impl Disk + 'static) -> anyhow::Result<Arc<Mutex<dyn Device>>> {
    let drive = Drive::default();
    drive.insert(disk);
    Ok(Arc::new(Mutex::new(Block::new(drive)?)))
}

/// Creates the device that `choice` selects. If it has a socket on the host's side, that is `host`.
fn device(choice: u8, host: UnixStream) -> anyhow::Result<Arc<Mutex<dyn Device>>> {
    let file = || memfd_create("disk", MemfdFlags::CLOEXEC).map(File::from);
    Ok(match choice % 6 {
        0 => {
            let file = file()?;
            file.set_len(1 << 20)?;
            block(FlatDisk::new(file)?)?
        }
        1 => block(LayeredDisk::new(Vec::new(), Some(file()?))?)?,
        2 => {
            let muxer = VsockMuxer::new()?;
            muxer.listen(0, drop);
            muxer.dial(0, host, None)?;
            Arc::new(Mutex::new(Vsock::new(muxer, Default::default())))
        }
        3 => {
            let servers = FileServers::new()?;
            servers.attach(crate::files::ServerNumber::FIRST, host)?;
            Arc::new(Mutex::new(FileSystem::new(servers)))
        }
        4 => Arc::new(Mutex::new(Net::new(host)?)),
        _ => Arc::new(Mutex::new(Balloon)),
    })
}

/// Creates a queue of four descriptors, in its own part of the start of memory.
fn queue(index: usize, features: u64, memory: &Arc<Memory>) -> anyhow::Result<Virtqueue> {
    let mut ring = Queue::new(4)?;
    let at = |offset| GuestAddress(QUEUE_STRIDE * index as u64 + offset);
    ring.try_set_desc_table_address(at(0))?;
    ring.try_set_avail_ring_address(at(64))?;
    ring.try_set_used_ring_address(at(80))?;
    ring.set_ready(true);
    Ok(Virtqueue::new(
        ring,
        features,
        memory.clone(),
        event()?,
        Arc::new(|| ()),
    )?)
}

/// Runs one fuzz input. Its first byte chooses a device, and whether the device's queues or its registers get the rest.
/// An error means that the set-up failed: no input may cause one.
pub fn fuzz_devices(input: &[u8]) -> anyhow::Result<()> {
    let Some((&choice, input)) = input.split_first() else {
        return Ok(());
    };
    let (device_end, host_end) = UnixStream::pair()?;
    let device = device(choice & !FUZZ_REGISTERS, device_end)?;
    let memory = Arc::new(Memory::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)])?);
    if choice & FUZZ_REGISTERS != 0 {
        fuzz_registers(device, memory, input)
    } else {
        fuzz_queues(&mut *crate::lock(&device), &memory, host_end, input)
    }
}

/// Takes the input as accesses of five bytes each: the index of a register, and a value to write before reading it.
fn fuzz_registers(
    device: Arc<Mutex<dyn Device>>,
    memory: Arc<Memory>,
    input: &[u8],
) -> anyhow::Result<()> {
    let queue_count = crate::lock(&device).describe().queues;
    let kicks = (0..queue_count)
        .map(|_| event())
        .collect::<Result<_, _>>()?;
    let mut transport = Transport::new(device, memory, kicks, event()?, Arc::default());
    for [register, value @ ..] in input.as_chunks::<5>().0.iter().take(64) {
        let offset = u32::from(*register) * 4;
        let read_width = usize::from(value[0] % 9);
        transport.write(offset, value);
        transport.read(offset, &mut [0; 8][..read_width]);
    }
    transport.pause();
    Ok(())
}

/// Takes the input as successive contents of guest memory, and runs the device on each until it fails.
fn fuzz_queues(
    device: &mut dyn Device,
    memory: &Arc<Memory>,
    mut host: UnixStream,
    input: &[u8],
) -> anyhow::Result<()> {
    let description = device.describe();
    let mut queues = (0..description.queues)
        .map(|index| queue(index, description.features, memory))
        .collect::<Result<Vec<_>, _>>()?;
    for round in input.chunks(ROUND_SIZE).take(MAX_ROUNDS) {
        memory.write_slice(round, GuestAddress(0))?;
        // This fails for a device without a socket, which has dropped the other end.
        let _ = host.write_all(round.get(ROUND_SIZE - HOST_BYTES..).unwrap_or_default());
        if device.process(&mut queues).is_err()
            || device.drain(&mut queues).is_err()
            || queues.iter_mut().try_for_each(Virtqueue::notify).is_err()
        {
            break;
        }
    }
    Ok(())
}

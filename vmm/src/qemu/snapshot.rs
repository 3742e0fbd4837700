//! Saves a whole VM to one file, and restores it. Templates and checkpoints both have these parts, in this order:
//!
//! 1. The [`Header`].
//! 2. The page array's extents, then those of the memory that the guest booted with, and those of what it added (`memory`).
//! 3. A JSON frame with the state of our devices.
//! 4. QEMU's migration stream, in data frames and an end frame. It has the CPUs, QEMU's own devices and the queues.
//!
//! Users keep checkpoints across upgrades, so this format is fixed. A checkpoint was written by a runner that had a
//! hostile guest, so only the header's few numbers are read outside the jail.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};

use anyhow::{Context, ensure};
use bulkhead_protocol::frame::{self, DataReader, DataWriter, Kind, MAX_DATA};
use rustix::fs::{SealFlags, fcntl_add_seals};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::memory::{self, Layout, PageArray, Ram};
use super::monitor::Direction;
use super::{Qemu, Vm};
use crate::lock;
use crate::machine::{MAX_CPUS, MachineConfig, check_saved_size};

/// Marks this format. Any change to what is saved, or to what it means, must raise its number.
const MAGIC: [u8; 8] = *b"BLKHQEM2";
/// The most that QEMU's stream may have besides the page array. It is usually about 100 KB.
const MAX_STATE_BYTES: u64 = 64 << 20;
/// By what fraction the host's TSC may differ from the one that the guest's clock goes by.
const TSC_TOLERANCE: u64 = 100;

/// What QEMU's command line needs to know of a saved VM.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Header {
    magic: [u8; 8],
    pub tsc_khz: U64,
    memory_mib: U32,
    growth_mib: U32,
    pub cpus: u8,
    /// Whether the page array is in QEMU's stream, and its list of extents is empty.
    is_page_array_in_stream: u8,
}

impl Header {
    /// Reads the start of a snapshot.
    pub fn read(file: &File) -> anyhow::Result<Self> {
        let header = Self::read_from_io(file).context("it is damaged")?;
        ensure!(
            header.magic == MAGIC && header.cpus <= MAX_CPUS,
            "it is damaged, or was not made under QEMU"
        );
        Ok(header)
    }

    /// Fails unless the saved VM can go on here, with at least the memory and CPUs that `config` asks for.
    pub fn check_fits(self, config: &MachineConfig, qemu: &Qemu) -> anyhow::Result<Self> {
        ensure!(
            self.tsc_khz.get().abs_diff(qemu.tsc_khz) <= qemu.tsc_khz / TSC_TOLERANCE,
            "it was made on another kind of CPU"
        );
        let max_memory_mib = self.memory_mib.get().checked_add(self.growth_mib.get());
        check_saved_size(
            config,
            max_memory_mib.context("it is damaged")?,
            self.cpus.into(),
        )?;
        Ok(self)
    }

    fn layout(&self) -> Layout {
        Layout::with_page_array(self.memory_mib.get(), self.growth_mib.get())
    }

    /// Creates the memory that [`restore`] fills. `shared` is what [`shared_page_array`] made of this snapshot.
    pub fn new_ram(&self, shared: Option<File>) -> io::Result<Ram> {
        let layout = self.layout();
        let page_array = match shared {
            _ if self.is_page_array_in_stream != 0 => PageArray::Anonymous,
            Some(shared) => PageArray::CopyOnWrite(shared),
            None => PageArray::Own(memory::new_file("page-array", layout.page_array_mib)?),
        };
        Ram::new(layout, page_array)
    }
}

/// Copies a template's page array into a file in memory, for all of its clones to map. The file is sealed, because
/// QEMU insists on opening it for writing.
pub fn shared_page_array(template: &File) -> anyhow::Result<File> {
    let layout = Header::read(template)?.layout();
    let file = memory::new_file("page-array", layout.page_array_mib)?;
    memory::load(template, Some(&file)).context("it is damaged")?;
    let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fcntl_add_seals(&file, seals)?;
    Ok(file)
}

/// Writes a snapshot to an empty file, and leaves the VM stopped. QEMU stops our devices after its CPUs.
pub(super) fn save(vm: &Vm, mut file: &File) -> anyhow::Result<()> {
    let mut monitor = lock(&vm.monitor);
    monitor.execute("stop", ())?;
    let header = Header {
        magic: MAGIC,
        tsc_khz: vm.tsc_khz.into(),
        memory_mib: vm.ram.layout.total_mib.into(),
        growth_mib: vm.ram.layout.growth_mib.into(),
        cpus: vm.cpus,
        is_page_array_in_stream: vm.ram.own_page_array().is_none().into(),
    };
    file.write_all(header.as_bytes())
        .and_then(|()| vm.ram.save(file))
        .context("write the memory")?;

    // A device's thread holds its lock for as long as it runs.
    let devices = vm
        .devices
        .iter()
        .map(|device| Some(device.try_lock().ok()?.save()));
    let devices: Option<Vec<_>> = devices.collect();
    frame::send(file, &devices.context("QEMU has left a device running")?)
        .context("write the state")?;

    let limit = MAX_STATE_BYTES + (u64::from(vm.ram.layout.page_array_mib) << 21);
    let stream = monitor.begin_migration(Direction::Save)?;
    let mut sink = BufWriter::with_capacity(MAX_DATA, DataWriter(file));
    let copied = io::copy(&mut stream.take(limit), &mut sink)
        .and_then(|_| sink.flush())
        .and_then(|()| frame::write(file, Kind::End, &[]));
    // The stream is closed by now, so the migration ends even if the copy has failed.
    let finished = monitor.finish_migration();
    copied.context("write the state")?;
    finished
}

/// Loads all that follows a snapshot's header into a VM that waits for it, and leaves that stopped.
pub(super) fn restore(vm: &Vm, file: &File) -> anyhow::Result<()> {
    vm.ram.load(file).context("it is damaged")?;
    let saved: Vec<serde_json::Value> = frame::receive(file).context("it is damaged")?;
    ensure!(
        saved.len() == vm.devices.len(),
        "it has another set of devices"
    );
    for (device, saved) in vm.devices.iter().zip(saved) {
        lock(device).restore(saved).context("it is damaged")?;
    }
    let mut monitor = lock(&vm.monitor);
    let mut stream = monitor.begin_migration(Direction::Load)?;
    io::copy(&mut DataReader::new(BufReader::new(file)), &mut stream)
        .context("it is damaged, or this QEMU cannot read it")?;
    drop(stream);
    monitor.finish_migration()
}

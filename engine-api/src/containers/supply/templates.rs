//! Snapshots of a guest that has booted and seen no container, from which the KVM engine starts its VMs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use bulkhead_vmm::client::{Runner, Watch};
use bulkhead_vmm::machine::{MachineConfig, kvm_processor};
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use super::{Supply, spawn};
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::store::Store;

pub const DIRECTORY: &str = "templates";
/// After this many in a row, templates cost more than they save on this host.
const MAX_FAILURES: u32 = 3;

pub struct Templates {
    directory: PathBuf,
    /// Names what cannot change under a running daemon: its binary, which holds init and the devices, and the host.
    setting: String,
    making: Mutex<()>,
    failures: AtomicU32,
}

/// Differs once the file has been written or replaced, and costs no reading.
fn version(path: &Path) -> io::Result<String> {
    let file = path.metadata()?;
    Ok(format!(
        "{} {} {} {}",
        file.ino(),
        file.len(),
        file.ctime(),
        file.ctime_nsec()
    ))
}

fn kind(machine: &MachineConfig) -> &'static str {
    if machine.network {
        "with-network"
    } else {
        "without-network"
    }
}

fn name(setting: &str, machine: &MachineConfig) -> io::Result<String> {
    let inputs = format!(
        "{setting} {} {} {}",
        version(&machine.kernel)?,
        machine.memory_mib,
        machine.cpus
    );
    Ok(format!(
        "{}-{}",
        kind(machine),
        Digest::of(inputs.as_bytes()).id()
    ))
}

fn cloned(machine: &MachineConfig, template: &Path) -> MachineConfig {
    MachineConfig {
        snapshot: Some(template.to_owned()),
        ..machine.clone()
    }
}

impl Templates {
    pub fn new(store: &Store) -> Result<Self> {
        let setting = || {
            // New microcode or a new host kernel comes with a new boot.
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            io::Result::Ok(format!(
                "{} {} {boot}",
                version("/proc/self/exe".as_ref())?,
                kvm_processor()?
            ))
        };
        Ok(Self {
            directory: store.directory(DIRECTORY)?,
            setting: setting().context("identify the host for templates")?,
            making: Mutex::new(()),
            failures: 0.into(),
        })
    }

    /// A running clone, or `None` if a cold boot must do.
    pub async fn spawn(
        &self,
        supply: &Supply,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Option<(Runner, Watch)> {
        let running = async {
            let Some(template) = self.find_or_make(supply, machine).await? else {
                return Ok(None);
            };
            let (runner, watch) = spawn(directory, &cloned(machine, &template)).await?;
            if let Err(failure) = runner.proceed().await {
                runner.discard().await;
                let _ = fs::remove_file(template);
                return Err(failure.into());
            }
            self.failures.store(0, Ordering::Relaxed);
            Result::Ok(Some((runner, watch)))
        };
        running.await.unwrap_or_else(|error| {
            self.failures.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("start from a template: {error}");
            None
        })
    }

    async fn find_or_make(
        &self,
        supply: &Supply,
        machine: &MachineConfig,
    ) -> Result<Option<PathBuf>> {
        let path = self
            .directory
            .join(name(&self.setting, machine).context("read the guest kernel")?);
        if !path.exists() {
            let _turn = self.making.lock().await;
            if self.failures.load(Ordering::Relaxed) >= MAX_FAILURES {
                return Ok(None);
            }
            if !path.exists() {
                self.make(supply, machine, &path).await?;
            }
        }
        Ok(Some(path))
    }

    async fn make(&self, supply: &Supply, machine: &MachineConfig, path: &Path) -> Result<()> {
        let scratch = supply.scratch_directory()?;
        let partial = scratch.path().join("template");
        let file = File::create(&partial).context("create a template")?;
        let descriptor = || file.try_clone().context("create a template");
        let (original, _lease) = spawn(scratch.path(), machine).await?;
        original.save_template(descriptor()?).await?;
        original.discard().await;

        // A first clone shows that the template works, and which of its pages a start needs.
        let (clone, _lease) = spawn(scratch.path(), &cloned(machine, &partial)).await?;
        clone.proceed().await?;
        supply.rehearse(&clone).await?;
        clone.record_working_set(descriptor()?).await?;
        clone.discard().await;

        let keep = || {
            file.sync_data()?;
            // VMs that use an outdated one keep their mapping of it.
            for entry in fs::read_dir(&self.directory)?.flatten() {
                if entry
                    .file_name()
                    .to_string_lossy()
                    .starts_with(kind(machine))
                {
                    fs::remove_file(entry.path())?;
                }
            }
            fs::rename(&partial, path)
        };
        block_in_place(keep).context("keep the template")
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_vmm::machine::Engine;

    use super::*;

    #[test]
    fn another_kernel_binary_host_or_size_has_another_template() {
        let kernel = tempfile::NamedTempFile::new().unwrap();
        let machine = MachineConfig {
            engine: Engine::Kvm,
            kernel: kernel.path().to_owned(),
            memory_mib: 4096,
            cpus: 2,
            network: true,
            snapshot: None,
        };
        let first = name("host", &machine).unwrap();
        assert_eq!(name("host", &machine).unwrap(), first);
        assert_ne!(name("another host or binary", &machine).unwrap(), first);
        for other in [
            MachineConfig {
                memory_mib: 2048,
                ..machine.clone()
            },
            MachineConfig {
                cpus: 1,
                ..machine.clone()
            },
            MachineConfig {
                network: false,
                ..machine.clone()
            },
        ] {
            assert_ne!(name("host", &other).unwrap(), first);
        }
        fs::write(kernel.path(), "rebuilt").unwrap();
        assert_ne!(name("host", &machine).unwrap(), first);
    }
}

//! Templates: snapshots of a guest that has booted and seen no container. The KVM engine clones its VMs from one,
//! which is quicker than a boot. They are a cache, and are made when first needed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use bulkhead_vmm::machine::{MachineConfig, kvm_processor};
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use super::source::{BlankVm, VmSource, spawn};
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::store::{Store, delete_directory};

const DIRECTORY: &str = "templates";
/// After this many failures in a row, no more templates are made: on this host they cost more than they save.
const MAX_FAILURES: u32 = 3;

/// Makes and finds the templates in the data root.
pub struct Templates {
    directory: PathBuf,
    /// Identifies what a template depends on and cannot change under a running daemon: its binary, which holds init and
    /// the devices, the processor, and the host's boot.
    host_identity: String,
    /// Held while a template is made, so that the starts which need it wait for that one.
    making: Mutex<()>,
    failures: AtomicU32,
}

/// Returns a text that changes when the file is written or replaced, without reading the file.
fn file_identity(path: &Path) -> io::Result<String> {
    let file = path.metadata()?;
    Ok(format!(
        "{} {} {} {}",
        file.ino(),
        file.len(),
        file.ctime(),
        file.ctime_nsec()
    ))
}

/// There is one template at a time for each prefix.
fn name_prefix(machine: &MachineConfig) -> &'static str {
    if machine.network {
        "with-network"
    } else {
        "without-network"
    }
}

/// The name of the template for `machine`. It changes with anything that would make an old template unusable.
fn file_name(host_identity: &str, machine: &MachineConfig) -> io::Result<String> {
    let inputs = format!(
        "{host_identity} {} {} {}",
        file_identity(&machine.kernel)?,
        machine.memory_mib,
        machine.cpus
    );
    Ok(format!(
        "{}-{}",
        name_prefix(machine),
        Digest::of(inputs.as_bytes()).id()
    ))
}

fn restored_from(machine: &MachineConfig, template: &Path) -> MachineConfig {
    MachineConfig {
        snapshot: Some(template.to_owned()),
        ..machine.clone()
    }
}

impl Templates {
    pub fn new(store: &Store) -> Result<Self> {
        let host_identity = || {
            // New microcode or a new host kernel comes with a new boot.
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            io::Result::Ok(format!(
                "{} {} {boot}",
                file_identity("/proc/self/exe".as_ref())?,
                kvm_processor()?
            ))
        };
        Ok(Self {
            directory: store.directory(DIRECTORY)?,
            host_identity: block_in_place(host_identity)
                .context("identify the host for templates")?,
            making: Mutex::new(()),
            failures: 0.into(),
        })
    }

    /// Deletes the templates that an earlier daemon made, for a daemon that will use none.
    pub fn delete_all(store: &Store) {
        delete_directory(&store.root().join(DIRECTORY));
    }

    /// Returns a running clone of the template for `machine`, or `None` if a cold boot must do.
    pub async fn clone_vm(
        &self,
        source: &VmSource,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Option<BlankVm> {
        let running = async {
            let Some(template) = self.find_or_make(source, machine).await? else {
                return Ok(None);
            };
            let vm = spawn(directory, &restored_from(machine, &template)).await?;
            if let Err(failure) = vm.runner.resume_clone().await {
                vm.runner.discard().await;
                // The next start makes it anew. Another start may have deleted it already.
                if let Err(error) = block_in_place(|| fs::remove_file(template)) {
                    tracing::debug!("delete a template that does not work: {error}");
                }
                return Err(failure.into());
            }
            self.failures.store(0, Ordering::Relaxed);
            Result::Ok(Some(vm))
        };
        running.await.unwrap_or_else(|error| {
            self.failures.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("start from a template: {error}");
            None
        })
    }

    async fn find_or_make(
        &self,
        source: &VmSource,
        machine: &MachineConfig,
    ) -> Result<Option<PathBuf>> {
        let name = block_in_place(|| file_name(&self.host_identity, machine));
        let path = self.directory.join(name.context("read the guest kernel")?);
        let is_missing = || !block_in_place(|| path.exists());
        if is_missing() {
            let _making = self.making.lock().await;
            if self.failures.load(Ordering::Relaxed) >= MAX_FAILURES {
                return Ok(None);
            }
            if is_missing() {
                self.make(source, machine, &path).await?;
            }
        }
        Ok(Some(path))
    }

    async fn make(&self, source: &VmSource, machine: &MachineConfig, path: &Path) -> Result<()> {
        let scratch = source.scratch.new_directory()?;
        let partial = scratch.path().join("template");
        let file = block_in_place(|| File::create(&partial)).context("create a template")?;
        let descriptor = || file.try_clone().context("create a template");
        let original = spawn(scratch.path(), machine).await?;
        original.runner.save_template(descriptor()?).await?;
        original.runner.discard().await;

        // A first clone shows that the template works, and which of its pages a start needs.
        let clone = spawn(scratch.path(), &restored_from(machine, &partial)).await?;
        clone.runner.resume_clone().await?;
        source.warm_up(&clone.runner).await?;
        clone.runner.record_working_set(descriptor()?).await?;
        clone.runner.discard().await;

        let keep = || {
            file.sync_data()?;
            // Outdated templates are deleted. A VM that was cloned from one keeps its mapping of the file.
            for entry in fs::read_dir(&self.directory)?.flatten() {
                if entry
                    .file_name()
                    .to_string_lossy()
                    .starts_with(name_prefix(machine))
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
        let first = file_name("host", &machine).unwrap();
        assert_eq!(file_name("host", &machine).unwrap(), first);
        assert_ne!(
            file_name("another host or binary", &machine).unwrap(),
            first
        );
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
            assert_ne!(file_name("host", &other).unwrap(), first);
        }
        fs::write(kernel.path(), "rebuilt").unwrap();
        assert_ne!(file_name("host", &machine).unwrap(), first);
    }
}

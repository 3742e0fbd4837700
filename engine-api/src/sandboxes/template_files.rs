//! The files in `templates/`. Each is named by its VM's shape and by all that would make it unusable, so an outdated
//! one is never found. That includes the host's boot, which is why none needs a sync.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use bulkhead_vmm::engines::kvm_processor;
use bulkhead_vmm::machine::{Engine, MachineConfig};

use crate::digest::Digest;

/// How many shapes of VM have a template. Making one more deletes the oldest.
const MAX_TEMPLATES: usize = 8;
/// The modification time of a finished template. Any write changes it, so damage is found without reading the file.
const INTACT_MTIME: SystemTime = UNIX_EPOCH;
/// A template is a cache, so none is made with less than this free: it must not take the disk's last room.
const MIN_FREE_BYTES: u64 = 512 << 20;

/// What there is under a template's name.
pub enum Found {
    Missing,
    Damaged,
    /// The text is different for each file that has had this name.
    Intact(String),
}

/// The directory of templates. All of its methods block.
pub struct TemplateFiles {
    directory: PathBuf,
    /// Identifies what a template depends on and cannot change under a running daemon: its binary, which holds init and
    /// the devices, the processor, and the host's boot.
    host_identity: String,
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

/// The name of the template for `machine`: its shape, and after the last dash a hash of all else that it depends on.
fn file_name(host_identity: &str, machine: &MachineConfig) -> io::Result<String> {
    let emulator = match &machine.engine {
        Engine::Kvm => String::new(),
        Engine::Qemu(qemu) => file_identity(qemu.program())?,
    };
    let kernel = file_identity(&machine.kernel)?;
    let inputs = Digest::of(format!("{host_identity} {kernel} {emulator}").as_bytes());
    let network = if machine.network { "with" } else { "without" };
    Ok(format!(
        "{}-to-{}-mib-{}-cpus-{network}-network-{}",
        machine.memory_mib,
        machine.max_memory_mib,
        machine.cpus,
        inputs.id().short()
    ))
}

fn inputs_of(template: &Path) -> Option<&str> {
    template.file_name()?.to_str()?.rsplit('-').next()
}

impl TemplateFiles {
    pub fn new(directory: PathBuf, engine: &Engine) -> io::Result<Self> {
        // New microcode or a new host kernel comes with a new boot.
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let processor = match engine {
            Engine::Kvm => kvm_processor()?,
            Engine::Qemu(_) => String::new(),
        };
        let binary = file_identity("/proc/self/exe".as_ref())?;
        Ok(Self {
            directory,
            host_identity: format!("{binary} {processor} {boot}"),
        })
    }

    pub fn path_for(&self, machine: &MachineConfig) -> io::Result<PathBuf> {
        Ok(self
            .directory
            .join(file_name(&self.host_identity, machine)?))
    }

    pub fn look_up(&self, template: &Path) -> io::Result<Found> {
        match template.metadata().and_then(|file| file.modified()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Found::Missing),
            Err(error) => Err(error),
            Ok(INTACT_MTIME) => file_identity(template).map(Found::Intact),
            Ok(_) => Ok(Found::Damaged),
        }
    }

    /// Deletes the templates that are outdated if `template` is current, and the oldest if there would be too many. A
    /// VM that was cloned from one goes on. It returns whether the disk then has room for another.
    pub fn make_room_for(&self, template: &Path) -> io::Result<bool> {
        // It is a cache, so the user may have deleted it.
        fs::create_dir_all(&self.directory)?;
        let mut current = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            match path.metadata() {
                Ok(file) if inputs_of(&path) == inputs_of(template) => {
                    current.push((Reverse(file.ctime()), path))
                }
                _ => self.delete(&path),
            }
        }
        current.sort();
        for (_, path) in current.iter().skip(MAX_TEMPLATES - 1) {
            self.delete(path);
        }
        let disk = rustix::fs::statvfs(&self.directory)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize) >= MIN_FREE_BYTES)
    }

    /// Gives a finished snapshot the name `template`.
    pub fn keep(&self, snapshot: &Path, template: &Path) -> io::Result<()> {
        File::open(snapshot)?.set_modified(INTACT_MTIME)?;
        fs::rename(snapshot, template)
    }

    pub fn delete(&self, template: &Path) {
        // Another start may have deleted it already.
        if let Err(error) = fs::remove_file(template) {
            tracing::debug!("delete {}: {error}", template.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_kernel_binary_host_or_size_has_another_template() {
        let kernel = tempfile::NamedTempFile::new().unwrap();
        let machine = MachineConfig {
            engine: Engine::Kvm,
            kernel: kernel.path().to_owned(),
            memory_mib: 4096,
            max_memory_mib: 8192,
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
                max_memory_mib: 4096,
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

    #[test]
    fn outdated_templates_go_and_the_others_are_limited_in_number() {
        let directory = tempfile::tempdir().unwrap();
        let files = TemplateFiles {
            directory: directory.path().to_owned(),
            host_identity: String::new(),
        };
        let path = |name: &str| directory.path().join(name);
        fs::write(path("usual-old"), "").unwrap();
        for shape in 0..MAX_TEMPLATES {
            fs::write(path(&format!("{shape}-new")), "").unwrap();
        }
        files.make_room_for(&path("usual-new")).unwrap();
        assert!(!path("usual-old").exists());
        assert_eq!(
            fs::read_dir(directory.path()).unwrap().count(),
            MAX_TEMPLATES - 1
        );
    }
}

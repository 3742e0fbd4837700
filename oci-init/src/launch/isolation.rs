//! Builds the namespaces and mounts that a workload sees. This runs in the forked child, so each run gets fresh ones.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use bulkhead_protocol::{Device, Failure, FailureKind, IpcMode, Reply, Tmpfs, Workload};
use rustix::fs::{CWD, FileType, Mode, major, makedev, minor, mknodat};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, mount_bind, mount_bind_recursive, mount_remount,
    move_mount, open_tree,
};
use rustix::process::umask;
use rustix::system::{setdomainname, sethostname};
use rustix::thread::unshare_unsafe;

use crate::container::Container;
use crate::error::Context;
use crate::kernel::{mount, set_sysctl};
use crate::mounts::{self, DetachedMount, depth};
use crate::{mini_init, namespaces, root, trust};

const NOSUID_NODEV_NOEXEC: MountFlags = MountFlags::NOSUID
    .union(MountFlags::NODEV)
    .union(MountFlags::NOEXEC);
/// The name, major and minor number of each character device that every container has.
const STANDARD_DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
/// The name and target of each symbolic link in `/dev`.
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Moves the calling process into new namespaces, and makes the container's root its own, with all mounts in place.
pub fn enter_new(container: &Container, workload: &Workload) -> Reply<()> {
    let kinds = namespaces::private(&workload.namespaces);
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(kinds) }.context("make namespaces")?;
    sethostname(workload.hostname.as_bytes()).context("set the host name")?;
    if !workload.domain_name.is_empty() {
        setdomainname(workload.domain_name.as_bytes()).context("set the domain name")?;
    }
    for (name, value) in &workload.sysctls {
        set_sysctl(name, value)?;
    }

    // These come from init's own tree, which is about to go out of reach.
    let mut devices = if workload.privileged {
        all_devices().context("list the devices")?
    } else {
        standard_devices()
    };
    devices.retain(|device| workload.devices.iter().all(|own| own.path != device.path));
    devices.extend(workload.devices.iter().cloned());
    let shared_memory = namespaces::shared_memory_path(container, &workload.namespaces.ipc)
        .map(|source| DetachedMount::new(&source, "/dev/shm", false))
        .transpose()?;
    let mounts = mounts::detached_mounts(container)?;
    let init = if workload.init {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        Some(open_tree(CWD, "/init", flags).context("mount the init program")?)
    } else {
        None
    };

    root::pivot_into(container)?;
    mount_kernel_file_systems(workload)?;
    match shared_memory {
        Some(shared) => shared.attach()?,
        None if workload.namespaces.ipc == IpcMode::NoSharedMemory => {}
        None => namespaces::mount_shared_memory("/dev/shm", workload.shared_memory_size)?,
    }
    populate_dev(&devices).context("fill /dev")?;
    mount_parents_first(&workload.tmpfs, mounts)?;
    if let Some(request) = &workload.trust {
        trust::write_bundles(request).context("write the certificate authorities")?;
    }
    if let Some(init) = init {
        mount_init(init).context("mount the init program")?;
    }
    make_working_directory(container, &workload.process.working_directory)?;
    restrict_paths(workload)
}

/// Applies the read-only paths, the masked paths and the read-only root.
fn restrict_paths(workload: &Workload) -> Reply<()> {
    for path in &workload.read_only_paths {
        if Path::new(path).exists() {
            mount_bind_recursive(path, path)
                .and_then(|()| make_read_only(path, NOSUID_NODEV_NOEXEC))
                .context(format_args!("protect {path}"))?;
        }
    }
    for path in &workload.masked_paths {
        mask(path)?;
    }
    if workload.read_only_root {
        make_read_only("/", MountFlags::empty()).context("make the root read-only")?;
    }
    Ok(())
}

fn make_read_only(path: &str, flags: MountFlags) -> rustix::io::Result<()> {
    mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | flags, "")
}

/// Mounts `/proc`, `/dev`, `/sys` and the file systems below them, but for `/dev/shm`.
fn mount_kernel_file_systems(workload: &Workload) -> Reply<()> {
    let sysfs_flags = if workload.privileged {
        NOSUID_NODEV_NOEXEC
    } else {
        NOSUID_NODEV_NOEXEC | MountFlags::RDONLY
    };
    let pts_options = "newinstance,ptmxmode=0666,mode=0620,gid=5";
    mount("proc", "/proc", "proc", NOSUID_NODEV_NOEXEC, "")?;
    mount(
        "tmpfs",
        "/dev",
        "tmpfs",
        MountFlags::NOSUID,
        "mode=755,size=65536k",
    )?;
    mount(
        "devpts",
        "/dev/pts",
        "devpts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        pts_options,
    )?;
    mount("mqueue", "/dev/mqueue", "mqueue", NOSUID_NODEV_NOEXEC, "")?;

    mount("sysfs", "/sys", "sysfs", sysfs_flags, "")?;
    mount(
        "cgroup",
        "/sys/fs/cgroup",
        "cgroup2",
        sysfs_flags,
        "favordynmods",
    )
}

fn standard_devices() -> Vec<Device> {
    let device = |(name, major, minor)| Device {
        path: format!("/dev/{name}"),
        mode: libc::S_IFCHR | 0o666,
        major,
        minor,
    };
    STANDARD_DEVICES.into_iter().map(device).collect()
}

/// Lists the guest's devices for a privileged container, but for `ptmx` and `console`, which are the container's own.
fn all_devices() -> io::Result<Vec<Device>> {
    let mut found = Vec::new();
    let mut directories = vec![Path::new("/dev").to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            let is_device =
                metadata.file_type().is_char_device() || metadata.file_type().is_block_device();
            if metadata.is_dir() {
                directories.push(entry.path());
            } else if is_device && entry.file_name() != "ptmx" && entry.file_name() != "console" {
                found.push(Device {
                    path: entry.path().display().to_string(),
                    mode: metadata.mode(),
                    major: major(metadata.rdev()),
                    minor: minor(metadata.rdev()),
                });
            }
        }
    }
    Ok(found)
}

fn populate_dev(devices: &[Device]) -> io::Result<()> {
    for Device {
        path,
        mode,
        major,
        minor,
    } in devices
    {
        if let Some(parent) = Path::new(path).parent() {
            fs::create_dir_all(parent)?;
        }
        let old_umask = umask(Mode::empty());
        let (kind, number) = (FileType::from_raw_mode(*mode), makedev(*major, *minor));
        let made = mknodat(CWD, path, kind, Mode::from_raw_mode(*mode), number);
        umask(old_umask);
        // A node outside `/dev` is still there from the last run.
        if made != Err(rustix::io::Errno::EXIST) {
            made?;
        }
    }
    DEVICE_LINKS
        .iter()
        .try_for_each(|(name, target)| symlink(target, format!("/dev/{name}")))
}

/// Makes the tmpfs mounts and attaches `mounts` in one order of depth, since either kind may lie inside the other.
/// `mounts` must be in that order already.
fn mount_parents_first(tmpfs: &[Tmpfs], mounts: Vec<DetachedMount>) -> Reply<()> {
    let mut tmpfs: Vec<_> = tmpfs.iter().collect();
    tmpfs.sort_by_key(|tmpfs| depth(&tmpfs.path));
    let mut tmpfs = tmpfs.into_iter().peekable();
    for detached in mounts {
        while let Some(above) = tmpfs.next_if(|tmpfs| depth(&tmpfs.path) <= depth(&detached.target))
        {
            mount_tmpfs(above)?;
        }
        detached.attach()?;
    }
    tmpfs.try_for_each(mount_tmpfs)
}

/// Mounts a tmpfs. Options that are mount flags become those, and the rest go to the file system.
fn mount_tmpfs(Tmpfs { path, options }: &Tmpfs) -> Reply<()> {
    let mut flags = NOSUID_NODEV_NOEXEC;
    let mut data = Vec::new();
    for option in options {
        match option.as_str() {
            "ro" | "rw" => flags.set(MountFlags::RDONLY, option == "ro"),
            "noexec" | "exec" => flags.set(MountFlags::NOEXEC, option == "noexec"),
            "nosuid" | "suid" => flags.set(MountFlags::NOSUID, option == "nosuid"),
            "nodev" | "dev" => flags.set(MountFlags::NODEV, option == "nodev"),
            "noatime" | "atime" => flags.set(MountFlags::NOATIME, option == "noatime"),
            "relatime" | "defaults" | "private" | "rprivate" => {}
            other => data.push(other),
        }
    }
    // Without a mode of its own, a tmpfs takes that of the directory which it covers.
    let inherited_mode;
    if !data.iter().any(|option| option.starts_with("mode="))
        && let Ok(covered) = fs::metadata(path)
    {
        inherited_mode = format!("mode={:o}", covered.mode() & 0o7777);
        data.push(&inherited_mode);
    }
    mount("tmpfs", path, "tmpfs", flags, &data.join(","))
}

/// Mounts `tree`, a clone of this binary's file, where `docker run --init` expects it.
fn mount_init(tree: std::os::fd::OwnedFd) -> io::Result<()> {
    if !Path::new(mini_init::PATH).exists() {
        fs::create_dir_all("/sbin")?;
        fs::write(mini_init::PATH, "")?;
        fs::set_permissions(mini_init::PATH, Permissions::from_mode(0o755))?;
    }
    move_mount(
        tree,
        "",
        CWD,
        mini_init::PATH,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?;
    Ok(make_read_only(mini_init::PATH, MountFlags::empty())?)
}

fn make_working_directory(container: &Container, path: &str) -> Reply<()> {
    let made = match container.workspace.get() {
        Some(workspace) => workspace.make_directory(path.as_ref()),
        None => fs::create_dir_all(path),
    };
    made.map_err(|_| {
        Failure::new(
            FailureKind::Invalid,
            format!("Cannot mkdir: {path} is not a directory"),
        )
    })
}

/// Hides `path`, if it exists, under an empty directory or under `/dev/null`.
fn mask(path: &str) -> Reply<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, ""),
        Ok(_) => mount_bind("/dev/null", path).context(format_args!("mask {path}")),
        Err(_) => Ok(()),
    }
}

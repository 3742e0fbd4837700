//! Builds the namespaces and mounts that a workload sees. Each run gets fresh ones.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use bulkhead_protocol::{Failure, FailureKind, Reply, Tmpfs, Workload};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_bind, mount_bind_recursive,
    mount_remount, move_mount, open_tree, unmount,
};
use rustix::process::{chdir, pivot_root, umask};
use rustix::system::{setdomainname, sethostname};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::boot::{mount, set_sysctl};
use crate::error::Context;
use crate::mounts::{self, Detached, depth};
use crate::{mini_init, root};

const HARMLESS: MountFlags = MountFlags::NOSUID
    .union(MountFlags::NODEV)
    .union(MountFlags::NOEXEC);
const STANDARD_DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

pub fn enter_new(workload: &Workload) -> Reply<()> {
    let kinds =
        UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | UnshareFlags::NEWCGROUP;
    // SAFETY: the descriptor table is not unshared.
    unsafe { unshare_unsafe(kinds) }.context("make namespaces")?;
    sethostname(workload.hostname.as_bytes()).context("set the host name")?;
    if !workload.domain_name.is_empty() {
        setdomainname(workload.domain_name.as_bytes()).context("set the domain name")?;
    }
    workload
        .sysctls
        .iter()
        .try_for_each(|(name, value)| set_sysctl(name, value))?;

    // These come from init's own tree, which is about to go out of reach.
    let devices = devices(workload.privileged).context("list the devices")?;
    let mounts = mounts::detached()?;
    let init = workload.init.then(|| {
        open_tree(
            CWD,
            "/init",
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )
    });

    // From here on, the image's links resolve inside its root.
    chdir(root::ROOT)
        .and_then(|()| pivot_root(".", "."))
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .and_then(|()| chdir("/"))
        .context("enter the root")?;
    mount_kernel_file_systems(workload)?;
    populate_dev(&devices).context("fill /dev")?;
    mount_parents_first(&workload.tmpfs, mounts)?;
    if let Some(init) = init {
        init.map_err(io::Error::from)
            .and_then(place_init)
            .context("mount the init program")?;
    }
    make_working_directory(&workload.process.working_directory)?;
    for path in workload
        .read_only_paths
        .iter()
        .filter(|path| Path::new(path).exists())
    {
        mount_bind_recursive(path, path)
            .and_then(|()| make_read_only(path, HARMLESS))
            .context(format_args!("protect {path}"))?;
    }
    workload
        .masked_paths
        .iter()
        .try_for_each(|path| mask(path))?;
    if workload.read_only_root {
        make_read_only("/", MountFlags::empty()).context("make the root read-only")?;
    }
    Ok(())
}

fn make_read_only(path: &str, flags: MountFlags) -> rustix::io::Result<()> {
    mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | flags, "")
}

fn mount_kernel_file_systems(workload: &Workload) -> Reply<()> {
    let settings = if workload.privileged {
        HARMLESS
    } else {
        HARMLESS | MountFlags::RDONLY
    };
    let pts_options = "newinstance,ptmxmode=0666,mode=0620,gid=5";
    mount("proc", "/proc", "proc", HARMLESS, "")?;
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
    mount("mqueue", "/dev/mqueue", "mqueue", HARMLESS, "")?;
    mount(
        "shm",
        "/dev/shm",
        "tmpfs",
        HARMLESS,
        &format!("mode=1777,size={}", workload.shared_memory_size),
    )?;
    mount("sysfs", "/sys", "sysfs", settings, "")?;
    mount(
        "cgroup",
        "/sys/fs/cgroup",
        "cgroup2",
        settings,
        "favordynmods",
    )
}

struct Device {
    path: String,
    mode: u32,
    number: u64,
}

fn devices(privileged: bool) -> io::Result<Vec<Device>> {
    if !privileged {
        let device = |(name, major, minor)| Device {
            path: format!("/dev/{name}"),
            mode: libc::S_IFCHR | 0o666,
            number: makedev(major, minor),
        };
        return Ok(STANDARD_DEVICES.into_iter().map(device).collect());
    }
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
                    number: metadata.rdev(),
                });
            }
        }
    }
    Ok(found)
}

fn populate_dev(devices: &[Device]) -> io::Result<()> {
    for Device { path, mode, number } in devices {
        Path::new(path)
            .parent()
            .map_or(Ok(()), fs::create_dir_all)?;
        let usual = umask(Mode::empty());
        mknodat(
            CWD,
            path,
            FileType::from_raw_mode(*mode),
            Mode::from_raw_mode(*mode),
            *number,
        )?;
        umask(usual);
    }
    DEVICE_LINKS
        .iter()
        .try_for_each(|(name, target)| symlink(target, format!("/dev/{name}")))
}

fn mount_parents_first(tmpfs: &[Tmpfs], mounts: Vec<Detached>) -> Reply<()> {
    let mut tmpfs: Vec<_> = tmpfs.iter().collect();
    tmpfs.sort_by_key(|tmpfs| depth(&tmpfs.path));
    let mut tmpfs = tmpfs.into_iter().peekable();
    for detached in mounts {
        while let Some(above) =
            tmpfs.next_if(|tmpfs| depth(&tmpfs.path) <= depth(&detached.mount.target))
        {
            mount_tmpfs(above)?;
        }
        detached.attach()?;
    }
    tmpfs.try_for_each(mount_tmpfs)
}

fn mount_tmpfs(Tmpfs { path, options }: &Tmpfs) -> Reply<()> {
    let mut flags = HARMLESS;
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
    // Without a mode of its own it takes that of the directory which it covers.
    let covered = fs::metadata(path)
        .ok()
        .filter(|_| !data.iter().any(|option| option.starts_with("mode=")));
    let inherited = covered.map(|covered| format!("mode={:o}", covered.mode() & 0o7777));
    data.extend(inherited.as_deref());
    mount("tmpfs", path, "tmpfs", flags, &data.join(","))
}

fn place_init(tree: std::os::fd::OwnedFd) -> io::Result<()> {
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

fn make_working_directory(path: &str) -> Reply<()> {
    fs::create_dir_all(path).map_err(|_| {
        Failure::new(
            FailureKind::Invalid,
            format!("Cannot mkdir: {path} is not a directory"),
        )
    })
}

fn mask(path: &str) -> Reply<()> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, ""),
        Ok(_) => mount_bind("/dev/null", path).context(format_args!("mask {path}")),
        Err(_) => Ok(()),
    }
}

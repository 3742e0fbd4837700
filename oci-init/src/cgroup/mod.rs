//! Control groups. Each container has one (`group`), and all of those lie below one that keeps a reserve for init,
//! whatever limits users set. Init itself stays outside them.

mod devices;
mod group;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;

use bulkhead_protocol::{Reply, Slot};
use rustix::mount::MountFlags;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

pub use self::group::Group;
use crate::error::Context;
use crate::{kernel, runtime};

/// Where init mounts the cgroup2 file system.
const HIERARCHY: &str = "/cgroup";
/// The group above those of all containers.
pub const GUARD: &str = "/cgroup/guard";
const CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "io", "memory", "pids"];
/// The number of the guest's threads that containers can never take.
const RESERVED_TASKS: u64 = 512;

/// A cgroup namespace whose root is [`GUARD`]. It is what `--cgroupns host` gives.
static GUARD_NAMESPACE: OnceLock<File> = OnceLock::new();

/// Writes one of a group's files.
pub fn write(group: &str, file: &str, value: impl ToString) -> Reply<()> {
    let value = value.to_string();
    fs::write(format!("{group}/{file}"), &value).context(format_args!("set {file} to {value:?}"))
}

fn read(group: &str, file: &str) -> Reply<String> {
    fs::read_to_string(format!("{group}/{file}")).context(format_args!("read {file}"))
}

/// Reads a file that holds one number. It gives `None` for the word `max`.
pub fn read_number(group: &str, file: &str) -> Reply<Option<u64>> {
    Ok(read(group, file)?.trim().parse().ok())
}

/// Reads a file that has a name and a number on each line.
pub fn read_counters(group: &str, file: &str) -> Reply<BTreeMap<String, u64>> {
    let counter = |line: &str| {
        let (name, value) = line.split_once(' ')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    Ok(read(group, file)?.lines().filter_map(counter).collect())
}

/// Gives the groups below `group` all controllers, if `sign` is `+`, or takes them away, if it is `-`.
fn delegate(group: &str, sign: char) -> Reply<()> {
    let words = CONTROLLERS.map(|controller| format!("{sign}{controller}"));
    write(group, "cgroup.subtree_control", words.join(" "))
}

/// Mounts the hierarchy, and makes the guard and the first container's group, once, at boot.
pub fn set_up() -> Reply<()> {
    // Without `favordynmods`, moving a process into a group waits for an RCU grace period.
    kernel::mount(
        "cgroup",
        HIERARCHY,
        "cgroup2",
        MountFlags::empty(),
        "favordynmods",
    )?;
    delegate(HIERARCHY, '+')?;
    fs::create_dir(GUARD).context("create a control group")?;
    make_guard_namespace()?;
    delegate(GUARD, '+')?;
    let tasks = read_number("/proc/sys/kernel", "threads-max")?.unwrap_or_default();
    write(GUARD, "pids.max", tasks.saturating_sub(RESERVED_TASKS))?;
    devices::set_default(GUARD)?;
    Group::new(Slot::FIRST).create_default()
}

/// A namespace's root is the group of the process that makes it, and a group takes processes only until it delegates.
fn make_guard_namespace() -> Reply<()> {
    write(GUARD, "cgroup.procs", 0)?;
    let namespace = runtime::on_own_thread(|| {
        // SAFETY: the descriptor table is not unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }.context("make a cgroup namespace")?;
        File::open("/proc/thread-self/ns/cgroup").context("open the cgroup namespace")
    })?;
    GUARD_NAMESPACE.get_or_init(|| namespace);
    write(HIERARCHY, "cgroup.procs", 0)
}

/// Has the calling thread, and its later children, see the groups of all containers.
pub fn enter_guard_namespace() -> Reply<()> {
    GUARD_NAMESPACE.get().map_or(Ok(()), |namespace| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::ControlGroup))
            .context("enter the cgroup namespace")
    })
}

/// Freezes or thaws the guard. It does not wait for the processes to stop: none returns to user space from now on.
pub fn set_all_frozen(frozen: bool) -> Reply<()> {
    write(GUARD, "cgroup.freeze", u8::from(frozen))
}

/// Whether the container of the thread with this id is frozen, or about to be.
pub fn is_freezing(thread: &str) -> bool {
    let Ok(own) = group::group_of(&format!("/proc/{thread}")) else {
        return false;
    };
    let below_guard = Path::new(&own)
        .ancestors()
        .take_while(|group| *group != Path::new(GUARD));
    below_guard
        .filter_map(Path::to_str)
        .any(|group| read_number(group, "cgroup.freeze") == Ok(Some(1)))
}

/// Whether the kernel has yet to free a group that has been removed.
pub fn has_dying_groups() -> bool {
    read(GUARD, "cgroup.stat").is_ok_and(|stat| !stat.contains("nr_dying_descendants 0\n"))
}

//! What a forked child does between `fork` and `execve` to become one of the container's processes: it enters the
//! control group and the namespaces, opens its streams, and drops its privileges.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use bulkhead_protocol::{Failure, FailureKind, Process, Reply};
use rustix::fs::{Access, AtFlags, CWD, Gid, Uid, accessat};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{self, CapabilitySet, CapabilitySets, ThreadNameSpaceType};

use super::fork::{Role, SetupSocket};
use super::isolation;
use crate::container::Container;
use crate::error::{Context, check, describe};
use crate::process::set_terminal_size;
use crate::users::{Database, Identity};
use crate::{affinity, mini_init, namespaces};

/// Sets the calling process up for `role`, and executes its program. Returns only if that fails.
pub fn run(container: &Container, role: &Role, socket: &SetupSocket) -> Reply<Infallible> {
    let process = role.process();
    if process.oom_score_adjustment != 0 {
        fs::write(
            "/proc/self/oom_score_adj",
            process.oom_score_adjustment.to_string(),
        )
        .context("set the OOM score")?;
    }
    enter_container(container, role)?;
    let identity = Database::load().resolve(&process.user, &process.extra_groups)?;
    rustix::process::setsid().context("start a session")?;
    let streams = match process.terminal {
        Some(size) => {
            let master = open_terminal(role, &identity).context("open a terminal")?;
            set_terminal_size(&master, size)?;
            vec![master]
        }
        None => open_pipes(&identity).context("open the standard streams")?,
    };
    socket.send_streams(&streams)?;
    drop(streams);
    change_directory(&process.working_directory)?;
    set_resource_limits(process)?;
    set_credentials(process, &identity).context("take on the user's credentials")?;

    let mut arguments = process.arguments.clone();
    if matches!(role, Role::Workload(workload) if workload.init) {
        arguments.splice(..0, [mini_init::PATH.to_owned(), "--".to_owned()]);
    }
    let mut environment = process.environment.clone();
    if variable(&environment, "HOME").is_none_or(str::is_empty) {
        environment.retain(|entry| entry != "HOME=");
        let workspace = container.workspace.get();
        let own = workspace.filter(|workspace| workspace.owner.uid == identity.uid);
        let home = own.map_or(&identity.home, |workspace| &workspace.home);
        environment.push(format!("HOME={home}"));
    }
    let name = arguments.first().map_or("", String::as_str);
    let program = find_program(name, variable(&environment, "PATH").unwrap_or_default())?;
    let advice = process.format_advice.as_deref();
    execute(&program, &arguments, &environment, advice)
}

/// Joins the container's control group, and makes its namespaces or enters them.
fn enter_container(container: &Container, role: &Role) -> Reply<()> {
    match role {
        Role::Workload(workload) => {
            container.group.join()?;
            isolation::enter_new(container, workload)
        }
        Role::Exec {
            workload, pidfd, ..
        } => {
            container.group.join_beside(*workload)?;
            let kinds = ThreadNameSpaceType::MOUNT
                | ThreadNameSpaceType::NETWORK
                | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME
                | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION
                | ThreadNameSpaceType::CONTROL_GROUP;
            namespaces::enter(pidfd, kinds)
        }
    }
}

/// Returns the value of an environment variable. Of several entries for it, the last counts.
fn variable<'a>(environment: &'a [String], name: &str) -> Option<&'a str> {
    environment
        .iter()
        .rev()
        .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

/// Makes a new terminal the controlling terminal and the standard streams of this process, and returns its master
/// side. It comes from the container's own `/dev/pts`, so that it has a name there. The workload's terminal is also
/// the container's `/dev/console`.
fn open_terminal(role: &Role, owner: &Identity) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    fchown(&slave, Some(owner.uid), None)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    dup2_stdin(&slave)?;
    dup2_stdout(&slave)?;
    dup2_stderr(&slave)?;
    if matches!(role, Role::Workload(_)) {
        if !Path::new("/dev/console").exists() {
            fs::write("/dev/console", "")?;
        }
        rustix::mount::mount_bind(ptsname(&master, Vec::new())?, "/dev/console")?;
    }
    Ok(master)
}

/// Makes three pipes the standard streams of this process, and returns init's ends of them, in the order of their
/// numbers. The user owns the pipes, so that `/dev/stdout` can be opened again by its path.
fn open_pipes(owner: &Identity) -> io::Result<Vec<OwnedFd>> {
    let (stdin_reader, stdin_writer) = io::pipe()?;
    let (stdout_reader, stdout_writer) = io::pipe()?;
    let (stderr_reader, stderr_writer) = io::pipe()?;
    for pipe in [&stdin_reader, &stdout_reader, &stderr_reader] {
        fchown(pipe, Some(owner.uid), Some(owner.gid))?;
    }
    dup2_stdin(stdin_reader)?;
    dup2_stdout(stdout_writer)?;
    dup2_stderr(stderr_writer)?;
    Ok(vec![
        stdin_writer.into(),
        stdout_reader.into(),
        stderr_reader.into(),
    ])
}

/// Enters the working directory. A failure gets the exit code of a command that is missing or cannot be run.
fn change_directory(directory: &str) -> Reply<()> {
    std::env::set_current_dir(directory).map_err(|error| {
        let missing = error.kind() == io::ErrorKind::NotFound;
        let kind = if missing {
            FailureKind::CommandNotFound
        } else {
            FailureKind::CommandNotExecutable
        };
        Failure::new(
            kind,
            format!("chdir to cwd ({directory:?}) failed: {}", describe(&error)),
        )
    })
}

fn set_resource_limits(process: &Process) -> Reply<()> {
    process.resource_limits.iter().try_for_each(|limit| {
        let values = libc::rlimit {
            rlim_cur: limit.soft,
            rlim_max: limit.hard,
        };
        // SAFETY: `values` outlives the call.
        check(unsafe { libc::setrlimit(limit.resource, &values) })
            .context(format_args!("error setting rlimit type {}", limit.resource))
    })
}

/// Takes on the user's ids, and drops the capabilities that the process may not have. Root holds the rest. For another
/// user they only bound what a setuid program can gain.
fn set_credentials(process: &Process, identity: &Identity) -> io::Result<()> {
    let available = thread::capabilities(None)?.permitted;
    let kept = CapabilitySet::from_bits_retain(process.capabilities) & available;
    for capability in (available - kept).iter() {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    if process.no_new_privileges {
        thread::set_no_new_privs(true)?;
    }
    thread::set_thread_groups(
        &identity
            .groups
            .iter()
            .map(|gid| Gid::from_raw(*gid))
            .collect::<Vec<_>>(),
    )?;
    thread::set_thread_gid(Gid::from_raw(identity.gid))?;
    thread::set_thread_uid(Uid::from_raw(identity.uid))?;
    if identity.uid == 0 {
        let sets = CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        };
        thread::set_capabilities(None, sets)?;
    }
    Ok(())
}

/// Finds the program `name` as a shell would, in the directories of `search_path`. The docker CLI derives its exit
/// status from the wording of these failures.
fn find_program(name: &str, search_path: &str) -> Reply<PathBuf> {
    let failure = |kind, cause: &str| Failure::new(kind, format!("exec: {name:?}: {cause}"));
    let check = |path: PathBuf| match fs::metadata(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(failure(
            FailureKind::CommandNotFound,
            &format!("stat {name}: {}", describe(&error)),
        )),
        Err(error) => Err(failure(
            FailureKind::CommandNotExecutable,
            &format!("stat {name}: {}", describe(&error)),
        )),
        Ok(found) if found.is_dir() => Err(failure(
            FailureKind::CommandNotExecutable,
            "is a directory: permission denied",
        )),
        Ok(_) => match accessat(CWD, &path, Access::EXEC_OK, AtFlags::EACCESS) {
            Ok(()) => Ok(path),
            Err(_) => Err(failure(
                FailureKind::CommandNotExecutable,
                "permission denied",
            )),
        },
    };
    if name.contains('/') {
        return check(name.into());
    }
    let found = search_path
        .split(':')
        .find_map(|directory| check(Path::new(directory).join(name)).ok());
    found.ok_or_else(|| {
        failure(
            FailureKind::CommandNotFound,
            "executable file not found in $PATH",
        )
    })
}

/// Calls `execve`. Returns only if the arguments cannot be passed to it.
fn execute(
    program: &Path,
    arguments: &[String],
    environment: &[String],
    format_advice: Option<&str>,
) -> Reply<Infallible> {
    let strings = |texts: &[String]| -> Reply<Vec<CString>> {
        let convert = |text: &String| CString::new(text.as_str());
        let converted: Result<_, _> = texts.iter().map(convert).collect();
        converted.map_err(|_| {
            Failure::new(
                FailureKind::Invalid,
                "an argument or variable holds a NUL byte",
            )
        })
    };
    let pointers = |strings: &[CString]| -> Vec<_> {
        strings
            .iter()
            .map(|string| string.as_ptr())
            .chain([std::ptr::null()])
            .collect()
    };
    let arguments = strings(arguments)?;
    let environment = strings(environment)?;
    let path = CString::new(program.as_os_str().as_encoded_bytes()).context("name the program")?;
    let argv = pointers(&arguments);
    let envp = pointers(&environment);
    affinity::unpin();
    // SAFETY: both arrays end in null and point into strings that outlive the call. Rust's runtime ignores SIGPIPE,
    // which the program would inherit.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::execve(path.as_ptr(), argv.as_ptr(), envp.as_ptr());
    }
    // On Docker too, a program that exists but that the kernel refuses counts as started, and says so itself.
    let error = io::Error::last_os_error();
    let mut message = format!("exec {}: {}\n", program.display(), describe(&error));
    if let Some(advice) = format_advice.filter(|_| error.raw_os_error() == Some(libc::ENOEXEC)) {
        message += &format!("{advice}\n");
    }
    // This avoids `io::stderr`, whose lock another thread may have held at the fork. If the write fails, the exit
    // code still tells.
    let _ = rustix::io::dup(rustix::stdio::stderr())
        .map(|stderr| fs::File::from(stderr).write_all(message.as_bytes()));
    // SAFETY: ends the child without running the parent's exit handlers.
    unsafe { libc::_exit(1) }
}

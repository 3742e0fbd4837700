//! The init of `docker run --init`. This same binary runs as the container's PID 1, where it passes signals on to the
//! command and reaps orphans.

use std::io::{self, IsTerminal};
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Command, exit};

use rustix::process::{Pid, WaitOptions, getpid, wait};

use crate::error::describe;
use crate::process::exit_code;

/// Where the binary is mounted in the container. It acts as this init when it is started under this name.
pub const PATH: &str = "/sbin/docker-init";

/// Runs the command that follows `--`, and exits as it does.
pub fn run() -> ! {
    let mut arguments = std::env::args_os().skip(2);
    let program = arguments.next().unwrap_or_default();
    let signals = set_blocked_signals(libc::SIG_BLOCK);
    let mut command = Command::new(&program);
    command.args(arguments).process_group(0);
    // SAFETY: this process has one thread, so the child may do anything.
    unsafe {
        command.pre_exec(|| {
            if io::stdin().is_terminal() {
                rustix::termios::tcsetpgrp(io::stdin(), getpid())?;
            }
            set_blocked_signals(libc::SIG_UNBLOCK);
            Ok(())
        });
    }
    let child = match command.spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            eprintln!(
                "docker-init: exec {} failed: {}",
                program.display(),
                describe(&error)
            );
            // These are a shell's codes for a command that is missing, and for one that cannot be run.
            exit(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            })
        }
    };
    loop {
        // SAFETY: `signals` is initialised, and the second argument may be null.
        let signal = unsafe { libc::sigwaitinfo(&signals, std::ptr::null_mut()) };
        if signal > 0 && signal != libc::SIGCHLD {
            // SAFETY: `kill` takes no pointer.
            unsafe { libc::kill(child.as_raw_pid(), signal) };
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid == child {
                exit(exit_code(status).into());
            }
        }
    }
}

/// Blocks or unblocks every signal, and returns that set.
fn set_blocked_signals(how: libc::c_int) -> libc::sigset_t {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before anything reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(how, all.as_ptr(), std::ptr::null_mut());
        all.assume_init()
    }
}

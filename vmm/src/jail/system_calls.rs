//! The system calls that a confined process may make. Any other fails with `ENOSYS`, which libraries take as their
//! cue to do without.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::Network;

const KVM_IOCTLS: u64 = 0xae00;
const IOCTL_TYPE: u64 = 0xff00;
const SOCKET_TYPE: u64 = 0xf;

#[rustfmt::skip]
const COMMON: &[c_long] = &[
    // Descriptors that are already open.
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_fstat, SYS_close,
    SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown, SYS_setsockopt, SYS_fallocate,
    // Waiting.
    SYS_poll, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2, SYS_pipe2,
    SYS_futex, SYS_sched_yield, SYS_clock_gettime, SYS_clock_nanosleep, SYS_restart_syscall,
    // Its own memory, threads and signals.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity, SYS_getpid,
    SYS_gettid, SYS_getrandom, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_exit,
    SYS_exit_group,
];

/// It cannot open a pidfd, so the only process that it can signal through one is its QEMU.
const RUNNER: &[c_long] = &[
    SYS_accept4,
    SYS_fdatasync,
    SYS_copy_file_range,
    SYS_wait4,
    SYS_pidfd_send_signal,
];

const GATEWAY: &[c_long] = &[SYS_connect, SYS_getsockopt, SYS_getpeername];

/// `execve` is for starting QEMU itself. Landlock allows no other program, and QEMU's own filter then takes it away.
#[rustfmt::skip]
const EMULATOR: &[c_long] = &[
    SYS_execve, SYS_arch_prctl, SYS_set_tid_address, SYS_mmap, SYS_mprotect, SYS_membarrier, SYS_seccomp, SYS_prctl,
    SYS_openat, SYS_access, SYS_faccessat2, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_readlink, SYS_getdents64,
    SYS_getcwd, SYS_memfd_create, SYS_ftruncate, SYS_dup, SYS_dup2, SYS_signalfd4, SYS_rt_sigtimedwait,
    SYS_getsockopt, SYS_getsockname, SYS_getpeername, SYS_uname, SYS_sysinfo, SYS_getuid, SYS_geteuid, SYS_getgid,
    SYS_getegid, SYS_gettimeofday, SYS_clock_getres, SYS_nanosleep,
];

/// Landlock does not govern modes and attributes, so those are changed only through descriptors, which it does.
#[rustfmt::skip]
const FILE_SERVER: &[c_long] = &[
    SYS_fstatfs, SYS_getdents64, SYS_readlinkat, SYS_getxattr, SYS_lgetxattr, SYS_listxattr, SYS_fsetxattr,
    SYS_fremovexattr, SYS_utimensat, SYS_ftruncate, SYS_pwritev2, SYS_fsync, SYS_fdatasync, SYS_syncfs, SYS_flock,
    SYS_mkdirat, SYS_symlinkat, SYS_linkat, SYS_renameat2, SYS_unlinkat,
];

/// A call, allowed when the argument at this index compares so with this value.
type Conditional = (c_long, u8, SeccompCmpOp, u64);

fn number(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

pub fn for_runner(network: Network) -> Result<BpfProgram, BackendError> {
    let not_executable = |call| (call, 2, MaskedEq(number(PROT_EXEC)), 0);
    let conditional = [
        not_executable(SYS_mmap),
        not_executable(SYS_mprotect),
        (SYS_ioctl, 1, MaskedEq(IOCTL_TYPE), KVM_IOCTLS),
        (SYS_prctl, 0, Eq, number(PR_SET_NAME)),
        // This empties a full log. It works only on a file that the runner could overwrite anyway.
        (SYS_ftruncate, 1, Eq, 0),
        // A datagram socket could be aimed at any path, even one of a pair.
        (
            SYS_socketpair,
            1,
            MaskedEq(SOCKET_TYPE),
            number(SOCK_STREAM),
        ),
    ];
    if network == Network::None {
        return compile(RUNNER, conditional.to_vec());
    }
    // Every unix socket that it holds is already connected or listening, so `connect` cannot aim one elsewhere.
    let sockets = [AF_INET, AF_INET6].map(|family| (SYS_socket, 0, Eq, number(family)));
    compile(
        &[RUNNER, GATEWAY].concat(),
        [&conditional[..], &sockets].concat(),
    )
}

pub fn for_file_server() -> Result<BpfProgram, BackendError> {
    let without = |call, argument, bits: u32| (call, argument, MaskedEq(bits.into()), 0);
    let conditional = vec![
        without(SYS_mmap, 2, PROT_EXEC.cast_unsigned()),
        without(SYS_mprotect, 2, PROT_EXEC.cast_unsigned()),
        without(SYS_openat, 3, S_ISUID | S_ISGID),
        without(SYS_fchmod, 1, S_ISUID),
        (SYS_fcntl, 1, Eq, number(F_OFD_GETLK)),
        (SYS_fcntl, 1, Eq, number(F_OFD_SETLK)),
    ];
    compile(FILE_SERVER, conditional)
}

pub fn for_emulator() -> Result<BpfProgram, BackendError> {
    compile(
        EMULATOR,
        vec![
            (SYS_prlimit64, 0, Eq, 0),
            (SYS_fcntl, 1, Eq, number(F_ADD_SEALS)),
        ],
    )
}

fn compile(
    plain: &[c_long],
    mut conditional: Vec<Conditional>,
) -> Result<BpfProgram, BackendError> {
    conditional.extend([
        // Threads, but no process. `clone3` hides its flags from a filter, so glibc falls back to this.
        (
            SYS_clone,
            0,
            MaskedEq(number(CLONE_THREAD)),
            number(CLONE_THREAD),
        ),
        (SYS_tgkill, 0, Eq, std::process::id().into()),
        (SYS_ioctl, 1, Eq, FIONBIO),
    ]);
    conditional.extend(
        [F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL]
            .map(|command| (SYS_fcntl, 1, Eq, number(command))),
    );

    let mut rules: BTreeMap<_, _> = COMMON
        .iter()
        .chain(plain)
        .map(|call| (*call, Vec::new()))
        .collect();
    for (call, argument, comparison, value) in conditional {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
        rules
            .entry(call)
            .or_default()
            .push(SeccompRule::new(vec![condition])?);
    }
    let refuse = SeccompAction::Errno(ENOSYS.cast_unsigned());
    SeccompFilter::new(
        rules,
        refuse,
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into()?,
    )?
    .try_into()
}

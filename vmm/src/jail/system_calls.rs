//! The system calls that a confined process may make. Any other fails with `ENOSYS`, which libraries take as their
//! cue to do without.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::Network;

// These have their names from Linux's headers. An ioctl's number holds its driver's type in the second byte, and the
// `type` argument of `socketpair` holds flags above the socket's type.
const KVMIO: c_int = kvm_bindings::KVMIO.cast_signed();
const IOC_TYPESHIFT: c_int = 8;
const IOC_TYPEMASK: c_int = 0xff;
const SOCK_TYPE_MASK: c_int = 0xf;

/// The calls that every confined process may make.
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

/// The further calls of a runner. It cannot open a pidfd, so the only process that it can signal is its QEMU.
const RUNNER: &[c_long] = &[
    SYS_accept4,
    SYS_fdatasync,
    SYS_preadv2,
    SYS_pwritev,
    SYS_sync_file_range,
    SYS_copy_file_range,
    SYS_sendfile,
    SYS_wait4,
    SYS_waitid,
    SYS_pidfd_send_signal,
];

/// The further calls of a runner that has a gateway.
const GATEWAY: &[c_long] = &[
    SYS_connect,
    SYS_getsockopt,
    SYS_getsockname,
    SYS_getpeername,
];

/// The further calls of a binder.
const BINDER: &[c_long] = &[SYS_bind, SYS_listen, SYS_getsockname];

/// The further calls of QEMU. `execve` is for starting QEMU itself: Landlock allows no other program, and QEMU's own
/// filter then takes the call away.
#[rustfmt::skip]
const EMULATOR: &[c_long] = &[
    SYS_execve, SYS_arch_prctl, SYS_set_tid_address, SYS_mmap, SYS_mprotect, SYS_membarrier, SYS_seccomp, SYS_prctl,
    SYS_openat, SYS_access, SYS_faccessat2, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_readlink, SYS_getdents64,
    SYS_getcwd, SYS_memfd_create, SYS_ftruncate, SYS_dup, SYS_dup2, SYS_signalfd4, SYS_rt_sigtimedwait,
    SYS_getsockopt, SYS_getsockname, SYS_getpeername, SYS_uname, SYS_sysinfo, SYS_getuid, SYS_geteuid, SYS_getgid,
    SYS_getegid, SYS_gettimeofday, SYS_clock_getres, SYS_nanosleep, SYS_msync,
];

/// The further calls of a file server. Landlock does not govern changes of modes and attributes, so those are made
/// only through descriptors, whose opening it does govern.
#[rustfmt::skip]
const FILE_SERVER: &[c_long] = &[
    SYS_fstatfs, SYS_getdents64, SYS_readlinkat, SYS_getxattr, SYS_lgetxattr, SYS_listxattr, SYS_fsetxattr,
    SYS_fremovexattr, SYS_utimensat, SYS_ftruncate, SYS_pwritev2, SYS_fsync, SYS_fdatasync, SYS_syncfs, SYS_flock,
    SYS_mkdirat, SYS_symlinkat, SYS_linkat, SYS_renameat2, SYS_unlinkat, SYS_name_to_handle_at, SYS_fanotify_mark,
];

/// A call that is allowed only if one of its arguments passes a test. A call with several of these needs to pass one.
struct Conditional {
    call: c_long,
    /// The argument's position, from zero. Only its low 32 bits are tested.
    argument: u8,
    comparison: SeccompCmpOp,
    value: u64,
}

/// Allows `call` if its `argument` is `value`.
fn if_equal(call: c_long, argument: u8, value: c_int) -> Conditional {
    Conditional {
        call,
        argument,
        comparison: SeccompCmpOp::Eq,
        value: value.cast_unsigned().into(),
    }
}

/// Allows `call` if the bits of its `argument` that are in `mask` are `value`.
fn if_masked(call: c_long, argument: u8, mask: c_int, value: c_int) -> Conditional {
    Conditional {
        comparison: SeccompCmpOp::MaskedEq(mask.cast_unsigned().into()),
        ..if_equal(call, argument, value)
    }
}

/// Allows `call` if its `argument` has none of `flags`.
fn unless_set(call: c_long, argument: u8, flags: c_int) -> Conditional {
    if_masked(call, argument, flags, 0)
}

/// Builds the filter of a runner.
pub fn for_runner(network: Network) -> Result<BpfProgram, BackendError> {
    let mut allowed = RUNNER.to_vec();
    let mut conditional = vec![
        unless_set(SYS_mmap, 2, PROT_EXEC),
        unless_set(SYS_mprotect, 2, PROT_EXEC),
        if_masked(
            SYS_ioctl,
            1,
            IOC_TYPEMASK << IOC_TYPESHIFT,
            KVMIO << IOC_TYPESHIFT,
        ),
        if_equal(SYS_prctl, 0, PR_SET_NAME),
        // This empties a full log. It works only on a file that the runner could overwrite anyway.
        if_equal(SYS_ftruncate, 1, 0),
        // A datagram socket could be aimed at any path, even one of a pair.
        if_masked(SYS_socketpair, 1, SOCK_TYPE_MASK, SOCK_STREAM),
    ];
    if network == Network::Outbound {
        // Every unix socket that it holds is already connected or listening, so `connect` cannot aim one elsewhere.
        allowed.extend(GATEWAY);
        conditional.extend([AF_INET, AF_INET6].map(|family| if_equal(SYS_socket, 0, family)));
    }
    compile(&allowed, conditional)
}

/// Builds the filter of a file server.
pub fn for_file_server() -> Result<BpfProgram, BackendError> {
    let conditional = vec![
        unless_set(SYS_mmap, 2, PROT_EXEC),
        unless_set(SYS_mprotect, 2, PROT_EXEC),
        unless_set(SYS_openat, 3, (S_ISUID | S_ISGID).cast_signed()),
        unless_set(SYS_fchmod, 1, S_ISUID.cast_signed()),
        if_equal(SYS_fcntl, 1, F_OFD_GETLK),
        if_equal(SYS_fcntl, 1, F_OFD_SETLK),
        if_equal(SYS_fcntl, 1, F_SETLEASE),
    ];
    compile(FILE_SERVER, conditional)
}

/// Builds the filter of a binder.
pub fn for_binder() -> Result<BpfProgram, BackendError> {
    let mut conditional = vec![unless_set(SYS_mmap, 2, PROT_EXEC)];
    conditional.extend([AF_INET, AF_INET6].map(|family| if_equal(SYS_socket, 0, family)));
    compile(BINDER, conditional)
}

/// Builds the filter of QEMU.
pub fn for_emulator() -> Result<BpfProgram, BackendError> {
    let conditional = vec![
        // A pid of zero means the caller itself.
        if_equal(SYS_prlimit64, 0, 0),
        if_equal(SYS_fcntl, 1, F_ADD_SEALS),
    ];
    compile(EMULATOR, conditional)
}

/// Builds a filter that allows these calls, and those that every confined process may make.
fn compile(
    allowed: &[c_long],
    mut conditional: Vec<Conditional>,
) -> Result<BpfProgram, BackendError> {
    conditional.extend([
        // It may start threads, but no process. `clone3` hides its flags from a filter, so glibc falls back to this.
        if_masked(SYS_clone, 0, CLONE_THREAD, CLONE_THREAD),
        if_equal(SYS_tgkill, 0, std::process::id().cast_signed()),
        Conditional {
            call: SYS_ioctl,
            argument: 1,
            comparison: SeccompCmpOp::Eq,
            value: FIONBIO,
        },
    ]);
    conditional.extend(
        [F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL]
            .map(|command| if_equal(SYS_fcntl, 1, command)),
    );

    // A call with no rules is allowed whatever its arguments.
    let mut rules: BTreeMap<_, _> = COMMON
        .iter()
        .chain(allowed)
        .map(|call| (*call, Vec::new()))
        .collect();
    for Conditional {
        call,
        argument,
        comparison,
        value,
    } in conditional
    {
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

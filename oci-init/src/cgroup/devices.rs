//! Which devices a control group's processes may use. Version 2 of control groups leaves that to a BPF program.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use bulkhead_protocol::{DeviceRule, Reply};

use crate::error::{Context, check};

// These have their names from `linux/bpf.h`.
const BPF_PROG_LOAD: libc::c_int = 5;
const BPF_PROG_ATTACH: libc::c_int = 8;
const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const BPF_CGROUP_DEVICE: u32 = 6;
const BPF_F_ALLOW_OVERRIDE: u32 = 1;
const BPF_F_ALLOW_MULTI: u32 = 2;
const BPF_DEVCG_DEV_BLOCK: u32 = 1;
const BPF_DEVCG_DEV_CHAR: u32 = 2;

// The opcodes of RFC 9669. The jumps compare 32 bits of a register with the immediate value.
const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const JUMP_IF_NOT_EQUAL: u8 = 0x56;
const JUMP_IF_ANY_SET: u8 = 0x46;
const EXIT: u8 = 0x95;

// The program returns its verdict in register 0, and gets a `bpf_cgroup_dev_ctx` in register 1. It loads that
// struct's three words into the next three.
const VERDICT: u8 = 0;
const CONTEXT: u8 = 1;
const ACCESS_AND_TYPE: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;
const ACCESS_SHIFT: u32 = 16;

/// The character devices that Docker lets every container use, by major and minor number: `null`, `zero`, `full`,
/// `random`, `urandom`, `tty`, `console`, `ptmx`, `net/tun` and all terminals.
const DEFAULT_DEVICES: [(u32, Option<u32>); 10] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(1)),
    (5, Some(2)),
    (10, Some(200)),
    (136, None),
];

/// `struct bpf_insn`.
#[repr(C)]
struct Instruction {
    opcode: u8,
    /// The source register in the high four bits, and the destination in the low ones.
    registers: u8,
    offset: u16,
    immediate: u32,
}

fn instruction(opcode: u8, registers: u8, offset: u16, immediate: u32) -> Instruction {
    Instruction {
        opcode,
        registers,
        offset,
        immediate,
    }
}

fn return_verdict(is_allowed: bool) -> [Instruction; 2] {
    [
        instruction(MOVE, VERDICT, 0, is_allowed.into()),
        instruction(EXIT, 0, 0, 0),
    ]
}

/// Returns the code that allows what `rule` does, and otherwise goes on after its own end.
fn compile_rule(rule: DeviceRule) -> impl Iterator<Item = Instruction> {
    let other_type = match rule.is_block {
        Some(true) => BPF_DEVCG_DEV_CHAR,
        Some(false) => BPF_DEVCG_DEV_BLOCK,
        None => 0,
    };
    let forbidden = u32::from(!rule.access) << ACCESS_SHIFT | other_type;
    let tests = [
        (JUMP_IF_ANY_SET, ACCESS_AND_TYPE, Some(forbidden)),
        (JUMP_IF_NOT_EQUAL, MAJOR, rule.major),
        (JUMP_IF_NOT_EQUAL, MINOR, rule.minor),
    ];
    // The code is built from its end, so that each jump knows how much to skip.
    let mut code = Vec::from(return_verdict(true));
    let present = tests
        .into_iter()
        .filter_map(|(opcode, register, value)| Some((opcode, register, value?)));
    for (skipped, (opcode, register, value)) in (2..).zip(present) {
        code.insert(0, instruction(opcode, register, skipped, value));
    }
    code.into_iter()
}

/// Returns a program that allows the default devices and `rules`. As on Docker, any node may be made.
fn compile(rules: &[DeviceRule]) -> Vec<Instruction> {
    let any_mknod = DeviceRule {
        access: DeviceRule::MKNOD,
        ..DeviceRule::ALL
    };
    let defaults = DEFAULT_DEVICES.map(|(major, minor)| DeviceRule {
        is_block: Some(false),
        major: Some(major),
        minor,
        ..DeviceRule::ALL
    });
    let loads = [(ACCESS_AND_TYPE, 0), (MAJOR, 4), (MINOR, 8)]
        .map(|(register, offset)| instruction(LOAD_WORD, CONTEXT << 4 | register, offset, 0));
    let all = rules.iter().copied().chain([any_mknod]).chain(defaults);
    (loads.into_iter())
        .chain(all.flat_map(compile_rule))
        .chain(return_verdict(false))
        .collect()
}

/// Calls `bpf(2)`.
///
/// # Safety
///
/// `attributes` must be the start of the `bpf_attr` for `command`, and any pointer in it valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<libc::c_int> {
    let pointer = std::ptr::from_ref(attributes);
    // SAFETY: the caller vouches for the attributes, and the kernel takes the rest of the union as zeros.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, pointer, size_of::<T>()) };
    check(result)?;
    result.try_into().map_err(io::Error::other)
}

fn attach(group: &str, rules: &[DeviceRule], flags: u32) -> io::Result<()> {
    /// The start of `bpf_attr` for `BPF_PROG_LOAD`.
    #[repr(C)]
    struct Load {
        prog_type: u32,
        insn_cnt: u32,
        insns: *const Instruction,
        license: *const libc::c_char,
    }
    let code = compile(rules);
    let load = Load {
        prog_type: BPF_PROG_TYPE_CGROUP_DEVICE,
        insn_cnt: code.len().try_into().map_err(io::Error::other)?,
        insns: code.as_ptr(),
        license: c"Apache-2.0".as_ptr(),
    };
    // SAFETY: both pointers outlive the call, which returns a new descriptor.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(BPF_PROG_LOAD, &load)?) };
    let group = File::open(group)?;
    let [group_fd, program_fd] = [group.as_raw_fd(), program.as_raw_fd()].map(i32::cast_unsigned);
    // SAFETY: these are `target_fd`, `attach_bpf_fd`, `attach_type` and `attach_flags`.
    unsafe {
        bpf(
            BPF_PROG_ATTACH,
            &[group_fd, program_fd, BPF_CGROUP_DEVICE, flags],
        )
    }
    .map(drop)
}

/// The first release's kernel has no BPF. It lets a container use every device, so each rule holds there too.
fn attach_if_supported(group: &str, rules: &[DeviceRule], flags: u32) -> Reply<()> {
    match attach(group, rules, flags) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        attached => attached.context("set the rules for devices"),
    }
}

/// Limits the groups below `group` to the default devices, unless they get rules of their own.
pub fn set_default(group: &str) -> Reply<()> {
    attach_if_supported(group, &[], BPF_F_ALLOW_OVERRIDE)
}

/// Lets `group` use the default devices and those of `rules`. Groups below it can only narrow that.
pub fn allow(group: &str, rules: &[DeviceRule]) -> Reply<()> {
    attach_if_supported(group, rules, BPF_F_ALLOW_MULTI)
}

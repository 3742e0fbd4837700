//! Creates the vCPUs of a VM that boots, and sets their initial registers as firmware would.

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::GuestAddress;

use super::{START_INFO, cpuid};

const MSR_IA32_MISC_ENABLE: u32 = 0x1a0;
const MSR_IA32_MISC_ENABLE_FAST_STRING: u64 = 1;
const MSR_IA32_MTRR_DEF_TYPE: u32 = 0x2ff;
/// The bit of `MSR_IA32_MTRR_DEF_TYPE` that enables MTRRs. Without it all memory is uncached.
const MTRR_DEF_TYPE_E: u64 = 1 << 11;
const MTRR_TYPE_WRBACK: u64 = 6;

const X86_CR0_PE: u64 = 1;
/// The bit of EFLAGS that is always set.
const X86_EFLAGS_FIXED: u64 = 1 << 1;

// The types of segment descriptors (Intel's SDM, volume 3, 3.4.5.1 and 3.5).
const DATA_READ_WRITE_ACCESSED: u8 = 0x3;
const CODE_EXECUTE_READ_ACCESSED: u8 = 0xb;
const TSS_32_BUSY: u8 = 0xb;
/// The offset of the last byte of a 32-bit task state segment.
const TSS_LIMIT: u32 = 0x67;

/// Creates `count` vCPUs. The first will start at the kernel's `entry`, and the kernel starts the others itself.
pub fn create_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    count: u8,
    tsc: cpuid::HostTsc,
    entry: GuestAddress,
) -> anyhow::Result<Vec<VcpuFd>> {
    let mut supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    cpuid::remove_unusable(supported.as_mut_slice(), tsc);
    let msr = |index, data| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    };
    let msrs = Msrs::from_entries(&[
        msr(MSR_IA32_MISC_ENABLE, MSR_IA32_MISC_ENABLE_FAST_STRING),
        msr(MSR_IA32_MTRR_DEF_TYPE, MTRR_DEF_TYPE_E | MTRR_TYPE_WRBACK),
    ])?;
    let mut vcpus = Vec::new();
    for id in 0..count {
        let vcpu = vm.create_vcpu(id.into())?;
        let leaves = cpuid::for_vcpu(supported.as_slice(), id.into(), count.into());
        vcpu.set_cpuid2(&CpuId::from_entries(&leaves)?)?;
        vcpu.set_msrs(&msrs)?;
        if id == 0 {
            set_pvh_entry_state(&vcpu, entry)?;
        }
        vcpus.push(vcpu);
    }
    Ok(vcpus)
}

/// Sets the registers that PVH boot requires: protected mode with flat 32-bit segments, no paging, and the address of
/// `hvm_start_info` in EBX. The selectors' values do not matter, because the kernel loads a GDT of its own.
fn set_pvh_entry_state(vcpu: &VcpuFd, entry: GuestAddress) -> Result<(), kvm_ioctls::Error> {
    let flat = kvm_segment {
        limit: u32::MAX,
        present: 1,
        db: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let data = kvm_segment {
        selector: 0x10,
        type_: DATA_READ_WRITE_ACCESSED,
        ..flat
    };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = kvm_segment {
        selector: 0x8,
        type_: CODE_EXECUTE_READ_ACCESSED,
        ..flat
    };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    sregs.tr = kvm_segment {
        selector: 0x18,
        type_: TSS_32_BUSY,
        limit: TSS_LIMIT,
        present: 1,
        ..Default::default()
    };
    sregs.cr0 = X86_CR0_PE;
    sregs.cr4 = 0;
    vcpu.set_sregs(&sregs)?;
    vcpu.set_regs(&kvm_regs {
        rip: entry.0,
        rbx: START_INFO.0,
        rflags: X86_EFLAGS_FIXED,
        ..Default::default()
    })
}

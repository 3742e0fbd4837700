//! What each vCPU says it is, and the state in which the first one starts.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2,
    kvm_msr_entry, kvm_regs, kvm_segment,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::GuestAddress;

use super::START_INFO;

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MANY_LOGICAL_CPUS: u32 = 1 << 28;
const SVM: u32 = 1 << 2;

const MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;

pub fn has_hardware_virtualization() -> bool {
    __cpuid(FEATURES).ecx & VMX != 0 || __cpuid(EXTENDED_FEATURES).ecx & SVM != 0
}

pub fn create_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    count: u8,
    entry: GuestAddress,
) -> anyhow::Result<Vec<VcpuFd>> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let registers = [
        (MISC_ENABLE, FAST_STRINGS),
        (MTRR_DEFAULT_TYPE, ENABLED_WRITE_BACK),
    ];
    let registers = Msrs::from_entries(&registers.map(|(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    }))?;
    let create = |id: u8| {
        let vcpu = vm.create_vcpu(id.into())?;
        vcpu.set_cpuid2(&CpuId::from_entries(&identity(
            supported.as_slice(),
            id.into(),
            count.into(),
        ))?)?;
        vcpu.set_msrs(&registers)?;
        // The kernel starts the others itself.
        if id == 0 {
            enter_protected_mode(&vcpu, entry)?;
        }
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// The host's features, in one package of `count` single-threaded cores, without nested virtualization.
fn identity(supported: &[kvm_cpuid_entry2], id: u32, count: u32) -> Vec<kvm_cpuid_entry2> {
    let core_bits = count.next_power_of_two().trailing_zeros();
    let mut leaves = supported.to_vec();
    leaves.retain(|leaf| ![PERFORMANCE_COUNTERS, TOPOLOGY, TOPOLOGY_V2].contains(&leaf.function));
    for leaf in &mut leaves {
        match leaf.function {
            FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | count << 16 | id << 24;
                leaf.ecx = leaf.ecx & !VMX | TSC_DEADLINE | HYPERVISOR;
                leaf.edx |= MANY_LOGICAL_CPUS;
            }
            INTEL_CACHES | AMD_CACHES if leaf.eax != 0 => {
                let sharers = if leaf.eax >> 5 & 7 == 3 { count - 1 } else { 0 };
                let cores = if leaf.function == INTEL_CACHES {
                    count - 1
                } else {
                    0
                };
                leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
            }
            EXTENDED_FEATURES => leaf.ecx &= !SVM,
            AMD_SIZES => leaf.ecx = core_bits << 12 | (count - 1),
            AMD_TOPOLOGY => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
            _ => {}
        }
    }
    // The thread level, then the core level: the bits that it takes of an id, its CPUs, and its type.
    let levels = [(0, 1, 1), (core_bits, count, 2)];
    leaves.extend(
        (0..)
            .zip(levels)
            .map(|(index, (bits, cpus, kind))| kvm_cpuid_entry2 {
                function: TOPOLOGY,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                eax: bits,
                ebx: cpus,
                ecx: kind << 8 | index,
                edx: id,
                ..Default::default()
            }),
    );
    leaves
}

/// The state that PVH asks for: flat 32-bit segments, no paging, and the start info in `ebx`.
fn enter_protected_mode(vcpu: &VcpuFd, entry: GuestAddress) -> Result<(), kvm_ioctls::Error> {
    const PROTECTED: u64 = 1;
    const ALWAYS_SET_FLAG: u64 = 2;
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
        type_: 0x3,
        ..flat
    };
    let mut special = vcpu.get_sregs()?;
    special.cs = kvm_segment {
        selector: 0x8,
        type_: 0xb,
        ..flat
    };
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    special.tr = kvm_segment {
        selector: 0x18,
        type_: 0xb,
        limit: 0x67,
        present: 1,
        ..Default::default()
    };
    (special.cr0, special.cr4) = (PROTECTED, 0);
    vcpu.set_sregs(&special)?;
    vcpu.set_regs(&kvm_regs {
        rip: entry.0,
        rbx: START_INFO.0,
        rflags: ALWAYS_SET_FLAG,
        ..Default::default()
    })
}

//! What the CPUID instruction tells each vCPU: the host's features, and a topology of our own.
//!
//! The leaves are those of Intel's SDM (volume 2, "CPUID") and of AMD's APM (volume 3, appendix E).

use std::arch::x86_64::__cpuid;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

pub const LEAF_VENDOR: u32 = 0;
pub const LEAF_FEATURES: u32 = 1;
const LEAF_CACHE_PARAMETERS: u32 = 4;
pub const LEAF_STRUCTURED_FEATURES: u32 = 7;
const LEAF_PERFORMANCE_MONITORING: u32 = 0xa;
const LEAF_EXTENDED_TOPOLOGY: u32 = 0xb;
pub const LEAF_XSAVE: u32 = 0xd;
const LEAF_EXTENDED_TOPOLOGY_V2: u32 = 0x1f;
pub const LEAF_EXTENDED_FEATURES: u32 = 0x8000_0001;
const LEAF_POWER_MANAGEMENT: u32 = 0x8000_0007;
const LEAF_AMD_SIZE_IDENTIFIERS: u32 = 0x8000_0008;
const LEAF_AMD_CACHE_TOPOLOGY: u32 = 0x8000_001d;
const LEAF_AMD_PROCESSOR_TOPOLOGY: u32 = 0x8000_001e;

// Bits of ECX in `LEAF_FEATURES`.
const CPUID_VMX: u32 = 1 << 5;
const CPUID_TSC_DEADLINE: u32 = 1 << 24;
const CPUID_HYPERVISOR: u32 = 1 << 31;
/// The bit of EDX in `LEAF_FEATURES` which says that EBX has a valid count of logical processors.
const CPUID_HTT: u32 = 1 << 28;
/// The bit of ECX in `LEAF_EXTENDED_FEATURES` for AMD-V.
const CPUID_SVM: u32 = 1 << 2;

/// The bit of EDX in `LEAF_POWER_MANAGEMENT` for a TSC that runs at one rate whatever the CPU does.
const CPUID_INVARIANT_TSC: u32 = 1 << 8;
// The two state components of AMX, as bits of EAX in the first subleaf of `LEAF_XSAVE`.
const XFEATURE_XTILE_CFG: u32 = 1 << 17;
const XFEATURE_XTILE_DATA: u32 = 1 << 18;

// The level types of `LEAF_EXTENDED_TOPOLOGY`.
const LEVEL_TYPE_SMT: u32 = 1;
const LEVEL_TYPE_CORE: u32 = 2;

/// Returns whether the host's CPU has Intel's VT-x or AMD-V.
pub fn has_hardware_virtualization() -> bool {
    __cpuid(LEAF_FEATURES).ecx & CPUID_VMX != 0
        || __cpuid(LEAF_EXTENDED_FEATURES).ecx & CPUID_SVM != 0
}

/// Whether the host's kernel trusts its TSC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostTsc {
    Stable,
    Unstable,
}

impl HostTsc {
    /// Linux stops offering the TSC as a clock source once it has found it unstable.
    pub fn find() -> Self {
        let sources = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
        Self::among(&std::fs::read_to_string(sources).unwrap_or_default())
    }

    fn among(clock_sources: &str) -> Self {
        if clock_sources.split_whitespace().any(|name| name == "tsc") {
            Self::Stable
        } else {
            Self::Unstable
        }
    }
}

/// Takes out of KVM's supported leaves what a guest could not in fact use.
pub fn remove_unusable(supported: &mut [kvm_cpuid_entry2], tsc: HostTsc) {
    for leaf in supported {
        match (leaf.function, leaf.index) {
            // Linux 5.17 to 6.3 offer the first without the second, which needs a permission. A guest that enables
            // only one gets a fault.
            (LEAF_XSAVE, 0) if leaf.eax & XFEATURE_XTILE_DATA == 0 => {
                leaf.eax &= !XFEATURE_XTILE_CFG
            }
            // KVM passes on what the CPU claims. With this bit the guest would prefer the TSC to kvmclock.
            (LEAF_POWER_MANAGEMENT, _) if tsc == HostTsc::Unstable => {
                leaf.edx &= !CPUID_INVARIANT_TSC
            }
            _ => {}
        }
    }
}

/// Returns the leaves for one vCPU. They have the features that KVM supports, without nested virtualization and
/// performance counters, in one package of `cores` cores with one thread each.
pub fn for_vcpu(supported: &[kvm_cpuid_entry2], apic_id: u32, cores: u32) -> Vec<kvm_cpuid_entry2> {
    // The number of low bits of an APIC id that select a core.
    let core_bits = cores.next_power_of_two().trailing_zeros();
    let removed = [
        LEAF_PERFORMANCE_MONITORING,
        LEAF_EXTENDED_TOPOLOGY,
        LEAF_EXTENDED_TOPOLOGY_V2,
    ];
    let mut leaves = supported.to_vec();
    leaves.retain(|leaf| !removed.contains(&leaf.function));
    for leaf in &mut leaves {
        match leaf.function {
            LEAF_FEATURES => {
                // EBX[23:16] is the number of logical processors, and EBX[31:24] the initial APIC id.
                leaf.ebx = leaf.ebx & 0xffff | cores << 16 | apic_id << 24;
                leaf.ecx = leaf.ecx & !CPUID_VMX | CPUID_TSC_DEADLINE | CPUID_HYPERVISOR;
                leaf.edx |= CPUID_HTT;
            }
            // A subleaf of zeros ends the list of caches.
            LEAF_CACHE_PARAMETERS | LEAF_AMD_CACHE_TOPOLOGY if leaf.eax != 0 => {
                set_cache_sharing(leaf, cores)
            }
            LEAF_EXTENDED_FEATURES => leaf.ecx &= !CPUID_SVM,
            // ECX[15:12] is `ApicIdSize`, and ECX[7:0] the number of threads minus one.
            LEAF_AMD_SIZE_IDENTIFIERS => leaf.ecx = core_bits << 12 | (cores - 1),
            // These are the extended APIC id, the core id and the node id.
            LEAF_AMD_PROCESSOR_TOPOLOGY => {
                leaf.eax = apic_id;
                leaf.ebx = apic_id;
                leaf.ecx = 0;
            }
            _ => {}
        }
    }
    let level = |index: u32, level_type: u32| kvm_cpuid_entry2 {
        function: LEAF_EXTENDED_TOPOLOGY,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        ecx: level_type << 8 | index,
        edx: apic_id,
        ..Default::default()
    };
    // EAX is the shift from an APIC id to the next level's id, and EBX the number of logical processors at this level.
    leaves.push(kvm_cpuid_entry2 {
        eax: 0,
        ebx: 1,
        ..level(0, LEVEL_TYPE_SMT)
    });
    leaves.push(kvm_cpuid_entry2 {
        eax: core_bits,
        ebx: cores,
        ..level(1, LEVEL_TYPE_CORE)
    });
    leaves
}

/// Edits the subleaf of one cache, so that all cores share the level 3 cache and each has its own at other levels.
fn set_cache_sharing(leaf: &mut kvm_cpuid_entry2, cores: u32) {
    // EAX[7:5] is the level. EAX[25:14] counts the processors that share the cache and, on Intel only, EAX[31:26] the
    // cores of the package. Both counts are stored minus one.
    let level = leaf.eax >> 5 & 0b111;
    let other_sharers = if level == 3 { cores - 1 } else { 0 };
    let other_cores = if leaf.function == LEAF_CACHE_PARAMETERS {
        cores - 1
    } else {
        0
    };
    leaf.eax = leaf.eax & 0x3fff | other_sharers << 14 | other_cores << 26;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usable(function: u32, eax: u32, edx: u32, tsc: HostTsc) -> (u32, u32) {
        let mut leaves = [kvm_cpuid_entry2 {
            function,
            eax,
            edx,
            ..Default::default()
        }];
        remove_unusable(&mut leaves, tsc);
        (leaves[0].eax, leaves[0].edx)
    }

    #[test]
    fn the_tile_configuration_is_offered_only_with_the_tile_data() {
        assert_eq!(usable(LEAF_XSAVE, 0x2_02e7, 0, HostTsc::Stable), (0x2e7, 0));
        assert_eq!(
            usable(LEAF_XSAVE, 0x6_02e7, 0, HostTsc::Stable),
            (0x6_02e7, 0)
        );
    }

    #[test]
    fn the_tsc_is_invariant_only_if_the_host_trusts_its_own() {
        let on_host_with =
            |sources| usable(LEAF_POWER_MANAGEMENT, 0, 0x100, HostTsc::among(sources)).1;
        assert_eq!(on_host_with("kvm-clock tsc acpi_pm \n"), 0x100);
        assert_eq!(on_host_with("hpet acpi_pm \n"), 0);
        assert_eq!(on_host_with("hyperv_clocksource_tsc_page \n"), 0);
    }
}

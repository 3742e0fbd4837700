//! The state that KVM holds for an x86-64 VM (its vCPUs, interrupt controllers and clock), read for a snapshot and
//! written back. Checkpoints store these types, so their serialized names are fixed.

use anyhow::{Context, bail};
use kvm_bindings::{
    CpuId, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_MAX_CPUID_ENTRIES, KVM_MAX_MSR_ENTRIES, Msrs, kvm_clock_data, kvm_cpuid_entry2,
    kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::cpuid::{
    LEAF_EXTENDED_FEATURES, LEAF_FEATURES, LEAF_STRUCTURED_FEATURES, LEAF_VENDOR, LEAF_XSAVE,
};

const MSR_IA32_TSC: u32 = 0x10;
const MSR_IA32_TSC_DEADLINE: u32 = 0x6e0;
/// The MSRs of Hyper-V. KVM lists them, but our guests are never shown Hyper-V, so they are not saved.
const HYPER_V_MSRS: std::ops::Range<u32> = 0x4000_0000..0x4000_0200;

/// The host's CPU, as far as a guest comes to rely on it. Its `Debug` form is part of the key of a template.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Processor {
    /// Two CPUID registers: the start of the vendor's name, and the signature (family, model and stepping).
    model: [u32; 2],
    /// The CPUID registers that hold feature bits, in the order of [`Self::of_host`].
    features: Vec<u32>,
}

impl Processor {
    /// Describes this host's CPU, with the features that KVM can give a guest.
    pub fn of_host(kvm: &Kvm) -> Result<Self, kvm_ioctls::Error> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        let leaf = |function, index| {
            let mut leaves = supported.as_slice().iter().copied();
            leaves
                .find(|leaf| (leaf.function, leaf.index) == (function, index))
                .unwrap_or_default()
        };
        let basic = leaf(LEAF_FEATURES, 0);
        let structured = leaf(LEAF_STRUCTURED_FEATURES, 0);
        let extended = leaf(LEAF_EXTENDED_FEATURES, 0);
        Ok(Self {
            model: [leaf(LEAF_VENDOR, 0).ebx, basic.eax],
            features: vec![
                basic.ecx,
                basic.edx,
                structured.ebx,
                structured.ecx,
                structured.edx,
                leaf(LEAF_STRUCTURED_FEATURES, 1).eax,
                leaf(LEAF_XSAVE, 0).eax,
                leaf(LEAF_XSAVE, 1).eax,
                extended.ecx,
                extended.edx,
            ],
        })
    }

    /// Returns whether a VM that was saved on `earlier` can run on this CPU: the model must be the same, and no feature
    /// may be missing. A newer host kernel may offer more features, which does no harm.
    pub fn can_replace(&self, earlier: &Self) -> bool {
        let mut pairs = self.features.iter().zip(&earlier.features);
        self.model == earlier.model && pairs.all(|(now, then)| then & !now == 0)
    }
}

/// The state of the VM as a whole: its interrupt controllers and its clock.
#[derive(Serialize, Deserialize)]
pub struct Chipset {
    /// The two PICs and the I/O APIC.
    controllers: Vec<kvm_irqchip>,
    /// The reading of kvmclock.
    nanoseconds: u64,
}

impl Chipset {
    /// Reads the state of a paused VM.
    pub fn save(vm: &VmFd) -> Result<Self, kvm_ioctls::Error> {
        let read = |chip_id| {
            let mut controller = kvm_irqchip {
                chip_id,
                ..Default::default()
            };
            vm.get_irqchip(&mut controller).map(|()| controller)
        };
        let chips = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        Ok(Self {
            controllers: chips.into_iter().map(read).collect::<Result<_, _>>()?,
            nanoseconds: vm.get_clock()?.clock,
        })
    }

    /// Writes the state to a new VM. The guest's monotonic clock continues from the saved reading, and init is told the
    /// time of day separately.
    pub fn restore(&self, vm: &VmFd) -> Result<(), kvm_ioctls::Error> {
        self.controllers
            .iter()
            .try_for_each(|controller| vm.set_irqchip(controller))?;
        vm.set_clock(&kvm_clock_data {
            clock: self.nanoseconds,
            ..Default::default()
        })
    }
}

/// The state of one vCPU. Each field is what the `KVM_GET_*` ioctl of that name returns.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    #[serde(rename = "activity")]
    mp_state: kvm_mp_state,
    #[serde(rename = "identity")]
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
    #[serde(rename = "general")]
    regs: kvm_regs,
    #[serde(rename = "special")]
    sregs: kvm_sregs,
    #[serde(rename = "extended")]
    xsave: kvm_xsave,
    #[serde(rename = "extended_control")]
    xcrs: kvm_xcrs,
    #[serde(rename = "debug")]
    debug_regs: kvm_debugregs,
    #[serde(rename = "local_apic")]
    lapic: kvm_lapic_state,
    /// The index and the value of each MSR, in the order in which they must be written.
    #[serde(rename = "model_specific")]
    msrs: Vec<(u32, u64)>,
    #[serde(rename = "events")]
    vcpu_events: kvm_vcpu_events,
}

/// Converts pairs of index and value to the argument of `KVM_GET_MSRS` and `KVM_SET_MSRS`.
fn msr_list(registers: impl IntoIterator<Item = (u32, u64)>) -> anyhow::Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    };
    Ok(Msrs::from_entries(
        &registers.into_iter().map(entry).collect::<Vec<_>>(),
    )?)
}

/// Reads those of the MSRs that this vCPU has. KVM stops at the first that it lacks, so the next batch starts after
/// that one.
fn read_msrs(vcpu: &VcpuFd, mut indices: &[u32]) -> anyhow::Result<Vec<(u32, u64)>> {
    let mut found = Vec::new();
    while !indices.is_empty() {
        let asked = indices.len().min(KVM_MAX_MSR_ENTRIES - 1);
        let mut batch = msr_list(indices[..asked].iter().map(|index| (*index, 0)))?;
        let count = vcpu.get_msrs(&mut batch)?;
        found.extend(
            batch.as_slice()[..count]
                .iter()
                .map(|entry| (entry.index, entry.data)),
        );
        indices = &indices[asked.min(count + 1)..];
    }
    Ok(found)
}

/// Returns a write of the TSC that is far from both zero and the saved value, to precede the write of that.
///
/// KVM takes a write that is within a second of the previous one as a wish to match it, and ignores the value. Before
/// Linux 6.7 a vCPU's creation counted as a write of zero, so the TSC of a guest that had run for less than a second,
/// as a template's has, went back.
fn distant_tsc(saved: &[(u32, u64)]) -> Option<(u32, u64)> {
    /// Several minutes, at any CPU's rate.
    const DISTANCE: u64 = 1 << 40;
    let (index, tsc) = saved.iter().find(|(index, _)| *index == MSR_IA32_TSC)?;
    Some((*index, tsc.wrapping_add(DISTANCE)))
}

impl VcpuState {
    /// Reads the state of a paused vCPU. The order matters: `KVM_GET_MP_STATE` takes in pending INIT and SIPI signals,
    /// so it comes first, and any read may change the events, so they come last.
    pub fn save(kvm: &Kvm, vcpu: &VcpuFd) -> anyhow::Result<Self> {
        let mut indices = kvm.get_msr_index_list()?.as_slice().to_vec();
        indices.retain(|index| !HYPER_V_MSRS.contains(index));
        // The deadline goes last, because it means something only once the TSC has been restored.
        indices.sort_by_key(|index| *index == MSR_IA32_TSC_DEADLINE);
        let mut state = Self {
            mp_state: vcpu.get_mp_state()?,
            cpuid: vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?.as_slice().to_vec(),
            tsc_khz: vcpu.get_tsc_khz()?,
            regs: vcpu.get_regs()?,
            sregs: vcpu.get_sregs()?,
            xsave: vcpu.get_xsave()?,
            xcrs: vcpu.get_xcrs()?,
            debug_regs: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs: read_msrs(vcpu, &indices)?,
            vcpu_events: vcpu.get_vcpu_events()?,
        };
        // The deadline of a timer that has just expired reads as zero, while its interrupt is not yet in the APIC. A deadline
        // of now makes it fire again after the restore.
        let now = state
            .msrs
            .iter()
            .find(|(index, _)| *index == MSR_IA32_TSC)
            .map(|(_, now)| *now);
        if let (Some((MSR_IA32_TSC_DEADLINE, deadline @ 0)), Some(now)) =
            (state.msrs.last_mut(), now)
        {
            *deadline = now;
        }
        Ok(state)
    }

    /// Gives a new vCPU its CPUID, which has to precede all else.
    pub fn restore_cpuid(&self, vcpu: &VcpuFd) -> anyhow::Result<()> {
        Ok(vcpu.set_cpuid2(&CpuId::from_entries(&self.cpuid)?)?)
    }

    /// Writes the rest of the state to the new vCPU with this `index`, after those before it. The order matters: `sregs` has the APIC's base address, the APIC's timer mode
    /// decides whether a TSC deadline is accepted, and the events come last.
    pub fn restore(&self, vcpu: &VcpuFd, index: usize) -> anyhow::Result<()> {
        if vcpu.get_tsc_khz()? != self.tsc_khz {
            vcpu.set_tsc_khz(self.tsc_khz)
                .context("keep the rate of the time stamp counter")?;
        }
        vcpu.set_mp_state(self.mp_state)?;
        vcpu.set_regs(&self.regs)?;
        vcpu.set_sregs(&self.sregs)?;
        // SAFETY: KVM reads more than this structure only for a process that has asked for dynamic features.
        unsafe { vcpu.set_xsave(&self.xsave) }?;
        vcpu.set_xcrs(&self.xcrs)?;
        vcpu.set_debug_regs(&self.debug_regs)?;
        vcpu.set_lapic(&self.lapic)?;
        if index == 0 {
            vcpu.set_msrs(&msr_list(distant_tsc(&self.msrs))?)?;
        }
        self.restore_msrs(vcpu)?;
        Ok(vcpu.set_vcpu_events(&self.vcpu_events)?)
    }

    /// Writes the MSRs that differ from a new vCPU's. That skips those which can be read but not written, since the
    /// guest cannot have changed them.
    fn restore_msrs(&self, vcpu: &VcpuFd) -> anyhow::Result<()> {
        let indices: Vec<_> = self.msrs.iter().map(|(index, _)| *index).collect();
        let fresh = read_msrs(vcpu, &indices)?;
        let changed = msr_list(
            self.msrs
                .iter()
                .copied()
                .filter(|saved| !fresh.contains(saved)),
        )?;
        // KVM stops at the first that it refuses.
        let written = vcpu.set_msrs(&changed)?;
        match changed.as_slice().get(written) {
            Some(refused) => bail!("KVM refuses model-specific register {:#x}", refused.index),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_write_of_a_young_guests_tsc_is_within_a_second_of_the_one_before() {
        const SECOND_AT_6_GHZ: u64 = 6_000_000_000;
        let saved = 400_000_000;
        let (index, first) = distant_tsc(&[(0x1b, 1), (MSR_IA32_TSC, saved)]).unwrap();
        assert_eq!(index, MSR_IA32_TSC);
        assert!(first > SECOND_AT_6_GHZ && first.abs_diff(saved) > SECOND_AT_6_GHZ);
    }

    #[test]
    fn a_processor_replaces_only_its_own_model_with_no_feature_lost() {
        let processor = |model, features| Processor {
            model: [1, model],
            features: vec![0b1, features],
        };
        assert!(processor(7, 0b11).can_replace(&processor(7, 0b11)));
        assert!(processor(7, 0b11).can_replace(&processor(7, 0b01)));
        assert!(!processor(7, 0b01).can_replace(&processor(7, 0b11)));
        assert!(!processor(8, 0b11).can_replace(&processor(7, 0b11)));
    }
}

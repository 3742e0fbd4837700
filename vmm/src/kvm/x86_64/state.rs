//! What KVM holds of a machine, taken out for a snapshot and put back.

use anyhow::{Context, bail};
use kvm_bindings::{
    CpuId, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_MAX_CPUID_ENTRIES, KVM_MAX_MSR_ENTRIES, Msrs, kvm_clock_data, kvm_cpuid_entry2,
    kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

const TIME_STAMP_COUNTER: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
/// KVM lists these, though our guests are never shown Hyper-V.
const HYPER_V: std::ops::Range<u32> = 0x4000_0000..0x4000_0200;

/// The host's CPU, as far as a guest comes to rely on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Processor {
    /// The vendor, and then the family, model and stepping.
    model: [u32; 2],
    features: Vec<u32>,
}

impl Processor {
    pub fn of_host(kvm: &Kvm) -> Result<Self, kvm_ioctls::Error> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        let leaf = |function, index| {
            let mut leaves = supported.as_slice().iter().copied();
            leaves
                .find(|leaf| (leaf.function, leaf.index) == (function, index))
                .unwrap_or_default()
        };
        let (basic, structured, extended) = (leaf(1, 0), leaf(7, 0), leaf(0x8000_0001, 0));
        Ok(Self {
            model: [leaf(0, 0).ebx, basic.eax],
            features: vec![
                basic.ecx,
                basic.edx,
                structured.ebx,
                structured.ecx,
                structured.edx,
                leaf(7, 1).eax,
                leaf(0xd, 0).eax,
                leaf(0xd, 1).eax,
                extended.ecx,
                extended.edx,
            ],
        })
    }

    /// A newer host kernel may offer more features, which does no harm.
    pub fn can_replace(&self, earlier: &Self) -> bool {
        let mut pairs = self.features.iter().zip(&earlier.features);
        self.model == earlier.model && pairs.all(|(now, then)| then & !now == 0)
    }
}

/// The interrupt controllers and the clock.
#[derive(Serialize, Deserialize)]
pub struct Chipset {
    controllers: Vec<kvm_irqchip>,
    nanoseconds: u64,
}

impl Chipset {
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

    /// The monotonic clock goes on from where it was. Init is told the time of day.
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

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    activity: kvm_mp_state,
    identity: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
    general: kvm_regs,
    special: kvm_sregs,
    extended: kvm_xsave,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    local_apic: kvm_lapic_state,
    model_specific: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

fn entries(registers: impl IntoIterator<Item = (u32, u64)>) -> anyhow::Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry {
        index,
        data,
        reserved: 0,
    };
    Ok(Msrs::from_entries(
        &registers.into_iter().map(entry).collect::<Vec<_>>(),
    )?)
}

/// Those of the registers that this vCPU has. KVM stops at the first that it lacks.
fn read_registers(vcpu: &VcpuFd, mut indices: &[u32]) -> anyhow::Result<Vec<(u32, u64)>> {
    let mut found = Vec::new();
    while !indices.is_empty() {
        let asked = indices.len().min(KVM_MAX_MSR_ENTRIES - 1);
        let mut batch = entries(indices[..asked].iter().map(|index| (*index, 0)))?;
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

impl VcpuState {
    /// The order matters: reading the activity takes in pending start-up signals, and any read may change the events.
    pub fn save(kvm: &Kvm, vcpu: &VcpuFd) -> anyhow::Result<Self> {
        let mut indices = kvm.get_msr_index_list()?.as_slice().to_vec();
        indices.retain(|index| !HYPER_V.contains(index));
        // A deadline means something only once the counter is right.
        indices.sort_by_key(|index| *index == TSC_DEADLINE);
        let mut state = Self {
            activity: vcpu.get_mp_state()?,
            identity: vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?.as_slice().to_vec(),
            tsc_khz: vcpu.get_tsc_khz()?,
            general: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended: vcpu.get_xsave()?,
            extended_control: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            local_apic: vcpu.get_lapic()?,
            model_specific: read_registers(vcpu, &indices)?,
            events: vcpu.get_vcpu_events()?,
        };
        // A timer that has just expired reads as zero, while its interrupt is not yet in the APIC. It must fire again.
        let now = state
            .model_specific
            .iter()
            .find(|(index, _)| *index == TIME_STAMP_COUNTER)
            .map(|(_, now)| *now);
        if let (Some((TSC_DEADLINE, deadline @ 0)), Some(now)) =
            (state.model_specific.last_mut(), now)
        {
            *deadline = now;
        }
        Ok(state)
    }

    /// The special registers place the APIC, the APIC's mode decides on the deadline, and the events come last.
    pub fn restore(&self, vcpu: &VcpuFd) -> anyhow::Result<()> {
        vcpu.set_cpuid2(&CpuId::from_entries(&self.identity)?)?;
        if vcpu.get_tsc_khz()? != self.tsc_khz {
            vcpu.set_tsc_khz(self.tsc_khz)
                .context("keep the rate of the time stamp counter")?;
        }
        vcpu.set_mp_state(self.activity)?;
        vcpu.set_regs(&self.general)?;
        vcpu.set_sregs(&self.special)?;
        // SAFETY: KVM reads more than this structure only for a process that has asked for dynamic features.
        unsafe { vcpu.set_xsave(&self.extended) }?;
        vcpu.set_xcrs(&self.extended_control)?;
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_lapic(&self.local_apic)?;
        self.restore_model_specific(vcpu)?;
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }

    /// Some can be read but not written. The guest cannot have changed those, so only what differs is written.
    fn restore_model_specific(&self, vcpu: &VcpuFd) -> anyhow::Result<()> {
        let indices: Vec<_> = self
            .model_specific
            .iter()
            .map(|(index, _)| *index)
            .collect();
        let fresh = read_registers(vcpu, &indices)?;
        let changed = entries(
            self.model_specific
                .iter()
                .copied()
                .filter(|saved| !fresh.contains(saved)),
        )?;
        match changed.as_slice().get(vcpu.set_msrs(&changed)?) {
            Some(refused) => bail!("KVM refuses model-specific register {:#x}", refused.index),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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

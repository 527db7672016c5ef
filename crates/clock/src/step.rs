//! Executes one instruction where it is: for what cannot be translated, the processor knows best.

use crate::{Clock, Event, Instruction, Reading, Until};
use anyhow::Result;
use iced_x86::{InstructionInfoFactory, Mnemonic};
use linux::tracee::{Registers, Stop, Tracee};

/// How many steps through generated code pass between two [`Event::Crawling`].
const CRAWL: u64 = 10_000;

impl Clock {
    pub(crate) fn step(&mut self, tracee: &mut Tracee, reading: &mut Reading, until: Until) -> Result<Option<Event>> {
        let address = tracee.registers.rip;
        let instruction = Instruction::next_of(tracee)?;
        let is_site = self.regions.is_site(&reading.regions, &instruction);
        if is_site && reading.count.sites >= until.site {
            return Ok(Some(Event::Reached));
        }
        if until.next_call && instruction.is_system_call() {
            return Ok(Some(Event::BeforeCall));
        }
        if let Some(defect) = reading.defect
            && defect.shape().is_seen_by(&instruction, &mut InstructionInfoFactory::new())
            && !defect.force(tracee)?
        {
            self.set_defect(reading, None);
        }
        match &mut self.shadow {
            // Code that can change is data too.
            Some(shadow) if self.regions.find(&reading.regions, address).is_none() => shadow.note_unknown(),
            Some(shadow) => shadow.note(&instruction, tracee.registers),
            None => {}
        }
        let event = execute(tracee, &instruction)?;
        let faulted = matches!(event, Some(Event::Stopped(Stop::Signal(_)))) && tracee.registers.rip == address;
        if !faulted {
            reading.count.instructions += 1;
            reading.count.sites += u64::from(is_site);
        }
        if event.is_some() {
            return Ok(event);
        }
        if instruction.is_system_call() {
            // The filter only traces changes of mappings that are made from the cache.
            self.remap(tracee, reading, 0..0, true)?;
        }
        if self.regions.find(&reading.regions, address).is_none() {
            reading.generated += 1;
            return Ok(reading.generated.is_multiple_of(CRAWL).then_some(Event::Crawling));
        }
        Ok(None)
    }
}

/// Steps, and removes the traces that stepping leaves.
fn execute(tracee: &mut Tracee, instruction: &Instruction) -> Result<Option<Event>> {
    let Registers { rip, flags, .. } = tracee.registers;
    let traps_itself = flags & Registers::TRAP_FLAG != 0 || instruction.0.mnemonic() == Mnemonic::Int1;
    if let Some(query) = instruction.query() {
        return Ok(Some(Event::Query(query)));
    }
    if traps_itself {
        return Ok(Some(Event::Stopped(tracee.resume()?)));
    }
    let mut stop = tracee.step()?;
    while stop.is_none() && instruction.repeats() && tracee.registers.rip == rip {
        stop = tracee.step()?;
    }
    if instruction.is_system_call() && tracee.registers.rip == instruction.end() {
        tracee.registers.r11 &= !Registers::TRAP_FLAG;
    }
    if stop.is_none() && matches!(instruction.0.mnemonic(), Mnemonic::Pushfq | Mnemonic::Pushf) {
        let (address, mut high) = (tracee.registers.rsp + 1, [0]);
        tracee.read(address, &mut high)?;
        tracee.write(address, &[high[0] & !1])?;
    }
    Ok(stop.map(Event::Stopped).or((instruction.0.mnemonic() == Mnemonic::Xgetbv).then_some(Event::RegisterSets)))
}

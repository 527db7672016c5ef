//! Takes from a program that has just been loaded all that would differ from run to run.

use super::Run;
use crate::kernel::{Journal, Kernel, Level};
use crate::objects;
use anyhow::Result;
use clock::Clock;
use linux::maps;
use linux::privileges::ARCH_SET_CPUID;
use linux::tracee::Tracee;

impl Run {
    pub(super) fn prepare_image(&mut self, clock: &mut Clock) -> Result<()> {
        (self.stack_base, self.images) = (self.tracee.registers.rsp, self.images + 1);
        steady_image(&mut self.tracee, &mut self.kernel, self.journal.as_mut())?;
        if self.is_native {
            self.go_native()?;
        }
        clock.attach(&mut self.tracee, &mut self.reading)
    }

    /// Has `cpuid` and `rdtsc` raise a signal, now that the clock no longer catches them. That makes each stop several
    /// times dearer in a virtual machine, so it is not done any sooner.
    pub(super) fn go_native(&mut self) -> Result<()> {
        self.is_native = true;
        self.tracee.must_call(libc::SYS_prctl, &[libc::PR_SET_TSC as u64, libc::PR_TSC_SIGSEGV as u64])?;
        // Some processors cannot.
        self.tracee.call(libc::SYS_arch_prctl, &[ARCH_SET_CPUID, 0]).map(drop)
    }
}

/// Removes the vDSO, by which the program could read the real time, and fixes the random bytes that it starts with.
pub fn steady_image(tracee: &mut Tracee, kernel: &mut Kernel, mut journal: Option<&mut Journal>) -> Result<()> {
    tracee.install_gadget()?;
    for mapping in maps::of(tracee.pid())? {
        if ["[vdso]", "[vvar]", "[vvar_vclock]"].iter().any(|label| mapping.is_named(label)) {
            tracee.call(libc::SYS_munmap, &[mapping.range.start, mapping.size()])?;
        } else if let Some(journal) = journal.as_mut().filter(|_| mapping.executable) {
            journal.objects.extend(objects::file_of(&mapping));
        }
    }
    let [count] = tracee.read_words(tracee.registers.rsp)?;
    let mut address = tracee.registers.rsp + 8 * (count + 2);
    while tracee.read_words(address)? != [0] {
        address += 8;
    }
    for entry in (address + 8..).step_by(16) {
        match tracee.read_words(entry)? {
            [libc::AT_NULL, _] => break,
            [libc::AT_SYSINFO_EHDR, _] => tracee.write_words(entry, &[libc::AT_IGNORE, 0])?,
            [libc::AT_RANDOM, bytes] => tracee.write(bytes, &kernel.random_bytes(16))?,
            [kind, _] => {
                kernel
                    .level()
                    .and(Level::auxiliary(kind))
                    .map(|value| tracee.write_words(entry + 8, &[value]))
                    .transpose()?;
            }
        }
    }
    Ok(())
}

//! Takes from a program that has just been loaded all that would differ from run to run.

use super::ExactRun;
use crate::kernel::{CpuLevel, GoldenAccessLog, VirtualKernel};
use crate::objects;
use anyhow::Result;
use linux::maps;
use linux::privileges::ARCH_SET_CPUID;
use linux::tracee::Tracee;
use translator::Translator;

impl ExactRun {
    pub(super) fn prepare_image(&mut self, translator: &mut Translator) -> Result<()> {
        (self.stack_base, self.exec_count) = (self.tracee.registers.rsp, self.exec_count + 1);
        make_image_deterministic(&mut self.tracee, &mut self.kernel, self.access_log.as_mut())?;
        if self.is_native {
            self.switch_to_native()?;
        }
        translator.attach(&mut self.tracee, &mut self.translator_state)
    }

    /// Has `cpuid` and `rdtsc` raise a signal, now that the clock no longer catches them. That makes each stop several
    /// times dearer in a virtual machine, so it is not done any sooner.
    pub(super) fn switch_to_native(&mut self) -> Result<()> {
        self.is_native = true;
        self.tracee.checked_syscall(libc::SYS_prctl, &[libc::PR_SET_TSC as u64, libc::PR_TSC_SIGSEGV as u64])?;
        // Some processors cannot.
        self.tracee.syscall(libc::SYS_arch_prctl, &[ARCH_SET_CPUID, 0]).map(drop)
    }
}

/// Removes the vDSO, by which the program could read the real time, and fixes the random bytes that it starts with.
pub fn make_image_deterministic(
    tracee: &mut Tracee,
    kernel: &mut VirtualKernel,
    mut access_log: Option<&mut GoldenAccessLog>,
) -> Result<()> {
    tracee.install_gadget()?;
    for mapping in maps::read(tracee.pid())? {
        if ["[vdso]", "[vvar]", "[vvar_vclock]"].iter().any(|label| mapping.is_named(label)) {
            tracee.syscall(libc::SYS_munmap, &[mapping.range.start, mapping.size()])?;
        } else if let Some(access_log) = access_log.as_mut().filter(|_| mapping.executable) {
            access_log.objects.extend(objects::mapped_file(&mapping));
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
                    .cpu_level()
                    .and(CpuLevel::auxv_value(kind))
                    .map(|value| tracee.write_words(entry + 8, &[value]))
                    .transpose()?;
            }
        }
    }
    Ok(())
}

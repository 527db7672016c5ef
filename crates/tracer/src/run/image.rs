//! Removes from a program that has just been loaded everything that would differ from run to run.

use super::ExactModeRun;
use crate::kernel::{GoldenSandboxAccessLog, VirtualKernel};
use crate::objects;
use crate::x86_64::{self, CpuLevel};
use anyhow::Result;
use linux::maps;
use linux::tracee::Tracee;
use translator::Translator;

impl ExactModeRun {
    /// Prepares a program that has just been loaded, and attaches the translator to it.
    pub(super) fn prepare_image(&mut self, translator: &mut Translator) -> Result<()> {
        self.stack_base = self.tracee.registers.stack_pointer();
        self.exec_count += 1;
        make_image_deterministic(&mut self.tracee, &mut self.kernel, self.access_log.as_mut())?;
        if self.is_native {
            self.switch_to_native()?;
        }
        translator.attach(&mut self.tracee, &mut self.translator_state)
    }

    /// Makes `cpuid` and `rdtsc` raise a signal, since the translator will not be there to catch them. That makes every
    /// stop several times slower in a virtual machine, so it is done only for native execution.
    pub(super) fn switch_to_native(&mut self) -> Result<()> {
        self.is_native = true;
        x86_64::trap_emulated_instructions(&mut self.tracee)
    }
}

/// Removes the vDSO, through which the program could read the real time, and fixes the random bytes and the processor
/// features in its auxiliary vector.
pub fn make_image_deterministic(
    tracee: &mut Tracee,
    kernel: &mut VirtualKernel,
    mut access_log: Option<&mut GoldenSandboxAccessLog>,
) -> Result<()> {
    tracee.install_gadget()?;
    for mapping in maps::read(tracee.pid())? {
        if ["[vdso]", "[vvar]", "[vvar_vclock]"].iter().any(|label| mapping.is_named(label)) {
            tracee.syscall(libc::SYS_munmap, &[mapping.range.start, mapping.size()])?;
        } else if let Some(access_log) = access_log.as_mut().filter(|_| mapping.executable) {
            access_log.objects.extend(objects::mapped_file(&mapping));
        }
    }
    // The stack holds `argc`, the arguments, a null, the environment, another null, and then the auxiliary vector.
    let stack = tracee.registers.stack_pointer();
    let [argument_count] = tracee.read_words(stack)?;
    let mut address = stack + 8 * (argument_count + 2);
    while tracee.read_words(address)? != [0] {
        address += 8;
    }
    for entry in (address + 8..).step_by(16) {
        match tracee.read_words(entry)? {
            [libc::AT_NULL, _] => break,
            [libc::AT_SYSINFO_EHDR, _] => tracee.write_words(entry, &[libc::AT_IGNORE, 0])?,
            [libc::AT_RANDOM, bytes] => tracee.write(bytes, &kernel.random.next_bytes(16))?,
            [kind, _] => {
                if let Some(value) = kernel.cpu_level().and(CpuLevel::auxv_value(kind)) {
                    tracee.write_words(entry + 8, &[value])?;
                }
            }
        }
    }
    Ok(())
}

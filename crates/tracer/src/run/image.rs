//! Removes from a program that has just been loaded everything that would differ from run to run.

use super::ExactModeRun;
use crate::kernel::{GoldenSandboxAccessLog, VirtualKernel};
use crate::objects;
use crate::x86_64::CpuLevel;
use anyhow::Result;
use linux::maps;
use linux::tracee::Tracee;
use translator::Translator;

impl ExactModeRun {
    /// Prepares a program that has just been loaded, and attaches the translator to it.
    pub(super) fn prepare_image(&mut self, translator: &mut Translator) -> Result<()> {
        self.pass_code_to_vfork_parent();
        // A thread that loads a program takes over the id of its process.
        let former_id = self.kernel.tasks.current_thread_id();
        self.kernel.tasks.load_image(self.tracee.registers.stack_pointer());
        if self.trigger_thread == Some(former_id) {
            self.trigger_thread = Some(self.kernel.tasks.current_thread_id());
        }
        self.forget_ended_threads();
        self.setup.traps_instructions = false;
        make_image_deterministic(&mut self.tracee, &mut self.kernel, self.access_log.as_mut())?;
        if self.is_native {
            return translator.map_into(&mut self.tracee, &mut self.translator_state);
        }
        // A program that only replaces itself with another, as `env` does, is not the one that the user means.
        if self.kernel.tasks.processes_created() == 1 {
            translator.clear_coverage();
        }
        translator.attach(&mut self.tracee, &mut self.translator_state)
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

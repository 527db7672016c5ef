//! The `mutate` model: emulates a programming mistake in an instruction that the golden run executes. The mutation is
//! in place from the instruction's first execution on.

use super::{
    EnumeratedFaultModel, EnumeratedModelFaults, EnumeratedProgramFault, FaultDescriptionColumns, FaultHitLocation,
    FaultModelContext, FaultTargetThread, LoadedObjectPaths, PlannedProgramFault, ProgramFaultAction, scope,
};
use crate::actions::mutant::CodeMutant;
use anyhow::Result;
use tracer::objects;
use tracer::run::{ExactModeRun, ProgramTermination};
use translator::{CoveredInstruction, CoveredMapping, DecodedX86Instruction, Translator};

/// The model that emulates software bugs by mutating machine instructions.
pub struct MutationFaultModel(pub FaultModelContext);

impl MutationFaultModel {
    /// Returns the executed instructions of a mapping that may be mutated: those that `--in` names, or by default the
    /// user's own code in an executable, as far as debug information and symbols identify it.
    fn visits_in_scope<'a>(
        &self,
        CoveredMapping { mapping, is_executable_file, coverage }: &'a CoveredMapping,
    ) -> Vec<(&'a u64, &'a CoveredInstruction)> {
        let mut visits: Vec<_> = coverage.executed.range(mapping.range.clone()).collect();
        if !self.0.spec.scope.is_empty() {
            let ranges = scope::scope_ranges(&self.0, mapping);
            visits.retain(|(address, _)| ranges.iter().any(|range| range.contains(address)));
            return visits;
        }
        let Some((elf, shift)) = self.0.objects.loaded_at(mapping).filter(|_| *is_executable_file) else {
            return Vec::new();
        };
        let has_user_source_line = |address: u64| {
            elf.source_lines(address.wrapping_sub(shift)).first().is_some_and(|line| !stacks::is_runtime_source(line))
        };
        let has_function = |name| objects::functions_named(&elf, name).next().is_some();
        if visits.iter().any(|(address, _)| has_user_source_line(**address)) {
            visits.retain(|(address, _)| has_user_source_line(**address));
        } else if has_function("_start") && has_function("main") {
            // Apart from `_start`, the startup code that the compiler adds has symbols without a size, which cover no
            // address.
            let symbol = |address: u64| elf.symbol_at(address.wrapping_sub(shift));
            visits.retain(|(address, _)| symbol(**address).is_some_and(|symbol| symbol.raw_name != "_start"));
        }
        visits
    }

    /// Leaves out the stripped executables, such as the shell, if a run with several has one that has its symbols.
    fn prefer_own_executables(&self, covered: &mut Vec<CoveredMapping>) {
        let has_symbols = |covered: &CoveredMapping| {
            let elf = self.0.objects.loaded_at(&covered.mapping).filter(|_| covered.is_executable_file);
            elf.is_some_and(|(elf, _)| {
                objects::functions_named(&elf, "_start").chain(objects::functions_named(&elf, "main")).count() > 1
            })
        };
        if self.0.spec.scope.is_empty() && covered.iter().any(has_symbols) {
            covered.retain(has_symbols);
        }
    }
}

impl EnumeratedFaultModel for MutationFaultModel {
    fn details(&self, _: &PlannedProgramFault, target: &FaultTargetThread) -> Result<FaultHitLocation> {
        let opcode = DecodedX86Instruction::decode_next(target.tracee)?.opcode();
        Ok(FaultHitLocation { opcode: Some(opcode), ..FaultHitLocation::default() })
    }

    fn list_faults(
        &self,
        run: &mut ExactModeRun,
        translator: &mut Translator,
        _: &LoadedObjectPaths,
    ) -> Result<(EnumeratedModelFaults, ProgramTermination)> {
        translator.record_coverage();
        let termination = run.finish_translated(translator, u64::MAX)?;
        let mut all_covered = translator.take_coverage();
        self.prefer_own_executables(&mut all_covered);
        let mut faults = Vec::new();
        for covered in &all_covered {
            for (&address, visit) in self.visits_in_scope(covered) {
                faults.extend(covered.coverage.mutations(visit).into_iter().map(|mutation| {
                    let label = FaultDescriptionColumns {
                        fault: format!("{}: `{}` {}", mutation.kind, visit.instruction, mutation.change),
                        kind: Some(mutation.kind.into()),
                        odc: Some(mutation.odc_type.into()),
                        ..FaultDescriptionColumns::default()
                    };
                    EnumeratedProgramFault {
                        moment: visit.first_executed_at,
                        fault: PlannedProgramFault {
                            label,
                            action: ProgramFaultAction::Mutant(CodeMutant { address, bytes: mutation.bytes }),
                        },
                    }
                }));
            }
        }
        faults.sort_by_key(|fault| fault.moment);
        Ok((EnumeratedModelFaults { faults, ..EnumeratedModelFaults::default() }, termination))
    }
}

//! The `param` model: one parameter of a system call gets a flipped bit, or a value that is invalid for its type.

use super::{ObservedSyscall, ProgramSyscallFault, SyscallFaultModel};
use crate::actions::syscall_fault::SyscallFaultAction;
use crate::system_calls::signatures::SyscallParameterType;
use crate::{FaultDescriptionColumns, PlannedProgramFault, ProgramFaultAction};

/// The model that corrupts the parameters of system calls.
pub struct SyscallParameterModel;

/// An address in the first page, where nothing is ever mapped.
const UNMAPPED_ADDRESS: u64 = 0x10;

/// Returns the effects that give the parameter at `index` an invalid value, each with a description of the value.
fn invalid_values(kind: SyscallParameterType, index: usize) -> Vec<(SyscallFaultAction, &'static str)> {
    let values: &[(u64, &str)] = match kind {
        SyscallParameterType::Descriptor => {
            &[(u64::MAX, "-1"), (1000, "a closed descriptor"), (i32::MAX as u64, "INT_MAX")]
        }
        SyscallParameterType::Path | SyscallParameterType::Pointer => {
            &[(0, "NULL"), (UNMAPPED_ADDRESS, "an unmapped address"), (u64::MAX, "a kernel address")]
        }
        SyscallParameterType::Size => {
            &[(0, "0"), (u64::MAX, "-1"), (i64::MAX as u64, "LONG_MAX"), (i64::MIN as u64, "LONG_MIN")]
        }
        SyscallParameterType::Int => {
            &[(0, "0"), (u64::MAX, "-1"), (i32::MAX as u64, "INT_MAX"), (i32::MIN as u64, "INT_MIN")]
        }
    };
    let texts = [
        (SyscallFaultAction::Text(index, 0), "an empty path"),
        (SyscallFaultAction::Text(index, 2 * libc::PATH_MAX as usize), "too long a path"),
    ];
    let numbers = values.iter().map(|&(value, name)| (SyscallFaultAction::Set(index, value), name));
    numbers.chain(texts.into_iter().filter(|_| kind == SyscallParameterType::Path)).collect()
}

impl SyscallFaultModel for SyscallParameterModel {
    fn faults(&self, call: &ObservedSyscall) -> Vec<PlannedProgramFault> {
        let mut planned_faults = Vec::new();
        for (index, name, kind) in call.request.signature.parameters() {
            let width =
                if matches!(kind, SyscallParameterType::Descriptor | SyscallParameterType::Int) { 32 } else { 64 };
            let mut add = |effect, kind: &str, change: String| {
                let label = FaultDescriptionColumns {
                    fault: format!("{} {name} {change}", call.describe()),
                    kind: Some(kind.into()),
                    ..FaultDescriptionColumns::default()
                };
                planned_faults.push(PlannedProgramFault {
                    label,
                    action: ProgramFaultAction::SystemCall(ProgramSyscallFault::new(&call.request, effect, false)),
                });
            };
            for bit in 0..width {
                add(SyscallFaultAction::Flip(index, bit), "bit flip", format!("bit {bit}"));
            }
            // A value that equals the original in the bits which the kernel reads would be no fault.
            let is_new = |value: u64| (value ^ call.request.arguments[index]) << (64 - width) != 0;
            for (effect, value) in invalid_values(kind, index) {
                if !matches!(effect, SyscallFaultAction::Set(_, value) if !is_new(value)) {
                    add(effect, "invalid value", format!("is {value}"));
                }
            }
        }
        planned_faults
    }
}

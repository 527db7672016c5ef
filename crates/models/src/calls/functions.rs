//! The `call` model: a function skips its body and returns a given value or error. By default, the model faults the
//! functions that allocate memory.

use super::combinations::CallMoments;
use super::libc_failures::{ALLOCATORS, LibcFailure, StreamParameter};
use super::sampling::{CallSampleKey, PerSiteCallSampler};
use crate::actions::function_fault::{FunctionReturnFault, InjectedReturnValue, StreamLocation};
use crate::call_options::{path_globs, persistence_modes};
use crate::sweep::SweepPriority;
use crate::system_calls::failures::SyscallFailureKind;
use crate::system_calls::signatures::families_named;
use crate::{
    CliOptionError, EnumeratedFaultModel, EnumeratedModelFaults, EnumeratedProgramFault, FaultDescriptionColumns,
    FaultModelContext, FaultModelName, LoadedObjectPaths, PlannedProgramFault, ProgramCampaignSpec, ProgramFaultAction,
    scope,
};
use anyhow::{Context, Result, ensure};
use libc::AT_FDCWD;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use stacks::{CallFileOrigin, RecordedCall, StackFrame, StackReader};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::rc::Rc;
use tracer::kernel::fd_path;
use tracer::objects;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramTermination};
use translator::{FaultSiteFilter, Translator, TranslatorStopCondition};

/// Parses a return value: an integer, `NULL`, a Boolean, an error name such as `-ENOMEM`, or a floating-point number.
fn parse_value(text: &str) -> Option<InjectedReturnValue> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let errno =
        (1..=libc::EHWPOISON).find(|&errno| SyscallFailureKind::Error(errno).to_string() == digits).map(u64::try_from);
    let whole = match digits.to_lowercase().as_str() {
        "null" | "false" => Some(0),
        "true" => Some(1),
        other => other.strip_prefix("0x").map_or(other.parse(), |hex| u64::from_str_radix(hex, 16)).ok(),
    };
    let integer = whole
        .or(errno.and_then(Result::ok))
        .map(|number| InjectedReturnValue::Integer((number as i64).wrapping_mul(sign)));
    integer.or(text.parse::<f64>().ok().map(|real| InjectedReturnValue::Real(real.to_bits())))
}

/// Parses the values that `--returns` gives.
pub fn parse_return_values(spec: &ProgramCampaignSpec) -> Result<Vec<InjectedReturnValue>, CliOptionError> {
    let parse = |text: &String| {
        parse_value(text).ok_or_else(|| {
            CliOptionError::new("--returns", format!("{text} is not a value, such as -1, NULL, ENOMEM or 0.5"))
        })
    };
    spec.calls.returns.iter().map(parse).collect()
}

/// The model that makes calls of named functions fail.
pub struct FunctionFaultModel {
    context: FaultModelContext,
    names: Vec<String>,
    errors: Vec<i32>,
}

/// A call that the golden run made to one of the functions to be faulted.
struct ObservedFunctionCall {
    /// The index of the function in the model's `names`.
    function: usize,
    /// The number of instructions before the function's entry.
    moment: u64,
    address: u64,
    error_state: FunctionErrorState,
    path: Option<String>,
}

/// Where a function leaves word of a failure, besides its return value.
#[derive(Clone, Copy)]
struct FunctionErrorState {
    /// The address of `__errno_location`, if the program has that function.
    errno_function: Option<u64>,
    stream: Option<StreamLocation>,
}

impl FunctionErrorState {
    /// Returns the file of the stream that the function is given, in a tracee that is about to enter it.
    fn stream_file(self, tracee: &Tracee) -> Option<PathBuf> {
        /// The offset of the descriptor in glibc's `FILE`.
        const STREAM_DESCRIPTOR: u64 = 112;
        let [descriptor] =
            tracee.read_words(self.stream?.address(tracee).ok()?.wrapping_add(STREAM_DESCRIPTOR)).ok()?;
        fd_path(tracee.pid(), i32::try_from(descriptor as u32).ok()?).ok()
    }
}

impl FunctionFaultModel {
    pub fn new(context: FaultModelContext) -> Result<Self> {
        let spec = &context.spec;
        let shares_names = spec.has_model(FaultModelName::Syscall) || spec.has_model(FaultModelName::Param);
        let given = spec.calls.names.iter().filter(|name| !shares_names || families_named(name).is_empty());
        let mut names: Vec<_> = given.cloned().collect();
        if names.is_empty() {
            names = ALLOCATORS.map(String::from).into();
        }
        let named = SyscallFailureKind::from_spec(spec)?;
        let errors: Vec<_> = named
            .iter()
            .filter_map(|failure| if let SyscallFailureKind::Error(errno) = *failure { Some(errno) } else { None })
            .collect();
        ensure!(shares_names || errors.len() == named.len(), "--errors: short and delay are for --model syscall");
        Ok(Self { context, names, errors })
    }

    fn faults(&self, call: &ObservedFunctionCall) -> Vec<EnumeratedProgramFault> {
        let spec = &self.context.spec;
        let name = &self.names[call.function];
        let (usual_value, usual_errno) = LibcFailure::of(name).map(|usual| (usual.value, usual.errno)).unzip();
        let texts = match (&spec.calls.returns[..], usual_value) {
            ([], Some(usual)) => vec![usual],
            // One of these means failure to nearly every function.
            ([], None) => vec!["-1", "0"],
            (given, _) => given.iter().map(String::as_str).collect(),
        };
        let errors = if self.errors.is_empty() {
            vec![usual_errno.flatten()]
        } else {
            self.errors.iter().copied().map(Some).collect()
        };
        let mut faults = Vec::new();
        for (text, value) in texts.into_iter().filter_map(|text| Some((text, parse_value(text)?))) {
            // Any count that `fread` or `fwrite` is made to return stands for a transfer that an error cut short.
            let is_failure = usual_value.is_some_and(|usual| usual == "0" || parse_value(usual) == Some(value));
            for errno in errors.iter().map(|errno| errno.zip(call.error_state.errno_function)) {
                for &is_persistent in persistence_modes(spec) {
                    let error = errno
                        .map(|(errno, _)| format!(" with {}", SyscallFailureKind::Error(errno)))
                        .unwrap_or_default();
                    let label = FaultDescriptionColumns {
                        fault: format!(
                            "{name} returns {text}{error}{}",
                            if is_persistent { " from then on" } else { "" }
                        ),
                        kind: Some(format!("{text}{error}")),
                        call: Some(name.clone()),
                        path: call.path.clone(),
                        ..FaultDescriptionColumns::default()
                    };
                    let action = ProgramFaultAction::Return(FunctionReturnFault {
                        address: call.address,
                        value,
                        errno,
                        stream: call.error_state.stream.filter(|_| is_failure),
                        lasts: is_persistent,
                    });
                    faults.push(EnumeratedProgramFault {
                        moment: call.moment,
                        fault: PlannedProgramFault { label, action },
                    });
                }
            }
        }
        faults
    }

    /// Describes a call of the function with this index in `names` to the sampler. `stream` is the file of the stream
    /// that it is given. Returns `None` if `--in` excludes the call.
    fn sample_key(
        &self,
        sampler: &mut PerSiteCallSampler<ObservedFunctionCall>,
        frames: &[StackFrame],
        program: Rc<str>,
        function: usize,
        stream: Option<PathBuf>,
    ) -> Option<CallSampleKey> {
        let mut stack = Some(sampler.stack(frames)).filter(|stack| stack.is_in_scope)?;
        // If the function that fails is the program's own, it is its caller that has to cope.
        if stack.symbolized.starts_in_own_code() {
            stack = sampler.stack(&frames[1..]);
        }
        let directory = self.context.spec.directory.path();
        let file = stream.as_deref().map(|path| path.strip_prefix(directory).unwrap_or(path).to_string_lossy().into());
        let origin = if file.is_some() { CallFileOrigin::Inherited } else { CallFileOrigin::Unopened };
        let call = RecordedCall {
            stack: stack.symbolized.id,
            program,
            name: self.names[function].as_str().into(),
            file,
            origin,
            is_read_only: false,
        };
        let priority = SweepPriority::of_call(&stack.symbolized, stream.as_deref(), false, directory);
        Some(CallSampleKey::new(&stack, call, priority, ()))
    }

    /// Looks up where the function with this index in `names` reports its failures.
    fn find_error_state(&self, tracee: &Tracee, function: Option<usize>) -> Result<FunctionErrorState> {
        let loaded = self.context.objects.all_loaded(&linux::maps::read(tracee.pid())?);
        // The executable comes first. If it has a copy of a library's variable, the library uses that copy too.
        let address_of = |name: &str| {
            loaded.iter().find_map(|(elf, shift)| {
                let symbol = elf.symbols.iter().find(|symbol| symbol.raw_name == name)?;
                Some(symbol.range.start.wrapping_add(*shift))
            })
        };
        // A program may have a function of its own with such a name, whose argument is then no stream.
        let stream = function.and_then(|function| LibcFailure::of(&self.names[function])?.stream);
        let is_in_libc = loaded.iter().any(|(elf, shift)| {
            let address = tracee.registers.rip.wrapping_sub(*shift);
            elf.segments.iter().any(|segment| segment.range.contains(&address))
                && elf.symbols.iter().any(|symbol| ["__uflow", "__overflow", "__towrite"].contains(&&*symbol.raw_name))
        });
        let stream = stream.filter(|_| is_in_libc).and_then(|stream| match stream {
            StreamParameter::Argument(index) => Some(StreamLocation::Argument(index)),
            StreamParameter::Variable(name) => address_of(name).map(StreamLocation::Variable),
        });
        Ok(FunctionErrorState { errno_function: address_of("__errno_location"), stream })
    }
}

/// Returns the file that a function's first argument refers to, read as a path or else as a descriptor.
fn file_argument(tracee: &Tracee) -> Option<PathBuf> {
    let (pid, argument) = (tracee.pid(), tracee.registers.rdi);
    match tracee.read_string(argument) {
        Ok(path) => Some(fd_path(pid, AT_FDCWD).ok()?.join(OsString::from_vec(path)).components().collect()),
        Err(_) => fd_path(pid, i32::try_from(argument as u32).ok()?).ok(),
    }
}

impl EnumeratedFaultModel for FunctionFaultModel {
    fn sites(&self) -> FaultSiteFilter {
        let names = self.names.clone();
        scope::function_entry_sites(&self.context.objects, move |symbol| {
            names.iter().any(|name| objects::is_entry_point_named(symbol, name))
        })
    }

    fn list_faults(
        &self,
        run: &mut ExactModeRun,
        translator: &mut Translator,
        files: &LoadedObjectPaths,
    ) -> Result<(EnumeratedModelFaults, ProgramTermination)> {
        let FaultModelContext { spec, objects, .. } = &self.context;
        for name in self.names.iter().filter(|name| spec.calls.names.contains(name)) {
            scope::validate_function(name, files, objects, false).context("--calls")?;
        }
        let mut sampler = PerSiteCallSampler::new(&self.context);
        let paths = path_globs(spec)?;
        let mut moments = CallMoments::default();
        // A function keeps its address while its library is loaded, so what is found out about it is cached.
        let mut images = FxHashMap::default();
        for site in 0.. {
            if let ExactRunStopReason::Ended(termination) =
                run.advance(translator, TranslatorStopCondition::site(site))?
            {
                let listing = sampler.list_faults(|call| self.faults(call));
                let faults = moments.combine(&self.context, listing.faults);
                return Ok((EnumeratedModelFaults { calls: site, faults }, termination));
            }
            let (stack_reader, functions_by_address) = images
                .entry(run.calling_thread().image)
                .or_insert_with(|| (StackReader::new(objects), FxHashMap::default()));
            let address = run.tracee.registers.rip;
            moments.record(&self.context, address, run.instructions());
            let frames = stack_reader.read(&run.tracee)?;
            if !functions_by_address.contains_key(&address)
                && let Some(frame) = frames.first().and_then(StackFrame::native)
            {
                let function = self.names.iter().position(|name| objects.is_function_entry(frame, name));
                let error_state = self.find_error_state(&run.tracee, function)?;
                ensure!(
                    error_state.errno_function.is_some()
                        || self.errors.is_empty()
                        || spec.has_model(FaultModelName::Syscall),
                    "--errors: the program has no errno that can be found; give only --returns"
                );
                functions_by_address.insert(address, function.map(|function| (function, error_state)));
            }
            let is_loader_call = !spec.calls.loader
                && frames.iter().take(2).filter_map(StackFrame::native).any(|frame| frame.is_in_loader());
            let file =
                if paths.is_empty() { None } else { file_argument(&run.tracee).filter(|file| paths.matches(file)) };
            let matches_paths = paths.is_empty() || file.is_some();
            if !is_loader_call
                && matches_paths
                && let Some(&Some((function, error_state))) = functions_by_address.get(&address)
                && let Some(site) = self.sample_key(
                    &mut sampler,
                    &frames,
                    stack_reader.program_name(&run.tracee),
                    function,
                    error_state.stream_file(&run.tracee),
                )
            {
                let path = file.map(|file| paths.relative(&file).to_string_lossy().into_owned());
                sampler.add(
                    site,
                    ObservedFunctionCall { function, moment: run.instructions(), address, error_state, path },
                );
            }
        }
        unreachable!("a run ends before it has made 2⁶⁴ calls")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_written_as_programmers_write_them() {
        for (text, number) in
            [("NULL", 0), ("-1", -1), ("0x10", 16), ("true", 1), ("-ENOMEM", -12), ("18446744073709551615", -1)]
        {
            assert!(
                matches!(parse_value(text), Some(InjectedReturnValue::Integer(found)) if found == number),
                "{text}"
            );
        }
        assert!(matches!(parse_value("-0.5"), Some(InjectedReturnValue::Real(bits)) if f64::from_bits(bits) == -0.5));
        assert!(parse_value("nothing").is_none());
    }
}

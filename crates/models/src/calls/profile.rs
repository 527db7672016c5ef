//! Records the system calls of a golden run, from which the `syscall` and `param` models list their faults.

use super::combinations::CallMoments;
use super::file_origins::{OpenFileOrigins, PendingOpen, is_open_for_writing};
use super::python_script;
use super::sampling::{CallSampleKey, PerSiteCallSampler, SampledStack};
use super::static_startup;
use super::unsynced_writes::{UnsyncedDataChange, UnsyncedWrite, UnsyncedWriteTracker};
use crate::call_options::path_globs;
use crate::globs::PathGlobs;
use crate::sweep::SweepPriority;
use crate::system_calls::failures::TraceeSignalHandlerFlags;
use crate::system_calls::request::{DecodedSyscall, ERROR_RESULTS};
use crate::system_calls::signatures;
use crate::system_calls::signatures::{SyscallFamily, SyscallSignature};
use crate::{
    EnumeratedModelFaults, EnumeratedProgramFault, FaultModelContext, PlannedProgramFault, ProgramFaultAction,
};
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::Tracee;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stacks::{RecordedCall, StackReader};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tracer::hook::{CallingThread, InjectionHook};
use tracer::kernel::SyscallOverride;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramTermination};
use translator::{Translator, TranslatorStopCondition};

const SYSCALL_INSTRUCTION_SIZE: u64 = 2;

/// A system call that succeeded in the golden run, and so can be faulted.
pub struct ObservedSyscall {
    pub request: DecodedSyscall,
    pub result: i64,
    pub handlers: TraceeSignalHandlerFlags,
    /// For a call that syncs or closes a file, the write whose failure it could report.
    pub unflushed: Option<UnsyncedWrite>,
    /// The call's files, as the results name them.
    pub display_paths: Option<String>,
    moment: u64,
    match_key: u64,
}

/// A system call that is about to be made, with the identity by which timed mode recognises it in another run.
pub struct SyscallWithMatchKey {
    pub request: DecodedSyscall,
    /// A hash of the call's number, its files and the program that makes it.
    pub match_key: u64,
    /// The number of earlier calls in the run that have the same match key.
    pub earlier_matches: u64,
}

/// The asynchronous signals for which a process has handlers, as masks with one bit for each signal.
#[derive(Clone, Copy, Default)]
struct HandledSignals {
    any: u64,
    /// The signals whose handlers were installed without `SA_RESTART`.
    interrupting: u64,
}

/// The state that the profile keeps for one process between two calls of `execve`.
struct SyscallRecorderProcessState {
    stack_reader: StackReader,
    signals: HandledSignals,
}

/// A system call in progress, with the updates to make to the profile if it succeeds.
struct PendingSyscallProfileUpdate {
    /// The key of the call site and the call itself, if the options select the call for faults.
    candidate: Option<(CallSampleKey, ObservedSyscall)>,
    open: Option<PendingOpen>,
    change: Option<UnsyncedDataChange>,
}

/// A recorder of a run's system calls, which keeps a sample of the successful ones for each call site.
pub struct SyscallRecorder {
    context: FaultModelContext,
    families: Vec<SyscallFamily>,
    paths: PathGlobs,
    images: FxHashMap<u64, SyscallRecorderProcessState>,
    unsynced: UnsyncedWriteTracker,
    origins: OpenFileOrigins,
    pending: FxHashMap<Pid, PendingSyscallProfileUpdate>,
    /// The number of calls so far with each match key.
    counts: FxHashMap<u64, u64>,
    moments: CallMoments,
    sampler: PerSiteCallSampler<ObservedSyscall>,
    calls: u64,
}

impl SyscallRecorder {
    pub fn new(context: &FaultModelContext) -> Result<Self> {
        let names = &context.spec.calls.names;
        let families = match names.is_empty() {
            true => signatures::all().map(|call| call.family).collect(),
            false => names.iter().flat_map(|name| signatures::families_named(name)).collect(),
        };
        Ok(Self {
            context: context.clone(),
            families,
            paths: path_globs(&context.spec)?,
            images: FxHashMap::default(),
            unsynced: UnsyncedWriteTracker::default(),
            origins: OpenFileOrigins::default(),
            pending: FxHashMap::default(),
            counts: FxHashMap::default(),
            moments: CallMoments::default(),
            sampler: PerSiteCallSampler::new(context),
            calls: 0,
        })
    }

    fn tracks_writes(&self) -> bool {
        self.families.contains(&SyscallFamily::Close) || self.families.contains(&SyscallFamily::Sync)
    }

    fn traces(&self, call: &SyscallSignature) -> bool {
        // The call that opened a file gives the later calls on it their site.
        self.families.contains(&call.family)
            || call.family == SyscallFamily::Open
            || (self.tracks_writes() && UnsyncedWriteTracker::follows(call.family, call.number))
    }

    /// Returns the numbers of the system calls at which the profile needs the program to stop.
    pub fn traced_calls(&self) -> Vec<i64> {
        let needed = signatures::all().filter(|call| self.traces(call));
        needed.map(|call| call.number).chain([libc::SYS_rt_sigaction]).collect()
    }

    fn image(&mut self, caller: CallingThread) -> &mut SyscallRecorderProcessState {
        let signals =
            self.images.get(&caller.parent_image).map_or_else(HandledSignals::default, |parent| parent.signals);
        self.images.entry(caller.image).or_insert_with(|| SyscallRecorderProcessState {
            stack_reader: StackReader::new(&self.context.objects),
            signals,
        })
    }

    /// Replaces the temporary components of a path with as many `X`s, in timed mode. The C library derives such names
    /// from the real clock, so they differ between runs.
    fn normalize_path(&self, name: &Path) -> PathBuf {
        if !self.context.timed || !name.is_absolute() || name.starts_with("/proc") || name.exists() {
            return name.into();
        }
        let file_name = name.file_name().unwrap_or_default();
        let parent = name.parent().map(|parent| self.normalize_path(parent)).unwrap_or_default();
        if self.context.created_names.contains(file_name) {
            parent.join(file_name)
        } else {
            parent.join("X".repeat(file_name.len()))
        }
    }

    /// Decodes and counts the call that a thread is about to make. Returns `None` for a call that is not traced, and
    /// for a call by the dynamic loader unless `--loader` is given.
    pub fn identify(
        &mut self,
        tracee: &Tracee,
        caller: CallingThread,
        number: i64,
    ) -> Result<Option<SyscallWithMatchKey>> {
        let Some(signature) = SyscallSignature::from_number(number).filter(|call| self.traces(call)) else {
            return Ok(None);
        };
        let with_loader = self.context.spec.calls.loader;
        if !with_loader {
            // The calls that a sanitizer makes for itself are no more the program's than the loader's are.
            let location = self.image(caller).stack_reader.locate(tracee, tracee.registers.rip)?;
            if location.is_in_loader() || self.context.objects.is_in_sanitizer(&location) {
                return Ok(None);
            }
        }
        let number = signature.equivalent_numbers()[0];
        let request = DecodedSyscall::decode(tracee, signature);
        let names = request.paths.iter().map(PathBuf::as_path).chain([caller.program]);
        let match_key =
            FxBuildHasher.hash_one((number, names.map(|name| self.normalize_path(name)).collect::<Vec<_>>()));
        let earlier_matches = *self.counts.entry(match_key).and_modify(|count| *count += 1).or_insert(0);
        Ok(Some(SyscallWithMatchKey { request, match_key, earlier_matches }))
    }

    /// Records a call that a thread is entering. `instructions` is the count so far, or `None` in timed mode. Returns
    /// true if [`on_syscall_exit`](Self::on_syscall_exit) has to follow.
    pub fn on_syscall_entry(
        &mut self,
        tracee: &Tracee,
        caller: CallingThread,
        number: i64,
        instructions: Option<u64>,
    ) -> Result<bool> {
        self.calls += 1;
        if number == libc::SYS_rt_sigaction {
            self.image(caller).record_sigaction(tracee);
        }
        let Some(SyscallWithMatchKey { request, match_key, earlier_matches }) =
            self.identify(tracee, caller, number)?
        else {
            return Ok(false);
        };
        if let Some(instructions) = instructions {
            self.moments.record(&self.context, match_key, instructions);
        }
        let family = request.family();
        let (mut unflushed, mut change) = (None, None);
        if self.tracks_writes() && UnsyncedWriteTracker::follows(family, number) {
            unflushed = self.unsynced.reportable_write(&request, tracee, &self.context);
            change = UnsyncedWriteTracker::change_by(&request, tracee, &self.context);
        }
        let (mut candidate, mut open) = (None, None);
        let is_selected = self.families.contains(&family) && request.matches_paths(&self.paths);
        if is_selected || family == SyscallFamily::Open {
            let image = self.image(caller);
            let frames = image.stack_reader.read(tracee)?;
            let reads_python = image.stack_reader.reads_python_frames();
            let handlers = image.signals.able_to_interrupt(&request, tracee)?;
            let names = request.paths.iter().map(|name| self.paths.relative(name).to_string_lossy());
            let display_paths = Some(names.collect::<Vec<_>>().join(", ")).filter(|joined| !joined.is_empty());
            let stack = self.sampler.stack(&frames);
            open = PendingOpen::of(&request, caller.program, stack.symbolized.id);
            let is_loading = (reads_python && python_script::is_reading_script(&request, &stack.symbolized, tracee))
                || static_startup::is_allocating_for_startup(number, tracee, &self.context.objects)?;
            if is_selected && stack.is_in_scope && (!is_loading || self.context.spec.calls.loader) {
                let site = self.sample_key(&request, tracee, caller, &stack, unflushed.is_some());
                let moment = instructions.unwrap_or(earlier_matches);
                let observed =
                    ObservedSyscall { request, result: 0, handlers, unflushed, display_paths, moment, match_key };
                candidate = Some((site, observed));
            }
        }
        self.pending.insert(tracee.pid(), PendingSyscallProfileUpdate { candidate, open, change });
        Ok(true)
    }

    /// Describes a call to the sampler. `can_lose_write` says whether the call could report an earlier write's failure.
    fn sample_key(
        &mut self,
        request: &DecodedSyscall,
        tracee: &Tracee,
        caller: CallingThread,
        stack: &SampledStack,
        can_lose_write: bool,
    ) -> CallSampleKey {
        let (path, id) = (request.paths.last().map(PathBuf::as_path), stack.symbolized.id);
        let call = RecordedCall {
            stack: id,
            program: self.image(caller).stack_reader.program_name(tracee),
            name: request.signature.name().into(),
            file: path.map(|path| self.paths.relative(&self.normalize_path(path)).to_string_lossy().into()),
            origin: self.origins.origin_of(request, tracee, caller.program, id),
            is_read_only: !is_open_for_writing(request),
        };
        let changes_file = {
            use SyscallFamily::{Link, Make, Remove, Rename};
            is_open_for_writing(request) || matches!(request.family(), Link | Make | Remove | Rename)
        };
        let directory = self.context.spec.directory.path();
        let priority = SweepPriority::of_call(&stack.symbolized, path, changes_file, directory);
        CallSampleKey::new(stack, call, priority, (request.medium, can_lose_write))
    }

    /// Records the result of a thread's call. A call that failed by itself is not faulted.
    pub fn on_syscall_exit(&mut self, thread: Pid, result: i64) {
        let Some(PendingSyscallProfileUpdate { candidate, open, change }) = self.pending.remove(&thread) else {
            return;
        };
        if let Some(open) = open {
            self.origins.record(open, thread, result);
        }
        if let Some(change) = change.filter(|_| !ERROR_RESULTS.contains(&result)) {
            self.unsynced.apply(change, result);
        }
        if let Some((site, observed)) = candidate.filter(|(_, observed)| observed.request.is_success(result)) {
            self.sampler.add(site, ObservedSyscall { result, ..observed });
        }
    }

    /// The moments of the calls so far, if the campaign needs them.
    pub fn call_moments(&self) -> &CallMoments {
        &self.moments
    }

    /// Lists a model's faults for the calls that were sampled.
    pub fn list_faults(self, model: &Rc<dyn SyscallFaultModel>) -> EnumeratedModelFaults {
        let faults_of = |observed: &ObservedSyscall| {
            let mut planned_faults = model.faults(observed);
            for planned in &mut planned_faults {
                planned.label.call = Some(observed.request.signature.name().into());
                planned.label.path = observed.display_paths.clone();
                if let ProgramFaultAction::SystemCall(fault) = &mut planned.action {
                    fault.match_key = observed.match_key;
                }
            }
            planned_faults
                .into_iter()
                .map(|planned| EnumeratedProgramFault { moment: observed.moment, fault: planned })
                .collect()
        };
        let listing = self.sampler.list_faults(faults_of);
        EnumeratedModelFaults { calls: self.calls, faults: self.moments.combine(&self.context, listing.faults) }
    }

    /// Runs a golden run in exact mode to its end, and records its system calls.
    pub fn record_run(&mut self, run: &mut ExactModeRun, translator: &mut Translator) -> Result<ProgramTermination> {
        // The threads of a process have one real id, so each call is kept here by its thread's number until it returns.
        let mut in_progress = FxHashMap::default();
        let before_syscall = TranslatorStopCondition { before_syscall: true, ..TranslatorStopCondition::END };
        let mut progress = ExactRunStopReason::Reached;
        loop {
            progress = match progress {
                ExactRunStopReason::Ended(termination) => return Ok(termination),
                ExactRunStopReason::Reached => run.advance(translator, before_syscall)?,
                ExactRunStopReason::BeforeSyscall => {
                    let (caller, registers) = (run.calling_thread(), run.tracee.registers);
                    self.on_syscall_entry(
                        &run.tracee,
                        caller,
                        i64::from(registers.rax as i32),
                        Some(run.instructions()),
                    )?;
                    let returns_to = registers.rip + SYSCALL_INSTRUCTION_SIZE;
                    in_progress
                        .insert(caller.number, (self.pending.remove(&run.tracee.pid()), caller.image, returns_to));
                    run.execute_syscall(translator)?
                }
                ExactRunStopReason::SyscallReturned => {
                    let caller = run.calling_thread();
                    if let Some((Some(update), image, returns_to)) = in_progress.remove(&caller.number) {
                        let result = match run.tracee.registers {
                            // A successful `execve` does not return.
                            _ if caller.image != image => 0,
                            registers if registers.rip == returns_to => registers.rax as i64,
                            // A signal has interrupted the call, which is to be made again.
                            _ => -i64::from(libc::EINTR),
                        };
                        self.pending.insert(run.tracee.pid(), update);
                        self.on_syscall_exit(run.tracee.pid(), result);
                    }
                    ExactRunStopReason::Reached
                }
            };
        }
    }
}

impl HandledSignals {
    /// Returns the kinds of handlers that could run during a call. A signal that the thread blocks cannot interrupt it.
    fn able_to_interrupt(self, request: &DecodedSyscall, tracee: &Tracee) -> Result<TraceeSignalHandlerFlags> {
        let has_own_mask = request.family() == SyscallFamily::Poll
            && match request.signature.number {
                libc::SYS_select => false,
                // This call's last argument points to the address and the size of its mask.
                libc::SYS_pselect6 => tracee.read_words(request.arguments[5]).is_ok_and(|[mask]| mask != 0),
                _ => request.argument("set").is_some_and(|mask| mask != 0),
            };
        let blocked = if self.any == 0 || has_own_mask { 0 } else { tracee.signal_mask()? };
        Ok(TraceeSignalHandlerFlags { any: self.any & !blocked != 0, interrupting: self.interrupting & !blocked != 0 })
    }
}

impl SyscallRecorderProcessState {
    fn record_sigaction(&mut self, tracee: &Tracee) {
        let [signal, action, ..] = tracee.registers.syscall_arguments();
        // These signals do not arrive while a call blocks. The last two are internal to the C library.
        let is_synchronous = {
            use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGXFSZ};
            [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS, SIGPIPE, SIGXFSZ, 32, 33]
                .contains(&(signal as i32))
        };
        if let Ok([handler, flags]) = tracee.read_words(action)
            && (1..=64).contains(&signal)
            && !is_synchronous
        {
            let is_handled = handler > libc::SIG_IGN as u64;
            let interrupts = is_handled && flags & libc::SA_RESTART as u64 == 0;
            let bit = 1 << (signal - 1);
            for (mask, is_set) in [(&mut self.signals.any, is_handled), (&mut self.signals.interrupting, interrupts)] {
                *mask = if is_set { *mask | bit } else { *mask & !bit };
            }
        }
    }
}

impl ObservedSyscall {
    /// Formats the call with its files, as in `write(out.txt)`.
    pub fn describe(&self) -> String {
        let name = self.request.signature.name();
        self.display_paths.as_ref().map_or(name.into(), |files| format!("{name}({files})"))
    }
}

impl InjectionHook for SyscallRecorder {
    fn traced_syscalls(&self) -> Vec<i64> {
        SyscallRecorder::traced_calls(self)
    }

    fn before_syscall(&mut self, tracee: &mut Tracee, caller: CallingThread) -> Result<Option<SyscallOverride>> {
        Ok(self
            .on_syscall_entry(tracee, caller, tracee.registers.syscall_number(), None)?
            .then(|| SyscallOverride::new(tracee)))
    }

    fn after_syscall(&mut self, thread: Pid, result: i64) -> Result<()> {
        self.on_syscall_exit(thread, result);
        Ok(())
    }
}

/// A fault model that derives its faults from the system calls of the golden run.
pub trait SyscallFaultModel {
    /// Returns the faults that can be injected into one call.
    fn faults(&self, call: &ObservedSyscall) -> Vec<PlannedProgramFault>;
}

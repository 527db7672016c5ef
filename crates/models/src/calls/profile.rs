//! Looks at each system call of a golden run, before and after it is made.

use super::failures::InstalledSignalHandlers;
use super::options::path_globs;
use super::request::{DecodedSyscall, FileId, WriteUndoRecord};
use super::sampling::CallSiteSampler;
use super::signatures;
use super::signatures::{SyscallFamily, SyscallSignature};
use crate::globs::PathGlobs;
use crate::{FaultAction, FaultListing, FaultModelContext, ListedFault, PlannedFault};
use anyhow::Result;
use linux::process::Pid;
use linux::tracee::Tracee;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tracer::backtrace::Backtracer;
use tracer::hook::{CallingThread, InjectionHook};
use tracer::kernel::SyscallOverride;
use tracer::run::{AdvanceOutcome, ExactRun, Termination};
use translator::{StopCondition, Translator};

/// The results with which a system call reports an error.
const ERROR_RESULTS: std::ops::Range<i64> = -4095..0;
const SYSCALL_INSTRUCTION_SIZE: u64 = 2;

/// A system call that succeeded in the golden run, and so can be faulted.
pub struct ObservedSyscall {
    pub request: DecodedSyscall,
    pub result: i64,
    pub handlers: InstalledSignalHandlers,
    /// For a call that flushes a file, the latest write to it since the last such call.
    pub unflushed: Option<WriteUndoRecord>,
    /// Its files, as rows name them.
    pub display_paths: Option<String>,
    moment: u64,
    match_key: u64,
}

/// A system call that is about to be made, with the identity by which timed mode recognises it in another run.
pub struct IdentifiedSyscall {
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

struct ProcessImageState {
    backtracer: Backtracer,
    signals: HandledSignals,
}

/// What becomes of a call if it succeeds.
struct PendingSyscall {
    candidate: Option<(u64, ObservedSyscall)>,
    /// A file, and the write to it that is then unflushed, if any.
    file: Option<(FileId, Option<WriteUndoRecord>)>,
}

pub struct SyscallProfile {
    context: FaultModelContext,
    families: Vec<SyscallFamily>,
    paths: PathGlobs,
    images: FxHashMap<u64, ProcessImageState>,
    unflushed: FxHashMap<FileId, WriteUndoRecord>,
    pending: FxHashMap<Pid, PendingSyscall>,
    /// How many calls there have been of each likeness.
    counts: FxHashMap<u64, u64>,
    sampler: CallSiteSampler<ObservedSyscall>,
    calls: u64,
}

impl SyscallProfile {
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
            unflushed: FxHashMap::default(),
            pending: FxHashMap::default(),
            counts: FxHashMap::default(),
            sampler: CallSiteSampler::new(context),
            calls: 0,
        })
    }

    fn tracks_writes(&self) -> bool {
        self.families.contains(&SyscallFamily::Close) || self.families.contains(&SyscallFamily::Sync)
    }

    fn traces_family(&self, family: SyscallFamily) -> bool {
        self.families.contains(&family)
            || (self.tracks_writes()
                && matches!(family, SyscallFamily::Write | SyscallFamily::Close | SyscallFamily::Sync))
    }

    pub fn traced_calls(&self) -> Vec<i64> {
        let needed = signatures::all().filter(|call| self.traces_family(call.family));
        needed.map(|call| call.number).chain([libc::SYS_rt_sigaction]).collect()
    }

    fn image(&mut self, caller: CallingThread) -> &mut ProcessImageState {
        let signals =
            self.images.get(&caller.parent_image).map_or_else(HandledSignals::default, |parent| parent.signals);
        self.images
            .entry(caller.image)
            .or_insert_with(|| ProcessImageState { backtracer: Backtracer::new(&self.context.objects), signals })
    }

    /// A name with only the lengths of its temporary parts, which the C library draws from the real clock.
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

    /// The call that a thread is about to make, unless it is the loader's, with what it has in common with the calls
    /// like it and how many of those came before. That is all by which a call is known again in timed mode.
    pub fn identify(
        &mut self,
        tracee: &Tracee,
        caller: CallingThread,
        number: i64,
    ) -> Result<Option<IdentifiedSyscall>> {
        let Some(signature) = SyscallSignature::from_number(number).filter(|call| self.traces_family(call.family))
        else {
            return Ok(None);
        };
        let with_loader = self.context.spec.calls.loader;
        if !with_loader && self.image(caller).backtracer.locate(tracee, tracee.registers.rip)?.is_in_loader() {
            return Ok(None);
        }
        let request = DecodedSyscall::decode(tracee, signature);
        let names = request.paths.iter().map(PathBuf::as_path).chain([caller.program]);
        let match_key =
            FxBuildHasher.hash_one((number, names.map(|name| self.normalize_path(name)).collect::<Vec<_>>()));
        let earlier_matches = *self.counts.entry(match_key).and_modify(|count| *count += 1).or_insert(0);
        Ok(Some(IdentifiedSyscall { request, match_key, earlier_matches }))
    }

    /// `instructions` is the count so far, unless the run is timed. True if [`after`](Self::after) has to follow.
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
        let Some(IdentifiedSyscall { request, match_key, earlier_matches }) = self.identify(tracee, caller, number)?
        else {
            return Ok(false);
        };
        let family = request.family();
        let mut file = None;
        let mut unflushed = None;
        if self.tracks_writes()
            && matches!(family, SyscallFamily::Write | SyscallFamily::Close | SyscallFamily::Sync)
            && (family == SyscallFamily::Sync || request.flags & libc::O_ACCMODE != libc::O_RDONLY)
            && let Some(identity) = request.file_id(tracee)
        {
            let is_buffered = family == SyscallFamily::Write && request.flags & (libc::O_DSYNC | libc::O_DIRECT) == 0;
            file = Some((identity, is_buffered.then(|| request.write_undo(tracee)).flatten()));
            unflushed = self.unflushed.get(&identity).filter(|_| family != SyscallFamily::Write).cloned();
        }
        let mut candidate = None;
        if self.families.contains(&family) && request.matches_paths(&self.paths) {
            let image = self.image(caller);
            let frames = image.backtracer.backtrace(tracee)?;
            let handlers =
                InstalledSignalHandlers { any: image.signals.any != 0, interrupting: image.signals.interrupting != 0 };
            let names = request.paths.iter().map(|name| self.paths.relative(name).to_string_lossy());
            let display_paths = Some(names.collect::<Vec<_>>().join(", ")).filter(|joined| !joined.is_empty());
            if let Some(site) = self.sampler.site_key(&frames, (number, request.medium, unflushed.is_some())) {
                let moment = instructions.unwrap_or(earlier_matches);
                let observed =
                    ObservedSyscall { request, result: 0, handlers, unflushed, display_paths, moment, match_key };
                candidate = Some((site, observed));
            }
        }
        self.pending.insert(tracee.pid(), PendingSyscall { candidate, file });
        Ok(true)
    }

    pub fn on_syscall_exit(&mut self, thread: Pid, result: i64) {
        let Some(PendingSyscall { candidate, file }) = self.pending.remove(&thread) else { return };
        if ERROR_RESULTS.contains(&result) {
            return;
        }
        match file {
            Some((identity, Some(undo))) if result > 0 => {
                self.unflushed.insert(identity, undo);
            }
            Some((identity, None)) => {
                self.unflushed.remove(&identity);
            }
            _ => {}
        }
        if let Some((site, observed)) = candidate {
            self.sampler.add(site, ObservedSyscall { result, ..observed });
        }
    }

    pub fn list_faults(self, model: &Rc<dyn SyscallFaultModel>) -> FaultListing {
        let faults_of = |observed: &ObservedSyscall| {
            let mut planned_faults = model.faults(observed);
            for planned in &mut planned_faults {
                planned.label.call = Some(observed.request.signature.name().into());
                planned.label.path = observed.display_paths.clone();
                if let FaultAction::SystemCall(fault) = &mut planned.action {
                    fault.match_key = observed.match_key;
                }
            }
            planned_faults.into_iter().map(|planned| ListedFault { moment: observed.moment, fault: planned }).collect()
        };
        FaultListing { calls: self.calls, ..self.sampler.list_faults(faults_of) }
    }

    /// Takes a golden run under the clock to its end.
    pub fn record_run(&mut self, run: &mut ExactRun, translator: &mut Translator) -> Result<Termination> {
        loop {
            if let AdvanceOutcome::Ended(termination) =
                run.advance(translator, StopCondition { before_syscall: true, ..StopCondition::END })?
            {
                return Ok(termination);
            }
            let number = i64::from(run.tracee.registers.rax as i32);
            let caller = run.calling_thread();
            self.on_syscall_entry(&run.tracee, caller, number, Some(run.instructions()))?;
            let returns_to = run.tracee.registers.rip + SYSCALL_INSTRUCTION_SIZE;
            if let AdvanceOutcome::Ended(termination) =
                run.advance(translator, StopCondition::instructions(run.instructions() + 1))?
            {
                return Ok(termination);
            }
            let result = match run.tracee.registers {
                _ if run.exec_count != caller.image => 0,
                registers if registers.rip == returns_to => registers.rax as i64,
                _ => -i64::from(libc::EINTR),
            };
            self.on_syscall_exit(run.tracee.pid(), result);
        }
    }
}

impl ProcessImageState {
    fn record_sigaction(&mut self, tracee: &Tracee) {
        let [signal, action, ..] = tracee.registers.syscall_arguments();
        // Nothing sends these while a call waits. The last two are the C library's own.
        let is_synchronous = matches!(
            signal as i32,
            libc::SIGILL | libc::SIGTRAP | libc::SIGABRT | libc::SIGBUS | libc::SIGFPE | libc::SIGSEGV | 32 | 33
        );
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
    /// As in `write(out.txt)`.
    pub fn describe(&self) -> String {
        let name = self.request.signature.name();
        self.display_paths.as_ref().map_or(name.into(), |files| format!("{name}({files})"))
    }
}

impl InjectionHook for SyscallProfile {
    fn traced_syscalls(&self) -> Vec<i64> {
        SyscallProfile::traced_calls(self)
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

/// A model whose faults follow from the system calls of the golden run.
pub trait SyscallFaultModel {
    fn faults(&self, call: &ObservedSyscall) -> Vec<PlannedFault>;
}

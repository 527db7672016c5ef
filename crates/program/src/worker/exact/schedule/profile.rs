//! Learns what a program's threads share, from a few runs in random orders whose memory accesses are logged.

use super::runner::ScheduleRunner;
use crate::worker::exact::injector::ExactModeInjector;
use anyhow::Result;
use interleaving::{FocusCatalogue, ProfiledAccess, SharingProfile, SiteRole};
use linux::maps::{self, MemoryMapping};
use linux::tracee::Tracee;
use models::{ObservableCall, SeededRng};
use results::InjectionRecord;
use stacks::Symbolizer;
use std::cell::RefCell;
use std::rc::Rc;
use tracer::objects::{CodeLocation, ElfCache};
use tracer::run::{
    ExactModeRun, ExactRunStopReason, StoppedThreadContext, TaskId, ThreadOrderChoice, ThreadOrderHook, ThreadStopReason,
};
use translator::{AccessSite, AccessSiteId, MAX_SWITCH_SITES, SwitchPoint, SwitchPointFilter, Translator, TranslatorStopCondition};

/// The most runs. Each may take paths that the others do not.
const MAX_RUNS: u64 = 12;
/// No further run is begun once the runs have made this many accesses.
const ENOUGH_ACCESSES: u64 = 50_000_000;
/// A run is cut off once they have made this many.
const MAX_ACCESSES: u64 = 1_500_000_000;
/// How often a thread that wants to end its process is passed over, so that the others get to their work.
const MAX_EXIT_DELAY: u32 = 500;
/// The chance that a thread which could go on gives way to another at a system call.
const SWITCH_CHANCE: f64 = 0.3;
/// The starts of the names of the C library's functions whose atomic instructions order the program's threads.
#[rustfmt::skip]
const SYNCHRONISATION_FUNCTIONS: [&str; 7] =
    ["pthread_mutex_", "pthread_cond_", "pthread_rwlock_", "pthread_spin_", "pthread_barrier_", "pthread_once", "sem_"];

/// The hook that orders threads at random, and passes what they do to the profile.
struct ProfilingHook {
    profile: SharingProfile,
    rng: SeededRng,
    accesses: u64,
    /// The translator's sites, by number.
    sites: Vec<AccessSite>,
    /// The process and the thread that have run last.
    running: (TaskId, u32),
    /// The shared mappings of that process, if it is known to have company.
    shared_mappings: Option<Vec<MemoryMapping>>,
    /// The threads that are about to end their process.
    exiting: Vec<u32>,
    exit_delay: u32,
}

impl ProfilingHook {
    fn drain_log(&mut self, translator: &mut Translator, tracee: &Tracee) {
        let (process, thread) = self.running;
        while let Some((site, _)) = translator.access_site(self.sites.len() as AccessSiteId) {
            self.sites.push(site);
        }
        if let Some(shared) = self.shared_mappings.as_mut().filter(|_| !tracee.has_ended()) {
            *shared = maps::read(tracee.pid()).unwrap_or_default();
            shared.retain(|mapping| mapping.shared && mapping.writable);
        }
        let shared = self.shared_mappings.as_deref().unwrap_or_default();
        let log = translator.drain_access_log();
        self.accesses += log.len() as u64;
        for (site, address) in log {
            // The program can overwrite the log.
            let Some(&AccessSite { writes, is_in_frame, .. }) = self.sites.get(site as usize) else { continue };
            let (space, offset) = match shared.iter().find(|mapping| mapping.range.contains(&address)) {
                Some(mapping) => (!mapping.inode, mapping.offset + (address - mapping.range.start)),
                None => (process.into(), address),
            };
            self.profile.record_access(ProfiledAccess { thread, site, space, offset, address, writes, is_in_frame });
        }
    }
}

impl ThreadOrderHook for ProfilingHook {
    fn choose(&mut self, stop: StoppedThreadContext) -> Result<ThreadOrderChoice> {
        self.running = (stop.process, stop.thread);
        if stop.process_count > 1 {
            self.shared_mappings.get_or_insert_default();
        }
        self.drain_log(stop.translator, stop.tracee);
        let is_at_call = stop.reason == ThreadStopReason::SwitchPoint(SwitchPoint::Syscall);
        if is_at_call && stop.tracee.registers.rax as i64 == libc::SYS_exit_group {
            self.exiting.push(stop.thread);
        } else if let Some(call) = is_at_call.then(|| ObservableCall::at_next_instruction(stop.tracee)).flatten() {
            self.profile.record_call(stop.thread, &call.file_numbers(), call.writes);
        }
        let mut threads = stop.runnable.to_vec();
        if self.exit_delay < MAX_EXIT_DELAY && threads.iter().any(|thread| !self.exiting.contains(thread)) {
            threads.retain(|thread| !self.exiting.contains(thread));
            self.exit_delay += u32::from(threads.len() < stop.runnable.len());
        }
        let goes_on = is_at_call && threads.contains(&stop.thread) && !self.rng.chance(SWITCH_CHANCE);
        let next = if goes_on { Some(stop.thread) } else { self.rng.sample(threads, 1).pop() };
        self.running.1 = next.unwrap_or(stop.thread);
        Ok(ThreadOrderChoice { next, ..Default::default() })
    }
}

/// Profiles the program, prepares the runner's translator for switch points, and widens its budget to the longest run.
/// Also returns notes on what the profile has left out.
pub fn learn_sharing(injector: &ExactModeInjector, runner: &mut ScheduleRunner) -> Result<(FocusCatalogue, Vec<String>)> {
    let context = &injector.context;
    let hook = Rc::new(RefCell::new(ProfilingHook {
        profile: SharingProfile::default(),
        rng: SeededRng::for_location(context.model_context.spec.seed, 0),
        accesses: 0,
        sites: Vec::new(),
        running: Default::default(),
        shared_mappings: None,
        exiting: Vec::new(),
        exit_delay: 0,
    }));
    let calls = [ObservableCall::numbers(), vec![libc::SYS_exit_group, libc::SYS_futex, libc::SYS_mmap]].concat();
    let (mut instructions, mut stops) = (0, 0);
    runner.budget.widen_for_schedules(instructions, stops);
    runner.translator.start_logging_accesses();
    for _ in 0..MAX_RUNS {
        runner.with_run(context, |runner, mut run, _| {
            // An attempt in a fork comes to an end before the fork's first access if it has to be made again.
            run.unshare_descriptors()?;
            runner.translator.set_switch_points(&SwitchPointFilter { calls: calls.clone(), ..Default::default() });
            if profile_run(runner, &mut run, &hook)? {
                (instructions, stops) = (instructions.max(run.instructions()), stops.max(run.stops));
            }
            Ok(())
        })?;
        if hook.borrow().accesses >= ENOUGH_ACCESSES {
            break;
        }
    }
    runner.budget.widen_for_schedules(instructions, stops);

    let mut hook = hook.borrow_mut();
    let (objects, translator) = (&context.model_context.objects, &runner.translator);
    let catalogue = FocusCatalogue::new(std::mem::take(&mut hook.profile), |id| {
        translator.access_site(id).map_or(SiteRole::Runtime, |(site, mapping)| role_of(site, mapping, objects))
    });
    let sites = catalogue.sites();
    let mut notes = Vec::new();
    if hook.accesses >= MAX_ACCESSES {
        notes.push("The program is too long for all that its threads share to be learnt, so its end is hardly tested; give it a smaller input.".into());
    }
    if sites.len() > MAX_SWITCH_SITES {
        notes.push(format!("Threads are switched at only {MAX_SWITCH_SITES} of the {} instructions that touch shared memory; --in chooses which.", sites.len()));
    }
    runner.translator.allow_switch_points(sites);
    Ok((catalogue, notes))
}

/// Adds one run to the profile. Returns whether the run has ended by itself.
fn profile_run(runner: &mut ScheduleRunner, run: &mut ExactModeRun, hook: &Rc<RefCell<ProfilingHook>>) -> Result<bool> {
    drop(runner.translator.drain_access_log());
    {
        let mut hook = hook.borrow_mut();
        hook.profile.begin_run();
        (hook.exiting, hook.exit_delay) = (Vec::new(), 0);
    }
    let no_fault = InjectionRecord::default();
    runner.budget.apply_to(run, &no_fault);
    run.order_threads_by(hook.clone(), 0);
    let until = TranslatorStopCondition::instructions(runner.budget.instruction_limit(&no_fault));
    let progress = run.advance_unless(&mut runner.translator, until, |_| hook.borrow().accesses >= MAX_ACCESSES)?;
    hook.borrow_mut().drain_log(&mut runner.translator, &run.tracee);
    Ok(matches!(progress, ExactRunStopReason::Ended(tracer::run::ProgramTermination::Exit(_))))
}

fn role_of(site: AccessSite, mapping: Option<&MemoryMapping>, objects: &ElfCache) -> SiteRole {
    // Generated code is the compiled or the interpreted form of the user's.
    let Some(mapping) = mapping else { return SiteRole::Own };
    let location = CodeLocation::resolve(site.address, std::slice::from_ref(mapping), objects);
    let symbols = objects.for_location(&location);
    let names = || symbols.iter().flat_map(|elf| elf.symbols_at(location.address)).map(|symbol| &symbol.raw_name);
    let is_lock = |name: &String| SYNCHRONISATION_FUNCTIONS.iter().any(|start| name.trim_start_matches('_').starts_with(start));
    if names().any(is_lock) {
        return if site.is_atomic { SiteRole::Synchronisation } else { SiteRole::Runtime };
    }
    if location.object.as_deref().is_some_and(|path| stacks::is_runtime_object(path.as_ref())) {
        return SiteRole::Runtime;
    }
    match Symbolizer::new(objects).instruction(&location).is_runtime() {
        false => SiteRole::Own,
        // These are the locks of a standard library that is linked into the program. Go's scheduler is no such lock.
        true if site.is_atomic && !names().any(|name| name.starts_with("runtime")) => SiteRole::Synchronisation,
        true => SiteRole::Runtime,
    }
}

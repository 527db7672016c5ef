//! Learns what a program's threads share, from a few runs in random orders whose memory accesses are logged.

use super::events;
use super::runner::{ScheduleRunner, TASK_CREATING_CALLS};
use super::site_roles::SiteClassifier;
use crate::worker::exact::injector::ExactModeInjector;
use anyhow::Result;
use interleaving::{
    FocusCatalogue, Interleaver, ProfiledAccess, ScheduleStrategy, SharingProfile, SiteRole, SwitchEvent,
};
use linux::maps::{self, MemoryMapping};
use linux::tracee::Tracee;
use models::{ObservableCall, SeededRng};
use results::InjectionRecord;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use tracer::run::{
    ExactModeRun, ExactRunStopReason, StoppedThreadContext, TaskId, ThreadOrderChoice, ThreadOrderHook,
    ThreadStopReason,
};
use translator::{
    AccessSite, AccessSiteId, MAX_SWITCH_SITES, SwitchPoint, SwitchPointFilter, Translator, TranslatorStopCondition,
};

/// The most runs. Each may take paths that the others do not.
const MAX_RUNS: u64 = 16;
/// No further run is begun once the runs have made this many accesses.
const ENOUGH_ACCESSES: u64 = 50_000_000;
/// A run is cut off once they have made this many.
const MAX_ACCESSES: u64 = 1_500_000_000;
/// The number of threads for which the runs have a budget, before it is known.
const FIRST_BUDGET_THREADS: u64 = 8;
/// The strategies that the runs take in turn. PCT lets a thread fall far behind, so that others take over its work.
const STRATEGIES: [ScheduleStrategy; 2] = [ScheduleStrategy::Pct, ScheduleStrategy::Pos];

/// The hook that orders threads at random, and passes what they do to the profile.
struct ProfilingHook {
    profile: SharingProfile,
    interleaver: Interleaver,
    accesses: u64,
    /// The translator's sites, by number.
    sites: Vec<AccessSite>,
    /// The process and the thread that have run last.
    running: (TaskId, u32),
    /// The shared mappings of that process, if it is known to have company.
    shared_mappings: Option<Vec<MemoryMapping>>,
    /// The threads that are stopped before a system call.
    at_call: BTreeSet<u32>,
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
        let registers = &stop.tracee.registers;
        let is_at_call = stop.reason == ThreadStopReason::SwitchPoint(SwitchPoint::Syscall);
        if let Some(call) = is_at_call.then(|| ObservableCall::at_next_instruction(stop.tracee)).flatten() {
            self.profile.record_call(stop.thread, &call.file_numbers(), call.writes);
        }
        let is_exit = is_at_call && registers.rax as i64 == libc::SYS_exit_group;
        let event = SwitchEvent { site: registers.rip, is_exit, state_hash: stop.instructions, ..Default::default() };
        let next = self.interleaver.decide(events::decision_point(&stop, event)).thread();
        self.at_call.extend(is_at_call.then_some(stop.thread));
        // A thread that the call wakes may then get ahead of the caller.
        if next.is_some_and(|next| self.at_call.remove(&next)) && !self.interleaver.is_exhausted() {
            stop.translator.close_access_log();
        }
        self.running.1 = next.unwrap_or(stop.thread);
        Ok(ThreadOrderChoice { next, ..Default::default() })
    }
}

/// Profiles the program, prepares the runner's translator for switch points, and widens its budget to the longest run.
/// Also returns notes on what the profile has left out.
pub fn learn_sharing(
    injector: &ExactModeInjector,
    runner: &mut ScheduleRunner,
) -> Result<(FocusCatalogue, Vec<String>)> {
    let context = &injector.context;
    let hook = Rc::new(RefCell::new(ProfilingHook {
        profile: SharingProfile::default(),
        interleaver: Interleaver::replaying(0, &[]),
        accesses: 0,
        sites: Vec::new(),
        running: Default::default(),
        shared_mappings: None,
        at_call: BTreeSet::new(),
    }));
    let calls =
        [ObservableCall::numbers(), vec![libc::SYS_exit_group, libc::SYS_futex], TASK_CREATING_CALLS.into()].concat();
    let mut widened = runner.budget.clone();
    runner.budget.widen_for_schedules(0, injector.budget.golden_stops, FIRST_BUDGET_THREADS);
    runner.translator.start_logging_accesses();
    for (number, strategy) in (0..MAX_RUNS).zip(STRATEGIES.into_iter().cycle()) {
        runner.with_run(context, |runner, mut run, _| {
            // An attempt in a fork comes to an end before the fork's first access if it has to be made again.
            run.unshare_descriptors()?;
            runner.translator.set_switch_points(&SwitchPointFilter { calls: calls.clone(), ..Default::default() });
            let rng = SeededRng::new(context.model_context.spec.seed, number);
            hook.borrow_mut().interleaver = Interleaver::exploring(strategy, &[], rng);
            if profile_run(runner, &mut run, &hook)? {
                widened.widen_for_schedules(run.instructions(), run.stops, run.kernel.tasks.threads_created().into());
            }
            Ok(())
        })?;
        if hook.borrow().accesses >= ENOUGH_ACCESSES {
            break;
        }
    }
    widened.widen_for_schedules(0, injector.budget.golden_stops, 1);
    runner.budget = widened;

    let mut hook = hook.borrow_mut();
    let (objects, translator) = (&context.model_context.objects, &runner.translator);
    let mut classifier = SiteClassifier::new(objects);
    let catalogue = FocusCatalogue::new(std::mem::take(&mut hook.profile), |id| {
        translator.access_site(id).map_or(SiteRole::Runtime, |(site, mapping)| classifier.role_of(site, mapping))
    });
    let sites = catalogue.sites();
    let mut notes = Vec::new();
    if hook.accesses >= MAX_ACCESSES {
        notes.push("The program is too long for all that its threads share to be learnt, so its end is hardly tested; give it a smaller input.".into());
    }
    if sites.len() > MAX_SWITCH_SITES {
        notes.push(format!("Threads are switched at only {MAX_SWITCH_SITES} of the {} instructions that can touch shared memory; --in chooses which.", sites.len()));
    }
    runner.translator.allow_switch_points(&sites, &catalogue.profiled_sites(), &catalogue.own_sites());
    Ok((catalogue, notes))
}

/// Adds one run to the profile. Returns whether the run has ended by itself.
fn profile_run(runner: &mut ScheduleRunner, run: &mut ExactModeRun, hook: &Rc<RefCell<ProfilingHook>>) -> Result<bool> {
    drop(runner.translator.drain_access_log());
    hook.borrow_mut().profile.begin_run();
    let no_fault = InjectionRecord::default();
    runner.budget.apply_to(run, &no_fault);
    run.order_threads_by(hook.clone(), 0);
    let until = TranslatorStopCondition::instructions(runner.budget.instruction_limit(&no_fault));
    let progress = run.advance_unless(&mut runner.translator, until, |_| hook.borrow().accesses >= MAX_ACCESSES)?;
    hook.borrow_mut().drain_log(&mut runner.translator, &run.tracee);
    Ok(matches!(progress, ExactRunStopReason::Ended(tracer::run::ProgramTermination::Exit(_))))
}

//! Tests of whole searches against simulated services, whose bugs are known.

use super::*;
use crate::schedule::catalogue::{FaultFamily, SearchFault};
use crate::schedule::{FaultAction, Moment, NodeEvent, Step, Target, TargetGroup, Trigger};
use results::service::DiskOperationKind;
use std::collections::VecDeque;

const LOST_WRITES: Symptom = Symptom::Violation(SafetyMeasure::LostWrites);
/// The number of simulated runs that are under way at once.
const SIDE_BY_SIDE: usize = 6;

/// A group of five nodes, to which all default faults apply.
fn space(max_down: Option<usize>) -> SearchSpace {
    let faults = SearchFault::select(&[]).unwrap().into_iter();
    let actions =
        faults.flat_map(|fault| fault.variants.iter().map(move |keys| FaultAction { fault, keys: keys.to_string() }));
    let group = TargetGroup {
        names: vec!["db".into()],
        nodes: (1..=5).map(|number| format!("db-{number}")).collect(),
        name: Some("db".into()),
        leader_sensor: Some("leader".into()),
        max_down,
        is_workload_target: true,
        has_watchable_disks: true,
        actions: actions.collect(),
    };
    SearchSpace {
        groups: vec![group],
        node_count: 5,
        max_faults: 5,
        max_length_ms: 10_000,
        has_other_external_nodes: false,
        inapplicable: BTreeMap::new(),
    }
}

fn logged(line: &str) -> Moment {
    Moment { group: 0, event: NodeEvent::Log(line.into()) }
}

fn first_of(schedule: &Schedule, family: FaultFamily) -> Option<&Step> {
    schedule.0.iter().filter(|step| step.action.fault.family == family).min_by_key(|step| step.start_ms)
}

/// The outcome of a run in which every step was applied.
fn outcome(schedule: &Schedule, has_failed: bool) -> RunOutcome {
    let verdict = if has_failed { RunVerdict::Fail(vec![LOST_WRITES]) } else { RunVerdict::Pass };
    RunOutcome { applied: (0..schedule.0.len()).collect(), ..RunOutcome::bare(verdict) }
}

/// Searches a simulated service until `is_over` holds or `max_runs` have ended. Returns the planner and its runs.
fn search(
    mut planner: Planner,
    max_runs: usize,
    is_over: impl Fn(&Planner) -> bool,
    mut service: impl FnMut(&Schedule) -> RunOutcome,
) -> (Planner, Vec<RunRecord>) {
    let (mut running, mut records) = (VecDeque::new(), Vec::new());
    while records.len() < max_runs && !is_over(&planner) {
        while running.len() < SIDE_BY_SIDE
            && let Some(trial) = planner.next_trial(&Vec::from_iter(&running), Duration::from_secs(60))
        {
            assert!(planner.space.permits(&trial.schedule), "{trial:?}");
            running.push_back(trial);
        }
        let Some(trial) = running.pop_front() else { break };
        let record = RunRecord { outcome: service(&trial.schedule), trial, elapsed_s: records.len() as f64 };
        planner.record(&record);
        records.push(record);
    }
    (planner, records)
}

fn has_shrunk_one(planner: &Planner) -> bool {
    planner.failures.all.iter().any(|failure| failure.shrinker.is_done())
}

/// Whether a clock fault is followed by a pause.
fn has_clock_then_pause(schedule: &Schedule) -> bool {
    let clock = first_of(schedule, FaultFamily::Clock);
    clock.is_some_and(|clock| {
        schedule.0.iter().any(|step| step.action.fault.name == "pause" && step.start_ms >= clock.start_ms)
    })
}

#[test]
fn a_failure_that_comes_only_sometimes_is_shrunk_to_its_two_faults_and_its_rate_is_measured() {
    let mut exact = 0;
    for seed in 0..20 {
        let mut rng = SeededRng::new(seed, 0);
        let service = |schedule: &Schedule| outcome(schedule, has_clock_then_pause(schedule) && rng.chance(0.7));
        let (planner, _) = search(Planner::new(space(None), Strategy::Random, seed), 20_000, has_shrunk_one, service);
        let shrinker = &planner.failures.all[0].shrinker;
        assert!(has_clock_then_pause(shrinker.best()), "seed {seed}");
        assert!(matches!(shrinker.reproduction(), Tally { runs: 20, failures: 7.. }), "seed {seed}");
        assert!(shrinker.best().duration_ms() <= 4 * shrinker.original().duration_ms());
        exact += usize::from(shrinker.best().0.len() == 2);
    }
    assert!(exact >= 18, "{exact}");
}

#[test]
fn a_schedule_is_made_as_plain_and_as_short_as_its_failure_allows() {
    let space = space(None);
    let is_outage = |step: &Step| step.action.fault.is_crash() && step.length_ms >= 2000;
    let service = |schedule: &Schedule| outcome(schedule, schedule.0.iter().any(is_outage));
    for seed in 0..10 {
        let (planner, _) = search(Planner::new(space.clone(), Strategy::Random, seed), 5000, has_shrunk_one, service);
        let best = planner.failures.all[0].shrinker.best();
        let [step] = &best.0[..] else { panic!("{best:?}") };
        assert_eq!((step.action.fault.name, space.hit_count(best, 0)), ("kill", 1));
        assert!(step.start_ms <= 600 && step.length_ms < 4200, "{step:?}");
    }
}

#[test]
fn a_rare_failure_is_strengthened() {
    let rate = |step: &Step| match step.moment().map(|moment| &moment.event) {
        _ if step.action.fault.name != "power-loss" => 0.0,
        Some(NodeEvent::Disk(..)) => 0.95,
        _ => 0.15,
    };
    for seed in 0..10 {
        let mut rng = SeededRng::new(seed, 0);
        let service = |schedule: &Schedule| outcome(schedule, schedule.0.iter().any(|step| rng.chance(rate(step))));
        let (planner, _) = search(Planner::new(space(None), Strategy::Random, seed), 20_000, has_shrunk_one, service);
        let shrinker = &planner.failures.all[0].shrinker;
        assert!(shrinker.reproduction().failures >= 15, "seed {seed}: {:?}", shrinker.best());
    }
}

#[test]
fn a_search_that_has_enough_failures_only_shrinks_them() {
    let planner = Planner { max_failures: Some(1), ..Planner::new(space(None), Strategy::Random, 1) };
    let service = |schedule: &Schedule| outcome(schedule, has_clock_then_pause(schedule));
    let (planner, records) = search(planner, 5000, |_| false, service);
    let mut later = records.iter().skip(planner.failures.all[0].found_in_run as usize + SIDE_BY_SIDE).peekable();
    assert!(has_shrunk_one(&planner) && later.peek().is_some());
    assert!(later.all(|record| record.trial.purpose != Purpose::Explore));
}

#[test]
fn two_bugs_are_two_failures_however_many_schedules_show_them() {
    let service = |schedule: &Schedule| {
        outcome(
            schedule,
            first_of(schedule, FaultFamily::PowerLoss).or(first_of(schedule, FaultFamily::Clock)).is_some(),
        )
    };
    let (planner, _) = search(Planner::new(space(None), Strategy::Guided, 1), 1500, |_| false, service);
    let kinds = planner.failures.distinct().map(|failure| Vec::from_iter(failure.shrinker.best().families()));
    assert_eq!(Vec::from_iter(kinds), [[FaultFamily::PowerLoss], [FaultFamily::Clock]]);
    assert_eq!(planner.failures.distinct().map(|failure| failure.sightings).sum::<u64>(), planner.exploring.failed);
}

/// A service that catches up after a partition, repairs itself after a crash in that, and fails after a crash in that.
fn three_faults_in_order(schedule: &Schedule) -> RunOutcome {
    let crash_at =
        |line| schedule.0.iter().find(|step| step.action.fault.is_crash() && step.moment() == Some(&logged(line)));
    let partition = first_of(schedule, FaultFamily::Partition);
    let interruption = partition.and(crash_at("catching up"));
    let observation =
        |(line, cause): (&str, Option<&Step>)| Some(Observation { moment: logged(line), time_ms: cause?.end_ms() });
    let observations = [("catching up", partition), ("repairing", interruption)].into_iter().filter_map(observation);
    RunOutcome {
        observations: observations.collect(),
        ..outcome(schedule, interruption.and(crash_at("repairing")).is_some())
    }
}

#[test]
fn only_guidance_finds_three_faults_in_order() {
    let found = |strategy| {
        let (planner, _) = search(Planner::new(space(None), strategy, 1), 600, has_shrunk_one, three_faults_in_order);
        planner.failures.all.first().map(|failure| failure.shrinker.best().0.len())
    };
    assert_eq!([Strategy::Guided, Strategy::Aimed, Strategy::Random].map(found), [Some(3), None, None]);
}

#[test]
fn a_crash_is_tried_at_each_step_of_a_rare_update_of_several_files() {
    let update = Moment { group: 0, event: NodeEvent::Disk(DiskOperationKind::Rename, Some("marker".into())) };
    for unsafe_step in [0, 3, 10] {
        let is_fatal = |step: &Step| {
            let is_at_step =
                matches!(step.trigger, Trigger::Moment { operations_later, .. } if operations_later == unsafe_step);
            is_at_step && step.moment() == Some(&update) && step.action.fault.is_crash() && step.target == Target::Cause
        };
        let service = |schedule: &Schedule| {
            let partition = first_of(schedule, FaultFamily::Partition);
            let seen = partition.map(|step| Observation { moment: update.clone(), time_ms: step.end_ms() });
            let has_failed = partition.is_some() && schedule.0.iter().any(is_fatal);
            RunOutcome { observations: Vec::from_iter(seen), ..outcome(schedule, has_failed) }
        };
        let (planner, _) = search(Planner::new(space(None), Strategy::Guided, 1), 600, has_shrunk_one, service);
        assert_eq!(planner.failures.all.first().map(|failure| failure.shrinker.best().0.len()), Some(2));
    }
}

#[test]
fn a_failure_whose_shrinking_was_cut_short_is_finished_by_another_search() {
    let service = |schedule: &Schedule| outcome(schedule, has_clock_then_pause(schedule));
    let has_begun = |planner: &Planner| {
        planner.failures.all.iter().any(|failure| failure.shrinker.best() != failure.shrinker.original())
    };
    let (lost, _) = search(Planner::new(space(None), Strategy::Random, 1), 5000, has_begun, service);
    let unfinished = &lost.failures.all[0];
    let mut planner = Planner::new(space(None), Strategy::Random, 2);
    planner.inherited.extend(unfinished.unfinished());
    let (planner, records) = search(planner, 5000, has_shrunk_one, service);
    let Failure { shrinker, found_after_s, .. } = &planner.failures.all[0];
    assert_eq!(records[0].trial.purpose, Purpose::Baseline);
    assert_eq!(records[1].trial.schedule, *unfinished.shrinker.best());
    assert_eq!((shrinker.original(), *found_after_s), (unfinished.shrinker.original(), unfinished.found_after_s));
    assert_eq!((shrinker.best().0.len(), shrinker.reproduction()), (2, Tally { runs: 20, failures: 20 }));
}

#[test]
fn replaying_the_runs_gives_the_same_state_at_any_point() {
    let new = || Planner::new(space(None), Strategy::Guided, 3);
    let state = |planner: &Planner| {
        let failure =
            |Failure { shrinker, sightings, .. }: &Failure| (shrinker.best().clone(), shrinker.stage(), *sightings);
        (planner.run_count, Vec::from_iter(planner.failures.all.iter().map(failure)), planner.explorer.pairs.clone())
    };
    for runs in (10..300).step_by(37) {
        let (planner, records) = search(new(), runs, |_| false, three_faults_in_order);
        let mut replayed = new();
        for record in records {
            replayed.record(&serde_json::from_str(&serde_json::to_string(&record).unwrap()).unwrap());
        }
        assert_eq!(state(&replayed), state(&planner));
    }
}

#[test]
fn no_schedule_ever_has_more_nodes_down_than_its_bound() {
    for strategy in [Strategy::Guided, Strategy::Random] {
        let (planner, records) =
            search(Planner::new(space(Some(2)), strategy, 1), 1000, |_| false, three_faults_in_order);
        let mut most_down = 0;
        for schedule in records.iter().map(|record| &record.trial.schedule) {
            // Every step that waits for an event is taken to be in force from its earliest time on.
            let down_at = |time: u32, index: usize| {
                let step = &schedule.0[index];
                let is_active =
                    schedule.earliest_ms(index) <= time && (time <= step.end_ms() || step.moment().is_some());
                let is_down = step.action.fault.is_crash() || step.action.fault.name == "pause";
                if is_active && is_down { planner.space.hit_count(schedule, index) } else { 0 }
            };
            for time in (0..schedule.duration_ms()).step_by(50) {
                most_down = most_down.max((0..schedule.0.len()).map(|index| down_at(time, index)).sum());
            }
        }
        assert_eq!(most_down, 2);
    }
}

#[test]
fn no_fault_is_tried_on_a_service_that_does_not_pass_without_one() {
    let doubtful = |_: &Schedule| RunOutcome::bare(RunVerdict::Inconclusive("No write was acknowledged.".into()));
    let (planner, records) = search(Planner::new(space(None), Strategy::Guided, 1), 100, |_| false, doubtful);
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.trial.duration_ms)), [3000, 9000, 27_000]);
    assert!(!planner.has_baseline && planner.failures.all.is_empty());

    let (planner, records) =
        search(Planner::new(space(None), Strategy::Guided, 1), 100, |_| false, |schedule| outcome(schedule, true));
    assert!(records.iter().all(|record| record.trial.schedule.0.is_empty()));
    assert_eq!(planner.failures.all[0].shrinker.reproduction(), Tally { runs: 20, failures: 20 });
}

#[test]
fn a_step_that_followed_a_removed_one_takes_its_place() {
    let action = space(None).groups[0].actions[0].clone();
    let step = |target, trigger, start_ms| Step {
        action: action.clone(),
        group: 0,
        target,
        trigger,
        start_ms,
        length_ms: 100,
    };
    let at_line = |wait_ms| Trigger::Moment { moment: logged("x"), from_ms: 200, wait_ms, operations_later: 0 };
    let schedule = Schedule(vec![step(Target::Leader, at_line(10), 1000), step(Target::Cause, Trigger::Follows, 1300)]);
    assert_eq!(schedule.without(0).0, [step(Target::Leader, at_line(310), 1300)]);
}

#[test]
fn a_hang_on_an_overloaded_machine_is_a_failure_only_if_it_comes_again() {
    let hang = RunVerdict::Fail(vec![Symptom::Violation(SafetyMeasure::UnresponsiveNodes)]);
    for (was_overloaded, hangs_again, failures) in [(true, false, 0), (true, true, 1), (false, false, 1)] {
        let mut has_hung = false;
        let service = |schedule: &Schedule| {
            let hangs = first_of(schedule, FaultFamily::Pause).is_some() && (hangs_again || !has_hung);
            has_hung |= hangs;
            let passed = RunOutcome { was_overloaded, ..outcome(schedule, false) };
            if hangs { RunOutcome { verdict: hang.clone(), ..passed } } else { passed }
        };
        let (planner, _) = search(Planner::new(space(None), Strategy::Guided, 1), 400, |_| false, service);
        assert_eq!(
            (planner.failures.distinct().count(), planner.failures.unconfirmed().count()),
            (failures, 1 - failures)
        );
    }
}

#[test]
fn an_occasional_hang_is_put_down_to_overload_only_if_the_runs_that_pass_are_slow() {
    let hang = RunVerdict::Fail(vec![Symptom::Violation(SafetyMeasure::UnresponsiveNodes)]);
    for (settled_late, failures) in [(true, 0), (false, 1)] {
        let (mut first_pause, mut runs_of_it) = (None, 0);
        let service = |schedule: &Schedule| {
            let has_pause = first_of(schedule, FaultFamily::Pause).is_some();
            let is_it = has_pause && first_pause.get_or_insert(schedule.clone()) == schedule;
            runs_of_it += u32::from(is_it);
            let verdict = if is_it && runs_of_it % 4 == 1 { hang.clone() } else { RunVerdict::Pass };
            RunOutcome { verdict, settled_late, was_overloaded: true, ..outcome(schedule, false) }
        };
        let (planner, _) = search(Planner::new(space(None), Strategy::Guided, 1), 400, |_| false, service);
        assert_eq!(planner.failures.distinct().count(), failures);
    }
}

#[test]
fn a_schedule_that_has_led_to_a_behaviour_only_by_luck_gives_way_to_a_longer_one() {
    let mut runs = 0;
    let service = |schedule: &Schedule| {
        runs += 1;
        // The second run is the classic kill, which ends sooner than any partition that leads to the line.
        let cause = first_of(schedule, FaultFamily::Partition).filter(|step| step.end_ms() > 3000);
        let time_ms = if runs == 2 { Some(1600) } else { cause.map(Step::end_ms) };
        let is_aimed = |index: &usize| schedule.0[*index].moment() == Some(&logged("rare"));
        let applied: Vec<_> = (0..schedule.0.len()).filter(|index| cause.is_some() || !is_aimed(index)).collect();
        let has_failed = applied.iter().any(is_aimed);
        let observations = Vec::from_iter(time_ms.map(|time_ms| Observation { moment: logged("rare"), time_ms }));
        RunOutcome { applied, observations, ..outcome(schedule, has_failed) }
    };
    let has_found = |planner: &Planner| !planner.failures.all.is_empty();
    assert!(has_found(&search(Planner::new(space(None), Strategy::Guided, 1), 300, has_found, service).0));
}

#[test]
fn a_schedule_that_is_too_long_for_the_time_left_does_not_end_the_search() {
    let space = SearchSpace { max_length_ms: 1_200_000, ..space(None) };
    let (_, records) =
        search(Planner::new(space, Strategy::Guided, 1), 100, |_| false, |schedule| outcome(schedule, false));
    assert_eq!(records.len(), 100);
    assert!(records.iter().all(|record| record.trial.duration_ms < 60_000));
}

#[test]
fn a_write_that_is_lost_while_a_hang_is_being_confirmed_is_a_failure() {
    let mut verdicts = [vec![Symptom::CannotRestart], vec![LOST_WRITES]].map(RunVerdict::Fail).into_iter();
    let mut first_pause = None;
    let service = |schedule: &Schedule| {
        let is_it =
            first_of(schedule, FaultFamily::Pause).is_some() && first_pause.get_or_insert(schedule.clone()) == schedule;
        let verdict = is_it.then(|| verdicts.next()).flatten().unwrap_or(RunVerdict::Pass);
        RunOutcome { verdict, was_overloaded: true, ..outcome(schedule, false) }
    };
    let (planner, _) = search(Planner::new(space(None), Strategy::Guided, 1), 100, |_| false, service);
    assert_eq!(Vec::from_iter(planner.failures.distinct().map(|failure| failure.symptom)), [LOST_WRITES]);
}

#[test]
fn a_failure_that_never_comes_again_gives_way_to_a_reliable_one_of_its_family() {
    let mut runs = 0;
    let service = |schedule: &Schedule| {
        runs += 1;
        // The second run is the classic kill, and no schedule that is like it has an `oom`.
        outcome(schedule, runs == 2 || (runs > 300 && schedule.0.iter().any(|step| step.action.fault.name == "oom")))
    };
    let (planner, _) = search(Planner::new(space(None), Strategy::Guided, 1), 2000, |_| false, service);
    let rates = planner.failures.distinct().map(|failure| failure.shrinker.reproduction().failures);
    assert_eq!(Vec::from_iter(rates), [20]);
}

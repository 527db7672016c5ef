//! The rules that map the facts about a faulted run to its outcome. They do no I/O.

use results::{FindingSeverity, InjectionOutcome};
use tracer::run::{HangReason, ProgramTermination};

/// Where an exact-mode run stands once its fault has stopped acting.
#[derive(Debug, PartialEq)]
pub enum RunStateAfterFault {
    /// The fault changed nothing, so the run says nothing about the program, however it ends.
    NotInjected,
    /// The fault was applied, and the run has already ended in this way.
    Ended(ProgramTermination),
    /// The fault was applied, and the run goes on.
    Running,
}

impl RunStateAfterFault {
    /// Classifies a run whose fault has stopped acting. `termination` is how the run ended meanwhile, if it did.
    pub fn new(was_applied: bool, termination: Option<ProgramTermination>, is_over_budget: bool) -> Self {
        match termination {
            _ if !was_applied => Self::NotInjected,
            Some(termination) => Self::Ended(termination),
            None if is_over_budget => Self::Ended(ProgramTermination::Hang(HangReason::Instructions)),
            None => Self::Running,
        }
    }
}

/// The state in which a faulted run has left the user's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunDataCondition {
    /// The results are the golden ones or, if the run failed, it has done no harm.
    Right,
    /// The data is right, but something else differs, such as a leftover temporary file.
    Untidy,
    /// Some data is wrong or missing.
    Wrong,
    /// Data that existed before the run is lost.
    Destroyed,
}

/// The facts about a run with an injected fault that decide its outcome and its severity.
#[derive(Clone, Copy, Debug)]
pub struct InjectionOutcomeEvidence {
    pub termination: ProgramTermination,
    pub golden_termination: ProgramTermination,
    pub data: RunDataCondition,
    /// Whether the program's guard reported an error that it does not report in the golden run.
    pub has_guard_report: bool,
    /// Whether the program told of trouble in a way that it does not in the golden run.
    pub has_warning: bool,
    /// Whether the fault was a call that failed, which a correct program survives.
    pub is_failed_call: bool,
    /// Whether a failed call led to a memory error in any of the run's processes.
    pub has_memory_error: bool,
    /// Whether the run's threads were put in another order, which a correct program survives too.
    pub is_reordered: bool,
    /// Whether that has made a thread or a child process die of an error that the run's ending does not show.
    pub has_uncaught_error: bool,
    /// Whether it is the user's own check that decides if the data is wrong.
    pub is_judged_by_check: bool,
}

impl InjectionOutcomeEvidence {
    /// Starts the evidence about a run of which only the ending is known.
    pub fn new(termination: ProgramTermination, golden_termination: ProgramTermination) -> Self {
        Self {
            termination,
            golden_termination,
            data: RunDataCondition::Right,
            has_guard_report: false,
            has_warning: false,
            is_failed_call: false,
            has_memory_error: false,
            is_reordered: false,
            has_uncaught_error: false,
            is_judged_by_check: false,
        }
    }

    /// Whether the run's ending gives no sign of the fault. After a failed call, neither does an exit with 0 where the
    /// golden run has another status: `cmp` then calls two different files equal.
    pub fn claims_success(self) -> bool {
        self.termination == self.golden_termination
            || (self.is_failed_call && self.termination == ProgramTermination::Exit(0))
    }

    pub fn outcome(self) -> InjectionOutcome {
        if self.has_memory_error {
            return InjectionOutcome::Crash;
        }
        if self.claims_success() && self.has_uncaught_error {
            return InjectionOutcome::Detected;
        }
        if self.claims_success() {
            return match (self.data >= RunDataCondition::Wrong, self.has_guard_report) {
                (false, _) => InjectionOutcome::Correct,
                (true, true) => InjectionOutcome::Detected,
                (true, false) => InjectionOutcome::Silent,
            };
        }
        match self.termination {
            // A program aborts when one of its own assertions fails.
            ProgramTermination::Exit(_) | ProgramTermination::Signal { number: libc::SIGABRT, .. } => {
                InjectionOutcome::Detected
            }
            ProgramTermination::Signal { .. } | ProgramTermination::Unsupported(_) | ProgramTermination::Spins => {
                InjectionOutcome::Crash
            }
            ProgramTermination::Hang(_) => InjectionOutcome::Hang,
        }
    }

    /// Whether a run whose threads were reordered has done what no correct program does in any order.
    fn has_failed_by_order(self, outcome: InjectionOutcome) -> bool {
        use HangReason::{Memory, Output, Processes};
        match outcome {
            InjectionOutcome::Hang => {
                !matches!(self.termination, ProgramTermination::Hang(Memory | Output | Processes))
            }
            // A program may rightly give up once a call has failed.
            InjectionOutcome::Crash | InjectionOutcome::Detected => !self.is_failed_call,
            InjectionOutcome::Silent => self.is_judged_by_check,
            InjectionOutcome::Correct | InjectionOutcome::NotInjected => false,
        }
    }

    /// Rates a run that has this outcome as a finding, or returns `None` if it is none.
    pub fn severity(self, outcome: InjectionOutcome) -> Option<FindingSeverity> {
        // Other signals, such as `SIGILL` and `SIGTRAP`, are the ways in which compilers and runtimes abort on purpose.
        let divides_by_zero = matches!(self.termination, ProgramTermination::Signal { number: libc::SIGFPE, .. });
        match (outcome, self.data) {
            _ if self.has_memory_error => Some(FindingSeverity::High),
            _ if self.is_reordered && self.has_failed_by_order(outcome) => Some(FindingSeverity::High),
            // A correct program's results may depend on the order of its threads.
            (InjectionOutcome::Silent, _) if self.is_reordered => Some(FindingSeverity::Medium),
            // A run that hangs might yet have finished the file that it is writing.
            (InjectionOutcome::Hang, _) => Some(FindingSeverity::Medium),
            (_, RunDataCondition::Destroyed) => Some(FindingSeverity::High),
            (InjectionOutcome::Silent, _) if !self.has_warning => Some(FindingSeverity::High),
            (_, RunDataCondition::Wrong) => Some(FindingSeverity::Medium),
            (InjectionOutcome::Correct, RunDataCondition::Untidy) => Some(FindingSeverity::Low),
            _ => (self.is_failed_call && divides_by_zero).then_some(FindingSeverity::Medium),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use InjectionOutcome::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const SUCCESS: ProgramTermination = ProgramTermination::Exit(0);

    fn signal(number: i32) -> ProgramTermination {
        ProgramTermination::Signal { number, code: 0 }
    }

    fn outcome(
        golden_termination: ProgramTermination,
        termination: ProgramTermination,
        has_wrong_results: bool,
        has_guard_report: bool,
    ) -> InjectionOutcome {
        let data = if has_wrong_results { RunDataCondition::Wrong } else { RunDataCondition::Right };
        let ending = InjectionOutcomeEvidence::new(termination, golden_termination);
        InjectionOutcomeEvidence { data, has_guard_report, ..ending }.outcome()
    }

    #[test]
    fn another_order_of_the_threads_may_change_the_results_but_must_not_end_the_run() {
        use FindingSeverity::*;
        let (failure, deadlock) = (ProgramTermination::Exit(1), ProgramTermination::Hang(HangReason::Deadlock));
        for (termination, data, is_failed_call, expected) in [
            (SUCCESS, RunDataCondition::Wrong, false, Some(Medium)),
            (SUCCESS, RunDataCondition::Untidy, false, Some(Low)),
            (failure, RunDataCondition::Right, false, Some(High)),
            (failure, RunDataCondition::Right, true, None),
            (deadlock, RunDataCondition::Right, true, Some(High)),
            (ProgramTermination::Hang(HangReason::Memory), RunDataCondition::Right, false, Some(Medium)),
        ] {
            let ending = InjectionOutcomeEvidence::new(termination, SUCCESS);
            let evidence = InjectionOutcomeEvidence { data, is_failed_call, is_reordered: true, ..ending };
            assert_eq!(evidence.severity(evidence.outcome()), expected, "{evidence:?}");
        }
    }

    #[test]
    fn the_severity_follows_from_the_data_the_warning_and_the_ending() {
        use FindingSeverity::*;
        use RunDataCondition::*;
        let (failure, hang) = (ProgramTermination::Exit(1), ProgramTermination::Hang(HangReason::Time));
        for (termination, data, has_warning, has_memory_error, expected) in [
            (SUCCESS, Right, true, false, (Correct, None)),
            (SUCCESS, Untidy, true, false, (Correct, Some(Low))),
            (SUCCESS, Wrong, false, false, (Silent, Some(High))),
            (SUCCESS, Wrong, true, false, (Silent, Some(Medium))),
            (SUCCESS, Destroyed, true, false, (Silent, Some(High))),
            (SUCCESS, Right, true, true, (Crash, Some(High))),
            (failure, Right, false, false, (Detected, None)),
            (failure, Destroyed, true, false, (Detected, Some(High))),
            (hang, Destroyed, false, false, (Hang, Some(Medium))),
            (signal(libc::SIGABRT), Right, true, false, (Detected, None)),
            (signal(libc::SIGABRT), Right, true, true, (Crash, Some(High))),
            (signal(libc::SIGILL), Right, false, false, (Crash, None)),
            (signal(libc::SIGFPE), Right, false, false, (Crash, Some(Medium))),
        ] {
            let ending = InjectionOutcomeEvidence::new(termination, SUCCESS);
            let evidence =
                InjectionOutcomeEvidence { data, has_warning, has_memory_error, is_failed_call: true, ..ending };
            assert_eq!((evidence.outcome(), evidence.severity(evidence.outcome())), expected, "{evidence:?}");
        }
    }

    #[test]
    fn a_run_that_ends_as_usual_is_judged_by_its_results_and_its_guard() {
        // The usual end need not be success: `diff` exits with 1.
        for usual in [SUCCESS, ProgramTermination::Exit(1)] {
            assert_eq!(outcome(usual, usual, false, false), Correct);
            assert_eq!(outcome(usual, usual, false, true), Correct);
            assert_eq!(outcome(usual, usual, true, false), Silent);
            assert_eq!(outcome(usual, usual, true, true), Detected);
        }
    }

    #[test]
    fn any_other_end_decides_the_outcome_alone() {
        for (termination, expected) in [
            (ProgramTermination::Exit(2), Detected),
            (signal(libc::SIGABRT), Detected),
            (signal(libc::SIGSEGV), Crash),
            (signal(libc::SIGKILL), Crash),
            (ProgramTermination::Unsupported("threads"), Crash),
            (ProgramTermination::Hang(HangReason::Instructions), Hang),
            (ProgramTermination::Hang(HangReason::Blocked), Hang),
        ] {
            for (is_wrong, is_reported) in [(false, false), (false, true), (true, false), (true, true)] {
                assert_eq!(outcome(SUCCESS, termination, is_wrong, is_reported), expected, "{termination}");
            }
        }
    }

    #[test]
    fn a_fault_that_changed_nothing_is_not_injected_however_the_run_ends() {
        for termination in [None, Some(SUCCESS), Some(signal(libc::SIGSEGV))] {
            for is_over_budget in [false, true] {
                assert_eq!(
                    RunStateAfterFault::new(false, termination, is_over_budget),
                    RunStateAfterFault::NotInjected
                );
            }
        }
    }

    #[test]
    fn a_fault_that_was_applied_hangs_a_run_only_if_that_has_not_ended() {
        assert_eq!(RunStateAfterFault::new(true, None, false), RunStateAfterFault::Running);
        assert_eq!(
            RunStateAfterFault::new(true, None, true),
            RunStateAfterFault::Ended(ProgramTermination::Hang(HangReason::Instructions))
        );
        assert_eq!(RunStateAfterFault::new(true, Some(SUCCESS), true), RunStateAfterFault::Ended(SUCCESS));
    }

    fn terminations() -> impl Strategy<Value = ProgramTermination> {
        prop_oneof![
            (0u8..3).prop_map(ProgramTermination::Exit),
            (1..=64).prop_map(signal),
            Just(ProgramTermination::Hang(HangReason::Time))
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_run_is_correct_exactly_when_its_end_and_results_are_the_golden_ones(
            status in 0u8..3,
            termination in terminations(),
            is_wrong: bool,
            is_reported: bool,
        ) {
            let golden = ProgramTermination::Exit(status);
            let outcome = outcome(golden, termination, is_wrong, is_reported);
            prop_assert_eq!(outcome == Correct, termination == golden && !is_wrong);
            prop_assert_eq!(outcome == Silent, termination == golden && is_wrong && !is_reported);
        }
    }
}

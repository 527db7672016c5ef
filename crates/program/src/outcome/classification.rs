//! The rules that map the facts about a faulted run to its outcome. They do no I/O.

use results::InjectionOutcome;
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

/// The facts about a run with an injected fault that decide its outcome.
#[derive(Clone, Copy, Debug)]
pub struct InjectionOutcomeEvidence {
    pub termination: ProgramTermination,
    pub golden_termination: ProgramTermination,
    /// Whether the results count as wrong. This matters only if the run ended as the golden run did.
    pub has_wrong_results: bool,
    /// Whether the program's guard reported an error that it does not report in the golden run.
    pub has_guard_report: bool,
}

impl InjectionOutcomeEvidence {
    pub fn outcome(self) -> InjectionOutcome {
        if self.termination == self.golden_termination {
            return match (self.has_wrong_results, self.has_guard_report) {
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
            ProgramTermination::Signal { .. } | ProgramTermination::Unsupported(_) => InjectionOutcome::Crash,
            ProgramTermination::Hang(_) => InjectionOutcome::Hang,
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
        InjectionOutcomeEvidence { termination, golden_termination, has_wrong_results, has_guard_report }.outcome()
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

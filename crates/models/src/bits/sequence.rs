//! Several different bit faults in one run.

use crate::{FaultTargetThread, ProgramCampaignSpec, RandomSiteFaultModel, SeededRng};
use anyhow::Result;
use std::collections::VecDeque;
use std::rc::Rc;
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::TranslatorStopCondition;

/// The hook that injects several faults into one run, for `--per-run`. Each later fault is chosen in the state that the
/// earlier ones have left.
pub struct MultiFaultInjectionHook {
    /// The hook of the fault that is being applied, or `None` between two faults.
    pub current: Option<Box<dyn InjectionHook>>,
    /// The numbers of the fault sites at which the later faults are injected, in ascending order.
    pub remaining_sites: VecDeque<u64>,
    pub model: Rc<dyn RandomSiteFaultModel>,
    pub rng: SeededRng,
    pub spec: Rc<ProgramCampaignSpec>,
}

impl InjectionHook for MultiFaultInjectionHook {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        if self.current.is_none() {
            let mappings = linux::maps::read(run.tracee.pid())?;
            let target = FaultTargetThread {
                tracee: run.tracee,
                mappings: &mappings,
                stack_base: run.caller.stack_base,
                other_stack_pointers: &run.other_stack_pointers,
            };
            if let Some(planned) = self.model.choose_fault(&target, &mut self.rng)? {
                run.effects.description_suffix += &format!("; at {}, {}", run.instructions(), planned.label.fault);
                // These faults are transient, so they do not need the golden run's length.
                self.current = Some(planned.action.instantiate(&self.spec, 0)?);
            }
        }
        let continuation = match &mut self.current {
            Some(fault) => fault.on_trigger(run)?,
            None => FaultHookNextAction::Done,
        };
        if !matches!(continuation, FaultHookNextAction::Done) {
            return Ok(continuation);
        }
        self.current = None;
        Ok(match self.remaining_sites.pop_front() {
            Some(site) => FaultHookNextAction::TriggerAgain(TranslatorStopCondition::site(site)),
            None => FaultHookNextAction::Done,
        })
    }
}

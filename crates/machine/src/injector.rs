//! Injects faults into a machine, with a fresh run for each.

use crate::fault::MachineFault;
use crate::outcome::ConsoleOutcomeJudge;
use crate::profile::MachineGoldenProfile;
use crate::run::MachineRun;
use crate::spec::MachineCampaignSpec;
use crate::target::{TargetMachine, ensure_not_interrupted};
use anyhow::{Context, Result};
use campaign::{CampaignFaultInjector, CampaignWorkerPool};
use results::InjectionRecord;
use std::time::Duration;

/// Unless `timeout` is given, a run is a hang after this many times the golden run's duration, plus [`HANG_MARGIN`].
const HANG_FACTOR: u32 = 4;
const HANG_MARGIN: Duration = Duration::from_secs(2);

/// A machine that has made its golden run, and is ready for runs with faults.
pub struct ProfiledMachine {
    pub target: TargetMachine,
    pub judge: ConsoleOutcomeJudge,
    pub golden: MachineGoldenProfile,
}

/// The result of one faulted run of a machine.
pub struct MachineInjectionResult {
    /// The results row, still without its source line.
    pub row: InjectionRecord,
    /// The console output, in the form in which it is compared with the golden run's.
    pub output: String,
}

impl ProfiledMachine {
    /// Boots the machine and makes its golden run.
    pub fn new(spec: &MachineCampaignSpec) -> Result<Self> {
        let judge = ConsoleOutcomeJudge::new(&spec.config)?;
        let target = TargetMachine::prepare(spec.config.clone(), &spec.directory)?;
        Ok(Self { golden: MachineGoldenProfile::record(&target, &judge)?, target, judge })
    }

    pub fn inject(&self, id: u64, fault: &MachineFault) -> Result<MachineInjectionResult> {
        let default_timeout = HANG_FACTOR * self.golden.longest_time + HANG_MARGIN;
        let timeout = self.target.config.timeout.map_or(default_timeout, |timeout| timeout.0);
        let mut run = MachineRun::start(&self.target, &self.judge, timeout)?;
        let row = run.inject(id, fault, &self.golden.output).with_context(|| format!("fault {id}"))?;
        Ok(MachineInjectionResult { row, output: self.judge.comparable_output(&run.session.console.text) })
    }

    /// Returns a function that fills in a row's source file and line from its address.
    pub fn source_line_resolver(&self) -> impl Fn(InjectionRecord) -> InjectionRecord {
        let lookup = self.target.symbols.source_line_lookup();
        move |row| {
            let (file, line) = row.address.and_then(&lookup).unzip();
            InjectionRecord { file, line, ..row }
        }
    }
}

/// The injector of a machine campaign's planned faults. Each worker thread drives one QEMU guest at a time, or the
/// board.
pub struct MachineInjector {
    pub machine: ProfiledMachine,
    /// The planned faults, in the order of their ids.
    pub faults: Vec<MachineFault>,
}

impl CampaignFaultInjector for MachineInjector {
    type Request = u64;
    type Report = Box<InjectionRecord>;
    type Worker = ();
    type PoolGuard = ();

    fn start_workers(&mut self, fault_count: u64) -> Result<CampaignWorkerPool<(), ()>> {
        let target = &self.machine.target;
        let default_count = if target.is_guest() { linux::process::allowed_cores()?.len() } else { 1 };
        let count = target.config.j.unwrap_or(default_count).min(fault_count as usize);
        Ok(CampaignWorkerPool { workers: vec![(); count], guard: () })
    }

    fn requests(&self, ids: impl Iterator<Item = u64> + Send) -> impl Iterator<Item = u64> + Send {
        ids
    }

    fn inject(&self, (): &mut (), id: u64) -> Result<Box<InjectionRecord>> {
        let injection = self.machine.inject(id, &self.faults[id as usize - 1])?;
        // A signal that was sent to all processes may have reached the guest or the debug server, and spoilt the run.
        ensure_not_interrupted()?;
        Ok(Box::new(injection.row))
    }

    fn row_builder(&self) -> impl FnMut(Box<InjectionRecord>) -> InjectionRecord {
        let add_source_line = self.machine.source_line_resolver();
        move |row| add_source_line(*row)
    }
}

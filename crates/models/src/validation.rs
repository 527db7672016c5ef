//! Checks of a campaign's options that need no run of the program.

use crate::{CliOptionError, FaultModelName, FaultPersistence, MAX_FAULTS, ProgramCampaignSpec, validate_call_options};
use anyhow::{Result, bail, ensure};
use std::time::Duration;

const MAX_FAULTS_PER_RUN: u32 = 1000;

impl ProgramCampaignSpec {
    /// Checks the options for mistakes that can be found without running the program.
    pub fn validate(&self) -> Result<()> {
        let bits = &self.bits;
        let faults = self.faults.unwrap_or(1);
        ensure!((1..=MAX_FAULTS).contains(&faults), "a campaign has 1 to {MAX_FAULTS} faults, not {faults}");
        ensure!(
            (1..=64).contains(&bits.count),
            CliOptionError::sentence("--bits", "takes 1 to 64, as they lie in one word")
        );
        ensure!(
            (1..=MAX_FAULTS_PER_RUN).contains(&bits.per_run),
            CliOptionError::sentence("--per-run", format!("takes 1 to {MAX_FAULTS_PER_RUN} faults"))
        );
        ensure!(bits.every != Some(0), CliOptionError::sentence("--every", "must be at least 1 instruction"));
        ensure!(self.timeout != Some(Duration::ZERO), CliOptionError::sentence("--timeout", "must be longer than 0s"));
        ensure!(
            self.calls.delay != Some(Duration::ZERO),
            CliOptionError::sentence("--delay", "must be longer than 0s")
        );
        let is_alone = self.models.len() == 1 && self.faults.is_none() && self.persistence.is_none();
        ensure!(
            is_alone || !self.has_model(FaultModelName::Resource),
            CliOptionError::sentence(
                "--model",
                "resource chooses its own runs; leave out other models, -n, --margin and --persistence"
            )
        );
        self.validate_crash_options()?;
        self.validate_server()?;
        self.validate_schedule()?;
        self.validate_options_apply()?;
        Ok(validate_call_options(self)?)
    }

    fn validate_schedule(&self) -> Result<()> {
        use FaultModelName::{Schedule, Syscall};
        let has_other_model = self.models.iter().any(|(model, _)| ![Schedule, Syscall].contains(model));
        let refusals = [
            ("--model", has_other_model, "schedule combines only with syscall"),
            ("--timed", self.timed, "leaves the order of threads to the kernel; --model schedule needs exact mode"),
            ("--server", self.server.is_some(), "needs timed mode, and --model schedule exact mode"),
            ("--single-step", self.single_step, "has no switch points for --model schedule"),
            ("--full-latency", self.full_latency, "has no effect with --model schedule"),
        ];
        match refusals.into_iter().find(|&(_, is_refused, _)| is_refused && self.has_model(Schedule)) {
            Some((option, _, reason)) => bail!(CliOptionError::sentence(option, reason)),
            None => Ok(()),
        }
    }

    fn validate_server(&self) -> Result<()> {
        for (option, command) in [("--server", &self.server), ("--server-ready", &self.server_ready)] {
            let is_blank = command.as_ref().is_some_and(|command| command.trim().is_empty());
            ensure!(!is_blank, CliOptionError::sentence(option, "takes a shell command, and this one is empty"));
        }
        ensure!(
            self.server.is_some() || self.server_ready.is_none(),
            CliOptionError::sentence("--server-ready", "needs --server")
        );
        ensure!(
            self.server.is_none() || !self.resources.contains(&crate::ResourceLimitKind::Disk),
            CliOptionError::sentence("--resources", "disk would also fill the disk of --server; leave one of them out")
        );
        Ok(())
    }

    /// Fails if the campaign cannot be divided among several machines.
    pub fn ensure_shardable(&self) -> Result<()> {
        ensure!(
            !self.has_model(FaultModelName::Resource),
            CliOptionError::sentence("--model", "resource searches on one machine; leave out --shard and --on")
        );
        Ok(())
    }

    /// Rejects options that the chosen models would ignore, since the user would believe in faults that were never
    /// injected.
    fn validate_options_apply(&self) -> Result<()> {
        use FaultModelName::*;
        let (bits, calls) = (&self.bits, &self.calls);
        let recurring = self.persistence.filter(|&persistence| persistence != FaultPersistence::Transient);
        let model_names = |models: &[FaultModelName]| {
            models.iter().filter(|&&model| model != List).map(|model| model.name()).collect::<Vec<_>>().join(" or ")
        };
        // Each of these options, if it is given, needs at least one of its models in the campaign.
        let needs_one_of: [(&str, bool, &[FaultModelName]); 13] = [
            ("--strategy", self.strategy.is_some(), &[Schedule]),
            ("--resources", !self.resources.is_empty(), &[FaultModelName::Resource]),
            ("--region", !bits.regions.is_empty(), &[Mem]),
            ("--pc", bits.program_counter, &[Reg]),
            ("--pins", !bits.pins.is_empty(), &[Bus]),
            ("--bits", bits.count != 1, &[Reg, Mem, Code, Bus]),
            ("--stuck-at", bits.stuck_at.is_some(), &[Reg, Mem, Code, Bus, List]),
            ("--calls", !calls.names.is_empty(), &[Syscall, Param, Call]),
            ("--path", !calls.paths.is_empty(), &[Syscall, Param, Call]),
            ("--loader", calls.loader, &[Reg, Mem, Code, Bus, Skip, Syscall, Param, Call]),
            ("--errors", !calls.errors.is_empty(), &[Syscall, Call]),
            ("--returns", !calls.returns.is_empty(), &[Call]),
            ("--delay", calls.delay.is_some(), &[Syscall]),
        ];
        for (option, given, models) in needs_one_of {
            ensure!(
                !given || models.iter().any(|&model| self.has_model(model)),
                CliOptionError::sentence(option, format!("needs --model {}", model_names(models)))
            );
        }
        // Each of these options must suit every model in the campaign. The second field is the value, if any, that the
        // message repeats after the option.
        let needs_all_among: [(&str, &str, bool, &[FaultModelName]); 4] = [
            ("--per-run", "", bits.per_run != 1, &[Reg, Mem, Code, Bus, Skip, Syscall, Param, Call]),
            (
                "--persistence",
                "intermittent ",
                recurring == Some(FaultPersistence::Intermittent),
                &[Reg, Mem, Code, Bus, Skip, List],
            ),
            (
                "--persistence",
                "permanent ",
                recurring == Some(FaultPersistence::Permanent),
                &[Reg, Mem, Code, Syscall, Call, Mutate, List],
            ),
            ("--in", "", !self.scope.is_empty(), &[Reg, Mem, Code, Bus, Skip, Syscall, Param, Call, Mutate, Schedule]),
        ];
        for (option, value, given, models) in needs_all_among {
            if let Some((other, _)) = self.models.iter().find(|(model, _)| given && !models.contains(model)) {
                let rest = format!("{value}is for {}, and not for {} faults", model_names(models), other.name());
                bail!(CliOptionError::sentence(option, rest));
            }
        }
        ensure!(
            bits.per_run == 1 || recurring.is_none(),
            CliOptionError::sentence("--per-run", "is for transient faults; leave out --persistence")
        );
        ensure!(
            bits.every.is_none() || recurring == Some(FaultPersistence::Intermittent),
            CliOptionError::sentence("--every", "needs --persistence intermittent")
        );
        ensure!(
            !bits.program_counter || recurring != Some(FaultPersistence::Permanent),
            "a bit of the program counter cannot be stuck for good; leave out --pc"
        );
        Ok(())
    }
}

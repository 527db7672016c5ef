//! Times `faultload judge` on histories from a simulated register. See docs/histories.md.

use anyhow::{Result, ensure};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const OPERATIONS: u64 = 100_000;
const CLIENTS: u64 = 10;
/// The mean time from one invocation to the next.
const GAP: u64 = 100;
/// The longest time that a message takes.
const TRAVEL: u64 = GAP * CLIENTS;
/// The number of operations from one pause of the register to the next.
const PAUSE_PERIOD: u64 = 10_000;
/// The number of operations that are invoked during a pause.
const PAUSE_LENGTH: u64 = 200;
const SEEDS: u64 = 3;

/// The parameters of a simulated history of operations on one register.
#[derive(Clone, Copy)]
struct HistoryShape {
    /// The number of different values that are written, or `None` if each write has a new one.
    values: Option<u64>,
    cas: bool,
    /// The percentage of writes and compare-and-sets that get no answer. A third of those take effect at once, a third
    /// much later, and a third never.
    unknown: u64,
    /// Whether the register stalls from time to time. Requests keep arriving meanwhile, and are then served in any
    /// order.
    pauses: bool,
}

/// One operation on the simulated register, with the times at which it is invoked, takes effect and completes.
struct SimulatedOperation {
    process: u64,
    invoked: u64,
    effect: u64,
    completed: u64,
    function: &'static str,
    outcome: &'static str,
    value: String,
}

/// A seeded source of random integers for the simulation.
struct SeededRng(ChaCha8Rng);

impl SeededRng {
    fn below(&mut self, bound: u64) -> u64 {
        self.0.next_u64() % bound
    }
}

impl HistoryShape {
    /// Draws the operations and their times, and returns them in the order in which they take effect.
    fn schedule(self, rng: &mut SeededRng) -> Vec<SimulatedOperation> {
        let mut free_at = [0; CLIENTS as usize];
        let call = |number: u64| {
            let (process, invoked) = match self.pauses {
                true => (number, number * GAP),
                false => (0..CLIENTS).zip(free_at).min_by_key(|&(_, time)| time).unwrap_or_default(),
            };
            let stall = if self.pauses { GAP * PAUSE_LENGTH.saturating_sub(number % PAUSE_PERIOD) } else { 0 };
            let mut effect = invoked + stall + 1 + rng.below(TRAVEL);
            let completed = effect + 1 + rng.below(TRAVEL);
            free_at[(process % CLIENTS) as usize] = completed + 1;
            let function = ["read", "write", "cas"][rng.below(2 + u64::from(self.cas)) as usize];
            let is_unknown = function != "read" && rng.below(100) < self.unknown;
            if is_unknown {
                effect = [effect, effect + rng.below(1000 * GAP), u64::MAX][rng.below(3) as usize];
            }
            let outcome = if is_unknown { "info" } else { "ok" };
            SimulatedOperation { process, invoked, effect, completed, function, outcome, value: String::new() }
        };
        let mut calls = Vec::from_iter((0..OPERATIONS).map(call));
        calls.sort_by_key(|call| call.effect);
        calls
    }

    /// Generates a linearizable history. Half of the compare-and-sets guess the old value, as Jepsen's do, and half
    /// know it.
    fn simulate(self, seed: u64) -> Vec<SimulatedOperation> {
        let mut rng = SeededRng(ChaCha8Rng::seed_from_u64(seed));
        let mut calls = self.schedule(&mut rng);
        let mut register = 0;
        for (call, fresh) in calls.iter_mut().zip(1..) {
            let to = self.values.map_or(fresh, |values| rng.below(values));
            let from = if rng.below(2) == 0 { register } else { rng.below(self.values.unwrap_or(fresh)) };
            (call.value, register) = match call.function {
                "read" => (register.to_string(), register),
                "write" => (to.to_string(), to),
                _ => {
                    if from != register && call.outcome == "ok" {
                        call.outcome = "fail";
                    }
                    (format!("[{from} {to}]"), if from == register { to } else { register })
                }
            };
        }
        calls
    }

    fn describe(self) -> String {
        let values = self.values.map_or("unique".into(), |values| values.to_string());
        let clients = if self.pauses { "pauses" } else { "10 clients" };
        format!("{values} | {} | {}% | {clients}", if self.cas { "yes" } else { "no" }, self.unknown)
    }
}

/// Makes a history invalid by adding a stale read near its end, just after a pause if there are any. The value is
/// unique, since with few values some other write could nearly always explain the read.
fn add_stale_read(calls: &mut Vec<SimulatedOperation>) {
    let start = calls[(OPERATIONS - PAUSE_PERIOD + PAUSE_LENGTH / 2) as usize].effect;
    for (function, invoked) in [("write", start - TRAVEL), ("read", start + 5 * TRAVEL)] {
        let (effect, completed) = (invoked, invoked + GAP);
        calls.push(SimulatedOperation {
            process: OPERATIONS,
            invoked,
            effect,
            completed,
            function,
            outcome: "ok",
            value: "-1".into(),
        });
    }
}

fn to_edn(calls: &[SimulatedOperation]) -> String {
    let mut entries = Vec::new();
    for call @ SimulatedOperation { process, function, .. } in calls {
        let request = if *function == "read" { "nil" } else { &call.value };
        for (time, kind, value) in [(call.invoked, "invoke", request), (call.completed, call.outcome, &call.value)] {
            let entry =
                format!("{{:type :{kind}, :f :{function}, :value {value}, :process {process}, :time {time}}}\n");
            entries.push((time, entry));
        }
    }
    entries.sort_by_key(|&(time, _)| time);
    entries.into_iter().map(|(_, entry)| entry).collect()
}

/// Runs `faultload judge`. Returns the seconds that it took, which are infinite if it reached no verdict, and its peak
/// memory in MB.
fn judge(file: &Path, expected: i32) -> Result<(f64, f64)> {
    let start = Instant::now();
    let mut command = Command::new(env!("CARGO_BIN_EXE_faultload"));
    let mut child = command.args(["judge", "--initial", "0"]).arg(file).stdout(Stdio::null()).spawn()?;
    let mut peak = 0f64;
    while child.try_wait()?.is_none() {
        peak = peak.max(crate::tools::memory(&child.id().to_string(), crate::tools::is_tool));
        std::thread::sleep(Duration::from_millis(2));
    }
    let status = child.wait()?.code();
    ensure!(status == Some(expected) || status == Some(3), "judge exited with {status:?} and not {expected}");
    Ok((if status == Some(expected) { start.elapsed().as_secs_f64() } else { f64::INFINITY }, peak))
}

pub fn run(directory: &Path) -> Result<()> {
    println!("\njudge, on {OPERATIONS} operations. Each figure is the worst of {SEEDS} seeds.\n");
    println!("| values | cas | unknown | load | valid, s | invalid, s | MB |\n|---|---|---|---|---|---|---|");
    let file = directory.join("history.edn");
    for (values, cas) in [(None, false), (None, true), (Some(5), true), (Some(20), true)] {
        for (unknown, pauses) in [(0, false), (3, false), (0, true), (3, true)] {
            let workload = HistoryShape { values, cas, unknown, pauses };
            let mut seconds = [0f64; 2];
            let mut memory = 0f64;
            for mut calls in (0..SEEDS).map(|seed| workload.simulate(seed)) {
                // The valid history must give exit status 0, and then the one with a stale read status 1.
                for (status, worst) in (0..).zip(&mut seconds) {
                    fs::write(&file, to_edn(&calls))?;
                    let (time, peak) = judge(&file, status)?;
                    *worst = worst.max(time);
                    memory = memory.max(peak);
                    add_stale_read(&mut calls);
                }
            }
            println!("| {} | {:.1} | {:.1} | {memory:.0} |", workload.describe(), seconds[0], seconds[1]);
        }
    }
    Ok(())
}

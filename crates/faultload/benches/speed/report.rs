//! Times `faultload report` on a million rows. See docs/reports.md.
//!
//! Running that many faults would take hours, so the rows are generated from a seed and stored as a real run stores
//! them.

#[path = "../../tests/pages/browser.rs"]
mod browser;

use anyhow::{Result, ensure};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use results::service::{
    self, OperationAction, OperationFailureMode, ServiceEventRecord, ServiceFaultRecord, ServiceRunMetadata,
    WorkloadOperationRow,
};
use results::{
    CampaignMetadata, GoldenRunCost, InjectionOutcome, InjectionRecord, MemoryRegionKind, RecordedFaultModelKind,
    ResultsFile,
};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const ROWS: u64 = 1_000_000;
const INSTRUCTIONS: u64 = 500_000_000;
const SECONDS: u64 = 200;
const NODES: [&str; 5] = ["db-1", "db-2", "db-3", "db-4", "db-5"];
const TRIES: usize = 3;
const CRASH: &str = "SIGSEGV (page fault)";

/// Generates the fields of a row that describe its fault: a bit flip in a register, the heap or a static variable.
fn fault(below: &mut impl FnMut(u64) -> u64) -> InjectionRecord {
    let in_memory = |region: MemoryRegionKind, address: u64, bit: u64| InjectionRecord {
        model: RecordedFaultModelKind::Mem,
        fault: format!("{} {address:#x} bit {bit}", region.name()),
        region: Some(region),
        memory_address: Some(address),
        bit: Some(bit as u32),
        ..InjectionRecord::default()
    };
    match below(3) {
        0 => {
            let register = format!("r{}", 8 + below(8));
            let bit = below(64) as u32;
            InjectionRecord {
                model: RecordedFaultModelKind::Reg,
                fault: format!("{register} bit {bit} before `add r8,qword ptr [rsp+8]`"),
                register: Some(register),
                bit: Some(bit),
                opcode: Some("add".into()),
                ..InjectionRecord::default()
            }
        }
        1 => in_memory(MemoryRegionKind::Heap, 0x5555_5556_0000 + below(1 << 24), below(8)),
        _ => {
            let record = in_memory(MemoryRegionKind::Static, 0x40_4000 + below(1 << 16), below(8));
            let offset = below(1 << 16);
            InjectionRecord {
                fault: format!("{} (table+{offset})", record.fault),
                variable: Some("table".into()),
                variable_offset: Some(offset),
                ..record
            }
        }
    }
}

/// Generates one row. The faults are spread over 2,000 functions of ten lines each, and two thirds of them are in
/// memory.
fn injection(id: u64, rng: &mut ChaCha8Rng) -> InjectionRecord {
    use InjectionOutcome::*;
    let mut below = |bound: u64| rng.next_u64() % bound;
    let outcome =
        [Correct, Correct, Correct, Correct, Correct, Silent, Crash, Crash, Detected, Hang][below(10) as usize];
    let fault = fault(&mut below);
    let line = below(20_000);
    let is_stopped = matches!(outcome, Crash | Detected);
    let is_crash = outcome == Crash;
    let longest = 1 << below(17);
    InjectionRecord {
        id,
        instruction: Some(below(INSTRUCTIONS)),
        object: Some("/usr/local/bin/subject".into()),
        address: Some(0x1000 + 16 * line),
        function: Some(format!("function_number_{}", line / 10)),
        file: Some(format!("/usr/local/src/subject/part_{}.c", line / 1000)),
        line: Some(1 + line as u32 % 1000),
        outcome,
        latency: is_stopped.then(|| below(longest)),
        mechanism: (outcome == Detected).then(|| format!("check {}", below(4))),
        ending: Some(if is_crash { CRASH } else { "exit 0" }.into()),
        difference: (outcome == Silent).then(|| format!("stdout differs from byte {}", below(100_000))),
        signal: is_crash.then(|| "SIGSEGV".into()),
        exit_status: (!is_crash).then_some(0),
        cause: is_crash.then(|| CRASH.into()),
        thread: Some(1),
        ..fault
    }
}

fn campaign(path: &Path, rng: &mut ChaCha8Rng) -> Result<()> {
    let about = CampaignMetadata {
        variant: results::DEFAULT_VARIANT.into(),
        command: "subject".into(),
        seed: 1,
        planned: ROWS,
        instructions: Some(INSTRUCTIONS),
        cost: GoldenRunCost::default(),
        shortcuts: true,
        full_latency: false,
        repeatable: true,
        notes: String::new(),
        manifest: String::new(),
    };
    let mut file = ResultsFile::create(path, &about, false)?;
    for first in (1..=ROWS).step_by(100_000) {
        file.add_injections(&Vec::from_iter((first..first + 100_000).map(|id| injection(id, rng))), Duration::ZERO)?;
    }
    Ok(())
}

/// Writes the results of an experiment in which one node is down for 5 s of every 20 s. There are 100,000 log lines,
/// and samples at their usual rate.
fn experiment(path: &Path, rng: &mut ChaCha8Rng) -> Result<()> {
    let mut file = ResultsFile::create_for_service(path, &[], &[], false)?;
    let nodes = NODES.map(|node| (node, "db", None, String::new())).into();
    let duration_s = SECONDS as f64;
    file.add_service(&ServiceRunMetadata {
        variant: results::DEFAULT_VARIANT,
        name: "subject",
        seed: 1,
        experiment: "",
        vars: "{}".into(),
        duration_s,
        check: None,
        nodes,
    })?;
    let victim =
        |time_s: f64| (10.0..15.0).contains(&(time_s % 20.0)).then_some(NODES[time_s as usize / 20 % NODES.len()]);
    for number in 0..ROWS {
        let time_s = number as f64 * duration_s / ROWS as f64;
        let node = NODES[number as usize % NODES.len()];
        let mode = (victim(time_s) == Some(node)).then_some(OperationFailureMode::Error);
        file.record(ServiceEventRecord::Operation(WorkloadOperationRow {
            start_s: time_s,
            sent_s: Some(time_s),
            latency_ms: 1.0 + f64::from(rng.next_u32() % 5000) / 1000.0,
            node: Some(node.into()),
            outcome: if mode.is_some() { service::OperationOutcome::Failed } else { service::OperationOutcome::Ok },
            mode,
            action: OperationAction::Request(number),
            data: Default::default(),
            detail: mode.map(|_| "connection refused".into()),
        }))?;
        if number % 50 < 5 {
            let line = format!("INFO request {number} was served from the cache, and its log record is on the disk");
            file.record(ServiceEventRecord::Log { time_s, node: node.into(), line })?;
        }
        for sensor in service::BUILT_IN_SENSORS.into_iter().filter(|_| number % 2500 < 5) {
            let value = if sensor == "up" { f64::from(mode.is_none()) } else { f64::from(rng.next_u32() % 1000) };
            file.record(ServiceEventRecord::Sample {
                time_s,
                node: node.into(),
                sensor: sensor.into(),
                value: Some(value),
            })?;
        }
    }
    for (id, start_s) in (1..).zip((10..SECONDS).step_by(20).map(|time| time as f64)) {
        file.record(ServiceEventRecord::Fault(ServiceFaultRecord {
            id,
            hit: 0,
            name: Default::default(),
            kind: "kill".into(),
            corrective: false,
            required: true,
            node: victim(start_s).unwrap_or_default().into(),
            start_s,
            end_s: Some(start_s + 5.0),
            applied: true,
            evidence: Default::default(),
            undo: Default::default(),
        }))?;
    }
    file.record(ServiceEventRecord::MeasuredSeconds(duration_s))?;
    file.record(ServiceEventRecord::Finished)?;
    file.commit().and_then(|()| file.compute_measures())
}

/// Returns the median of the seconds that several calls of `measure` take.
fn median(mut measure: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        measure().map(|()| start.elapsed().as_secs_f64())
    };
    let mut times = (0..TRIES).map(time).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[TRIES / 2])
}

pub fn run(directory: &Path) -> Result<()> {
    ensure!(which::which("chromedriver").is_ok(), "this part needs: sudo apt install chromium chromium-driver");
    println!(
        "\nAn HTML report, by the median of {TRIES}.\n\n| rows | made in, s | MB | opens in, s |\n|---|---|---|---|"
    );
    let browser = browser::Browser::start();
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    for (name, fill) in [("injections", campaign as fn(&Path, &mut ChaCha8Rng) -> _), ("operations", experiment)] {
        let [file, page] = ["db", "html"].map(|extension| directory.join(name).with_extension(extension));
        fill(&file, rng)?;
        let made = median(|| {
            let status = Command::new(env!("CARGO_BIN_EXE_faultload"))
                .arg("report")
                .arg(&file)
                .arg("--out")
                .arg(&page)
                .status()?;
            ensure!(status.success(), "faultload report failed");
            Ok(())
        })?;
        let opened = median(|| {
            browser.visit("about:blank");
            browser.open(&page);
            // The second frame begins when the first has been drawn.
            browser.value("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))");
            ensure!(browser.text("h1").contains("of 1,000,000"), "the report is not of all the rows");
            Ok(())
        })?;
        println!("| 1,000,000 {name} | {made:.2} | {:.2} | {opened:.2} |", page.metadata()?.len() as f64 / 1e6);
    }
    Ok(())
}

//! Times the check of a million transactions on lists, without any parsing. See docs/histories.md.

use anyhow::{Context, Result, ensure};
use checkers::{
    ConsistencyLevel, HistoryLabels, HistoryOutcome, OperationSpan, TransactionDataModel, TransactionHistory,
    check_transactions,
};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use std::fs;
use std::time::Instant;

const TRANSACTIONS: u64 = 1_000_000;
const CLIENTS: u64 = 10;
/// These are the defaults of Elle's generator.
const LIVE_KEYS: u64 = 10;
const APPENDS_PER_KEY: usize = 32;
const MAX_STEPS: u64 = 4;
/// One transaction in this many gets no answer.
const UNKNOWN_PERIOD: u64 = 100;

struct NumberLabels;

impl HistoryLabels for NumberLabels {
    fn origin(&self, id: usize) -> String {
        id.to_string()
    }
}

/// One list of the simulated database.
#[derive(Default)]
struct SimulatedList {
    key: i64,
    elements: Vec<i64>,
    /// The transaction that appended each element.
    writers: Vec<u64>,
}

/// Simulates a database whose transactions overlap. Below serializability a read may miss the latest few commits, as
/// under read committed, which makes cycles everywhere.
fn simulate(level: ConsistencyLevel) -> TransactionHistory {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut history = TransactionHistory::new(TransactionDataModel::ListAppend);
    let mut lists: Vec<_> = (0..LIVE_KEYS as i64).map(|key| SimulatedList { key, ..Default::default() }).collect();
    for number in 0..TRANSACTIONS {
        let outcome = if number % UNKNOWN_PERIOD == 0 { HistoryOutcome::Unknown } else { HistoryOutcome::Ok };
        history.begin(
            OperationSpan { invoked: number, completed: number + CLIENTS - 1, outcome },
            Some((number % CLIENTS) as i64),
        );
        for _ in 0..=rng.next_u64() % MAX_STEPS {
            let list = &mut lists[(rng.next_u64() % LIVE_KEYS) as usize];
            if list.elements.len() == APPENDS_PER_KEY {
                *list = SimulatedList { key: list.key + LIVE_KEYS as i64, ..Default::default() };
            }
            if rng.next_u64() % 2 == 0 {
                list.elements.push(list.elements.len() as i64);
                list.writers.push(number);
                history.write(list.key, list.elements[list.elements.len() - 1]);
            } else {
                let is_current = level == ConsistencyLevel::StrictSerializable || list.writers.last() == Some(&number);
                let lag = if is_current { 0 } else { 1 + rng.next_u64() % (CLIENTS / 2) };
                history
                    .read(list.key, &list.elements[..list.writers.partition_point(|&writer| writer + lag <= number)]);
            }
        }
    }
    history
}

/// The peak resident size of this process, in megabytes.
fn peak_megabytes() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(kibibytes.context("the kernel gives no VmHWM")?.parse::<f64>()? * 1024.0 / 1e6)
}

pub fn run() -> Result<()> {
    println!("\nThe check of {TRANSACTIONS} transactions, with the making of their history in memory.\n");
    println!("| database | anomalies | s | MB |\n|---|---|---|---|");
    for level in [ConsistencyLevel::StrictSerializable, ConsistencyLevel::ReadCommitted] {
        // Writing 5 resets the peak to the present size.
        fs::write("/proc/self/clear_refs", "5")?;
        let start = Instant::now();
        let anomalies = check_transactions(&simulate(level), &NumberLabels)?;
        let seconds = start.elapsed().as_secs_f64();
        let is_serializable = anomalies.satisfies(ConsistencyLevel::Serializable);
        ensure!(
            anomalies.satisfies(level) && is_serializable == level.implies(ConsistencyLevel::Serializable),
            "wrong verdict"
        );
        let count: usize = anomalies.iter().map(|anomaly| anomaly.count).sum();
        println!("| {level} | {count} | {seconds:.1} | {:.0} |", peak_megabytes()?);
    }
    Ok(())
}

//! When faults fire.

use super::firing::{display_name, fire};
use crate::file::fault::Fault;
use crate::runner::{RunContextRef, RunPhase};
use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use regex::Regex;
use results::Value;
use rng::SeededRng;
use spec::values::duration_or_millis;
use std::cell::Cell;
use std::time::Duration;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

/// How often SQL is asked.
const SQL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How far a fault's trigger has come.
#[derive(Default)]
struct TriggerProgress {
    fire_count: Cell<u64>,
    has_met_until: Cell<bool>,
}

/// Until every fault is over and taken back.
pub async fn run_all(context: RunContextRef) -> Result<()> {
    try_join_all((0..context.variant.experiment.faults.len()).map(|index| run(context, index))).await?;
    // Until then, more can come from outside.
    context.wait_for_phase(RunPhase::Draining).await;
    for entry in context.faults.all() {
        entry.wait_for_status(|status| status.is_done).await;
    }
    Ok(())
}

pub async fn run(context: RunContextRef, index: usize) -> Result<()> {
    let entry = context.faults.get(index);
    if !context.owns_trigger(&entry.fault) {
        entry.status.send_modify(|status| status.is_done = true);
        return Ok(());
    }
    let (fault, progress, mut firings) = (&entry.fault, TriggerProgress::default(), JoinSet::new());
    tokio::select! {
        biased;
        () = context.wait_for_phase(RunPhase::Draining) => {}
        () = entry.wait_for_status(|status| status.is_cancelled) => {}
        ended = run_trigger(context, index, &progress, &mut firings) => {
            ended.with_context(|| display_name(fault, index))?;
            entry.status.send_modify(|status| status.is_settled = progress.fire_count.get() > 0);
        }
    }
    let TriggerProgress { fire_count: fired, has_met_until } = progress;
    let has_met_until = has_met_until.get();
    let never = match (&fault.when, &fault.on_log, &fault.after) {
        _ if entry.status.borrow().is_cancelled => None,
        _ if fired.get() > 0 && (has_met_until || fault.until.is_none()) => None,
        _ if fired.get() > 0 => Some("never met its until".into()),
        _ if has_met_until => Some("never fired: its until was true from the start".into()),
        (_, _, Some(other)) if !is_settled(context, other) => {
            Some(format!("never fired: {other} was not over in time"))
        }
        _ if fault.on_fault.is_some() => Some("never fired: nor did the fault that it follows, or not in time".into()),
        (Some(_), ..) => Some("never fired: its when was never true".into()),
        (_, Some(_), _) => Some("never fired: no log line matched".into()),
        _ if fault.on_mark.is_some() => Some("never fired: no node made that mark".into()),
        _ => Some("never fired: its time did not come".into()),
    };
    if let Some(never) = never {
        entry.record_failure(&context.recorder, format!("{} {never}.", display_name(fault, index)));
    }
    firings.join_all().await;
    entry.status.send_modify(|status| {
        status.is_done = true;
        status.is_settled |= status.is_cancelled && fired.get() > 0;
    });
    Ok(())
}

fn is_settled(context: RunContextRef, name: &str) -> bool {
    context.faults.index_of(name).is_some_and(|other| context.faults.get(other).status.borrow().is_settled)
}

/// Whether the first cell is true, as SQL sees it. No row is false.
async fn is_query_true(context: RunContextRef, sql: &str) -> Result<bool> {
    Ok(match context.recorder.query(sql).await?.rows.first().and_then(|row| row.first()) {
        None | Some(Value::Null | Value::Integer(0) | Value::Real(0.0)) => false,
        Some(_) => true,
    })
}

async fn wait_for_query(context: RunContextRef, sql: &str, wanted: bool) -> Result<()> {
    while is_query_true(context, sql).await? != wanted {
        sleep(SQL_POLL_INTERVAL).await;
    }
    Ok(())
}

/// Fires the fault as often as it is to, and returns when all that can be over is.
async fn run_trigger(
    context: RunContextRef,
    index: usize,
    progress: &TriggerProgress,
    firings: &mut JoinSet<()>,
) -> Result<()> {
    let (fault, fired) = (&context.faults.get(index).fault, &progress.fire_count);
    let (mut next, mut begun) =
        (context.instant_at(duration_or_millis(fault.at, 0)), context.applied_faults.subscribe());
    let slots = fault.weight.map(|_| super::faultload::firing_times(index, &context.variant.experiment, context.seed));
    if fault.is_from_outside {
        next = next.max(Instant::now());
    }
    sleep_until(next).await;
    if let Some(other) = fault.after.as_ref().and_then(|name| context.faults.index_of(name)) {
        context.faults.get(other).wait_for_status(|status| status.is_settled).await;
        next = Instant::now();
    }
    if fault.at.is_some() || fault.after.is_some() {
        // The faults that it would have followed before then are past.
        begun = begun.resubscribe();
    }
    let (unsettled, mut all_settled) = mpsc::unbounded_channel::<()>();
    let stream = |firing: u64| SeededRng::new(context.seed, (index as u64) << 32 | firing);
    let fire_all = async {
        let (mut rng, mut lines) = (stream(0), watch_log(context, fault)?);
        let repeats = fault.every.or(fault.random).is_some() || fault.until.is_some() || fault.on_fault.is_some();
        let times = slots.as_ref().map(|slots| slots.len() as u64).or(fault.times);
        // A fault with an interval and nothing to start from has its first after one.
        let mut is_due =
            fault.random.is_none() && (fault.every.is_none() || fault.at.is_some() || fault.after.is_some());
        while fired.get() < times.unwrap_or(if repeats { u64::MAX } else { 1 }) {
            if !std::mem::take(&mut is_due) {
                next += fault.every.or(fault.random).map_or(Duration::ZERO, |time| {
                    time.0.mul_f64(if fault.random.is_some() { rng.exponential() } else { 1.0 })
                });
                sleep_until(next).await;
            }
            if let Some(slots) = &slots {
                sleep_until(context.instant_at(slots[fired.get() as usize])).await;
            }
            let cause = match fault.on_fault.as_ref().and_then(|name| context.faults.index_of(name)) {
                Some(other) => Some(wait_for_targets_of(other, &mut begun).await?),
                None if fault.log_pattern().is_some() => lines.recv().await.map(|node| vec![node]),
                None => None,
            };
            if let Some(sql) = &fault.when {
                if fired.get() > 0 {
                    wait_for_query(context, sql, false).await?;
                }
                wait_for_query(context, sql, true).await?;
            }
            if let Some(wait) = fault.wait {
                sleep(wait.0).await;
            }
            fired.set(fired.get() + 1);
            let unsettled = unsettled.clone();
            firings.spawn_local(fire(context, index, cause, stream(fired.get()), move || drop(unsettled)));
        }
        Ok::<_, anyhow::Error>(false)
    };
    let has_met_until = match &fault.until {
        None => fire_all.await?,
        Some(sql) => tokio::select! {
            biased;
            met = wait_for_query(context, sql, true) => met.map(|()| true)?,
            ended = async { if is_query_true(context, sql).await? { Ok(true) } else { fire_all.await } } => ended?,
        },
    };
    progress.has_met_until.set(has_met_until);
    drop(unsettled);
    all_settled.recv().await;
    Ok(())
}

/// Of the next firing of the fault with this index.
async fn wait_for_targets_of(
    wanted: usize,
    begun: &mut broadcast::Receiver<(usize, Vec<usize>)>,
) -> Result<Vec<usize>> {
    loop {
        let (index, hit_hosts) = begun.recv().await.context("the faults that it follows come faster than its wait")?;
        if index == wanted {
            return Ok(hit_hosts);
        }
    }
}

/// The nodes whose logs match from now on. Matches that come while one is waiting count as that one.
fn watch_log(context: RunContextRef, fault: &Fault) -> Result<mpsc::Receiver<usize>> {
    let (sender, lines) = mpsc::channel(1);
    if let Some(pattern) = fault.log_pattern().as_deref().map(Regex::new).transpose()? {
        let nodes = context.variant.layout.resolve_or_all_nodes(&fault.log_nodes);
        context.watch_logs(move |node, line| {
            if nodes.contains(&node) && pattern.is_match(line) {
                let _ = sender.try_send(node);
            }
            !sender.is_closed()
        });
    }
    Ok(lines)
}

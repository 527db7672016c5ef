//! When faults fire.

use super::firing::{fire, title};
use crate::director::{Act, Shared};
use crate::file::fault::Fault;
use crate::file::values::or_millis;
use anyhow::{Context, Result};
use dice::Dice;
use futures_util::future::try_join_all;
use regex::Regex;
use results::Value;
use std::cell::Cell;
use std::time::Duration;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

/// How often SQL is asked.
const POLL: Duration = Duration::from_millis(50);

/// How far a fault's trigger has come.
#[derive(Default)]
struct Tally {
    fired: Cell<u64>,
    has_met_until: Cell<bool>,
}

/// Until every fault is over and taken back.
pub async fn run_all(stage: Shared) -> Result<()> {
    try_join_all((0..stage.variant.experiment.faults.len()).map(|index| run(stage, index))).await?;
    // Until then, more can come from outside.
    stage.until(Act::Draining).await;
    for entry in stage.roster.all() {
        entry.until(|standing| standing.is_done).await;
    }
    Ok(())
}

pub async fn run(stage: Shared, index: usize) -> Result<()> {
    let entry = stage.roster.get(index);
    if !stage.watches(&entry.fault) {
        entry.standing.send_modify(|standing| standing.is_done = true);
        return Ok(());
    }
    let (fault, tally, mut firings) = (&entry.fault, Tally::default(), JoinSet::new());
    tokio::select! {
        biased;
        () = stage.until(Act::Draining) => {}
        () = entry.until(|standing| standing.is_lifted) => {}
        ended = repeat(stage, index, &tally, &mut firings) => {
            ended.with_context(|| title(fault, index))?;
            entry.standing.send_modify(|standing| standing.is_over = tally.fired.get() > 0);
        }
    }
    let Tally { fired, has_met_until } = tally;
    let has_met_until = has_met_until.get();
    let never = match (&fault.when, &fault.on_log, &fault.after) {
        _ if entry.standing.borrow().is_lifted => None,
        _ if fired.get() > 0 && (has_met_until || fault.until.is_none()) => None,
        _ if fired.get() > 0 => Some("never met its until".into()),
        _ if has_met_until => Some("never fired: its until was true from the start".into()),
        (_, _, Some(other)) if !has_followed(stage, other) => {
            Some(format!("never fired: {other} was not over in time"))
        }
        _ if fault.on_fault.is_some() => Some("never fired: nor did the fault that it follows, or not in time".into()),
        (Some(_), ..) => Some("never fired: its when was never true".into()),
        (_, Some(_), _) => Some("never fired: no log line matched".into()),
        _ if fault.on_mark.is_some() => Some("never fired: no node made that mark".into()),
        _ => Some("never fired: its time did not come".into()),
    };
    if let Some(never) = never {
        entry.complain(&stage.recorder, format!("{} {never}.", title(fault, index)));
    }
    firings.join_all().await;
    entry.standing.send_modify(|standing| {
        standing.is_done = true;
        standing.is_over |= standing.is_lifted && fired.get() > 0;
    });
    Ok(())
}

fn has_followed(stage: Shared, name: &str) -> bool {
    stage.roster.position_of(name).is_some_and(|other| stage.roster.get(other).standing.borrow().is_over)
}

/// Whether the first cell is true, as SQL sees it. No row is false.
async fn holds(stage: Shared, sql: &str) -> Result<bool> {
    Ok(match stage.recorder.query(sql).await?.rows.first().and_then(|row| row.first()) {
        None | Some(Value::Null | Value::Integer(0) | Value::Real(0.0)) => false,
        Some(_) => true,
    })
}

async fn until_it_is(stage: Shared, sql: &str, wanted: bool) -> Result<()> {
    while holds(stage, sql).await? != wanted {
        sleep(POLL).await;
    }
    Ok(())
}

/// Fires the fault as often as it is to, and returns when all that can be over is.
async fn repeat(stage: Shared, index: usize, tally: &Tally, firings: &mut JoinSet<()>) -> Result<()> {
    let (fault, fired) = (&stage.roster.get(index).fault, &tally.fired);
    let (mut next, mut begun) = (stage.instant_of(or_millis(fault.at, 0)), stage.begun.subscribe());
    let slots = fault.weight.map(|_| super::faultload::times_of(index, &stage.variant.experiment, stage.seed));
    if fault.is_from_outside {
        next = next.max(Instant::now());
    }
    sleep_until(next).await;
    if let Some(other) = fault.after.as_ref().and_then(|name| stage.roster.position_of(name)) {
        stage.roster.get(other).until(|standing| standing.is_over).await;
        next = Instant::now();
    }
    if fault.at.is_some() || fault.after.is_some() {
        // The faults that it would have followed before then are past.
        begun = begun.resubscribe();
    }
    let (unsettled, mut all_settled) = mpsc::unbounded_channel::<()>();
    let stream = |firing: u64| Dice::new(stage.seed, (index as u64) << 32 | firing);
    let fire_all = async {
        let (mut dice, mut lines) = (stream(0), watch_log(stage, fault)?);
        let repeats = fault.every.or(fault.random).is_some() || fault.until.is_some() || fault.on_fault.is_some();
        let times = slots.as_ref().map(|slots| slots.len() as u64).or(fault.times);
        // A fault with an interval and nothing to start from has its first after one.
        let mut is_due =
            fault.random.is_none() && (fault.every.is_none() || fault.at.is_some() || fault.after.is_some());
        while fired.get() < times.unwrap_or(if repeats { u64::MAX } else { 1 }) {
            if !std::mem::take(&mut is_due) {
                next += fault.every.or(fault.random).map_or(Duration::ZERO, |time| {
                    time.0.mul_f64(if fault.random.is_some() { dice.exponential() } else { 1.0 })
                });
                sleep_until(next).await;
            }
            if let Some(slots) = &slots {
                sleep_until(stage.instant_of(slots[fired.get() as usize])).await;
            }
            let cause = match fault.on_fault.as_ref().and_then(|name| stage.roster.position_of(name)) {
                Some(other) => Some(victims_of(other, &mut begun).await?),
                None if fault.log_pattern().is_some() => lines.recv().await.map(|node| vec![node]),
                None => None,
            };
            if let Some(sql) = &fault.when {
                if fired.get() > 0 {
                    until_it_is(stage, sql, false).await?;
                }
                until_it_is(stage, sql, true).await?;
            }
            if let Some(wait) = fault.wait {
                sleep(wait.0).await;
            }
            fired.set(fired.get() + 1);
            let unsettled = unsettled.clone();
            firings.spawn_local(fire(stage, index, cause, stream(fired.get()), move || drop(unsettled)));
        }
        Ok::<_, anyhow::Error>(false)
    };
    let has_met_until = match &fault.until {
        None => fire_all.await?,
        Some(sql) => tokio::select! {
            biased;
            met = until_it_is(stage, sql, true) => met.map(|()| true)?,
            ended = async { if holds(stage, sql).await? { Ok(true) } else { fire_all.await } } => ended?,
        },
    };
    tally.has_met_until.set(has_met_until);
    drop(unsettled);
    all_settled.recv().await;
    Ok(())
}

/// Of the next firing of the fault with this index.
async fn victims_of(wanted: usize, begun: &mut broadcast::Receiver<(usize, Vec<usize>)>) -> Result<Vec<usize>> {
    loop {
        let (index, victims) = begun.recv().await.context("the faults that it follows come faster than its wait")?;
        if index == wanted {
            return Ok(victims);
        }
    }
}

/// The nodes whose logs match from now on. Matches that come while one is waiting count as that one.
fn watch_log(stage: Shared, fault: &Fault) -> Result<mpsc::Receiver<usize>> {
    let (sender, lines) = mpsc::channel(1);
    if let Some(pattern) = fault.log_pattern().as_deref().map(Regex::new).transpose()? {
        let nodes = stage.variant.layout.named_or_nodes(&fault.log_nodes);
        stage.watch_logs(move |node, line| {
            if nodes.contains(&node) && pattern.is_match(line) {
                let _ = sender.try_send(node);
            }
            !sender.is_closed()
        });
    }
    Ok(lines)
}

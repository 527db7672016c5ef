//! Finds the mistakes in a fault before anything starts.

use super::{Needs, is_on_links, live, plan, reach, steps, targets, traits};
use crate::file::fault::{BitModel, Fault, Kind, Shape};
use crate::file::values::{Pick, or_millis};
use crate::file::{Checker, Verdict};
use dice::Dice;

#[rustfmt::skip]
const COMMON_KEYS: &[&str] = &[
    "variants",
    "on_fault", "weight", "corrective", "on_mark",
    "kind", "name", "for", "at", "every", "random", "after", "on_log", "log_nodes", "when", "wait", "until", "times", "optional",
];

pub fn check(checker: &Checker, index: usize) -> Verdict {
    let (fault, table) = (&checker.experiment.faults[index], format!("faults/{index}"));
    let ((needs, own), kind) = (traits(fault.kind), fault.kind.name());
    let target: &[&str] = if needs == Needs::Workload { &[] } else { &["target"] };
    checker.only_keys(&table, &format!("a {kind} fault"), &[COMMON_KEYS, own, target].concat())?;
    let variants = checker.experiment.variants.keys().map(String::as_str);
    for pattern in
        fault.variants.iter().filter(|pattern| !variants.clone().any(|name| crate::file::fits(pattern, name)))
    {
        checker.one_of(&format!("{table}/variants"), "variant", pattern, variants.clone())?;
    }
    check_trigger(checker, &table, index)?;
    check_parameters(checker, &table, fault)?;
    check_target(checker, &table, fault)?;
    super::objection_on_existing(fault, checker.layout).map_or(Ok(()), |why| checker.require(false, &table, why))
}

fn check_trigger(checker: &Checker, table: &str, index: usize) -> Verdict {
    let (faults, key) = (&checker.experiment.faults, |rest: &str| format!("{table}/{rest}"));
    let (fault, duration) = (&faults[index], or_millis(checker.experiment.duration, 0));
    let triggers = [
        fault.every.is_some(),
        fault.random.is_some(),
        fault.on_log.is_some(),
        fault.on_mark.is_some(),
        fault.when.is_some(),
        fault.on_fault.is_some(),
    ];
    let count = triggers.iter().filter(|&&given| given).count();
    checker.require(count <= 1, table, "a fault has just one of every, random, on_log, on_mark, on_fault and when")?;
    checker.require(
        count == 1 || fault.until.is_none(),
        &key("until"),
        "until is for a fault that repeats; add every or random",
    )?;
    checker.require(
        fault.times.is_none_or(|times| times == 1 || (times > 1 && count == 1)),
        &key("times"),
        "times is from 1, and above 1 it needs every, random, on_log, on_mark or when",
    )?;
    checker.require(
        fault.log_nodes.is_empty() || fault.log_pattern().is_some(),
        &key("log_nodes"),
        "log_nodes needs on_log or on_mark",
    )?;
    let earliest = or_millis(fault.at.or(fault.every.filter(|_| fault.after.is_none())), 0) + or_millis(fault.wait, 0);
    let message = format!("this fault would not fire before {earliest:?}, and the duration is {duration:?}");
    checker.require(earliest < duration || fault.optional || !fault.is_in(checker.variant), &key("at"), message)?;
    checker.interval(&key("every"), fault.every)?;
    checker.interval(&key("random"), fault.random)?;
    checker.pattern(&key("on_log"), fault.on_log.as_ref())?;
    checker.require(
        fault.on_mark.as_ref().is_none_or(|name| (1..=64).contains(&name.len()) && !name.contains(':')),
        &key("on_mark"),
        "a mark's name has 1 to 64 bytes, and a dot for each colon that the program gives it",
    )?;
    checker.names(&key("log_nodes"), &fault.log_nodes, false)?;
    for (name, sql) in [("when", &fault.when), ("until", &fault.until)] {
        let is_query = |sql: &String| {
            ["select", "with", "values", "--", "/*"]
                .iter()
                .any(|start| sql.trim_start().to_lowercase().starts_with(start))
        };
        let message = format!("{name} is a whole query, such as \"SELECT avg(cpu) > 0.5 FROM nodes\"");
        checker.require(sql.as_ref().is_none_or(is_query), &key(name), message)?;
        sql.iter().try_for_each(|sql| checker.sql(&key(name), sql))?;
    }
    let is_taken = fault.name.is_some() && faults[..index].iter().any(|other| other.name == fault.name);
    checker.require(!is_taken, &key("name"), "an earlier fault has this name too")?;
    let names = faults.iter().filter_map(|other| other.name.as_deref());
    fault
        .after
        .iter()
        .try_for_each(|name| checker.one_of(&key("after"), "fault with the name", name, names.clone()))?;
    let others = names.filter(|&name| Some(name) != fault.name.as_deref());
    fault
        .on_fault
        .iter()
        .try_for_each(|name| checker.one_of(&key("on_fault"), "other fault with the name", name, others.clone()))?;
    let earlier = |fault: &&Fault| faults.iter().find(|other| other.name.is_some() && other.name == fault.after);
    let mut chain = std::iter::successors(earlier(&fault), earlier).take(faults.len());
    checker.require(!chain.any(|other| other.name == fault.name), &key("after"), "this fault would wait for itself")?;
    let never_ends = |other: &Fault| {
        (other.every.or(other.random).is_some() || other.on_fault.is_some())
            && other.times.is_none()
            && other.until.is_none()
    };
    checker.require(
        !earlier(&fault).is_some_and(never_ends),
        &key("after"),
        "that fault repeats to the end; give it times or until",
    )
}

fn check_parameters(checker: &Checker, table: &str, fault: &Fault) -> Verdict {
    let (key, kind) = (|rest: &str| format!("{table}/{rest}"), fault.kind.name());
    let needs = |name: &str| {
        checker.require(checker.has_key(table, name), table, format!("a {kind} fault needs the key {name}"))
    };
    checker.names(&key("peers"), &fault.peers, true)?;
    if let Some(Err((wrong, why))) =
        (!is_on_links(fault) && fault.kind != Kind::Message).then(|| steps(fault, &mut Dice::new(0, 0)))
    {
        checker.require(false, &key(wrong), why)?;
    }
    match fault.kind {
        Kind::Partition => {
            let splits = matches!(fault.shape, Shape::Halves | Shape::Bridge);
            checker.require(
                !splits || fault.peers.is_empty(),
                &key("peers"),
                "this shape splits its target, and has no peers",
            )
        }
        Kind::Congestion => {
            let of_network = checker
                .experiment
                .network
                .iter()
                .flat_map(|it| it.links.iter().map(|link| link.bandwidth).chain([it.bandwidth]));
            let has_bandwidth = of_network.chain([fault.bandwidth]).any(|bandwidth| bandwidth.is_some());
            checker.require(has_bandwidth, table, "congestion needs a bandwidth to fill, here or in [network]")?;
            checker.require(
                fault.traffic.is_some_and(|share| share.0 > 0.0),
                &key("traffic"),
                "congestion needs traffic, a share of the bandwidth such as \"95%\"",
            )
        }
        Kind::Rate => {
            checker.require(
                checker.layout.workload().is_some(),
                table,
                "there is no [workload] whose rate could change",
            )?;
            let given: Vec<_> = fault.rate.into_iter().chain(fault.factor).collect();
            checker.require(
                matches!(given[..], [0.0..1e9]),
                table,
                "a rate fault needs either rate or factor, from 0 up",
            )
        }
        Kind::Flip => {
            checker.require(fault.length.is_none(), &key("for"), "a flip cannot be taken back; leave out for")?;
            checker.require(
                fault.region.is_empty() || matches!(fault.model, BitModel::Mem),
                &key("region"),
                "region is for model = \"mem\"",
            )?;
            checker.require(
                fault.bits.is_none_or(|bits| (1..=64).contains(&bits)),
                &key("bits"),
                "bits is from 1 to 64",
            )
        }
        Kind::Syscall => live::calls_of(fault).validate().or_else(|error| {
            let message = error.to_string();
            let (option, reason) = message.trim_start_matches("--").split_once([':', ' ']).unwrap_or_default();
            checker.require(false, &key(option), reason.trim())
        }),
        Kind::Device => {
            let known =
                sandbox::HARMLESS_DEVICES.into_iter().chain(checker.experiment.devices.iter().map(String::as_str));
            fault
                .device
                .iter()
                .try_for_each(|it| checker.one_of(&key("device"), "device on the nodes named", it, known.clone()))
        }
        Kind::Message => super::message::check(checker, table, fault),
        Kind::Misconfigure => checker.pattern(&key("replace"), fault.replace.as_ref()),
        _ if is_on_links(fault) => {
            needs(kind)?;
            checker.require(
                fault.over(Default::default()) != Default::default(),
                &key(kind),
                "this would change nothing",
            )
        }
        _ => Ok(()),
    }
}

fn check_target(checker: &Checker, table: &str, fault: &Fault) -> Verdict {
    let (needs, layout, key) = (traits(fault.kind).0, checker.layout, format!("{table}/target"));
    let splits = matches!(fault.shape, Shape::Halves | Shape::Bridge);
    let has_default = needs == Needs::Workload
        || fault.log_pattern().is_some()
        || fault.on_fault.is_some()
        || (is_on_links(fault) && (fault.kind != Kind::Partition || splits));
    checker.require(
        fault.target.is_some() || has_default,
        table,
        format!("a {} fault needs a target", fault.kind.name()),
    )?;
    let selection = fault.target.as_ref().map(|target| target.0.clone()).unwrap_or_default();
    checker.names(&key, &selection.group, needs == Needs::AnyHost)?;
    checker.sites(&key, &selection.site)?;
    selection
        .condition
        .iter()
        .try_for_each(|condition| checker.sql(&format!("{key}/where"), &targets::query(condition)))?;
    let hosts = targets::candidates(&selection, layout);
    checker.require(!hosts.is_empty(), &key, "no node of that group is at that site")?;
    let judged = checker.experiment.benchmark.iter().filter(|it| !it.internal).flat_map(|it| layout.named(&it.target));
    let is_inside = |host: &usize| matches!(fault.kind, Kind::Flip | Kind::Syscall) && hosts.contains(host);
    if let Some(host) = judged.into_iter().find(is_inside) {
        let why = format!(
            "{} is the benchmark's target, and this fault goes inside it; aim it elsewhere, or say internal = true in [benchmark]",
            layout.hosts[host].name
        );
        checker.require(false, &key, why)?;
    }
    let clocks = checker.experiment.faults.iter().filter(|it| it.kind == Kind::Clock && it.is_in(checker.variant));
    let traces = matches!(fault.kind, Kind::Flip | Kind::Syscall) && fault.is_in(checker.variant);
    checker.require(
        !traces || !clocks.flat_map(|clock| reach(clock, layout)).any(|host| hosts.contains(&host)),
        &key,
        "this and a clock fault would both have to trace the same node; aim them at different ones",
    )?;
    if let Some(Pick::Count(count)) = selection.pick {
        checker.require(count <= hosts.len(), &key, format!("it picks {count} nodes out of {}", hosts.len()))?;
    }
    let can_be_away = hosts.iter().any(|&host| layout.hosts[host].is_spare)
        || checker.experiment.faults.iter().any(|other| other.kind == Kind::Leave);
    checker.require(
        needs != Needs::AbsentNode || can_be_away,
        &key,
        "no node there is away and could join; give its group spare = 1",
    )?;
    let is_settled = selection.condition.is_none()
        && selection.pick.is_none()
        && (fault.target.is_some() || fault.log_pattern().or(fault.on_fault.clone()).is_none());
    let planned = plan(fault, &hosts, layout, &mut Dice::new(0, 0)).err().filter(|_| is_settled);
    planned.map_or(Ok(()), |error| checker.require(false, &key, error.to_string()))
}

//! Finds the mistakes in a fault before anything starts.

use super::{TargetRequirement, is_link_fault, live, plan, possible_targets, requirement_and_keys, steps, targets};
use crate::file::Validator;
use crate::file::fault::{BitFlipModel, Fault, FaultKind, PartitionShape};
use rng::SeededRng;
use spec::ValidationResult;
use spec::values::{TargetCount, duration_or_millis};

#[rustfmt::skip]
const COMMON_KEYS: &[&str] = &[
    "variants",
    "on_fault", "weight", "corrective", "on_mark",
    "kind", "name", "for", "at", "every", "random", "after", "on_log", "log_nodes", "when", "wait", "until", "times", "optional",
];

pub fn validate(validator: &Validator, index: usize) -> ValidationResult {
    let (fault, table) = (&validator.experiment.faults[index], format!("faults/{index}"));
    let ((needs, own), kind) = (requirement_and_keys(fault.kind), fault.kind.name());
    let target: &[&str] = if needs == TargetRequirement::Workload { &[] } else { &["target"] };
    validator.require_only_keys(&table, &format!("a {kind} fault"), &[COMMON_KEYS, own, target].concat())?;
    let variants = validator.experiment.variants.keys().map(String::as_str);
    for pattern in fault
        .variants
        .iter()
        .filter(|pattern| !variants.clone().any(|name| crate::file::matches_wildcard(pattern, name)))
    {
        validator.require_one_of(&format!("{table}/variants"), "variant", pattern, variants.clone())?;
    }
    validate_trigger(validator, &table, index)?;
    validate_parameters(validator, &table, fault)?;
    validate_target(validator, &table, fault)?;
    super::unsupported_on_external(fault, validator.layout).map_or(Ok(()), |why| validator.require(false, &table, why))
}

fn validate_trigger(validator: &Validator, table: &str, index: usize) -> ValidationResult {
    let (faults, key) = (&validator.experiment.faults, |rest: &str| format!("{table}/{rest}"));
    let (fault, duration) = (&faults[index], duration_or_millis(validator.experiment.duration, 0));
    let triggers = [
        fault.every.is_some(),
        fault.random.is_some(),
        fault.on_log.is_some(),
        fault.on_mark.is_some(),
        fault.when.is_some(),
        fault.on_fault.is_some(),
    ];
    let count = triggers.iter().filter(|&&given| given).count();
    validator.require(
        count <= 1,
        table,
        "a fault has just one of every, random, on_log, on_mark, on_fault and when",
    )?;
    validator.require(
        count == 1 || fault.until.is_none(),
        &key("until"),
        "until is for a fault that repeats; add every or random",
    )?;
    validator.require(
        fault.times.is_none_or(|times| times == 1 || (times > 1 && count == 1)),
        &key("times"),
        "times is from 1, and above 1 it needs every, random, on_log, on_mark or when",
    )?;
    validator.require(
        fault.log_nodes.is_empty() || fault.log_pattern().is_some(),
        &key("log_nodes"),
        "log_nodes needs on_log or on_mark",
    )?;
    let earliest = duration_or_millis(fault.at.or(fault.every.filter(|_| fault.after.is_none())), 0)
        + duration_or_millis(fault.wait, 0);
    let message = format!("this fault would not fire before {earliest:?}, and the duration is {duration:?}");
    validator.require(earliest < duration || fault.optional || !fault.is_in(validator.variant), &key("at"), message)?;
    validator.validate_interval(&key("every"), fault.every)?;
    validator.validate_interval(&key("random"), fault.random)?;
    validator.validate_regex(&key("on_log"), fault.on_log.as_ref())?;
    validator.require(
        fault.on_mark.as_ref().is_none_or(|name| (1..=64).contains(&name.len()) && !name.contains(':')),
        &key("on_mark"),
        "a mark's name has 1 to 64 bytes, and a dot for each colon that the program gives it",
    )?;
    validator.validate_host_names(&key("log_nodes"), &fault.log_nodes, false)?;
    for (name, sql) in [("when", &fault.when), ("until", &fault.until)] {
        let is_query = |sql: &String| {
            ["select", "with", "values", "--", "/*"]
                .iter()
                .any(|start| sql.trim_start().to_lowercase().starts_with(start))
        };
        let message = format!("{name} is a whole query, such as \"SELECT avg(cpu) > 0.5 FROM nodes\"");
        validator.require(sql.as_ref().is_none_or(is_query), &key(name), message)?;
        sql.iter().try_for_each(|sql| validator.validate_sql(&key(name), sql))?;
    }
    let is_taken = fault.name.is_some() && faults[..index].iter().any(|other| other.name == fault.name);
    validator.require(!is_taken, &key("name"), "an earlier fault has this name too")?;
    let names = faults.iter().filter_map(|other| other.name.as_deref());
    fault
        .after
        .iter()
        .try_for_each(|name| validator.require_one_of(&key("after"), "fault with the name", name, names.clone()))?;
    let others = names.filter(|&name| Some(name) != fault.name.as_deref());
    fault.on_fault.iter().try_for_each(|name| {
        validator.require_one_of(&key("on_fault"), "other fault with the name", name, others.clone())
    })?;
    let earlier = |fault: &&Fault| faults.iter().find(|other| other.name.is_some() && other.name == fault.after);
    let mut chain = std::iter::successors(earlier(&fault), earlier).take(faults.len());
    validator.require(
        !chain.any(|other| other.name == fault.name),
        &key("after"),
        "this fault would wait for itself",
    )?;
    let never_ends = |other: &Fault| {
        (other.every.or(other.random).is_some() || other.on_fault.is_some())
            && other.times.is_none()
            && other.until.is_none()
    };
    validator.require(
        !earlier(&fault).is_some_and(never_ends),
        &key("after"),
        "that fault repeats to the end; give it times or until",
    )
}

fn validate_parameters(validator: &Validator, table: &str, fault: &Fault) -> ValidationResult {
    let (key, kind) = (|rest: &str| format!("{table}/{rest}"), fault.kind.name());
    let needs = |name: &str| {
        validator.require(validator.has_key(table, name), table, format!("a {kind} fault needs the key {name}"))
    };
    validator.validate_host_names(&key("peers"), &fault.peers, true)?;
    if let Some(Err((wrong, why))) =
        (!is_link_fault(fault) && fault.kind != FaultKind::Message).then(|| steps(fault, &mut SeededRng::new(0, 0)))
    {
        validator.require(false, &key(wrong), why)?;
    }
    match fault.kind {
        FaultKind::Partition => {
            let splits = matches!(fault.shape, PartitionShape::Halves | PartitionShape::Bridge);
            validator.require(
                !splits || fault.peers.is_empty(),
                &key("peers"),
                "this shape splits its target, and has no peers",
            )
        }
        FaultKind::Congestion => {
            let of_network = validator
                .experiment
                .network
                .iter()
                .flat_map(|it| it.links.iter().map(|link| link.bandwidth).chain([it.bandwidth]));
            let has_bandwidth = of_network.chain([fault.bandwidth]).any(|bandwidth| bandwidth.is_some());
            validator.require(has_bandwidth, table, "congestion needs a bandwidth to fill, here or in [network]")?;
            validator.require(
                fault.traffic.is_some_and(|share| share.0 > 0.0),
                &key("traffic"),
                "congestion needs traffic, a share of the bandwidth such as \"95%\"",
            )
        }
        FaultKind::Rate => {
            validator.require(
                validator.layout.workload_host().is_some(),
                table,
                "there is no [workload] whose rate could change",
            )?;
            let given: Vec<_> = fault.rate.into_iter().chain(fault.factor).collect();
            validator.require(
                matches!(given[..], [0.0..1e9]),
                table,
                "a rate fault needs either rate or factor, from 0 up",
            )
        }
        FaultKind::Flip => {
            validator.require(fault.length.is_none(), &key("for"), "a flip cannot be taken back; leave out for")?;
            validator.require(
                fault.region.is_empty() || matches!(fault.model, BitFlipModel::Mem),
                &key("region"),
                "region is for model = \"mem\"",
            )?;
            validator.require(
                fault.bits.is_none_or(|bits| (1..=64).contains(&bits)),
                &key("bits"),
                "bits is from 1 to 64",
            )
        }
        FaultKind::Syscall => live::failing_calls_config(fault).validate().or_else(|error| {
            let message = error.to_string();
            let (option, reason) = message.trim_start_matches("--").split_once([':', ' ']).unwrap_or_default();
            validator.require(false, &key(option), reason.trim())
        }),
        FaultKind::Device => {
            let known =
                sandbox::SAFE_DEVICES.into_iter().chain(validator.experiment.devices.iter().map(String::as_str));
            fault.device.iter().try_for_each(|it| {
                validator.require_one_of(&key("device"), "device on the nodes named", it, known.clone())
            })
        }
        FaultKind::Message => super::message::validate(validator, table, fault),
        FaultKind::Misconfigure => validator.validate_regex(&key("replace"), fault.replace.as_ref()),
        _ if is_link_fault(fault) => {
            needs(kind)?;
            validator.require(
                fault.over(Default::default()) != Default::default(),
                &key(kind),
                "this would change nothing",
            )
        }
        _ => Ok(()),
    }
}

fn validate_target(validator: &Validator, table: &str, fault: &Fault) -> ValidationResult {
    let (needs, layout, key) = (requirement_and_keys(fault.kind).0, validator.layout, format!("{table}/target"));
    let splits = matches!(fault.shape, PartitionShape::Halves | PartitionShape::Bridge);
    let has_default = needs == TargetRequirement::Workload
        || fault.log_pattern().is_some()
        || fault.on_fault.is_some()
        || (is_link_fault(fault) && (fault.kind != FaultKind::Partition || splits));
    validator.require(
        fault.target.is_some() || has_default,
        table,
        format!("a {} fault needs a target", fault.kind.name()),
    )?;
    let selection = fault.target.as_ref().map(|target| target.0.clone()).unwrap_or_default();
    validator.validate_host_names(&key, &selection.group, needs == TargetRequirement::AnyHost)?;
    validator.validate_sites(&key, &selection.site)?;
    selection.condition.iter().try_for_each(|condition| {
        validator.validate_sql(&format!("{key}/where"), &targets::selection_query(condition))
    })?;
    let hosts = targets::candidates(&selection, layout);
    validator.require(!hosts.is_empty(), &key, "no node of that group is at that site")?;
    let judged =
        validator.experiment.benchmark.iter().filter(|it| !it.internal).flat_map(|it| layout.resolve(&it.target));
    let is_inside = |host: &usize| matches!(fault.kind, FaultKind::Flip | FaultKind::Syscall) && hosts.contains(host);
    if let Some(host) = judged.into_iter().find(is_inside) {
        let why = format!(
            "{} is the benchmark's target, and this fault goes inside it; aim it elsewhere, or say internal = true in [benchmark]",
            layout.hosts[host].name
        );
        validator.require(false, &key, why)?;
    }
    let clocks =
        validator.experiment.faults.iter().filter(|it| it.kind == FaultKind::Clock && it.is_in(validator.variant));
    let traces = matches!(fault.kind, FaultKind::Flip | FaultKind::Syscall) && fault.is_in(validator.variant);
    validator.require(
        !traces || !clocks.flat_map(|clock| possible_targets(clock, layout)).any(|host| hosts.contains(&host)),
        &key,
        "this and a clock fault would both have to trace the same node; aim them at different ones",
    )?;
    if let Some(TargetCount::Count(count)) = selection.pick {
        validator.require(count <= hosts.len(), &key, format!("it picks {count} nodes out of {}", hosts.len()))?;
    }
    let can_be_away = hosts.iter().any(|&host| layout.hosts[host].is_spare)
        || validator.experiment.faults.iter().any(|other| other.kind == FaultKind::Leave);
    validator.require(
        needs != TargetRequirement::AbsentNode || can_be_away,
        &key,
        "no node there is away and could join; give its group spare = 1",
    )?;
    let is_settled = selection.condition.is_none()
        && selection.pick.is_none()
        && (fault.target.is_some() || fault.log_pattern().or(fault.on_fault.clone()).is_none());
    let planned = plan(fault, &hosts, layout, &mut SeededRng::new(0, 0)).err().filter(|_| is_settled);
    planned.map_or(Ok(()), |error| validator.require(false, &key, error.to_string()))
}

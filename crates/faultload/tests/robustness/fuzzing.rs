//! Damages valid files at random. A parser may take or refuse each, but must not panic, and must say what is wrong.
//!
//! The proxy's codecs and the workloads' readers of replies are fuzzed in their own crates.

use crate::random::TestRng;
use crate::samples::*;
use crate::support::{TestEnvironment, scale_by_effort, wait_until};
use checkers::find_violation;
use checkers::jepsen::{JepsenFindings, JepsenHistory, JepsenModel};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0", "1", "-1", "0.0000000001", "65536", "4294967296", "9223372036854775807", "18446744073709551615",
    "99999999999999999999999", "1e308", "1e999", "nan", "inf",
];
#[rustfmt::skip]
const TOKENS: &[&str] = &[
    "", "[", "]", "{", "}", "(", "\"", "'", "\\", "#", "#_", ",", ";", "=", "%", "$", "*", "\n", "\r", "\0", "é", "𝄞",
    "\u{feff}", "\"\"", "[]", "{}", "nil", "null", "true",
];

fn damage(text: &str, chance: &mut TestRng) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    // Most changes keep to the syntax, or the checks behind it would seldom be reached.
    for _ in 0..=chance.below(3) {
        let mut run_of = |belongs: fn(&u8) -> bool| {
            let inside: Vec<_> = (0..bytes.len()).filter(|&at| belongs(&bytes[at])).collect();
            let at = inside.get(chance.below(inside.len())).copied().unwrap_or(0);
            let before = bytes[..at].iter().rev().take_while(|byte| belongs(byte)).count();
            at - before..at + bytes[at..].iter().take_while(|byte| belongs(byte)).count()
        };
        let (number, word, other) =
            (run_of(u8::is_ascii_digit), run_of(u8::is_ascii_alphanumeric), run_of(u8::is_ascii_alphanumeric));
        let (line, at) = (run_of(|&byte| byte != b'\n'), chance.below(bytes.len() + 1));
        let (place, new): (_, Vec<u8>) = match chance.below(10) {
            0..4 => (number, chance.pick(NUMBERS).as_bytes().into()),
            4 => (word, bytes[other].into()),
            5 => (word, chance.pick(TOKENS).as_bytes().into()),
            6 => (at..at, chance.pick(TOKENS).as_bytes().into()),
            7 => (line.clone(), [&bytes[line], b"\n"].concat().repeat(2 * chance.below(2))),
            8 => (at..bytes.len().min(at + 1), vec![chance.below(256) as u8]),
            _ => (at..bytes.len(), Vec::new()),
        };
        bytes.splice(place, new);
    }
    bytes
}

fn fuzz(samples: &[&str], count: usize, mut read: impl FnMut(&Path) -> anyhow::Result<()>) {
    let (env, mut chance, mut verdicts) = (TestEnvironment::new(), TestRng::new(), [0; 2]);
    let path = env.path("input");
    for sample in samples {
        env.write("input", sample);
        read(&path).unwrap();
    }
    for _ in 0..scale_by_effort(count) {
        let bytes = damage(chance.pick::<&str>(samples), &mut chance);
        env.write("input", &bytes);
        let shown = String::from_utf8_lossy(&bytes);
        let outcome = catch_unwind(AssertUnwindSafe(|| read(&path))).unwrap_or_else(|_| panic!("on this:\n{shown}"));
        verdicts[usize::from(outcome.is_ok())] += 1;
        assert!(outcome.err().is_none_or(|error| format!("{error:#}").contains(' ')), "no reason for:\n{shown}");
    }
    assert!(verdicts.iter().all(|&some| some > count / 50), "refused and taken: {verdicts:?}");
}

#[test]
fn histories() {
    fuzz(&[EDN, JSON_LINES], 5000, |path| {
        let history =
            JepsenHistory::parse(&std::fs::read_to_string(path)?, &serde_json::Value::Null, Default::default())?;
        for register in history.registers.values() {
            assert!(find_violation(&register.operations, history.initial, Duration::from_secs(60)).is_ok());
        }
        Ok(())
    });
}

#[test]
fn histories_of_other_kinds() {
    fuzz(OTHER_HISTORIES, 4000, |path| {
        let text = std::fs::read_to_string(path)?;
        match JepsenModel::recognize(&text) {
            JepsenModel::Mutex => JepsenHistory::parse_locks(&text, Default::default()).map(drop),
            model => JepsenFindings::find(&text, model, &Default::default()).map(drop),
        }
    });
}

#[test]
fn lists_of_faults() {
    fuzz(&[FAULT_LIST], 5000, |path| models::read_fault_list(path).map(drop));
}

#[test]
fn experiments() {
    let mut samples = vec![SERVICE; 4];
    // The others name users and devices that a machine may lack.
    let standard = benchmarks::ALL.iter().filter(|it| ["etcd", "redis-sentinel"].contains(&it.name));
    samples.extend(standard.map(|benchmark| benchmark.files[0].1));
    fuzz(&samples, 500, |path| {
        experiment::ExperimentFile::load(path, &[], experiment::ExperimentPurpose::Either).map(drop)
    });
}

#[test]
fn campaigns_in_files_with_the_options_of_inject() {
    let env = TestEnvironment::new();
    let sample = "[program]\ncommand = ['true']\nmodel = ['reg:3', 'mem', 'syscall', 'call']\nmargin = '1%'\nseed = 2\nbits = 2\n\
        errors = ['EIO']\nreturns = ['-1']\npath = ['*.a']\ndelay = '5s'\ntolerance = 1e-9\nmask = ['a{2}']\ntimeout = '3s'\n";
    fuzz(&[sample], 150, |path| {
        let said = env.run(&format!("faultload validate {}", path.display()));
        assert!(matches!(said.status, Some(0 | 2)), "{said:#?}");
        anyhow::ensure!(said.status == Some(0), said.stderr);
        Ok(())
    });
}

#[test]
fn toxics_and_rules() {
    let env = TestEnvironment::new();
    env.write("proxies", proxies());
    env.write("said", "");
    let _proxy = env.spawn("faultload proxy --port 0 --config proxies > said 2> /dev/null");
    let said = || std::fs::read_to_string(env.path("said")).unwrap();
    wait_until("it listens", || said().ends_with('\n'));
    let address = said().trim().rsplit('/').next().unwrap().to_owned();
    let post = |path: &str, body: &[u8]| {
        let (mut stream, mut answer) = (TcpStream::connect(&address).unwrap(), String::new());
        let head = format!("POST {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(matches!(&answer[9..10], "2" | "4"), "{answer}");
        anyhow::ensure!(&answer[9..10] == "2", answer);
        Ok(())
    };
    for (sample, path) in [(TOXIC, "/proxies/p/toxics"), (RULE, "/proxies/p/rules")] {
        fuzz(&[sample], 400, |file| post("/reset", b"").and_then(|()| post(path, &std::fs::read(file)?)));
    }
}

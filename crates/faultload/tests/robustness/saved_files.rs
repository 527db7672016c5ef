//! Input files give the same result whatever their encoding and line endings, and files beyond a limit are refused.

use crate::samples::*;
use crate::support::{TestEnvironment, assert_contains_all, wait_until};
use std::fs;

/// Asserts that `result` is the same for the text saved plainly, as Windows would save it, in UTF-16, and without its
/// final newline. `result` gets the file's path, quoted for a shell.
fn assert_same_however_saved(env: &TestEnvironment, text: &str, result: impl Fn(&str) -> String) {
    env.write("plain", text);
    let (expected, windows) = (result("plain"), format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::create_dir(env.path("mes données")).unwrap();
    for bytes in [windows.as_bytes(), &utf16, text.trim_end().as_bytes()] {
        env.write("mes données/l'été 1", bytes);
        assert_eq!(result("\"mes données/l'été 1\""), expected, "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_history_gets_the_same_counterexample() {
    for history in [EDN, JSON_LINES] {
        let env = TestEnvironment::new();
        assert_same_however_saved(&env, history, |path| {
            env.run(&format!("faultload judge {path} --json")).assert_exit_code(1).stdout
        });
    }
}

#[test]
fn a_campaign_and_a_list_of_faults_give_the_same_faults() {
    for (text, command) in [(CAMPAIGN, "run {}"), (FAULT_LIST, "inject --faults {} -- true")] {
        let env = TestEnvironment::new();
        assert_same_however_saved(&env, text, |path| {
            let command = command.replacen(' ', " --out ../results/r.db --overwrite ", 1).replace("{}", path);
            env.run(&format!("faultload {command}")).assert_success();
            // The directory is in the environment, and so moves the moments of random faults.
            let listed = if text == CAMPAIGN { "id" } else { "instruction || fault" };
            env.results("../results/r.db").query_column(&format!("SELECT {listed} FROM injections"))
        });
    }
}

#[test]
fn a_config_gives_the_same_proxies() {
    let env = TestEnvironment::new();
    assert_same_however_saved(&env, &proxies(), |path| {
        env.write("output", "");
        let mut proxy = env.spawn(&format!("faultload proxy --port 0 --config {path} > output"));
        wait_until("it listens", || env.path("output").metadata().unwrap().len() > 0 || !proxy.is_alive());
        let ask = "api=$(cut -d ' ' -f 5 output)/proxies/p; curl -sf --noproxy '*' $api/toxics $api/rules";
        let output = env.run(ask).assert_success().stdout;
        assert_contains_all(&output, &["é", "S*T"]);
        output
    });
}

#[test]
fn a_file_that_is_too_large_or_no_text_is_refused() {
    let env = TestEnvironment::new();
    env.write("latin-1", b"#\n# caf\xe9\n");
    fs::File::create(env.path("huge")).unwrap().set_len(1 << 40).unwrap();
    for (command, limit) in [
        ("validate {}", "1 MiB"),
        ("proxy --port 0 --config {}", "16 MiB"),
        ("inject --faults {} -- true", "64 MiB"),
        ("judge {}", "512 MiB"),
    ] {
        let given = |path| format!("faultload {}", command.replace("{}", path));
        env.assert_rejected(&given("huge"), &["huge", limit]);
        env.assert_rejected(&given("latin-1"), &["latin-1", "line 2", "save it as UTF-8"]);
    }
    env.assert_rejected("faultload proxy --port 0 --config /dev/zero", &["16 MiB"]);
}

#[test]
fn an_experiment_past_a_limit_is_refused() {
    let env = TestEnvironment::new();
    let many = |count, table: &str| (0..count).map(|n: usize| table.replace('#', &n.to_string())).collect::<String>();
    let validate = |rest: String| {
        env.write("e.toml", format!("duration = '5s'\nnodes.a.command = 'true'\n{rest}"));
        "faultload validate e.toml"
    };
    let fault = "[[faults]]\nkind = 'pause'\ntarget = 'a'\n";
    for (rest, piece) in [
        (many(1001, "[variants.v#]\n"), "at most 1000 variants"),
        (many(5001, fault), "at most 5000 faults"),
        (many(501, "sensors.s#.command = 'true'\n"), "at most 500 sensors"),
        (many(501, "measures.m# = 'SELECT 1'\n"), "at most 500 measures"),
        (format!("name = {}", "[".repeat(100_000)), "recurs"),
        (format!("vars.V = '{}'\nname = '{}'", "x".repeat(500_000), "$V".repeat(200_000)), "16 MiB"),
    ] {
        env.assert_rejected(validate(rest), &[piece]);
    }
    env.run(validate(many(5000, fault))).assert_success();
    let endless = "measures.m = 'WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n'";
    env.run(&format!("timeout 60 {}", validate(endless.into()))).assert_success();
}

#[test]
fn deep_nesting_is_refused() {
    let env = TestEnvironment::new();
    for (text, command) in [("[", "proxy --port 0 --config"), ("{:a ", "judge"), ("{\"a\": ", "judge")] {
        env.write("deep", text.repeat(100_000));
        env.assert_rejected(&format!("faultload {command} deep"), &["line 1"]);
    }
}

//! The campaign's models in a running node.

use crate::experiments::{HTTP, NGINX, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn a_bit_flips_in_the_named_variable_of_a_running_program() {
    for is_ordinary in [false, true] {
        let mut env = TestEnvironment::new();
        env.compile("bit_counter.c", "");
        if is_ordinary {
            env.drop_root();
        }
        let node = "[nodes.a]\ncommand = '$EXPERIMENT_DIR/bit_counter'\nready = { log = '.' }";
        let results = env.experiment(
            1.0,
            &format!("{node}\n[[faults]]\nkind = 'flip'\ntarget = 'a'\nregion = 'signal_word'\nbits = 2"),
        );
        assert_eq!(results.query_column("SELECT DISTINCT line FROM logs ORDER BY id"), "0 bits 2 bits");
        results.assert_each("faults", "applied AND evidence LIKE '%(signal_word%'");
    }
}

#[test]
fn flips_of_registers_and_code_bring_a_busy_server_down_sooner_or_later() {
    if skip_without(NGINX) {
        return;
    }
    let allow = "allow = ['unresponsive_nodes', 'wrong']";
    for model in ["reg", "code"] {
        let env = TestEnvironment::new();
        let flips = format!(
            "[[faults]]\nkind = 'flip'\nmodel = '{model}'\ntarget = 'web'\nevery = '100ms'\noptional = true
            until = '''SELECT count(*) FROM operations WHERE outcome != 'ok' '''"
        );
        let results = env.experiment(4.0, &format!("{allow}{}{HTTP}timeout = '200ms'\nsettle = '1s'\n{flips}", web(1)));
        assert!(
            results.query_number("SELECT count(*) FROM faults WHERE applied AND evidence LIKE '%bit%of nginx%'") >= 1.0
        );
        results.assert_each("summary", "availability < 1");
    }
}

#[test]
fn calls_fail_in_a_running_server_and_work_again_afterwards() {
    if skip_without(NGINX) {
        return;
    }
    let mut env = TestEnvironment::new();
    env.drop_root();
    let fault =
        "[[faults]]\nkind = 'syscall'\ntarget = 'web'\ncalls = 'open'\nerrors = 'EMFILE'\nat = '0.5s'\nfor = '1s'";
    let results = env.experiment(2.5, &format!("{}{HTTP}{fault}\npath = '*.html'", web(1)));
    results.assert_each("phases", "iif(phase = 'during', availability < 0.3, availability > 0.9)");
    assert_contains_all(&results.log_of("web-1"), &["Too many open files"]);
    results.assert_each("operations WHERE outcome != 'ok'", "detail = 'status 500'");

    let (run, results) = env.attempt(2.0, &format!("{}{HTTP}{fault}\npath = '*.png'", web(1)));
    assert_contains_all(&run.assert_exit_code(3).stderr, &["showed no evidence"]);
    results.assert_each("faults", "NOT applied");
}

//! Toxiproxy's client libraries, unchanged. `scripts/test` installs them.

use crate::harness::{Api, echo_server};
use crate::support::{TestEnvironment, skip_without};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/peers");

#[test]
fn toxiproxy_python_drives_it() {
    let (env, python) = (TestEnvironment::new(), format!("{PEERS}/python/bin/python"));
    if skip_without(&python) {
        return;
    }
    let (api, script) = (Api::start(&env, ""), TestEnvironment::program_source("toxiproxy_user.py"));
    let run = env.run(&format!("'{python}' {script:?} {} {}", api.address.port(), echo_server())).assert_success();
    let expected = [
        "plain hello",
        "down ConnectionRefusedError",
        "limited he {'bytes': 2}",
        "ProxyExists InvalidToxic",
        "NotFound",
        "reset ConnectionResetError",
        "again hello {}",
        "{}",
    ];
    assert_eq!(run.stdout.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn the_toxiproxy_rust_crate_drives_it() {
    let (env, client) = (TestEnvironment::new(), format!("{PEERS}/debug/toxiproxy-client"));
    if skip_without(&client) {
        return;
    }
    let api = Api::start(&env, "");
    let run = env.run(&format!("'{client}' {} {}", api.address, echo_server())).assert_success();
    let expected = [
        r#"plain Some("hello")"#,
        "down None",
        r#"limited Some("he")"#,
        r#"timeout Some("")"#,
        r#"4 toxics Some("hello")"#,
        "0 toxics",
        "0 proxies",
    ];
    assert_eq!(run.stdout.lines().collect::<Vec<_>>(), expected);
}

//! Toxiproxy's client libraries, unchanged. `scripts/test` installs them.

use crate::harness::{Api, echo_server};
use crate::support::{Lab, lacks};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/peers");

#[test]
fn toxiproxy_python_drives_it() {
    let (lab, python) = (Lab::new(), format!("{PEERS}/python/bin/python"));
    if lacks(&python) {
        return;
    }
    let (api, script) = (Api::start(&lab, ""), Lab::source("toxiproxy_user.py"));
    let run = lab.run(&format!("'{python}' {script:?} {} {}", api.address.port(), echo_server())).succeeded();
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
    let (lab, client) = (Lab::new(), format!("{PEERS}/debug/toxiproxy-client"));
    if lacks(&client) {
        return;
    }
    let api = Api::start(&lab, "");
    let run = lab.run(&format!("'{client}' {} {}", api.address, echo_server())).succeeded();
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

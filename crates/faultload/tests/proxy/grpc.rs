//! Rules on gRPC, between etcd and two clients: gRPC's C core, called from Python, and etcdctl's Go client.

use crate::harness::{Proxy, Transport, free_address, start_server};
use crate::support::{TestEnvironment, assert_contains_all, skip, skip_without, wait_until};
use serde_json::json;

#[test]
fn grpc_clients_see_each_action_on_one_channel() {
    check_grpc(Transport::Plain);
}

#[test]
fn grpc_clients_see_each_action_over_tls() {
    check_grpc(Transport::Tls);
}

fn check_grpc(transport: Transport) {
    let (env, address, peer) = (TestEnvironment::new(), free_address(), free_address());
    if skip_without("etcd") || skip_without("etcdctl") {
        return;
    } else if env.run("/usr/bin/python3 -c 'import grpc'").status != Some(0) {
        return skip("python3-grpcio is missing; scripts/test installs it");
    }
    transport.create_certificates(&env);
    let (scheme, files) =
        (format!("http{}", transport.if_tls("s")), transport.if_tls("--cert-file server.pem --key-file server.key"));
    let etcd = format!(
        "etcd {files} --listen-client-urls {scheme}://{address} --advertise-client-urls {scheme}://{address} \
        --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} \
        --initial-cluster default=http://{peer}"
    );
    let _server = start_server(&env, &etcd, address);
    let proxy = Proxy::start_over(transport, &env, "grpc", address);
    let (authority, trust) = (transport.if_tls("authority.pem"), transport.if_tls("--cacert authority.pem"));
    let etcdctl = |words| env.run(&format!("etcdctl {trust} --endpoints {scheme}://{} {words}", proxy.address));
    wait_until("etcd has a leader", || etcdctl("get x").status == Some(0));
    let script = TestEnvironment::program_source("etcd_calls.py");
    let client = format!("AUTHORITY={authority} /usr/bin/python3 {script:?} {}", proxy.address);
    let (unavailable, late) = ("UNAVAILABLE: injected by faultload", "DEADLINE_EXCEEDED: Deadline Exceeded");
    // A key's version is the number of times that it was put.
    for (mut rule, calls, expected) in [
        (
            json!({ "action": "error" }),
            "put:a:1 get:a put:a:1 get:a",
            &[unavailable, "version 0", "ok", "version 1"][..],
        ),
        (json!({ "action": "error" }), "put:b:900000 put:b:900000 get:b", &[unavailable, "ok", "version 1"]),
        (
            json!({ "action": "error", "direction": "out", "code": "DATA_LOSS", "text": "100% über" }),
            "put:c:1 get:c",
            &["DATA_LOSS: 100% über", "version 1"],
        ),
        (json!({ "action": "drop" }), "unanswered-put:d:1 get:d", &[late, "version 0"]),
        (json!({ "action": "lose-reply" }), "unanswered-put:e:1 get:e", &[late, "version 1"]),
        (json!({ "action": "duplicate" }), "put:f:1 put:x:1 put:x:1 get:f", &["ok", "ok", "ok", "version 2"]),
        (json!({ "action": "delay", "delay": "2s" }), "put:g:1+get:g get:g", &["ok", "version 0", "version 1"]),
        (json!({ "action": "reorder", "delay": "1m" }), "put:h:1+put:i:1 get:h", &["ok", "ok", "version 1"]),
        (json!({ "action": "bogus" }), "put:j:1 get:j", &["ok", "version 1"]),
    ] {
        // These cases wait for seconds, and TLS has no part in them.
        if transport == Transport::Tls && (calls.starts_with("unanswered") || rule["action"] == "delay") {
            continue;
        }
        (rule["match"], rule["nth"]) = (json!({ "path": "/etcdserverpb.KV/Put" }), 1.into());
        let seen =
            proxy.run_with_rule(rule.clone(), 1, || env.run(&format!("{client} {calls}")).assert_success().stdout);
        assert_eq!(seen.lines().collect::<Vec<_>>(), expected, "{rule}");
    }

    let rule = json!({ "action": "error", "direction": "out", "match": { "path": "*/Watch" }, "nth": 1 });
    let seen = proxy.run_with_rule(rule, 1, || env.run(&format!("{client} watch:a watch:a")).assert_success().stdout);
    assert_eq!(seen, format!("{unavailable}\nwatching\n"));

    // etcdctl tries a read again after UNAVAILABLE.
    assert_eq!(proxy.run_with_rule(json!({ "action": "error", "first": 2 }), 2, || etcdctl("get a").stdout), "a\nv\n");
    let refused =
        proxy.run_with_rule(json!({ "action": "error", "code": 7 }), 1, || etcdctl("put a 2").assert_exit_code(1));
    assert_contains_all(&refused.stderr, &["code = PermissionDenied desc = injected by faultload"]);
}

//! Rules on CORBA's GIOP protocol, between omniORB's client and server.

use crate::harness::{Proxy, free_address, start_server};
use crate::support::{TestEnvironment, skip_without};
use serde_json::json;

#[test]
fn an_omniorb_client_sees_each_action_in_each_version_of_giop() {
    let env = TestEnvironment::new();
    if skip_without("omniidl") {
        return;
    }
    let [interface, program] = ["counter.idl", "counter.cc"].map(TestEnvironment::program_source);
    env.run(&format!("PATH=/usr/bin:$PATH omniidl -bcxx {interface:?}")).assert_success();
    env.run(&format!("c++ -Wall -Werror -I. {program:?} counterSK.cc -lomniORB4 -lomnithread -o counter"))
        .assert_success();
    for version in ["1.0", "1.1", "1.2"] {
        let address = free_address();
        // One call at a time, so that a duplicate is over before the next.
        let server = format!("./counter -ORBendPoint giop:tcp:{address} -ORBmaxServerThreadPerConnection 1");
        let (_server, proxy) = (start_server(&env, &server, address), Proxy::start(&env, "giop", address));
        let client =
            format!("./counter -ORBclientCallTimeOutPeriod 60000 corbaloc::{version}@{}/counter", proxy.address);
        for (mut rule, calls, expected) in [
            (json!({ "action": "error" }), "add add", "TRANSIENT no,1"),
            (json!({ "action": "error", "code": "NO_MEMORY" }), "add-much add-much", "NO_MEMORY no,2"),
            (json!({ "action": "error", "direction": "out", "code": "INTERNAL" }), "add total", "INTERNAL maybe,3"),
            (json!({ "action": "duplicate" }), "add total", "4,5"),
            (json!({ "action": "duplicate" }), "add-much total", "6,7"),
            (json!({ "action": "corrupt", "direction": "out" }), "add total", "9,8"),
            (json!({ "action": "bogus", "text": "bump" }), "add", "109"),
            (json!({ "action": "delay", "delay": "50ms" }), "add-much", "110"),
            (json!({ "action": "lose-reply", "close": true }), "add", "COMM_FAILURE maybe"),
        ] {
            (rule["match"], rule["nth"]) = (json!({ "operation": "add" }), 1.into());
            let seen =
                proxy.run_with_rule(rule.clone(), 1, || env.run(&format!("{client} {calls}")).assert_success().stdout);
            assert_eq!(seen.trim().replace('\n', ","), expected, "{version} {rule}");
        }
        for (action, hits, expected) in [("drop", 1, "sent\n111\n"), ("error", 0, "sent\n211\n")] {
            let rule = json!({ "action": action, "match": { "operation": "bump" } });
            assert_eq!(proxy.run_with_rule(rule, hits, || env.run(&format!("{client} bump total")).stdout), expected);
            assert_eq!(proxy.rule_counter("missed"), 1 - hits);
        }
    }
}

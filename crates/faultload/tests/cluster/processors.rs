//! Shards from machines with different processors, which QEMU emulates.

use crate::support::{TestEnvironment, guest};
use std::thread;

/// The script that each guest runs. It prints its results files on the console, in base64.
const TEST: &str = r#"touch -d 2020-01-01 /bin/* /lib*/* /lib*/*/*
inject() { env -i /bin/faultload inject -j 1 -n 6 --golden-timeout 200s "$@" -- /bin/cat /test >/dev/null; }
inject --shard $(cat /shard) --out real.db; inject --shard $(cat /shard) --cpu x86-64-v3 --out common.db
inject --cpu x86-64-v4; tar -cz real.db common.db | base64 | sed 's/^/file:/'"#;

#[test]
fn different_processors_agree_only_on_a_common_level() {
    if guest::skip_if_unavailable() {
        return;
    }
    let env = TestEnvironment::new();
    let consoles = thread::scope(|scope| {
        let boot = |shard: &str, processor: &str| {
            let guest_env = TestEnvironment::new();
            guest_env.run(&format!("mkdir root && echo {shard} > root/shard")).assert_success();
            guest_env.write("root/test", TEST);
            guest::boot(&guest_env, &format!("-cpu {processor}"))
        };
        [("1/2", "Haswell"), ("2/2", "EPYC")]
            .map(|(shard, processor)| scope.spawn(move || boot(shard, processor)))
            .map(|guest| guest.join().unwrap())
    });
    for (name, console) in ["intel", "amd"].into_iter().zip(consoles) {
        assert!(console.contains("lacks some of x86-64-v4; give --cpu x86-64-v3"), "{console}");
        env.write("console", console);
        env.run(&format!("mkdir {name} && tr -d '\\r' < console | sed -n 's/^file://p' | base64 -d | tar -xzC {name}"))
            .assert_success();
    }
    let instructions = |file| env.results(file).query_number("SELECT instructions FROM summary");
    assert_ne!(instructions("intel/real.db"), instructions("amd/real.db"));
    env.assert_rejected("faultload merge */real.db --out all.db", &["processors differ", "--cpu"]);
    assert_eq!(env.run("faultload merge */common.db --out all.db --json").assert_success().json()["faults"], 6);
}

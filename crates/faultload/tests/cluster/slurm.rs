//! `inject --on slurm` and `search --on slurm`, on a Slurm of one node.

use crate::isolated_servers::IsolatedServers;
use crate::support::{TestEnvironment, assert_contains_all, skip_without, skip_without_root, wait_until};

const SERVERS: &str = r#"
mkdir state spool; head -c 64 /dev/urandom > munge.key; chmod 600 munge.key
munged --foreground --force --key-file="$PWD/munge.key" --socket="$PWD/munge" --pid-file="$PWD/munge.pid" \
    --seed-file="$PWD/munge.seed" &
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=servers(127.0.0.1)
AuthInfo=socket=$PWD/munge
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
NodeName=servers NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=servers Default=YES
END
export SLURM_CONF=$PWD/slurm.conf
await test -S munge; slurmctld -D & await scontrol show partition; slurmd -D &
await sh -c 'sinfo | grep idle'
"#;

/// Most faults change the output, and the check then waits, so that a task lasts some seconds without any work.
const SLOW: &str = "-n 120 --region stack,heap,static --model reg:9,mem --in gzip \
    --check 'sleep 0.3; cmp -s - \"$GOLDEN_STDOUT\"' -- gzip -c input";

#[test]
fn a_job_array_with_a_killed_task_gives_the_rows_of_one_run() {
    if skip_without_root() || skip_without("/usr/sbin/slurmctld") {
        return;
    }
    let env = TestEnvironment::new();
    env.run("seq 3000 > input").assert_success();
    let servers = IsolatedServers::start(&env, SERVERS);
    let slurm = |command: &str| servers.inside(&format!("env SLURM_CONF=\"$HOME/servers/slurm.conf\" {command}"));
    let campaign =
        env.spawn(&slurm(&format!("faultload inject --on slurm --shards 4 --out ../results/slurm.db {SLOW}")));
    let kill = "until grep -qs rows faultload-results/*/2-*.log; do sleep 0.05; done; scancel --signal=KILL 1_2";
    let killer = env.spawn(&slurm(&format!("timeout 120 sh -c '{kill}'")));
    let whole = env.inject(&format!("-j 4 {SLOW}"));
    killer.wait().assert_success();
    let said = campaign.wait().assert_success().stderr;
    assert_contains_all(&said, &["submitted shards 1-4 as Slurm job 1", "shard 2 was lost", "submitted shard 2 as"]);
    assert!(!said.contains("with 30 faults to go"), "the rows from before the kill were dropped: {said}");
    env.results("../results/slurm.db").assert_same_rows_as(&whole, "on Slurm");
    assert!(!env.path("faultload-results").exists());

    let refused = env.run(&slurm("faultload inject --on slurm --submit-option=--partition=none -n 5 -- echo"));
    assert_contains_all(&refused.assert_exit_code(2).stderr, &["sbatch failed", "partition"]);

    // A command that was killed is taken up again with the tasks that it left, and Ctrl-C withdraws them.
    let held = "faultload inject --on slurm --shards 3 --submit-option=--hold --out ../results/held.db -n 6 -- echo";
    let queued =
        || env.run(&slurm("squeue --array --noheader --states=PENDING")).assert_success().stdout.lines().count();
    for (signal, news, left) in [("KILL", "submitted shards 1-3", 3), ("INT", "shards 1-3 of an earlier job", 0)] {
        let running = env.spawn(&slurm(&format!("sh -c 'echo $$ > ../pid; exec {held} 2> ../said-{signal}'")));
        wait_until(news, || env.run(&format!("grep '{news}' ../said-{signal}")).status == Some(0));
        servers.run(&format!("sh -c 'kill -{signal} $(cat ../pid)'")).assert_success();
        running.wait();
        assert_eq!(queued(), left);
    }
}

#[test]
fn the_tasks_of_a_search_each_find_a_failure_which_is_reported_once() {
    if skip_without_root() || skip_without("/usr/sbin/slurmctld") {
        return;
    }
    let env = TestEnvironment::new();
    env.write(
        "once.toml",
        "[nodes.a]\ncommand = 'mkdir lock || exit 1; echo up; exec sleep 999'\nready.log = 'up'\nverify = 'true'
        [search]\nfaults = 'kill'\nmax_faults = 1\nmax_length = '100ms'",
    );
    let servers = IsolatedServers::start(&env, SERVERS);
    let search = "faultload search once.toml --on slurm --shards 2 -j 5 --max-failures 1 --out found --json";
    let searched = servers.run(&format!("env SLURM_CONF=\"$HOME/servers/slurm.conf\" {search}")).assert_exit_code(1);
    assert_contains_all(&searched.stderr, &["submitted shards 1-2 as Slurm job"]);
    let summary = searched.json();
    let [failure] = &summary["failures"].as_array().unwrap()[..] else { panic!("{summary}") };
    assert_eq!((&failure["symptom"], &failure["failed_runs"]), (&"cannot_restart".into(), &20.into()));
    assert!(failure["sightings"].as_u64() >= Some(2) && summary["status"] == "finished", "{summary}");
    env.results("found/failure-1.db").assert_each("summary", "verdict = 'fail'");
    assert_contains_all(
        &env.run("faultload run found/failure-1.toml").assert_exit_code(1).stdout,
        &["could not start again"],
    );
}

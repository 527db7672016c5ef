//! Tests `--server`: each run meets a fresh server that is ready, is never faulted, and adds no noise.

use crate::support::{TestEnvironment, assert_contains_all, postgres_bin_dir, skip_without, skip_without_root};

fn with_client_and_server() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("note_service.c", "");
    env
}

#[test]
fn each_run_meets_a_fresh_unfaulted_server_whose_files_do_not_count() {
    let env = with_client_and_server();
    let campaign = env.inject("--model syscall --server './note_service serve' -- ./note_service careful");
    campaign.assert_some("call = 'connect' AND outcome = 'detected'");
    campaign.assert_all("outcome IN ('correct', 'detected') AND severity ISNULL AND thread = 1");
    assert_eq!(campaign.count("call IN ('listen', 'accept', 'bind') OR stderr LIKE '%serving%'"), 0);
    let row = &campaign.rows_where("call = 'connect'")[0];
    assert_eq!(campaign.replay(&row["id"])["outcome"], row["outcome"]);
    assert!(!env.path("notes").exists() && !env.path("socket").exists() && env.process_names().is_empty());
}

#[test]
fn data_that_never_reached_the_server_is_found_through_its_state_or_its_files() {
    let env = with_client_and_server();
    let options =
        "--model syscall --calls write --errors ECONNRESET --persistence transient --server './note_service serve'";
    for judging in ["--state './note_service list'", "--check 'grep -q \"whole note\" notes'"] {
        env.inject(&format!("{options} {judging} -- ./note_service careless")).assert_some("severity = 'high'");
        env.inject(&format!("{options} {judging} -- ./note_service careful"))
            .assert_all("outcome = 'detected' AND severity ISNULL");
    }
}

#[test]
fn the_program_waits_for_a_server_that_is_slow_or_is_still_being_set_up() {
    let env = with_client_and_server();
    let client = "--model syscall --calls connect -n 1 -- sh -c 'test -e filled && ./note_service careful'";
    env.inject(&format!(
        "--server 'sleep 0.1; ./note_service serve & sleep 0.2; touch filled; sleep infinity' {client}"
    ));
    env.inject(&format!(
        "--server './note_service serve & while sleep 0.1; do touch filled; done' --server-ready 'test -e filled -a -e notes' {client}"
    ));
}

#[test]
fn a_server_that_does_not_start_is_refused_with_its_output() {
    let env = TestEnvironment::new();
    for (options, pieces) in [
        ("--server 'echo no config >&2; exit 3'", ["--server ended with exit 3", "no config"]),
        ("--server nosuchserver", ["exit 127", "nosuchserver: not found"]),
        ("--server 'sleep 99' --golden-timeout 300ms", ["listens on no socket", "--server-ready"]),
        ("--server 'sleep 99' --server-ready false --golden-timeout 300ms", ["not ready", "never succeeded"]),
        ("--server-ready true", ["--server-ready", "needs --server"]),
        ("--server true --model call", ["--model call", "--server needs"]),
    ] {
        env.assert_rejected(&format!("faultload inject {options} -- true"), &pieces);
    }
}

#[test]
fn a_server_works_in_a_campaign_file_and_in_shards_and_is_part_of_the_identity() {
    let mut env = with_client_and_server();
    env.drop_root();
    env.write("start.sh", ". ./settings.sh; exec ./note_service serve\n");
    env.write("settings.sh", "");
    let table = "command = ['./note_service', 'careful']\nserver = 'sh start.sh'\nmodel = 'syscall'\nn = 4\n";
    env.write("c.toml", format!("[program]\n{table}"));
    let shard = |number| format!("faultload run c.toml --shard {number}/2 --out ../results/{number}.db");
    env.run(&format!("{} && {}", shard(1), shard(2))).assert_success();
    env.run("faultload merge ../results/1.db ../results/2.db --out ../results/all.db").assert_success();
    env.write("settings.sh", "# edited\n");
    env.assert_rejected(&shard(1), &["settings.sh has changed"]);
}

#[test]
fn redis_and_nginx_serve_their_clients() {
    if skip_without("redis-server") || skip_without("/usr/sbin/nginx") || skip_without("curl") {
        return;
    }
    let env = TestEnvironment::new();
    let options = "--model syscall --calls connect --errors ECONNREFUSED --persistence permanent";
    let redis = "--server 'redis-server --appendonly yes --daemonize yes' --state 'redis-cli get visits'";
    env.inject(&format!("{options} {redis} -- redis-cli incr visits")).assert_all("severity ISNULL");
    let site = "access_log access.log; server { listen 8080; return 200 hello; }";
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    env.write("nginx.conf", format!("pid nginx.pid; events {{}} http {{ {} {site} }}", paths.concat()));
    let nginx = "--server '/usr/sbin/nginx -e error.log -p . -c nginx.conf'";
    env.inject(&format!("{options} {nginx} -- curl -fsS http://127.0.0.1:8080/")).assert_some("outcome = 'detected'");
}

#[test]
fn postgresql_starts_as_a_server() {
    let bin = postgres_bin_dir();
    if skip_without_root() || skip_without(&format!("{bin}/postgres")) {
        return;
    }
    let env = TestEnvironment::new();
    let as_postgres = "/usr/sbin/runuser -u postgres --";
    env.run(&format!("chmod 755 ..; install -d -o postgres data; {as_postgres} {bin}/initdb -N data")).assert_success();
    let server = format!("--golden-timeout 2m --server '{as_postgres} {bin}/postgres -D data -k /tmp'");
    let client = format!("{bin}/psql -h /tmp -U postgres -c 'CREATE TABLE fresh (id int)'");
    let campaign = env.inject(&format!("--model syscall --calls sendto -n 1 {server} -- {client}"));
    campaign.assert_all("outcome != 'not_injected' AND NOT damaged");
    assert_contains_all(&campaign.query_column("SELECT notes FROM about"), &["--server"]);
    assert!(!env.path("data/postmaster.pid").exists());
}

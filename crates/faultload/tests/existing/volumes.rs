//! Disk faults and power losses on the volumes of a Compose project.

use crate::experiments::when_succeeded;
use crate::harness::{DockerEnvironment, fault, has_empty_journal, start_run};
use crate::support::{assert_contains_all, env_number, postgres_bin_dir, skip_without, wait_until};
use std::fs;

/// The named volume `data` of a test's project, which is removed when the test ends.
struct NamedVolume<'a> {
    docker: &'a DockerEnvironment,
    name: String,
    path: String,
}

impl<'a> NamedVolume<'a> {
    /// Writes a project whose service `db` has the volume at `/data` and these other keys, and makes the volume.
    fn with_project(docker: &'a DockerEnvironment, service: &str) -> Self {
        let top = "volumes: { data: { external: true, name: $IMAGE } }\nnetworks: { default: { internal: true } }";
        docker.write("compose.yml", format!("{top}\nservices:\n  db: {{ image: $IMAGE, {service} }}\n"));
        let name = docker.name.clone();
        let made = docker
            .run(&format!("docker volume create {name} >&2 && docker volume inspect -f '{{{{.Mountpoint}}}}' {name}"));
        Self { docker, name, path: made.assert_success().stdout.trim().into() }
    }

    /// Describes every file in the volume, with its content and the time of its last change.
    fn state(&self) -> String {
        let list = "find . -printf '%p %U %m %C@\\n' | sort; find . -type f | sort | xargs -r cksum";
        self.docker.run(&format!("cd {} && {list}", self.path)).assert_success().stdout
    }

    fn is_mounted_over(&self) -> bool {
        fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&self.path)
    }
}

impl Drop for NamedVolume<'_> {
    fn drop(&mut self) {
        self.docker.run(&format!(
            "docker rm -fv {}; docker volume rm {}",
            self.docker.containers().join(" "),
            self.name
        ));
    }
}

#[test]
fn postgres_loses_commits_in_a_power_loss_only_without_synchronous_commit() {
    let (Some(docker), programs) = (DockerEnvironment::new(), postgres_bin_dir()) else { return };
    if skip_without(&format!("{programs}/initdb")) {
        return;
    }
    // The image has no PostgreSQL, so the container is lent this machine's.
    let lent = ["/usr", "/lib", "/lib64", "/etc/passwd"].map(|path| format!("'{path}:{path}:ro'")).join(", ");
    // The long delay makes a loss certain, however a busy machine spreads the commits.
    let settings = "-c, synchronous_commit=$SYNC, -c, wal_writer_delay=10s";
    let server = format!("{programs}/postgres, -D, /data, -h, '*', -k, '', {settings}");
    let user = docker.run("id -u postgres").stdout.trim().to_owned();
    let service = format!("user: '{user}', restart: always, volumes: ['data:/data', {lent}], command: [{server}]");
    let volume = NamedVolume::with_project(&docker, &service);
    docker
        .run(&format!(
        "chown postgres {0} && docker run --rm --network none -u {user} -v {1}:/data -v /usr:/usr:ro -v /lib:/lib:ro \
        -v /lib64:/lib64:ro -v /etc/passwd:/etc/passwd:ro {1} {programs}/initdb -N -A trust --wal-segsize 1 /data &&
        echo host all all all trust >> {0}/pg_hba.conf",
        volume.path, volume.name
    ))
        .assert_success();
    let before = volume.state();
    let run = |setting: &str, top: &str, settle: &str| {
        let power_loss = fault("power-loss", "db", &when_succeeded(10));
        let text = format!(
            "compose = 'compose.yml'\nvars.SYNC = '{setting}'\n{top}\nnodes.db.ready.log = 'ready to accept'
            nodes.db.before_run = '{programs}/psql -h 127.0.0.1 -U postgres -c CHECKPOINT'
            [workload]\nkind = 'postgres'\ntarget = 'db'\nrate = 200\n{settle}{power_loss}"
        );
        docker.experiment(2.5, &text)
    };
    run("off", "allow = ['lost_writes']", "settle = '6s'\n").assert_each("summary", "lost_writes > 0");
    let results = run("on", "", "");
    results.assert_each("summary", "lost_writes = 0 AND ok > 10");
    results.assert_each("faults", "applied AND evidence LIKE '%; started'");
    assert!(volume.state() == before && !volume.is_mounted_over() && docker.containers().is_empty());
}

#[test]
fn a_disk_fault_hits_a_copy_and_a_killed_run_leaves_the_volume_as_it_was() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let script = "while sleep 0.05; do cat /data/old; echo x >> /data/new; echo x >> /anonymous/new; done";
    let service = format!("restart: always, volumes: ['data:/data', /anonymous], command: [sh, -c, '{script}']");
    let volume = NamedVolume::with_project(&docker, &service);
    fs::write(format!("{}/old", volume.path), "kept\n").unwrap();
    let before = volume.state();
    let text = format!(
        "duration = '1h'\ncompose = 'compose.yml'{}",
        fault("disk-error", "db", "path = 'data/new'; on_log = 'kept'")
    );
    let run = start_run(&docker, &text, 1);
    let (container, results) = (docker.containers().remove(0), docker.results("../results/run.db"));
    wait_until("a write fails", || results.log_of("db-1").contains("Input/output error"));
    assert!(volume.is_mounted_over() && !results.log_of("db-1").contains("anonymous"));
    run.signal_and_wait("KILL");
    wait_until("all is undone", || has_empty_journal(&docker));
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&container) && !volume.is_mounted_over());
    assert!(volume.state() == before && docker.containers().is_empty());

    let refusal = || {
        docker.run("faultload run experiment.toml --out ../results/refused.db --overwrite").assert_exit_code(2).stderr
    };
    let project = fs::read_to_string(docker.path("compose.yml")).unwrap();
    docker.write("compose.yml", project.replace("/anonymous]", "/anonymous, '.:/data/nested']"));
    assert_contains_all(&refusal(), &["bind mount at /data/nested", ":ro"]);
    docker.write("compose.yml", project);
    docker.container("other", &format!("--network none -v {}:/data:ro", volume.name), "sleep 999");
    assert_contains_all(&refusal(), &["db-1", "another container has its volume"]);
    docker.compose("up -d");
    assert_contains_all(&refusal(), &["stop it first"]);
}

/// Runs a service that writes two files before each of three power losses. The first file is saved by `syncfs`, by `sync`
/// and by a `sync` under `docker exec` in turn. Its volume is at a path that leads through a symbolic link.
fn assert_only_synced_files_survive(other_faults: &str) {
    let Some(docker) = DockerEnvironment::new() else { return };
    let script = "cd /link/data; echo found: $(cat * 2>/dev/null); life=$(cat life 2>/dev/null)x; echo $life > life
        until [ -e /dev/shm/go ]; do sleep 0.02; done
        echo $life-saved > $life-saved
        case $life in x) busybox sync -f .;; xx) busybox sync;; xxx) > /dev/shm/written
            until [ -e /dev/shm/synced ]; do sleep 0.02; done;; esac
        echo $life-unsaved > $life-unsaved; echo written $life; exec sleep 999";
    docker.write("script", script);
    let service =
        "init: true, user: '1000', volumes: ['data:/link/data', './script:/script:ro'], command: [sh, /script]";
    let volume = NamedVolume::with_project(&docker, service);
    docker.run(&format!("chmod a+r script; touch {0}/empty; chown 1000 {0}", volume.path)).assert_success();
    // The first file is written only once the run has begun, since all that is older counts as synced.
    let begin = "command = 'docker exec $NODE_CONTAINER sh -c \"> /dev/shm/go\"'";
    let sync = "command = 'sh sync_from_outside'; on_log = 'found:.*xx-saved'";
    docker.write(
        "sync_from_outside",
        "docker exec $NODE_CONTAINER sh -c 'until [ -e /dev/shm/written ]; do sleep 0.02; done; busybox sync; > /dev/shm/synced'",
    );
    let text = format!(
        "compose = 'compose.yml'{}{}{}{}{other_faults}",
        fault("command", "db", begin),
        fault("command", "db", &format!("{begin}; on_log = 'found: .'; times = 2")),
        fault("command", "db", sync),
        fault("power-loss", "db", "on_log = 'written'; times = 3; for = '0.1s'")
    );
    let results = docker.experiment_until(0.0, &text, &["logs WHERE line LIKE 'found:%' HAVING count(*) = 4"]);
    let last = results.query_column("SELECT line FROM logs WHERE line LIKE 'found:%' ORDER BY id DESC LIMIT 1");
    assert_eq!(last, "found: xxx x-saved xx-saved xxx-saved");
}

#[test]
fn sync_and_syncfs_in_a_container_save_its_volume() {
    assert_only_synced_files_survive("");
}

#[test]
fn sync_in_a_container_works_beside_the_faults_that_trace_it() {
    if env_number("EFFORT") > 1 {
        assert_only_synced_files_survive(&fault("clock", "db", "jump = '1h'"));
        assert_only_synced_files_survive(&fault("syscall", "db", "path = '/absent'; optional = true"));
    }
}

#[test]
fn a_volume_behind_a_link_in_another_is_refused_and_the_link_is_not_followed() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let volume = NamedVolume::with_project(&docker, "volumes: ['data:/data', /data/link/inner], command: sleep 999");
    docker.run(&format!("mkdir outside && ln -s $PWD/outside {}/link", volume.path)).assert_success();
    let (run, _) = docker.attempt(1.0, &format!("compose = 'compose.yml'{}", fault("power-loss", "db", "")));
    assert_contains_all(&run.assert_exit_code(2).stderr, &["/data/link/inner", "behind a symbolic link"]);
    assert!(!docker.path("outside/inner").exists() && !volume.is_mounted_over());
}

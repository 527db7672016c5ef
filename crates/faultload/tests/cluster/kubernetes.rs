//! `--on kubernetes`, with a real API server and Job controller. Docker runs the pods for a stand-in kubelet.

use crate::isolated_servers::IsolatedServers;
use crate::support::{
    TestEnvironment, assert_contains_all, skip_without, skip_without_docker, skip_without_root, target_path,
};

const SERVERS: &str = r#"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
    -addext subjectAltName=IP:127.0.0.1
echo test,test,1,system:masters > tokens
cat > config <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority": "cert.pem"}}],
"users": [{"name": "test", "user": {"token": "test"}}],
"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}
END
mkdir data; mount -t tmpfs tmpfs data; etcd --data-dir data/etcd 2> etcd.log &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=10.99.0.1 \
    --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens --service-account-issuer=test \
    --service-account-key-file=cert.pem --service-account-signing-key-file=key.pem --watch-cache=false \
    --disable-admission-plugins=ServiceAccount --service-cluster-ip-range=10.98.0.0/24 &
await curl --fail --cacert cert.pem -H 'Authorization: Bearer test' https://127.0.0.1:6443/api/v1/namespaces/default
kube-controller-manager --kubeconfig=config --controllers=job-controller --leader-elect=false --secure-port=0 &
/usr/bin/python3 "$KUBELET" &
"#;

/// There may be no registry, so the base is made of this machine's files. It has the programs and the input too.
const IMAGE: &str = r#"set -e; mkdir -p base/run base/tmp base/work base/usr/bin context
strip -o context/faultload ../bin/faultload; seq 3000 > base/work/input
cp /usr/bin/gzip /usr/bin/sh /usr/bin/mkdir /usr/bin/sleep base/usr/bin; ln -s usr/bin base/bin
cp --parents -L $(ldd context/faultload base/usr/bin/* | grep -o '/lib[^ ]*' | sort -u) base
tar -C base -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/bin' - "$0-base"
docker build --network=none --force-rm --file "$1" --build-arg "BASE=$0-base" --tag "$0" context"#;

/// A service that cannot start a second time.
const STARTS_ONCE: &str = "[nodes.a]\ncommand = 'mkdir lock || exit 1; echo up; exec sleep 999'\nready.log = 'up'
verify = 'true'\n[search]\nfaults = 'kill'\nmax_faults = 1\nmax_length = '100ms'";

struct Image<'a>(&'a TestEnvironment, String);

impl Drop for Image<'_> {
    fn drop(&mut self) {
        self.0.run(&format!("docker rmi --force {0} {0}-base", self.1));
    }
}

#[test]
fn lost_pods_cost_a_campaign_no_rows_and_a_search_no_shrinking() {
    let programs = target_path("kubernetes/bin");
    if skip_without_root() || skip_without_docker() || skip_without(programs.join("kube-apiserver").to_str().unwrap()) {
        return;
    }
    let env = TestEnvironment::new();
    env.run(&format!("ln -s '{}'/kube* ../bin", programs.display())).assert_success();
    let image = Image(&env, format!("faultload-test-{}", std::process::id()));
    env.write("image.sh", IMAGE);
    let containerfile = target_path("../Containerfile");
    let building = env.spawn(&format!("sh -c \"$(cat image.sh)\" {} '{}'", image.1, containerfile.display()));
    let servers = IsolatedServers::start(
        &env,
        &format!("KUBELET='{}'{SERVERS}", TestEnvironment::program_source("kubelet.py").display()),
    );
    building.wait().assert_success();
    let to_cluster = format!("--on kubernetes --submit-option=--kubeconfig=../servers/config --image {}", image.1);
    let inject = |options: &str| servers.run(&format!("timeout 200 faultload inject {to_cluster} {options}"));
    // The search mostly waits, so it runs beside the campaign.
    env.write("once.toml", STARTS_ONCE);
    let search = "faultload search once.toml --shards 1 -j 20 --max-failures 1 --out found --json";
    let searching = env.spawn(&servers.inside(&format!("timeout 200 {search} {to_cluster}")));

    let campaign = "-n 60 --stdin input --mask '$(JOB_COMPLETION_INDEX)$$' -- gzip";
    env.write("patch.yaml", "metadata:\n  labels:\n    team: ours\n");
    let said =
        inject(&format!("--shards 3 --job-patch patch.yaml --out cluster.db {campaign}")).assert_success().stderr;
    assert_contains_all(
        &said,
        &["submitted shards 1-3 as job.batch/", "shard 2 was lost", "Evicted", "submitted shard 2"],
    );
    let docker = "docker run --rm --network=none --cap-add=SYS_ADMIN --cap-add=NET_ADMIN --cap-add=SYS_PTRACE \
        --security-opt=seccomp=unconfined --security-opt=apparmor=unconfined --volume=\"$HOME/results:/results\"";
    env.run(&format!("{docker} {} inject --out /results/whole.db {campaign}", image.1)).assert_success();
    env.results("cluster.db").assert_same_rows_as(&env.results("../results/whole.db"), "on Kubernetes");

    let searched = searching.wait().assert_exit_code(1);
    assert_contains_all(&searched.stderr, &["shard 1 was lost"]);
    let summary = searched.json();
    let [failure] = &summary["failures"].as_array().unwrap()[..] else { panic!("{summary}") };
    assert_eq!((&failure["symptom"], &failure["failed_runs"]), (&"cannot_restart".into(), &20.into()));
    env.run(r#"grep -F '"inherited":[{"symptom":"cannot_restart"' found/search.jsonl"#).assert_success();
    env.results("found/failure-1.db").assert_each("summary", "verdict = 'fail'");
    let kubectl =
        |words: &str| servers.run(&format!("kubectl --kubeconfig=../servers/config {words}")).assert_success();
    assert_eq!(kubectl("get jobs --output=name").stdout, "");

    kubectl("label namespace default pod-security.kubernetes.io/enforce=baseline");
    assert_contains_all(&inject("--shards 1 -n 5 -- gzip").assert_exit_code(2).stderr, &["allows privileged pods"]);
}

//! What the nodes of an experiment cannot reach on the machine that runs them.

use crate::support::{TestEnvironment, skip_without, skip_without_root};

/// A script that tries the socket and the pipe in each directory that it is given, and prints those that it reaches.
const INTRUDER: &str = r#"
use IO::Socket::UNIX; use Fcntl;
for my $directory (@ARGV) {
    -e "$directory/plain" or print "missing $directory\n";
    IO::Socket::UNIX->new(Peer => "$directory/socket") and print "socket $directory\n";
    sysopen(my $pipe, "$directory/pipe", O_WRONLY | O_NONBLOCK) and print "pipe $directory\n";
}
print "tried\n";
"#;

/// A script that listens on a socket and a pipe in each directory in `$PLACES`, while its arguments run as a command.
const LISTENER: &str = r#"
use IO::Socket::UNIX; use Fcntl; use POSIX;
umask 0;
for my $directory (split ' ', $ENV{PLACES}) {
    unlink "$directory/socket", "$directory/pipe";
    push @open, IO::Socket::UNIX->new(Local => "$directory/socket", Listen => 99) || die $!;
    mkfifo "$directory/pipe", 0666 and sysopen my $pipe, "$directory/pipe", O_RDWR or die $!;
    push @open, $pipe;
    open my $plain, '>', "$directory/plain" or die $!;
}
system 'mount', '--bind', "$ENV{OUTER}/$_", "$ENV{OUTER}/bound/$_" for 'socket', 'pipe';
exit(system(@ARGV) >> 8);
"#;

#[test]
fn no_node_sensor_or_command_reaches_a_socket_or_a_pipe_on_any_mount() {
    if skip_without_root() || skip_without("perl") {
        return;
    }
    let mut env = TestEnvironment::new();
    env.write("intruder.pl", INTRUDER);
    env.write("listener.pl", LISTENER);
    // The mounts are in a namespace of the test's own: a tmpfs, another inside it, and single files bound over others.
    env.write(
        "mounts.sh",
        "set -e; export OUTER=/mnt; mount -t tmpfs tmpfs /mnt; mkdir /mnt/plain-directory /mnt/inner /mnt/bound
        mount -t tmpfs tmpfs /mnt/inner; touch /mnt/bound/socket /mnt/bound/pipe /mnt/bound/plain
        PLACES=\"/mnt /mnt/plain-directory /mnt/inner $PWD\" exec perl listener.pl \"$@\"",
    );
    let intrude = format!(
        "perl {} /mnt /mnt/plain-directory /mnt/inner /mnt/bound {}",
        env.path("intruder.pl").display(),
        env.path("").display()
    );
    env.write(
        "experiment.toml",
        format!(
            "duration = '1s'\n[nodes.a]\ncommand = '{intrude}; sleep 99'\nready.log = 'tried'
            before_run = '{intrude}'\n[sensors.reached]\nevery = '200ms'\ncommand = '{intrude} | grep -v tried | wc -l'
            [[faults]]\nkind = 'command'\ntarget = 'a'\nwhen = 'SELECT reached NOTNULL FROM nodes'\noptional = true
            command = '{intrude} | xargs'"
        ),
    );
    env.drop_root();
    let run_as = |user: &str, line: &str| {
        let mut command = std::process::Command::new("unshare");
        command.args(["--mount", "sh", "mounts.sh", "setpriv", "--clear-groups", "--reuid", user, "--regid", user]);
        command.args(["sh", "-c", line]).current_dir(env.path("")).env("HOME", env.root());
        crate::support::FinishedCommand::from_output(line, command.output().unwrap()).assert_success().stdout
    };
    for user in ["0", "65534"] {
        assert_eq!(run_as(user, &intrude).lines().count(), 11, "outside a node, all ten can be reached");
        run_as(
            user,
            &format!("../bin/faultload run experiment.toml --out ../results/{user}.db && chown 65534 ../results/*"),
        );
        let results = env.results(&format!("../results/{user}.db"));
        assert_eq!(results.log_of("a-1"), "tried tried");
        assert_eq!(results.query_number("SELECT count(*) FROM samples WHERE sensor = 'reached' AND value > 0"), 0.0);
        assert_eq!(
            results.query_number("SELECT count(*) FROM faults WHERE evidence NOT IN ('tried', 'it ran to the end')"),
            0.0
        );
    }
}

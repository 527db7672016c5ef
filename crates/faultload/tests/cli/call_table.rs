//! The failures that each system call and library function gets are those that it can really have.

use crate::support::TestEnvironment;

const IS_CLEAN: &str = "outcome IN ('correct', 'detected') AND NOT damaged";

fn env_with(source: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile(source, "-w");
    env
}

#[test]
fn data_that_is_known_to_be_on_the_disk_is_not_lost_at_close() {
    let env = env_with("syncs.c");
    for way in ["syncfs", "syncfs-of-directory", "sync_file_range", "RWF_SYNC", "msync", "fsync-after-close"] {
        env.inject(&format!("--model syscall -- ./syncs {way}")).assert_all(IS_CLEAN);
    }
    env.inject("--model syscall --timed --calls fsync,close -- ./syncs syncfs").assert_all(IS_CLEAN);
    env.inject("--model syscall -- ./syncs only-starts-write-back")
        .assert_implies("outcome = 'silent'", "call = 'close'");
}

#[test]
fn ignoring_the_result_of_any_kind_of_sync_loses_data() {
    let env = env_with("syncs.c");
    for (way, call) in [
        ("syncfs", "syncfs"),
        ("syncfs-of-directory", "syncfs"),
        ("sync_file_range", "sync_file_range"),
        ("msync", "msync"),
        ("mapped-fsync", "fsync"),
    ] {
        let arguments = format!("--model syscall --calls fsync --errors EIO -- ./syncs {way} unchecked");
        let is_lost = format!("outcome = 'silent' AND call = '{call}' AND difference LIKE 'out %'");
        env.inject_with_and_without_shortcuts(&arguments).assert_all(&is_lost);
        env.inject(&format!("--timed {arguments}")).assert_all(&is_lost);
    }
}

#[test]
fn a_blocking_transfer_is_cut_short_only_if_a_signal_could_interrupt_it() {
    let env = env_with("sockets.c");
    for way in ["plain", "blocked-handler"] {
        let campaign = env.inject(&format!("--model syscall --path 'socket:*' -- ./sockets {way}"));
        campaign.assert_all(&format!("{IS_CLEAN} AND kind NOT IN ('short', 'EINTR')"));
    }
    let campaign = env.inject_with_and_without_shortcuts("--model syscall --calls read,write -- ./sockets handler");
    for call in ["sendmsg", "recvfrom"] {
        campaign.assert_some(&format!("call = '{call}' AND kind = 'short' AND outcome = 'silent'"));
    }
    env.inject("--model syscall --errors EAGAIN --calls write -- ./sockets timeout").assert_all("exit_status = 11");
    env.assert_rejected(
        "faultload inject --model syscall --errors EAGAIN --calls write -- ./sockets plain",
        &["no site"],
    );
}

#[test]
fn a_non_blocking_connect_is_refused_through_so_error() {
    let env = env_with("sockets.c");
    for mode in ["", "--timed"] {
        let campaign = env.inject(&format!(
            "--model syscall --calls connect --persistence transient {mode} -- ./sockets nonblocking"
        ));
        assert_eq!(
            campaign.query_column("SELECT kind || ':' || exit_status FROM injections"),
            "ECONNREFUSED:111 ENETUNREACH:2"
        );
    }
}

#[test]
fn epipe_comes_with_sigpipe_unless_the_program_declines_that() {
    let env = env_with("sockets.c");
    for mode in ["", "--timed"] {
        for (way, ending) in
            [("plain", "signal = 'SIGPIPE'"), ("nosignal", "exit_status = 32"), ("ignores-sigpipe", "exit_status = 32")]
        {
            env.inject(&format!("--model syscall --errors EPIPE {mode} -- ./sockets {way}"))
                .assert_implies("call = 'sendmsg'", ending);
        }
    }
}

#[test]
fn a_batch_of_messages_can_be_sent_in_part() {
    env_with("sockets.c")
        .inject_with_and_without_shortcuts("--model syscall --calls sendmmsg -- ./sockets batch")
        .assert_implies("outcome = 'silent'", "call = 'sendmmsg' AND fault LIKE '%1 of 2 messages'");
}

#[test]
fn a_named_error_is_injected_where_the_manual_page_allows_it() {
    let env = env_with("rare_calls.c");
    for (call, error, errno) in [
        ("getrandom", "EAGAIN", 11),
        ("flock", "EWOULDBLOCK", 11),
        ("fallocate", "ENOTSUP", 95),
        ("mprotect", "ENOMEM", 12),
        ("openat2", "EXDEV", 18),
        ("close", "EINTR", 4),
    ] {
        env.inject(&format!("--model syscall --calls {call} --errors {error} --persistence transient -- ./rare_calls"))
            .assert_all(&format!("call = '{call}' AND exit_status = {errno}"));
    }
    env.inject("--model syscall --calls clone3 --errors EAGAIN -- ./rare_calls child")
        .assert_all("call = 'clone3' AND exit_status = 11");
    for options in ["--calls mprotect --errors ENOSPC", "--calls open --errors EEXIST"] {
        env.assert_rejected(&format!("faultload inject --model syscall {options} -- ./rare_calls"), &["no site"]);
    }
}

#[test]
fn a_failing_stream_function_sets_the_error_indicator() {
    let env = TestEnvironment::new();
    env.write("in", "a first line\nand then some more than one block\n");
    for flags in ["", "-static"] {
        env.compile("streams.c", flags);
        let options = "--model call --calls fread,fwrite,fgets,puts";
        env.inject_with_and_without_shortcuts(&format!("{options} -- ./streams")).assert_all("exit_status = 1");
        env.inject(&format!("{options} -- ./streams careless")).assert_some("outcome = 'silent'");
    }
}

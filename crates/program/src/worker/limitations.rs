//! Says where a golden run met a sandbox that does not behave as the real system would.

use nix::sys::stat::Mode;
use nix::unistd::{getegid, geteuid};
use sandbox::SandboxFileViewFactory;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use tracer::kernel::GoldenSandboxAccessLog;

/// The programs whose purpose is to run another as a different user.
const USER_CHANGING_PROGRAMS: [&str; 6] = ["runuser", "su", "setpriv", "sudo", "gosu", "chpst"];

/// Whether executing a file would give this user rights that they lack, which the sandbox never does.
fn would_gain_rights(executable: &Path) -> bool {
    let has_gain = |file: std::fs::Metadata| {
        let mode = Mode::from_bits_truncate(file.mode());
        (mode.contains(Mode::S_ISUID) && file.uid() != geteuid().as_raw())
            || (mode.contains(Mode::S_ISGID) && file.gid() != getegid().as_raw() && !geteuid().is_root())
    };
    executable.metadata().is_ok_and(has_gain)
}

/// Returns a sentence for each limitation of the sandbox that the run came up against.
pub fn describe(sandbox: &SandboxFileViewFactory, journal: &GoldenSandboxAccessLog) -> Vec<String> {
    let mut notes = Vec::new();
    let name =
        |&number: &i64| syscalls::Sysno::new(number as usize).map_or(number.to_string(), |call| call.name().into());
    let unknown: Vec<_> = journal.unknown_syscalls.iter().map(name).collect();
    if !unknown.is_empty() {
        notes.push(format!(
            "The sandbox does not offer these system calls, which failed with ENOSYS: {}.",
            unknown.join(", ")
        ));
    }
    let mut broken_links = sandbox.hard_links().iter().filter(|group| !group.is_complete());
    if let Some(file) = broken_links.find_map(|group| group.names.first()) {
        let others = if broken_links.next().is_some() { " and other files" } else { "" };
        notes.push(format!(
            "The sandbox could not find every hard link to {}{others}, so a change does not show under the missing names.",
            file.display()
        ));
    }
    if journal.missed_ipc_object {
        notes.push(
            "The program looked for a System V object or a message queue that was not there. The sandbox has none of \
             the machine's; create them with --server."
                .into(),
        );
    }
    for executable in journal.objects.iter().chain(&journal.server_inputs) {
        let changes_user = USER_CHANGING_PROGRAMS.iter().any(|name| executable.ends_with(Path::new("bin").join(name)))
            || executable.ends_with("sbin/runuser");
        if would_gain_rights(executable) {
            notes.push(format!(
                "{} is set-user-ID or set-group-ID, which has no effect in the sandbox.",
                executable.display()
            ));
        } else if changes_user && !sandbox.can_change_user() {
            notes.push(format!(
                "{} cannot change the user in this sandbox; that needs root with the right to make namespaces.",
                executable.display()
            ));
        }
    }
    notes
}

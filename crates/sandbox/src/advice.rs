//! Works out the one thing to do on a machine where no sandbox can be made.

use std::fs;
use std::path::Path;

/// Returns the step that is most likely to let this machine make namespaces, judging by its kernel and settings.
pub fn suggested_fix() -> String {
    let setting = |name: &str| {
        fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).unwrap_or_default().trim().to_owned()
    };
    let is_container = ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists());
    let has_overlay = fs::read_to_string("/proc/filesystems").is_ok_and(|kinds| kinds.contains("overlay"));
    choose_fix(setting, is_container, has_overlay)
}

fn choose_fix(setting: impl Fn(&str) -> String, is_container: bool, has_overlay: bool) -> String {
    let release = setting("kernel.osrelease");
    let version: Vec<u32> = release.split(['.', '-']).take(2).flat_map(str::parse).collect();
    let obstacles = [
        ("kernel.yama.ptrace_scope", "3", "1 (in /etc/sysctl.d, then reboot)"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "15000"),
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0 (or install faultload's Debian package)"),
    ];
    if version < vec![5, 12] {
        format!("use Linux 5.12 or later; this is {release}")
    } else if is_container {
        // A container sees its host's settings, but cannot change them.
        "start the container with --privileged".into()
    } else if let Some((name, _, value)) = obstacles.iter().find(|(name, bad, _)| setting(name) == *bad) {
        format!("sudo sysctl {name}={value}")
    } else if !has_overlay {
        "sudo modprobe overlay".into()
    } else {
        "run faultload as root, outside any chroot, debugger or other sandbox".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ubuntu_is_told_of_its_setting_unless_it_is_only_the_host_of_a_container() {
        let ubuntu = |name: &str| if name == "kernel.osrelease" { "6.8.0-31-generic" } else { "1" }.to_owned();
        assert!(
            choose_fix(ubuntu, false, true).starts_with("sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0")
        );
        assert_eq!(choose_fix(ubuntu, true, true), "start the container with --privileged");
    }
}

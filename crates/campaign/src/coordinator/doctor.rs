//! What this machine allows, found by trying it.

use super::workers::Worker;
use crate::worker::protocol::Request;
use serde::Serialize;
use std::fs;
use std::path::Path;

#[derive(Serialize)]
pub struct Finding {
    pub subject: &'static str,
    pub works: bool,
    /// No campaign can run without it.
    pub required: bool,
    pub detail: String,
    pub fix: Option<String>,
}

pub fn diagnose() -> Vec<Finding> {
    let finding = |subject, required, tried: Result<String, (String, String)>| match tried {
        Ok(detail) => Finding { subject, works: true, required, detail, fix: None },
        Err((detail, fix)) => Finding { subject, works: false, required, detail, fix: Some(fix) },
    };
    let sandbox = match Worker::start(None).and_then(|mut worker| worker.link.ask(&Request::Probe)) {
        Ok(_) => Ok("a traced program ran, forked and wrote to a private layer".into()),
        Err(error) => {
            Err((error.to_string().rsplit("gives the fix: ").next().unwrap_or_default().into(), sandbox_fix()))
        }
    };
    let cpuid = if linux::privileges::can_trap_cpuid() {
        Ok("it can be trapped at any time".into())
    } else {
        Err((
            "it is answered only under the clock, which covers a program's start-up".into(),
            "none is needed unless a golden run differs from itself".into(),
        ))
    };
    let gdb = which::which("gdb").map(|path| path.display().to_string());
    let gdb = gdb.map_err(|_| ("it is not installed, and replay --gdb needs it".into(), "sudo apt install gdb".into()));
    vec![finding("sandbox", true, sandbox), finding("cpuid", false, cpuid), finding("gdb", false, gdb)]
}

fn sandbox_fix() -> String {
    let setting = |name: &str| {
        fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).unwrap_or_default().trim().to_owned()
    };
    let release = setting("kernel.osrelease");
    let version: Vec<u32> = release.split(['.', '-']).take(2).flat_map(str::parse).collect();
    let obstacles = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "15000"),
        ("kernel.yama.ptrace_scope", "3", "1 (in /etc/sysctl.d, then reboot)"),
    ];
    if version < vec![5, 12] {
        format!("use Linux 5.12 or later; this is {release}")
    } else if let Some((name, _, value)) = obstacles.iter().find(|(name, bad, _)| setting(name) == *bad) {
        format!("sudo sysctl {name}={value}")
    } else if ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists()) {
        "start the container with --privileged".into()
    } else if !fs::read_to_string("/proc/filesystems").is_ok_and(|kinds| kinds.contains("overlay")) {
        "sudo modprobe overlay".into()
    } else {
        "run faultload as root, outside any chroot, debugger or other sandbox".into()
    }
}

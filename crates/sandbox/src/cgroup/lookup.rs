//! Finds the control groups that a process is in.

use super::{CgroupController, CgroupDir};
use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

pub fn for_self(controller: CgroupController) -> Result<CgroupDir> {
    for_process("self", controller)
}

pub fn for_process(process: &str, controller: CgroupController) -> Result<CgroupDir> {
    let [groups, mounts] = [format!("/proc/{process}/cgroup"), "/proc/self/mountinfo".into()].map(fs::read);
    let found = find(controller, &String::from_utf8_lossy(&groups?), &String::from_utf8_lossy(&mounts?));
    found.with_context(|| format!("no cgroup file system with the {} controller is mounted", controller.name()))
}

/// Finds a controller's cgroup, given the text of `/proc/PID/cgroup` and of `mountinfo`. Version 1 is tried first,
/// since a controller that it has is missing from version 2.
fn find(controller: CgroupController, groups: &str, mounts: &str) -> Option<CgroupDir> {
    let has_controller = |list: &str| list.split(',').any(|name| name == controller.name());
    let mut groups = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (list, group) =
        groups.clone().find(|(list, _)| has_controller(list)).or(groups.find(|(list, _)| list.is_empty()))?;
    let is_unified = list.is_empty();
    mounts.lines().rev().find_map(|line| {
        let (mount_fields, system) = line.split_once(" - ")?;
        let (mut mount_fields, system) = (mount_fields.split(' ').skip(3), system.split(' ').collect::<Vec<_>>());
        let fits =
            if is_unified { system[0] == "cgroup2" } else { system[0] == "cgroup" && has_controller(system.get(2)?) };
        // In a container the mount shows only a part of the tree.
        let below = Path::new(group).strip_prefix(mount_fields.next()?).ok().filter(|_| fits)?;
        Some(CgroupDir { controller, is_unified, path: Path::new(mount_fields.next()?).join(below) })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_controller_is_found_in_the_version_that_has_it() {
        let groups = "3:cpuset:/\n2:cpu,cpuacct:/docker/1/job\n0::/user.slice/a:b\n";
        let mounts = "30 1 0:1 / /c/set rw - cgroup cgroup rw,cpuset
31 1 0:2 /docker/1 /c/cpu rw shared:2 - cgroup cgroup rw,cpu,cpuacct
32 1 0:3 / /c/unified rw - cgroup2 cgroup2 rw";
        let path = |controller| find(controller, groups, mounts).map(|dir| (dir.path, dir.is_unified));
        assert_eq!(path(CgroupController::Cpu), Some(("/c/cpu/job".into(), false)));
        assert_eq!(path(CgroupController::Memory), Some(("/c/unified/user.slice/a:b".into(), true)));
    }
}

//! The user that commands run as on a host, with their directory, environment and privileges.

use super::protocol::NodeAgentConfig;
use anyhow::{Context, Result};
use disk::FileOwner;
use linux::privileges::{self, LinuxCapability};
use linux::process;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{self, User};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The environment variables that name a web proxy. They are removed, because a host cannot reach any proxy.
const PROXY_VARIABLES: [&str; 6] = ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];

/// Returns the path of a node's `$NODE_DIR`, which is in memory and disappears with its host.
pub fn node_directory(name: &str) -> PathBuf {
    Path::new("/run/faultload").join(name)
}

pub fn find_user(name: &str) -> Result<User> {
    User::from_name(name)?.with_context(|| format!("there is no user {name}"))
}

/// Gives the calling process the user's id and groups for good.
pub fn switch_user(user: &User) -> Result<()> {
    unistd::initgroups(&std::ffi::CString::new(&*user.name)?, user.gid)?;
    Ok(unistd::setgid(user.gid).and_then(|()| unistd::setuid(user.uid))?)
}

/// The user, working directory and environment with which commands run on a host.
pub struct NodeCommandEnvironment {
    pub directory: PathBuf,
    pub variables: Vec<(String, String)>,
    /// The user to switch to, or `None` to stay the user who runs faultload.
    user: Option<User>,
    /// Whether faultload runs as the machine's root, and not merely as root of a user namespace.
    pub is_privileged: bool,
}

impl NodeCommandEnvironment {
    /// Makes the account of a sandboxed node, and creates its `$NODE_DIR`.
    pub fn new(config: NodeAgentConfig, is_privileged: bool) -> Result<Self> {
        let account = Self::in_directory(node_directory(&config.name), config, is_privileged)?;
        account.make_directory().map(|()| account)
    }

    /// Makes an account whose working directory exists already and is left as it is.
    pub fn in_directory(directory: PathBuf, config: NodeAgentConfig, is_privileged: bool) -> Result<Self> {
        let user = config.user.as_deref().map(find_user).transpose()?.filter(|user| user.uid != unistd::getuid());
        Ok(Self { directory, variables: config.variables, user, is_privileged })
    }

    /// Returns the user and the group that own the node's files.
    pub fn owner(&self) -> FileOwner {
        let user = self.user.as_ref().filter(|_| self.is_privileged);
        let (user, group) = user.map_or((unistd::getuid(), unistd::getgid()), |user| (user.uid, user.gid));
        FileOwner { user: user.as_raw(), group: group.as_raw() }
    }

    fn make_directory(&self) -> Result<()> {
        fs::create_dir_all(&self.directory)?;
        for path in self.directory.ancestors().take(2) {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        let owner = self.owner();
        Ok(chown(&self.directory, Some(owner.user), Some(owner.group))?)
    }

    /// Replaces the node's directory with an empty one.
    pub fn wipe(&self) -> Result<()> {
        fs::remove_dir_all(&self.directory)?;
        self.make_directory()
    }

    /// Leaves the calling process with no power over anything but its own host.
    pub fn drop_privileges(&self) -> Result<()> {
        use LinuxCapability::*;
        if !self.is_privileged {
            // An unprivileged run has only one real user, so a user namespace maps that one to the wanted ids.
            if let Some(user) = &self.user {
                let FileOwner { user: real_user, group: real_group } = self.owner();
                unshare(CloneFlags::CLONE_NEWUSER)?;
                fs::write("/proc/self/uid_map", format!("{} {real_user} 1", user.uid))?;
                fs::write("/proc/self/gid_map", format!("{} {real_group} 1", user.gid))?;
            }
            let kept: &[_] = if self.user.is_some() { &[] } else { &[NetAdmin, NetRaw] };
            return Ok(privileges::drop_capabilities_except(kept)?);
        }
        let over_files = [Chown, DacOverride, Fowner, Fsetid];
        privileges::drop_capabilities_except(
            &[&over_files[..], &[Kill, Setgid, Setuid, NetBindService, NetAdmin, NetRaw]].concat(),
        )?;
        if let Some(user) = &self.user {
            switch_user(user)?;
        }
        Ok(())
    }

    /// Replaces the calling process with `sh -c line`, run as the node's user. Returns only if that fails.
    pub fn exec_shell(&self, line: &str, variables: &[(String, String)]) -> Result<String> {
        // A lost disk cannot be entered. Relative paths must then fail, and not lead to some other directory.
        std::env::set_current_dir(&self.directory).or_else(|_| std::env::set_current_dir("/dev/fd/"))?;
        self.drop_privileges().context("cannot become the node's user")?;
        process::reset_signals()?;
        privileges::lower_own_hard_limit(libc::RLIMIT_CORE, 1)?;
        let mut command = Command::new("/bin/sh");
        command.arg0("sh").args(["-c", line]).env("PWD", &self.directory);
        for name in PROXY_VARIABLES {
            command.env_remove(name);
        }
        if let Some(user) = &self.user {
            command.env("HOME", &self.directory).envs(["USER", "LOGNAME"].map(|name| (name, &user.name)));
        }
        Err(command.envs(self.variables.iter().chain(variables).cloned()).exec()).context("cannot run sh")
    }
}

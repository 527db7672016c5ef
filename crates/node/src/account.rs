//! Who runs commands on a host, and where.

use super::protocol::NodeAgentConfig;
use anyhow::{Context, Result};
use linux::privileges::{self, LinuxCapability};
use linux::process;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{self, User};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Another machine's proxy is out of reach.
const PROXY_VARIABLES: [&str; 6] = ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"];

/// `$NODE_DIR`. It is in memory, and goes with its host.
pub fn node_directory(name: &str) -> PathBuf {
    Path::new("/run/faultload").join(name)
}

pub fn find_user(name: &str) -> Result<User> {
    User::from_name(name)?.with_context(|| format!("there is no user {name}"))
}

pub fn switch_user(user: &User) -> Result<()> {
    unistd::initgroups(&std::ffi::CString::new(&*user.name)?, user.gid)?;
    Ok(unistd::setgid(user.gid).and_then(|()| unistd::setuid(user.uid))?)
}

pub struct NodeAccount {
    pub directory: PathBuf,
    pub variables: Vec<(String, String)>,
    user: Option<User>,
    pub is_privileged: bool,
}

impl NodeAccount {
    pub fn new(config: NodeAgentConfig, is_privileged: bool) -> Result<Self> {
        let account = Self::in_directory(node_directory(&config.name), config, is_privileged)?;
        account.make_directory().map(|()| account)
    }

    /// One that is there already, and is left as it is.
    pub fn in_directory(directory: PathBuf, config: NodeAgentConfig, is_privileged: bool) -> Result<Self> {
        let user = config.user.as_deref().map(find_user).transpose()?.filter(|user| user.uid != unistd::getuid());
        Ok(Self { directory, variables: config.variables, user, is_privileged })
    }

    /// The user and the group that its files belong to.
    pub fn owner(&self) -> [u32; 2] {
        let user = self.user.as_ref().filter(|_| self.is_privileged);
        let (user, group) = user.map_or((unistd::getuid(), unistd::getgid()), |user| (user.uid, user.gid));
        [user.as_raw(), group.as_raw()]
    }

    fn make_directory(&self) -> Result<()> {
        fs::create_dir_all(&self.directory)?;
        self.directory
            .ancestors()
            .take(2)
            .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
        let [user, group] = self.owner().map(Some);
        Ok(chown(&self.directory, user, group)?)
    }

    pub fn wipe(&self) -> Result<()> {
        fs::remove_dir_all(&self.directory)?;
        self.make_directory()
    }

    /// Leaves this process with no power over anything but its own host.
    pub fn drop_privileges(&self) -> Result<()> {
        use LinuxCapability::*;
        if !self.is_privileged {
            // Only one real user is at hand, who can at least go by the other's number.
            if let Some(user) = &self.user {
                let [real_user, real_group] = self.owner();
                unshare(CloneFlags::CLONE_NEWUSER)?;
                fs::write("/proc/self/uid_map", format!("{} {real_user} 1", user.uid))?;
                fs::write("/proc/self/gid_map", format!("{} {real_group} 1", user.gid))?;
            }
            return Ok(privileges::drop_capabilities_except(if self.user.is_some() {
                &[]
            } else {
                &[NetAdmin, NetRaw]
            })?);
        }
        let over_files = [Chown, DacOverride, Fowner, Fsetid];
        privileges::drop_capabilities_except(
            &[&over_files[..], &[Kill, Setgid, Setuid, NetBindService, NetAdmin, NetRaw]].concat(),
        )?;
        self.user.iter().try_for_each(switch_user)
    }

    /// Returns only if it fails.
    pub fn exec_shell(&self, line: &str, variables: &[(String, String)]) -> Result<String> {
        // A disk that is lost lets nobody in. Then relative names must not lead anywhere else.
        std::env::set_current_dir(&self.directory).or_else(|_| std::env::set_current_dir("/dev/fd/"))?;
        self.drop_privileges().context("cannot become the node's user")?;
        process::reset_signals()?;
        privileges::lower_own_hard_limit(libc::RLIMIT_CORE, 1)?;
        let mut command = Command::new("/bin/sh");
        command.arg0("sh").args(["-c", line]).env("PWD", &self.directory);
        PROXY_VARIABLES.iter().fold(&mut command, Command::env_remove);
        if let Some(user) = &self.user {
            command.env("HOME", &self.directory).envs(["USER", "LOGNAME"].map(|name| (name, &user.name)));
        }
        Err(command.envs(self.variables.iter().chain(variables).cloned()).exec()).context("cannot run sh")
    }
}

//! Files in `/proc`. In exact mode each is replaced by a constant copy when it is opened, without the parts that vary
//! or would reveal the tracer.

use super::virtual_time::{EPOCH, UPTIME};
use super::{SyscallHandlerContext, paths};
use anyhow::Result;
use linux::memory::sealed_file;
use linux::{maps, process};
use scheduler::{MAIN_PID, TaskId};
use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

const MAX_FILE_SIZE: u64 = 16 << 20;

/// Whether a file in `/sys` lists the machine's cores.
pub(super) fn lists_cores(name: &Path) -> bool {
    name.strip_prefix("/sys/devices/system/cpu")
        .is_ok_and(|file| matches!(file.to_str(), Some("online" | "possible" | "present")))
}

/// Renames a file of any process or thread in `/proc` to the same file under `/proc/self`. Returns `None` for another
/// process's file whose content is not made up.
fn as_own_file(name: &Path) -> Option<String> {
    let parts: Vec<_> = name.to_str()?.split('/').collect();
    match parts[..] {
        ["", "proc", id, "task", _, file] | ["", "proc", id, file] if id.parse::<u32>().is_ok() => {
            (id == MAIN_PID.to_string() || matches!(file, "stat" | "statm" | "status"))
                .then(|| format!("/proc/self/{file}"))
        }
        _ => None,
    }
}

impl SyscallHandlerContext<'_> {
    /// Converts a path in `/proc` that has virtual ids to the path of the real process. Returns `None` for any other.
    pub(super) fn real_proc_path(&self, path: &Path) -> Option<PathBuf> {
        let tasks = &self.kernel.tasks;
        let is_virtual = |id: &TaskId| !self.is_timed() && (MAIN_PID..MAIN_PID + tasks.threads_created()).contains(id);
        let real_name = |name: &std::ffi::OsStr| {
            let id = name.to_str()?.parse().ok().filter(is_virtual)?;
            let process = tasks.thread(id).map_or(id, |thread| thread.process);
            // No process has the id 0, so one that has ended is not found.
            Some(self.kernel.real_pids.get(&process).map_or(0, |pid| pid.as_raw()).to_string())
        };
        let parts: Vec<_> = path.strip_prefix("/proc").ok()?.iter().collect();
        let is_id = |index| index == 0 || (index == 2 && parts[1] == "task");
        let mut real = PathBuf::from("/proc");
        for (index, &part) in parts.iter().enumerate() {
            real.push(real_name(part).filter(|_| is_id(index)).map_or(part.into(), PathBuf::from));
        }
        (real != path).then_some(real)
    }

    /// Returns the ids of the caller's threads if a directory is its `/proc/self/task`, where they take the place of the
    /// real thread.
    pub(super) fn listed_threads(&self, directory: &Path) -> Option<Vec<TaskId>> {
        let tasks = &self.kernel.tasks;
        (!self.is_timed() && directory == Path::new(&format!("/proc/{MAIN_PID}/task")))
            .then(|| tasks.threads_of(tasks.current_process_id()).map(|thread| thread.id).collect())
    }

    /// Replaces the descriptor `fd`, which has just been opened on a file in `/proc`, with one for a constant copy.
    pub(super) fn snapshot_proc_file(&mut self, fd: i32, name: &Path, close_on_exec: i32) -> Result<()> {
        let mut real = Vec::new();
        // A file that cannot be read stays as it is, and so fails for the program too.
        if File::open(paths::proc_fd_link(self.tracee.pid(), fd))
            .and_then(|file| file.take(MAX_FILE_SIZE).read_to_end(&mut real))
            .is_err()
        {
            return Ok(());
        }
        let own_file = as_own_file(name);
        let name = name.to_string_lossy();
        let deterministic =
            self.deterministic_content(own_file.as_deref().unwrap_or(&name), &String::from_utf8_lossy(&real))?;
        let copy = sealed_file(&name, deterministic.as_ref().map_or(&real[..], |text| text.as_bytes()))?;
        let given = self.tracee.send_descriptors(&[copy.as_fd()])?;
        self.tracee.checked_syscall(libc::SYS_dup3, &[given[0] as u64, fd as u64, close_on_exec as u64])?;
        self.tracee.close_all(&given)
    }

    /// Returns what the program is shown in place of the `real` content of a file, or `None` if that can stay.
    fn deterministic_content(&mut self, name: &str, real: &str) -> Result<Option<String>> {
        let lines =
            |keep: &dyn Fn(&str) -> bool| real.split_inclusive('\n').filter(|line| keep(line)).collect::<String>();
        let scheduler::VirtualProcess { id, parent, group, session, .. } = *self.kernel.tasks.current_process();
        let threads = self.kernel.tasks.threads_of(id).count();
        let cores = self.kernel.core_count();
        Ok(Some(match name {
            _ if lists_cores(Path::new(name)) && cores == 1 => "0\n".into(),
            _ if lists_cores(Path::new(name)) => format!("0-{}\n", cores - 1),
            "/proc/self/maps" | "/proc/self/smaps" => self.render_maps()?,
            "/proc/self/stat" => {
                format!("{id} (program) R {parent} {group} {session} 0 -1{}\n", " 0".repeat(44))
            }
            "/proc/self/statm" => "1024 1024 0 0 0 0 0\n".into(),
            "/proc/self/status" => {
                let kept = ["Name", "Umask", "Uid", "Gid", "Groups", "Threads", "SigBlk", "SigIgn", "SigCgt", "Cap"];
                let sizes = ["Peak", "Size", "HWM", "RSS", "Data", "Stk"].map(|size| format!("Vm{size}:\t4096 kB\n"));
                lines(&|line| kept.iter().any(|field| line.starts_with(field)))
                    .replace("Threads:\t1\n", &format!("Threads:\t{threads}\n"))
                    + &format!(
                        "State:\tR (running)\nTgid:\t{id}\nPid:\t{id}\nPPid:\t{parent}\nTracerPid:\t0\n{}",
                        sizes.concat()
                    )
            }
            "/proc/self/mounts" => "/dev/root / ext4 rw 0 0\nproc /proc proc rw 0 0\n".into(),
            "/proc/self/mountinfo" => "1 1 0:1 / / rw - ext4 /dev/root rw\n2 1 0:1 / /proc rw - proc proc rw\n".into(),
            "/proc/cpuinfo" => {
                let all = lines(&|line| !line.starts_with("cpu MHz"));
                let first = all.split_inclusive("\n\n").next().unwrap_or_default();
                let renumber = |core| {
                    let with_number =
                        |text: String, field| text.replace(&format!("{field}: 0\n"), &format!("{field}: {core}\n"));
                    ["processor\t", "core id\t\t"].into_iter().fold(first.into(), with_number)
                };
                (0..cores).map(renumber).collect()
            }
            "/proc/meminfo" => {
                let total = process::total_memory()? / 1024;
                let sizes = [("MemTotal", total), ("MemFree", total / 2), ("MemAvailable", total / 2)];
                let unused = ["Buffers", "Cached", "SwapTotal", "SwapFree"].map(|field| (field, 0));
                sizes.iter().chain(&unused).map(|(field, size)| format!("{field}: {size} kB\n")).collect()
            }
            "/proc/stat" => {
                let times = " 0".repeat(10);
                let each: String = (0..cores).map(|core| format!("cpu{core}{times}\n")).collect();
                format!("cpu {times}\n{each}btime {}\n", EPOCH - UPTIME)
            }
            "/proc/uptime" => format!("{UPTIME}.00 {UPTIME}.00\n"),
            "/proc/loadavg" => format!("0.00 0.00 0.00 1/1 {MAIN_PID}\n"),
            "/proc/sys/kernel/random/boot_id" | "/proc/sys/kernel/random/uuid" => {
                let hex: String = self.kernel.random.next_bytes(15).iter().map(|byte| format!("{byte:02x}")).collect();
                format!("{}-{}-4{}-8{}-{}\n", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..])
            }
            _ => return Ok(None),
        }))
    }

    fn render_maps(&self) -> Result<String> {
        let mut text = String::new();
        for map in maps::read(self.tracee.pid())? {
            let letter = |set, letter| if set { letter } else { '-' };
            let rights = [letter(map.readable, 'r'), letter(map.writable, 'w'), letter(map.executable, 'x')];
            let rights = String::from_iter(rights);
            let sharing = if map.shared { 's' } else { 'p' };
            let name = paths::normalize_link_target(&map.name, self.tracee.pid());
            let inode = if map.is_file() { self.kernel.inodes.number_for(&name) } else { 0 };
            let (start, end, offset) = (map.range.start, map.range.end, map.offset);
            writeln!(text, "{start:08x}-{end:08x} {rights}{sharing} {offset:08x} 00:01 {inode} {}", name.display())?;
        }
        Ok(text)
    }
}

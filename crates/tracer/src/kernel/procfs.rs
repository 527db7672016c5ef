//! Files in `/proc`. In exact mode each is replaced by a constant copy when it is opened, without the parts that vary
//! or would reveal the tracer.

use super::virtual_time::{EPOCH, UPTIME};
use super::{SyscallHandlerContext, VIRTUAL_PID, paths};
use anyhow::Result;
use linux::memory::sealed_file;
use linux::{maps, process};
use std::fmt::Write;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

const MAX_FILE_SIZE: u64 = 16 << 20;

impl SyscallHandlerContext<'_> {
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
        let name = name.to_string_lossy();
        let deterministic = self.deterministic_content(
            &name.replace(&format!("/{VIRTUAL_PID}/"), "/self/"),
            &String::from_utf8_lossy(&real),
        )?;
        let copy = sealed_file(&name, deterministic.as_ref().map_or(&real[..], |text| text.as_bytes()))?;
        let given = self.tracee.send_descriptors(&[copy.as_fd()])?;
        self.tracee.checked_syscall(libc::SYS_dup3, &[given[0] as u64, fd as u64, close_on_exec as u64])?;
        self.tracee.close_all(&given)
    }

    /// Returns what the program is shown in place of the `real` content of a file, or `None` if that can stay.
    fn deterministic_content(&mut self, name: &str, real: &str) -> Result<Option<String>> {
        let lines =
            |keep: &dyn Fn(&str) -> bool| real.split_inclusive('\n').filter(|line| keep(line)).collect::<String>();
        Ok(Some(match name {
            "/proc/self/maps" | "/proc/self/smaps" => self.render_maps()?,
            "/proc/self/stat" => {
                format!("{VIRTUAL_PID} (program) R 1 {VIRTUAL_PID} {VIRTUAL_PID} 0 -1{}\n", " 0".repeat(44))
            }
            "/proc/self/statm" => "1024 1024 0 0 0 0 0\n".into(),
            "/proc/self/status" => {
                let kept = ["Name", "Umask", "Uid", "Gid", "Groups", "Threads", "SigBlk", "SigIgn", "SigCgt", "Cap"];
                let sizes = ["Peak", "Size", "HWM", "RSS", "Data", "Stk"].map(|size| format!("Vm{size}:\t4096 kB\n"));
                lines(&|line| kept.iter().any(|field| line.starts_with(field)))
                    + &format!(
                        "State:\tR (running)\nTgid:\t{VIRTUAL_PID}\nPid:\t{VIRTUAL_PID}\nPPid:\t1\nTracerPid:\t0\n{}",
                        sizes.concat()
                    )
            }
            "/proc/self/mounts" => "/dev/root / ext4 rw 0 0\nproc /proc proc rw 0 0\n".into(),
            "/proc/self/mountinfo" => "1 1 0:1 / / rw - ext4 /dev/root rw\n2 1 0:1 / /proc rw - proc proc rw\n".into(),
            "/proc/cpuinfo" => lines(&|line| !line.starts_with("cpu MHz")).split_inclusive("\n\n").take(1).collect(),
            "/proc/meminfo" => {
                let total = process::total_memory()? / 1024;
                let sizes = [("MemTotal", total), ("MemFree", total / 2), ("MemAvailable", total / 2)];
                let unused = ["Buffers", "Cached", "SwapTotal", "SwapFree"].map(|field| (field, 0));
                sizes.iter().chain(&unused).map(|(field, size)| format!("{field}: {size} kB\n")).collect()
            }
            "/proc/stat" => format!("cpu {0}\ncpu0{0}\nbtime {1}\n", " 0".repeat(10), EPOCH - UPTIME),
            "/proc/uptime" => format!("{UPTIME}.00 {UPTIME}.00\n"),
            "/proc/loadavg" => format!("0.00 0.00 0.00 1/1 {VIRTUAL_PID}\n"),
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

//! Access to a tracee's memory, either subject to its page permissions or, like a debugger's, regardless of them.

use super::{SCRATCH, SCRATCH_SIZE, Tracee};
use crate::PAGE_SIZE;
use crate::maps::{self, MemoryMapping};
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::fs::FileExt;

impl Tracee {
    /// Reads the tracee's memory as a system call would, and fails with `EFAULT` where the program could not read.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        match process_vm_readv(self.pid, &mut [IoSliceMut::new(bytes)], &[remote]) {
            Err(Errno::EPERM) if self.mappings_allow(remote, |mapping| mapping.readable) => {
                require_complete(self.peek(address, bytes).ok(), remote)
            }
            moved => require_complete(moved.ok(), remote),
        }
    }

    /// Writes the tracee's memory as a system call would, and fails with `EFAULT` where the program could not write.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        match process_vm_writev(self.pid, &[IoSlice::new(bytes)], &[remote]) {
            Err(Errno::EPERM) if self.mappings_allow(remote, |mapping| mapping.writable) => {
                self.poke(address, bytes).or(Err(Errno::EFAULT))
            }
            moved => require_complete(moved.ok(), remote),
        }
    }

    /// Checks page permissions against `/proc/PID/maps`. Some containers forbid `process_vm_readv` and
    /// `process_vm_writev`, and leave only `/proc/PID/mem`, which ignores permissions.
    fn mappings_allow(&self, bytes: RemoteIoVec, permits: fn(&MemoryMapping) -> bool) -> bool {
        let (start, end) = (bytes.base as u64, bytes.base.saturating_add(bytes.len) as u64);
        let extend = |reached, mapping: &MemoryMapping| {
            if mapping.range.contains(&reached) && permits(mapping) { mapping.range.end } else { reached }
        };
        (SCRATCH..SCRATCH + SCRATCH_SIZE).contains(&start)
            || maps::read(self.pid).is_ok_and(|all| all.iter().fold(start, extend) >= end)
    }

    pub fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N], Errno> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    pub fn write_words(&mut self, address: u64, words: &[u64]) -> Result<(), Errno> {
        self.write(address, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    /// Reads a C string of at most `PATH_MAX` bytes, without its terminator.
    pub fn read_string(&self, address: u64) -> Result<Vec<u8>, Errno> {
        let mut text = Vec::new();
        while text.len() < libc::PATH_MAX as usize {
            let start = text.len();
            let next = address.wrapping_add(start as u64);
            text.resize(start + (PAGE_SIZE - next % PAGE_SIZE).min(512) as usize, 0);
            self.read(next, &mut text[start..])?;
            if let Some(length) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + length);
                return Ok(text);
            }
        }
        Err(Errno::ENAMETOOLONG)
    }

    /// Reads the tracee's memory regardless of permissions, up to the first unmapped byte. Returns the number of bytes
    /// read.
    pub fn peek(&self, address: u64, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(self.memory_file()?.read_at(bytes, address).unwrap_or(0))
    }

    /// Writes the tracee's memory regardless of permissions. Writing to a read-only page does not change the file
    /// behind it.
    pub fn poke(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory_file()?.write_all_at(bytes, address)
    }

    fn memory_file(&self) -> io::Result<&File> {
        if let Some(file) = self.memory.get() {
            return Ok(file);
        }
        let file = File::options().read(true).write(true).open(format!("/proc/{}/mem", self.pid))?;
        Ok(self.memory.get_or_init(|| file))
    }
}

fn require_complete(moved: Option<usize>, wanted: RemoteIoVec) -> Result<(), Errno> {
    if moved == Some(wanted.len) { Ok(()) } else { Err(Errno::EFAULT) }
}

//! The debugger's side of GDB's remote protocol, as QEMU and OpenOCD speak it. Values are little-endian.

mod description;
mod packets;

pub use description::{Processor, Register};

use crate::console::is_readable;
use anyhow::{Context, Result, bail, ensure};
use packets::{from_hex, to_hex};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// For any answer. Loading a board's flash takes a while.
const PATIENCE: Duration = Duration::from_secs(120);
/// So many bytes fit into a packet of any server.
const CHUNK: usize = 128;

/// The server has closed the connection.
#[derive(Debug)]
pub struct Gone;

impl std::fmt::Display for Gone {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        "the debug server has closed the connection".fmt(output)
    }
}

/// Why the machine is no longer running.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Interrupted,
    /// At a breakpoint, or after a step.
    Trapped,
    /// It has reset itself, powered off, or halted for a reason of its own.
    Other(u8),
}

pub struct Remote {
    wire: File,
    received: Vec<u8>,
    pub processor: Processor,
    /// Each with the type that the server took.
    breakpoints: BTreeMap<u64, u8>,
    pub is_running: bool,
}

fn stop_in(packet: &str) -> Option<Stop> {
    let signal = u8::from_str_radix(packet.strip_prefix(['S', 'T', 'W', 'X'])?.get(..2)?, 16).ok()?;
    Some(match signal {
        _ if packet.starts_with(['W', 'X']) => Stop::Other(signal),
        2 => Stop::Interrupted,
        5 => Stop::Trapped,
        _ => Stop::Other(signal),
    })
}

/// What the server prints for the user.
fn output_in(packet: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&from_hex(packet.strip_prefix('O')?)?).into())
}

impl Remote {
    /// A server halts its machine when a debugger connects.
    pub fn over(wire: impl Into<OwnedFd>) -> Result<Self> {
        let (received, processor, breakpoints) = Default::default();
        let mut remote = Self { wire: wire.into().into(), received, processor, breakpoints, is_running: false };
        remote.write(b"+")?;
        let features = remote.ask("qSupported:xmlRegisters=i386")?;
        ensure!(features.contains("qXfer:features:read+"), "the debug server does not describe its processor");
        remote.processor = Processor::read(&mut |name| remote.document(name))?;
        Ok(remote)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.wire.as_fd()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.wire.write_all(bytes).context(Gone)
    }

    fn receive(&mut self, patience: Duration) -> Result<Option<String>> {
        let start = Instant::now();
        loop {
            if let Some(packet) = packets::take(&mut self.received)? {
                return self.write(b"+").map(|()| Some(packet));
            } else if !is_readable(&[self.wire.as_fd()], patience.saturating_sub(start.elapsed()))? {
                return Ok(None);
            }
            let mut bytes = [0; 8192];
            let length = self.wire.read(&mut bytes).ok().filter(|&length| length > 0).context(Gone)?;
            self.received.extend(&bytes[..length]);
        }
    }

    /// The answer, and what was printed before it.
    fn exchange(&mut self, request: &str) -> Result<(String, String)> {
        self.write(packets::frame(request).as_bytes())?;
        let mut printed = String::new();
        loop {
            let packet =
                self.receive(PATIENCE)?.with_context(|| format!("the debug server does not answer {request:.20}"))?;
            match output_in(&packet) {
                Some(text) => printed += &text,
                // No answer that is asked for here looks so, and a stop may be told of twice.
                None if stop_in(&packet).is_some() => {}
                None => return Ok((packet, printed)),
            }
        }
    }

    fn ask(&mut self, request: &str) -> Result<String> {
        Ok(self.exchange(request)?.0)
    }

    fn agrees_to(&mut self, request: &str) -> Result<bool> {
        Ok(self.ask(request)? == "OK")
    }

    fn document(&mut self, name: &str) -> Result<String> {
        let mut text = String::new();
        loop {
            let answer = self.ask(&format!("qXfer:features:read:{name}:{:x},400", text.len()))?;
            match answer.split_at_checked(1) {
                Some(("m", part)) if !part.is_empty() => text += part,
                Some(("l", part)) => return Ok(text + part),
                _ => bail!("the debug server does not give {name}"),
            }
        }
    }

    /// One of the server's own commands. Gives what it printed.
    pub fn monitor(&mut self, command: &str) -> Result<String> {
        let (answer, printed) = self.exchange(&format!("qRcmd,{}", to_hex(command.as_bytes())))?;
        ensure!(
            !answer.is_empty() && !answer.starts_with('E'),
            "the debug server refuses `{command}`: {}",
            printed.trim()
        );
        Ok(printed.replace('\r', ""))
    }

    /// Later requests are about this one, of so many as there are.
    pub fn choose_core(&mut self, draw: u64) -> Result<()> {
        let (mut cores, mut answer) = (Vec::new(), self.ask("qfThreadInfo")?);
        while let Some(more) = answer.strip_prefix('m') {
            cores.extend(more.split(',').map(String::from));
            answer = self.ask("qsThreadInfo")?;
        }
        let Some(core) = cores.get(draw as usize % cores.len().max(1)).filter(|_| cores.len() > 1) else {
            return Ok(());
        };
        self.ask(&format!("Hg{core}")).map(drop)
    }

    pub fn read_register(&mut self, register: &Register) -> Result<Vec<u8>> {
        let value = from_hex(&self.ask(&format!("p{:x}", register.number))?).filter(|value| !value.is_empty());
        value.with_context(|| format!("the debug server does not give the register {}", register.name))
    }

    /// Whether the server took it.
    pub fn write_register(&mut self, register: &Register, value: &[u8]) -> Result<bool> {
        self.agrees_to(&format!("P{:x}={}", register.number, to_hex(value)))
    }

    pub fn program_counter(&mut self) -> Result<u64> {
        let value = self.read_register(&self.processor.counter()?.clone())?;
        Ok(value.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Whether later addresses of memory are physical. Only QEMU has a choice.
    pub fn use_physical_addresses(&mut self, are_physical: bool) -> Result<()> {
        self.ask(&format!("Qqemu.PhyMemMode:{}", u8::from(are_physical))).map(drop)
    }

    /// `None` if not all of it is there.
    pub fn read(&mut self, address: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let mut all = Vec::new();
        while all.len() < length {
            let answer = self.ask(&format!("m{:x},{:x}", address + all.len() as u64, CHUNK.min(length - all.len())))?;
            let Some(bytes) = from_hex(&answer).filter(|bytes| !bytes.is_empty()) else { return Ok(None) };
            all.extend(bytes);
        }
        Ok(Some(all))
    }

    /// Whether the memory has these bytes afterwards. Flash does not.
    pub fn poke(&mut self, address: u64, bytes: &[u8]) -> Result<bool> {
        self.ask(&format!("M{address:x},{:x}:{}", bytes.len(), to_hex(bytes)))?;
        Ok(self.read(address, bytes.len())?.as_deref() == Some(bytes))
    }

    fn breakpoint(&mut self, letter: char, kind: u8, address: u64) -> Result<bool> {
        let size = if self.processor.is_arm() {
            2
        } else if self.processor.architecture.starts_with("i386") {
            1
        } else {
            4
        };
        self.agrees_to(&format!("{letter}{kind},{address:x},{size}"))
    }

    /// One of the processor's own if any is left, as that changes no memory and works in flash.
    pub fn set_breakpoint(&mut self, address: u64) -> Result<()> {
        for kind in [1, 0] {
            if !self.breakpoints.contains_key(&address) && self.breakpoint('Z', kind, address)? {
                self.breakpoints.insert(address, kind);
            }
        }
        ensure!(self.breakpoints.contains_key(&address), "the debug server cannot set a breakpoint at {address:#x}");
        Ok(())
    }

    pub fn clear_breakpoint(&mut self, address: u64) -> Result<()> {
        self.breakpoints.remove(&address).map_or(Ok(()), |kind| self.breakpoint('z', kind, address).map(drop))
    }

    pub fn clear_breakpoints(&mut self) -> Result<()> {
        Vec::from_iter(self.breakpoints.keys().copied()).into_iter().try_for_each(|it| self.clear_breakpoint(it))
    }

    fn go(&mut self, request: &str) -> Result<()> {
        self.is_running = true;
        self.write(packets::frame(request).as_bytes())
    }

    pub fn resume(&mut self) -> Result<()> {
        self.go("c")
    }

    /// Past the breakpoint that it stands at, which stays.
    pub fn step_over(&mut self, address: u64) -> Result<Stop> {
        self.clear_breakpoint(address).and_then(|()| self.go("s"))?;
        let stop = self.await_stop()?;
        self.set_breakpoint(address).map(|()| stop)
    }

    /// Of a machine that is running, if it comes within `patience`.
    pub fn stop(&mut self, patience: Duration) -> Result<Option<Stop>> {
        while let Some(packet) = self.receive(patience)? {
            if let Some(stop) = stop_in(&packet) {
                self.is_running = false;
                return Ok(Some(stop));
            }
        }
        Ok(None)
    }

    fn await_stop(&mut self) -> Result<Stop> {
        self.stop(PATIENCE)?.context("the machine does not halt")
    }

    /// It may have stopped for another reason just before.
    pub fn halt(&mut self) -> Result<Stop> {
        if self.is_running { self.interrupt().and_then(|()| self.await_stop()) } else { Ok(Stop::Interrupted) }
    }

    /// One that has halted takes no notice.
    pub fn interrupt(&mut self) -> Result<()> {
        self.write(&[3])
    }
}

//! The debugger's side of GDB's remote protocol, as QEMU and OpenOCD speak it. Values are little-endian.

mod description;
mod packets;

pub use description::{ProcessorDescription, RegisterDescription};

use crate::console::poll_readable;
use anyhow::{Context, Result, bail, ensure};
use packets::{from_hex, to_hex};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// For any answer. Loading a board's flash takes a while.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
/// So many bytes fit into a packet of any server.
const READ_CHUNK_SIZE: usize = 128;

/// The server has closed the connection.
#[derive(Debug)]
pub struct DebugServerDisconnected;

impl std::fmt::Display for DebugServerDisconnected {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        "the debug server has closed the connection".fmt(output)
    }
}

/// Why the machine is no longer running.
#[derive(Clone, Copy, PartialEq)]
pub enum MachineStopReason {
    Interrupted,
    /// At a breakpoint, or after a step.
    Trapped,
    /// It has reset itself, powered off, or halted for a reason of its own.
    Other(u8),
}

pub struct GdbClient {
    stream: File,
    received: Vec<u8>,
    pub processor: ProcessorDescription,
    /// Each with the type that the server took.
    breakpoints: BTreeMap<u64, u8>,
    pub is_running: bool,
}

fn parse_stop_reply(packet: &str) -> Option<MachineStopReason> {
    let signal = u8::from_str_radix(packet.strip_prefix(['S', 'T', 'W', 'X'])?.get(..2)?, 16).ok()?;
    Some(match signal {
        _ if packet.starts_with(['W', 'X']) => MachineStopReason::Other(signal),
        2 => MachineStopReason::Interrupted,
        5 => MachineStopReason::Trapped,
        _ => MachineStopReason::Other(signal),
    })
}

/// What the server prints for the user.
fn parse_console_output(packet: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&from_hex(packet.strip_prefix('O')?)?).into())
}

impl GdbClient {
    /// A server halts its machine when a debugger connects.
    pub fn connect(stream: impl Into<OwnedFd>) -> Result<Self> {
        let (received, processor, breakpoints) = Default::default();
        let mut gdb = Self { stream: stream.into().into(), received, processor, breakpoints, is_running: false };
        gdb.write(b"+")?;
        let features = gdb.request("qSupported:xmlRegisters=i386")?;
        ensure!(features.contains("qXfer:features:read+"), "the debug server does not describe its processor");
        gdb.processor = ProcessorDescription::read(&mut |name| gdb.read_xml_document(name))?;
        Ok(gdb)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).context(DebugServerDisconnected)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<String>> {
        let start = Instant::now();
        loop {
            if let Some(packet) = packets::take_packet(&mut self.received)? {
                return self.write(b"+").map(|()| Some(packet));
            } else if !poll_readable(&[self.stream.as_fd()], timeout.saturating_sub(start.elapsed()))? {
                return Ok(None);
            }
            let mut bytes = [0; 8192];
            let length =
                self.stream.read(&mut bytes).ok().filter(|&length| length > 0).context(DebugServerDisconnected)?;
            self.received.extend(&bytes[..length]);
        }
    }

    /// The answer, and what was printed before it.
    fn exchange(&mut self, request: &str) -> Result<(String, String)> {
        self.write(packets::frame(request).as_bytes())?;
        let mut printed = String::new();
        loop {
            let packet = self
                .receive(REPLY_TIMEOUT)?
                .with_context(|| format!("the debug server does not answer {request:.20}"))?;
            match parse_console_output(&packet) {
                Some(text) => printed += &text,
                // No answer that is asked for here looks so, and a stop may be told of twice.
                None if parse_stop_reply(&packet).is_some() => {}
                None => return Ok((packet, printed)),
            }
        }
    }

    fn request(&mut self, request: &str) -> Result<String> {
        Ok(self.exchange(request)?.0)
    }

    fn request_ok(&mut self, request: &str) -> Result<bool> {
        Ok(self.request(request)? == "OK")
    }

    fn read_xml_document(&mut self, name: &str) -> Result<String> {
        let mut text = String::new();
        loop {
            let answer = self.request(&format!("qXfer:features:read:{name}:{:x},400", text.len()))?;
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
    pub fn select_core(&mut self, draw: u64) -> Result<()> {
        let (mut cores, mut answer) = (Vec::new(), self.request("qfThreadInfo")?);
        while let Some(more) = answer.strip_prefix('m') {
            cores.extend(more.split(',').map(String::from));
            answer = self.request("qsThreadInfo")?;
        }
        let Some(core) = cores.get(draw as usize % cores.len().max(1)).filter(|_| cores.len() > 1) else {
            return Ok(());
        };
        self.request(&format!("Hg{core}")).map(drop)
    }

    pub fn read_register(&mut self, register: &RegisterDescription) -> Result<Vec<u8>> {
        let value = from_hex(&self.request(&format!("p{:x}", register.number))?).filter(|value| !value.is_empty());
        value.with_context(|| format!("the debug server does not give the register {}", register.name))
    }

    /// Whether the server took it.
    pub fn write_register(&mut self, register: &RegisterDescription, value: &[u8]) -> Result<bool> {
        self.request_ok(&format!("P{:x}={}", register.number, to_hex(value)))
    }

    pub fn program_counter(&mut self) -> Result<u64> {
        let value = self.read_register(&self.processor.pc_register()?.clone())?;
        Ok(value.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Whether later addresses of memory are physical. Only QEMU has a choice.
    pub fn use_physical_addresses(&mut self, are_physical: bool) -> Result<()> {
        self.request(&format!("Qqemu.PhyMemMode:{}", u8::from(are_physical))).map(drop)
    }

    /// `None` if not all of it is there.
    pub fn read_memory(&mut self, address: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let mut all = Vec::new();
        while all.len() < length {
            let answer = self.request(&format!(
                "m{:x},{:x}",
                address + all.len() as u64,
                READ_CHUNK_SIZE.min(length - all.len())
            ))?;
            let Some(bytes) = from_hex(&answer).filter(|bytes| !bytes.is_empty()) else { return Ok(None) };
            all.extend(bytes);
        }
        Ok(Some(all))
    }

    /// Whether the memory has these bytes afterwards. Flash does not.
    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<bool> {
        self.request(&format!("M{address:x},{:x}:{}", bytes.len(), to_hex(bytes)))?;
        Ok(self.read_memory(address, bytes.len())?.as_deref() == Some(bytes))
    }

    fn breakpoint_request(&mut self, letter: char, kind: u8, address: u64) -> Result<bool> {
        let size = if self.processor.is_arm() {
            2
        } else if self.processor.architecture.starts_with("i386") {
            1
        } else {
            4
        };
        self.request_ok(&format!("{letter}{kind},{address:x},{size}"))
    }

    /// One of the processor's own if any is left, as that changes no memory and works in flash.
    pub fn set_breakpoint(&mut self, address: u64) -> Result<()> {
        for kind in [1, 0] {
            if !self.breakpoints.contains_key(&address) && self.breakpoint_request('Z', kind, address)? {
                self.breakpoints.insert(address, kind);
            }
        }
        ensure!(self.breakpoints.contains_key(&address), "the debug server cannot set a breakpoint at {address:#x}");
        Ok(())
    }

    pub fn clear_breakpoint(&mut self, address: u64) -> Result<()> {
        self.breakpoints.remove(&address).map_or(Ok(()), |kind| self.breakpoint_request('z', kind, address).map(drop))
    }

    pub fn clear_breakpoints(&mut self) -> Result<()> {
        Vec::from_iter(self.breakpoints.keys().copied()).into_iter().try_for_each(|it| self.clear_breakpoint(it))
    }

    fn resume_with(&mut self, request: &str) -> Result<()> {
        self.is_running = true;
        self.write(packets::frame(request).as_bytes())
    }

    pub fn resume(&mut self) -> Result<()> {
        self.resume_with("c")
    }

    /// Past the breakpoint that it stands at, which stays.
    pub fn step_over(&mut self, address: u64) -> Result<MachineStopReason> {
        self.clear_breakpoint(address).and_then(|()| self.resume_with("s"))?;
        let stop = self.wait_for_stop()?;
        self.set_breakpoint(address).map(|()| stop)
    }

    /// Of a machine that is running, if it comes within `patience`.
    pub fn poll_stop(&mut self, timeout: Duration) -> Result<Option<MachineStopReason>> {
        while let Some(packet) = self.receive(timeout)? {
            if let Some(stop) = parse_stop_reply(&packet) {
                self.is_running = false;
                return Ok(Some(stop));
            }
        }
        Ok(None)
    }

    fn wait_for_stop(&mut self) -> Result<MachineStopReason> {
        self.poll_stop(REPLY_TIMEOUT)?.context("the machine does not halt")
    }

    /// It may have stopped for another reason just before.
    pub fn halt(&mut self) -> Result<MachineStopReason> {
        if self.is_running {
            self.interrupt().and_then(|()| self.wait_for_stop())
        } else {
            Ok(MachineStopReason::Interrupted)
        }
    }

    /// One that has halted takes no notice.
    pub fn interrupt(&mut self) -> Result<()> {
        self.write(&[3])
    }
}

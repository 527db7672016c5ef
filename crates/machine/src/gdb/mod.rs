//! A client of GDB's remote serial protocol, as QEMU and OpenOCD implement it. Register values are little-endian.

mod description;
mod packets;

pub use description::{GdbRegisterDescription, ProcessorDescription};

use crate::console::poll_readable;
use anyhow::{Context, Result, bail, ensure};
use packets::{from_hex, to_hex};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// The longest wait for any reply from the debug server. It is generous because loading a board's flash is slow.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
/// The most bytes of memory that one request reads. This many fit into a packet of any debug server.
const READ_CHUNK_SIZE: usize = 128;
/// The byte that asks the debug server to halt the machine.
const INTERRUPT_REQUEST: u8 = 3;
// These are the protocol's numbers for signals and for types of breakpoint.
const SIGINT: u8 = 2;
const SIGTRAP: u8 = 5;
const SOFTWARE_BREAKPOINT: u8 = 0;
const HARDWARE_BREAKPOINT: u8 = 1;

/// The error that means that the debug server has closed the connection.
#[derive(Debug)]
pub struct DebugServerDisconnected;

impl std::fmt::Display for DebugServerDisconnected {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        "the debug server has closed the connection".fmt(output)
    }
}

/// The reason that the debug server gives for a machine's stop.
#[derive(Clone, Copy, PartialEq)]
pub enum MachineStopReason {
    /// The debugger asked for the halt.
    Interrupted,
    /// The machine reached a breakpoint or completed a single step.
    Trapped,
    /// The machine reset itself, powered off or halted by itself. The number is the signal or status that was reported.
    Other(u8),
}

/// A connection to a machine's debug server, through which the machine is halted, inspected and changed.
pub struct GdbClient {
    stream: File,
    /// The bytes that have been received but not yet taken as a packet.
    received: Vec<u8>,
    pub processor: ProcessorDescription,
    /// The type, hardware or software, of each breakpoint that is set, by its address.
    breakpoints: BTreeMap<u64, u8>,
    pub is_running: bool,
}

fn parse_stop_reply(packet: &str) -> Option<MachineStopReason> {
    let signal = u8::from_str_radix(packet.strip_prefix(['S', 'T', 'W', 'X'])?.get(..2)?, 16).ok()?;
    Some(match signal {
        _ if packet.starts_with(['W', 'X']) => MachineStopReason::Other(signal),
        SIGINT => MachineStopReason::Interrupted,
        SIGTRAP => MachineStopReason::Trapped,
        _ => MachineStopReason::Other(signal),
    })
}

/// Decodes a packet in which the debug server prints text for the user.
fn parse_console_output(packet: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&from_hex(packet.strip_prefix('O')?)?).into())
}

impl GdbClient {
    /// Starts a session and reads the processor's description. The server halts the machine when a debugger connects.
    pub fn connect(stream: impl Into<OwnedFd>) -> Result<Self> {
        let mut gdb = Self {
            stream: stream.into().into(),
            received: Vec::new(),
            processor: ProcessorDescription::default(),
            breakpoints: BTreeMap::new(),
            is_running: false,
        };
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

    /// Receives and acknowledges the next packet, or returns `None` if none arrives within `timeout`.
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

    /// Sends a request, and returns the reply together with the text that the server printed before it.
    fn exchange(&mut self, request: &str) -> Result<(String, String)> {
        self.write(packets::frame(request).as_bytes())?;
        let mut printed = String::new();
        loop {
            let packet = self
                .receive(REPLY_TIMEOUT)?
                .with_context(|| format!("the debug server does not answer {request:.20}"))?;
            match parse_console_output(&packet) {
                Some(text) => printed += &text,
                // A server may report a stop twice, and no reply that this client waits for looks like a stop.
                None if parse_stop_reply(&packet).is_some() => {}
                None => return Ok((packet, printed)),
            }
        }
    }

    fn request(&mut self, request: &str) -> Result<String> {
        Ok(self.exchange(request)?.0)
    }

    /// Sends a request, and returns whether the server accepted it.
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

    /// Runs one of the debug server's own commands, as GDB's `monitor` does, and returns its output.
    pub fn monitor(&mut self, command: &str) -> Result<String> {
        let (answer, printed) = self.exchange(&format!("qRcmd,{}", to_hex(command.as_bytes())))?;
        ensure!(
            !answer.is_empty() && !answer.starts_with('E'),
            "the debug server refuses `{command}`: {}",
            printed.trim()
        );
        Ok(printed.replace('\r', ""))
    }

    /// Directs later requests to the core that a random number selects, and returns that core's number, from 1.
    pub fn select_core(&mut self, draw: u64) -> Result<u32> {
        let mut cores = Vec::new();
        let mut answer = self.request("qfThreadInfo")?;
        while let Some(list) = answer.strip_prefix('m') {
            cores.extend(list.split(',').map(String::from));
            answer = self.request("qsThreadInfo")?;
        }
        if cores.len() <= 1 {
            return Ok(1);
        }
        let index = draw as usize % cores.len();
        let core = &cores[index];
        ensure!(self.request_ok(&format!("Hg{core}"))?, "the debug server cannot select the core {core}");
        Ok(index as u32 + 1)
    }

    pub fn read_register(&mut self, register: &GdbRegisterDescription) -> Result<Vec<u8>> {
        let value = from_hex(&self.request(&format!("p{:x}", register.number))?).filter(|value| !value.is_empty());
        value.with_context(|| format!("the debug server does not give the register {}", register.name))
    }

    /// Writes a register, and returns whether the server accepted the write.
    pub fn write_register(&mut self, register: &GdbRegisterDescription, value: &[u8]) -> Result<bool> {
        self.request_ok(&format!("P{:x}={}", register.number, to_hex(value)))
    }

    pub fn program_counter(&mut self) -> Result<u64> {
        let value = self.read_register(&self.processor.pc_register()?.clone())?;
        Ok(value.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Chooses between physical and virtual addresses for later memory accesses, and returns whether the server
    /// accepted the choice. Only QEMU offers it.
    pub fn use_physical_addresses(&mut self, are_physical: bool) -> Result<bool> {
        self.request_ok(&format!("Qqemu.PhyMemMode:{}", u8::from(are_physical)))
    }

    /// Reads a range of memory, or returns `None` if any part of it cannot be read.
    pub fn read_memory(&mut self, address: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let mut content = Vec::new();
        while content.len() < length {
            let answer = self.request(&format!(
                "m{:x},{:x}",
                address + content.len() as u64,
                READ_CHUNK_SIZE.min(length - content.len())
            ))?;
            let Some(bytes) = from_hex(&answer).filter(|bytes| !bytes.is_empty()) else { return Ok(None) };
            content.extend(bytes);
        }
        Ok(Some(content))
    }

    /// Writes memory, and returns whether it then holds the bytes. The reply alone would not tell, as a write to flash
    /// can be accepted and have no effect.
    pub fn write_memory(&mut self, address: u64, bytes: &[u8]) -> Result<bool> {
        self.request(&format!("M{address:x},{:x}:{}", bytes.len(), to_hex(bytes)))?;
        Ok(self.read_memory(address, bytes.len())?.as_deref() == Some(bytes))
    }

    /// Asks the server to set (`Z`) or remove (`z`) a breakpoint, and returns whether it did.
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

    /// Sets a breakpoint. It prefers a hardware breakpoint, which changes no memory and works in flash.
    pub fn set_breakpoint(&mut self, address: u64) -> Result<()> {
        for kind in [HARDWARE_BREAKPOINT, SOFTWARE_BREAKPOINT] {
            if !self.breakpoints.contains_key(&address) && self.breakpoint_request('Z', kind, address)? {
                self.breakpoints.insert(address, kind);
            }
        }
        ensure!(self.breakpoints.contains_key(&address), "the debug server cannot set a breakpoint at {address:#x}");
        Ok(())
    }

    /// Removes a breakpoint if it is set. One that stayed would halt the run later, which would look like a crash.
    pub fn clear_breakpoint(&mut self, address: u64) -> Result<()> {
        if let Some(kind) = self.breakpoints.remove(&address) {
            let is_removed = self.breakpoint_request('z', kind, address)?;
            ensure!(is_removed, "the debug server cannot remove the breakpoint at {address:#x}");
        }
        Ok(())
    }

    /// Removes all breakpoints at the end of a session.
    pub fn clear_breakpoints(&mut self) -> Result<()> {
        for (address, kind) in std::mem::take(&mut self.breakpoints) {
            // A refusal is ignored, as a board that has reset itself may have lost its breakpoints already.
            self.breakpoint_request('z', kind, address)?;
        }
        Ok(())
    }

    fn resume_with(&mut self, request: &str) -> Result<()> {
        self.is_running = true;
        self.write(packets::frame(request).as_bytes())
    }

    pub fn resume(&mut self) -> Result<()> {
        self.resume_with("c")
    }

    /// Executes the one instruction at the breakpoint where the machine is halted, and leaves the breakpoint set.
    pub fn step_over(&mut self, address: u64) -> Result<MachineStopReason> {
        self.clear_breakpoint(address)?;
        self.resume_with("s")?;
        let stop = self.wait_for_stop()?;
        self.set_breakpoint(address)?;
        Ok(stop)
    }

    /// Waits up to `timeout` for a running machine to stop, and returns the reason if it does.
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

    /// Halts the machine, and returns why it stopped. It may have stopped for a reason of its own just before.
    pub fn halt(&mut self) -> Result<MachineStopReason> {
        if self.is_running {
            self.interrupt().and_then(|()| self.wait_for_stop())
        } else {
            Ok(MachineStopReason::Interrupted)
        }
    }

    /// Asks the machine to halt, without waiting for it. A machine that is halted already ignores the request.
    pub fn interrupt(&mut self) -> Result<()> {
        self.write(&[INTERRUPT_REQUEST])
    }
}

//! The disk server: the process that holds a node's disk. Its main thread serves the node agent, and each mount has a
//! thread that serves the kernel.

use super::busy_poll::FuseBusyPoller;
use super::device::{FuseDiskStateHandle, NodeDiskState};
use super::faults::DiskFaults;
use super::fuse::FuseRequestHandler;
use super::protocol::{DiskFaultCommand, DiskFaultRequirements, DiskServerMessage, DiskServerRequest};
use super::watch::DiskWatches;
use anyhow::{Context, Result};
use channel::JsonLinesChannel;
use disk::{FileOwner, PowerLossMemoryFileSystem, PowerLossOptions};
use linux::memory::proc_fd_path;
use rng::SeededRng;
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::SystemTime;

/// The state of the process that holds a node's disk and serves it through FUSE.
pub struct FuseDiskServer<'a> {
    channel: JsonLinesChannel,
    device: FuseDiskStateHandle,
    features: DiskFaultRequirements,
    owner: FileOwner,
    /// `/dev/fuse`, as it was opened outside the sandbox.
    fuse: &'a File,
    /// The FUSE connection that the node agent is about to mount.
    next_connection: Option<File>,
}

fn empty_volume(owner: FileOwner, features: DiskFaultRequirements) -> PowerLossMemoryFileSystem {
    PowerLossMemoryFileSystem::new(owner, features.loses_entries, SystemTime::now)
}

/// Tells the node agent why the server cannot go on, and shuts the socket down, which ends the server's main loop.
fn report_failure(socket: &UnixStream, reason: String) {
    // These fail only if the agent has ended, and its host with it.
    let _ = channel::send(socket, &DiskServerMessage::Failed(reason));
    let _ = socket.shutdown(Shutdown::Both);
}

impl<'a> FuseDiskServer<'a> {
    /// Makes a server for an empty disk of `capacity` bytes, which is to be mounted at `directory`. It sends the id of
    /// each watch that has matched on `watch_matches`.
    pub fn new(
        socket: UnixStream,
        watch_matches: UnixStream,
        features: DiskFaultRequirements,
        directory: &Path,
        owner: FileOwner,
        capacity: u64,
        fuse: &'a File,
    ) -> Self {
        let device = FuseDiskStateHandle::new(NodeDiskState {
            volume: empty_volume(owner, features),
            faults: DiskFaults::new(directory),
            watches: DiskWatches::new(directory, watch_matches),
            capacity,
            mount_generation: 0,
            fault_changes: 0,
        });
        Self { channel: JsonLinesChannel::new(socket), device, features, owner, fuse, next_connection: None }
    }

    /// Serves the node agent until the socket closes, and returns the server's exit status.
    pub fn run(mut self) -> i32 {
        let Err(error) = self.serve_requests() else { return 0 };
        report_failure(self.channel.socket(), format!("{error:#}"));
        1
    }

    fn serve_requests(&mut self) -> Result<()> {
        while let Some(request) = self.channel.receive()? {
            let result = match request {
                DiskServerRequest::Execute(command) => self.execute(command).map(DiskServerMessage::Executed),
                DiskServerRequest::CountOperations => {
                    Ok(DiskServerMessage::Counted(self.device.lock().watches.counts()))
                }
                DiskServerRequest::OpenFuse => self.open_fuse(),
                DiskServerRequest::ServeMount => self.serve_mount(),
            };
            self.channel.send(&result.unwrap_or_else(|error| DiskServerMessage::Refused(format!("{error:#}"))))?;
        }
        Ok(())
    }

    fn execute(&self, command: DiskFaultCommand) -> Result<String> {
        let state = &mut *self.device.lock();
        let was_holding = state.watches.is_holding();
        match command {
            DiskFaultCommand::Activate { firing, fault } => {
                state.fault_changes += 1;
                state.faults.activate(firing, fault, &state.volume)
            }
            DiskFaultCommand::Deactivate { firing } => {
                state.fault_changes += 1;
                self.device.wake();
                state.faults.deactivate(firing)
            }
            DiskFaultCommand::LosePower { tears, lost_names } => {
                state.mount_generation += 1;
                let torn_writes = tears.map(|seed| SeededRng::new(seed, 0));
                Ok(state.volume.lose_power(PowerLossOptions { torn_writes, lost_names }).to_string())
            }
            DiskFaultCommand::Format => {
                state.mount_generation += 1;
                state.volume = empty_volume(self.owner, self.features);
                Ok(String::new())
            }
            DiskFaultCommand::Watch { id, spec } => state.watches.add(id, spec).map(|()| String::new()),
            DiskFaultCommand::Unwatch { id } => {
                state.watches.remove(id);
                self.wake_if_hold_ends(was_holding, state);
                Ok(String::new())
            }
            DiskFaultCommand::AbortHeld => {
                state.watches.abort_held();
                self.wake_if_hold_ends(was_holding, state);
                Ok(String::new())
            }
            DiskFaultCommand::StartCounting => {
                state.watches.start_counting();
                Ok(String::new())
            }
        }
    }

    /// Wakes the mount only if a hold has ended, since waking would also cut a fault's delay short.
    fn wake_if_hold_ends(&self, was_holding: bool, state: &NodeDiskState) {
        if was_holding && !state.watches.is_holding() {
            self.device.wake();
        }
    }

    fn open_fuse(&mut self) -> Result<DiskServerMessage> {
        // A connection can be mounted only in the user namespace that opened it, so the device is opened again here.
        let connection = File::options().read(true).write(true).open(proc_fd_path(self.fuse))?;
        Ok(DiskServerMessage::FuseOpened(self.next_connection.insert(connection).as_raw_fd()))
    }

    fn serve_mount(&mut self) -> Result<DiskServerMessage> {
        let connection = self.next_connection.take().context("nothing is mounted")?.into();
        let mount = FuseRequestHandler::new(self.device.clone(), self.features, FuseBusyPoller::new(&connection)?);
        let session = fuser::Session::from_fd(mount, connection, fuser::SessionACL::All, Default::default())?;
        let socket = self.channel.socket().try_clone()?;
        std::thread::spawn(move || {
            // The session ends without an error when its mount is gone.
            if let Err(error) = session.run() {
                report_failure(&socket, format!("cannot answer the kernel: {error}"));
            }
        });
        Ok(DiskServerMessage::Serving)
    }
}

//! The first process of a host. It has one thread, and does in a child whatever could take a while.

use super::account::NodeAccount;
use super::clock::NodeClock;
use super::external::ExternalNode;
use super::jobs::ProcessLauncher;
use super::limits::{LimitedResource, NodeLimits};
use super::processes::NodeProcesses;
use super::protocol::{NodeAgentConfig, NodeAgentEvent, NodeAgentRequest, NodeAgentResponse};
use super::{HostResources, data_location, jobs, processes};
use crate::disk;
use crate::disk::{DiskFault, DiskFaultKind, FuseDisk};
use anyhow::{Context, Result, bail, ensure};
use linux::netlink::NetlinkSocket;
use linux::process;
use linux::process::Pid;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustc_hash::FxHashMap;
use sandbox::Sandbox;
use spec::layout;
use std::fs::File;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::Instant;
use std::{fs, io};

/// The index of `eth0`.
pub const ETH0_INDEX: u32 = 2;
/// A longer line of the log is cut in two.
const MAX_LINE_BYTES: usize = 8 << 10;
/// In milliseconds.
const REAPPLY_INTERVAL_MS: u16 = 20;

struct NodeAgent {
    socket: BufReader<UnixStream>,
    launcher: ProcessLauncher,
    disk: Option<FuseDisk>,
    log: PipeReader,
    /// The start of a line.
    partial_line: Vec<u8>,
    /// The node's processes, while there are any.
    members: Option<NodeProcesses>,
    /// If the node was there already.
    external: Option<ExternalNode>,
    /// Each with its request, and the files that have its output.
    jobs: FxHashMap<Pid, (u64, [File; 2])>,
}

fn receive(socket: &mut BufReader<UnixStream>) -> Result<(u64, NodeAgentRequest)> {
    let mut line = String::new();
    socket.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn send(mut socket: &UnixStream, event: &NodeAgentEvent) -> Result<()> {
    Ok(socket.write_all(format!("{}\n", serde_json::to_string(event)?).as_bytes())?)
}

fn reply(socket: &UnixStream, request: u64, response: Result<NodeAgentResponse>) -> Result<()> {
    send(socket, &NodeAgentEvent::Reply(request, response.map_err(|error| format!("{error:#}"))))
}

/// The whole life of a keeper. It ends only with the experiment, or if it has failed.
pub fn serve(socket: UnixStream, sandbox: &Sandbox, resources: &HostResources, is_privileged: bool) -> i32 {
    run_agent(socket, None, |config, log| {
        sandbox.new_tree(process::total_memory()? / 4)?.pivot_into(&config.name, &config.hosts_file)?;
        set_up_features(config, log, resources, is_privileged)
    })
}

/// The same for a node that is there already. This keeper has only a network of its own.
pub fn serve_external(socket: UnixStream, external: ExternalNode) -> i32 {
    let directory = external.directory.clone();
    run_agent(socket, Some(external), |config, log| {
        let account = NodeAccount::in_directory(directory, config, true)?;
        Ok((ProcessLauncher { account, log, limits: NodeLimits::new(None), clock: None }, None))
    })
}

fn run_agent(
    socket: UnixStream,
    external: Option<ExternalNode>,
    equip: impl FnOnce(NodeAgentConfig, PipeWriter) -> Result<(ProcessLauncher, Option<FuseDisk>)>,
) -> i32 {
    let live = || {
        let mut socket = BufReader::new(socket);
        let (number, NodeAgentRequest::SetUp(config)) = receive(&mut socket)? else { bail!("the host is not set up") };
        let (log, writer) = io::pipe()?;
        let (launcher, disk) = match configure_network(&config).and_then(|()| equip(*config, writer)) {
            Ok(equipped) => equipped,
            Err(error) => {
                return reply(socket.get_ref(), number, Err(error))
                    .and_then(|()| Ok(socket.read_to_end(&mut Vec::new()).map(drop)?));
            }
        };
        reply(socket.get_ref(), number, Ok(NodeAgentResponse::Text(String::new())))?;
        NodeAgent {
            socket,
            launcher,
            disk,
            log,
            partial_line: Vec::new(),
            members: None,
            external,
            jobs: FxHashMap::default(),
        }
        .event_loop()
    };
    i32::from(live().is_err())
}

fn configure_network(NodeAgentConfig { index, addresses, .. }: &NodeAgentConfig) -> Result<()> {
    // Away from the terminal and its Ctrl-C.
    nix::unistd::setsid()?;
    let setting = |name: &str, value: &str| fs::write(format!("/proc/sys/net/{name}"), value);
    // The kernel spins on this write while the network's lock is held, and many keepers would starve its holder.
    let turn = fs::File::open("/proc/self/exe").and_then(|program| program.lock().map(|()| program));
    // A kernel without IPv6 has no such file, and needs none.
    let _ = setting("ipv6/conf/eth0/disable_ipv6", "1");
    drop(turn);
    setting("ipv4/ip_unprivileged_port_start", "0")?;
    // The usual buffers would hold a stream to 12 Gbit/s on a link of 1 ms, and to 240 Mbit/s on one of 50.
    setting("ipv4/tcp_wmem", "4096 16384 16777216")?;
    setting("ipv4/tcp_rmem", "4096 131072 33554432")?;
    setting("ipv4/ping_group_range", &format!("{0} {0}", nix::unistd::getgid()))?;
    let netlink = NetlinkSocket::open()?;
    netlink.add_address(ETH0_INDEX, addresses[*index], layout::PREFIX_LENGTH)?;
    netlink.set_link_up(ETH0_INDEX)?;
    netlink.add_multicast_route(ETH0_INDEX)?;
    for (other, &address) in addresses.iter().enumerate().filter(|(other, _)| other != index) {
        netlink.add_neighbour(ETH0_INDEX, address, layout::mac_address(other))?;
    }
    netlink.sync_carrier(ETH0_INDEX)
}

fn set_up_features(
    config: NodeAgentConfig,
    log: PipeWriter,
    resources: &HostResources,
    is_privileged: bool,
) -> Result<(ProcessLauncher, Option<FuseDisk>)> {
    let features = config.features;
    let cgroup =
        resources.cgroup.as_ref().filter(|_| features.cgroup).map(|all| all.child(&config.name)).transpose()?;
    // Servers open /dev/stderr again, as whichever user they have become.
    fs::set_permissions(linux::memory::proc_fd_path(&log), fs::Permissions::from_mode(0o666))?;
    jobs::dev_null()?;
    let account = NodeAccount::new(config, is_privileged)?;
    let disk = features.disk.zip(resources.fuse.as_ref());
    let disk = disk
        .map(|(disk_features, fuse)| FuseDisk::new(disk_features, &account.directory, account.owner(), fuse))
        .transpose()?;
    let clock = features.clock.then(NodeClock::new).transpose()?;
    Ok((ProcessLauncher { account, log, limits: NodeLimits::new(cgroup), clock }, disk))
}

impl NodeAgent {
    fn disk(&mut self) -> Result<&mut FuseDisk> {
        self.disk.as_mut().context("it has no disk of its own, as the file has no such fault for it")
    }

    fn external(&mut self) -> Result<&mut ExternalNode> {
        self.external.as_mut().context("that is for a node which was there already")
    }

    fn event_loop(&mut self) -> Result<()> {
        process::block_sigchld()?;
        let (signals, mut renewed) = (SignalFd::new(&SigSet::from(Signal::SIGCHLD))?, Instant::now());
        loop {
            let renewal = self.launcher.limits.needs_reapply().then_some(REAPPLY_INTERVAL_MS);
            let timeout = self.external.as_ref().and_then(ExternalNode::poll_timeout).into_iter().chain(renewal).min();
            let [has_request, has_log, has_signal] = self.wait_for_events(&signals, timeout.into())?;
            if renewal.is_some() && renewed.elapsed().as_millis() >= REAPPLY_INTERVAL_MS.into() {
                renewed = Instant::now();
                // Lifting the limit takes the same steps, and reports a failure.
                let _ = self.launcher.limits.reapply(self.members.as_ref());
            }
            if has_log {
                self.forward_log()?;
            }
            if has_signal {
                signals.read_signal()?;
                self.reap(&signals)?;
            }
            self.poll_external_node()?;
            let mut more = has_request;
            while more {
                let (number, request) = receive(&mut self.socket)?;
                self.handle_request(number, request)
                    .transpose()
                    .map_or(Ok(()), |response| reply(self.socket.get_ref(), number, response))?;
                more = !self.socket.buffer().is_empty();
            }
        }
    }

    fn poll_external_node(&mut self) -> Result<()> {
        let Some(external) = &mut self.external else { return Ok(()) };
        let Some(event) = external.poll_event(&mut self.launcher.limits)? else { return Ok(()) };
        self.members = None;
        send(self.socket.get_ref(), &event)
    }

    fn wait_for_events(&self, signals: &SignalFd, timeout: PollTimeout) -> Result<[bool; 3]> {
        let own = [self.socket.get_ref().as_fd(), self.log.as_fd(), signals.as_fd()];
        let all = own.into_iter().chain(self.external.as_ref().and_then(ExternalNode::pidfd));
        let mut all: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut all, timeout) {
            Ok(_) | Err(nix::Error::EINTR) => Ok(std::array::from_fn(|index| all[index].any() == Some(true))),
            Err(error) => Err(error.into()),
        }
    }

    fn forward_log(&mut self) -> Result<()> {
        let mut bytes = [0; 64 << 10];
        let length = self.log.read(&mut bytes)?;
        self.partial_line.extend(&bytes[..length]);
        let whole = self.partial_line.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        self.send_log(if self.partial_line.len() - whole > MAX_LINE_BYTES { self.partial_line.len() } else { whole })
    }

    fn send_log(&mut self, length: usize) -> Result<()> {
        let text = String::from_utf8_lossy(self.partial_line.drain(..length).as_slice()).into_owned();
        if text.is_empty() { Ok(()) } else { send(self.socket.get_ref(), &NodeAgentEvent::Log(text)) }
    }

    fn reap(&mut self, signals: &SignalFd) -> Result<()> {
        while let Some((pid, status)) = process::reap(false) {
            // Its last words come before the news of its end.
            if self.wait_for_events(signals, PollTimeout::ZERO)?[1] {
                self.forward_log()?;
            }
            if self
                .members
                .take_if(|members| matches!(members, NodeProcesses::DescendantsOf(subreaper) if *subreaper == pid))
                .is_some()
            {
                self.send_log(self.partial_line.len())?;
                send(self.socket.get_ref(), &NodeAgentEvent::Exited(jobs::shell_status(status)))?;
            } else if let Some((request, outputs)) = self.jobs.remove(&pid) {
                reply(self.socket.get_ref(), request, jobs::job_result(status, outputs).map(NodeAgentResponse::Text))?;
            }
        }
        Ok(())
    }

    /// `None` if the answer comes later.
    fn handle_request(&mut self, number: u64, request: NodeAgentRequest) -> Result<Option<NodeAgentResponse>> {
        let mut text = String::new();
        if let Some(external) = &mut self.external {
            external.journal_request(&request)?;
        }
        match request {
            NodeAgentRequest::SetUp(_) => bail!("the host is set up already"),
            NodeAgentRequest::Start(command) => {
                ensure!(self.members.is_none(), "it is running already");
                if let Some(external) = &mut self.external {
                    self.members = external.attach(&mut self.launcher)?;
                    return Ok(Some(NodeAgentResponse::Addresses(external.addresses())));
                }
                if self.disk.is_some() {
                    File::create(data_location::START_MARKER)?.set_modified(std::time::SystemTime::now())?;
                }
                self.members = Some(NodeProcesses::DescendantsOf(self.launcher.start_node(&command)?));
            }
            NodeAgentRequest::Signal(signal) => {
                let members = self.members.as_ref().context("it is not running")?;
                let count = match &mut self.external {
                    Some(external) => external.signal(signal),
                    None => processes::signal_all(members, signal),
                };
                text = count?.to_string()
            }
            NodeAgentRequest::KeepDown => self.external()?.keep_down(),
            NodeAgentRequest::UpdateRoutes(addresses) => self.external()?.update_routes(&addresses)?,
            NodeAgentRequest::JournalUndoCommand(firing, command) => {
                let variables = self.launcher.account.variables.clone();
                self.external()?.journal_undo_command(firing, command, variables)?
            }
            NodeAgentRequest::Wipe if self.disk.is_some() => text = self.disk()?.execute(disk::DiskCommand::Format)?,
            NodeAgentRequest::Wipe => self.launcher.account.wipe()?,
            NodeAgentRequest::Limit(firing, LimitedResource::Transfer, rate) => {
                let begin =
                    |rate| disk::DiskCommand::Begin(firing, DiskFault::for_all_files(DiskFaultKind::Throttled(rate)));
                text = self.disk()?.execute(rate.map_or(disk::DiskCommand::End(firing), begin))?
            }
            NodeAgentRequest::Limit(firing, resource, value) => {
                text = self.launcher.limits.update(firing, resource, value, self.members.as_ref())?;
                self.external.iter().try_for_each(|external| external.restore_unused_limits(&self.launcher.limits))?;
                self.launcher.limits.restore_raised_limits()
            }
            NodeAgentRequest::Clock(firing, change) => {
                let clock = self.launcher.clock.as_mut();
                text = clock
                    .context("it has no clock of its own, as the file has no such fault for it")?
                    .apply_change(firing, change)?
            }
            NodeAgentRequest::Disk(order) => text = self.disk()?.execute(order)?,
            NodeAgentRequest::SetDevicePresent(device, true) => {
                nix::mount::umount2(&*device, nix::mount::MntFlags::MNT_DETACH)?
            }
            NodeAgentRequest::SetDevicePresent(device, false) => {
                sandbox::unplug_device(device.as_ref())?;
                text =
                    format!("opening {device} gives: {}", File::open(&device).err().context("it can still be opened")?)
            }
            NodeAgentRequest::MeasureUsage => {
                let networked = self.external.as_ref().and_then(ExternalNode::network_owner);
                return Ok(Some(NodeAgentResponse::Usage(processes::usage(self.members.as_ref(), networked)?)));
            }
            NodeAgentRequest::Run(job) => {
                let (pid, outputs) = self.launcher.start_job(&job, self.members.as_ref(), self.external.as_ref())?;
                self.external.iter_mut().for_each(|external| external.track_job(&job, pid));
                self.jobs.insert(pid, (number, outputs));
                return Ok(None);
            }
            NodeAgentRequest::SignalJob { request, signal } => {
                for (pid, _) in self.jobs.iter().filter(|(_, (own, _))| *own == request) {
                    // It may not have made its group yet, or have just ended.
                    let _ = [-pid.as_raw(), pid.as_raw()].map(|whom| process::send_signal(Pid::from_raw(whom), signal));
                }
            }
        }
        Ok(Some(NodeAgentResponse::Text(text)))
    }
}

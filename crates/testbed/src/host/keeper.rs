//! The first process of a host. It has one thread, and does in a child whatever could take a while.

use super::account::Account;
use super::clock::Clock;
use super::existing::Ward;
use super::jobs::{self, Starter};
use super::limits::{Limits, Resource};
use super::processes::Members;
use super::protocol::{Answer, Event, Identity, Request};
use super::{Means, processes, whereabouts};
use crate::disk::{self, Disk, DiskFault, Trouble};
use crate::layout;
use anyhow::{Context, Result, bail, ensure};
use linux::netlink::Netlink;
use linux::process::{self, Pid};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustc_hash::FxHashMap;
use sandbox::Sandbox;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::Instant;

/// The index of `eth0`.
pub const INTERFACE: u32 = 2;
/// A longer line of the log is cut in two.
const LONGEST_LINE: usize = 8 << 10;
/// In milliseconds.
const RENEW_EVERY: u16 = 20;

struct Keeper {
    socket: BufReader<UnixStream>,
    starter: Starter,
    disk: Option<Disk>,
    log: PipeReader,
    /// The start of a line.
    unfinished: Vec<u8>,
    /// The node's processes, while there are any.
    members: Option<Members>,
    /// If the node was there already.
    ward: Option<Ward>,
    /// Each with its request, and the files that have its output.
    jobs: FxHashMap<Pid, (u64, [File; 2])>,
}

fn receive(socket: &mut BufReader<UnixStream>) -> Result<(u64, Request)> {
    let mut line = String::new();
    socket.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn send(mut socket: &UnixStream, event: &Event) -> Result<()> {
    Ok(socket.write_all(format!("{}\n", serde_json::to_string(event)?).as_bytes())?)
}

fn reply(socket: &UnixStream, request: u64, answer: Result<Answer>) -> Result<()> {
    send(socket, &Event::Reply(request, answer.map_err(|error| format!("{error:#}"))))
}

/// The whole life of a keeper. It ends only with the experiment, or if it has failed.
pub fn serve(socket: UnixStream, sandbox: &Sandbox, means: &Means, is_privileged: bool) -> i32 {
    keep(socket, None, |identity, log| {
        sandbox.tree(process::total_memory()? / 4)?.become_machine(&identity.name, &identity.hosts_file)?;
        equip(identity, log, means, is_privileged)
    })
}

/// The same for a node that is there already. This keeper has only a network of its own.
pub fn serve_existing(socket: UnixStream, ward: Ward) -> i32 {
    let directory = ward.directory.clone();
    keep(socket, Some(ward), |identity, log| {
        let account = Account::in_directory(directory, identity, true)?;
        Ok((Starter { account, log, limits: Limits::new(None), clock: None }, None))
    })
}

fn keep(
    socket: UnixStream,
    ward: Option<Ward>,
    equip: impl FnOnce(Identity, PipeWriter) -> Result<(Starter, Option<Disk>)>,
) -> i32 {
    let live = || {
        let mut socket = BufReader::new(socket);
        let (number, Request::SetUp(identity)) = receive(&mut socket)? else { bail!("the host is not set up") };
        let (log, writer) = io::pipe()?;
        let (starter, disk) = match set_up(&identity).and_then(|()| equip(*identity, writer)) {
            Ok(equipped) => equipped,
            Err(error) => {
                return reply(socket.get_ref(), number, Err(error))
                    .and_then(|()| Ok(socket.read_to_end(&mut Vec::new()).map(drop)?));
            }
        };
        reply(socket.get_ref(), number, Ok(Answer::Text(String::new())))?;
        Keeper { socket, starter, disk, log, unfinished: Vec::new(), members: None, ward, jobs: FxHashMap::default() }
            .answer_all()
    };
    i32::from(live().is_err())
}

fn set_up(Identity { index, addresses, .. }: &Identity) -> Result<()> {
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
    let netlink = Netlink::open()?;
    netlink.add_address(INTERFACE, addresses[*index], layout::PREFIX_LENGTH)?;
    netlink.raise(INTERFACE)?;
    netlink.add_multicast_route(INTERFACE)?;
    for (other, &address) in addresses.iter().enumerate().filter(|(other, _)| other != index) {
        netlink.add_neighbour(INTERFACE, address, layout::hardware_address(other))?;
    }
    netlink.settle(INTERFACE)
}

fn equip(identity: Identity, log: PipeWriter, means: &Means, is_privileged: bool) -> Result<(Starter, Option<Disk>)> {
    let equipment = identity.equipment;
    let cgroup = means.cgroup.as_ref().filter(|_| equipment.cgroup).map(|all| all.child(&identity.name)).transpose()?;
    // Servers open /dev/stderr again, as whichever user they have become.
    fs::set_permissions(linux::memory::path_of(&log), fs::Permissions::from_mode(0o666))?;
    jobs::empty_input()?;
    let account = Account::new(identity, is_privileged)?;
    let disk = equipment.disk.zip(means.fuse.as_ref());
    let disk = disk.map(|(build, fuse)| Disk::new(build, &account.directory, account.owner(), fuse)).transpose()?;
    let clock = equipment.clock.then(Clock::new).transpose()?;
    Ok((Starter { account, log, limits: Limits::new(cgroup), clock }, disk))
}

impl Keeper {
    fn disk(&mut self) -> Result<&mut Disk> {
        self.disk.as_mut().context("it has no disk of its own, as the file has no such fault for it")
    }

    fn ward(&mut self) -> Result<&mut Ward> {
        self.ward.as_mut().context("that is for a node which was there already")
    }

    fn answer_all(&mut self) -> Result<()> {
        process::hold_child_signals()?;
        let (signals, mut renewed) = (SignalFd::new(&SigSet::from(Signal::SIGCHLD))?, Instant::now());
        loop {
            let renewal = self.starter.limits.needs_renewal().then_some(RENEW_EVERY);
            let patience = self.ward.as_ref().and_then(Ward::patience).into_iter().chain(renewal).min();
            let [has_request, has_log, has_signal] = self.ready(&signals, patience.into())?;
            if renewal.is_some() && renewed.elapsed().as_millis() >= RENEW_EVERY.into() {
                renewed = Instant::now();
                // Lifting the limit takes the same steps, and reports a failure.
                let _ = self.starter.limits.renew(self.members.as_ref());
            }
            if has_log {
                self.pass_on_log()?;
            }
            if has_signal {
                signals.read_signal()?;
                self.reap(&signals)?;
            }
            self.look_after_ward()?;
            let mut more = has_request;
            while more {
                let (number, request) = receive(&mut self.socket)?;
                self.carry_out(number, request)
                    .transpose()
                    .map_or(Ok(()), |answer| reply(self.socket.get_ref(), number, answer))?;
                more = !self.socket.buffer().is_empty();
            }
        }
    }

    fn look_after_ward(&mut self) -> Result<()> {
        let Some(ward) = &mut self.ward else { return Ok(()) };
        let Some(event) = ward.news(&mut self.starter.limits)? else { return Ok(()) };
        self.members = None;
        send(self.socket.get_ref(), &event)
    }

    fn ready(&self, signals: &SignalFd, patience: PollTimeout) -> Result<[bool; 3]> {
        let own = [self.socket.get_ref().as_fd(), self.log.as_fd(), signals.as_fd()];
        let all = own.into_iter().chain(self.ward.as_ref().and_then(Ward::alarm));
        let mut all: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut all, patience) {
            Ok(_) | Err(nix::Error::EINTR) => Ok(std::array::from_fn(|index| all[index].any() == Some(true))),
            Err(error) => Err(error.into()),
        }
    }

    fn pass_on_log(&mut self) -> Result<()> {
        let mut bytes = [0; 64 << 10];
        let length = self.log.read(&mut bytes)?;
        self.unfinished.extend(&bytes[..length]);
        let whole = self.unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        self.send_log(if self.unfinished.len() - whole > LONGEST_LINE { self.unfinished.len() } else { whole })
    }

    fn send_log(&mut self, length: usize) -> Result<()> {
        let text = String::from_utf8_lossy(self.unfinished.drain(..length).as_slice()).into_owned();
        if text.is_empty() { Ok(()) } else { send(self.socket.get_ref(), &Event::Log(text)) }
    }

    fn reap(&mut self, signals: &SignalFd) -> Result<()> {
        while let Some((pid, status)) = process::reap(false) {
            // Its last words come before the news of its end.
            if self.ready(signals, PollTimeout::ZERO)?[1] {
                self.pass_on_log()?;
            }
            if self.members.take_if(|members| matches!(members, Members::Below(holder) if *holder == pid)).is_some() {
                self.send_log(self.unfinished.len())?;
                send(self.socket.get_ref(), &Event::Exited(jobs::shell_status(status)))?;
            } else if let Some((request, outputs)) = self.jobs.remove(&pid) {
                reply(self.socket.get_ref(), request, jobs::result(status, outputs).map(Answer::Text))?;
            }
        }
        Ok(())
    }

    /// `None` if the answer comes later.
    fn carry_out(&mut self, number: u64, request: Request) -> Result<Option<Answer>> {
        let mut text = String::new();
        if let Some(ward) = &mut self.ward {
            ward.prepare_for(&request)?;
        }
        match request {
            Request::SetUp(_) => bail!("the host is set up already"),
            Request::Start(command) => {
                ensure!(self.members.is_none(), "it is running already");
                if let Some(ward) = &mut self.ward {
                    self.members = ward.take_over(&mut self.starter)?;
                    return Ok(Some(Answer::Addresses(ward.addresses())));
                }
                if self.disk.is_some() {
                    File::create(whereabouts::STARTED)?.set_modified(std::time::SystemTime::now())?;
                }
                self.members = Some(Members::Below(self.starter.start_node(&command)?));
            }
            Request::Signal(signal) => {
                let members = self.members.as_ref().context("it is not running")?;
                let count = match &mut self.ward {
                    Some(ward) => ward.signal(signal),
                    None => processes::signal_all(members, signal),
                };
                text = count?.to_string()
            }
            Request::KeepDown => self.ward()?.keep_down(),
            Request::Route(addresses) => self.ward()?.route(&addresses)?,
            Request::Pledge(firing, command) => {
                let variables = self.starter.account.variables.clone();
                self.ward()?.pledge(firing, command, variables)?
            }
            Request::Wipe if self.disk.is_some() => text = self.disk()?.carry_out(disk::Order::Format)?,
            Request::Wipe => self.starter.account.wipe()?,
            Request::Limit(firing, Resource::Transfer, rate) => {
                let begin = |rate| disk::Order::Begin(firing, DiskFault::everywhere(Trouble::Throttled(rate)));
                text = self.disk()?.carry_out(rate.map_or(disk::Order::End(firing), begin))?
            }
            Request::Limit(firing, resource, value) => {
                text = self.starter.limits.change(firing, resource, value, self.members.as_ref())?;
                self.ward.iter().try_for_each(|ward| ward.give_back(&self.starter.limits))?;
                self.starter.limits.repeat_raises()
            }
            Request::Clock(firing, change) => {
                let clock = self.starter.clock.as_mut();
                text = clock
                    .context("it has no clock of its own, as the file has no such fault for it")?
                    .change(firing, change)?
            }
            Request::Disk(order) => text = self.disk()?.carry_out(order)?,
            Request::Device(device, true) => nix::mount::umount2(&*device, nix::mount::MntFlags::MNT_DETACH)?,
            Request::Device(device, false) => {
                sandbox::unplug(device.as_ref())?;
                text =
                    format!("opening {device} gives: {}", File::open(&device).err().context("it can still be opened")?)
            }
            Request::Measure => {
                let networked = self.ward.as_ref().and_then(Ward::owner_of_network);
                return Ok(Some(Answer::Usage(processes::usage(self.members.as_ref(), networked)?)));
            }
            Request::Run(job) => {
                let (pid, outputs) = self.starter.start_job(&job, self.members.as_ref(), self.ward.as_ref())?;
                self.ward.iter_mut().for_each(|ward| ward.note_job(&job, pid));
                self.jobs.insert(pid, (number, outputs));
                return Ok(None);
            }
            Request::End { request, signal } => {
                for (pid, _) in self.jobs.iter().filter(|(_, (own, _))| *own == request) {
                    // It may not have made its group yet, or have just ended.
                    let _ = [-pid.as_raw(), pid.as_raw()].map(|whom| process::send_signal(Pid::from_raw(whom), signal));
                }
            }
        }
        Ok(Some(Answer::Text(text)))
    }
}

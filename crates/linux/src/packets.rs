//! A packet socket, which receives every Ethernet frame that arrives in its network namespace and can send frames out.
//!
//! A frame begins with a `virtio_net_hdr`, which lets it be as large as 64 KiB and leave its checksum to the receiver.
//! Frames arrive through a mapped ring, since an ordinary user's socket buffer may hold only a few of that size.

use crate::check_errno;
use anyhow::{Context, Result};
use libc::*;
use memmap2::{MmapOptions, MmapRaw};
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{io, mem, slice};

/// The size of the `virtio_net_hdr` that comes before each frame's Ethernet header.
pub const VNET_HEADER_LEN: usize = 10;
const SLOT_SIZE: usize = 68 << 10;
const BLOCK_SIZE: usize = 1 << 20;
const SLOTS_PER_BLOCK: usize = BLOCK_SIZE / SLOT_SIZE;
const BLOCK_COUNT: usize = 68;

/// An `AF_PACKET` socket with a receive ring, which sees the frames that arrive on all interfaces of its namespace.
pub struct PacketSocket {
    socket: OwnedFd,
    ring: MmapRaw,
    next_slot: usize,
}

fn set_option<T>(socket: &OwnedFd, option: c_int, value: T) -> io::Result<()> {
    let (pointer, size) = ((&raw const value).cast(), size_of::<T>() as socklen_t);
    // SAFETY: the kernel only reads `size` bytes of `value`, which outlives the call.
    check_errno(unsafe { setsockopt(socket.as_raw_fd(), SOL_PACKET, option, pointer, size) }).map(drop)
}

impl PacketSocket {
    pub fn open() -> Result<Self> {
        let open = || {
            let protocol = c_int::from((ETH_P_ALL as u16).to_be());
            // SAFETY: the call takes no pointer, and returns a new descriptor that nothing else owns.
            let socket = unsafe {
                OwnedFd::from_raw_fd(check_errno(socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, protocol))? as c_int)
            };
            set_option(&socket, PACKET_VNET_HDR, 1)?;
            set_option(&socket, PACKET_IGNORE_OUTGOING, 1)?;
            set_option(&socket, PACKET_VERSION, tpacket_versions::TPACKET_V2 as c_int)?;
            set_option(
                &socket,
                PACKET_RX_RING,
                [BLOCK_SIZE, BLOCK_COUNT, SLOT_SIZE, BLOCK_COUNT * SLOTS_PER_BLOCK].map(|size| size as u32),
            )?;
            Ok::<_, io::Error>(Self {
                ring: MmapOptions::new().len(BLOCK_SIZE * BLOCK_COUNT).map_raw(&socket)?,
                socket,
                next_slot: 0,
            })
        };
        open().context("cannot open a packet socket; try: sudo modprobe af_packet")
    }

    /// Passes the next frame, if there is one, to `take`, with the index of the interface that it arrived on.
    pub fn receive<T>(&mut self, take: impl FnOnce(u32, &[u8]) -> T) -> Option<T> {
        let offset = self.next_slot / SLOTS_PER_BLOCK * BLOCK_SIZE + self.next_slot % SLOTS_PER_BLOCK * SLOT_SIZE;
        // SAFETY: the slot is inside the ring and aligned, and both sides use its first word only atomically.
        let (slot, status) = unsafe {
            let slot = self.ring.as_mut_ptr().add(offset);
            (slot, AtomicU32::from_ptr(slot.cast()))
        };
        if status.load(Ordering::Acquire) & TP_STATUS_USER == 0 {
            return None;
        }
        // SAFETY: the kernel leaves a slot alone until its status is set back. It holds a header, then an address,
        // and the frame where that header says.
        let (interface, frame) = unsafe {
            let header = slot.cast::<tpacket2_hdr>().read();
            let address =
                slot.add(size_of::<tpacket2_hdr>().next_multiple_of(TPACKET_ALIGNMENT)).cast::<sockaddr_ll>().read();
            let start = slot.add(usize::from(header.tp_mac) - VNET_HEADER_LEN);
            (address.sll_ifindex as u32, slice::from_raw_parts(start, VNET_HEADER_LEN + header.tp_snaplen as usize))
        };
        let taken = take(interface, frame);
        status.store(TP_STATUS_KERNEL, Ordering::Release);
        self.next_slot = (self.next_slot + 1) % (BLOCK_COUNT * SLOTS_PER_BLOCK);
        Some(taken)
    }

    /// Waits until a frame has arrived, or for `timeout` at most.
    pub fn wait(&self, timeout: Duration) {
        // Whatever ends the wait, the caller looks again.
        let _ = ppoll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None);
    }

    pub fn sender(&self) -> io::Result<PacketSender> {
        self.socket.try_clone().map(PacketSender)
    }

    /// Returns how many frames were dropped because the ring was full, since the previous call.
    pub fn take_drop_count(&self) -> io::Result<u32> {
        let (mut counts, mut size) = ([0u32; 2], 8);
        // SAFETY: `counts` has the layout and the given size of `tpacket_stats`.
        check_errno(unsafe {
            getsockopt(self.socket.as_raw_fd(), SOL_PACKET, PACKET_STATISTICS, (&raw mut counts).cast(), &mut size)
        })?;
        Ok(counts[1])
    }
}

/// Sends Ethernet frames through a [`PacketSocket`], from any thread.
pub struct PacketSender(OwnedFd);

impl PacketSender {
    pub fn send(&self, interface: u32, frame: &[u8]) -> io::Result<()> {
        // SAFETY: all zeros are a valid `sockaddr_ll`.
        let mut address: sockaddr_ll = unsafe { mem::zeroed() };
        address.sll_family = AF_PACKET as u16;
        address.sll_ifindex = interface as c_int;
        let (to, size) = ((&raw const address).cast(), size_of::<sockaddr_ll>() as socklen_t);
        // SAFETY: the kernel only reads the frame and the address, with the sizes that they have.
        check_errno(unsafe { sendto(self.0.as_raw_fd(), frame.as_ptr().cast(), frame.len(), 0, to, size) } as i64)
            .map(drop)
    }
}

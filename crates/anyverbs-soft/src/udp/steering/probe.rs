//! Finding our socket's index, by sending ourselves datagrams that name one each.
//!
//! The program steers a probe to the index that it names. One that names no socket goes anywhere,
//! but is above every real index, and an index never rises. So the index in any probe that we
//! receive is an upper bound, and the lowest of a sweep is the index.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::os;

/// A probe's first word. No packet has its opcode.
pub(super) const MAGIC: u32 = u32::from_be_bytes(*b"\xffany");
/// Where a probe names its index.
pub(super) const INDEX: u32 = std::mem::offset_of!(Probe, index) as u32;

const NOTHING: u32 = u32::MAX;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Probe {
    magic: U32,
    index: U32,
    /// Only the first datagram of a batch is steered, so another sender's could name any index.
    secret: U64,
}

fn parse(datagram: &[u8]) -> Option<Probe> {
    Probe::read_from_bytes(datagram).ok().filter(|probe| probe.magic == MAGIC)
}

pub(super) fn is_probe(datagram: &[u8]) -> bool {
    parse(datagram).is_some()
}

/// The UDP socket, and the lowest index that it has received.
pub(super) struct Prober {
    socket: OwnedFd,
    local: SocketAddr,
    secret: u64,
    lowest: AtomicU32,
}

impl Prober {
    pub(super) fn new(socket: OwnedFd, local: SocketAddr) -> Self {
        Self { socket, local, secret: os::random(), lowest: NOTHING.into() }
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) fn bind(&self) -> Result<(), Errno> {
        net::bind(&self.socket, &self.local)
    }

    /// Tries every index below `end`. The program must be attached.
    pub(super) fn sweep(&self, end: u32) {
        for index in 0..end {
            let probe =
                Probe { magic: MAGIC.into(), index: index.into(), secret: self.secret.into() };
            // A probe that cannot be sent is as good as lost, and sweeps are repeated.
            let _ = net::sendto(&self.socket, probe.as_bytes(), SendFlags::DONTWAIT, &self.local);
        }
    }

    /// Returns whether `datagram` lowers the bound.
    pub(super) fn on_datagram(&self, datagram: &[u8]) -> bool {
        parse(datagram).filter(|probe| probe.secret == self.secret).is_some_and(|probe| {
            self.lowest.fetch_min(probe.index.get(), Ordering::Relaxed) > probe.index.get()
        })
    }

    /// Reads the socket, while nobody else does and no queue pair can miss a packet.
    pub(super) fn read_probes(&self) {
        let mut datagram = [0; size_of::<Probe>() + 1];
        // A flood must not keep us here.
        for _ in 0..4096 {
            let Ok((len, _)) = net::recv(&self.socket, &mut datagram, RecvFlags::DONTWAIT) else {
                return;
            };
            self.on_datagram(&datagram[..len]);
        }
    }

    /// Our index is at most this. No probe arrives while the loopback interface is down.
    pub(super) fn bound(&self) -> Option<u32> {
        Some(self.lowest.load(Ordering::Relaxed)).filter(|&lowest| lowest != NOTHING)
    }
}

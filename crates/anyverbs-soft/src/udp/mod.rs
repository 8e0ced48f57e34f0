//! UDP sockets: one for each address in use, shared by all of a process's QPs.

mod batch;
mod injector;
mod parser;
mod pcap;
mod rng;
mod socket;
mod steering;

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock, Weak};

pub(crate) use batch::{Path, TxBatch, TxFaults};
pub(crate) use injector::FaultInjector;
pub(crate) use parser::{Packets, Parser};
pub(crate) use pcap::Trace;
pub(crate) use rng::Rng;
pub(crate) use socket::{UdpSocket, socket_address};

use crate::os::unpoisoned;

/// The QP and the Q_Key of management datagrams (MADs).
const MAD_QP_NUM: u32 = 1;
const MAD_QKEY: u32 = 0x8001_0000;

type Handler = Box<dyn Fn(&Arc<UdpSocket>) + Send + Sync>;
type MadHandler = Box<dyn Fn(&Arc<UdpSocket>, Ipv6Addr, &[u8]) + Send + Sync>;

/// A process's sockets, and the handlers that higher layers set once.
#[derive(Default)]
pub(crate) struct Sockets {
    open: Mutex<Vec<Weak<UdpSocket>>>,
    /// Runs on the service thread when a socket is readable.
    pub(crate) on_readable: OnceLock<Handler>,
    /// Takes each MAD, with the socket and the GID that it came from.
    pub(crate) on_mad: OnceLock<MadHandler>,
    /// How many packets were truncated, corrupt, stale or unexpected.
    pub(crate) dropped: AtomicU64,
}

impl Sockets {
    pub(crate) fn all(&self) -> Vec<Arc<UdpSocket>> {
        unpoisoned(self.open.lock()).iter().filter_map(Weak::upgrade).collect()
    }
}

pub(crate) fn gid(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

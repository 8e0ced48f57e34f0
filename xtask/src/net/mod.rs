//! Networks that this task makes for itself, from which no packet can reach a real one.

mod host;
mod rails;
pub(crate) mod remote;
mod route;
mod router;
mod tap;
mod veth;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub(crate) use host::Host;
pub(crate) use rails::Rails;
pub(crate) use route::{ListenPort, Machine, Pair, Route, next_port};
pub(crate) use router::{Impairment, Router};
pub(crate) use tap::{GUEST_END, HOST_END, Tap};
pub(crate) use veth::Veth;

/// The name of each end of a link.
pub(crate) const NETDEV: &str = "wire0";
pub(crate) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const ROCE_PORT: u16 = 4791;
/// Only root has all these folders on its path.
const ADMIN_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    /// The address of one end of a link, from the ranges that are kept for documentation.
    pub(crate) fn address(self, end: usize) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(192, 0, 2, end as u8 + 1).into(),
            Self::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, end as u16 + 1).into(),
        }
    }
}

/// The error for what the machine cannot do, which is no fault of ours.
#[derive(Clone, Debug)]
pub(crate) struct Lack(pub(crate) String);

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "needs {}", self.0)
    }
}

impl std::error::Error for Lack {}

impl Lack {
    /// With the first thing that a program said as it failed.
    fn of(what: &str, output: &str) -> Self {
        Self(format!("{what} ({})", output.trim().lines().next().unwrap_or("no message").trim()))
    }
}

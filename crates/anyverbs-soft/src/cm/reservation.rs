//! Owning a port without a daemon, by binding abstract sockets that are named after it.
//!
//! A bound id holds datagram sockets, which others can test without disturbing it. A listener also
//! takes MADs under the same names, as each type of socket has names of its own.

use std::fmt::Display;
use std::net::IpAddr;

use anyverbs_proto::cm::Service;
use rustix::io::Errno;
use rustix::net::{self, SocketType};

use super::source_ports;
use crate::host::handshake::close_on_fork_socket;
use crate::host::names::{self, Names};
use crate::nic::GidTable;
use crate::os::CloseOnFork;

fn name(service: Service, host: impl Display) -> String {
    format!("cm/{:x}/{}/{host}", service.space, service.port)
}

fn wildcard(service: Service, is_ipv4: bool) -> String {
    name(service, if is_ipv4 { "0.0.0.0" } else { "::" })
}

/// The names under which a listener may serve `ip`, the more specific first.
pub(super) fn serving(service: Service, ip: IpAddr) -> Vec<String> {
    let ip = ip.to_canonical();
    vec![name(service, ip), wildcard(service, ip.is_ipv4())]
}

/// Whether an id of this user is bound to the service at `ip`.
pub(super) fn is_served(service: Service, ip: IpAddr) -> bool {
    is_any_taken(&serving(service, ip)) != Ok(false)
}

fn is_any_taken(wanted: &[String]) -> Result<bool, Errno> {
    let probe = close_on_fork_socket(SocketType::DGRAM)?;
    let is_any_among = |names: Names| {
        let mut found = wanted.iter().filter_map(|name| names.find(&names::own(name)).ok());
        found.any(|to| net::connect(&*probe, &to).is_ok())
    };
    // Whose it is matters only if there is one.
    Ok(is_any_among(Names::current(SocketType::DGRAM)?)
        && is_any_among(Names::checked(SocketType::DGRAM)?))
}

/// The addresses and the port that an id asks for.
#[derive(Clone, Copy)]
pub(super) struct PortRequest {
    pub(super) service: Service,
    pub(super) ip: IpAddr,
    /// Whether IPv6's wildcard leaves IPv4 alone.
    pub(super) is_family_only: bool,
}

impl PortRequest {
    pub(super) fn covers(&self, ip: IpAddr) -> bool {
        let (own, ip) = (self.ip.to_canonical(), ip.to_canonical());
        let is_dual = own.is_ipv6() && !self.is_family_only;
        own == ip || (own.is_unspecified() && (is_dual || own.is_ipv4() == ip.is_ipv4()))
    }

    pub(super) fn names(&self) -> Vec<String> {
        let mut names = vec![name(self.service, self.ip.to_canonical())];
        if self.ip == IpAddr::from([0; 16]) && !self.is_family_only {
            names.push(wildcard(self.service, true));
        }
        names
    }

    /// The names of the ids that it would overlap, other than by having the same address.
    fn overlaps(&self, gids: &GidTable) -> Vec<String> {
        let ip = self.ip.to_canonical();
        if !ip.is_unspecified() {
            return vec![wildcard(self.service, ip.is_ipv4())];
        }
        let own = gids.addresses().iter().map(|gid| gid.address.to_canonical());
        own.filter(|&ip| self.covers(ip)).map(|ip| name(self.service, ip)).collect()
    }

    /// Whether a bound id is in its way.
    pub(super) fn is_bound(&self, gids: &GidTable) -> Result<bool, Errno> {
        is_any_taken(&[self.names(), self.overlaps(gids)].concat())
    }

    /// Takes the port for as long as the sockets are open. As in the kernel, a clash fails with
    /// `ADDRNOTAVAIL` if either address is the wildcard, and otherwise with `ADDRINUSE`.
    pub(super) fn reserve(&self, gids: &GidTable) -> Result<Vec<CloseOnFork>, Errno> {
        let is_wildcard = self.ip.to_canonical().is_unspecified();
        let clash = if is_wildcard { Errno::ADDRNOTAVAIL } else { Errno::ADDRINUSE };
        let bind = |name| names::bind(SocketType::DGRAM, close_on_fork_socket, name);
        let reservation = self.names().into_iter().map(bind).collect::<Result<_, _>>();
        let reservation =
            reservation.map_err(|it| if it == Errno::ADDRINUSE { clash } else { it })?;
        // Conflicts are checked after binding, so that two processes cannot both win a race.
        if is_any_taken(&self.overlaps(gids))? {
            Err(Errno::ADDRNOTAVAIL)
        } else if source_ports::is_taken(self.service)? {
            Err(clash)
        } else {
            Ok(reservation)
        }
    }
}

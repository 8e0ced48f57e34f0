//! The two ways that a message travels: to a process of this user, or by UDP.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddrV6};
use std::sync::{Arc, Weak};

use anyverbs_proto::cm::Mad;
use rustix::io::Errno;

use super::address::device_with;
use super::local;
use super::reservation::PortRequest;
use crate::error::Result;
use crate::host::Reserve;
use crate::nic::Nic;
use crate::udp::{UdpSocket, gid};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Route {
    /// The message itself says which process it is for.
    Local,
    /// From a GID of ours and its UDP port, to a peer's GID.
    Udp { local: SocketAddrV6, remote: Ipv6Addr },
}

impl Route {
    /// Whether the peer is a process of this user on this host. One that shares our address and
    /// UDP port is.
    pub(super) fn is_near(self) -> bool {
        !matches!(self, Self::Udp { local, remote } if *local.ip() != remote)
    }
}

fn name_of(port: &UdpSocket) -> SocketAddrV6 {
    SocketAddrV6::new(port.gid(), port.local.port(), 0, 0)
}

/// Takes a datagram for queue pair 1 to the process that it is for, or answers that there is none.
/// It needs no state, since a process that shares the port may never use the connection manager.
pub(crate) fn relay(
    own_range: u32,
    reserve: &Reserve,
    port: &Arc<UdpSocket>,
    remote: Ipv6Addr,
    bytes: &[u8],
) {
    let route = Route::Udp { local: name_of(port), remote };
    let stray = Mad::decode(bytes).filter(|mad| !local::deliver(own_range, reserve, route, mad));
    if let Some(answer) = stray.and_then(|mad| mad.reply_if_unknown()) {
        port.send_mad(remote, &answer.encode());
    }
}

/// The UDP sockets that ids have used. Their contexts keep them open.
#[derive(Default)]
pub(super) struct UdpSockets(HashMap<SocketAddrV6, Weak<UdpSocket>>);

impl UdpSockets {
    pub(super) fn open(&mut self, nic: &Nic, gid: Ipv6Addr) -> Result<SocketAddrV6> {
        let port = nic.socket(gid)?;
        self.0.retain(|_, port| port.strong_count() > 0);
        self.0.insert(name_of(&port), Arc::downgrade(&port));
        Ok(name_of(&port))
    }

    /// Opens the sockets on which a listener takes requests from the network. One that cannot be
    /// opened is passed over, unless they are `required`.
    pub(super) fn open_for_listener(
        &mut self,
        nics: &[Arc<Nic>],
        request: PortRequest,
        required: bool,
    ) -> Result<Vec<SocketAddrV6>> {
        let gids = nics[0].gids.current();
        if !request.ip.to_canonical().is_unspecified() {
            let nic = &nics[device_with(nics, gid(request.ip))?];
            return match gids.answering(gid(request.ip)).map(|own| self.open(nic, own.address)) {
                Some(Err(error)) if required => Err(error),
                opened => Ok(opened.into_iter().flatten().collect()),
            };
        }
        let mut ports = Vec::new();
        for own in gids.addresses().iter().filter(|own| request.covers(own.address.into())) {
            let Ok(nic) = device_with(nics, own.address).map(|it| &nics[it]) else { continue };
            let settings = &nic.settings;
            let is_wanted = settings.netdev().is_none()
                || settings.has_netdev(&own.netdev)
                || (settings.forces_udp && own.address.to_canonical().is_loopback());
            match is_wanted.then(|| self.open(nic, own.address)) {
                Some(Ok(port)) => ports.push(port),
                // A new IPv6 address is not ready at once.
                Some(Err(error)) if required && error.0.errno != Errno::ADDRNOTAVAIL => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(ports)
    }

    /// Returns the answer to a local message whose destination does not exist.
    pub(super) fn send(
        &self,
        own_range: u32,
        reserve: &Reserve,
        route: Route,
        mad: &Mad,
    ) -> Option<Mad> {
        match route {
            Route::Local if local::deliver(own_range, reserve, route, mad) => None,
            Route::Local => mad.reply_if_unknown(),
            Route::Udp { local, remote } => {
                self.0.get(&local)?.upgrade()?.send_mad(remote, &mad.encode());
                None
            }
        }
    }
}

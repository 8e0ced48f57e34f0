//! Passing a MAD to a process of this user, through an abstract socket.
//!
//! Each MAD takes a connection of its own. So the kernel's accept queue holds a burst, the sender
//! learns at once that nobody is there, and an idle peer costs no descriptor.

use std::net::{Ipv6Addr, SocketAddrV6};

use anyverbs_proto::cm::{Destination, Mad};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::RANGE_SHIFT;
use super::reservation;
use super::route::Route;
use crate::host::handshake::close_on_fork_socket;
use crate::host::{Reserve, names};
use crate::os::CloseOnFork;

const VERSION: u16 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LocalMad {
    version: u16,
    /// With the addresses, where it came from the network. A local peer leaves them zero.
    udp_port: u16,
    local: [u8; 16],
    remote: [u8; 16],
    mad: [u8; Mad::LEN],
}

/// The name of the socket that takes the messages for a process's exchanges.
pub(super) fn process_name(range: u32) -> String {
    format!("cm/{range}")
}

/// Fails with `CONNREFUSED` if no process of this user has the name.
fn send_to(name: &str, bytes: &[u8]) -> Result<CloseOnFork, Errno> {
    let socket = names::connect(close_on_fork_socket, &names::own(name))?;
    net::send(&*socket, bytes, SendFlags::NOSIGNAL)?;
    Ok(socket)
}

/// Returns a socket that hangs up when the process with this name has read it, or has ended.
pub(super) fn probe(name: &str) -> Result<CloseOnFork, Errno> {
    send_to(name, &[0])
}

/// The names under which a destination may take MADs, the more specific first.
pub(super) fn names_of(destination: Destination) -> Vec<String> {
    match destination {
        Destination::Listener(service, header) => reservation::serving(service, header.destination),
        Destination::Exchange(id) => vec![process_name(id >> RANGE_SHIFT)],
        Destination::Unknown => Vec::new(),
    }
}

/// Returns whether the destination exists; even so the MAD may be lost. One with no destination
/// goes to the process of `own_range`.
pub(super) fn deliver(own_range: u32, reserve: &Reserve, route: Route, mad: &Mad) -> bool {
    let names = match mad.destination() {
        Destination::Unknown if mad.reply_if_unknown().is_none() => vec![process_name(own_range)],
        destination => names_of(destination),
    };
    let mut message = LocalMad { version: VERSION, mad: mad.encode(), ..LocalMad::new_zeroed() };
    if let Route::Udp { local, remote } = route {
        (message.udp_port, message.local, message.remote) =
            (local.port(), local.ip().octets(), remote.octets());
    }
    let send = |name: &str| reserve.attempt(|| send_to(name, message.as_bytes()).map(drop));
    names.iter().any(|name| send(name) != Err(Errno::CONNREFUSED))
}

/// Fails with `AGAIN` until the sender has written.
pub(super) fn read(socket: &CloseOnFork) -> Result<(Route, Box<Mad>), Errno> {
    let mut message = LocalMad::new_zeroed();
    let (_, length) = net::recv(&**socket, message.as_mut_bytes(), RecvFlags::TRUNC)?;
    // A process of layout 5 or older sends only the version, and takes a close for our death. It
    // must go on to answer, so that connecting can fail with the true cause.
    if length == size_of_val(&VERSION) {
        return Err(Errno::AGAIN);
    }
    let is_whole = (message.version, length) == (VERSION, size_of::<LocalMad>());
    let mad = Mad::decode(&message.mad).filter(|_| is_whole).ok_or(Errno::PROTO)?;
    let route = match message.udp_port {
        0 => Route::Local,
        port => Route::Udp {
            local: SocketAddrV6::new(message.local.into(), port, 0, 0),
            remote: Ipv6Addr::from(message.remote),
        },
    };
    Ok((route, Box::new(mad)))
}

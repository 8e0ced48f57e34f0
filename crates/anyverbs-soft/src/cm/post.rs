//! Handing a message to a process of this user, through an abstract socket.
//!
//! Each letter takes a connection of its own. So the kernel's accept queue holds a burst, the
//! sender learns at once that nobody is there, and an idle peer costs no descriptor.

use std::net::{Ipv6Addr, SocketAddrV6};

use anyverbs_proto::cm::{Destination, Mad};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::RANGE_SHIFT;
use super::claim;
use super::route::Route;
use crate::host::handshake::close_on_fork_socket;
use crate::host::{Reserve, names};
use crate::os::CloseOnFork;

const VERSION: u16 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Letter {
    version: u16,
    /// With the addresses, where it came from the network. A local peer leaves them zero.
    udp_port: u16,
    local: [u8; 16],
    remote: [u8; 16],
    mad: [u8; Mad::LEN],
}

/// The name of the socket that takes the messages for a host's exchanges.
pub(super) fn mailbox(range: u32) -> String {
    format!("cm/{range}")
}

/// Fails with `CONNREFUSED` if no process of this user has the name.
fn call(name: &str, bytes: &[u8]) -> Result<CloseOnFork, Errno> {
    let socket = names::call(close_on_fork_socket, &names::own(name))?;
    net::send(&*socket, bytes, SendFlags::NOSIGNAL)?;
    Ok(socket)
}

/// Returns a socket that hangs up when the process with this name has read it, or has ended.
pub(super) fn probe(name: &str) -> Result<CloseOnFork, Errno> {
    call(name, &[0])
}

/// The names under which a destination may take letters, the more specific first.
pub(super) fn names_of(destination: Destination) -> Vec<String> {
    match destination {
        Destination::Listener(service, header) => claim::serving(service, header.destination),
        Destination::Exchange(id) => vec![mailbox(id >> RANGE_SHIFT)],
        Destination::Unknown => Vec::new(),
    }
}

/// Returns whether the destination exists; even so the letter may be lost. One that names nobody goes
/// to the host of `own_range`.
pub(super) fn deliver(own_range: u32, reserve: &Reserve, route: Route, mad: &Mad) -> bool {
    let names = match mad.destination() {
        Destination::Unknown if mad.reply_if_unknown().is_none() => vec![mailbox(own_range)],
        destination => names_of(destination),
    };
    let mut letter = Letter { version: VERSION, mad: mad.encode(), ..Letter::new_zeroed() };
    if let Route::Udp { local, remote } = route {
        (letter.udp_port, letter.local, letter.remote) =
            (local.port(), local.ip().octets(), remote.octets());
    }
    let send = |name: &str| reserve.attempt(|| call(name, letter.as_bytes()).map(drop));
    names.iter().any(|name| send(name) != Err(Errno::CONNREFUSED))
}

/// Fails with `AGAIN` until the caller has spoken.
pub(super) fn read(socket: &CloseOnFork) -> Result<(Route, Box<Mad>), Errno> {
    let mut letter = Letter::new_zeroed();
    let (_, length) = net::recv(&**socket, letter.as_mut_bytes(), RecvFlags::TRUNC)?;
    // A process of layout 5 or older sends only the version, and takes a close for our death. It
    // must go on to answer, so that connecting can fail with the true cause.
    if length == size_of_val(&VERSION) {
        return Err(Errno::AGAIN);
    }
    let is_whole = (letter.version, length) == (VERSION, size_of::<Letter>());
    let mad = Mad::decode(&letter.mad).filter(|_| is_whole).ok_or(Errno::PROTO)?;
    let route = match letter.udp_port {
        0 => Route::Local,
        port => Route::Udp {
            local: SocketAddrV6::new(letter.local.into(), port, 0, 0),
            remote: Ipv6Addr::from(letter.remote),
        },
    };
    Ok((route, Box::new(mad)))
}

//! Tests of a shared port, and what they have in common.

mod children;
mod packets;
mod processes;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketType};

use super::Steering;
use crate::host::handshake::SOCKET_FLAGS;
use crate::os;

/// Far longer than anything takes, even on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);
const MOMENT: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A free port on a loopback address that no other test uses.
fn free_port() -> SocketAddr {
    let [a, b, c, ..] = os::random().to_ne_bytes();
    free_port_of(Ipv4Addr::new(127, a | 1, b, c & 0x7f | 1).into())
}

fn free_port_of(address: IpAddr) -> SocketAddr {
    // Tried on another address, since a child that another test is starting may inherit the socket.
    let trial = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    SocketAddr::new(address, trial.local_addr().unwrap().port())
}

fn join(local: SocketAddr, range: u32) -> Result<Steering, Errno> {
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Steering::bind(net::socket_with(family, SocketType::DGRAM, SOCKET_FLAGS, None)?, local, range)
}

fn sender(to: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind((to.ip(), 0)).unwrap();
    socket.connect(to).unwrap();
    socket
}

/// A SEND to a queue pair of `range`, which carries `tag`.
fn packet(range: u32, tag: u32) -> Vec<u8> {
    // The byte before the queue pair number holds congestion marks.
    [0x0400_ffff, 0xc000_0000 | range << 14 | tag & 0x3fff, 0, tag].map(u32::to_be_bytes).concat()
}

/// Does the service thread's part once, and returns the packets that have come.
fn serve(steering: &Steering) -> Vec<Vec<u8>> {
    let mut buffer = [0; 512];
    let mut packets = Vec::new();
    while let Ok((len, _)) = net::recv(steering.socket(), &mut buffer, RecvFlags::empty()) {
        if !steering.take_probe(&buffer[..len]) {
            packets.push(buffer[..len].to_vec());
        }
    }
    if has_events(steering) {
        steering.handle_events();
    }
    packets
}

fn has_events(steering: &Steering) -> bool {
    let mut events = [PollFd::from_borrowed_fd(steering.events(), PollFlags::IN)];
    poll(&mut events, Some(&Timespec::default())) == Ok(1)
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

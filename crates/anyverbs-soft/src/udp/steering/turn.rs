//! Joining one at a time, so that a newcomer's index is the number of members before it.
//!
//! Only where probes are lost does anything depend on that, so nobody waits long for its turn.

use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SocketType};

use crate::host::{handshake, names};

/// A turn that lasts this long belongs to a stopped process.
const ONE_TURN: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const ALL_TURNS: Duration = Duration::from_secs(5);
/// How often a holder may be found not yet listening, a millisecond apart.
const REFUSALS: u32 = 200;

/// Returns the turn, which lasts until it is closed, or nothing if its holder is stuck.
pub(super) fn wait(topic: &str) -> Result<Option<OwnedFd>, Errno> {
    let name = format!("{topic}/turn");
    let (start, mut refusals) = (Instant::now(), 0);
    while start.elapsed() < ALL_TURNS && refusals < REFUSALS {
        match names::bind(SocketType::SEQPACKET, handshake::socket, &name) {
            Err(Errno::ADDRINUSE) => {}
            bound => return bound.and_then(|turn| net::listen(&turn, 4096).map(|()| Some(turn))),
        }
        let Ok(socket) = names::call(handshake::socket, &names::own(&name)) else {
            refusals += 1;
            thread::sleep(Duration::from_millis(1));
            continue;
        };
        if poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&ONE_TURN)) == Ok(0) {
            break;
        }
    }
    Ok(None)
}

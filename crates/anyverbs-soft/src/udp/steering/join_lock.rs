//! Joining one at a time, so that a newcomer's index is the number of members before it.
//!
//! Only where probes are lost does anything depend on that, so nobody waits long for the lock.

use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketType};

use crate::host::{handshake, names};
use crate::os::fd;

/// A lock that is held this long belongs to a stopped process.
const LONGEST_HOLD: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// How often a holder may be found not yet listening, a millisecond apart.
const REFUSALS: u32 = 200;

/// Returns the lock, which is held until it is closed, or nothing if its holder is stuck.
pub(super) fn acquire(topic: &str) -> Result<Option<OwnedFd>, Errno> {
    let name = format!("{topic}/turn");
    let (start, mut refusals) = (Instant::now(), 0);
    while start.elapsed() < LONGEST_WAIT && refusals < REFUSALS {
        match names::bind(SocketType::SEQPACKET, handshake::socket, &name) {
            Err(Errno::ADDRINUSE) => {}
            bound => return bound.and_then(|lock| net::listen(&lock, 4096).map(|()| Some(lock))),
        }
        let Ok(socket) = names::connect(handshake::socket, &names::own(&name)) else {
            refusals += 1;
            thread::sleep(Duration::from_millis(1));
            continue;
        };
        if fd::poll(&socket, PollFlags::IN, LONGEST_HOLD) == Ok(PollFlags::empty()) {
            break;
        }
    }
    Ok(None)
}

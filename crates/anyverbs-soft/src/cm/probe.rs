//! Telling a paused process on this host from one that runs and does not answer.
//!
//! A probe is a connection to the socket that takes a message. A process that runs closes it at
//! once, and so does its death. It stays open only while the process is stopped, traced or frozen.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyverbs_proto::cm::Mad;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::local;
use crate::os::CloseOnFork;

/// A younger probe says nothing yet.
const LEAST_AGE: Duration = Duration::from_millis(100);
/// Longer than any wait between a message's repetitions.
const UNUSED: Duration = Duration::from_secs(2);

struct Probe {
    socket: CloseOnFork,
    sent: Instant,
    used: Instant,
}

/// By the name of the socket that they went to.
#[derive(Default)]
pub(super) struct Probes(HashMap<String, Probe>);

impl Probes {
    /// Whether the destination of `mad` has left an earlier probe unread. If not, sends a new one.
    pub(super) fn is_paused(&mut self, now: Instant, mad: &Mad) -> bool {
        for name in local::names_of(mad.destination()) {
            if let Some(probe) = self.0.get_mut(&name)
                && net::recv(&*probe.socket, &mut [0], RecvFlags::empty()) == Err(Errno::AGAIN)
            {
                probe.used = now;
                return now - probe.sent >= LEAST_AGE;
            }
            self.0.remove(&name);
            match local::probe(&name) {
                Ok(socket) => {
                    self.0.insert(name, Probe { socket, sent: now, used: now });
                    return false;
                }
                Err(Errno::CONNREFUSED) => {}
                // `AGAIN` means that its queue is full of unread messages.
                Err(errno) => return errno == Errno::AGAIN,
            }
        }
        false
    }

    /// Closes those that no message needs, which is all of them if no timer runs.
    pub(super) fn trim(&mut self, next_deadline: Option<Instant>) {
        self.0.retain(|_, probe| next_deadline.is_some() && probe.used.elapsed() < UNUSED);
    }
}

#[cfg(test)]
mod tests {
    use anyverbs_proto::cm::Ready;
    use rustix::net::SocketType;

    use super::*;
    use crate::cm::RANGE_SHIFT;
    use crate::host::handshake::close_on_fork_socket;
    use crate::host::{Host, names};

    #[test]
    fn destination_is_paused_only_while_it_lives_and_reads_nothing() {
        // The host's range keeps other processes away from this socket's name.
        let host = Host::new().unwrap();
        let range = host.range;
        let socket =
            names::bind(SocketType::SEQPACKET, close_on_fork_socket, local::process_name(range))
                .unwrap();
        net::listen(&*socket, 8).unwrap();
        let message = Ready { local_id: 1, remote_id: range << RANGE_SHIFT }.into();
        let mad = Mad { transaction: 0, modifier: 0, message };
        let (mut probes, mut now) = (Probes::default(), Instant::now());
        let mut is_paused = || {
            now += LEAST_AGE;
            probes.is_paused(now, &mad)
        };
        assert_eq!([is_paused(), is_paused(), is_paused()], [false, true, true]);
        drop(net::accept(&*socket).unwrap());
        assert_eq!([is_paused(), is_paused()], [false, true]);
        drop(socket);
        assert_eq!([is_paused(), is_paused()], [false, false]);
    }
}

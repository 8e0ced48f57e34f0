//! Learning that a host has closed RoCE's UDP port, so that a request to it is refused early.
//!
//! The host says so with ICMP "port unreachable", which Linux reports only to a connected socket.
//! So an empty datagram is sent from one. A peer's connection manager answers a repeated request at
//! once, and the datagram follows only if that has not happened.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyverbs_proto::cm::Manager;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::route::Route;
use super::sockets::{Socket, Sockets};
use crate::nic::{Gid, Nic, routing};
use crate::os::CloseOnFork;

/// How long the answer to a repeated request may take, and the least time between two datagrams.
const PAUSE: Duration = Duration::from_millis(100);

struct Check {
    source: Gid,
    /// The exchanges that have had no answer.
    exchanges: HashSet<u32>,
    /// When the first datagram is due, or the earliest time for the next.
    next: Instant,
    has_begun: bool,
    socket: Option<Arc<Socket>>,
    is_closed: bool,
}

impl Check {
    fn send(&mut self, now: Instant, route: Route, sockets: &mut Sockets) {
        let Route::Udp { local, remote } = route else { return };
        (self.next, self.has_begun) = (now + PAUSE, true);
        if self.socket.is_none() {
            let socket = routing::connect(&self.source, remote, local.port()).ok();
            self.socket = socket.and_then(|it| sockets.watch(CloseOnFork::new(it.into())).ok());
        }
        let sent = self.socket.as_ref().map(|it| net::send(it.fd(), &[], SendFlags::DONTWAIT));
        self.is_closed |= sent == Some(Err(Errno::CONNREFUSED));
    }

    /// Takes the socket's error, or whatever else has made it readable.
    fn read(&mut self) {
        let read = self.socket.as_ref().map(|it| net::recv(it.fd(), &mut [0], RecvFlags::DONTWAIT));
        self.is_closed |= read == Some(Err(Errno::CONNREFUSED));
    }
}

#[derive(Default)]
pub(super) struct PortChecks(HashMap<Route, Check>);

impl PortChecks {
    /// Call this before an unanswered request is sent again. A host sends one ICMP error a second,
    /// which must be for our datagram and not for that request.
    pub(super) fn before_repeat(
        &mut self,
        (nic, sockets): (&Nic, &mut Sockets),
        route: Route,
        exchange: u32,
    ) {
        let (Route::Udp { local, .. }, now) = (route, Instant::now()) else { return };
        let check = match self.0.entry(route) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let Some(source) = nic.gids.current().answering(*local.ip()).cloned() else {
                    return;
                };
                entry.insert(Check {
                    source,
                    exchanges: HashSet::new(),
                    next: now + PAUSE,
                    has_begun: false,
                    socket: None,
                    is_closed: false,
                })
            }
        };
        check.exchanges.insert(exchange);
        if now >= check.next {
            check.send(now, route, sockets);
        }
    }

    /// Sends the datagrams that are due, and ends the exchanges whose peers' ports are closed.
    pub(super) fn serve(
        &mut self,
        now: Instant,
        manager: &mut Manager<Route>,
        sockets: &mut Sockets,
    ) {
        self.0.retain(|_, check| {
            check.exchanges.retain(|&exchange| manager.is_unanswered(exchange));
            !check.exchanges.is_empty()
        });
        self.0.retain(|&route, check| {
            if !check.has_begun && now >= check.next {
                check.send(now, route, sockets);
            }
            check.read();
            if check.is_closed {
                check.exchanges.drain().for_each(|exchange| manager.port_closed(now, exchange));
            }
            !check.is_closed
        });
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let due = |check: &Check| match check.is_closed {
            true => Some(Instant::now()),
            false => (!check.has_begun).then_some(check.next),
        };
        self.0.values().filter_map(due).min()
    }
}

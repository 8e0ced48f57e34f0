//! The service thread's epoll loop, for new connections, messages and hang-ups.

use std::mem;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;

use super::listeners::FIRST_TOKEN;
use super::{Host, ServiceEvents};
use crate::os;

const WAKER: u64 = 0;
const LISTENER: u64 = 1;
/// The tokens from here up to [`FIRST_TOKEN`] are connections'.
pub(super) const FIRST_CONNECTION: u64 = 2;

pub(super) struct Acceptor {
    host: Arc<Host>,
    has_incoming: bool,
    /// The tokens of the connections that have something to read.
    readable: Vec<u64>,
}

impl Acceptor {
    pub(super) fn new(host: Arc<Host>) -> Result<Self, Errno> {
        let epoll = &host.service.listeners.epoll;
        // Edge-triggered, each write is reported and the counter need never be read.
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(epoll, &host.service.waker, epoll::EventData::new_u64(WAKER), edges)?;
        let token = epoll::EventData::new_u64(LISTENER);
        host.peers.with_listener(|it| epoll::add(epoll, &**it, token, epoll::EventFlags::IN))?;
        Ok(Self { host, has_incoming: false, readable: Vec::new() })
    }

    /// Does not read the connections. [`Self::serve`] does, after the QP for which a peer has woken
    /// the thread.
    pub(super) fn wait(&mut self, limit: Option<Duration>) {
        let tokens = os::epoll::wait::<16>(self.host.service.listeners.epoll.as_fd(), limit);
        self.host.directory.service.disarm();
        for token in tokens {
            match token {
                WAKER => {}
                LISTENER => self.has_incoming = true,
                FIRST_TOKEN.. => self.host.service.listeners.call(token),
                _ => self.readable.push(token),
            }
        }
    }

    /// Returns what has happened, and how long the thread may sleep.
    pub(super) fn serve(&mut self) -> (ServiceEvents, Option<Duration>) {
        let host = &*self.host;
        let (events, deadline) =
            host.peers.serve(host, mem::take(&mut self.has_incoming), &self.readable);
        self.readable.clear();
        events.freed.iter().for_each(|peer| peer.unmap_freed());
        (events, deadline.map(|at| at.saturating_duration_since(Instant::now())))
    }
}

//! What the service thread sleeps on, and what it does when other processes call, speak or end.

use std::mem;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;

use super::Node;
use super::listeners::FIRST_TOKEN;
use crate::os;

const WAKER: u64 = 0;
const LISTENER: u64 = 1;
/// The tokens from here up to [`FIRST_TOKEN`] are connections'.
pub(super) const FIRST_CONNECTION: u64 = 2;

pub(super) struct Door {
    node: Arc<Node>,
    has_calls: bool,
    /// The tokens of the connections that have something to read.
    readable: Vec<u64>,
}

impl Door {
    pub(super) fn new(node: Arc<Node>) -> Result<Self, Errno> {
        let epoll = &node.service.listeners.epoll;
        // Edge-triggered, each write is reported and the counter need never be read.
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(epoll, &node.service.waker, epoll::EventData::new_u64(WAKER), edges)?;
        node.peers.with_listener(|listener| {
            epoll::add(
                epoll,
                &**listener,
                epoll::EventData::new_u64(LISTENER),
                epoll::EventFlags::IN,
            )
        })?;
        Ok(Self { node, has_calls: false, readable: Vec::new() })
    }

    /// Leaves the connections for [`Self::serve`], so that the queue pair which a peer has woken
    /// the thread for comes first.
    pub(super) fn wait(&mut self, limit: Option<Duration>) {
        let tokens = os::epoll::wait::<16>(self.node.service.listeners.epoll.as_fd(), limit);
        self.node.directory.service.disarm();
        for token in tokens {
            match token {
                WAKER => {}
                LISTENER => self.has_calls = true,
                FIRST_TOKEN.. => self.node.service.listeners.call(token),
                _ => self.readable.push(token),
            }
        }
    }

    /// Returns how long the thread may sleep.
    pub(super) fn serve(&mut self) -> Option<Duration> {
        let node = &*self.node;
        // The C library's `setuid` interrupts every thread, and so has ended this one's sleep.
        node.follow_user();
        let (news, deadline) =
            node.peers.serve(node, mem::take(&mut self.has_calls), &self.readable);
        self.readable.clear();
        news.freed.iter().for_each(|peer| peer.unmap_freed());
        if news.has_peer_ended {
            node.cm.notice_losses();
        }
        if news.has_guest_left {
            // They may keep an annex for it.
            for qp in node.qps.matching(|qp| qp.kind.takes_calls()) {
                node.wake(qp.qp_num);
            }
        }
        deadline.map(|at| at.saturating_duration_since(Instant::now()))
    }
}

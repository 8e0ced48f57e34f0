//! What the service thread sleeps on: it admits guests there, and sees them out.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::accept_with;

use super::Node;
use super::guest::Guest;
use super::handshake::{self, SOCKET_FLAGS};
use super::listeners::FIRST_TOKEN;
use super::quiesce::GuestAccess;
use crate::os;
use crate::qp::Qp;

const WAKER: u64 = 0;
const LISTENER: u64 = 1;

pub(super) struct Door {
    node: Arc<Node>,
    listener: OwnedFd,
    /// Connections whose greeting has not come yet, by token.
    callers: HashMap<u64, OwnedFd>,
    token: u64,
}

impl Door {
    pub(super) fn new(node: Arc<Node>, listener: OwnedFd) -> Result<Self, Errno> {
        let epoll = &node.service.listeners.epoll;
        // Edge-triggered, each write is reported and the counter need never be read.
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(epoll, &node.service.waker, epoll::EventData::new_u64(WAKER), edges)?;
        epoll::add(epoll, &listener, epoll::EventData::new_u64(LISTENER), epoll::EventFlags::IN)?;
        Ok(Self { node, listener, callers: HashMap::new(), token: LISTENER })
    }

    pub(super) fn wait(&mut self, limit: Option<Duration>) {
        let tokens = os::epoll::wait::<16>(self.node.service.listeners.epoll.as_fd(), limit);
        self.node.directory.service.disarm();
        for token in tokens {
            match token {
                WAKER => {}
                LISTENER => self.accept(),
                token @ FIRST_TOKEN.. => self.node.service.listeners.call(token),
                token => match self.callers.remove(&token) {
                    Some(socket) => self.admit(token, socket),
                    None => self.see_out(token),
                },
            }
        }
    }

    /// Each descriptor reports once, so one that a forked child keeps open cannot keep us awake.
    fn listen_to(&self, fd: impl AsFd, token: u64) -> Result<(), Errno> {
        let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        let (epoll, token) = (&self.node.service.listeners.epoll, epoll::EventData::new_u64(token));
        epoll::add(epoll, &fd, token, once).or_else(|_| epoll::modify(epoll, &fd, token, once))
    }

    fn accept(&mut self) {
        match accept_with(&self.listener, SOCKET_FLAGS) {
            Ok(socket) => {
                self.token += 1;
                if handshake::identify(&socket).is_ok()
                    && self.listen_to(&socket, self.token).is_ok()
                {
                    self.callers.insert(self.token, socket);
                }
            }
            // The caller stays in the queue until a descriptor is free.
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => thread::sleep(Qp::TICK),
            Err(_) => {}
        }
    }

    /// On any failure the socket closes, and the caller tries again or times out.
    fn admit(&self, token: u64, socket: OwnedFd) {
        let Ok(lanes) = GuestAccess::create_file() else { return };
        let Ok(guest) = Guest::greeted(&self.node, socket, &lanes).map(Arc::new) else { return };
        self.node.guests.insert(token, Arc::clone(&guest));
        let mut fds = guest.pidfd.iter().chain([&guest.socket]);
        if fds.any(|fd| self.listen_to(fd, token).is_err())
            || guest.answer(&self.node, &lanes).is_err()
        {
            self.node.guests.remove(token);
        }
    }

    fn see_out(&self, token: u64) {
        let Some(guest) = self.node.guests.remove(token) else { return };
        if guest.is_dead() {
            self.node.peers.mourn(guest.greeting.range, guest.greeting.nonce);
        }
        // They may keep an annex for it.
        for qp in self.node.qps.matching(|qp| qp.kind.takes_calls()) {
            self.node.wake(qp.qp_num);
        }
    }
}

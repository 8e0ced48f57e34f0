//! The one socket between this process and another.
//!
//! Either side may ask to be the other's guest, and later leave. A side closes the socket only
//! while it is neither guest nor host, and a forked child does not keep it. So a hang-up tells a
//! guest that its host has ended, and a host that its guest has made its last copy.
//!
//! A connection takes two descriptors from the start: the socket, and the other's arena or a
//! placeholder for it. A process that was admitted therefore never lacks one later.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, Shutdown};
use rustix::process::Pid;

use super::contact::Contact;
use super::guest::Guest;
use super::handshake::has_hung_up;
use super::message::{self, Greeting, Message};
use super::{Host, Peer};
use crate::os::CloseOnFork;

/// The kernel lets a user have only `ulimit -n` descriptors in flight. A request that meets this
/// limit, in either direction, is made again after this long.
const RETRY: Duration = Duration::from_millis(10);
/// How many messages are read in a turn, so that a flood leaves time for the queue pairs.
const BATCH: usize = 128;

/// Our side as the other's guest.
enum Access {
    None,
    Requested,
    RetryAt(Instant),
    Granted(Weak<Peer>),
}

/// What messages and hang-ups have left for the service thread to do.
#[derive(Default)]
pub(crate) struct News {
    pub(super) is_woken: bool,
    pub(crate) has_guest_left: bool,
    pub(crate) has_peer_ended: bool,
    /// Whether a process has answered with another layout version.
    has_found_other_layout: bool,
    /// The callers of another layout version, which have yet to be told ours.
    pub(super) other_layouts: Vec<Connection>,
    /// The peers that have freed memory.
    pub(super) freed: Vec<Arc<Peer>>,
}

impl News {
    pub(super) fn is_empty(&self) -> bool {
        !(self.is_woken || self.has_guest_left || self.has_peer_ended)
            && self.freed.is_empty()
            && !self.has_other_layout()
    }

    /// Whether a process of another layout version has been met, which QPs must reach over UDP.
    pub(crate) fn has_other_layout(&self) -> bool {
        self.has_found_other_layout || !self.other_layouts.is_empty()
    }

    /// Comes after our UD QPs have begun to listen, since those callers send packets next.
    pub(super) fn refuse_other_layouts(self) {
        for connection in self.other_layouts {
            let _ = Message::Refusal(Errno::PROTO).send(&connection.socket, &[]);
        }
    }
}

pub(super) struct Connection {
    pub(super) socket: Arc<CloseOnFork>,
    /// The key of its guest, and of its events.
    pub(super) token: u64,
    /// The other's range, which a caller tells in its first message.
    pub(super) range: Option<u32>,
    pid: Option<Pid>,
    /// Whether it is our call, and nothing has come back yet.
    pub(super) is_unanswered: bool,
    /// Whether the other is about to make a request, and so needs the connection.
    expects_request: bool,
    pub(super) placeholder: Option<OwnedFd>,
    pub(super) contact: Weak<Contact>,
    access: Access,
    guest: Option<Arc<Guest>>,
}

impl Connection {
    /// `called` is the range that we have called, if it is not the other who has.
    pub(super) fn new(
        socket: CloseOnFork,
        token: u64,
        pid: Option<Pid>,
        called: Option<u32>,
    ) -> Self {
        Self {
            socket: Arc::new(socket),
            token,
            range: called,
            pid,
            is_unanswered: called.is_some(),
            expects_request: called.is_none(),
            placeholder: None,
            contact: Weak::new(),
            access: Access::None,
            guest: None,
        }
    }

    pub(super) fn peer(&self) -> Option<Arc<Peer>> {
        match &self.access {
            Access::Granted(peer) => peer.upgrade(),
            _ => None,
        }
    }

    pub(super) fn pending_contact(&self) -> Option<Arc<Contact>> {
        self.contact.upgrade().filter(|contact| contact.is_pending())
    }

    /// When [`Self::update`] has something to do.
    pub(super) fn deadline(&self) -> Option<Instant> {
        if let Access::RetryAt(at) = self.access { Some(at) } else { None }
    }

    /// Acts on the messages that have come. Returns whether the other end is still open.
    pub(super) fn receive(&mut self, host: &Host, news: &mut News) -> bool {
        for _ in 0..BATCH {
            let message = match Message::peek(&self.socket) {
                Ok(Some(message)) => message,
                Ok(None) => return false,
                Err(Errno::BADMSG) => Message::Refusal(Errno::BADMSG),
                Err(_) => break,
            };
            self.is_unanswered = false;
            match (message, &self.access) {
                (Message::Request(greeting), _) => self.answer(host, greeting, news),
                (Message::Grant(greeting), Access::Requested) => self.accept_grant(host, &greeting),
                _ => {
                    message::consume(&self.socket);
                    self.note(host, message, news);
                }
            }
        }
        true
    }

    /// Acts on a message that carries no descriptor.
    fn note(&mut self, host: &Host, message: Message, news: &mut News) {
        match (message, &self.access) {
            (Message::Refusal(errno), Access::None | Access::Requested | Access::RetryAt(_)) => {
                self.fail(if errno == Errno::MFILE { Contact::PEER_IS_FULL } else { errno });
            }
            (Message::OtherLayout(version), _) => {
                self.access = Access::None;
                self.contact.upgrade().inspect(|contact| contact.settle_other_layout(version));
                news.has_found_other_layout = true;
            }
            (Message::Leave, _) => self.remove_guest(host, news),
            (Message::Wake, _) => news.is_woken = true,
            (Message::Freed, _) => news.freed.extend(self.peer()),
            _ => {}
        }
    }

    fn fail(&mut self, errno: Errno) {
        if errno == Errno::TOOMANYREFS {
            self.access = Access::RetryAt(Instant::now() + RETRY);
        } else {
            self.access = Access::None;
            self.contact.upgrade().inspect(|contact| contact.settle(Err(errno)));
        }
    }

    fn answer(&mut self, host: &Host, greeting: Greeting, news: &mut News) {
        self.remove_guest(host, news);
        let admitted = host.inbound.admit(host, self.token, &self.socket, self.pid, &greeting);
        let admitted = admitted.map_err(|error| error.0.errno);
        self.expects_request = matches!(admitted, Err(Errno::TOOMANYREFS));
        match admitted {
            Ok(guest) => self.guest = Some(guest),
            Err(errno) => drop(Message::Refusal(errno).send(&self.socket, &[])),
        }
    }

    fn remove_guest(&mut self, host: &Host, news: &mut News) {
        if self.guest.take().is_some() {
            host.inbound.remove(self.token);
            news.has_guest_left = true;
        }
    }

    fn accept_grant(&mut self, host: &Host, greeting: &Greeting) {
        let peer = host.reserve.lend(|| {
            self.placeholder = None;
            Peer::new(host, &self.socket, self.pid, greeting, message::consume(&self.socket).fds)
        });
        match peer {
            Ok(mut peer) => {
                if host.reserve.refill().is_err() {
                    peer.close_waker();
                    let _ = host.reserve.refill();
                }
                let peer = Arc::new(peer);
                self.access = Access::Granted(Arc::downgrade(&peer));
                // A process that answered and then died may have a successor, whom the contact
                // finds after the hang-up.
                let is_alive = !peer.is_gone() && !has_hung_up(&self.socket);
                if let Some(contact) = self.contact.upgrade().filter(|_| is_alive) {
                    contact.settle(Ok(peer));
                }
            }
            Err(errno) => {
                self.leave(host);
                self.fail(errno);
            }
        }
    }

    fn leave(&mut self, host: &Host) {
        let _ = Message::Leave.send(&self.socket, &[]);
        self.access = Access::None;
        self.placeholder = host.reserve.placeholder().ok();
    }

    /// Requests or gives up the other's arena, as its users have come and gone. Returns whether
    /// either side still needs the connection.
    pub(super) fn update(&mut self, host: &Host) -> bool {
        if matches!(&self.access, Access::Granted(peer) if peer.strong_count() == 0) {
            // A child that was made without `fork` may keep a dead process's end open.
            if self.guest.as_ref().is_some_and(|guest| guest.has_left()) {
                return false;
            }
            self.leave(host);
        }
        if self.deadline().is_some_and(|at| at <= Instant::now()) {
            self.access = Access::None;
        }
        if matches!(self.access, Access::None) && self.pending_contact().is_some() {
            match host.reserve.attempt(|| Peer::request(host, &self.socket)) {
                // If the other end is closed, reading tells why.
                Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => self.access = Access::Requested,
                Err(errno) => self.fail(errno),
            }
        }
        self.guest.is_some()
            || self.expects_request
            || self.pending_contact().is_some()
            || matches!(self.access, Access::Granted(_))
    }

    /// Ends it after a hang-up, or when neither side needs it. Returns a contact that is still
    /// waiting for an answer.
    pub(super) fn close(mut self, host: &Host, news: &mut News) -> Option<Arc<Contact>> {
        self.remove_guest(host, news);
        if let Some(peer) = self.peer() {
            // Some kernels and emulators do not cut it themselves.
            peer.directory.liveness.cut();
            news.has_peer_ended = true;
        }
        self.pending_contact()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing is not enough while a child that is about to call `exec` has the socket too.
        if self.peer().is_none() {
            let _ = net::shutdown(&**self.socket, Shutdown::Both);
        }
    }
}

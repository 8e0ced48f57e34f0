//! The one socket between this process and another.
//!
//! Either side may request the other's arena, and later release it. A side closes the socket only
//! while neither holds the other's arena, and a forked child does not keep it. So a hang-up means
//! that the other process has ended, and has made its last copy.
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
use super::handshake::has_hung_up;
use super::inbound::InboundPeer;
use super::message::{self, Hello, Message};
use super::{Host, Peer};
use crate::os::CloseOnFork;

/// The kernel lets a user have only `ulimit -n` descriptors in flight. A request that meets this
/// limit, in either direction, is made again after this long.
const RETRY: Duration = Duration::from_millis(10);
/// How many messages are read at a time, so that a flood leaves time for the queue pairs.
const BATCH: usize = 128;

/// The state of our request for the other's arena.
enum Access {
    None,
    Requested,
    RetryAt(Instant),
    Granted(Weak<Peer>),
}

/// What messages and hang-ups have left for the service thread to do.
#[derive(Default)]
pub(crate) struct ServiceEvents {
    pub(super) is_woken: bool,
    pub(crate) has_inbound_left: bool,
    pub(crate) has_peer_ended: bool,
    /// Whether a process has answered with another layout version.
    has_found_other_layout: bool,
    /// The new connections of another layout version, which have yet to be told ours.
    pub(super) other_layouts: Vec<Connection>,
    /// The peers that have freed memory.
    pub(super) freed: Vec<Arc<Peer>>,
}

impl ServiceEvents {
    pub(super) fn is_empty(&self) -> bool {
        !(self.is_woken || self.has_inbound_left || self.has_peer_ended)
            && self.freed.is_empty()
            && !self.has_other_layout()
    }

    /// Whether a process of another layout version has been met, which QPs must reach over UDP.
    pub(crate) fn has_other_layout(&self) -> bool {
        self.has_found_other_layout || !self.other_layouts.is_empty()
    }

    /// Runs after our UD QPs have opened their UDP sockets, since those processes send packets
    /// next.
    pub(super) fn refuse_other_layouts(self) {
        for connection in self.other_layouts {
            let _ = Message::Refusal(Errno::PROTO).send(&connection.socket, &[]);
        }
    }
}

pub(super) struct Connection {
    pub(super) socket: Arc<CloseOnFork>,
    /// Its key in the epoll set, and among the inbound peers.
    pub(super) token: u64,
    /// The other's range, which the connecting side gives in its hello.
    pub(super) range: Option<u32>,
    pid: Option<Pid>,
    /// Whether we have connected, and have had no reply yet.
    pub(super) is_unanswered: bool,
    /// Whether the other is about to make a request, and so needs the connection.
    expects_request: bool,
    pub(super) placeholder: Option<OwnedFd>,
    pub(super) contact: Weak<Contact>,
    access: Access,
    inbound: Option<Arc<InboundPeer>>,
}

impl Connection {
    /// `dialed` is the other's range, if it is we who have connected.
    pub(super) fn new(
        socket: CloseOnFork,
        token: u64,
        pid: Option<Pid>,
        dialed: Option<u32>,
    ) -> Self {
        Self {
            socket: Arc::new(socket),
            token,
            range: dialed,
            pid,
            is_unanswered: dialed.is_some(),
            expects_request: dialed.is_none(),
            placeholder: None,
            contact: Weak::new(),
            access: Access::None,
            inbound: None,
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
    pub(super) fn receive(&mut self, host: &Host, events: &mut ServiceEvents) -> bool {
        for _ in 0..BATCH {
            let message = match Message::peek(&self.socket) {
                Ok(Some(message)) => message,
                Ok(None) => return false,
                Err(Errno::BADMSG) => Message::Refusal(Errno::BADMSG),
                Err(_) => break,
            };
            self.is_unanswered = false;
            match (message, &self.access) {
                (Message::Request(hello), _) => self.on_request(host, hello, events),
                (Message::Grant(hello), Access::Requested) => self.accept_grant(host, &hello),
                _ => {
                    message::consume(&self.socket);
                    self.on_control(host, message, events);
                }
            }
        }
        true
    }

    /// Acts on a message that carries no descriptor.
    fn on_control(&mut self, host: &Host, message: Message, events: &mut ServiceEvents) {
        match (message, &self.access) {
            (Message::Refusal(errno), Access::None | Access::Requested | Access::RetryAt(_)) => {
                self.fail(if errno == Errno::MFILE { Contact::PEER_IS_FULL } else { errno });
            }
            (Message::OtherLayout(version), _) => {
                self.access = Access::None;
                self.contact.upgrade().inspect(|contact| contact.resolve_other_layout(version));
                events.has_found_other_layout = true;
            }
            (Message::Leave, _) => self.remove_inbound(host, events),
            (Message::Wake, _) => events.is_woken = true,
            (Message::Freed, _) => events.freed.extend(self.peer()),
            _ => {}
        }
    }

    fn fail(&mut self, errno: Errno) {
        if errno == Errno::TOOMANYREFS {
            self.access = Access::RetryAt(Instant::now() + RETRY);
        } else {
            self.access = Access::None;
            self.contact.upgrade().inspect(|contact| contact.resolve(Err(errno)));
        }
    }

    fn on_request(&mut self, host: &Host, hello: Hello, events: &mut ServiceEvents) {
        self.remove_inbound(host, events);
        let admitted = host.inbound.admit(host, self.token, &self.socket, self.pid, &hello);
        let admitted = admitted.map_err(|error| error.0.errno);
        self.expects_request = matches!(admitted, Err(Errno::TOOMANYREFS));
        match admitted {
            Ok(peer) => self.inbound = Some(peer),
            Err(errno) => drop(Message::Refusal(errno).send(&self.socket, &[])),
        }
    }

    fn remove_inbound(&mut self, host: &Host, events: &mut ServiceEvents) {
        if self.inbound.take().is_some() {
            host.inbound.remove(self.token);
            events.has_inbound_left = true;
        }
    }

    fn accept_grant(&mut self, host: &Host, hello: &Hello) {
        let peer = host.reserve.with_spares(|| {
            self.placeholder = None;
            Peer::new(host, &self.socket, self.pid, hello, message::consume(&self.socket).fds)
        });
        match peer {
            Ok(mut peer) => {
                if host.reserve.refill().is_err() {
                    peer.close_waker();
                    let _ = host.reserve.refill();
                }
                let peer = Arc::new(peer);
                self.access = Access::Granted(Arc::downgrade(&peer));
                // If the process replied and then died, another may have its range. The contact
                // finds that one after the hang-up.
                let is_alive = !peer.is_gone() && !has_hung_up(&self.socket);
                if let Some(contact) = self.contact.upgrade().filter(|_| is_alive) {
                    contact.resolve(Ok(peer));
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

    /// Requests or gives up the other's arena, according to whether anything uses it. Returns
    /// whether either side still needs the connection.
    pub(super) fn update(&mut self, host: &Host) -> bool {
        if matches!(&self.access, Access::Granted(peer) if peer.strong_count() == 0) {
            // A child that was made without `fork` may keep a dead process's end open.
            if self.inbound.as_ref().is_some_and(|peer| peer.has_left()) {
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
        self.inbound.is_some()
            || self.expects_request
            || self.pending_contact().is_some()
            || matches!(self.access, Access::Granted(_))
    }

    /// Ends it after a hang-up, or when neither side needs it. Returns a contact that is still
    /// waiting for an answer.
    pub(super) fn close(mut self, host: &Host, events: &mut ServiceEvents) -> Option<Arc<Contact>> {
        self.remove_inbound(host, events);
        if let Some(peer) = self.peer() {
            // Some kernels and emulators do not cut it themselves.
            peer.directory.liveness.mark_dead();
            events.has_peer_ended = true;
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

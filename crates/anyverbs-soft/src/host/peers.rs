//! The connections to other processes: making, accepting, finding and closing them.
//!
//! The service thread reads the sockets. A thread that waits for an answer reads too, since the
//! service thread may be waiting for a lock of that thread's.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::accept_with;

use super::acceptor::FIRST_CONNECTION;
use super::connection::{Connection, ServiceEvents};
use super::contact::{Contact, ScanOnDrop, ScanRequest};
use super::handshake::{self, SOCKET_FLAGS, has_hung_up};
use super::message::{self, Hello, Message};
use super::service::Service;
use super::{Host, Peer, Quota};
use crate::error::{Error, announce};
use crate::os::{CloseOnFork, fd, unpoisoned};

/// How many peers are woken through an eventfd, which takes a third descriptor. The socket takes
/// about a microsecond longer.
const MAX_WAKERS: usize = 8;
/// How long a handshake goes on after the last call of [`Peers::find`] for it.
const LINGER: Duration = Duration::from_secs(1);
/// How many connections are accepted at a time, so that a flood leaves time for the queue pairs.
const BATCH: usize = 64;

pub(crate) struct Peers {
    state: Mutex<State>,
    /// Signalled when a contact may have got its outcome.
    changed: Condvar,
    scan: Arc<ScanRequest>,
    pub(super) wakers: Quota,
}

#[derive(Default)]
struct State {
    /// It holds our range, and is absent once the host has stopped.
    listener: Option<CloseOnFork>,
    /// By token.
    connections: HashMap<u64, Connection>,
    /// The token of the connection that reaches each range.
    by_range: HashMap<u32, u64>,
    /// How many connections there have been.
    count: u64,
    /// The contacts that need a connection.
    unconnected: Vec<Arc<Contact>>,
    /// The contacts of [`Peers::find`], by range, and when each is dropped.
    lingering: HashMap<u32, (Arc<Contact>, Instant)>,
    /// When the next scan is due.
    deadline: Option<Instant>,
    events: ServiceEvents,
    /// Whether a contact has got its outcome since the waiters were told.
    has_changed: bool,
    /// Whether the last connection was refused, which has then been announced.
    is_refusing: bool,
}

impl Peers {
    pub(super) fn new(service: &Service, listener: CloseOnFork) -> Self {
        Self {
            state: Mutex::new(State { listener: Some(listener), ..State::default() }),
            changed: Condvar::new(),
            scan: ScanRequest::new(&service.waker),
            wakers: Quota::new("eventfds of peers", MAX_WAKERS),
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        unpoisoned(self.state.lock())
    }

    pub(super) fn scan_on_drop(&self) -> ScanOnDrop {
        ScanOnDrop(Arc::clone(&self.scan))
    }

    pub(super) fn with_listener(
        &self,
        call: impl FnOnce(&CloseOnFork) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        self.lock().listener.as_ref().map_or(Ok(()), call)
    }

    /// Ends the work of a thread other than the service thread, and passes on what it has read.
    fn finish(&self, host: &Host, state: &mut State) {
        state.connect_contacts(host);
        if std::mem::take(&mut state.has_changed) {
            self.changed.notify_all();
        }
        if !state.events.is_empty() {
            fd::signal(&host.service.waker);
        }
    }

    /// Whether there is a connection to the process that has `range`.
    pub(super) fn include(&self, range: u32) -> bool {
        self.lock().at(range).is_some_and(|it| !has_hung_up(&it.socket))
    }

    #[cfg(test)]
    pub(super) fn count(&self) -> usize {
        self.lock().connections.len()
    }

    /// Asks for the process that has `range`, and waits for nothing. Fails with `CONNREFUSED` if
    /// this user has none, and with `MFILE` if there are no descriptors for it.
    pub(crate) fn contact(&self, host: &Host, range: u32) -> Result<Arc<Contact>, Errno> {
        let state = &mut *self.lock();
        let known = state.at(range).and_then(|it| it.contact.upgrade());
        if let Some(contact) = known.filter(|it| !it.has_ended() && !it.has_failed()) {
            return Ok(contact);
        }
        let contact = Contact::new(range, self.scan_on_drop());
        let outcome = state.attach(host, &contact);
        self.finish(host, state);
        outcome.map(|()| contact)
    }

    /// The contact's peer. Fails with `AGAIN` if it has not answered within `timeout`. The service
    /// thread never waits, since it may have to send the reply itself.
    pub(crate) fn wait(
        &self,
        host: &Host,
        contact: &Contact,
        timeout: Duration,
    ) -> Result<Arc<Peer>, Errno> {
        const SLICE: Duration = Duration::from_millis(2);
        let mut left = if super::service::is_this_thread() { Duration::ZERO } else { timeout };
        let mut state = self.lock();
        while contact.is_pending() {
            if let Some(&token) = state.by_range.get(&contact.range) {
                state.serve(host, token);
                self.finish(host, &mut state);
            }
            if left.is_zero() || !contact.is_pending() {
                break;
            }
            let start = Instant::now();
            (state, _) = unpoisoned(self.changed.wait_timeout(state, SLICE));
            // Time in which this process was suspended does not count.
            left = left.saturating_sub(start.elapsed().min(SLICE));
        }
        contact.peer()
    }

    /// The peer that owns `qp_num`. Fails as [`Self::contact`] and [`Self::wait`] do. After
    /// `AGAIN`, a call within [`LINGER`] goes on waiting for the same answer.
    pub(crate) fn find(
        &self,
        host: &Host,
        qp_num: u32,
        timeout: Duration,
    ) -> Result<Arc<Peer>, Errno> {
        let range = handshake::range_of(qp_num);
        let mut state = self.lock();
        let earlier = state.lingering.remove(&range).map(|(contact, _)| contact);
        if let Some(peer) = state.at(range).and_then(Connection::peer).filter(|it| !it.is_gone()) {
            return Ok(peer);
        }
        drop(state);
        let contact =
            earlier.filter(|it| is_current(it)).map_or_else(|| self.contact(host, range), Ok)?;
        let peer = self.wait(host, &contact, timeout);
        if let (Err(Contact::OLD_LAYOUT), Some(Error(error))) = (&peer, contact.layout_error()) {
            // No verb fails for it, and a `vendor_err` cannot name the versions.
            announce(format_args!("cannot reach a peer: {}", error.reason));
        }
        if matches!(peer, Err(Errno::AGAIN)) {
            let (state, until) = (&mut *self.lock(), Instant::now() + LINGER);
            state.lingering.insert(range, (contact, until));
            state.scan_by(host, until);
        }
        peer
    }

    /// The service thread's work, given the tokens of the connections that are readable. Returns
    /// what else it has to do, and when it is to come back.
    pub(super) fn serve(
        &self,
        host: &Host,
        has_incoming: bool,
        tokens: &[u64],
    ) -> (ServiceEvents, Option<Instant>) {
        let state = &mut *self.lock();
        if has_incoming {
            state.accept_incoming(host);
        }
        tokens.iter().for_each(|&token| state.serve(host, token));
        if self.scan.take() | state.deadline.is_some_and(|at| at <= Instant::now()) {
            state.scan(host);
        }
        state.connect_contacts(host);
        if std::mem::take(&mut state.has_changed) {
            self.changed.notify_all();
        }
        (std::mem::take(&mut state.events), state.deadline)
    }

    /// Gives up the range and closes the connections.
    pub(super) fn stop(&self, host: &Host) {
        let state = std::mem::take(&mut *self.lock());
        state.connections.keys().for_each(|&token| host.inbound.remove(token));
    }
}

/// Whether its outcome, if it has one, is about the process that has the range now.
fn is_current(contact: &Contact) -> bool {
    contact.is_pending() || !(contact.has_ended() || matches!(contact.peer(), Err(Errno::AGAIN)))
}

impl State {
    fn at(&self, range: u32) -> Option<&Connection> {
        self.connections.get(self.by_range.get(&range)?)
    }

    fn scan_by(&mut self, host: &Host, at: Instant) {
        if self.deadline.is_none_or(|deadline| at < deadline) {
            self.deadline = Some(at);
            fd::signal(&host.service.waker);
        }
    }

    /// Closes the connections that are no longer needed, and repeats the requests that are due.
    fn scan(&mut self, host: &Host) {
        let now = Instant::now();
        self.lingering.retain(|_, (_, until)| now < *until);
        self.deadline = self.lingering.values().map(|(_, until)| *until).min();
        for token in self.connections.keys().copied().collect::<Vec<_>>() {
            if let Some(connection) = self.connections.remove(&token) {
                self.update(host, connection);
            }
        }
    }

    /// Puts a connection back in the table, unless it is no longer needed.
    fn update(&mut self, host: &Host, mut connection: Connection) {
        if !connection.update(host) {
            return self.close(host, connection);
        }
        connection.deadline().inspect(|&at| self.scan_by(host, at));
        self.connections.insert(connection.token, connection);
    }

    fn close(&mut self, host: &Host, connection: Connection) {
        let _ = epoll::delete(&host.service.listeners.epoll, &**connection.socket);
        if let Some(range) = connection.range
            && self.by_range.get(&range) == Some(&connection.token)
        {
            self.by_range.remove(&range);
        }
        self.unconnected.extend(connection.close(host, &mut self.events));
        let _ = host.reserve.refill();
    }

    fn add(
        &mut self,
        host: &Host,
        socket: CloseOnFork,
        dialed: Option<u32>,
    ) -> Result<Connection, Errno> {
        let (pid, token) = (handshake::identify(&socket)?, FIRST_CONNECTION + self.count);
        self.count += 1;
        let epoll = &host.service.listeners.epoll;
        epoll::add(epoll, socket.as_fd(), EventData::new_u64(token), EventFlags::IN)?;
        Ok(Connection::new(socket, token, pid, dialed))
    }

    fn connect_contacts(&mut self, host: &Host) {
        while let Some(contact) = self.unconnected.pop() {
            if let Err(errno) = self.attach(host, &contact) {
                contact.resolve(Err(errno));
            }
            self.has_changed |= !contact.is_pending();
            self.events.has_peer_ended |= contact.has_ended();
        }
    }

    /// Gives a contact the connection to its range, which is made if need be.
    fn attach(&mut self, host: &Host, contact: &Arc<Contact>) -> Result<(), Errno> {
        let range = contact.range;
        contact.count_attempt()?;
        let is_usable = |it: &Connection| it.peer().is_none_or(|peer| !peer.is_gone());
        if !self.at(range).is_some_and(is_usable) {
            // The process may have connected to us already.
            self.accept_incoming(host);
            // If so, it closes our own connections until we have read its hello.
            let is_unnamed = |it: &&Connection| it.range.is_none();
            let unnamed = self.connections.values().filter(is_unnamed).map(|it| it.token);
            Vec::from_iter(unnamed).into_iter().for_each(|token| self.serve(host, token));
        }
        let token = self.at(range).filter(|it| is_usable(it)).map(|it| it.token);
        let mut connection = match token.and_then(|token| self.connections.remove(&token)) {
            Some(connection) => connection,
            None => self.dial(host, range)?,
        };
        connection.contact = Arc::downgrade(contact);
        connection.peer().into_iter().for_each(|peer| contact.resolve(Ok(peer)));
        self.update(host, connection);
        Ok(())
    }

    fn dial(&mut self, host: &Host, range: u32) -> Result<Connection, Errno> {
        self.listener.as_ref().ok_or(Errno::CONNREFUSED)?;
        let placeholder = host.reserve.placeholder()?;
        let mut connection = self.add(host, handshake::connect(range)?, Some(range))?;
        connection.placeholder = Some(placeholder);
        // If the other end is closed, reading tells why.
        let _ = Message::Hello(Hello::from(host)).send(&connection.socket, &[]);
        self.by_range.insert(range, connection.token);
        Ok(connection)
    }

    fn accept_incoming(&mut self, host: &Host) {
        for _ in 0..BATCH {
            let Some(listener) = &self.listener else { return };
            let accept = || accept_with(&**listener, SOCKET_FLAGS).map(CloseOnFork::new);
            match host.reserve.attempt(accept) {
                Ok(socket) => {
                    if let Ok(connection) = self.add(host, socket, None) {
                        self.on_hello(host, connection);
                    }
                    let _ = host.reserve.refill();
                }
                Err(Errno::AGAIN) => return,
                // The connection stays in the backlog until a descriptor is free.
                Err(_) => return std::thread::sleep(crate::limits::TICK),
            }
        }
    }

    /// Reads what has come on a connection.
    fn serve(&mut self, host: &Host, token: u64) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        let contact = connection.pending_contact();
        if connection.range.is_none() {
            self.on_hello(host, connection);
        } else if connection.receive(host, &mut self.events) {
            self.update(host, connection);
        } else {
            self.close(host, connection);
        }
        self.has_changed |= contact.is_some_and(|contact| !contact.is_pending());
    }

    /// Admits or refuses an accepted connection, once its hello has come.
    fn on_hello(&mut self, host: &Host, mut connection: Connection) {
        let admission = match Message::peek(&connection.socket) {
            Ok(Some(Message::Hello(hello))) => self.admit(host, &mut connection, &hello),
            // A process that is stopped before its hello must not keep a spare descriptor.
            Err(Errno::AGAIN) => host.reserve.refill().map(|()| true),
            Ok(None) => Ok(false),
            Ok(Some(Message::OtherLayout(_))) => {
                let _ = epoll::delete(&host.service.listeners.epoll, &**connection.socket);
                return self.events.other_layouts.push(connection);
            }
            _ => Err(Errno::BADMSG),
        };
        match admission {
            Ok(true) => drop(self.connections.insert(connection.token, connection)),
            Ok(false) => self.close(host, connection),
            Err(errno) => {
                if errno == Errno::MFILE && !std::mem::replace(&mut self.is_refusing, true) {
                    let reason = Error::from(errno).0.reason;
                    announce(format_args!("cannot admit another process: {reason}"));
                }
                let _ = Message::Refusal(errno).send(&connection.socket, &[]);
                self.close(host, connection);
            }
        }
    }

    /// Returns whether the connection is kept. If two processes connect to each other at once, the
    /// lower range's connection is kept.
    fn admit(
        &mut self,
        host: &Host,
        connection: &mut Connection,
        hello: &Hello,
    ) -> Result<bool, Errno> {
        let range = hello.range;
        message::consume(&connection.socket);
        if hello.nonce == host.nonce {
            // It is the other end of our connection to ourselves.
            connection.range = Some(range);
            return host.reserve.refill().map(|()| true);
        }
        if let Some(&token) = self.by_range.get(&range) {
            self.serve(host, token);
        }
        let crossed = self.at(range).filter(|it| it.is_unanswered).map(|it| it.token);
        if has_hung_up(&connection.socket) || (crossed.is_some() && host.range < range) {
            return Ok(false);
        }
        if let Some(ours) = crossed.and_then(|token| self.connections.remove(&token)) {
            self.close(host, ours);
        }
        connection.placeholder = Some(host.reserve.placeholder()?);
        (connection.range, self.is_refusing) = (Some(range), false);
        // An earlier one that is still open is that of a dead process which had the range.
        let earlier = self.by_range.insert(range, connection.token);
        if let Some(earlier) = earlier.and_then(|token| self.connections.get_mut(&token)) {
            self.unconnected.extend(earlier.pending_contact());
            earlier.contact = Weak::new();
        }
        Ok(true)
    }
}

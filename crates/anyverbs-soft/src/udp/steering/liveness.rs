//! Detecting that a member has joined or ended, without its help.
//!
//! Each member listens on a name, connects to every other and sends its id, and the other connects
//! back. A connection ends when the other's last descriptor is closed, whether or not it was ever
//! accepted.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};

use crate::host::handshake::{self, RANGES, SOCKET_FLAGS};
use crate::host::names;

/// The epoll token of our own connection is the other's id. That of an accepted one is its
/// descriptor plus `ACCEPTED`.
pub(super) const NOT_A_CONNECTION: EventData = EventData::new_u64(0);
const ACCEPTED: u64 = 1 << 32;

/// How many events and connections are handled at a time.
const BATCH: usize = 256;

pub(super) struct Liveness {
    topic: String,
    id: u32,
    epoll: Arc<OwnedFd>,
    listener: OwnedFd,
    /// The other members, each with our connection to it, unless that has failed.
    members: BTreeMap<u32, Option<OwnedFd>>,
    accepted: HashMap<u64, OwnedFd>,
    /// Whether connections may be waiting that no event will report.
    is_behind: bool,
    has_lost_one: bool,
}

fn name(topic: &str, id: u32) -> String {
    format!("{topic}/{id}/watch")
}

impl Liveness {
    pub(super) fn new(topic: &str, id: u32, epoll: Arc<OwnedFd>) -> Result<Self, Errno> {
        let listener = names::bind(SocketType::SEQPACKET, handshake::socket, name(topic, id))?;
        net::listen(&listener, 4096)?;
        // Edge-triggered, or running out of descriptors would keep us awake.
        epoll::add(&epoll, &listener, NOT_A_CONNECTION, EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            topic: topic.into(),
            id,
            epoll,
            listener,
            members: BTreeMap::new(),
            accepted: HashMap::new(),
            is_behind: false,
            has_lost_one: false,
        })
    }

    pub(super) fn name(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// The other members' ids.
    pub(super) fn others(&self) -> impl ExactSizeIterator<Item = u32> {
        self.members.keys().copied()
    }

    /// Whether a member may have gone since this was last asked.
    pub(super) fn take_loss(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_one)
    }

    /// Whether a member could end unnoticed, so that [`Self::reconnect`] is needed.
    pub(super) fn has_gaps(&self) -> bool {
        self.is_behind || self.members.values().any(Option::is_none)
    }

    pub(super) fn reconnect(&mut self) {
        for id in self.others().collect::<Vec<_>>() {
            self.add(id);
        }
    }

    /// Connects to `id`, if it is a member.
    pub(super) fn add(&mut self, id: u32) {
        if id == self.id || matches!(self.members.get(&id), Some(Some(_))) {
            return;
        }
        match self.connect(id) {
            Err(Errno::CONNREFUSED) => {
                self.has_lost_one |= self.members.remove(&id).is_some();
            }
            connection => drop(self.members.insert(id, connection.ok())),
        }
    }

    fn connect(&self, id: u32) -> Result<OwnedFd, Errno> {
        let connection = names::connect(handshake::socket, &names::own(name(&self.topic, id)))?;
        // If the connection has ended already, the event says so.
        let _ = net::send(&connection, &self.id.to_ne_bytes(), SendFlags::NOSIGNAL);
        epoll::add(&self.epoll, &connection, EventData::new_u64(id.into()), EventFlags::IN)?;
        Ok(connection)
    }

    pub(super) fn read_events(&mut self) {
        self.accept();
        for token in crate::os::epoll::wait::<BATCH>(self.epoll.as_fd(), Some(Duration::ZERO)) {
            match token {
                // A connection may have come since we looked, and this was its only event.
                0 => self.accept(),
                token @ ACCEPTED.. => self.read_id(token),
                id => {
                    let connection = self.members.get_mut(&(id as u32)).and_then(Option::take);
                    self.hang_up(connection);
                    // A forked child may still hold its socket, and then holds its name too.
                    self.add(id as u32);
                }
            }
        }
    }

    fn accept(&mut self) {
        self.is_behind = true;
        for _ in 0..BATCH {
            let socket = match net::accept_with(&self.listener, SOCKET_FLAGS) {
                Ok(socket) => socket,
                Err(error) => return self.is_behind = error != Errno::AGAIN,
            };
            let token = ACCEPTED + socket.as_raw_fd() as u64;
            if handshake::identify(&socket).is_ok()
                && epoll::add(&self.epoll, &socket, EventData::new_u64(token), EventFlags::IN)
                    .is_ok()
            {
                self.accepted.insert(token, socket);
            }
        }
    }

    fn read_id(&mut self, token: u64) {
        let Some(socket) = self.accepted.get(&token) else { return };
        let mut id = [0; 4];
        let received = net::recv(socket, &mut id, RecvFlags::empty());
        match (received, u32::from_ne_bytes(id)) {
            (Err(Errno::AGAIN), _) => {}
            (Ok((4, _)), id @ 1..=RANGES) => self.add(id),
            _ => {
                let socket = self.accepted.remove(&token);
                self.hang_up(socket);
            }
        }
    }

    fn hang_up(&mut self, connection: Option<OwnedFd>) {
        // A close alone would leave it reporting for as long as a forked child has it.
        let _ = connection.map(|connection| epoll::delete(&self.epoll, connection));
        self.has_lost_one = true;
    }
}

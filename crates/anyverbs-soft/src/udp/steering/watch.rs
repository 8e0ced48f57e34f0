//! Hearing that a member has come or gone, without its help.
//!
//! Each member listens on a name, calls every other and says its seat, and is called back. A call
//! ends when the last holder of the other's descriptors does, whether or not it was ever accepted.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};

use crate::host::handshake::{self, RANGES, SOCKET_FLAGS};
use crate::host::names;

/// Our calls have their seat for a token, and calls to us their descriptor plus `CALLER`.
pub(super) const NOT_A_CONNECTION: EventData = EventData::new_u64(0);
const CALLER: u64 = 1 << 32;

/// How much is taken on at a time.
const BATCH: usize = 256;

pub(super) struct Watch {
    topic: String,
    seat: u32,
    epoll: Arc<OwnedFd>,
    listener: OwnedFd,
    /// The other members, each with our call unless that has yet to get through.
    members: BTreeMap<u32, Option<OwnedFd>>,
    callers: HashMap<u64, OwnedFd>,
    /// Whether calls to us may be waiting that no event will report.
    is_behind: bool,
    has_lost_one: bool,
}

fn name(topic: &str, seat: u32) -> String {
    format!("{topic}/{seat}/watch")
}

impl Watch {
    pub(super) fn new(topic: &str, seat: u32, epoll: Arc<OwnedFd>) -> Result<Self, Errno> {
        let listener = names::bind(SocketType::SEQPACKET, handshake::socket, name(topic, seat))?;
        net::listen(&listener, 4096)?;
        // Edge-triggered, or running out of descriptors would keep us awake.
        epoll::add(&epoll, &listener, NOT_A_CONNECTION, EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            topic: topic.into(),
            seat,
            epoll,
            listener,
            members: BTreeMap::new(),
            callers: HashMap::new(),
            is_behind: false,
            has_lost_one: false,
        })
    }

    pub(super) fn name(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// The other members' seats.
    pub(super) fn others(&self) -> impl ExactSizeIterator<Item = u32> {
        self.members.keys().copied()
    }

    /// Whether a member may have gone since this was last asked.
    pub(super) fn take_loss(&mut self) -> bool {
        std::mem::take(&mut self.has_lost_one)
    }

    /// Whether a member could go unheard, so that [`Self::mend`] is needed.
    pub(super) fn has_gaps(&self) -> bool {
        self.is_behind || self.members.values().any(Option::is_none)
    }

    pub(super) fn mend(&mut self) {
        for seat in self.others().collect::<Vec<_>>() {
            self.add(seat);
        }
    }

    /// Watches `seat`, if it is a member.
    pub(super) fn add(&mut self, seat: u32) {
        if seat == self.seat || matches!(self.members.get(&seat), Some(Some(_))) {
            return;
        }
        match self.call(seat) {
            Err(Errno::CONNREFUSED) => {
                self.has_lost_one |= self.members.remove(&seat).is_some();
            }
            call => drop(self.members.insert(seat, call.ok())),
        }
    }

    fn call(&self, seat: u32) -> Result<OwnedFd, Errno> {
        let call = names::call(handshake::socket, &names::own(name(&self.topic, seat)))?;
        // If the call has ended already, the event says so.
        let _ = net::send(&call, &self.seat.to_ne_bytes(), SendFlags::NOSIGNAL);
        epoll::add(&self.epoll, &call, EventData::new_u64(seat.into()), EventFlags::IN)?;
        Ok(call)
    }

    pub(super) fn take_news(&mut self) {
        self.accept();
        for token in crate::os::epoll::wait::<BATCH>(self.epoll.as_fd(), Some(Duration::ZERO)) {
            match token {
                // A call may have come since we looked, and this was its only event.
                0 => self.accept(),
                token @ CALLER.. => self.hear(token),
                seat => {
                    let call = self.members.get_mut(&(seat as u32)).and_then(Option::take);
                    self.hang_up(call);
                    // A forked child may still hold its socket, and then holds its name too.
                    self.add(seat as u32);
                }
            }
        }
    }

    fn accept(&mut self) {
        self.is_behind = true;
        for _ in 0..BATCH {
            let caller = match net::accept_with(&self.listener, SOCKET_FLAGS) {
                Ok(caller) => caller,
                Err(error) => return self.is_behind = error != Errno::AGAIN,
            };
            let token = CALLER + caller.as_raw_fd() as u64;
            if handshake::identify(&caller).is_ok()
                && epoll::add(&self.epoll, &caller, EventData::new_u64(token), EventFlags::IN)
                    .is_ok()
            {
                self.callers.insert(token, caller);
            }
        }
    }

    fn hear(&mut self, token: u64) {
        let Some(caller) = self.callers.get(&token) else { return };
        let mut seat = [0; 4];
        let received = net::recv(caller, &mut seat, RecvFlags::empty());
        match (received, u32::from_ne_bytes(seat)) {
            (Err(Errno::AGAIN), _) => {}
            (Ok((4, _)), seat @ 1..=RANGES) => self.add(seat),
            _ => {
                let caller = self.callers.remove(&token);
                self.hang_up(caller);
            }
        }
    }

    fn hang_up(&mut self, connection: Option<OwnedFd>) {
        // A close alone would leave it reporting for as long as a forked child has it.
        let _ = connection.map(|connection| epoll::delete(&self.epoll, connection));
        self.has_lost_one = true;
    }
}

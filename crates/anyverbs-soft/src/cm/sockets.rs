//! The descriptors that the connection manager waits on, behind one for the service thread.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyverbs_proto::cm::Mad;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketType};

use super::local;
use super::route::Route;
use crate::host::handshake::{SOCKET_FLAGS, close_on_fork_socket, identify};
use crate::host::{Reserve, names};
use crate::os::{CloseOnFork, fd};

/// The backlog of a listening socket.
const QUEUE: usize = 4096;
/// How many are accepted at a time, so that a flood leaves time for the queue pairs.
const BATCH: usize = 64;
const TIMER: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The process's own socket, or a listening id's.
    Listening,
    /// A connection that brings one MAD.
    Accepted,
    /// Its holder reads it.
    Watched,
}

/// A socket that is waited on until its last holder drops it.
pub(super) struct Socket {
    fd: CloseOnFork,
    role: Role,
    epoll: Arc<OwnedFd>,
}

impl Socket {
    pub(super) fn fd(&self) -> &OwnedFd {
        &self.fd
    }

    fn token(&self) -> u64 {
        self.fd.as_raw_fd() as u64
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.epoll, &*self.fd);
    }
}

type Messages = Vec<(Route, Box<Mad>)>;

pub(super) struct Sockets {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    deadline: Option<Instant>,
    by_fd: HashMap<u64, Weak<Socket>>,
    by_name: HashMap<String, Weak<Socket>>,
    own: Option<Arc<Socket>>,
    /// The connections whose MAD has yet to come, oldest first.
    accepted: Vec<Arc<Socket>>,
    reserve: Arc<Reserve>,
}

impl Sockets {
    pub(super) fn new(own: &str, reserve: &Arc<Reserve>) -> Result<Self, Errno> {
        let mut this = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?.into(),
            timer: fd::timerfd()?,
            deadline: None,
            by_fd: HashMap::new(),
            by_name: HashMap::new(),
            own: None,
            accepted: Vec::new(),
            reserve: Arc::clone(reserve),
        };
        epoll::add(&this.epoll, &this.timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        this.open_own(own).map(|()| this)
    }

    /// Opens the process's socket under the present user's name. No earlier socket is reused from
    /// now on.
    pub(super) fn open_own(&mut self, own: &str) -> Result<(), Errno> {
        self.by_name.clear();
        self.own = Some(self.listen(own)?);
        Ok(())
    }

    /// Readable while there is something to [`Self::collect`], or the timer has run out.
    pub(super) fn fd(&self) -> &OwnedFd {
        &self.epoll
    }

    pub(super) fn set_timer(&mut self, deadline: Option<Instant>) {
        if std::mem::replace(&mut self.deadline, deadline) != deadline {
            fd::set_timer(&self.timer, deadline);
        }
    }

    /// Listens for the MADs to `name`.
    pub(super) fn listen(&mut self, name: &str) -> Result<Arc<Socket>, Errno> {
        if let Some(socket) = self.by_name.get(name).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let socket = names::bind(SocketType::SEQPACKET, close_on_fork_socket, name)?;
        net::listen(&*socket, QUEUE as i32)?;
        let socket = self.add(socket, Role::Listening)?;
        self.by_name.retain(|_, socket| socket.strong_count() > 0);
        self.by_name.insert(name.to_owned(), Arc::downgrade(&socket));
        Ok(socket)
    }

    /// Has the service thread woken while `fd` is readable or has an error.
    pub(super) fn watch(&mut self, fd: CloseOnFork) -> Result<Arc<Socket>, Errno> {
        self.add(fd, Role::Watched)
    }

    fn add(&mut self, fd: CloseOnFork, role: Role) -> Result<Arc<Socket>, Errno> {
        let socket = Arc::new(Socket { fd, role, epoll: Arc::clone(&self.epoll) });
        let token = socket.token();
        epoll::add(&self.epoll, &*socket.fd, EventData::new_u64(token), EventFlags::IN)?;
        self.by_fd.insert(token, Arc::downgrade(&socket));
        Ok(socket)
    }

    pub(super) fn collect(&mut self) -> Messages {
        let mut messages = Vec::new();
        let tokens = crate::os::epoll::wait::<16>(self.epoll.as_fd(), Some(Duration::ZERO));
        // They are held from here on, so that no new socket takes the number of one.
        let ready: Vec<_> = tokens.filter_map(|token| self.by_fd.get(&token)?.upgrade()).collect();
        for socket in ready {
            match socket.role {
                Role::Listening => self.admit(&socket, BATCH, &mut messages),
                Role::Accepted => self.read_accepted(&mut messages),
                Role::Watched => {}
            }
        }
        // A connection may have used a spare descriptor.
        let _ = self.reserve.refill();
        messages
    }

    pub(super) fn drain_own(&mut self) -> Messages {
        let mut messages = Vec::new();
        self.read_accepted(&mut messages);
        self.own.clone().inspect(|socket| self.admit(socket, QUEUE + 1, &mut messages));
        messages
    }

    fn admit(&mut self, socket: &Socket, limit: usize, messages: &mut Messages) {
        for _ in 0..limit {
            let accept = || net::accept_with(&*socket.fd, SOCKET_FLAGS).map(CloseOnFork::new);
            // Connections keep at most one of the spare descriptors.
            match if self.accepted.is_empty() { self.reserve.attempt(accept) } else { accept() } {
                Ok(connection) if identify(&connection).is_ok() => {
                    let connection = self.add(connection, Role::Accepted);
                    self.accepted.extend(connection);
                    self.read_accepted(messages);
                }
                Ok(_) => {}
                Err(Errno::AGAIN) => return,
                // The connection stays in the backlog until a descriptor is free.
                Err(_) => return thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    /// Reads the oldest first, which keeps each sender's MADs in order.
    fn read_accepted(&mut self, messages: &mut Messages) {
        for connection in std::mem::take(&mut self.accepted) {
            match local::read(&connection.fd) {
                Ok(message) => messages.push(message),
                Err(Errno::AGAIN) => self.accepted.push(connection),
                Err(_) => {}
            }
        }
    }
}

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
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::post;
use super::route::Route;
use crate::host::handshake::{SOCKET_FLAGS, close_on_fork_socket, identify};
use crate::host::{Reserve, names};
use crate::os::CloseOnFork;

/// How many letters the kernel holds at a door.
const QUEUE: usize = 4096;
/// How many are taken in a turn, so that a flood leaves time for the queue pairs.
const BATCH: usize = 64;
const TIMER: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Where letters come: the host's mailbox, or a listener's.
    Door,
    /// Someone who came to a door.
    Caller,
}

/// A socket that is waited on until its last holder drops it.
pub(super) struct Socket {
    fd: CloseOnFork,
    role: Role,
    epoll: Arc<OwnedFd>,
}

impl Socket {
    fn token(&self) -> u64 {
        self.fd.as_raw_fd() as u64
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = epoll::delete(&self.epoll, &*self.fd);
    }
}

type Letters = Vec<(Route, Box<Mad>)>;

pub(super) struct Sockets {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    deadline: Option<Instant>,
    by_fd: HashMap<u64, Weak<Socket>>,
    by_name: HashMap<String, Weak<Socket>>,
    mailbox: Option<Arc<Socket>>,
    /// Callers who have yet to speak, oldest first.
    callers: Vec<Arc<Socket>>,
    reserve: Arc<Reserve>,
}

impl Sockets {
    pub(super) fn new(mailbox: &str, reserve: &Arc<Reserve>) -> Result<Self, Errno> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let mut this = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?.into(),
            timer: time::timerfd_create(TimerfdClockId::Monotonic, flags)?,
            deadline: None,
            by_fd: HashMap::new(),
            by_name: HashMap::new(),
            mailbox: None,
            callers: Vec::new(),
            reserve: Arc::clone(reserve),
        };
        epoll::add(&this.epoll, &this.timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        this.open_mailbox(mailbox).map(|()| this)
    }

    /// Opens the mailbox under the present user's name. From now on no earlier door is shared.
    pub(super) fn open_mailbox(&mut self, mailbox: &str) -> Result<(), Errno> {
        self.by_name.clear();
        self.mailbox = Some(self.door(mailbox)?);
        Ok(())
    }

    /// Readable while there is something to [`Self::collect`], or the timer has run out.
    pub(super) fn fd(&self) -> &OwnedFd {
        &self.epoll
    }

    pub(super) fn set_timer(&mut self, deadline: Option<Instant>) {
        if std::mem::replace(&mut self.deadline, deadline) != deadline {
            // Zero stops the timer.
            let wait = deadline.map(|at| (at - Instant::now()).max(Duration::from_nanos(1)));
            let it_value = wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default();
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
        }
    }

    /// Takes the letters for `name`.
    pub(super) fn door(&mut self, name: &str) -> Result<Arc<Socket>, Errno> {
        if let Some(socket) = self.by_name.get(name).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let socket = names::bind(SocketType::SEQPACKET, close_on_fork_socket, name)?;
        net::listen(&*socket, QUEUE as i32)?;
        let socket = self.add(socket, Role::Door)?;
        self.by_name.retain(|_, socket| socket.strong_count() > 0);
        self.by_name.insert(name.to_owned(), Arc::downgrade(&socket));
        Ok(socket)
    }

    fn add(&mut self, fd: CloseOnFork, role: Role) -> Result<Arc<Socket>, Errno> {
        let socket = Arc::new(Socket { fd, role, epoll: Arc::clone(&self.epoll) });
        let token = socket.token();
        epoll::add(&self.epoll, &*socket.fd, EventData::new_u64(token), EventFlags::IN)?;
        self.by_fd.insert(token, Arc::downgrade(&socket));
        Ok(socket)
    }

    pub(super) fn collect(&mut self) -> Letters {
        let mut letters = Vec::new();
        let tokens = crate::os::epoll::wait::<16>(self.epoll.as_fd(), Some(Duration::ZERO));
        // They are held from here on, so that no new socket takes the number of one.
        let ready: Vec<_> = tokens.filter_map(|token| self.by_fd.get(&token)?.upgrade()).collect();
        for socket in ready {
            match socket.role {
                Role::Door => self.admit(&socket, BATCH, &mut letters),
                Role::Caller => self.hear_callers(&mut letters),
            }
        }
        // A caller may have had a spare's place.
        let _ = self.reserve.refill();
        letters
    }

    pub(super) fn empty_mailbox(&mut self) -> Letters {
        let mut letters = Vec::new();
        self.hear_callers(&mut letters);
        self.mailbox.clone().inspect(|door| self.admit(door, QUEUE + 1, &mut letters));
        letters
    }

    fn admit(&mut self, door: &Socket, limit: usize, letters: &mut Letters) {
        for _ in 0..limit {
            let accept = || net::accept_with(&*door.fd, SOCKET_FLAGS).map(CloseOnFork::new);
            // Callers keep at most one of the spare descriptors.
            match if self.callers.is_empty() { self.reserve.attempt(accept) } else { accept() } {
                Ok(caller) if identify(&caller).is_ok() => {
                    let caller = self.add(caller, Role::Caller);
                    self.callers.extend(caller);
                    self.hear_callers(letters);
                }
                Ok(_) => {}
                Err(Errno::AGAIN) => return,
                // The caller stays in the queue until a descriptor is free.
                Err(_) => return thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    /// In the order of their coming, which keeps each sender's letters in order.
    fn hear_callers(&mut self, letters: &mut Letters) {
        for caller in std::mem::take(&mut self.callers) {
            match post::read(&caller.fd) {
                Ok(letter) => letters.push(letter),
                Err(Errno::AGAIN) => self.callers.push(caller),
                Err(_) => {}
            }
        }
    }
}

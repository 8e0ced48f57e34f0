//! Descriptors that the service thread watches for other modules.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, EventData, EventFlags};

use rustix::io::Errno;

use crate::error::Result;
use crate::os::{CloseOnFork, unpoisoned};

/// The tokens from here on are listeners'.
pub(super) const FIRST_TOKEN: u64 = 1 << 63;

type Handler = Arc<dyn Fn() + Send + Sync>;

pub(super) struct Listeners {
    /// What the service thread sleeps on.
    pub(super) epoll: OwnedFd,
    handlers: Mutex<HashMap<u64, Handler>>,
    next_token: AtomicU64,
}

/// Dropping it ends the watch, though a call that has begun runs to its end.
pub(crate) struct Listening {
    listeners: Arc<Listeners>,
    /// A duplicate, since a closed descriptor cannot be taken out of the set.
    fd: CloseOnFork,
    token: u64,
}

impl Listeners {
    pub(super) fn new() -> Result<Arc<Self>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Arc::new(Self { epoll, handlers: Mutex::default(), next_token: FIRST_TOKEN.into() }))
    }

    pub(super) fn add(self: &Arc<Self>, fd: impl AsFd, handler: Handler) -> Result<Listening> {
        let (fd, token) = (fd.as_fd().try_clone_to_owned()?, self.next_token.fetch_add(1, Relaxed));
        unpoisoned(self.handlers.lock()).insert(token, handler);
        let listening = Listening { listeners: Arc::clone(self), fd: CloseOnFork::new(fd), token };
        listening.unmute()?;
        Ok(listening)
    }

    pub(super) fn call(&self, token: u64) {
        let handler = unpoisoned(self.handlers.lock()).get(&token).cloned();
        handler.inspect(|handler| handler());
    }
}

impl Listening {
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Stops the descriptor from waking the thread. It leaves the epoll set, whose callback would
    /// cost each packet time.
    pub(crate) fn mute(&self) {
        let _ = epoll::delete(&self.listeners.epoll, self.fd());
    }

    pub(crate) fn unmute(&self) -> Result<(), Errno> {
        epoll::add(&self.listeners.epoll, self.fd(), EventData::new_u64(self.token), EventFlags::IN)
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.mute();
        // The handler may own other listeners, so it is dropped outside the lock.
        let handler = unpoisoned(self.listeners.handlers.lock()).remove(&self.token);
        drop(handler);
    }
}

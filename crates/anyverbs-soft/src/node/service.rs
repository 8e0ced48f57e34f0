//! The service thread: it admits guests, works for queue pairs that nobody polls, and keeps time.
//!
//! It never spins, because it may share a core with the program, and it does not wake at all
//! while there is nothing to do.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io::Errno;
use rustix::net::accept_with;

use super::Node;
use super::guest::Guest;
use super::handshake::{self, SOCKET_FLAGS};
use crate::error::Result;
use crate::os::{process, unpoisoned};
use crate::qp::Qp;
use crate::shm::Doorbell;

const WAKER: u64 = 0;
const LISTENER: u64 = 1;

/// The part that other threads use.
pub(crate) struct Service {
    pub(super) waker: OwnedFd,
    /// Queue pairs that are to be ticked from now on.
    newcomers: Mutex<Vec<Arc<Qp>>>,
    /// Whether a tick is due soon, so that a newcomer need not wake the thread.
    ticking: AtomicBool,
    stopping: AtomicBool,
}

impl Service {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            newcomers: Mutex::default(),
            ticking: false.into(),
            stopping: false.into(),
        })
    }

    /// Has [`Qp::tick`] called until it declines.
    pub(crate) fn watch(&self, qp: Arc<Qp>) {
        let mut newcomers = unpoisoned(self.newcomers.lock());
        newcomers.push(qp);
        if !self.ticking.swap(true, Ordering::Relaxed) {
            signal(&self.waker);
        }
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        signal(&self.waker);
    }
}

/// Has the service thread behind `bell` and `waker` look at one of its queue pairs.
pub(super) fn wake(bell: &Doorbell, waker: &OwnedFd, qp_num: u32) {
    bell.ring(qp_num);
    if bell.disarm() {
        signal(waker);
    }
}

fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}

pub(super) fn spawn(node: Arc<Node>, listener: OwnedFd) -> Result<JoinHandle<()>> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    // Edge-triggered, each write is reported and the counter need never be read.
    let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(&epoll, &node.service.waker, epoll::EventData::new_u64(WAKER), edges)?;
    epoll::add(&epoll, &listener, epoll::EventData::new_u64(LISTENER), epoll::EventFlags::IN)?;
    let (started, has_started) = mpsc::sync_channel(1);
    let thread = process::spawn_without_signals("anyverbs", move || {
        node.directory.lifeline.hold(|| {
            let _ = started.send(());
            let door =
                Door { node: &node, epoll, listener, callers: HashMap::new(), token: LISTENER };
            run(&node, door);
        });
        unpoisoned(node.service.newcomers.lock()).clear();
    })?;
    let _ = has_started.recv();
    Ok(thread)
}

fn run(node: &Node, mut door: Door) {
    let bell = &node.directory.service;
    let mut clock = Clock::default();
    while !node.service.stopping.load(Ordering::Acquire) {
        bell.answer(|index| {
            clock.missed.extend(node.qps.get(index).filter(|qp| !qp.serve()));
        });
        let mut sleep = clock.advance(&node.service);
        bell.arm();
        if bell.is_rung() {
            sleep = Some(Duration::ZERO);
        }
        door.wait(sleep);
    }
}

/// Ticks the queue pairs that have work outstanding. No timer is armed per message.
#[derive(Default)]
struct Clock {
    watched: Vec<Arc<Qp>>,
    /// Those that asked for service while their lock was taken.
    missed: Vec<Arc<Qp>>,
    due: Option<Instant>,
}

impl Clock {
    /// Returns how long the thread may sleep.
    fn advance(&mut self, service: &Service) -> Option<Duration> {
        let now = Instant::now();
        let mut pause = None;
        if self.due.is_some_and(|due| due <= now) {
            self.missed.retain(|qp| !qp.serve());
            self.watched.retain(|qp| {
                let wanted = qp.tick(now);
                pause = pause.into_iter().chain(wanted).min();
                wanted.is_some()
            });
            // With very many queue pairs, ticking must not take over the core.
            self.due = pause.map(|pause| now + pause.max(20 * now.elapsed()));
        }
        let mut newcomers = unpoisoned(service.newcomers.lock());
        let soon = now + Qp::TICK;
        if !newcomers.is_empty() || !self.missed.is_empty() {
            self.watched.append(&mut newcomers);
            self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
        }
        service.ticking.store(self.due.is_some_and(|due| due <= soon), Ordering::Relaxed);
        self.due.map(|due| due.saturating_duration_since(now))
    }
}

/// Admits guests and sees them out.
struct Door<'a> {
    node: &'a Node,
    epoll: OwnedFd,
    listener: OwnedFd,
    /// Connections whose greeting has not come yet, by token.
    callers: HashMap<u64, OwnedFd>,
    token: u64,
}

impl Door<'_> {
    fn wait(&mut self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut events = [MaybeUninit::uninit(); 16];
        let events = epoll::wait(&self.epoll, &mut events, limit.as_ref());
        self.node.directory.service.disarm();
        for event in events.map_or(&mut [][..], |(events, _)| events) {
            match event.data.u64() {
                WAKER => {}
                LISTENER => self.accept(),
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
        let token = epoll::EventData::new_u64(token);
        epoll::add(&self.epoll, &fd, token, once)
            .or_else(|_| epoll::modify(&self.epoll, &fd, token, once))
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
        let Ok(guest) = Guest::greeted(self.node, socket).map(Arc::new) else { return };
        self.node.guests.insert(token, Arc::clone(&guest));
        let mut fds = guest.pidfd.iter().chain([&guest.socket]);
        if fds.any(|fd| self.listen_to(fd, token).is_err()) || guest.answer(self.node).is_err() {
            self.node.guests.remove(token);
        }
    }

    fn see_out(&self, token: u64) {
        if let Some(guest) = self.node.guests.remove(token).filter(|guest| guest.is_dead()) {
            self.node.peers.mourn(guest.greeting.range, guest.greeting.nonce);
        }
    }
}

//! The service thread: it admits guests, works for queue pairs that nobody polls, and keeps time.
//!
//! It never spins, because it may share a core with the program, and it does not wake at all
//! while there is nothing to do.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::ClockId;

use super::Node;
use super::door::Door;
use super::listeners::{Listeners, Listening};
use crate::error::{Error, Result};
use crate::os::{self, process, unpoisoned};
use crate::qp::Qp;
use crate::shm::Directory;

thread_local! {
    static IS_SERVICE: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_this_thread() -> bool {
    IS_SERVICE.get()
}

type Alarm = (Instant, Box<dyn FnOnce() + Send>);

/// The part that other threads use.
pub(crate) struct Service {
    pub(super) waker: Arc<OwnedFd>,
    /// Queue pairs that are to be ticked from now on.
    newcomers: Mutex<Vec<Arc<Qp>>>,
    /// Whether a tick is due soon, so that a newcomer need not wake the thread.
    ticking: AtomicBool,
    alarms: Mutex<Vec<Alarm>>,
    pub(super) listeners: Arc<Listeners>,
    stopping: AtomicBool,
}

impl Service {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into(),
            newcomers: Mutex::default(),
            ticking: false.into(),
            alarms: Mutex::default(),
            listeners: Listeners::new()?,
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

    /// Has `action` run after `delay`.
    pub(crate) fn set_alarm(&self, delay: Duration, action: impl FnOnce() + Send + 'static) {
        unpoisoned(self.alarms.lock()).push((Instant::now() + delay, Box::new(action)));
        if !is_this_thread() {
            signal(&self.waker);
        }
    }

    /// Has `handler` called while `fd` is readable.
    pub(crate) fn listen(
        &self,
        fd: impl AsFd,
        handler: impl Fn() + Send + Sync + 'static,
    ) -> Result<Listening> {
        self.listeners.add(fd, Arc::new(handler))
    }

    /// Runs the alarms that are due, and returns the time until the next.
    fn sound_alarms(&self) -> Option<Duration> {
        let mut alarms = unpoisoned(self.alarms.lock());
        let now = (!alarms.is_empty()).then(Instant::now)?;
        let due: Vec<_> = alarms.extract_if(.., |(at, _)| *at <= now).collect();
        drop(alarms);
        due.into_iter().for_each(|(_, action)| action());
        unpoisoned(self.alarms.lock()).iter().map(|(at, _)| at.saturating_duration_since(now)).min()
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        signal(&self.waker);
    }
}

/// Has the service thread behind `directory`, or its deputy, look at a queue pair. `signal` ends
/// that thread's sleep.
pub(super) fn wake(directory: &Directory, qp_num: u32, signal: impl FnOnce()) {
    directory.service.ring(qp_num);
    if !directory.deputy.rouse() && directory.service.disarm() {
        signal();
    }
}

pub(super) fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}

pub(super) fn spawn(node: Arc<Node>) -> Result<JoinHandle<()>> {
    let door = Door::new(Arc::clone(&node))?;
    let start = Arc::new(Barrier::new(2));
    let started = Arc::clone(&start);
    let thread = process::spawn_without_signals("anyverbs", move || {
        IS_SERVICE.set(true);
        node.directory.lifeline.hold(|| {
            started.wait();
            run(&node, door);
        });
        unpoisoned(node.service.newcomers.lock()).clear();
        let alarms = std::mem::take(&mut *unpoisoned(node.service.alarms.lock()));
        drop(alarms);
    });
    let thread = thread.map_err(|_| Error::no_thread())?;
    start.wait();
    Ok(thread)
}

fn run(node: &Node, mut door: Door) {
    let bell = &node.directory.service;
    let mut clock = Clock::default();
    while !node.service.stopping.load(Ordering::Acquire) {
        bell.answer(|index| {
            clock.missed.extend(node.qps.get(index).filter(|qp| !qp.serve()));
        });
        let pauses = [
            door.serve(),
            clock.advance(&node.service, node.net.take_backlog()),
            node.service.sound_alarms(),
        ];
        let mut sleep = pauses.into_iter().flatten().min();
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
    /// How many turns the tick that is due has left to reading.
    deferrals: usize,
}

impl Clock {
    /// A turn reads at least what a tick of this many queue pairs sends again, and its answers.
    const QPS_PER_TURN: usize = 8;

    /// Whether a tick waits for the sockets to be read. They may hold the very answers that it
    /// would ask for again, and its packets would bury them deeper. A flood only delays it.
    fn defers(&mut self, has_backlog: bool) -> bool {
        let defers = has_backlog && self.deferrals < self.watched.len() / Self::QPS_PER_TURN;
        self.deferrals = if defers { self.deferrals + 1 } else { 0 };
        defers
    }

    /// Returns how long the thread may sleep.
    fn advance(&mut self, service: &Service, has_backlog: bool) -> Option<Duration> {
        let now = Instant::now();
        let mut pause = None;
        if self.due.is_some_and(|due| due <= now) && !self.defers(has_backlog) {
            let start = os::nanoseconds(ClockId::ThreadCPUTime);
            self.missed.retain(|qp| !qp.serve());
            self.watched.retain(|qp| {
                let wanted = qp.tick();
                pause = pause.into_iter().chain(wanted).min();
                wanted.is_some()
            });
            // With very many queue pairs, ticking must not take over the core. Time without a core
            // does not count, or a process that was stopped here would not tick again for long.
            let spent = Duration::from_nanos(os::nanoseconds(ClockId::ThreadCPUTime) - start);
            self.due = pause.map(|pause| now + pause.max(20 * spent));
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

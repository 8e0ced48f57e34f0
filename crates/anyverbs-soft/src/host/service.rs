//! The service thread: it admits peers, works for QPs that nobody polls, and runs the timers.
//!
//! It never spins, because it may share a core with the program, and it does not wake at all
//! while there is nothing to do.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::acceptor::Acceptor;
use super::listeners::{Listeners, Listening};
use super::{Host, ServiceEvents};
use crate::error::{Error, Result};
use crate::os::fd::{eventfd, signal};
use crate::os::{process, unpoisoned};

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
    tick_requests: Mutex<Vec<u32>>,
    /// Whether a tick is due soon, so that a request need not wake the thread.
    ticking: AtomicBool,
    alarms: Mutex<Vec<Alarm>>,
    pub(super) listeners: Arc<Listeners>,
    stopping: AtomicBool,
}

impl Service {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            waker: eventfd()?.into(),
            tick_requests: Mutex::default(),
            ticking: false.into(),
            alarms: Mutex::default(),
            listeners: Listeners::new()?,
            stopping: false.into(),
        })
    }

    /// Asks for a QP's timer to be run every [`TICK`](crate::limits::TICK).
    pub(crate) fn request_ticks(&self, qp_num: u32) {
        let mut requests = unpoisoned(self.tick_requests.lock());
        requests.push(qp_num);
        if !self.ticking.swap(true, Ordering::Relaxed) {
            signal(&self.waker);
        }
    }

    /// Gives those requests to `schedule`, which returns whether a tick is due soon.
    pub(crate) fn take_tick_requests(&self, schedule: impl FnOnce(Vec<u32>) -> bool) {
        let mut requests = unpoisoned(self.tick_requests.lock());
        self.ticking.store(schedule(std::mem::take(&mut requests)), Ordering::Relaxed);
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
    fn run_alarms(&self) -> Option<Duration> {
        let mut alarms = unpoisoned(self.alarms.lock());
        let now = (!alarms.is_empty()).then(Instant::now)?;
        let due: Vec<_> = alarms.extract_if(.., |(at, _)| *at <= now).collect();
        drop(alarms);
        due.into_iter().for_each(|(_, action)| action());
        unpoisoned(self.alarms.lock()).iter().map(|(at, _)| at.saturating_duration_since(now)).min()
    }
}

/// The part of the service thread's work that belongs to higher layers.
pub(crate) trait Worker: Send + 'static {
    /// Drains the directory's service doorbell.
    fn serve_qps(&mut self);

    /// Ends a round of the loop, and returns how long the thread may sleep.
    fn end_round(&mut self, events: &ServiceEvents) -> Option<Duration>;
}

pub(crate) struct ServiceThread {
    host: Arc<Host>,
    thread: JoinHandle<()>,
}

impl ServiceThread {
    pub(crate) fn start(host: &Arc<Host>, worker: impl Worker) -> Result<Self> {
        let acceptor = Acceptor::new(Arc::clone(host))?;
        let start = Arc::new(Barrier::new(2));
        let (started, own) = (Arc::clone(&start), Arc::clone(host));
        let thread = process::spawn_without_signals("anyverbs", move || {
            IS_SERVICE.set(true);
            own.directory.liveness.hold(|| {
                started.wait();
                run(&own, acceptor, worker);
            });
            let alarms = std::mem::take(&mut *unpoisoned(own.service.alarms.lock()));
            drop(alarms);
        });
        let thread = thread.map_err(|_| Error::no_thread())?;
        start.wait();
        Ok(Self { host: Arc::clone(host), thread })
    }

    /// Ends the thread, gives up the range and closes the connections.
    pub(crate) fn stop(self) {
        self.host.service.stopping.store(true, Ordering::Release);
        signal(&self.host.service.waker);
        let _ = self.thread.join();
        self.host.peers.stop(&self.host);
    }
}

fn run(host: &Host, mut acceptor: Acceptor, mut worker: impl Worker) {
    while !host.service.stopping.load(Ordering::Acquire) {
        worker.serve_qps();
        let (events, deadline) = acceptor.serve();
        let pauses = [deadline, worker.end_round(&events), host.service.run_alarms()];
        events.refuse_other_layouts();
        let sleep = pauses.into_iter().flatten().min();
        acceptor.wait(if host.directory.may_sleep() { sleep } else { Some(Duration::ZERO) });
    }
}

//! A device's events, which both the program and a draining queue pair wait for.
//!
//! The device has one stream of them. Other events that a queue pair reads before its own are
//! queued here, and keep the program's descriptor readable.

use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::raw::{Context, wait_for};
use crate::{Error, Event, EventKind, Result, lock};

/// How soon a queue pair notices that another thread has read its event.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct EventQueue {
    context: Arc<Context>,
    /// An eventfd that counts the kept events.
    kept_fd: OwnedFd,
    /// Readable when `kept_fd` or the device's own descriptor is.
    epoll_fd: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    kept: VecDeque<Event>,
    /// The queue pairs that have reached their last request since they were reset.
    finished: HashSet<u32>,
}

impl EventQueue {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let make = || -> rustix::io::Result<Self> {
            let kept_fd = eventfd(
                0,
                EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK,
            )?;
            let epoll_fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for source in [kept_fd.as_fd(), context.event_fd()] {
                epoll::add(&epoll_fd, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            Ok(Self { context: Arc::clone(context), kept_fd, epoll_fd, state: Mutex::default() })
        };
        make().map_err(|errno| Error::io("open the device", errno))
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.epoll_fd.as_fd()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn read(&self, state: &mut State) -> Result<Option<Event>> {
        let event = self.context.take_event()?;
        state.finished.extend(event.and_then(last_wqe_qp));
        Ok(event)
    }

    pub(super) fn next(&self, timeout: Duration) -> Result<Option<Event>> {
        wait_for(self.fd(), timeout, || {
            let mut state = self.state();
            let Some(event) = state.kept.pop_front() else { return self.read(&mut state) };
            let _ = rustix::io::read(&self.kept_fd, &mut [0; 8]);
            Ok(Some(event))
        })
    }

    /// Waits until a queue pair in Error takes no more from its shared receive queue, or for
    /// `timeout`.
    pub(crate) fn await_last_request(&self, qp_num: u32, timeout: Duration) {
        let start = Instant::now();
        while !self.state().finished.contains(&qp_num) {
            let read = wait_for(self.context.event_fd(), POLL_INTERVAL, || {
                let mut state = self.state();
                let Some(event) = self.read(&mut state)? else { return Ok(None) };
                if last_wqe_qp(event) != Some(qp_num) {
                    state.kept.push_back(event);
                    let _ = rustix::io::write(&self.kept_fd, &1_u64.to_ne_bytes());
                }
                Ok(Some(()))
            });
            if read.is_err() || start.elapsed() > timeout {
                return;
            }
        }
    }

    /// The queue pair has been reset or destroyed.
    pub(crate) fn forget(&self, qp_num: u32) {
        self.state().finished.remove(&qp_num);
    }
}

fn last_wqe_qp(event: Event) -> Option<u32> {
    event.qp_num.filter(|_| event.kind == EventKind::LastRequestReached)
}

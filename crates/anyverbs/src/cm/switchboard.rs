//! A device's one event channel, and the thread that passes its events to their lines.
//!
//! The thread sleeps between events. It is what lets a peer's disconnection flush a queue pair
//! whose program is waiting for something else.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use super::line::{End, Line, Shared};
use crate::raw::{CmEvent, CmId, EventChannel, Token};
use crate::{Device, Error, ErrorKind, Result, lock};

const START: &str = "start the connection manager's thread";

/// Stops the thread when it is dropped.
pub(crate) struct Switchboard {
    board: Arc<Board>,
    thread: Option<JoinHandle<()>>,
}

pub(super) struct Board {
    channel: Arc<EventChannel>,
    pub(super) lines: Mutex<HashMap<Token, Arc<Shared>>>,
    stop: OwnedFd,
}

impl Switchboard {
    fn start(device: &Device) -> Result<Self> {
        let board = Arc::new(Board {
            channel: Arc::new(EventChannel::new(&device.0.context)?),
            lines: Mutex::default(),
            stop: eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| Error::io(START, errno))?,
        });
        let (theirs, builder) = (Arc::clone(&board), thread::Builder::new());
        let thread = builder.name("anyverbs-cm".into()).spawn(move || theirs.run());
        let thread = thread.map_err(|error| match anyverbs_soft::locked_memory_reason() {
            Some(reason) => Error::new(ErrorKind::OutOfResources, START, reason),
            None => Error::io(START, error),
        })?;
        Ok(Self { board, thread: Some(thread) })
    }

    /// A new line on the device, which the caller keeps open for as long as it needs events.
    pub(super) fn open_line(device: &Device) -> Result<Line> {
        let mut switchboard = lock(&device.0.switchboard);
        let started = match switchboard.take_if(|it| it.is_running()) {
            Some(running) => running,
            None => Self::start(device)?,
        };
        let board = &switchboard.insert(started).board;
        Ok(Line::new(board, CmId::new(&board.channel)?))
    }

    fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        let is_told = rustix::io::write(&self.board.stop, &1_u64.to_ne_bytes()).is_ok();
        // Waking a task can drop the device's last handle on the thread itself.
        let is_other = |it: &JoinHandle<()>| it.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(|it| is_told && is_other(it)) {
            let _ = thread.join();
        }
    }
}

impl Board {
    fn run(self: Arc<Self>) {
        let Err(error) = self.serve() else { return };
        let lines: Vec<_> = lock(&self.lines).values().cloned().collect();
        for line in lines {
            line.end(End::Broken(error.to_string()));
        }
    }

    fn serve(self: &Arc<Self>) -> Result<()> {
        let events = self.channel.fd();
        loop {
            let mut fds =
                [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
            match poll(&mut fds, None) {
                Ok(_) if !fds[0].revents().is_empty() => return Ok(()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(Error::io("wait for an event", errno)),
            }
            if let Some(event) = self.channel.take_event()? {
                self.deliver(event);
            }
        }
    }

    fn deliver(self: &Arc<Self>, mut event: CmEvent) {
        let Some(line) = lock(&self.lines).get(&event.token).cloned() else { return };
        match event.request.take() {
            // A wildcard address listens on every card, but the listener has only one.
            Some((id, Some(peer))) if id.foreign_device().is_none() => {
                line.queue(Line::new(self, id), peer, event.terms);
            }
            Some(_) => {}
            None => line.hear(event),
        }
    }
}

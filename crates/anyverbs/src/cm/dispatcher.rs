//! A device's one event channel, and the thread that dispatches its events to their CM ids.
//!
//! The thread sleeps between events. It is what lets a peer's disconnection flush a queue pair
//! whose program is waiting for something else.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use super::id::{End, Id, Shared};
use crate::raw::{CmEvent, CmId, EventChannel, Token};
use crate::{Device, Error, ErrorKind, Result, lock};

const START: &str = "start the connection manager's thread";

/// Stops the thread when it is dropped.
pub(crate) struct CmDispatcher {
    registry: Arc<Registry>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread shares with the ids.
pub(super) struct Registry {
    channel: Arc<EventChannel>,
    pub(super) ids: Mutex<HashMap<Token, Arc<Shared>>>,
    stop: OwnedFd,
}

impl CmDispatcher {
    fn start(device: &Device) -> Result<Self> {
        let registry = Arc::new(Registry {
            channel: Arc::new(EventChannel::new(&device.0.context)?),
            ids: Mutex::default(),
            stop: eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| Error::io(START, errno))?,
        });
        let (theirs, builder) = (Arc::clone(&registry), thread::Builder::new());
        let thread = builder.name("anyverbs-cm".into()).spawn(move || theirs.run());
        let thread = thread.map_err(|error| match anyverbs_soft::locked_memory_reason() {
            Some(reason) => Error::new(ErrorKind::OutOfResources, START, reason),
            None => Error::io(START, error),
        })?;
        Ok(Self { registry, thread: Some(thread) })
    }

    /// A new CM id. The caller keeps the device open for as long as it needs events.
    pub(super) fn create_id(device: &Device) -> Result<Id> {
        let mut dispatcher = lock(&device.0.cm_dispatcher);
        let started = match dispatcher.take_if(|it| it.is_running()) {
            Some(running) => running,
            None => Self::start(device)?,
        };
        let registry = &dispatcher.insert(started).registry;
        Ok(Id::new(registry, CmId::new(&registry.channel)?))
    }

    fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

impl Drop for CmDispatcher {
    fn drop(&mut self) {
        let is_signaled = rustix::io::write(&self.registry.stop, &1_u64.to_ne_bytes()).is_ok();
        // Waking a task can drop the device's last handle on the thread itself.
        let is_other = |it: &JoinHandle<()>| it.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(|it| is_signaled && is_other(it)) {
            let _ = thread.join();
        }
    }
}

impl Registry {
    fn run(self: Arc<Self>) {
        let Err(error) = self.serve() else { return };
        let ids: Vec<_> = lock(&self.ids).values().cloned().collect();
        for id in ids {
            id.end(End::Broken(error.to_string()));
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
        let Some(target) = lock(&self.ids).get(&event.token).cloned() else { return };
        match event.request.take() {
            // A wildcard address listens on every card, but the listener has only one.
            Some((id, Some(peer))) if id.foreign_device().is_none() => {
                target.queue_request(Id::new(self, id), peer, event.params);
            }
            Some(_) => {}
            None => target.handle_event(event),
        }
    }
}

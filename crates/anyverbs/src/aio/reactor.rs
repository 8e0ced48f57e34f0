//! The completion channel that a connector's connections share, and the task that reads it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinError, coop};

use super::reaper::{Guarded, Reaper};
use super::spin::charge;
use crate::{CompletionChannel, CqId, Device, Error, Result, lock};

const CREATE: &str = "create a connector";
pub(super) const MAKE: &str = "make a connection";
const SHUT_DOWN: &str = "the runtime of its connector has shut down";

/// A connection, as the reactor sees it.
pub(super) trait Driven: Send + Sync {
    /// Its CQ has raised an event. Returns how many bytes have been moved.
    fn take_event(self: Arc<Self>) -> usize;
    /// No event will come any more.
    fn abandon(self: Arc<Self>, error: Error);
}

/// The connections by their completion queues, or why nothing wakes them any more.
type DriverMap = Mutex<Result<HashMap<CqId, Weak<dyn Driven>>, String>>;

pub(super) struct Reactor {
    pub(super) channel: CompletionChannel,
    pub(super) runtime: Handle,
    pub(super) reaper: Reaper,
    driver_map: Arc<DriverMap>,
    task: AbortHandle,
}

impl Reactor {
    pub(super) fn start(device: &Device) -> Result<Self> {
        let channel = device.create_channel()?;
        let (runtime, events) = Events::register(CREATE, &channel)?;
        let driver_map = Arc::new(Mutex::new(Ok(HashMap::new())));
        let reason = SHUT_DOWN.into();
        let task =
            runtime.spawn(Task { events, driver_map: Arc::clone(&driver_map), reason }.run());
        let reaper = Reaper::new(&runtime);
        Ok(Self { channel, runtime, reaper, driver_map, task: task.abort_handle() })
    }

    /// Runs `work` on a blocking thread. If the future is dropped, so is the result, on such a thread.
    pub(super) async fn offload<T: Send + 'static>(
        &self,
        action: &str,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Guarded<T>> {
        let reaper = self.reaper.clone();
        joined(action, self.runtime.spawn_blocking(move || Ok(reaper.guard(work()?))).await)
    }

    pub(super) fn register(&self, cq: CqId, driver: Weak<dyn Driven>) -> Result<()> {
        let mut driver_map = lock(&self.driver_map);
        let drivers = driver_map.as_mut().map_err(|why| Error::invalid(MAKE, why))?;
        drivers.insert(cq, driver);
        Ok(())
    }

    pub(super) fn deregister(&self, cq: CqId) {
        if let Ok(drivers) = &mut *lock(&self.driver_map) {
            drivers.remove(&cq);
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The result of a blocking task, which passes its panic on.
pub(super) fn joined<T>(action: &str, outcome: Result<Result<T>, JoinError>) -> Result<T> {
    outcome.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::invalid(action, SHUT_DOWN)),
    })
}

/// A channel that the runtime watches.
pub(super) struct Events(pub(super) CompletionChannel);

impl Events {
    pub(super) fn register(
        action: &str,
        channel: &CompletionChannel,
    ) -> Result<(Handle, AsyncFd<Self>)> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::invalid(action, "this thread is not in a tokio runtime"))?;
        #[allow(unsafe_code)]
        // SAFETY: the channel keeps its one descriptor open.
        let events =
            unsafe { AsyncFd::register_with_interest(Self(channel.clone()), Interest::READABLE) };
        Ok((runtime, events.map_err(|error| Error::io(action, error))?))
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// When the task ends for any reason, its connections fail, since nothing would wake them.
struct Task {
    events: AsyncFd<Events>,
    driver_map: Arc<DriverMap>,
    reason: String,
}

impl Task {
    async fn run(mut self) {
        let Err(error) = self.serve().await;
        self.reason.replace_range(.., &error.to_string());
    }

    async fn serve(&self) -> Result<Infallible> {
        let Events(channel) = self.events.get_ref();
        loop {
            let ready = self.events.readable().await;
            let mut ready = ready.map_err(|error| Error::io("wait for an event", error))?;
            while let Some(cq) = channel.0.take_event()? {
                let driver =
                    lock(&self.driver_map).as_ref().ok().and_then(|it| it.get(&cq)?.upgrade());
                let moved = driver.map_or(0, Driven::take_event);
                poll_fn(|context| {
                    charge(context, moved);
                    Poll::Ready(())
                })
                .await;
                coop::consume_budget().await;
            }
            ready.clear_ready();
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let drivers = std::mem::replace(&mut *lock(&self.driver_map), Err(self.reason.clone()));
        for driver in drivers.iter().flat_map(HashMap::values).filter_map(Weak::upgrade) {
            driver.abandon(Error::invalid("wait for a completion", &self.reason));
        }
    }
}

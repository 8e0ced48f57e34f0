//! The completion channel that a connector's connections share, and the task that reads it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, coop};

use super::connector::MAKE;
use super::driver::Driver;
use crate::{CompletionChannel, CqId, Device, Error, Result, lock};

const CREATE: &str = "create a connector";

/// The connections by their completion queues, or why nothing wakes them any more.
type DriverMap = Mutex<Result<HashMap<CqId, Weak<Driver>>, String>>;

pub(super) struct Reactor {
    pub(super) channel: CompletionChannel,
    pub(super) runtime: Handle,
    driver_map: Arc<DriverMap>,
    task: AbortHandle,
}

impl Reactor {
    pub(super) fn start(device: &Device) -> Result<Self> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::invalid(CREATE, "this thread is not in a tokio runtime"))?;
        let channel = device.create_channel()?;
        #[allow(unsafe_code)]
        // SAFETY: the channel keeps its one descriptor open.
        let events =
            unsafe { AsyncFd::register_with_interest(Events(channel.clone()), Interest::READABLE) };
        let events = events.map_err(|error| Error::io(CREATE, error))?;
        let driver_map = Arc::new(Mutex::new(Ok(HashMap::new())));
        let reason = "the runtime of its connector has shut down".into();
        let task =
            runtime.spawn(Task { events, driver_map: Arc::clone(&driver_map), reason }.run());
        Ok(Self { channel, runtime, driver_map, task: task.abort_handle() })
    }

    pub(super) fn register(&self, cq: CqId, driver: &Arc<Driver>) -> Result<()> {
        let mut driver_map = lock(&self.driver_map);
        let drivers = driver_map.as_mut().map_err(|why| Error::invalid(MAKE, why))?;
        drivers.insert(cq, Arc::downgrade(driver));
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

struct Events(CompletionChannel);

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
                driver.inspect(|driver| driver.take_event());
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

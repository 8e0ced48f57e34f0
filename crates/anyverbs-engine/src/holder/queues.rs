//! Completion queues whose events wake their peer's task.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyverbs::{CompletionChannel, CompletionQueue, CqId};
use parking_lot::Mutex;
use tokio::net::unix::pipe;
use tokio::runtime;
use tokio::sync::Notify;

use crate::ports::Port;
use crate::{Error, Result};

/// The completion channel of a port.
pub(super) struct Channel {
    channel: CompletionChannel,
    tasks: Mutex<HashMap<CqId, Arc<Notify>>>,
}

pub(super) struct Queue {
    pub(super) cq: CompletionQueue,
    channel: Arc<Channel>,
}

impl Channel {
    pub(super) fn start(port: &Port, runtime: &runtime::Handle) -> Result<Arc<Self>> {
        let this =
            Arc::new(Self { channel: port.device().create_channel()?, tasks: Mutex::default() });
        let _entered = runtime.enter();
        // This is tokio's safe way to watch a descriptor. Nothing is read through it.
        let events = this
            .channel
            .as_fd()
            .try_clone_to_owned()
            .and_then(pipe::Receiver::from_owned_fd_unchecked);
        runtime.spawn(this.clone().pass_events_on(events.map_err(Error::system)?));
        Ok(this)
    }

    async fn pass_events_on(self: Arc<Self>, events: pipe::Receiver) {
        while events.readable().await.is_ok() {
            let _ = events.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
            while let Ok(Some(cq)) = self.channel.next_event(Duration::ZERO) {
                self.tasks.lock().get(&cq).inspect(|task| task.notify_one());
            }
        }
    }

    pub(super) fn queue(
        self: &Arc<Self>,
        port: &Port,
        depth: u32,
        task: &Arc<Notify>,
    ) -> Result<Queue> {
        let cq = port.device().cq_builder(depth).channel(&self.channel).build()?;
        self.tasks.lock().insert(cq.id(), task.clone());
        Ok(Queue { cq, channel: self.clone() })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.channel.tasks.lock().remove(&self.cq.id());
    }
}

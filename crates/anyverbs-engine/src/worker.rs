//! One of the engine's own threads, which runs tasks that wait for sockets and timers.

use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::{Error, Result};

/// Dropping it ends the thread and its tasks.
pub(crate) struct Worker {
    pub(crate) runtime: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Worker {
    pub(crate) fn spawn(name: &str) -> Result<Self> {
        let ((stop, stopped), (started, start)) = (oneshot::channel(), std::sync::mpsc::channel());
        // The runtime is made and dropped on its own thread, since the caller may be within another.
        let run = move || match Builder::new_current_thread()
            .enable_all()
            .thread_name("anyverbs-setup")
            .build()
        {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
                runtime.shutdown_background();
            }
            Err(error) => _ = started.send(Err(Error::system(error))),
        };
        let thread = thread::Builder::new().name(name.into()).spawn(run).map_err(Error::system)?;
        let runtime = start.recv().map_err(|_| Error::closed())??;
        Ok(Self { runtime, running: Some((stop, thread)) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.running.take() else { return };
        drop(stop);
        // A waker that runs on the thread may close the engine.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

//! Teardown, which can be slow, on one of the runtime's blocking threads.

use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, thread};

use anyverbs_memory::internal::{Release, try_once};
use tokio::runtime::Handle;

use crate::lock;

const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(super) struct Reaper {
    runtime: Handle,
    /// The jobs that the worker has yet to take. Absent while there is no worker.
    jobs: Arc<Mutex<Option<Vec<Release>>>>,
}

impl Reaper {
    pub(super) fn new(runtime: &Handle) -> Self {
        Self { runtime: runtime.clone(), jobs: Arc::default() }
    }

    /// Calls `job` until it returns true, and then drops it. The runtime's shutdown waits for that.
    pub(super) fn run(&self, job: impl FnMut() -> bool + Send + 'static) {
        let mut jobs = lock(&self.jobs);
        let has_worker = jobs.is_some();
        jobs.get_or_insert_default().push(Box::new(job));
        drop(jobs);
        if !has_worker {
            let worker = Worker(Arc::clone(&self.jobs));
            self.runtime.spawn_blocking(|| drop(worker));
        }
    }

    pub(super) fn discard(&self, value: impl Send + 'static) {
        let mut value = Some(value);
        self.run(move || {
            drop(value.take());
            true
        });
    }

    /// Has `value` discarded unless it is taken.
    pub(super) fn guard<T: Send>(&self, value: T) -> Guarded<T> {
        Guarded(self.clone(), Some(value))
    }
}

/// It works when it is dropped, since a runtime that shuts down drops a task that has not started.
struct Worker(Arc<Mutex<Option<Vec<Release>>>>);

impl Drop for Worker {
    fn drop(&mut self) {
        let (mut waiting, mut pause) = (Vec::new(), FIRST_PAUSE);
        loop {
            let mut jobs = lock(&self.0);
            let new = mem::take(jobs.get_or_insert_default());
            if new.is_empty() && waiting.is_empty() {
                *jobs = None;
                return;
            }
            drop(jobs);
            pause = if new.is_empty() { LONGEST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
            waiting = waiting.into_iter().chain(new).filter_map(try_once).collect();
            if !waiting.is_empty() {
                thread::sleep(pause);
            }
        }
    }
}

/// A value that a cancelled future does not drop on its own thread.
pub(super) struct Guarded<T: Send + 'static>(Reaper, Option<T>);

impl<T: Send> Guarded<T> {
    pub(super) fn get_mut(&mut self) -> &mut T {
        self.1.as_mut().expect("only the end takes it")
    }

    pub(super) fn into_inner(mut self) -> T {
        self.1.take().expect("only the end takes it")
    }
}

impl<T: Send> Drop for Guarded<T> {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|value| self.0.discard(value));
    }
}

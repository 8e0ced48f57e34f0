//! Polling a device from a future, without keeping other tasks from running.

use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::task::{coop, yield_now};

/// How long a future polls before it sleeps: longer than a sleeping peer takes to answer.
const SPIN: Duration = Duration::from_micros(50);
/// How long it polls before it yields to other tasks.
const YIELD_AFTER: Duration = Duration::from_micros(2);
/// The bytes that count as one operation towards a task's budget.
pub(super) const BUDGET_UNIT: usize = 32 << 10;

/// When a wait began.
#[derive(Default)]
pub(super) struct Spin(Option<Instant>);

impl Spin {
    /// Calls `look` until it finds something. Gives `None` once it is time to sleep.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        mut look: impl FnMut() -> Option<T>,
    ) -> Poll<Option<T>> {
        let mut resumed = None;
        loop {
            if let Some(found) = look() {
                self.0 = None;
                return Poll::Ready(Some(found));
            }
            let now = Instant::now();
            let busy = now - *resumed.get_or_insert(now);
            if now - *self.0.get_or_insert(now) > SPIN {
                // A look that took this long has copied for a long request, as the next would.
                charge(context, if busy > SPIN { usize::MAX } else { 0 });
                return Poll::Ready(None);
            } else if busy > YIELD_AFTER {
                // Unlike a plain wake, this lets the runtime look at its sockets and timers first.
                return pin!(yield_now()).poll(context).map(|()| None);
            }
        }
    }
}

/// Counts moving `len` bytes towards the task's budget, since `soft0` copies them on this thread.
#[inline]
pub(super) fn charge(context: &mut Context<'_>, len: usize) {
    // A task's whole budget is less than this, and one without a budget must not loop for long.
    for _ in 0..(len / BUDGET_UNIT).min(256) {
        let Poll::Ready(unit) = coop::poll_proceed(context) else { return };
        unit.made_progress();
    }
}

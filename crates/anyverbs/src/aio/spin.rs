//! Polling a device from a future, without keeping other tasks from running.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::task::{coop, yield_now};

/// How long a future polls before it sleeps: longer than a sleeping peer takes to answer.
const SPIN: Duration = Duration::from_micros(50);
/// How often it yields at least. On a busy runtime that time passes in one turn, and this many looks
/// still cost less than a wake-up.
const LEAST_YIELDS: u32 = 16;
/// How long it polls before it yields, unless other futures on its thread are polling too.
const YIELD_AFTER: Duration = Duration::from_micros(2);
/// The bytes that count as one operation towards a task's budget.
pub(super) const BUDGET_UNIT: usize = 32 << 10;

thread_local! {
    /// How often the futures on this thread have yielded.
    static YIELDS: Cell<u32> = const { Cell::new(0) };
    /// Whether another one yielded while the last to resume was waiting.
    static IS_CROWDED: Cell<bool> = const { Cell::new(false) };
}

/// How far one wait has come.
#[derive(Default)]
pub(super) struct Spin {
    start: Option<Instant>,
    yields: u32,
    /// If it has just yielded, the thread's count of [`YIELDS`] then.
    last_yield: Option<u32>,
}

impl Spin {
    /// Calls `look` until it finds something. Gives `None` once it is time to sleep.
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        mut look: impl FnMut() -> Option<T>,
    ) -> Poll<Option<T>> {
        let mut resumed = self.last_yield.take().map(|count| {
            IS_CROWDED.set(YIELDS.get() != count);
            Instant::now()
        });
        loop {
            if let Some(found) = look() {
                *self = Self::default();
                return Poll::Ready(Some(found));
            }
            let now = Instant::now();
            let busy = now - *resumed.get_or_insert(now);
            if busy > SPIN {
                // A look that took this long has copied for a long request, as the next would.
                charge(context, usize::MAX);
            }
            if now - *self.start.get_or_insert(now) > SPIN && self.yields >= LEAST_YIELDS {
                return Poll::Ready(None);
            } else if busy > YIELD_AFTER || IS_CROWDED.get() {
                YIELDS.set(YIELDS.get().wrapping_add(1));
                (self.yields, self.last_yield) = (self.yields + 1, Some(YIELDS.get()));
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

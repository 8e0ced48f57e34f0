//! Ticking the QPs that have work outstanding. No timer is armed for a message.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::ClockId;

use super::{Engine, Qp};
use crate::limits::TICK;
use crate::os;

/// The service thread's own.
#[derive(Default)]
pub(crate) struct Clock {
    /// By number.
    ticking: BTreeMap<u32, Arc<Qp>>,
    /// Those that asked for service while their lock was taken.
    pub(crate) missed: Vec<Arc<Qp>>,
    due: Option<Instant>,
    /// How many turns the tick that is due has left to reading.
    deferrals: usize,
}

impl Clock {
    /// A turn reads at least what a tick of this many QPs sends again, and its answers.
    const QPS_PER_TURN: usize = 8;

    /// Whether a tick waits for the sockets to be read. They may hold the very answers that it
    /// would ask for again, and its packets would bury them deeper. A flood only delays it.
    fn defers(&mut self, has_backlog: bool) -> bool {
        let defers = has_backlog && self.deferrals < self.ticking.len() / Self::QPS_PER_TURN;
        self.deferrals = if defers { self.deferrals + 1 } else { 0 };
        defers
    }

    /// Returns how long the thread may sleep.
    pub(crate) fn advance(&mut self, engine: &Engine) -> Option<Duration> {
        let (now, has_backlog) = (Instant::now(), engine.network.take_backlog());
        let mut pause = None;
        if self.due.is_some_and(|due| due <= now) && !self.defers(has_backlog) {
            let start = os::nanoseconds(ClockId::ThreadCPUTime);
            self.missed.retain(|qp| !qp.serve());
            self.ticking.retain(|_, qp| {
                let wanted = qp.tick();
                pause = pause.into_iter().chain(wanted).min();
                wanted.is_some()
            });
            // With very many QPs, ticking must not take over the core. Time without a core does not
            // count, or a process that was stopped here would not tick again for long.
            let spent = Duration::from_nanos(os::nanoseconds(ClockId::ThreadCPUTime) - start);
            self.due = pause.map(|pause| now + pause.max(20 * spent));
        }
        let (soon, mut requested) = (now + TICK, Vec::new());
        engine.host.service.take_tick_requests(|requests| {
            if !requests.is_empty() || !self.missed.is_empty() {
                self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
            }
            requested = requests;
            self.due.is_some_and(|due| due <= soon)
        });
        self.ticking
            .extend(requested.into_iter().filter_map(|qp_num| Some((qp_num, engine.qp(qp_num)?))));
        self.due.map(|due| due.saturating_duration_since(now))
    }
}

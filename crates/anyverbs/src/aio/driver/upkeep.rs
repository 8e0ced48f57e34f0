//! The task that looks after a connection while it is in use, and ends soon after that.

use std::mem;
use std::net::SocketAddr;
use std::sync::Weak;
use std::time::Duration;

use super::{Counters, Driver, Protocol, State};
use crate::trace::event;

const TICK: Duration = Duration::from_millis(100);
/// After this many ticks without use, the connection's spare memory is freed.
const IDLE_TICKS: u32 = 10;

#[derive(Default)]
pub(super) struct Activity {
    /// Whether a future has polled since the last tick, and whether one has since the tick before.
    is_polled: bool,
    is_attended: bool,
    has_upkeep: bool,
    idle_ticks: u32,
    /// The retransmissions and RNRs that have been reported.
    retries: (u64, u64),
}

impl Activity {
    #[inline]
    pub(super) fn note_poll(&mut self) {
        (self.is_polled, self.is_attended) = (true, true);
    }

    /// Whether only an event would bring a completion to light.
    #[inline]
    pub(super) fn is_unattended(&self) -> bool {
        !self.is_attended
    }

    /// Whether the caller is to start the task now.
    #[inline]
    pub(super) fn starts_upkeep(&mut self, has_deadline: bool) -> bool {
        !self.has_upkeep
            && (self.is_polled || has_deadline)
            && !mem::replace(&mut self.has_upkeep, true)
    }

    /// Returns whether the task goes on.
    fn tick(&mut self, is_waiting: bool) -> bool {
        self.is_attended = mem::take(&mut self.is_polled);
        self.idle_ticks = if self.is_attended || is_waiting { 0 } else { self.idle_ticks + 1 };
        self.has_upkeep = self.idle_ticks < IDLE_TICKS;
        self.has_upkeep
    }
}

pub(super) async fn run<P: Protocol>(weak: Weak<Driver<P>>) {
    loop {
        tokio::time::sleep(TICK).await;
        let Some(driver) = weak.upgrade() else { return };
        report_retries(&driver);
        if !driver.with(tick) {
            return;
        }
    }
}

fn tick<P: Protocol>(State { core, protocol, activity, .. }: &mut State<P>) -> bool {
    let is_in_flight = core.queues.is_in_flight() && !core.life.is_abandoned;
    let goes_on = activity.tick(is_in_flight || core.life.has_deadline());
    if !goes_on {
        core.later.release(core.staging.take_all());
        protocol.trim(core);
    }
    goes_on
}

/// The device retries by itself, so its counters are all that shows it.
pub(super) fn report_retries<P: Protocol>(driver: &Driver<P>) {
    #[cfg(feature = "tracing")]
    let is_wanted = tracing::enabled!(target: "anyverbs", tracing::Level::DEBUG);
    #[cfg(not(feature = "tracing"))]
    let is_wanted = false;
    if is_wanted {
        let mut state = driver.lock();
        let Counters { retransmissions, rnrs, .. } = state.core.queues.counters();
        let now = (retransmissions.unwrap_or(0), rnrs.unwrap_or(0));
        let before = mem::replace(&mut state.activity.retries, now);
        drop(state);
        report(driver.link.peer, now.0.saturating_sub(before.0), now.1.saturating_sub(before.1));
    }
}

fn report(peer: SocketAddr, retransmissions: u64, rnrs: u64) {
    if retransmissions + rnrs > 0 {
        event!(DEBUG, peer = peer, retransmissions = retransmissions, rnrs = rnrs, "retried");
    }
}

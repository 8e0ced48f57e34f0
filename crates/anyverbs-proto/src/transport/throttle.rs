//! What holds a UC sender back: a `soft0`'s credits, or else a fixed rate.

use std::time::Duration;

use super::pace::Pace;
use super::{Congestion, Credits};
use crate::Psn;

pub(super) struct Throttle {
    pub(super) credits: Credits,
    pace: Pace,
    paused_until: Option<Duration>,
}

impl Throttle {
    pub(super) fn new(congestion: &Congestion) -> Self {
        let credits = Credits::new(congestion.mtu(), congestion.budget());
        Self { credits, pace: Pace::default(), paused_until: None }
    }

    /// When a packet that has to wait may go at the latest.
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.paused_until.or(self.credits.deadline())
    }

    pub(super) fn may_send(&mut self, now: Duration) -> bool {
        self.paused_until = self.pace.pause(now).filter(|_| !self.credits.are_flowing());
        self.paused_until.is_none() && self.credits.may_send(now)
    }

    pub(super) fn note_sent(&mut self, psn: Psn, len: u32, now: Duration) {
        self.credits.note_sent(psn);
        if !self.credits.are_flowing() {
            self.pace.note_sent(len, now);
        }
    }
}

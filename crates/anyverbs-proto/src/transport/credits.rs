//! Flow control for UC and UD between two `soft0`s.
//!
//! A card takes every packet, but a socket whose process waits for a core overflows. So the receiver
//! says how far it has read, and the sender keeps within a window of that. Nothing is sent again.
//! A *credit* is a CNP that has the mark of the extensions, and the PSN of the last packet read.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Psn;
use crate::packet::{Header, Operation};

/// A credit is due after this many packets.
const INTERVAL: u32 = 16;
/// A shorter packet can take as much of a socket's buffer as one with this payload.
const LEAST_COST: u32 = 1024;
/// How long a sender waits for one. After that it does without, until the next comes.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// The sender's half, for one destination.
pub struct Credits {
    window: usize,
    /// The packets that no credit has covered.
    unread: VecDeque<Psn>,
    /// When it stops waiting.
    deadline: Option<Duration>,
    is_off: bool,
    has_come: bool,
}

impl Credits {
    /// The most packets that can follow a credit.
    pub const MAX_WINDOW: u32 = 256;

    /// `budget` is how many bytes of payload the receiver's socket probably holds.
    pub fn new(mtu: u32, budget: u32) -> Self {
        let window = (budget / mtu.max(LEAST_COST)).clamp(2 * INTERVAL, Self::MAX_WINDOW) as usize;
        Self { window, unread: VecDeque::new(), deadline: None, is_off: false, has_come: false }
    }

    /// Whether the receiver has ever given one, and still does.
    pub fn are_flowing(&self) -> bool {
        self.has_come && !self.is_off
    }

    /// Whether it has given up on a receiver that never gave any, such as a card.
    pub fn are_unknown_to_receiver(&self) -> bool {
        self.is_off && !self.has_come
    }

    /// Does without them until one comes.
    pub fn turn_off(&mut self) {
        (self.is_off, self.deadline) = (true, None);
        self.unread.clear();
    }

    /// When a packet that has to wait may go at the latest.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Whether another packet may go.
    pub fn may_send(&mut self, now: Duration) -> bool {
        if self.unread.len() == self.window
            && *self.deadline.get_or_insert(now + LONGEST_WAIT) <= now
        {
            self.turn_off();
        }
        self.unread.len() < self.window
    }

    /// Counts a packet that [might go](Self::may_send).
    pub fn note_sent(&mut self, psn: Psn) {
        self.unread.extend((!self.is_off).then_some(psn));
    }

    /// Takes a credit.
    pub fn take(&mut self, credit: &Header) {
        (self.has_come, self.is_off) = (true, false);
        if let Some(last) = self.unread.iter().position(|&psn| psn == credit.psn) {
            self.unread.drain(..=last);
            self.deadline = None;
        }
    }
}

/// The receiver's half, for one sender.
#[derive(Default)]
pub struct Receipts {
    count: u32,
    latest: Psn,
}

impl Receipts {
    /// Counts a packet that has been read, whether or not it was delivered.
    pub fn note(&mut self, packet: &Header) {
        (self.count, self.latest) = (self.count.saturating_add(1), packet.psn);
    }

    /// Whether a credit is due.
    pub fn is_due(&self) -> bool {
        self.count >= INTERVAL
    }

    /// A credit from the queue pair `src_qp` to `dest_qp`.
    pub fn take_credit(&mut self, src_qp: u32, dest_qp: u32, pkey: u16) -> Header {
        self.count = 0;
        Header {
            operation: Operation::Cnp,
            is_first: true,
            is_last: true,
            detail: Header::EXTENDED,
            psn: self.latest,
            src_qp,
            dest_qp,
            pkey,
            ..Header::default()
        }
    }
}

//! How many send requests can be posted, and when a quiet batch must be signaled.
//!
//! An unsignaled request has no CQE, so polling cannot free its WQE. The device's send queue
//! therefore has a reserve beyond `max_send_wr`, and the unsignaled requests never exceed that.

/// A signal for this many requests costs nothing that can be measured.
const LARGEST_RESERVE: u32 = 64;

#[derive(Default)]
pub(super) struct SendBudget {
    depth: usize,
    reserve: usize,
    /// How many requests have been posted since the last batch that ended in a signal.
    unsignaled: usize,
    /// The room that the last post left. Only posting makes room smaller.
    left: usize,
}

impl SendBudget {
    pub(super) fn new(depth: u32, reserve: u32) -> Self {
        Self { depth: depth as usize, reserve: reserve as usize, ..Self::default() }
    }

    /// The reserve for a queue of `depth`, on a device whose queues hold at most `most`.
    pub(super) fn reserve_for(depth: u32, most: u32) -> u32 {
        (depth / 2).min(LARGEST_RESERVE).min(most.saturating_sub(depth))
    }

    pub(super) fn reserve(&self) -> u32 {
        self.reserve as u32
    }

    /// It is the whole depth once polling can free nothing more.
    #[inline(always)]
    pub(super) fn room(&self, in_flight: usize) -> usize {
        match in_flight <= self.unsignaled {
            true => self.depth,
            false => self.depth.saturating_sub(in_flight).max(self.left),
        }
    }

    /// Whether a batch of `count` quiet requests can go without a signal.
    #[inline(always)]
    pub(super) fn can_skip_signal(&self, count: usize) -> bool {
        self.unsignaled + count <= self.reserve
    }

    /// The device has accepted `count` requests, for which there was `room`.
    #[inline(always)]
    pub(super) fn spend(&mut self, room: usize, count: usize, ends_in_signal: bool) {
        self.left = room - count;
        self.unsignaled = if ends_in_signal { 0 } else { self.unsignaled + count };
    }

    /// The queue pair has been reset.
    pub(super) fn clear(&mut self) {
        (self.unsignaled, self.left) = (0, 0);
    }
}

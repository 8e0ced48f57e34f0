//! The congestion window: how many packets may be in flight to one peer.
//!
//! RoCE expects a lossless fabric, and UDP has no flow control. So the window grows and shrinks as
//! TCP's does. It also stops growing once the packets that wait on the way would fill the peer's
//! socket.
//!
//! That bound is the socket's buffer (at most 1 MiB, for the caches) plus 1.5 times what the path
//! holds, which is what it delivers in its least round trip. A loss shrinks the window by 30%, but
//! a single lost packet not below what the path holds.

/// The least window, in packets.
const FLOOR: u64 = 16;
/// The window at the start, in bytes.
const INITIAL: u32 = 64 << 10;
/// More bytes than this in a socket no longer fit the processors' caches.
const MAX_QUEUED: u32 = 1 << 20;
/// The growth in the first round trip after a loss. Each later one adds a packet more, so that a
/// long path fills again within seconds.
const FIRST_STEP: u64 = 4;

/// How many packets a requester may be ahead of its oldest unacknowledged one.
pub(super) fn reach(mtu: u32) -> u64 {
    ((16 << 20) / mtu).min(1 << 14).into()
}

pub(super) struct Window {
    size: u64,
    /// How many packets may wait, in the peer's socket or in any other queue.
    budget: u64,
    /// The budget, and what the path itself holds.
    limit: u64,
    most: u64,
    /// What the path holds, if that has been measured since the last loss.
    on_path: u64,
    /// Up to here the size doubles with each round trip.
    threshold: u64,
    /// Beyond that: the growth in this round trip, and the packets delivered in it.
    step: u64,
    delivered: u64,
    /// How many packets from before the last loss are still in flight.
    recovery: u64,
    /// The size and the threshold before that loss.
    before_loss: Option<(u64, u64)>,
}

impl Window {
    /// `budget` is in bytes.
    pub(super) fn new(budget: u32, mtu: u32) -> Self {
        let budget = u64::from(budget.min(MAX_QUEUED) / mtu).max(FLOOR);
        Self {
            size: u64::from(INITIAL / mtu).min(budget),
            budget,
            limit: budget,
            most: reach(mtu),
            on_path: 0,
            threshold: u64::MAX,
            step: FIRST_STEP,
            delivered: 0,
            recovery: 0,
            before_loss: None,
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    /// Notes that packets are no longer in flight, for any reason.
    pub(super) fn settle(&mut self, packets: u64) {
        self.recovery = self.recovery.saturating_sub(packets);
    }

    pub(super) fn grow(&mut self, delivered: u64) {
        if self.recovery > 0 || self.size == self.limit {
            return;
        } else if self.size < self.threshold {
            self.size = (self.size + delivered).min(self.threshold);
        } else {
            self.delivered += delivered;
            if self.delivered >= self.size {
                (self.size, self.step, self.delivered) = (self.size + self.step, self.step + 1, 0);
            }
        }
        self.size = self.size.min(self.limit);
    }

    /// Shrinks at most once for each round trip, since losses and CNPs come in bursts. Unless
    /// it `is_congested` for certain, it keeps what the path holds without a queue, as TCP Westwood does.
    pub(super) fn shrink(&mut self, in_flight: u64, is_congested: bool) {
        if self.recovery == 0 {
            let on_path = std::mem::take(&mut self.on_path);
            let kept = if is_congested { 0 } else { on_path.min(self.size) };
            self.before_loss = Some((self.size, self.threshold));
            self.threshold = (self.size * 7 / 10).max(kept).max(FLOOR);
            (self.size, self.recovery) = (self.threshold, in_flight);
            (self.step, self.delivered) = (FIRST_STEP, 0);
        }
    }

    /// The last loss was none: the packet came late.
    pub(super) fn undo(&mut self) {
        if let Some((size, threshold)) = self.before_loss.take() {
            self.size = self.size.max(size).min(self.limit);
            (self.threshold, self.recovery) = (threshold, 0);
        }
    }

    /// The path itself holds `on_path` packets, by the latest measurement. One low figure may only
    /// mean that there was little to send. Half as much again lets the next measurement be higher.
    pub(super) fn follow(&mut self, on_path: u64) {
        let before = self.limit - self.budget;
        self.limit = (self.budget + (on_path * 3 / 2).max(before * 7 / 8)).min(self.most);
        (self.size, self.on_path) = (self.size.min(self.limit), on_path);
    }
}

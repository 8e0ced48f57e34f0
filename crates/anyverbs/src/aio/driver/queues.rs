//! A connection's QP and CQ, and the count of what has passed through them.

use std::time::Duration;

use crate::{Buffer, Completion, CompletionQueue, QueuePair, Refused, Result, SendRequest};

/// Long enough for many retries of `soft0`'s, which follow the round trip.
const SHORTEST_GRACE: Duration = Duration::from_secs(1);
const LONGEST_GRACE: Duration = Duration::from_secs(5);

/// The `user_data` of a keepalive's probe.
pub(super) const PROBE: u64 = u64::MAX;

/// What a connection or a stream has done so far. Keepalive probes are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Sends, writes, reads and atomics that have succeeded. A stream's include its flow control.
    pub sent_messages: u64,
    /// Their bytes, which for a read or an atomic went the other way.
    pub sent_bytes: u64,
    /// Messages that have arrived. The peer's one-sided requests are not seen.
    pub received_messages: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Packets that were sent again. Only `soft0` counts these.
    pub retransmissions: Option<u64>,
    /// How often a message, in either direction, has found no receive. Only `soft0` counts these.
    pub rnrs: Option<u64>,
}

pub(in crate::aio) struct Queues {
    pub(in crate::aio) qp: QueuePair,
    pub(super) cq: CompletionQueue,
    /// How many send requests have been posted, and how many have completed, which they do in order.
    pub(in crate::aio) posted: u64,
    pub(in crate::aio) completed: u64,
    /// The bytes that have been posted or received, and not yet counted towards a task's budget.
    pub(super) uncharged: usize,
    counters: Counters,
}

impl Queues {
    pub(super) fn new(qp: QueuePair, cq: CompletionQueue) -> Self {
        Self { qp, cq, posted: 0, completed: 0, uncharged: 0, counters: Counters::default() }
    }

    #[inline]
    pub(in crate::aio) fn is_in_flight(&self) -> bool {
        self.posted > self.completed
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.posted - self.completed < self.qp.capacity().max_send_wr.into()
    }

    #[inline]
    pub(in crate::aio) fn post(
        &mut self,
        request: SendRequest<'_>,
    ) -> Result<(), Refused<Vec<Buffer>>> {
        let len = request.len();
        self.qp.post_send(request)?;
        self.posted += 1;
        self.uncharged = self.uncharged.saturating_add(len);
        Ok(())
    }

    #[inline]
    pub(super) fn count_send(&mut self, completion: &Completion, is_success: bool) {
        self.completed += 1;
        self.counters.sent_messages += u64::from(is_success && completion.user_data() != PROBE);
        self.counters.sent_bytes += completion.moved() as u64;
    }

    #[inline]
    pub(super) fn count_receive(&mut self, completion: &Completion) {
        self.counters.received_messages += 1;
        self.counters.received_bytes += completion.moved() as u64;
        self.uncharged = self.uncharged.saturating_add(completion.moved());
    }

    pub(super) fn received(&self) -> u64 {
        self.counters.received_messages
    }

    pub(in crate::aio) fn counters(&self) -> Counters {
        let soft = self.qp.counters().map(|it| (it.retransmissions, it.rnrs));
        let (retransmissions, rnrs) = soft.unzip();
        Counters { retransmissions, rnrs, ..self.counters }
    }

    /// How long a lost ACK takes to make up for. Shared memory loses none.
    pub(super) fn grace(&mut self) -> Duration {
        if self.qp.counters().is_some_and(|soft| !soft.uses_udp) {
            return Duration::ZERO;
        }
        // The next retry can be a whole timeout away.
        let timeout = self.qp.query().ok().and_then(|attributes| attributes.timeout);
        timeout.map_or(SHORTEST_GRACE, |it| (it + it / 4).clamp(SHORTEST_GRACE, LONGEST_GRACE))
    }
}

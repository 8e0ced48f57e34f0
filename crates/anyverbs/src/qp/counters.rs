//! What a queue pair of `soft0` has done so far.

use anyverbs_proto::Cause;
use anyverbs_proto::completion::status_name;

use super::QueuePair;
use super::marker::Transport;
use crate::Gid;

/// A queue pair's counts since it was created, which `anyverbs run --stats` prints too.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpCounters {
    /// The GID and the number of the queue pair that it was last connected to.
    pub peer: Option<(Gid, u32)>,
    /// Whether it has used UDP. Otherwise it has used only shared memory.
    pub uses_udp: bool,
    /// Send requests that have succeeded.
    pub sent_messages: u64,
    /// Their bytes, which for a READ or an atomic went the other way.
    pub sent_bytes: u64,
    /// Receives that have succeeded. A peer's one-sided requests are not seen.
    pub received_messages: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Packets that it has sent again.
    pub retransmissions: u64,
    /// How often a reliable message, to it or from it, has found no receive. Over UDP each retry
    /// counts.
    pub rnrs: u64,
    /// Packets and unreliable messages that reached it and had no effect.
    pub drops: u64,
    /// [Faults](crate::Fault) injected into its packets and requests.
    pub faults: u64,
    /// The cause of its last failure.
    pub last_error: Option<String>,
    /// In [strict mode](crate::DeviceOptions::strict), the requests whose source changed while
    /// they were in flight.
    pub changed_sources: u64,
}

impl<T: Transport, S> QueuePair<T, S> {
    /// Its counters. Cards keep none for a queue pair.
    pub fn counters(&self) -> Option<QpCounters> {
        let raw = self.inner.raw.counters()?;
        let explain = |cause: Cause| format!("{}: {cause}", status_name(cause.status()));
        Some(QpCounters {
            peer: raw.peer.map(|(gid, qp_num)| (gid.octets().into(), qp_num)),
            uses_udp: raw.uses_udp,
            sent_messages: raw.sent_messages,
            sent_bytes: raw.sent_bytes,
            received_messages: raw.received_messages,
            received_bytes: raw.received_bytes,
            retransmissions: raw.retransmissions,
            rnrs: raw.rnrs,
            drops: raw.drops,
            faults: raw.faults,
            last_error: Cause::from_code(raw.last_error).map(explain),
            changed_sources: raw.changed_sources,
        })
    }
}

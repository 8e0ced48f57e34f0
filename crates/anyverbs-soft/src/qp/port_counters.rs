//! What a QP adds to its port's counters.

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use crate::extensions::{Counters, PortCounter};
use crate::nic::Nic;
use crate::types::mtu_bytes;

/// A QP's counters as they were when last added to its port's. They take no room until then.
#[derive(Default)]
pub(crate) struct AddedCounters(Option<Box<Counters>>);

impl AddedCounters {
    /// Adds what has changed since the last call, to the port that `attr` names.
    pub(crate) fn catch_up(&mut self, now: Counters, nic: &Nic, attr: &ibv_qp_attr) {
        let before = std::mem::replace(&mut **self.0.get_or_insert_default(), now);
        let new = |count: fn(&Counters) -> u64| count(&now).saturating_sub(count(&before));
        // UD has no path MTU, and none of its messages needs two packets.
        let mtu = match attr.path_mtu.0 {
            0 => 4096,
            _ => mtu_bytes(attr.path_mtu).into(),
        };
        let (sent, received) = (new(|it| it.sent_messages), new(|it| it.received_messages));
        let (sent_bytes, received_bytes) = (new(|it| it.sent_bytes), new(|it| it.received_bytes));
        for (counter, count) in [
            (PortCounter::SentMessages, sent),
            (PortCounter::SentBytes, sent_bytes),
            (PortCounter::SentPackets, sent.max(sent_bytes.div_ceil(mtu))),
            (PortCounter::ReceivedMessages, received),
            (PortCounter::ReceivedBytes, received_bytes),
            (PortCounter::ReceivedPackets, received.max(received_bytes.div_ceil(mtu))),
            (PortCounter::Drops, new(|it| it.drops)),
            (PortCounter::Retransmissions, new(|it| it.retransmissions)),
            (PortCounter::RnrsSent, new(|it| it.rnrs - it.rnrs_received)),
            (PortCounter::RnrsReceived, new(|it| it.rnrs_received)),
            (PortCounter::DuplicateRequests, new(|it| it.duplicate_requests)),
            (PortCounter::EarlyRequests, new(|it| it.early_requests)),
            (PortCounter::SequenceNaks, new(|it| it.sequence_naks)),
            (PortCounter::DeferredAcks, new(|it| it.deferred_acks)),
        ] {
            nic.count(attr.port_num, counter, count);
        }
    }
}

pub(super) fn of_failed_send(cause: Cause) -> PortCounter {
    match cause.status() {
        IBV_WC_RETRY_EXC_ERR => PortCounter::RetriesExceeded,
        IBV_WC_RNR_RETRY_EXC_ERR => PortCounter::RnrRetriesExceeded,
        _ => PortCounter::SendErrors,
    }
}

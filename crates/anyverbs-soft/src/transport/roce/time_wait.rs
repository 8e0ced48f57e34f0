//! What is left of a connection that the program has ended: its last ACK, which may have been lost.

use anyverbs_proto::Psn;
use anyverbs_proto::packet::{Header, Operation};

use super::route::Route;
use crate::qp::QpCore;
use crate::udp::Packets;

#[derive(Clone)]
pub(crate) struct TimeWait {
    pub(super) route: Route,
    pub(super) ack: Header,
}

impl TimeWait {
    /// Acknowledges a SEND or a WRITE again that was carried out before the end. Returns how many
    /// packets it has not dropped.
    pub(crate) fn receive(&self, core: &QpCore, packets: &Packets) -> usize {
        let Header { operation, psn, service, .. } = *packets.header;
        let is_duplicate = matches!(operation, Operation::Send | Operation::Write)
            && service == self.ack.service
            && self.ack.psn.since(psn) <= Psn::MAX / 2
            && self.route.has_brought(&core.config.nic, packets);
        if is_duplicate {
            self.route.batch(core, false).push_bare(&self.ack);
        }
        is_duplicate.into()
    }
}

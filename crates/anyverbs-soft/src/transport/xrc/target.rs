//! An XRC receive QP. It carries no messages: its sender reads its attributes, and tells it what a
//! responder would have seen.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use anyverbs_proto::Cause;

use crate::error::Result;
use crate::host::Contact;
use crate::qp::{Failure, QpCore};
use crate::shm::PathEnd;
use crate::transport::shm::Rx;
use crate::transport::{Peering, RxProbe};

pub(crate) struct XrcTarget {
    pub(in crate::transport) rx: Rx,
    /// A handshake that may yet show that the sender's process has another layout.
    pub(in crate::transport) contact: Option<Arc<Contact>>,
}

impl XrcTarget {
    pub(in crate::transport) fn open(
        core: &mut QpCore,
        probe: &Arc<RxProbe>,
        peering: Peering,
    ) -> Result<Self> {
        let contact = peering.contact.filter(|_| peering.peer.is_none());
        Ok(Self { rx: Rx::open(core, probe, core.attr.rq_psn)?, contact })
    }

    pub(in crate::transport) fn serve(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        let sender = &self.rx.segment().producer;
        let path =
            Some(sender.path.load(Acquire)).filter(|&bits| bits != 0).map(PathEnd::from_bits);
        let has_new_path = path.is_some_and(|path| core.follow_path(path));
        let is_first = sender.segment.load(Acquire) != 0 && core.note_request();
        if has_new_path || is_first {
            self.rx.publish(core);
        }
        Cause::from_code(sender.violation.load(Acquire)).map(Failure::Violation).map_or(Ok(()), Err)
    }
}

//! What is fixed when a QP is created.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use crate::cq::Cq;
use crate::error::{Error, Result};
use crate::limits::{self, CHECK};
use crate::nic::{Gid, Nic, Source};
use crate::os::Allocator;
use crate::types::QpType;
use crate::udp::UdpSocket;
use crate::wq::{SendQueue, Srq, Tags};

#[derive(Clone)]
pub(crate) struct QpConfig {
    pub(crate) qp_num: u32,
    pub(crate) qp_type: QpType,
    pub(crate) nic: Arc<Nic>,
    pub(crate) pd: u32,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) recv_cq: Arc<Cq>,
    pub(crate) srq: Option<Arc<Srq>>,
    /// What its asynchronous events are about.
    pub(crate) source: Arc<Source>,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signal_all: bool,
    /// The XRC domain that it is in, or zero.
    pub(crate) domain: u64,
    /// Whether it receives what it sends to its own multicast groups.
    pub(crate) loops_multicast: bool,
    pub(crate) strips_vlan: bool,
}

impl QpConfig {
    /// A QP that has no work queues, and no number yet.
    pub(crate) fn new(qp_type: QpType, pd: u32, cq: &Arc<Cq>) -> Self {
        Self {
            qp_num: 0,
            qp_type,
            nic: Arc::clone(&cq.nic),
            pd,
            send_cq: Arc::clone(cq),
            recv_cq: Arc::clone(cq),
            srq: None,
            source: Arc::default(),
            cap: ibv_qp_cap::default(),
            signal_all: false,
            domain: 0,
            loops_multicast: true,
            strips_vlan: false,
        }
    }

    /// Turns the sizes that were asked for into those that are granted. The sizes of a work queue
    /// that it does not have are ignored.
    pub(crate) fn grant_sizes(&mut self) -> Result<()> {
        let cap = &mut self.cap;
        (cap.max_send_sge, cap.max_recv_sge) = (cap.max_send_sge.max(1), cap.max_recv_sge.max(1));
        // Cards round this up, and programs have come to rely on it.
        if !self.nic.settings.is_strict {
            cap.max_inline_data = cap.max_inline_data.max(limits::LEAST_INLINE);
        }
        if self.srq.is_some() || self.qp_type == QpType::XrcSend {
            (cap.max_recv_wr, cap.max_recv_sge) = (0, 0);
        }
        // No verb tells the inline limit, so programs ask for more and more until they are refused.
        let (most, has_had_most) = (limits::QP.max_inline_data, &self.nic.has_granted_most_inline);
        let is_search = cap.max_inline_data > most && has_had_most.load(Relaxed);
        let checked = CHECK.qp_cap(cap, &limits::QP).map_err(Error::from);
        checked.map_err(|error| if is_search { error.routine() } else { error })?;
        has_had_most.fetch_or(cap.max_inline_data == most, Relaxed);
        if self.qp_type == QpType::XrcRecv {
            *cap = ibv_qp_cap::default();
        }
        Ok(())
    }

    /// An empty send queue of its sizes.
    pub(crate) fn new_send_queue(&self, allocator: Option<&Allocator>) -> Result<SendQueue> {
        // The device needs two requests of its own for the rendezvous of each tag.
        let internal = self.tags().map_or(0, |tags| 2 * tags.limit);
        SendQueue::new(self.qp_type, &self.cap, internal, allocator)
    }

    pub(crate) fn tags(&self) -> Option<&Tags> {
        self.srq.as_ref()?.tags.as_ref()
    }

    /// Whether every copy in shared memory is left to the memory's owner.
    pub(crate) fn is_served(&self) -> bool {
        self.nic.settings.served
    }

    /// The socket from which `source` reaches `dgid`. Polls of the QP's CQs read it from now on.
    pub(crate) fn socket_towards(&self, source: &Gid, dgid: Ipv6Addr) -> Result<Arc<UdpSocket>> {
        if source.is_ipv4() != dgid.to_ipv4_mapped().is_some() {
            let (source, dgid) = (source.address.to_canonical(), dgid.to_canonical());
            return Err(Error::invalid(format_args!(
                "the source GID {source} cannot reach {dgid}; choose an sgid_index of its IP version"
            )));
        }
        let socket = self.nic.socket(source.address)?;
        if self.qp_type == QpType::Ud {
            socket.serve_datagrams();
        }
        for cq in [&self.send_cq, &self.recv_cq] {
            cq.is_networked.store(true, Relaxed);
        }
        Ok(socket)
    }
}

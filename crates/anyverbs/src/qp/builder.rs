//! Creating queue pairs.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;

use anyverbs_proto::Psn;

use super::marker::{Pending, Rc};
use super::post::Rules;
use super::{Inner, QueuePair, WorkQueue};
use crate::raw::Qp;
use crate::sys::*;
use crate::{Api, CompletionQueue, Error, ProtectionDomain, Result};

const DEFAULT_DEPTH: u32 = 16;
const DEFAULT_INLINE: u32 = 64;

/// A queue pair's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_cap")]
pub struct Capacity {
    /// Send requests in flight.
    pub max_send_wr: u32,
    /// Receives in flight.
    pub max_recv_wr: u32,
    /// Buffers in a send request.
    pub max_send_sge: u32,
    /// Buffers in a receive.
    pub max_recv_sge: u32,
    /// Inline bytes in a send request.
    pub max_inline_data: u32,
}

/// Describes a [`QueuePair`]. [`ProtectionDomain::qp_builder`] makes one.
#[derive(Debug)]
#[must_use]
pub struct QpBuilder<'a> {
    pd: &'a ProtectionDomain,
    send_cq: &'a CompletionQueue,
    recv_cq: &'a CompletionQueue,
    cap: ibv_qp_cap,
    inline: Option<u32>,
    psn: Option<u32>,
}

impl<'a> QpBuilder<'a> {
    pub(crate) fn new(pd: &'a ProtectionDomain, cq: &'a CompletionQueue) -> Self {
        let cap = ibv_qp_cap {
            max_send_wr: DEFAULT_DEPTH,
            max_recv_wr: DEFAULT_DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        Self { pd, send_cq: cq, recv_cq: cq, cap, inline: None, psn: None }
    }

    /// Has receives complete on a queue of their own.
    pub fn recv_cq(self, recv_cq: &'a CompletionQueue) -> Self {
        Self { recv_cq, ..self }
    }

    /// How many send requests can be in flight. The default is 16.
    pub fn max_send_wr(mut self, count: u32) -> Self {
        self.cap.max_send_wr = count;
        self
    }

    /// How many receives can be in flight. The default is 16.
    pub fn max_recv_wr(mut self, count: u32) -> Self {
        self.cap.max_recv_wr = count;
        self
    }

    /// How many buffers a send request can have. The default is 1.
    pub fn max_send_sge(mut self, count: u32) -> Self {
        self.cap.max_send_sge = count;
        self
    }

    /// How many buffers a receive can have. The default is 1.
    pub fn max_recv_sge(mut self, count: u32) -> Self {
        self.cap.max_recv_sge = count;
        self
    }

    /// How many bytes a request can carry [inline](crate::Source). The default is 64, or none on a
    /// card that refuses that many.
    pub fn max_inline_data(self, bytes: u32) -> Self {
        Self { inline: Some(bytes), ..self }
    }

    /// The first packet sequence number, of 24 bits. The default is random.
    pub fn psn(self, psn: u32) -> Self {
        Self { psn: Some(psn), ..self }
    }

    /// Creates the queue pair, ready to take receives and to be connected.
    #[doc(alias("ibv_create_qp", "ibv_create_qp_ex"))]
    pub fn build(self) -> Result<QueuePair<Rc, Pending>> {
        let device = &self.pd.device;
        let psn = self.psn.unwrap_or_else(random_psn);
        device
            .checker()
            .at_most("psn", psn, Psn::MAX)
            .map_err(|reason| Error::invalid(Qp::CREATE, reason))?;
        let (raw, cap) = match self.inline {
            Some(inline) => self.create(inline)?,
            None => self.create(DEFAULT_INLINE).or_else(|_| self.create(0))?,
        };
        let open = |cq: &CompletionQueue, is_receive, depth| WorkQueue {
            slots: cq.registry.open(raw.qp_num, is_receive, depth),
            registry: Arc::clone(&cq.registry),
        };
        // A card may grant more, but a program that relied on it would run only on that card.
        let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            cap;
        let mut inner = Box::new(Inner {
            sends: open(self.send_cq, false, max_send_wr),
            receives: open(self.recv_cq, true, max_recv_wr),
            raw,
            device: device.clone(),
            capacity: Capacity {
                max_send_wr,
                max_recv_wr,
                max_send_sge,
                max_recv_sge,
                max_inline_data,
            },
            psn,
            unsignaled: 0,
            poster: Default::default(),
            rules: Rules::new(self.pd),
        });
        inner.init()?;
        Ok(QueuePair { inner, marker: PhantomData })
    }

    fn create(&self, max_inline_data: u32) -> Result<(Qp, ibv_qp_cap)> {
        const ATOMICS: u32 =
            IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        const TRANSFERS: u32 = IBV_QP_EX_WITH_SEND
            | IBV_QP_EX_WITH_SEND_WITH_IMM
            | IBV_QP_EX_WITH_RDMA_WRITE
            | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | IBV_QP_EX_WITH_RDMA_READ;
        let (device, cap) = (&self.pd.device, ibv_qp_cap { max_inline_data, ..self.cap });
        let checked = device.checker().qp_cap(&cap, &device.qp_limits());
        checked.map_err(|reason| Error::invalid(Qp::CREATE, reason))?;
        let operations = if device.limits().atomics { TRANSFERS | ATOMICS } else { TRANSFERS };
        let cqs = [&self.send_cq.raw, &self.recv_cq.raw];
        let create =
            |extended| Qp::new(&self.pd.raw, cqs, cap, if extended { operations } else { 0 });
        // Its `ibv_wr_set_sge_list` takes every entry to be as long as the first.
        let api =
            if device.is_soft_roce() && cap.max_send_sge > 1 { Api::Classic } else { device.api() };
        Ok((api.choose(create)?, cap))
    }
}

/// Unpredictable, so that a stale or forged packet is unlikely to be accepted.
pub(super) fn random_psn() -> u32 {
    Psn::new(RandomState::new().hash_one(()) as u32).get()
}

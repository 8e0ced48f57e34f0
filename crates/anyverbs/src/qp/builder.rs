//! Creating queue pairs.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyverbs_proto::Psn;

use super::marker::{Connects, RawPacket, Rc, Receives, Sends, Ud};
use super::rules::Rules;
use super::{Capacity, QpType, QueuePair, RecvSource, SendBudget, WorkQueue};
use crate::cq::Contents;
use crate::datagram::Destinations;
use crate::device::ShortReceives;
use crate::error::Flaw;
use crate::raw::{Qp, QpParts, RecvWrs};
use crate::recv_pool::PoolPoster;
use crate::sys::*;
use crate::{
    Api, CompletionQueue, Error, ErrorKind, LinkLayer, ProtectionDomain, Result, SharedReceiveQueue,
};

const DEFAULT_DEPTH: u32 = 16;
/// A card states no limit, so these are tried in turn.
const DEFAULT_INLINE: [u32; 3] = [64, 32, 0];
const WINDOWS: ibv_qp_create_send_ops_flags = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
/// The one that the connection manager gives its datagram queue pairs.
const DEFAULT_QKEY: u32 = 0x0123_4567;

/// Describes a [`QueuePair`]. [`ProtectionDomain::qp_builder`] makes one, and
/// [`qp_builder_for`](ProtectionDomain::qp_builder_for) one for another transport.
#[derive(Debug)]
#[must_use]
pub struct QpBuilder<'a, T = Rc> {
    pd: &'a ProtectionDomain,
    send_cq: &'a CompletionQueue,
    recv_cq: &'a CompletionQueue,
    srq: Option<&'a SharedReceiveQueue<T>>,
    cap: ibv_qp_cap,
    inline: Option<u32>,
    psn: Option<u32>,
    qkey: u32,
    port: u8,
    pkey_index: u16,
    responder_resources: u8,
    strips_vlan: bool,
}

impl<'a, T: Sends> QpBuilder<'a, T> {
    pub(crate) fn new(pd: &'a ProtectionDomain, cq: &'a CompletionQueue) -> Self {
        let cap = ibv_qp_cap {
            max_send_wr: DEFAULT_DEPTH,
            max_recv_wr: DEFAULT_DEPTH,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        Self {
            pd,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            cap,
            inline: None,
            psn: None,
            qkey: DEFAULT_QKEY,
            port: pd.device.port().number,
            pkey_index: 0,
            responder_resources: pd.device.usual_responder_resources(),
            strips_vlan: false,
        }
    }

    /// How many send requests can be in flight. The default is 16.
    ///
    /// On mlx5 a queue that is deeper than about 6,500 has no room to bind and invalidate
    /// [windows](crate::MemoryWindow).
    pub fn max_send_wr(mut self, count: u32) -> Self {
        self.cap.max_send_wr = count;
        self
    }

    /// How many buffers a send request can have. The default is 1.
    pub fn max_send_sge(mut self, count: u32) -> Self {
        self.cap.max_send_sge = count;
        self
    }

    /// How many bytes a request can carry [inline](crate::Source). The default is 64, or 32 or
    /// none on a card that refuses that many.
    pub fn max_inline_data(self, bytes: u32) -> Self {
        Self { inline: Some(bytes), ..self }
    }

    /// The first packet sequence number, of 24 bits. The default is random.
    #[doc(alias = "sq_psn")]
    pub fn psn(self, psn: u32) -> Self {
        Self { psn: Some(psn), ..self }
    }

    /// Its port, counted from 1. The default is the [device's](crate::Device::port), whose link
    /// layer another must have too.
    #[doc(alias = "port_num")]
    pub fn port(self, port: u8) -> Self {
        Self { port, ..self }
    }

    /// Its partition, as an index into the port's [keys](crate::Port::pkeys). The default is 0. It
    /// talks only within the partition, where one of two peers must be a full member.
    pub fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }

    /// Creates the queue pair, ready to take receives and to be connected. One that needs no peer
    /// is ready to send too.
    #[doc(alias("ibv_create_qp", "ibv_create_qp_ex"))]
    pub fn build(mut self) -> Result<QueuePair<T, T::Initial>> {
        let (pd, device) = (self.pd, &self.pd.device);
        let has_receives = T::TYPE != QpType::XrcSend;
        device.require(has_receives || device.limits().xrc, Qp::CREATE, "XRC")?;
        let (can_strip, is_raw) = (device.limits().vlan_stripping, T::TYPE == QpType::RawPacket);
        device.require(can_strip || !self.strips_vlan, Qp::CREATE, "VLAN stripping")?;
        let is_ethernet = device.port().link_layer == LinkLayer::Ethernet;
        device.require(is_ethernet || !is_raw, Qp::CREATE, "raw packets on InfiniBand")?;
        self.check().map_err(|flaw| Error::invalid(Qp::CREATE, flaw))?;
        if !has_receives || self.srq.is_some() {
            (self.cap.max_recv_wr, self.cap.max_recv_sge) = (0, 0);
        }
        let recv_cq = has_receives.then_some(self.recv_cq);
        let Created { raw, cap, reserve, operations } = self.create(recv_cq).map_err(|error| {
            let lack = match error.raw_os_error() {
                Some(libc::EOPNOTSUPP) if is_raw => "",
                Some(libc::EPERM) if is_raw => " for a program without CAP_NET_RAW",
                _ => return error,
            };
            let reason = format!("{} has no raw-packet queue pairs{lack}", device.name());
            Error::new(ErrorKind::Unsupported, Qp::CREATE, reason)
        })?;
        let mut qp = QueuePair::bare(raw, device);
        let (qp_num, inner) = (qp.qp_num(), &mut *qp.inner);
        // A card may grant more, but a program that relied on it would run only on that card.
        inner.capacity = Capacity::of(cap);
        inner.budget = SendBudget::new(cap.max_send_wr, reserve);
        inner.psn = self.psn.unwrap_or(inner.psn);
        (inner.port, inner.pkey_index) = (self.port, self.pkey_index);
        inner.responder_resources = self.responder_resources;
        inner.rules = Rules::new(pd, operations);
        if T::TYPE == QpType::Ud {
            inner.destinations = Destinations::new(cap.max_send_wr + reserve, self.qkey);
            inner.rules.max_message = device.mtu_of(inner.port()).bytes();
        }
        let mut ring_depth = 0;
        if let Some(srq) = self.srq {
            self.recv_cq.registry.admit(srq.pool());
            inner.recv_source = RecvSource::Shared;
        } else if self.has_headers() {
            let (names, sizes) =
                (("the queue pair", "max_recv_wr"), (cap.max_recv_wr, cap.max_recv_sge));
            let (pool_poster, memory_owner) = PoolPoster::new(pd, names, sizes, true)?;
            inner.raw.keep(memory_owner);
            self.recv_cq.registry.admit(&pool_poster.pool);
            inner.recv_source = RecvSource::Datagrams(Box::new(pool_poster));
        } else {
            ring_depth = cap.max_recv_wr;
        }
        inner.recv_wrs = RecvWrs::new(ring_depth, cap.max_recv_sge);
        inner.sends =
            WorkQueue::on(self.send_cq, qp_num, Contents::Sends, cap.max_send_wr + reserve);
        if let Some(cq) = recv_cq {
            let contents = if is_raw { Contents::Frames } else { Contents::Receives };
            inner.receives = WorkQueue::on(cq, qp_num, contents, ring_depth);
        }
        qp.started()
    }

    /// Checks all but the sizes.
    fn check(&self) -> Result<(), Flaw> {
        let device = &self.pd.device;
        let (check, most) = (device.checker(), device.limits().max_dest_rd_atomic);
        check.at_most("psn", self.psn.unwrap_or(0), Psn::MAX)?;
        check.at_most("max_dest_rd_atomic", self.responder_resources, most)?;
        device.check_port(self.port)?;
        device.check_pkey_index("pkey_index", self.pkey_index)?;
        let tags = self.srq.and_then(|srq| srq.tags.as_ref());
        if tags.is_some_and(|tags| !Arc::ptr_eq(&tags.registry, &self.recv_cq.registry)) {
            return Err("its receives must complete on the queue that tag matching uses".into());
        }
        if self.srq.is_some() && T::TYPE == QpType::RawPacket {
            return Err("a raw-packet queue pair can have no shared receive queue".into());
        }
        Ok(())
    }

    /// Whether each of its own receives has one more entry, for a datagram's header.
    fn has_headers(&self) -> bool {
        T::TYPE == QpType::Ud && self.srq.is_none()
    }

    /// A card's true limits depend on the size of a WQE, and may be below those that it states. So
    /// this gives up what the program has not asked for, until the card accepts.
    fn create(&self, recv_cq: Option<&CompletionQueue>) -> Result<Created> {
        let device = &self.pd.device;
        let operations = T::TYPE.operations(device);
        let reserve = SendBudget::reserve_for(self.cap.max_send_wr, device.limits().max_qp_wr);
        let inline = if self.inline.is_some() { self.inline.as_slice() } else { &DEFAULT_INLINE };
        let create = |(max_inline_data, operations, reserve)| {
            let cap = ibv_qp_cap { max_inline_data, ..self.cap };
            self.create_with(recv_cq, cap, operations, reserve)
        };
        let first = (inline[0], operations, reserve);
        let refusal = match create(first) {
            Err(refusal) if !device.is_soft() => refusal,
            created => return created,
        };
        let mut tried = HashSet::from([first]);
        inline
            .iter()
            .flat_map(|&inline| [operations, operations & !WINDOWS].map(|it| (inline, it)))
            .flat_map(|(inline, operations)| [reserve, 0].map(|it| (inline, operations, it)))
            .filter(|&it| tried.insert(it))
            .find_map(|it| create(it).ok())
            .ok_or(refusal)
    }

    fn create_with(
        &self,
        recv_cq: Option<&CompletionQueue>,
        cap: ibv_qp_cap,
        operations: ibv_qp_create_send_ops_flags,
        reserve: u32,
    ) -> Result<Created> {
        let device = &self.pd.device;
        let (check, limits) = (device.checker(), device.qp_limits());
        let headers = u32::from(self.has_headers());
        let most_sge = limits.max_sge.saturating_sub(headers);
        check
            .qp_cap(&cap, &limits)
            .and_then(|()| check.at_most("max_recv_sge", cap.max_recv_sge, most_sge))
            .map_err(|reason| Error::invalid(Qp::CREATE, reason))?;
        let parts = QpParts {
            qp_type: T::TYPE.to_raw(),
            pd: &self.pd.raw,
            send_cq: &self.send_cq.raw,
            recv_cq: recv_cq.map(|cq| &cq.raw),
            srq: self.srq.map(|srq| &srq.raw),
            create_flags: if self.strips_vlan { IBV_QP_CREATE_CVLAN_STRIPPING } else { 0 },
            // No other transport has scatter-to-CQE.
            mlx5: match (device.0.short_receives, T::TYPE) {
                (ShortReceives::DmaThrough(mlx5), QpType::Rc | QpType::Uc) => Some(mlx5),
                _ => None,
            },
        };
        // Its `ibv_wr_set_sge_list` takes every entry to be as long as the first.
        let api =
            if device.is_soft_roce() && cap.max_send_sge > 1 { Api::Classic } else { device.api() };
        let (max_send_wr, max_recv_sge) = (cap.max_send_wr + reserve, cap.max_recv_sge + headers);
        let raw_cap = ibv_qp_cap { max_send_wr, max_recv_sge, ..cap };
        let raw = api.choose(|extended| match device.0.driver.extended_posting_fault() {
            Some(fault) if extended => Err(Error::new(ErrorKind::Unsupported, Qp::CREATE, fault)),
            _ => Qp::new(&parts, raw_cap, if extended { operations } else { 0 }),
        })?;
        // hns grants less instead of refusing.
        let granted =
            check.at_most("max_inline_data", cap.max_inline_data, raw.cap.max_inline_data);
        granted.map_err(|reason| Error::invalid(Qp::CREATE, reason))?;
        Ok(Created { raw, cap, reserve, operations })
    }
}

struct Created {
    raw: Qp,
    /// The sizes that the program sees.
    cap: ibv_qp_cap,
    /// The send queue's further room.
    reserve: u32,
    operations: ibv_qp_create_send_ops_flags,
}

impl<'a, T: Receives> QpBuilder<'a, T> {
    /// Has receives complete on a queue of their own.
    pub fn recv_cq(self, recv_cq: &'a CompletionQueue) -> Self {
        Self { recv_cq, ..self }
    }

    /// How many receives can be in flight. The default is 16.
    pub fn max_recv_wr(mut self, count: u32) -> Self {
        self.cap.max_recv_wr = count;
        self
    }

    /// How many buffers a receive can have. The default is 1.
    pub fn max_recv_sge(mut self, count: u32) -> Self {
        self.cap.max_recv_sge = count;
        self
    }

    /// Takes receives from `srq`, which is of the same protection domain, instead of having its
    /// own. They still complete on this queue pair's [completion queue](Self::recv_cq).
    pub fn srq(self, srq: &'a SharedReceiveQueue<T>) -> Self {
        Self { srq: Some(srq), ..self }
    }
}

impl<T: Connects> QpBuilder<'_, T> {
    /// How many reads and atomics it accepts at once, which its [endpoint](QueuePair::endpoint)
    /// tells the peer. The default is 16, or as many as the device allows.
    #[doc(alias = "responder_resources")]
    pub fn max_dest_rd_atomic(self, count: u8) -> Self {
        Self { responder_resources: count, ..self }
    }
}

impl QpBuilder<'_, RawPacket> {
    /// Takes the VLAN tag out of each received frame, and [reports](crate::FrameInfo::vlan) it.
    #[doc(alias = "IBV_QP_CREATE_CVLAN_STRIPPING")]
    pub fn strip_vlan(self, strip: bool) -> Self {
        Self { strips_vlan: strip, ..self }
    }
}

impl QpBuilder<'_, Ud> {
    /// The Q_Key that a datagram must carry to be received. The default is `0x01234567`. A card
    /// keeps those with the top bit set for privileged programs.
    pub fn qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }
}

/// Unpredictable, so that a stale or forged packet is unlikely to be accepted.
pub(super) fn random_psn() -> u32 {
    Psn::new(RandomState::new().hash_one(()) as u32).get()
}

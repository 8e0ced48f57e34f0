//! Connecting: the moves from Reset through Init and ReadyToReceive to ReadyToSend.

use std::io::{Read, Write};

use anyverbs_proto::Psn;
use anyverbs_proto::limits::Checker;

use super::marker::{Connected, Connects, Pending};
use super::{ConnectOptions, Endpoint, Inner, QpState, QpType, QueuePair, timers};
use crate::error::Flaw;
use crate::sys::*;
use crate::{Access, Error, Gid, LinkLayer, Refused, Result, Route};

const ACTION: &str = "connect queue pair";

/// The attributes of a transport's moves to ReadyToReceive and to ReadyToSend.
fn masks(qp_type: QpType) -> (ibv_qp_attr_mask, ibv_qp_attr_mask) {
    const PATH: ibv_qp_attr_mask =
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_ACCESS_FLAGS;
    const RESPONDER: ibv_qp_attr_mask = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const REQUESTER: ibv_qp_attr_mask =
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    let (to_rtr, to_rts) = match qp_type {
        QpType::Rc => (PATH | RESPONDER, REQUESTER),
        QpType::Uc => (PATH, 0),
        QpType::Ud => (0, 0),
        QpType::RawPacket => return (0, 0),
        QpType::XrcSend => (PATH, REQUESTER),
        QpType::XrcRecv => (PATH | RESPONDER, IBV_QP_TIMEOUT),
    };
    (to_rtr, to_rts | IBV_QP_SQ_PSN)
}

impl<T: Connects> QueuePair<T, Pending> {
    /// What the peer needs in order to connect to this queue pair.
    pub fn endpoint(&self) -> Endpoint {
        let port = self.inner.port();
        Endpoint {
            qp_type: T::TYPE,
            gid: self.inner.device.gid_on(port).gid,
            lid: port.lid,
            qp_num: self.qp_num(),
            psn: self.inner.psn,
            mtu: self.inner.device.mtu_of(port),
            max_dest_rd_atomic: self.inner.responder_resources,
        }
    }

    /// Connects to `peer`, which must connect to our [`endpoint`](Self::endpoint) too. Requests
    /// posted before it has are retried until their timeout.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(self, peer: &Endpoint) -> Result<QueuePair<T, Connected>, Refused<Self>> {
        self.connect_with(peer, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(
        mut self,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<QueuePair<T, Connected>, Refused<Self>> {
        let attr = self.attributes(peer, options).map_err(|reason| Error::invalid(ACTION, reason));
        match attr.and_then(|attr| self.inner.make_ready(attr)) {
            Ok(()) => Ok(self.into_stage()),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Swaps endpoints over a stream whose other end does the same, connects, and returns once
    /// the peer has connected too.
    ///
    /// If the stream fails after the swap, the queue pair must be [drained](QueuePair::drain)
    /// before it connects again.
    pub fn connect_via(
        self,
        stream: impl Read + Write,
    ) -> Result<QueuePair<T, Connected>, Refused<Self>> {
        self.connect_via_with(stream, &ConnectOptions::new())
    }

    /// Like [`connect_via`](Self::connect_via), with options.
    pub fn connect_via_with(
        self,
        mut stream: impl Read + Write,
        options: &ConnectOptions,
    ) -> Result<QueuePair<T, Connected>, Refused<Self>> {
        let failed = |error| Error::io("swap endpoints", error);
        let told = stream.write_all(&self.endpoint().to_bytes()).and_then(|()| stream.flush());
        let connected = match told.map_err(failed).and_then(|()| Endpoint::read_from(&mut stream)) {
            Ok(peer) => self.connect_with(&peer, options)?,
            Err(error) => return Err(Refused::new(error, self)),
        };
        let told = stream.write_all(&[0]).and_then(|()| stream.flush());
        match told.and_then(|()| stream.read_exact(&mut [0])) {
            Ok(()) => Ok(connected),
            Err(error) => Err(Refused::new(failed(error), connected.into_stage())),
        }
    }

    /// Ends connecting step by step, once [`modify`](Self::modify) has moved it to ReadyToSend.
    pub fn into_connected(mut self) -> Result<QueuePair<T, Connected>, Refused<Self>> {
        let error = match self.query_state() {
            Ok(QpState::ReadyToSend) => return Ok(self.into_stage()),
            Ok(state) => Error::invalid(ACTION, format!("it is in {state:?}, not ReadyToSend")),
            Err(error) => error,
        };
        Err(Refused::new(error, self))
    }

    /// The attributes of both moves, checked, so that a bad one changes nothing.
    pub(crate) fn attributes(
        &self,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<ibv_qp_attr, Flaw> {
        let (device, ours) = (&self.inner.device, self.endpoint());
        let (check, limits) = (device.checker(), device.limits());
        if peer.qp_type != T::TYPE.peer() {
            let (ours, theirs, needed) = (T::TYPE, peer.qp_type, T::TYPE.peer());
            return Err(format!("the peer's type is {theirs}, but {ours} needs {needed}").into());
        }
        let largest_mtu = ours.mtu.min(peer.mtu);
        let mtu = options.mtu.unwrap_or(largest_mtu);
        Checker("the path").at_most("mtu", mtu.bytes(), largest_mtu.bytes())?;
        check.at_most("the peer's psn", peer.psn, Psn::MAX)?;
        let port = self.inner.port();
        let usual = Route::new(port, &device.gid_on(port), peer.gid, peer.lid).with(device.0.path);
        let route = options.route.unwrap_or(usual).with(options.path);
        // The peer sends to the GID in our endpoint, so no other can be taken now.
        let is_card_on_roce = port.link_layer == LinkLayer::Ethernet && !device.is_soft();
        let has_gid = ours.gid != Gid::ZERO && options.route.is_none();
        if is_card_on_roce && has_gid && ours.gid.is_ipv4() != peer.gid.is_ipv4() {
            let (ours, theirs) = (ours.gid, peer.gid);
            let advice = "choose one side's with ANYVERBS_GID_INDEX";
            let flaw = "are of different versions of IP";
            return Err(format!("our GID {ours} and the peer's {theirs} {flaw}; {advice}").into());
        }
        let all_access = match T::TYPE {
            QpType::Uc => Access::WRITE,
            _ if limits.atomics => Access::all(),
            _ => Access::READ | Access::WRITE,
        };
        let max_rd_atomic = limits.max_rd_atomic.min(peer.max_dest_rd_atomic.into()) as u8;
        let attr = ibv_qp_attr {
            path_mtu: mtu.to_raw(),
            rq_psn: peer.psn,
            sq_psn: ours.psn,
            dest_qp_num: peer.qp_num,
            qp_access_flags: options.access.unwrap_or(all_access).to_raw(),
            ah_attr: route.leaving(port.number)?.to_raw(device)?,
            max_rd_atomic: options.max_rd_atomic.unwrap_or(max_rd_atomic),
            max_dest_rd_atomic: ours.max_dest_rd_atomic,
            min_rnr_timer: timers::rnr_delay_code(options.rnr_delay)?,
            timeout: options.timeouts.ack_code()?,
            retry_cnt: options.retry_count,
            rnr_retry: timers::rnr_retry_code(check, options.rnr_retry)?,
            ..Default::default()
        };
        let (to_rtr, to_rts) = masks(T::TYPE);
        check.qp_attr(&attr, to_rtr | to_rts, &device.qp_limits())?;
        Checker("the peer").at_most(
            "max_rd_atomic",
            attr.max_rd_atomic,
            peer.max_dest_rd_atomic,
        )?;
        Ok(attr)
    }
}

impl Inner {
    /// Moves from Reset to Init, and on to ReadyToSend if no peer is needed.
    pub(super) fn start(&mut self) -> Result<()> {
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: self.port,
            pkey_index: self.pkey_index,
            qkey: self.destinations.qkey,
            sq_psn: self.psn,
            ..Default::default()
        };
        const PARTITION: ibv_qp_attr_mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        match self.qp_type {
            QpType::Ud => self.raw.modify(attr, PARTITION | IBV_QP_QKEY)?,
            QpType::RawPacket => self.raw.modify(attr, IBV_QP_PORT)?,
            _ => return self.raw.modify(attr, PARTITION | IBV_QP_ACCESS_FLAGS),
        }
        self.make_ready(attr)
    }

    fn make_ready(&mut self, attr: ibv_qp_attr) -> Result<()> {
        let (to_rtr, to_rts) = masks(self.qp_type);
        self.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, to_rtr)?;
        self.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, to_rts)
    }
}

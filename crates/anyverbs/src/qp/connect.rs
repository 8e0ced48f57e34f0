//! Connecting: the moves from Reset through Init and ReadyToReceive to ReadyToSend.

use std::io::{Read, Write};
use std::time::Duration;

use anyverbs_proto::timer;

use super::marker::{Connected, Pending, Rc};
use super::{Endpoint, Inner, QueuePair};
use crate::sys::*;
use crate::{Access, Error, LinkLayer, Mtu, Refused, Result};

const ACTION: &str = "connect queue pair";

/// How many reads and atomics a queue pair offers to accept at once, where its device allows.
const RESPONDER_RESOURCES: u32 = 16;

const TO_RTR: ibv_qp_attr_mask = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER
    | IBV_QP_ACCESS_FLAGS;
const TO_RTS: ibv_qp_attr_mask =
    IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

/// A connection's timers, retries and limits.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConnectOptions {
    mtu: Option<Mtu>,
    timeout: Option<Duration>,
    retry_count: u8,
    rnr_retry: Option<u8>,
    rnr_delay: Duration,
    max_rd_atomic: Option<u8>,
    access: Option<Access>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            mtu: None,
            timeout: Some(Duration::from_millis(67)),
            retry_count: 7,
            rnr_retry: None,
            rnr_delay: Duration::from_micros(640),
            max_rd_atomic: None,
            access: None,
        }
    }
}

impl ConnectOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The packet size, which both sides must agree on. The default is the largest that both carry.
    #[doc(alias = "path_mtu")]
    pub fn mtu(self, mtu: Mtu) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// How long each try waits for an acknowledgement, rounded up to 4.096 µs times a power of
    /// two. `None` waits for ever. The default is 67 ms.
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// How often a request is tried again after a timeout, at most 7 times, which is the default.
    #[doc(alias = "retry_cnt")]
    pub fn retry_count(self, retry_count: u8) -> Self {
        Self { retry_count, ..self }
    }

    /// How often a message is tried again if the peer has no receive posted, at most 6 times.
    /// `None`, the default, tries for ever.
    pub fn rnr_retry(self, rnr_retry: Option<u8>) -> Self {
        Self { rnr_retry, ..self }
    }

    /// How long the *peer* pauses when we have no receive posted, rounded up to one of the
    /// specification's steps from 10 µs to 655 ms. The default is 640 µs.
    #[doc(alias = "min_rnr_timer")]
    pub fn rnr_delay(self, rnr_delay: Duration) -> Self {
        Self { rnr_delay, ..self }
    }

    /// How many reads and atomics we have in flight. The default is as many as the peer accepts.
    pub fn max_rd_atomic(self, count: u8) -> Self {
        Self { max_rd_atomic: Some(count), ..self }
    }

    /// The one-sided operations that the peer may use at all. The default leaves that to each
    /// exposed buffer.
    #[doc(alias = "qp_access_flags")]
    pub fn access(self, access: Access) -> Self {
        Self { access: Some(access), ..self }
    }
}

impl QueuePair<Rc, Pending> {
    /// What the peer needs in order to connect to this queue pair.
    pub fn endpoint(&self) -> Endpoint {
        let device = &self.inner.device;
        Endpoint {
            gid: device.gid().gid,
            lid: device.port().lid,
            qp_num: self.qp_num(),
            psn: self.inner.psn,
            mtu: device.port().mtu,
            max_dest_rd_atomic: device.limits().max_dest_rd_atomic.min(RESPONDER_RESOURCES) as u8,
        }
    }

    /// Connects to `peer`, which must connect to our [`endpoint`](Self::endpoint) too. Requests
    /// posted before it has are retried until their timeout.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(self, peer: &Endpoint) -> Result<QueuePair<Rc, Connected>, Refused<Self>> {
        self.connect_with(peer, &ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(
        mut self,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<QueuePair<Rc, Connected>, Refused<Self>> {
        let attr = self.attributes(peer, options).map_err(|reason| Error::invalid(ACTION, reason));
        let connected = attr.and_then(|attr| {
            self.inner.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, TO_RTR)?;
            self.inner.raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attr }, TO_RTS)
        });
        match connected {
            Ok(()) => Ok(self.into_stage()),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Swaps endpoints over a stream whose other end does the same, connects, and returns once
    /// the peer has connected too.
    pub fn connect_via(
        self,
        mut stream: impl Read + Write,
        options: &ConnectOptions,
    ) -> Result<QueuePair<Rc, Connected>> {
        let failed = |error| Error::io("swap endpoints", error);
        stream
            .write_all(&self.endpoint().to_bytes())
            .and_then(|()| stream.flush())
            .map_err(failed)?;
        let connected = self.connect_with(&Endpoint::read_from(&mut stream)?, options)?;
        stream.write_all(&[0]).and_then(|()| stream.flush()).map_err(failed)?;
        stream.read_exact(&mut [0]).map_err(failed)?;
        Ok(connected)
    }

    /// The attributes of both moves, checked, so that a bad one changes nothing.
    fn attributes(
        &self,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<ibv_qp_attr, Box<dyn std::error::Error>> {
        let (device, ours) = (&self.inner.device, self.endpoint());
        let (check, limits) = (device.checker(), device.limits());
        let largest_mtu = ours.mtu.min(peer.mtu);
        let mtu = options.mtu.unwrap_or(largest_mtu);
        anyverbs_proto::limits::Checker("the path").at_most(
            "mtu",
            mtu.bytes(),
            largest_mtu.bytes(),
        )?;
        check.at_most("the peer's psn", peer.psn, anyverbs_proto::Psn::MAX)?;
        check.at_most("rnr_retry", options.rnr_retry.unwrap_or(0), timer::RNR_RETRY_FOREVER - 1)?;
        let too_long = |field, wait: Duration, limit: Duration| {
            format!("{field} is {wait:?}, but can be at most {limit:?}")
        };
        let timeout = options.timeout.map_or(Ok(0), |wait| {
            let limit = timer::ack_timeout(timer::MAX_CODE).unwrap_or_default();
            timer::ack_timeout_code(wait).ok_or_else(|| too_long("timeout", wait, limit))
        })?;
        let min_rnr_timer = timer::rnr_delay_code(options.rnr_delay)
            .ok_or_else(|| too_long("rnr_delay", options.rnr_delay, timer::rnr_delay(0)))?;
        let all_access = if limits.atomics { Access::all() } else { Access::READ | Access::WRITE };
        let max_rd_atomic = limits.max_rd_atomic.min(peer.max_dest_rd_atomic.into()) as u8;
        let attr = ibv_qp_attr {
            path_mtu: mtu.to_raw(),
            rq_psn: peer.psn,
            sq_psn: ours.psn,
            dest_qp_num: peer.qp_num,
            qp_access_flags: options.access.unwrap_or(all_access).to_raw(),
            ah_attr: self.route_to(peer),
            max_rd_atomic: options.max_rd_atomic.unwrap_or(max_rd_atomic),
            max_dest_rd_atomic: ours.max_dest_rd_atomic,
            min_rnr_timer,
            timeout,
            retry_cnt: options.retry_count,
            rnr_retry: options.rnr_retry.unwrap_or(timer::RNR_RETRY_FOREVER),
            ..Default::default()
        };
        check.qp_attr(&attr, TO_RTR | TO_RTS, &device.qp_limits())?;
        anyverbs_proto::limits::Checker("the peer").at_most(
            "max_rd_atomic",
            attr.max_rd_atomic,
            peer.max_dest_rd_atomic,
        )?;
        Ok(attr)
    }

    fn route_to(&self, peer: &Endpoint) -> ibv_ah_attr {
        let (port, gid) = (self.inner.device.port(), self.inner.device.gid());
        let is_global = port.link_layer == LinkLayer::Ethernet || peer.lid == 0;
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid.octets() },
            sgid_index: gid.index,
            hop_limit: 64,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: peer.lid,
            is_global: is_global.into(),
            port_num: port.number,
            ..Default::default()
        }
    }
}

impl Inner {
    /// Moves from Reset to Init.
    pub(super) fn init(&mut self) -> Result<()> {
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: self.device.port().number,
            ..Default::default()
        };
        self.raw.modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
    }
}

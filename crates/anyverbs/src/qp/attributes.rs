//! Reading a queue pair's attributes.

use std::time::Duration;

use anyverbs_proto::{Psn, timer};

use super::{AltPath, Capacity, MigrationState, QpState, QueuePair, RecvSource};
use crate::sys::*;
use crate::{Access, Mtu, Rate, Result, Route};

/// Every attribute but the rate limit.
const CLASSIC: ibv_qp_attr_mask = (IBV_QP_DEST_QPN << 1) - 1;

/// A queue pair's attributes, as its device has them. [`QpChange`](crate::QpChange) says what each
/// does. One that the transport lacks, or that has not been set yet, means nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_attr")]
pub struct QpAttributes {
    /// The state.
    pub state: QpState,
    /// Whether it is paused, and requests that had begun are yet to finish.
    #[doc(alias = "sq_draining")]
    pub is_draining: bool,
    /// Whether the pause was asked to raise an event. A card does not say.
    pub notify_drained: bool,
    /// The sizes that the device granted, which may exceed [those in use](QueuePair::capacity).
    #[doc(alias = "cap")]
    pub capacity: Capacity,
    /// The port of the current path.
    pub port: u8,
    /// The partition of the current path.
    pub pkey_index: u16,
    /// The Q_Key that datagrams must carry.
    pub qkey: u32,
    /// The current way to the peer.
    pub route: Option<Route>,
    /// The packet size.
    pub mtu: Option<Mtu>,
    /// The peer's number.
    pub dest_qp_num: u32,
    /// The sequence number of the next packet that it expects.
    pub rq_psn: u32,
    /// The sequence number of the next packet that it sends.
    pub sq_psn: u32,
    /// The one-sided operations that the peer may use.
    pub access: Access,
    /// How many reads and atomics it has in flight.
    pub max_rd_atomic: u8,
    /// How many it accepts at once.
    pub max_dest_rd_atomic: u8,
    /// How long the peer pauses when there is no receive.
    pub rnr_delay: Duration,
    /// How often it tries again when the peer has no receive. `None` is for ever.
    pub rnr_retry: Option<u8>,
    /// How long each try waits for an acknowledgement. `None` is for ever.
    pub timeout: Option<Duration>,
    /// How often it tries again after a timeout.
    pub retry_count: u8,
    /// Whether it is ready to migrate.
    pub migration: MigrationState,
    /// The path that it would migrate to.
    pub alt_path: Option<AltPath>,
    /// The rate that its packets are paced to. Linux cannot read a card's, so for a card this is
    /// the limit that was last set.
    pub rate_limit: Option<Rate>,
}

impl<T, S> QueuePair<T, S> {
    /// Asks the device for all the attributes.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&mut self) -> Result<QpAttributes> {
        let inner = &mut *self.inner;
        let (attr, rate_limit) = match inner.raw.query(CLASSIC | IBV_QP_RATE_LIMIT) {
            Ok(attr) => {
                (attr, (attr.rate_limit != 0).then(|| Rate::from_kbps(attr.rate_limit.into())))
            }
            // Linux has no way to query a card's rate limit.
            Err(_) => (inner.raw.query(CLASSIC)?, inner.rate_limit),
        };
        let mut capacity = Capacity::of(attr.cap);
        capacity.max_send_wr = capacity.max_send_wr.saturating_sub(inner.budget.reserve());
        if let RecvSource::Datagrams(_) = inner.recv_source {
            // The library uses one scatter entry for the GRH.
            capacity.max_recv_sge = capacity.max_recv_sge.saturating_sub(1);
        }
        let state = QpState::from_raw(attr.qp_state);
        Ok(QpAttributes {
            state,
            is_draining: state == QpState::SendQueueDrain && attr.sq_draining != 0,
            notify_drained: attr.en_sqd_async_notify != 0,
            capacity,
            port: attr.port_num,
            pkey_index: attr.pkey_index,
            qkey: attr.qkey,
            route: Route::from_raw(&attr.ah_attr),
            mtu: Mtu::from_raw(attr.path_mtu),
            dest_qp_num: attr.dest_qp_num,
            rq_psn: Psn::new(attr.rq_psn).get(),
            sq_psn: Psn::new(attr.sq_psn).get(),
            access: Access::from_bits_truncate(attr.qp_access_flags),
            max_rd_atomic: attr.max_rd_atomic,
            max_dest_rd_atomic: attr.max_dest_rd_atomic,
            rnr_delay: timer::rnr_delay(attr.min_rnr_timer),
            rnr_retry: Some(attr.rnr_retry).filter(|&count| count < timer::RNR_RETRY_FOREVER),
            timeout: timer::ack_timeout(attr.timeout),
            retry_count: attr.retry_cnt,
            migration: MigrationState::from_raw(attr.path_mig_state),
            alt_path: AltPath::from_raw(&attr),
            rate_limit,
        })
    }
}

//! Changing a queue pair's attributes.

use std::time::Duration;

use anyverbs_proto::Psn;
use anyverbs_proto::limits::Checker;

use super::{AltPath, Inner, MigrationState, QpState, QueuePair, timers};
use crate::error::Flaw;
use crate::sys::*;
use crate::{Access, Error, Mtu, Rate, Result, Route};

macro_rules! attributes {
    ($($(#[$meta:meta])* $name:ident: $type:ty,)*) => {
        /// Attributes for [`QueuePair::modify`]. Those that are not set stay as they are.
        ///
        /// The state and the transport decide which can be set, and a refusal names them. A running
        /// connection takes its access rights, RNR delay, rate limit and alternate path; for most
        /// others, [pause](QueuePair::pause_sends) it first.
        ///
        /// ```
        /// # use anyverbs::*;
        /// # use std::time::Duration;
        /// # let device = Device::open("soft0")?;
        /// # let (pd, cq) = (device.alloc_pd()?, device.create_cq(16)?);
        /// # let qp = pd.create_qp(&cq)?;
        /// # let itself = qp.endpoint();
        /// # let mut qp = qp.connect(&itself)?;
        /// qp.modify(&QpChange::new().access(Access::READ).rnr_delay(Duration::from_millis(5)))?;
        /// assert_eq!(qp.query()?.rnr_delay, Duration::from_micros(5120));
        /// # Ok::<(), Error>(())
        /// ```
        ///
        /// # Moves between states
        ///
        /// | Move | Must set | May set |
        /// |---|---|---|
        /// | Init to Init | | `port`, `pkey_index`, `access`, `qkey` |
        /// | Init to ReadyToReceive | `route`, `mtu`, `dest_qp_num`, `rq_psn`, `max_dest_rd_atomic`, `rnr_delay` | `pkey_index`, `access`, `qkey`, `alt_path` |
        /// | ReadyToReceive to ReadyToSend | `sq_psn`, `timeout`, `retry_count`, `rnr_retry`, `max_rd_atomic` | As in the next row |
        /// | ReadyToSend or SendQueueDrain to ReadyToSend | | `current_state`, `access`, `qkey`, `rnr_delay`, `rate_limit`, `alt_path`, `migration` |
        /// | ReadyToSend to SendQueueDrain | | `notify_drained` |
        /// | SendQueueDrain to SendQueueDrain | | `port`, `pkey_index`, `route`, `access`, `qkey`, the timers, retries and limits on reads, `alt_path`, `migration` |
        /// | SendQueueError to ReadyToSend | | `current_state`, `access`, `qkey` |
        /// | Any state to Error | | |
        ///
        /// Each transport takes only the attributes that it has: `qkey` is UD's, and timers,
        /// retries and limits on reads are RC's and XRC's. A new queue pair is in Init, or in
        /// ReadyToSend if it needs no peer.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[must_use = "a change does nothing until it is applied"]
        #[doc(alias("ibv_qp_attr", "ibv_qp_attr_mask"))]
        pub struct QpChange {
            $($name: Option<$type>,)*
            depths: Option<(u32, u32)>,
        }

        impl QpChange {$(
            $(#[$meta])*
            pub fn $name(self, $name: $type) -> Self {
                Self { $name: Some($name), ..self }
            }
        )*}
    };
}

attributes! {
    /// Moves to this state. Reset is left to [`drain`](QueuePair::drain), which returns buffers.
    #[doc(alias = "qp_state")]
    state: QpState,
    /// States which state it is in, on a move to ReadyToSend. `soft0` refuses the change if that is
    /// untrue, and a card may just assume it.
    #[doc(alias = "cur_qp_state")]
    current_state: QpState,
    /// Whether a move to SendQueueDrain raises an [event](crate::EventKind::SendQueueDrained) once
    /// the requests that have begun are finished.
    #[doc(alias = "en_sqd_async_notify")]
    notify_drained: bool,
    /// Its [port](crate::QpBuilder::port).
    #[doc(alias = "port_num")]
    port: u8,
    /// Its [partition](crate::QpBuilder::pkey_index).
    pkey_index: u16,
    /// The [Q_Key](crate::QpBuilder::qkey) that datagrams must carry.
    qkey: u32,
    /// The way to the peer, from the queue pair's port.
    #[doc(alias = "ah_attr")]
    route: Route,
    /// The [packet size](crate::ConnectOptions::mtu). If the two sides' differ, a message that is
    /// longer than the smaller fails.
    #[doc(alias = "path_mtu")]
    mtu: Mtu,
    /// The peer's number, of 24 bits.
    dest_qp_num: u32,
    /// The sequence number of the peer's first packet, of 24 bits. A request with a later one
    /// fails with [`RetryExceeded`](crate::Status::RetryExceeded).
    rq_psn: u32,
    /// That of our first packet.
    sq_psn: u32,
    /// The one-sided operations that the peer may use at all.
    #[doc(alias = "qp_access_flags")]
    access: Access,
    /// How many reads and atomics it has in flight. Further ones wait, and with 0 they fail.
    max_rd_atomic: u8,
    /// How many it accepts at once.
    max_dest_rd_atomic: u8,
    /// How long the peer [pauses](crate::ConnectOptions::rnr_delay) when there is no receive.
    #[doc(alias = "min_rnr_timer")]
    rnr_delay: Duration,
    /// How often it [tries again](crate::ConnectOptions::rnr_retry) when the peer has no receive.
    rnr_retry: Option<u8>,
    /// How long each try [waits](crate::ConnectOptions::timeout) for an acknowledgement.
    timeout: Option<Duration>,
    /// How often it tries again after a timeout, at most 7 times.
    #[doc(alias = "retry_cnt")]
    retry_count: u8,
    /// Loads an alternate path. Linux refuses one for a RoCE card.
    alt_path: AltPath,
    /// Arms the alternate path, or migrates to it.
    #[doc(alias = "path_mig_state")]
    migration: MigrationState,
    /// Paces its packets to this rate, with their headers counted. `None` ends that.
    rate_limit: Option<Rate>,
}

impl QpChange {
    /// No change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Resizes the device's queues, where it [can](crate::Limits::qp_resizing), to at most the
    /// [depths](QueuePair::capacity) that they were created with.
    #[doc(alias("cap", "IBV_QP_CAP"))]
    pub fn depths(self, max_send_wr: u32, max_recv_wr: u32) -> Self {
        Self { depths: Some((max_send_wr, max_recv_wr)), ..self }
    }

    /// All but the rate limit, checked. `start` is the port that the queue pair will be on.
    fn to_raw(self, qp: &Inner, start: u8) -> Result<(ibv_qp_attr, ibv_qp_attr_mask), Flaw> {
        let (device, mut attr, mut mask) = (&qp.device, ibv_qp_attr::default(), 0);
        let check = device.checker();
        let psn = |field, psn| check.at_most(field, psn, Psn::MAX).map(|()| psn);
        macro_rules! set {
            ($($name:ident => $bit:ident, $field:ident = $value:expr;)*) => {$(
                if let Some($name) = self.$name {
                    (attr.$field, mask) = ($value, mask | $bit);
                }
            )*};
        }
        if self.state == Some(QpState::Reset) {
            return Err("a move to Reset would lose completions; use `drain`".into());
        }
        self.port.map_or(Ok(()), |port| device.check_port(port))?;
        set! {
            state => IBV_QP_STATE, qp_state = state.to_raw();
            current_state => IBV_QP_CUR_STATE, cur_qp_state = current_state.to_raw();
            notify_drained => IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify = notify_drained.into();
            port => IBV_QP_PORT, port_num = port;
            pkey_index => IBV_QP_PKEY_INDEX, pkey_index = pkey_index;
            qkey => IBV_QP_QKEY, qkey = qkey;
            route => IBV_QP_AV, ah_attr = route.leaving(start)?.to_raw(device)?;
            mtu => IBV_QP_PATH_MTU, path_mtu = mtu.to_raw();
            dest_qp_num => IBV_QP_DEST_QPN, dest_qp_num = dest_qp_num;
            rq_psn => IBV_QP_RQ_PSN, rq_psn = psn("rq_psn", rq_psn)?;
            sq_psn => IBV_QP_SQ_PSN, sq_psn = psn("sq_psn", sq_psn)?;
            access => IBV_QP_ACCESS_FLAGS, qp_access_flags = access.to_raw();
            max_rd_atomic => IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic = max_rd_atomic;
            max_dest_rd_atomic => IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic = max_dest_rd_atomic;
            rnr_delay => IBV_QP_MIN_RNR_TIMER, min_rnr_timer = timers::rnr_delay_code(rnr_delay)?;
            rnr_retry => IBV_QP_RNR_RETRY, rnr_retry = timers::rnr_retry_code(check, rnr_retry)?;
            timeout => IBV_QP_TIMEOUT, timeout = timers::timeout_code("timeout", timeout)?;
            retry_count => IBV_QP_RETRY_CNT, retry_cnt = retry_count;
            migration => IBV_QP_PATH_MIG_STATE, path_mig_state = migration.to_raw();
        }
        if let Some(path) = self.alt_path {
            path.store(qp, &mut attr)?;
            mask |= IBV_QP_ALT_PATH;
        }
        if let Some((max_send_wr, max_recv_wr)) = self.depths {
            // The slots where buffers wait do not grow.
            let created = Checker("its first depth");
            created.at_most("max_send_wr", max_send_wr, qp.capacity.max_send_wr)?;
            created.at_most("max_recv_wr", max_recv_wr, qp.capacity.max_recv_wr)?;
            let max_send_wr = max_send_wr + qp.budget.reserve();
            attr.cap = ibv_qp_cap { max_send_wr, max_recv_wr, ..qp.raw.cap };
            mask |= IBV_QP_CAP;
        }
        if let Some(mtu) = self.mtu {
            let most = device.mtu_of(device.port_at(start)?);
            Checker("the port").at_most("mtu", mtu.bytes(), most.bytes())?;
        }
        check.qp_attr(&attr, mask, &device.qp_limits())?;
        Ok((attr, mask))
    }
}

impl<T, S> QueuePair<T, S> {
    /// Applies a change: all of it, or none.
    ///
    /// [`connect`](Self::connect) does this for the usual connection. To connect step by step, move
    /// to ReadyToReceive and ReadyToSend, and call [`into_connected`](Self::into_connected).
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&mut self, change: &QpChange) -> Result<()> {
        let inner = &mut *self.inner;
        let action = &format!("modify queue pair {:#x}", inner.raw.qp_num);
        let (device, limits) = (&inner.device, inner.device.limits());
        let migrates = change.alt_path.is_some() || change.migration.is_some();
        let feature = "path migration (IBV_DEVICE_AUTO_PATH_MIG, on InfiniBand)";
        device.require(limits.path_migration || !migrates, action, feature)?;
        let feature = "resizing of queue pairs (IBV_DEVICE_RESIZE_MAX_WR)";
        device.require(limits.qp_resizing || change.depths.is_none(), action, feature)?;
        let port = match (change.port, change.route) {
            (Some(port), _) => port,
            // Path migration may have changed the port.
            (None, Some(_)) => inner.raw.query(IBV_QP_STATE | IBV_QP_PORT)?.port_num,
            (None, None) => inner.port,
        };
        let (mut attr, mut mask) =
            change.to_raw(inner, port).map_err(|flaw| Error::invalid(action, flaw))?;
        if let Some(limit) = change.rate_limit {
            (attr.rate_limit, mask) = (inner.rate_code(action, limit)?, mask | IBV_QP_RATE_LIMIT);
        }
        inner.raw.change(attr, mask)?;
        inner.port = change.port.unwrap_or(inner.port);
        inner.pkey_index = change.pkey_index.unwrap_or(inner.pkey_index);
        inner.destinations.qkey = change.qkey.unwrap_or(inner.destinations.qkey);
        inner.psn = change.sq_psn.unwrap_or(inner.psn);
        inner.rate_limit = change.rate_limit.unwrap_or(inner.rate_limit);
        Ok(())
    }
}

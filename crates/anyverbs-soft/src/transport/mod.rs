//! How a QP reaches its peers. Each transport owns its state, and borrows the [`QpCore`].
//!
//! A transport never changes the QP's state. It returns a [`Failure`], on which the engine acts.

mod credit;
mod datagram;
mod roce;
mod shm;
mod stopwatch;
mod xrc;

use std::sync::Arc;
use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_sys::ibv_qp_attr;
pub(crate) use credit::Occasion;
pub(crate) use datagram::Datagram;
pub(crate) use roce::{RoceConn, TimeWait, switch};
use shm::{Link, Rx, ShmConn, UcConn};
pub(crate) use shm::{Peering, RxProbe};
pub(crate) use stopwatch::Stopwatch;
use xrc::{XrcSender, XrcSrq, XrcTarget};

use crate::cq::Sink;
use crate::error::Result;
use crate::extensions::Counters;
use crate::host::Contact;
use crate::qp::{Failure, QpCore};
use crate::shm::NotifyMode;
use crate::types::QpType;

/// A live peer is given at least this long, because unlike a card it has to wait for a core.
const LEAST_SILENCE: Duration = Duration::from_millis(250);

#[expect(clippy::large_enum_variant, reason = "the fast path's state lies beside the QP's")]
#[repr(u8)]
pub(crate) enum Transport {
    /// In Reset, Init and Error.
    Closed,
    Rc(ShmConn),
    Uc(Box<UcConn>),
    /// RC, UC or XRC over UDP.
    Roce(Box<RoceConn>),
    /// RC over UDP, which the program has moved to Error.
    TimeWait(Box<TimeWait>),
    /// UD and raw packets, in shared memory and over UDP.
    Datagram(Box<Datagram>),
    XrcSend(Box<XrcSender>),
    XrcRecv(Box<XrcTarget>),
    XrcSrq(Box<XrcSrq>),
}

/// What a send queue waits for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Wait {
    Nothing,
    /// An ACK that will probably come with the peer's next message.
    Reply,
    #[default]
    Ack,
    /// The next poll. No notification exists for what it lacks, such as room for a datagram or
    /// another turn to copy.
    Poll,
}

/// Why a send queue in shared memory does not advance, and how long that may last.
pub(crate) struct Stall {
    pub(crate) cause: Cause,
    /// Absent if it may last for ever.
    pub(crate) timeout: Option<Duration>,
    /// A value whose change shows that the peer is alive, and so restarts the time.
    pub(crate) sign_of_life: Option<u64>,
}

/// The data path.
impl Transport {
    /// Starts as many queued requests as can be started.
    #[inline(never)]
    pub(crate) fn start(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        match self {
            Self::Rc(conn) => conn.start(core),
            Self::Uc(uc) => uc.start(core),
            Self::Roce(roce) => roce.send(core, false),
            Self::Datagram(datagram) => datagram.start(core),
            Self::XrcSend(sender) => sender.start(core),
            Self::Closed | Self::TimeWait(_) | Self::XrcRecv(_) | Self::XrcSrq(_) => Ok(()),
        }
    }

    /// Follows a post whose requests were queued and then started.
    pub(crate) fn note_post(&mut self, core: &QpCore) {
        if let Self::Rc(conn) = self {
            conn.note_post(core);
        }
    }

    #[inline(always)]
    pub(crate) fn wait(&self, core: &QpCore) -> Wait {
        match self {
            _ if core.sq.startable() == 0 => Wait::Nothing,
            Self::Rc(conn) => conn.wait(),
            Self::XrcSend(sender) => sender.conn.wait(),
            Self::Datagram(_) => Wait::Poll,
            _ => Wait::Ack,
        }
    }

    /// Whether this side has more to copy for a long WRITE or READ.
    pub(crate) fn is_copying(&mut self) -> bool {
        self.conn().is_some_and(|conn| conn.wait() == Wait::Poll)
    }

    /// Acts on what peers in shared memory have written. A poll gives the notify `mode` that holds
    /// from now on. Returns whether there is more to do.
    #[inline(always)]
    pub(crate) fn progress(
        &mut self,
        core: &mut QpCore,
        sink: &mut Sink,
        mode: Option<NotifyMode>,
        reads_ack: bool,
    ) -> Result<bool, Failure> {
        let conn = match self {
            Self::Rc(conn) => conn,
            Self::Datagram(datagram) => return datagram.progress(core, sink, mode),
            Self::XrcSrq(srq) => return srq.progress(core, sink, (mode, false), || ()),
            other => match other.conn() {
                Some(conn) => conn,
                None => return Ok(false),
            },
        };
        mode.into_iter().for_each(|mode| conn.set_notify_mode(mode));
        conn.progress(core, sink, reads_ack)
    }

    /// The same outside a poll.
    #[inline(never)]
    pub(crate) fn catch_up(&mut self, core: &mut QpCore, reads_ack: bool) -> Result<bool, Failure> {
        self.progress(core, &mut Sink::none(), None, reads_ack)
    }

    /// The same for the service thread. `is_woken` says that a peer has asked for it.
    pub(crate) fn serve(&mut self, core: &mut QpCore, is_woken: bool) -> Result<bool, Failure> {
        let has_more = match &mut *self {
            Self::XrcRecv(target) => return target.serve(core).map(|()| false),
            Self::XrcSrq(srq) => srq.progress(core, &mut Sink::none(), (None, is_woken), || ())?,
            Self::Datagram(_) => self.catch_up(core, true)?,
            other => other.conn().map_or(Ok(false), |conn| conn.serve(core, is_woken))?,
        };
        self.follow_peer(core);
        Ok(has_more)
    }

    /// Completes the requests that a peer in shared memory has acknowledged.
    pub(crate) fn read_ack(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        self.conn().map_or(Ok(()), |conn| conn.read_ack(core, &mut Sink::none()))
    }

    /// Has peers ring the doorbell from now on, or also wake the service thread. Returns whether
    /// there are requests already.
    pub(crate) fn stop_polling(&mut self, core: &mut QpCore, mode: NotifyMode) -> bool {
        match self {
            Self::Datagram(datagram) => datagram.senders.stop_polling(core, mode),
            Self::XrcSrq(srq) => srq.stop_polling(core, mode),
            other => other.conn().is_some_and(|conn| {
                if conn.rx.mode() != NotifyMode::Asleep {
                    conn.set_notify_mode(mode);
                }
                conn.rx.probe.has_request()
            }),
        }
    }

    /// Whether a request waits for a receive.
    pub(crate) fn awaits_receive(&mut self) -> bool {
        match self {
            Self::Datagram(datagram) => datagram.awaits_receive(),
            other => other.conn().is_some_and(|conn| conn.awaits_receive()),
        }
    }

    #[inline(always)]
    fn conn(&mut self) -> Option<&mut ShmConn> {
        match self {
            Self::Rc(conn) => Some(conn),
            Self::Uc(uc) => Some(&mut uc.conn),
            Self::XrcSend(sender) => Some(&mut sender.conn),
            _ => None,
        }
    }
}

/// Opening, changing and closing.
impl Transport {
    /// The transport in shared memory of a QP that moves to RTR with `attr`. On failure nothing has
    /// changed.
    pub(crate) fn open(
        core: &mut QpCore,
        attr: &ibv_qp_attr,
        probe: &Arc<RxProbe>,
        peering: Peering,
    ) -> Result<Self> {
        let earlier = std::mem::replace(&mut core.attr, *attr);
        let conn =
            |core, peering| Rx::open(core, probe, attr.rq_psn).map(|rx| ShmConn::new(rx, peering));
        let opened = match core.config.qp_type {
            QpType::Rc => conn(core, peering).map(Self::Rc),
            QpType::Uc => conn(core, peering).map(|conn| Self::Uc(UcConn::new(conn).into())),
            QpType::XrcSend => {
                conn(core, peering).map(|conn| Self::XrcSend(XrcSender::new(conn).into()))
            }
            QpType::XrcRecv => {
                XrcTarget::open(core, probe, peering).map(|it| Self::XrcRecv(it.into()))
            }
            QpType::XrcSrq => XrcSrq::open(core, probe).map(|it| Self::XrcSrq(it.into())),
            QpType::Ud | QpType::Raw => {
                Datagram::open(core, probe).map(|it| Self::Datagram(it.into()))
            }
        };
        opened.inspect_err(|_| core.attr = earlier)
    }

    /// Follows any change of the QP's attributes, faults or rate limit.
    pub(crate) fn publish(&mut self, core: &mut QpCore) {
        match self {
            Self::Datagram(datagram) => datagram.publish(core),
            Self::XrcSend(sender) => sender.publish(core),
            Self::XrcRecv(target) => _ = target.rx.publish(core),
            other => _ = other.conn().map(|conn| conn.publish(core)),
        }
    }

    /// Links to the peer now, so that the first message does not have to.
    pub(crate) fn prepare(&mut self, core: &mut QpCore) {
        let _ = self.conn().map(|conn| conn.ensure_link(core));
    }

    /// Catches up with what a peer in shared memory has done about migration.
    pub(crate) fn follow_peer(&mut self, core: &mut QpCore) {
        match self {
            Self::XrcSend(sender) => sender.follow_peer(core),
            other => _ = other.conn().map(|conn| conn.follow_peer(core)),
        }
    }

    /// Migrates to the alternate path, and has the peer follow.
    pub(crate) fn migrate(&mut self, core: &mut QpCore) {
        core.migrate();
        match self {
            Self::Roce(roce) => roce.change_path(core),
            other => other.publish(core),
        }
    }

    /// Forgets the request in progress of an unreliable QP, whose send queue has failed.
    pub(crate) fn abandon_send(&mut self, core: &mut QpCore) {
        match self {
            Self::Roce(roce) => roce.restart(core),
            Self::Datagram(datagram) => datagram.outbound.abandon_send(),
            _ => {}
        }
        self.publish(core);
    }

    /// What is to remain of it once the program has moved the QP to Error.
    pub(crate) fn remainder(&self, core: &QpCore) -> Self {
        match self {
            Self::Roce(roce) if core.config.qp_type == QpType::Rc => {
                Self::TimeWait(Box::new(roce.time_wait(core)))
            }
            Self::TimeWait(time_wait) => Self::TimeWait(time_wait.clone()),
            _ => Self::Closed,
        }
    }

    /// Waits until no peer touches anything on this QP's behalf. `send` is why its oldest request
    /// has failed, if it has.
    pub(crate) fn close(&mut self, core: &mut QpCore, send: Option<Cause>) {
        match &mut std::mem::replace(self, Self::Closed) {
            Self::Roce(roce) => roce.close(core),
            Self::Datagram(datagram) => datagram.close(core),
            Self::XrcSend(sender) => sender.close(core, send),
            Self::XrcRecv(target) => target.rx.close(core),
            Self::XrcSrq(srq) => srq.close(core),
            other => _ = other.conn().map(|conn| conn.close(core)),
        }
        core.mrs.abandon();
        core.is_established = false;
    }

    fn rx(&mut self) -> Option<&Rx> {
        match self {
            Self::Datagram(datagram) => Some(&datagram.senders.rx),
            Self::XrcRecv(target) => Some(&target.rx),
            other => other.conn().map(|conn| &conn.rx),
        }
    }

    /// The PSN that a peer in shared memory has counted up to.
    pub(crate) fn rq_psn(&mut self) -> Option<u32> {
        self.rx().map(Rx::psn)
    }

    /// For a connection in shared memory on which nothing is in flight, its handshake.
    pub(crate) fn idle_peering(&mut self, core: &QpCore) -> Option<Option<&Contact>> {
        match self {
            Self::XrcRecv(target) => Some(target.contact.as_deref()),
            other => other
                .conn()
                .filter(|conn| !conn.is_busy(core))
                .map(|conn| conn.peering.contact.as_deref()),
        }
    }

    /// Gives `each` the cores that respond for an XRC SRQ under this QP's lock.
    pub(crate) fn for_each_inner_core(&mut self, mut each: impl FnMut(&mut QpCore)) {
        match self {
            Self::XrcSrq(srq) => srq.channels().for_each(|channel| each(&mut channel.core)),
            Self::Roce(roce) => roce.xrc.core().into_iter().for_each(each),
            _ => {}
        }
    }

    /// Whether the peer has found no receive for a request since the last call.
    pub(crate) fn take_rnr(&mut self) -> bool {
        match self {
            Self::Roce(roce) => std::mem::take(&mut roce.has_had_rnr),
            other => other.rx().is_some_and(Rx::take_rnr),
        }
    }

    /// The QP's counters, with what peers and inner cores have counted.
    pub(crate) fn counters(&mut self, core: &QpCore) -> Counters {
        let mut counters = core.counters;
        let rnrs = self.rx().map_or(0, Rx::rnrs);
        counters.rnrs += rnrs;
        counters.rnrs_received += rnrs;
        self.for_each_inner_core(|inner| xrc::add_counters(&mut counters, &inner.counters));
        counters
    }

    fn for_each_link(&mut self, mut each: impl FnMut(&mut Link)) {
        match self {
            Self::Datagram(datagram) => datagram.outbound.links().for_each(each),
            Self::XrcSend(sender) => sender.links().for_each(each),
            Self::XrcSrq(srq) => {
                srq.channels().filter_map(|it| it.conn.link.as_deref_mut()).for_each(each)
            }
            other => _ = other.conn().and_then(|conn| conn.link.as_deref_mut()).map(&mut each),
        }
    }

    /// Drops the mappings of peers' memory that have been evicted.
    pub(crate) fn prune(&mut self) {
        self.for_each_link(Link::prune);
    }

    /// Frees what an idle QP does not need.
    pub(crate) fn trim(&mut self) {
        match self {
            Self::Datagram(datagram) => datagram.outbound.forget_ended(),
            Self::XrcSend(sender) => sender.forget_ended(),
            Self::XrcSrq(srq) => srq.channels().for_each(|channel| channel.read_ack()),
            _ => {}
        }
        self.for_each_link(Link::trim);
    }
}

/// Timeouts in shared memory. Over UDP the protocol's requester keeps its own.
impl Transport {
    /// Wakes the peers that have left requests unread.
    pub(crate) fn kick(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        match self {
            Self::Uc(uc) => uc.kick(core),
            Self::Datagram(datagram) => datagram.outbound.kick(core),
            other => other.conn().map_or(Ok(()), |conn| conn.kick(core))?,
        }
        Ok(())
    }

    /// Whether the requests wait only for a process on this host to run.
    pub(crate) fn is_peer_paused(&mut self, core: &QpCore) -> bool {
        match self {
            Self::Datagram(datagram) => datagram.outbound.is_receiver_paused(),
            other => other.conn().is_some_and(|conn| conn.is_peer_paused(core)),
        }
    }

    pub(crate) fn stall(&mut self, core: &mut QpCore, is_peer_paused: bool) -> Option<Stall> {
        match self {
            Self::Uc(uc) => Some(uc.stall()),
            Self::Datagram(datagram) => datagram.outbound.stall(core, is_peer_paused),
            other => other.conn().map(|conn| conn.stall(core)),
        }
    }

    /// Ends a stall. A reliable QP fails, and an unreliable one stops waiting for that receiver.
    pub(crate) fn time_out(&mut self, core: &mut QpCore, cause: Cause) -> Result<(), Failure> {
        match self {
            Self::Uc(uc) => uc.time_out(core),
            Self::Datagram(datagram) => datagram.outbound.stop_waiting(),
            other => other.conn().map_or(Ok(()), |conn| conn.time_out(core, cause))?,
        }
        Ok(())
    }

    /// Whether a request has begun, and has yet to end.
    pub(crate) fn is_busy(&mut self, core: &QpCore) -> bool {
        match self {
            Self::Datagram(datagram) => datagram.outbound.is_busy(),
            other => other.conn().is_some_and(|conn| conn.is_busy(core)),
        }
    }

    /// Whether messages that have completed are still kept for their receivers.
    pub(crate) fn has_backlog(&self) -> bool {
        match self {
            Self::Uc(uc) => uc.has_backlog(),
            Self::Datagram(datagram) => datagram.outbound.has_backlog(),
            _ => false,
        }
    }
}

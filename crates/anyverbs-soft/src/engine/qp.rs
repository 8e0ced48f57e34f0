//! A QP as other threads see it: its lock, and the hints that spare a poll from taking that.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::Duration;
use std::{hint, mem, ptr, thread};

use anyverbs_sys::*;

use super::locked::{Locked, QpState};
use super::{Engine, Poller};
use crate::cq::{Cq, Cqe, Sink};
use crate::error::Result;
use crate::extensions::Counters;
use crate::host::is_group;
use crate::limits::MAX_QP;
use crate::nic::counters;
use crate::os::{Allocator, Guard, Lock, lock_if_biased, lock_within, try_lock_fairly};
use crate::qp::{QpConfig, QpCore};
use crate::shm::NotifyMode;
use crate::transport::{Occasion, Peering, RxProbe, Transport, Wait};
use crate::types::QpType;
use crate::udp::Packets;
use crate::wq::{RecvQueue, SendList, SendQueue};

/// How many milliseconds in a row the destruction of a QP waits for its receivers to take more.
const LINGER_MS: u32 = 20;

pub(crate) struct Qp {
    pub(crate) config: QpConfig,
    pub(super) engine: Arc<Engine>,
    /// Those of its CQs.
    pollers: Vec<Arc<Poller>>,
    pub(super) probe: Arc<RxProbe>,
    pub(super) hints: Hints,
    pub(super) state: Lock<QpState>,
}

/// What is read and written without the lock.
#[derive(Default)]
pub(super) struct Hints {
    wait: AtomicU8,
    /// Whether each CQ looks at this QP when it is polled.
    pub(super) is_hot_for_send: AtomicBool,
    pub(super) is_hot_for_recv: AtomicBool,
    /// What the service thread has left to the lock's holder: [`SERVICE`] and [`TICK`].
    pub(super) deferred: AtomicU8,
    /// Whether a poll has advanced the QP since the last tick.
    pub(super) is_tended: AtomicBool,
    /// A poll has found the lock taken, so the service thread need not go on in its place.
    pub(super) has_waiting_poller: AtomicBool,
    /// In strict mode, how many requests had been posted up to the last one that was polled.
    pub(super) freed: AtomicU32,
}

/// A peer has woken the service thread.
pub(super) const SERVICE: u8 = 1;
/// A tick is due.
pub(super) const TICK: u8 = 2;

impl Hints {
    #[inline(always)]
    pub(super) fn wait(&self) -> Wait {
        match self.wait.load(Relaxed) {
            0 => Wait::Nothing,
            1 => Wait::Reply,
            2 => Wait::Ack,
            _ => Wait::Poll,
        }
    }

    #[inline(always)]
    pub(super) fn set_wait(&self, wait: Wait) {
        self.wait.store(wait as u8, Relaxed);
    }
}

/// Posting and polling.
impl Qp {
    /// Runs `work` under the lock.
    #[inline(always)]
    pub(super) fn with_lock<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> T {
        Locked::run(self, &mut self.state.lock(), work)
    }

    #[inline(always)]
    pub(crate) fn post_send(&self, list: &mut impl SendList) -> Result<()> {
        let mut state = self.state.lock();
        let QpState { core, transport, .. } = &mut *state;
        let wait = match transport {
            Transport::Rc(conn) => conn.post(core, list),
            Transport::Datagram(datagram) => datagram.post(core, list),
            _ => return self.post_queued(state, list),
        };
        if list.front().is_some() || !self.is_watched(core, wait) || self.has_loose_ends(core) {
            return self.end_post(&mut state, list);
        }
        self.hints.set_wait(wait);
        Ok(())
    }

    /// Posts on a transport that has no fast path.
    #[inline(never)]
    fn post_queued(&self, mut state: Guard<QpState>, list: &mut impl SendList) -> Result<()> {
        let posted = self.end_post(&mut state, list);
        let is_window_full =
            matches!(&state.transport, Transport::Roce(roce) if roce.awaits_turn());
        drop(state);
        if is_window_full {
            self.engine.network.read_for_post();
        }
        posted
    }

    /// Queues the requests that the transport has not taken.
    #[inline(never)]
    fn end_post(&self, state: &mut QpState, list: &mut impl SendList) -> Result<()> {
        Locked::run(self, state, |locked| {
            if list.front().is_some() {
                return locked.enqueue(&mut |queue| list.enqueue(queue));
            }
            locked.update_wait();
            Ok(())
        })
    }

    /// Has `fill` add requests to the send queue, and starts them even if it then fails.
    pub(crate) fn enqueue(&self, mut fill: impl FnMut(&mut SendQueue) -> Result<()>) -> Result<()> {
        self.with_lock(|locked| locked.enqueue(&mut fill))
    }

    /// The fast path of posting receives: lends `fill` the queue, unless that takes more care.
    #[inline(always)]
    pub(crate) fn try_post_recv(&self, fill: impl FnOnce(&mut RecvQueue)) {
        // While it has receives, the QP is in a state to take more, and no message waits for one.
        // With an SRQ the queue is then full.
        if let Some(mut state) = lock_if_biased(&self.state)
            && state.core.rq.len() > 0
        {
            fill(&mut state.core.rq);
        }
    }

    /// Has `fill` add requests to the receive queue.
    pub(crate) fn post_recv(
        &self,
        mut fill: impl FnMut(&mut RecvQueue) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.core.rq.len() == 0 && !self.config.qp_type.is_reliable() {
            drop(state);
            self.read_sockets();
            state = self.state.lock();
        }
        Locked::run(self, &mut state, |locked| locked.post_recv(&mut fill))
    }

    /// Drops the unreliable messages that have come while there was no receive.
    pub(super) fn drop_unmatched(&self) {
        self.read_sockets();
        self.with_lock(|locked| locked.deliver_or_drop());
    }

    fn read_sockets(&self) {
        if self.config.recv_cq.is_networked.load(Relaxed) {
            self.engine.network.read_all();
        }
    }

    /// Works on behalf of a poll of `cq`. Returns whether anything advanced.
    #[inline(always)]
    pub(super) fn poll(&self, cq: &Cq, sink: &mut Sink, reads_ack: bool) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            return self.poll_when_free(cq, sink, reads_ack);
        };
        let QpState { core, transport, .. } = &mut *state;
        if !reads_ack
            && let Transport::Rc(conn) = transport
            && conn.receive_eager(core, sink)
        {
            self.hints.is_tended.store(true, Relaxed);
            if core.sq.has_unsent() || self.has_loose_ends(core) {
                Locked::end_poll(self, &mut state);
            } else {
                self.hints.set_wait(if core.sq.sent() == 0 { Wait::Nothing } else { Wait::Ack });
            }
            return true;
        }
        Locked::poll(self, &mut state, sink, reads_ack)
    }

    /// Whether polls and ticks will see to what the send queue waits for.
    #[inline(always)]
    pub(super) fn is_watched(&self, core: &QpCore, wait: Wait) -> bool {
        wait == Wait::Nothing || (self.hints.is_hot_for_send.load(Relaxed) && core.is_ticking)
    }

    /// Whether something must be done before the lock is released.
    #[inline(always)]
    pub(super) fn has_loose_ends(&self, core: &QpCore) -> bool {
        self.hints.deferred.load(Relaxed)
            | u8::from(core.has_lost_completion)
            | core.attr.sq_draining
            != 0
    }

    /// A program that has armed its CQ will sleep if this poll finds nothing, so only that waits
    /// for the lock.
    #[cold]
    fn poll_when_free(&self, cq: &Cq, sink: &mut Sink, reads_ack: bool) -> bool {
        self.hints.has_waiting_poller.store(!cq.is_armed(), Relaxed);
        cq.is_armed() && Locked::poll(self, &mut self.state.lock(), sink, reads_ack)
    }

    /// The poller has waited long: the peer may not be polling, or be there at all.
    #[cold]
    pub(super) fn kick_peer(&self, sink: &mut Sink) {
        if let Some(mut state) = self.state.try_lock() {
            Locked::poll(self, &mut state, sink, true);
            Locked::run(self, &mut state, Locked::kick);
        }
    }

    /// The hints that say whether `cq` looks at this QP: none, one or both.
    fn hot_flags(&self, cq: &Cq) -> impl Iterator<Item = &AtomicBool> {
        let (config, hints) = (&self.config, &self.hints);
        let roles =
            [(&config.send_cq, &hints.is_hot_for_send), (&config.recv_cq, &hints.is_hot_for_recv)];
        roles.into_iter().filter(move |(own, _)| ptr::eq(&***own, cq)).map(|(_, flag)| flag)
    }

    /// Notes that `cq` will look at this QP. Returns false if it did already, or may not.
    pub(super) fn make_hot(&self, cq: &Cq) -> bool {
        self.hot_flags(cq).filter(|flag| !flag.swap(true, Relaxed)).count() > 0
    }

    /// Lets `cq` stop looking, unless there is work.
    #[cold]
    pub(super) fn park(&self, cq: &Cq) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        Locked::run(self, &mut state, |locked| {
            let is_busy = (ptr::eq(&*self.config.send_cq, cq)
                && self.hints.wait() != Wait::Nothing)
                || (ptr::eq(&*self.config.recv_cq, cq)
                    && locked.transport.stop_polling(locked.core, NotifyMode::Parked));
            if !is_busy {
                self.hot_flags(cq).for_each(|flag| flag.store(false, Relaxed));
            }
            !is_busy
        })
    }

    /// Works on behalf of the service thread. Returns false if it should come again.
    pub(crate) fn serve(&self) -> bool {
        self.hints.deferred.fetch_or(SERVICE, SeqCst);
        // The holder may be waiting for this very core, so the work is left to it.
        for _ in 0..64 {
            if let Some(mut state) = try_lock_fairly(&self.state) {
                Locked::run(self, &mut state, Locked::serve_for_program);
                return true;
            }
            hint::spin_loop();
        }
        false
    }

    /// The SRQ that it found empty has receives again.
    pub(super) fn resume(&self) {
        self.with_lock(|locked| {
            locked.for_each_core(|core| core.awaits_srq = false);
            locked.resume();
        });
    }

    /// Runs as the process ends, perhaps in a signal handler of the thread that holds the lock.
    pub(super) fn send_last_ack(&self) {
        let mut state = lock_within(&self.state, Duration::from_millis(100));
        if let Some(QpState { core, transport: Transport::Roce(roce), .. }) = state.as_deref_mut() {
            roce.send_last_ack(core);
        }
    }

    /// Goes on with a long READ's responses.
    pub(super) fn send_slice(&self) {
        self.with_lock(|locked| {
            if let Transport::Roce(roce) = locked.transport {
                roce.has_alarm = false;
                locked.answer(Occasion::Other);
            }
        });
    }

    /// Takes packets, and returns how many it has not dropped.
    pub(super) fn receive(&self, packets: &mut Packets) -> usize {
        self.with_lock(|locked| locked.receive(packets))
    }
}

/// Creating, observing and destroying.
impl Qp {
    pub(crate) fn new(
        engine: &Arc<Engine>,
        mut config: QpConfig,
        pollers: Vec<Arc<Poller>>,
        allocator: Option<&Allocator>,
    ) -> Result<Arc<Self>> {
        config.grant_sizes()?;
        // The program's allocator is not called under the table's lock.
        let (mut core, probe) =
            (QpCore::new(config.clone(), config.nic.next_rng(), allocator)?, RxProbe::new()?);
        let qp = engine.qps.insert(|index| {
            config.qp_num = engine.host.qp_num(index);
            core.set_number(config.qp_num);
            engine.host.directory.udp_switch(config.qp_num).store(0, Relaxed);
            let (engine, state) = (Arc::clone(engine), Lock::new(QpState::new(core)));
            Ok(Self { config, engine, pollers, probe, hints: Hints::default(), state })
        })?;
        match (qp.config.qp_type, &qp.config.srq) {
            (QpType::Ud | QpType::Raw, Some(srq)) => srq.has_datagram_users.store(true, Relaxed),
            (QpType::XrcRecv, _) => super::xrc::list_target(&qp.config),
            (QpType::XrcSrq, _) => qp.open_xrc_srq().inspect_err(|_| qp.destroy())?,
            _ => {}
        }
        Ok(qp)
    }

    /// No program moves an XRC SRQ through the states.
    fn open_xrc_srq(&self) -> Result<()> {
        let attr = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..Default::default() };
        self.with_lock(|locked| {
            *locked.transport =
                Transport::open(locked.core, &attr, &self.probe, Peering::default())?;
            Ok(())
        })
    }

    /// Gives up the creator's handle, which destroys any QP but an XRC receive QP that has others.
    pub(crate) fn release_handle(&self) {
        if self.config.qp_type != QpType::XrcRecv {
            return self.destroy();
        }
        super::xrc::release_creator(&self.config);
        self.with_lock(|locked| locked.update_target());
    }

    /// Once this returns, the QP touches no memory and makes no completion.
    pub(crate) fn destroy(&self) {
        let (host, QpConfig { qp_num, qp_type, .. }) = (&self.config.nic.host, &self.config);
        self.drain_backlogs();
        let is_first = self.with_lock(|locked| locked.destroy());
        self.add_to_port_counters();
        if is_first && self.config.nic.settings.stats {
            self.counters().inspect(|counters| super::stats::remember(&self.config, counters));
        }
        while let Some(group) =
            (*qp_type == QpType::Ud).then(|| host.any_group_of(*qp_num)).flatten()
        {
            let _ = self.detach(group);
        }
        while let Some(flow) = self.any_flow() {
            host.remove_flow(flow);
        }
        if *qp_type == QpType::XrcSrq {
            for target in self.engine.qps(|qp| qp.config.qp_type == QpType::XrcRecv) {
                target.with_lock(|locked| {
                    if let Transport::Roce(roce) = locked.transport {
                        roce.xrc.forget_srq(locked.core, *qp_num);
                    }
                });
            }
        }
    }

    /// Lets the receivers that are running take their backlogs.
    fn drain_backlogs(&self) {
        let flush = |locked: &mut Locked| {
            locked.transport.has_backlog().then(|| {
                let before = locked.core.progress;
                locked.kick();
                locked.core.progress != before
            })
        };
        let mut idle = 0;
        while let Some(has_moved) = self.with_lock(flush).filter(|_| idle < LINGER_MS) {
            idle = if has_moved { 0 } else { idle + 1 };
            thread::sleep(Duration::from_millis(1));
        }
    }

    pub(super) fn remove_from_table(&self) {
        self.engine.qps.remove(self.config.qp_num as usize % MAX_QP);
    }

    /// Takes its completions out of their CQs, as cards do at Reset and at destruction. Those of an
    /// SRQ stay, since they give its buffers back.
    pub(crate) fn purge_completions(&self) {
        let QpConfig { qp_num, srq, .. } = &self.config;
        let is_stale = |cqe: &Cqe| cqe.qp_num == *qp_num && !(srq.is_some() && cqe.is_receive());
        self.pollers.iter().for_each(|poller| poller.purge(is_stale));
    }

    /// Frees a destroyed QP's work queues now, since a poller may hold the rest for long.
    pub(crate) fn free_queues(&self) {
        let send = SendQueue::new(self.config.qp_type, &ibv_qp_cap::default(), 0, None);
        if let (Ok(mut send), Ok(mut recv)) = (send, RecvQueue::new(0, 0, None)) {
            let mut state = self.state.lock();
            mem::swap(&mut state.core.sq, &mut send);
            mem::swap(&mut state.core.rq, &mut recv);
        }
    }

    pub(crate) fn counters(&self) -> Option<Counters> {
        // A thread may hold the lock for good, if another is ending the process.
        let QpState { core, transport, .. } =
            &mut *lock_within(&self.state, Duration::from_secs(5))?;
        Some(Counters { faults: core.rng.hits.load(Relaxed), ..transport.counters(core) })
    }

    pub(crate) fn trim_receives(&self) {
        self.with_lock(|locked| locked.core.trim_receives(self.probe.has_request()));
    }

    pub(crate) fn add_to_port_counters(&self) {
        if counters::are_kept()
            // The wait is short, since a signal handler may call `exit` under this lock.
            && let Some(mut state) = lock_within(&self.state, Duration::from_millis(200))
        {
            let QpState { core, transport, .. } = &mut *state;
            let now = transport.counters(core);
            core.added_counters.catch_up(now, &self.config.nic, &core.attr);
        }
    }

    pub(crate) fn attach(&self, group: Ipv6Addr) -> Result<()> {
        let nic = &self.config.nic;
        if is_group(group) && nic.settings.netdev().is_some() {
            nic.socket(group)?.serve_datagrams();
            self.config.recv_cq.is_networked.store(true, Relaxed);
        }
        nic.host.attach(group, self.config.qp_num)
    }

    pub(crate) fn detach(&self, group: Ipv6Addr) -> Result<()> {
        let nic = &self.config.nic;
        nic.host.detach(group, self.config.qp_num)?;
        if nic.host.own_members(group).is_empty() {
            nic.leave(group);
        }
        Ok(())
    }

    pub(crate) fn any_flow(&self) -> Option<usize> {
        let QpConfig { qp_type, qp_num, nic, .. } = &self.config;
        (*qp_type == QpType::Raw).then(|| nic.host.any_flow_of(*qp_num)).flatten()
    }

    /// Drops the evicted mappings of peers' memory. Returns false if the lock is taken.
    pub(super) fn prune_mappings(&self) -> bool {
        let state = self.state.try_lock();
        state
            .map(|mut state| Locked::run(self, &mut state, |locked| locked.transport.prune()))
            .is_some()
    }

    pub(super) fn forget_mr(&self, key: u32) {
        self.with_lock(|locked| locked.for_each_core(|core| core.mrs.forget(key)));
    }

    pub(super) fn follow_switch_to_udp(&self) {
        self.with_lock(|locked| locked.follow_switch_to_udp());
    }

    /// Catches up with a change to its context's faults.
    pub(crate) fn follow_faults(&self) {
        self.with_lock(|locked| match locked.core.attr.qp_state {
            IBV_QPS_RESET | IBV_QPS_ERR => {}
            _ if self.config.nic.faults.is_dead() => locked.enter_error(None, None),
            _ => locked.transport.publish(locked.core),
        });
    }
}

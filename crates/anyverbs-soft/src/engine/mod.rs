//! Who does a QP's work: a thread that posts, a thread that polls, or the service thread.
//!
//! Each takes the QP's lock, calls its transport, and acts on the failure that it may return. Locks
//! are taken in this order: a poller's, the network reader's, a QP's, an SRQ's, a CQ's.

mod clock;
mod locked;
mod modify;
mod network;
mod poller;
mod qp;
mod reply_delay;
mod spin;
pub(crate) mod stats;
mod timer;
mod xrc;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) use clock::Clock;
use network::Network;
pub(crate) use poller::{PollState, Poller};
pub(crate) use qp::Qp;
pub(crate) use xrc::XrcHandle;

use crate::error::Result;
use crate::host::{Host, Table};
use crate::limits::MAX_QP;
use crate::qp::QpConfig;
use crate::shm::ALL_SENDERS;
use crate::types::QpType;
use crate::udp::Sockets;
use crate::wq::{RecvQueue, Srq};

/// A process's QPs, and the reader of its sockets.
pub(crate) struct Engine {
    host: Arc<Host>,
    qps: Table<Qp>,
    pub(crate) network: Network,
    /// Whether a process of another layout version has been met, for which UD QPs listen to UDP.
    has_met_other_layout: AtomicBool,
}

impl Engine {
    pub(crate) fn new(host: &Arc<Host>, sockets: &Arc<Sockets>) -> Arc<Self> {
        let engine = Arc::new_cyclic(|this| Self {
            host: Arc::clone(host),
            qps: Table::new("queue pairs", MAX_QP),
            network: Network::new(this, sockets),
            has_met_other_layout: false.into(),
        });
        let this = Arc::downgrade(&engine);
        host.unmapping.prune.get_or_init(|| {
            let is_busy = |qp: &&Arc<Qp>| !qp.prune_mappings();
            Box::new(move || {
                this.upgrade().is_none_or(|it| it.qps(|_| true).iter().filter(is_busy).count() == 0)
            })
        });
        engine
    }

    pub(crate) fn qp(&self, qp_num: u32) -> Option<Arc<Qp>> {
        self.qps.get(qp_num as usize % MAX_QP)
    }

    /// The XRC SRQ of this process that has a number.
    fn xrc_srq(&self, srq_num: u32) -> Option<QpConfig> {
        let is_it =
            |it: &Arc<Qp>| (it.config.qp_num, it.config.qp_type) == (srq_num, QpType::XrcSrq);
        self.qp(srq_num).filter(is_it).map(|srq| srq.config.clone())
    }

    pub(crate) fn qps(&self, is_wanted: impl Fn(&Qp) -> bool) -> Vec<Arc<Qp>> {
        self.qps.matching(is_wanted)
    }

    /// Serves the QPs that peers have woken. Gives `on_busy` those whose lock was taken.
    pub(crate) fn serve_woken(&self, mut on_busy: impl FnMut(Arc<Qp>)) {
        self.host.directory.service.drain(|index| {
            self.qps.get(index).filter(|qp| !qp.serve()).map(&mut on_busy);
        });
    }

    /// Has the shared receivers close the channels of processes that have left.
    pub(crate) fn review_senders(&self) {
        for qp in self.qps(|qp| qp.config.qp_type.is_shared_receiver()) {
            self.host.directory.active_senders(qp.config.qp_num).fetch_or(ALL_SENDERS, SeqCst);
            self.host.wake(qp.config.qp_num);
        }
    }

    /// Moves to UDP the QPs that a process of another layout version may want to reach.
    pub(crate) fn meet_other_layout(&self) {
        self.has_met_other_layout.store(true, SeqCst);
        self.qps(|_| true).iter().for_each(|qp| qp.follow_switch_to_udp());
    }

    /// Has a QP stop using an MR, after any copy in progress.
    pub(crate) fn evict_mr(&self, qp_num: u32, key: u32) {
        self.qp(qp_num).inspect(|qp| qp.forget_mr(key));
    }

    /// Has `fill` add receives to an SRQ, and resumes the QPs that wait for one.
    pub(crate) fn post_srq_recv(
        &self,
        srq: &Srq,
        fill: impl FnOnce(&mut RecvQueue) -> Result<()>,
    ) -> Result<()> {
        if srq.has_datagram_users.load(Relaxed) && srq.len() == 0 {
            self.drop_unmatched_datagrams(srq);
        }
        let (posted, has_waiters) = srq.post(fill);
        if has_waiters {
            self.resume_waiters(srq);
        }
        posted
    }

    /// A datagram that came while there was no receive must not get a later one.
    #[cold]
    fn drop_unmatched_datagrams(&self, srq: &Srq) {
        let uses_it = |qp: &Qp| qp.config.srq.as_deref().is_some_and(|its| std::ptr::eq(its, srq));
        for qp in self.qps(|qp| uses_it(qp) && qp.config.qp_type.is_datagram()) {
            qp.drop_unmatched();
        }
    }

    #[cold]
    fn resume_waiters(&self, srq: &Srq) {
        while let Some(qp_num) = srq.next_waiter() {
            self.qp(qp_num).inspect(|qp| qp.resume());
        }
    }

    /// Lets all the QPs that wait on an SRQ try again, since a new tag may be for any of them.
    pub(crate) fn resume_all(&self, srq: &Srq) {
        srq.take_waiters()
            .into_iter()
            .filter_map(|qp_num| self.qp(qp_num))
            .for_each(|qp| qp.resume());
    }
}

//! The two ends of a connection, and the clock that drives them.

use std::sync::Arc;
use std::time::Duration;

use anyverbs_proto::packet::{Operation, Service};
use anyverbs_proto::transport::{Congestion, Requester, Responder, TransportParams};
use anyverbs_proto::{Cause, Psn};

use crate::host::Host;
use crate::link::{Faults, Link};
use crate::queue::Queue;
use crate::work::{Effect, Memory, Work};

pub(crate) const MTU: u32 = 256;
/// In packets.
pub(crate) const WINDOW: u32 = 256;
pub(crate) const TIMEOUT: Duration = Duration::from_millis(67);
pub(crate) const TOTAL_TIMEOUT: Duration = TIMEOUT.saturating_mul(8);

pub(crate) const PARAMS: TransportParams = TransportParams {
    service: Service::Rc,
    dest_qp: 0x4011,
    pkey: 0xffff,
    is_migrated: true,
    offers_extensions: true,
    is_paced: false,
    mtu: MTU,
    max_rd_atomic: 16,
    min_rnr_timer: 12,
    rnr_retry: 7,
    total_timeout: Some(TOTAL_TIMEOUT),
    timeout: TIMEOUT,
};

/// With a card at either end.
pub(crate) const STANDARD: TransportParams = TransportParams { offers_extensions: false, ..PARAMS };

pub(crate) struct Simulation {
    pub(crate) params: TransportParams,
    pub(crate) requester: Requester,
    pub(crate) queue: Queue,
    /// Nothing once it has failed.
    pub(crate) responder: Option<Responder>,
    pub(crate) host: Host,
    pub(crate) now: Duration,
}

impl Simulation {
    pub(crate) fn new(params: TransportParams, psn: Psn, seed: u64) -> Self {
        let congestion = Congestion::new(params.mtu, WINDOW * params.mtu);
        Self::sharing(&congestion, params, psn, seed)
    }

    /// One of several connections, which `congestion` knows by its seed.
    pub(crate) fn sharing(
        congestion: &Arc<Congestion>,
        params: TransportParams,
        psn: Psn,
        seed: u64,
    ) -> Self {
        Self {
            params,
            requester: Requester::new(congestion, seed as u32, psn),
            queue: Queue::new(Link::new(2 * seed)),
            responder: Some(Responder::new(congestion, psn)),
            host: Host::new(Link::new(2 * seed + 1)),
            now: Duration::ZERO,
        }
    }

    /// An RC connection whose PSNs start at zero, with these operations and lengths posted.
    pub(crate) fn of(requests: &[(Operation, u32)]) -> Self {
        let mut simulation = Self::new(PARAMS, Psn::new(0), 0);
        requests.iter().for_each(|&(operation, len)| simulation.post(operation, len));
        simulation
    }

    /// The same without the extensions.
    pub(crate) fn standard(requests: &[(Operation, u32)]) -> Self {
        Self { params: STANDARD, ..Self::of(requests) }
    }

    pub(crate) fn post(&mut self, operation: Operation, len: u32) {
        self.queue.posted.push(Work::new(operation, len));
    }

    /// Has the responder expect another PSN than the requester sends.
    pub(crate) fn expect(&mut self, psn: u32) {
        self.responder = Some(Responder::new(&Congestion::new(MTU, 0), Psn::new(psn)));
    }

    pub(crate) fn links(&mut self) -> [&mut Link; 2] {
        [&mut self.queue.link, &mut self.host.link]
    }

    pub(crate) fn set_faults(&mut self, faults: Faults) {
        self.links().into_iter().for_each(|link| link.faults = faults);
    }

    /// How many packets have been sent, both ways.
    pub(crate) fn packets(&self) -> usize {
        self.queue.link.log.len() + self.host.link.log.len()
    }

    /// Runs until a request fails, or nothing more is going to happen.
    pub(crate) fn run(&mut self) -> Result<(), Cause> {
        while self.step()? {
            assert!(self.packets() < 1 << 20, "the two ends never fall silent");
        }
        Ok(())
    }

    /// Does all that is due, and moves the clock on. Returns false if nothing more will be.
    pub(crate) fn step(&mut self) -> Result<bool, Cause> {
        let (params, now) = (&self.params.clone(), self.now);
        self.links().into_iter().for_each(|link| link.now = now);
        let host = &mut self.host;
        while let Some((header, mut payload)) = self.queue.link.receive() {
            self.responder.take_if(|it| it.receive(params, host, &header, &mut payload).is_err());
        }
        self.responder.take_if(|it| it.resume(params, host).is_err());
        if let Some(ack) = self.responder.as_mut().and_then(|it| it.take_ack(params)) {
            self.host.link.send(&ack.header, &ack.payload);
        }
        while let Some((header, mut payload)) = self.host.link.receive() {
            self.requester.receive(params, &mut self.queue, &header, &mut payload)?;
        }
        self.requester.send(params, &mut self.queue)?;
        let deadlines =
            [self.requester.deadline(), self.responder.as_ref().and_then(Responder::deadline)];
        assert!(deadlines.iter().flatten().all(|&deadline| deadline > now), "deadlines lie ahead");
        let arrivals = self.links().map(|link| link.next_arrival());
        let next = arrivals.into_iter().chain(deadlines).flatten().min();
        self.now = next.unwrap_or(now);
        Ok(next.is_some())
    }

    /// The memory, the effects and the fetched bytes that there would be without a network.
    pub(crate) fn ideal(&self) -> (Memory, Vec<Effect>, Vec<Vec<u8>>) {
        let mut memory = Memory::new();
        let (effects, fetched): (Vec<_>, _) =
            self.queue.posted.iter().map(|work| memory.apply(work)).unzip();
        (memory, effects.into_iter().flatten().collect(), fetched)
    }

    #[track_caller]
    pub(crate) fn deliver(&mut self) {
        assert_eq!(self.run(), Ok(()));
        self.check();
    }

    /// Checks that nothing was lost, doubled, reordered or changed.
    #[track_caller]
    pub(crate) fn check(&self) {
        let (memory, effects, fetched) = self.ideal();
        assert_eq!(self.queue.completed.len(), fetched.len(), "all requests complete");
        assert!(self.host.effects == effects, "each request has its effect once, in order");
        assert!(self.queue.completed == fetched, "reads and atomics fetch what was there");
        assert!(self.host.memory.0 == memory.0, "the memory ends as it should");
        assert!(!self.requester.is_busy());
        assert_eq!(self.responder.as_ref().map(Responder::psn), Some(self.requester.psn()));
    }
}

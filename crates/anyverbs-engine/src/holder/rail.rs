//! One pair of ports: linking, probing, and failing.
//!
//! ```text
//! Down -> Asked -> Probing -> Up -> Unlinking -> Down
//! ```
//!
//! Creating and connecting a queue pair happen on another thread. A card takes milliseconds for them,
//! and on RoCE waits up to a second for the peer's MAC address.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyverbs::marker::{Pending, Rc};
use anyverbs::{ConnectOptions, Endpoint, QueuePair, RemoteMemory, SendRequest};
use tokio::sync::Notify;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::Context;
use super::job::{Returns, Slice};
use super::link::Link;
use super::queues::Queue;
use crate::control::Wire;
use crate::control::message::{RailId, Request};
use crate::{Error, ErrorKind, RailReport, Result};

const DEPTH: u32 = 1024;

/// The pause before another attempt doubles up to a limit, which is long if the rail has never worked.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE_UNPROVEN: Duration = Duration::from_secs(30);

pub(super) struct Rail {
    pub(super) id: RailId,
    pub(super) is_to_card: bool,
    state: State,
    /// Why it last went down.
    failure: Option<Error>,
    pub(super) failures_in_a_row: u32,
    pub(super) has_worked: bool,
    counters: RailReport,
}

enum State {
    Down {
        retry_at: Instant,
    },
    /// Another thread is making the next state.
    Working(oneshot::Receiver<Result<State>>),
    Asked(QueuePair<Rc, Pending>, Queue),
    Probing(QueuePair, Queue, Instant),
    Up(Link),
    /// Until the owner confirms this, the bytes of a lost slice may still land.
    Unlinking {
        has_lost_slices: bool,
    },
}

impl State {
    fn down() -> Self {
        Self::Down { retry_at: Instant::now() }
    }
}

impl Rail {
    pub(super) fn new(id: RailId, name: String, is_to_card: bool) -> Self {
        Self {
            id,
            is_to_card,
            state: State::down(),
            failure: None,
            failures_in_a_row: 0,
            has_worked: false,
            counters: RailReport { name, ..Default::default() },
        }
    }

    /// Another queue pair between the same ports.
    pub(super) fn twin(&self) -> Self {
        Self::new(RailId { is_twin: true, ..self.id }, self.counters.name.clone(), self.is_to_card)
    }

    pub(super) fn failure(&self) -> Option<Error> {
        Some(self.failure.clone()?.on_rail(&self.counters.name))
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        if let State::Down { retry_at } = self.state { Some(retry_at) } else { None }
    }

    /// Present if it is up.
    pub(super) fn link(&self) -> Option<&Link> {
        if let State::Up(link) = &self.state { Some(link) } else { None }
    }

    pub(super) fn link_mut(&mut self) -> Option<&mut Link> {
        if let State::Up(link) = &mut self.state { Some(link) } else { None }
    }

    pub(super) fn is_up(&self) -> bool {
        self.link().is_some()
    }

    pub(super) fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.link().into_iter().flat_map(Link::slices)
    }

    pub(super) fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing(..))
    }

    pub(super) fn may_land_lost_bytes(&self) -> bool {
        matches!(self.state, State::Unlinking { has_lost_slices: true })
    }

    fn work(
        &mut self,
        (context, task): (&Arc<Context>, &Arc<Notify>),
        step: impl FnOnce(&Context, &Arc<Notify>) -> Result<State> + Send + 'static,
    ) {
        let ((done, result), its, task) = (oneshot::channel(), context.clone(), task.clone());
        self.state = State::Working(result);
        context.runtime.spawn_blocking(move || {
            let _ = done.send(step(&its, &task));
            task.notify_one();
        });
    }

    /// Makes a queue pair, and then asks the owner for one.
    pub(super) fn ask(&mut self, shared: (&Arc<Context>, &Arc<Notify>)) {
        let index = usize::from(self.id.holder);
        self.work(shared, move |context, task| {
            let port = &context.ports[index];
            let depth = DEPTH.min(port.device().limits().max_qp_wr);
            let queue = context.channels[index].queue(port, depth, task)?;
            let qp = port.pd.qp_builder(&queue.cq).max_send_wr(depth).max_recv_wr(1).build()?;
            Ok(State::Asked(qp, queue))
        });
    }

    pub(super) fn on_linked(
        &mut self,
        linked: Result<(Endpoint, RemoteMemory), String>,
        shared: (&Arc<Context>, &Arc<Notify>),
    ) -> Result<()> {
        let (qp, queue) = match mem::replace(&mut self.state, State::down()) {
            State::Asked(qp, queue) => (qp, queue),
            other => {
                self.state = other;
                return Err(Error::protocol("the peer links a rail that was not asked for"));
            }
        };
        let index = usize::from(self.id.holder);
        self.work(shared, move |context, _| {
            let refusal = |why| Error::new(ErrorKind::Device, format_args!("the peer {why}"));
            let (endpoint, target) = linked.map_err(refusal)?;
            // A request is tried eight times.
            let options = ConnectOptions::new().timeout(Some(context.timeouts.rail / 8));
            let mut qp = qp.connect_with(&endpoint, &options)?;
            qp.post_send(SendRequest::write(context.ports[index].probe_source(), target))?;
            Ok(State::Probing(qp, queue, Instant::now()))
        });
        Ok(())
    }

    pub(super) fn on_unlinked(&mut self) {
        if let State::Unlinking { .. } = self.state {
            self.state = self.pause();
        }
    }

    fn pause(&self) -> State {
        let limit = if self.has_worked { MAX_PAUSE } else { MAX_PAUSE_UNPROVEN };
        let pause = FIRST_PAUSE * ((1 << self.failures_in_a_row.min(16)) / 2);
        State::Down { retry_at: Instant::now() + pause.min(limit) }
    }

    /// Has it tried again at once, as if it had failed only so often.
    pub(super) fn forgive(&mut self, failures: u32) {
        self.failures_in_a_row = failures;
        if let State::Down { .. } = self.state {
            self.state = State::down();
        }
    }

    /// Destroys its queue pair, and has the owner fence the other.
    pub(super) fn fail(&mut self, error: Error, wire: &Wire, returns: &mut Returns) {
        let error = self.failure.insert(error).clone().on_rail(&self.counters.name);
        match self.is_up() {
            true => tracing::warn!(%error, "a rail has failed"),
            false => tracing::debug!(%error, "a rail does not come up"),
        }
        let has_lost_slices = self.slices().next().is_some();
        self.leave(State::Unlinking { has_lost_slices }, Some(error), returns);
        self.failures_in_a_row += 1;
        self.counters.failures += 1;
        wire.send(&Request::Unlink(self.id));
    }

    /// The end of a connection unlinks all its rails.
    pub(super) fn reset(&mut self, returns: &mut Returns) {
        if self.has_worked || self.retry_at().is_none() {
            self.leave(if self.has_worked { State::down() } else { self.pause() }, None, returns);
        }
    }

    fn leave(&mut self, state: State, error: Option<Error>, returns: &mut Returns) {
        if let State::Up(link) = mem::replace(&mut self.state, state) {
            link.end(error, returns);
        }
    }

    /// Takes its completions, and says whether there were any.
    pub(super) fn poll(
        &mut self,
        wire: &Wire,
        returns: &mut Returns,
        now: Instant,
    ) -> Result<bool> {
        match &mut self.state {
            State::Working(result) => {
                self.state = match result.try_recv() {
                    Ok(state) => state?,
                    Err(TryRecvError::Empty) => return Ok(false),
                    Err(TryRecvError::Closed) => return Err(Error::closed()),
                };
                if let State::Asked(qp, _) = &self.state {
                    wire.send(&Request::Link(self.id, qp.endpoint()));
                }
                Ok(true)
            }
            State::Probing(_, queue, _) => {
                let Some(completion) = queue.cq.poll()? else { return Ok(false) };
                completion.result()?;
                if let State::Probing(qp, queue, since) =
                    mem::replace(&mut self.state, State::down())
                {
                    self.state = State::Up(Link::new(qp, queue, since.elapsed()));
                }
                (self.has_worked, self.failures_in_a_row) = (true, 0);
                tracing::debug!(rail = self.counters.name, "a rail is up");
                Ok(true)
            }
            State::Up(link) => link.poll(returns, &mut self.counters, now),
            _ => Ok(false),
        }
    }

    /// Has its next completion wake the task.
    pub(super) fn arm(&mut self) -> Result<()> {
        match &mut self.state {
            State::Probing(_, queue, _) => Ok(queue.cq.arm()?),
            State::Up(link) if link.slices().next().is_some() => Ok(link.queue.cq.arm()?),
            _ => Ok(()),
        }
    }

    pub(super) fn report(&self) -> RailReport {
        let why_down =
            || self.failure.as_ref().map_or("it has yet to be probed".into(), Error::to_string);
        RailReport { why_down: (!self.is_up()).then(why_down), ..self.counters.clone() }
    }
}

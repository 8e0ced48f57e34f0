//! One pair of ports: linking, probing, and failing.
//!
//! ```text
//! Down -> Asked -> Probing -> Up -> Unlinking -> Down
//! ```

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyverbs::marker::{Pending, Rc};
use anyverbs::{ConnectOptions, Endpoint, QueuePair, RemoteMemory, SendRequest};
use tokio::sync::Notify;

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
    pub(super) failure: Option<Error>,
    pub(super) failures_in_a_row: u32,
    pub(super) has_worked: bool,
    counters: RailReport,
}

enum State {
    Down {
        retry_at: Instant,
    },
    Asked(QueuePair<Rc, Pending>, Queue),
    Probing(QueuePair, Queue, Instant),
    Up(Link),
    /// Until the owner confirms this, the bytes of a lost slice may still land.
    Unlinking {
        has_lost_slices: bool,
    },
}

impl Rail {
    pub(super) fn new(id: RailId, name: String, is_to_card: bool) -> Self {
        Self {
            id,
            is_to_card,
            state: State::Down { retry_at: Instant::now() },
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

    /// Asks the owner for a queue pair.
    pub(super) fn ask(&mut self, context: &Context, task: &Arc<Notify>, wire: &Wire) {
        let index = usize::from(self.id.holder);
        let (port, channel) = (&context.ports[index], &context.channels[index]);
        let create = || {
            let depth = DEPTH.min(port.device().limits().max_qp_wr);
            let queue = channel.queue(port, depth, task)?;
            Ok((port.pd.qp_builder(&queue.cq).max_send_wr(depth).max_recv_wr(1).build()?, queue))
        };
        match create() {
            Ok((qp, queue)) => {
                wire.send(&Request::Link(self.id, qp.endpoint()));
                self.state = State::Asked(qp, queue);
            }
            Err(error) => self.fail(error, wire, &mut Returns::new()),
        }
    }

    pub(super) fn on_linked(
        &mut self,
        linked: Result<(Endpoint, RemoteMemory), String>,
        context: &Context,
        wire: &Wire,
    ) -> Result<()> {
        let (qp, queue) =
            match mem::replace(&mut self.state, State::Unlinking { has_lost_slices: false }) {
                State::Asked(qp, queue) => (qp, queue),
                other => {
                    self.state = other;
                    return Err(Error::protocol("the peer links a rail that was not asked for"));
                }
            };
        let probe = || {
            let (endpoint, target) = linked
                .map_err(|why| Error::new(ErrorKind::Device, format_args!("the peer {why}")))?;
            // A request is tried eight times.
            let options = ConnectOptions::new().timeout(Some(context.timeouts.rail / 8));
            let mut qp = qp.connect_with(&endpoint, &options)?;
            let source = context.ports[usize::from(self.id.holder)].probe_source();
            qp.post_send(SendRequest::write(source, target))?;
            Ok(qp)
        };
        match probe() {
            Ok(qp) => self.state = State::Probing(qp, queue, Instant::now()),
            Err(error) => self.fail(error, wire, &mut Returns::new()),
        }
        Ok(())
    }

    pub(super) fn on_unlinked(&mut self) {
        if let State::Unlinking { .. } = self.state {
            let limit = if self.has_worked { MAX_PAUSE } else { MAX_PAUSE_UNPROVEN };
            let pause = FIRST_PAUSE * (1 << self.failures_in_a_row.min(16)) / 2;
            self.state = State::Down { retry_at: Instant::now() + pause.min(limit) };
        }
    }

    /// Destroys its queue pair, and has the owner fence the other.
    pub(super) fn fail(&mut self, error: Error, wire: &Wire, returns: &mut Returns) {
        let error = error.on_rail(&self.counters.name);
        match self.is_up() {
            true => tracing::warn!(%error, "a rail has failed"),
            false => tracing::debug!(%error, "a rail does not come up"),
        }
        let has_lost_slices = self.slices().next().is_some();
        self.leave(State::Unlinking { has_lost_slices }, Some(error.clone()), returns);
        self.failure = Some(error);
        self.failures_in_a_row += 1;
        self.counters.failures += 1;
        wire.send(&Request::Unlink(self.id));
    }

    /// The end of a connection unlinks all its rails.
    pub(super) fn reset(&mut self, returns: &mut Returns) {
        self.leave(State::Down { retry_at: Instant::now() }, None, returns);
    }

    fn leave(&mut self, state: State, error: Option<Error>, returns: &mut Returns) {
        if let State::Up(link) = mem::replace(&mut self.state, state) {
            link.end(error, returns);
        }
    }

    /// Takes its completions, and says whether there were any.
    pub(super) fn poll(&mut self, returns: &mut Returns) -> Result<bool> {
        match &mut self.state {
            State::Probing(_, queue, _) => {
                let Some(completion) = queue.cq.poll()? else { return Ok(false) };
                completion.result()?;
                if let State::Probing(qp, queue, since) =
                    mem::replace(&mut self.state, State::Down { retry_at: Instant::now() })
                {
                    self.state = State::Up(Link::new(qp, queue, since.elapsed()));
                }
                (self.has_worked, self.failures_in_a_row) = (true, 0);
                tracing::debug!(rail = self.counters.name, "a rail is up");
                Ok(true)
            }
            State::Up(link) => link.poll(returns, &mut self.counters),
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
        let prefix = format!("on the rail {}, ", self.counters.name);
        let why = |error: &Error| error.to_string().trim_start_matches(&prefix).to_owned();
        let why_down = || self.failure.as_ref().map_or("it has yet to be probed".into(), why);
        RailReport { why_down: (!self.is_up()).then(why_down), ..self.counters.clone() }
    }
}

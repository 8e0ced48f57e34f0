//! One pair of ports: linking, probing, posting slices, and failing.
//!
//! ```text
//! Down -> Asked -> Probing -> Up -> Unlinking -> Down
//! ```

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyverbs::marker::{Pending, Rc};
use anyverbs::{ConnectOptions, Endpoint, ExposedRange, QueuePair, RemoteMemory, SendRequest};
use tokio::sync::Notify;

use super::Context;
use super::job::Slice;
use super::queues::Queue;
use super::window::Window;
use crate::control::Wire;
use crate::control::message::{Direction, Grant, PortInfo, RailId, Request};
use crate::layout::Segment;
use crate::region::Region;
use crate::{Error, ErrorKind, RailReport, Result};

const DEPTH: u32 = 1024;
/// The most requests for a slice's bytes.
pub(super) const MAX_SEGMENTS: usize = 128;
/// Marks the last request of a slice or of a probe.
const LAST: u64 = 1;

/// The pause before another attempt doubles up to a limit, which is long if the rail has never worked.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE_UNPROVEN: Duration = Duration::from_secs(30);

pub(super) struct Rail {
    pub(super) id: RailId,
    is_to_card: bool,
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

struct Link {
    qp: QueuePair,
    queue: Queue,
    window: Window,
    /// With when each was posted, and its number of requests.
    slices: VecDeque<(Slice, Instant, usize)>,
}

/// Gives the slices that have left a rail: landed, or else lost, with the error that the first met.
pub(super) type Returns = Vec<(Slice, Result<(), Option<Error>>)>;

impl Rail {
    pub(super) fn new(id: RailId, ours: &str, theirs: &PortInfo) -> Self {
        Self {
            id,
            is_to_card: theirs.is_card,
            state: State::Down { retry_at: Instant::now() },
            failure: None,
            failures_in_a_row: 0,
            has_worked: false,
            counters: RailReport {
                name: format!("{ours} -> {}", theirs.name),
                ..Default::default()
            },
        }
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        if let State::Down { retry_at } = self.state { Some(retry_at) } else { None }
    }

    /// Its window, if it is up.
    pub(super) fn window(&self) -> Option<&Window> {
        if let State::Up(link) = &self.state { Some(&link.window) } else { None }
    }

    pub(super) fn has_room(&self) -> bool {
        matches!(&self.state, State::Up(link) if link.window.has_room() && link.qp.send_room() > MAX_SEGMENTS)
    }

    pub(super) fn slices(&self) -> impl Iterator<Item = &Slice> {
        let link = if let State::Up(link) = &self.state { Some(link) } else { None };
        link.into_iter().flat_map(|link| link.slices.iter().map(|it| &it.0))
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
            qp.post_send(SendRequest::write(source, target).user_data(LAST))?;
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
        match self.window() {
            Some(_) => tracing::warn!(%error, "a rail has failed"),
            None => tracing::debug!(%error, "a rail does not come up"),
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

    fn leave(&mut self, state: State, mut error: Option<Error>, returns: &mut Returns) {
        if let State::Up(Link { mut qp, slices, .. }) = mem::replace(&mut self.state, state) {
            // Either this or its destruction stops the device.
            let _ = qp.set_error();
            returns.extend(slices.into_iter().map(|(slice, ..)| (slice, Err(error.take()))));
        }
    }

    /// Posts the segments of a slice on a rail that [has room](Self::has_room).
    pub(super) fn post(
        &mut self,
        (slice, segments): (Slice, &[Segment]),
        (direction, region, grant): (Direction, &Region, &Grant),
        sink: impl Fn() -> ExposedRange,
    ) -> Result<()> {
        let State::Up(link) = &mut self.state else { unreachable!("the rail has room") };
        let (ours, keys) =
            (&region.ports[usize::from(self.id.holder)], &grant.keys[usize::from(self.id.owner)]);
        let remote = |offset: usize, len: usize| {
            RemoteMemory::new(
                grant.address.wrapping_add(offset as u64),
                len as u64,
                keys.rkeys[offset >> keys.shift],
            )
        };
        // A card acknowledges a WRITE before its bytes have crossed PCIe, but answers a READ only after.
        let count = segments.len() + usize::from(direction == Direction::Write && self.is_to_card);
        let request = |index: usize| {
            let request = match (segments.get(index), direction) {
                (Some(it), Direction::Write) => {
                    SendRequest::write(ours.range(it.local, it.len), remote(it.remote, it.len))
                }
                (Some(it), Direction::Read) => {
                    SendRequest::read(ours.range(it.local, it.len), remote(it.remote, it.len))
                }
                (None, _) => SendRequest::read(sink(), remote(segments[index - 1].remote, 1)),
            };
            request.user_data(if index + 1 == count { LAST } else { 0 })
        };
        link.window.posted(slice.range.len());
        link.slices.push_back((slice, Instant::now(), segments.len()));
        Ok(link.qp.post_sends((0..count).map(request))?)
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
                    let window = Window::new(since.elapsed());
                    self.state = State::Up(Link { qp, queue, window, slices: VecDeque::new() });
                }
                (self.has_worked, self.failures_in_a_row) = (true, 0);
                tracing::debug!(rail = self.counters.name, "a rail is up");
                Ok(true)
            }
            State::Up(link) => {
                let before = link.slices.len();
                while !link.slices.is_empty()
                    && let Some(completion) = link.queue.cq.poll()?
                {
                    completion.result()?;
                    if completion.user_data() == LAST
                        && let Some((slice, since, requests)) = link.slices.pop_front()
                    {
                        link.window.completed(slice.range.len(), since.elapsed());
                        self.counters.bytes += slice.range.len() as u64;
                        self.counters.requests += requests as u64;
                        returns.push((slice, Ok(())));
                    }
                }
                Ok(link.slices.len() < before)
            }
            _ => Ok(false),
        }
    }

    /// Has its next completion wake the task.
    pub(super) fn arm(&mut self) -> Result<()> {
        match &mut self.state {
            State::Probing(_, queue, _) => Ok(queue.cq.arm()?),
            State::Up(link) if !link.slices.is_empty() => Ok(link.queue.cq.arm()?),
            _ => Ok(()),
        }
    }

    pub(super) fn report(&self) -> RailReport {
        let prefix = format!("on the rail {}, ", self.counters.name);
        let why = |error: &Error| error.to_string().trim_start_matches(&prefix).to_owned();
        let why_down = || self.failure.as_ref().map_or("it has yet to be probed".into(), why);
        RailReport { why_down: self.window().is_none().then(why_down), ..self.counters.clone() }
    }
}

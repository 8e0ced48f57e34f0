//! One congestion controller for all the connections to a peer.
//!
//! With a window each, a few hundred connections would overflow a switch or a socket even at the
//! least size. So they share one, and take turns when it is full. Waiting for a turn does not count
//! towards a connection's timeout.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::round_trip::RoundTrip;
use super::window::Window;

/// The bytes of a turn while others wait: what one system call sends.
const QUANTUM: u32 = 64 << 10;
/// The most bytes between two packets that ask for an ACK.
const ACK_INTERVAL: u32 = 256 << 10;

/// What the connections of one MTU to one peer's socket have in common.
pub struct Congestion {
    mtu: u32,
    budget: u32,
    state: Mutex<State>,
    /// The bytes of the peer's packets that have come early, and are kept.
    pub(super) early_bytes: AtomicUsize,
}

struct State {
    window: Window,
    round_trip: Option<RoundTrip>,
    in_flight: u64,
    /// Whether the latest turn left half of the window in use. One that is not used must not grow.
    is_used: bool,
    /// The connections that have more to send.
    waiting: VecDeque<u32>,
    /// How many packets have ever been delivered.
    delivered: u64,
    /// Whether a connection has waited long, and none has had an answer since.
    is_silent: bool,
}

impl Congestion {
    /// `budget` is how many bytes of payload the peer's socket probably holds.
    pub fn new(mtu: u32, budget: u32) -> Arc<Self> {
        let state = State {
            window: Window::new(budget, mtu),
            round_trip: None,
            in_flight: 0,
            is_used: false,
            waiting: VecDeque::new(),
            delivered: 0,
            is_silent: false,
        };
        Arc::new(Self { mtu, budget, state: Mutex::new(state), early_bytes: 0.into() })
    }

    /// The connection that is to [send](super::Requester::send) now, since room has come free.
    pub fn next_in_turn(&self) -> Option<u32> {
        let state = self.state();
        state.waiting.front().copied().filter(|_| !state.is_silent && self.room(&state) > 0)
    }

    pub(super) fn mtu(&self) -> u32 {
        self.mtu
    }

    pub(super) fn budget(&self) -> u32 {
        self.budget
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The fewest packets that a turn is worth. Shorter ones would stay short, since each is
    /// acknowledged by itself.
    fn least_turn(&self, state: &State) -> u64 {
        (state.window.size() / 4).min((QUANTUM / self.mtu).into())
    }

    fn room(&self, state: &State) -> u64 {
        let room = state.window.size().saturating_sub(state.in_flight);
        if room < self.least_turn(state) { 0 } else { room }
    }
}

/// What a connection may send now, in packets.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) left: u64,
    /// A part of a READ is not worth asking for if it is shorter.
    pub(super) least: u64,
    /// An ACK is asked for at multiples of this, so that some come before the window is full.
    pub(super) ack_interval: u64,
    /// How many packets had been delivered when it began.
    pub(super) delivered: u64,
}

/// What a connection has left to send when its turn ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Backlog {
    None,
    New,
    /// These go first, since the connection's timeout is running.
    Lost,
}

/// What an answer has shown, or a timeout.
#[derive(Default)]
pub(super) struct Feedback {
    pub(super) delivered: u64,
    /// A packet's round trip, and [`Turn::delivered`] of the turn in which it left.
    pub(super) round_trip: Option<(Duration, u64)>,
    /// Whether single packets are lost, which need not be for congestion.
    pub(super) has_lost: bool,
    /// Whether there was a CNP, a timeout, a run of losses, or one that wastes all later packets.
    pub(super) is_congested: bool,
    /// Whether a packet that was taken for lost has arrived.
    pub(super) was_reordered: bool,
}

/// One connection's part in the window. Dropping it gives that back.
pub(super) struct Share {
    congestion: Arc<Congestion>,
    id: u32,
    in_flight: u64,
    /// Why it is among the waiting, if it is.
    backlog: Backlog,
    has_turn: bool,
    /// How many packets had been delivered when this connection's present wait began.
    delivered: u64,
    /// A copy of the estimate, as of the last call.
    pub(super) round_trip: Option<RoundTrip>,
}

impl Share {
    pub(super) fn new(congestion: Arc<Congestion>, id: u32) -> Self {
        let (backlog, round_trip) = (Backlog::None, None);
        Self { congestion, id, in_flight: 0, backlog, has_turn: false, delivered: 0, round_trip }
    }

    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.backlog != Backlog::None
    }

    pub(super) fn begin_turn(&mut self) -> Turn {
        let (congestion, mut state) = (&*self.congestion, self.congestion.state());
        let others = state.waiting.len() - usize::from(self.is_waiting());
        let left = match state.waiting.front() {
            // Each connection must start its timeout, and any of them may be the one that works.
            _ if state.is_silent => (self.in_flight == 0).into(),
            Some(&first) if first != self.id => 0,
            _ if others > 0 => congestion.room(&state).min((QUANTUM / congestion.mtu).into()),
            _ => congestion.room(&state),
        };
        self.has_turn = left > 0;
        // Under this lock, or the answer that makes room could miss it.
        if !self.has_turn && self.backlog == Backlog::None {
            state.waiting.push_back(self.id);
            self.backlog = Backlog::New;
        }
        // Each ACK lets a burst go, which must fit the peer's socket with room to spare.
        let burst = ACK_INTERVAL.min(congestion.budget / 8) / congestion.mtu;
        let ack_interval = (state.window.size() / 4).min(burst.into());
        let least = congestion.least_turn(&state).min(left);
        Turn {
            left,
            least,
            ack_interval: ack_interval.next_power_of_two(),
            delivered: state.delivered,
        }
    }

    /// `begins_wait` says that the connection's retry timer starts now.
    pub(super) fn end_turn(&mut self, in_flight: u64, backlog: Backlog, begins_wait: bool) {
        let had_turn = std::mem::take(&mut self.has_turn);
        let before = std::mem::replace(&mut self.backlog, backlog);
        if !had_turn && !begins_wait && (in_flight, backlog) == (self.in_flight, before) {
            return;
        }
        let state = &mut *self.congestion.state();
        state.charge(&mut self.in_flight, in_flight);
        if had_turn {
            state.is_used = 2 * state.in_flight >= state.window.size();
        }
        if had_turn || backlog != before {
            let is_waiting = before != Backlog::None;
            let place = is_waiting.then(|| state.waiting.iter().position(|&id| id == self.id));
            place.flatten().map(|place| state.waiting.remove(place));
            match backlog {
                Backlog::None => {}
                Backlog::New => state.waiting.push_back(self.id),
                Backlog::Lost => state.waiting.push_front(self.id),
            }
        }
        if begins_wait {
            (self.delivered, self.round_trip) = (state.delivered, state.round_trip);
        }
    }

    pub(super) fn report(&mut self, in_flight: u64, feedback: Feedback) {
        let state = &mut *self.congestion.state();
        state.delivered += feedback.delivered;
        if let Some((sample, before)) = feedback.round_trip {
            let least = state.round_trip.insert(RoundTrip::after(state.round_trip, sample)).least;
            // The path holds what is delivered within a round trip that has no queue in it.
            let delivered = state.delivered.saturating_sub(before) as f64;
            state.window.follow((delivered * least.div_duration_f64(sample)) as u64);
        }
        if feedback.was_reordered {
            state.window.undo();
        }
        if feedback.has_lost || feedback.is_congested {
            state.window.shrink(state.in_flight, feedback.is_congested);
        }
        if feedback.delivered > 0 {
            state.is_silent = false;
            if state.is_used {
                state.window.grow(feedback.delivered);
            }
        }
        state.charge(&mut self.in_flight, in_flight);
    }

    /// Whether the peer has answered other connections during this one's wait. If not, its process
    /// is probably waiting for a core, and nothing is lost.
    pub(super) fn have_others_been_answered(&self) -> bool {
        self.congestion.state().delivered != self.delivered
    }

    pub(super) fn has_peer_ever_answered(&self) -> bool {
        self.congestion.state().delivered > 0
    }

    pub(super) fn note_silence(&self) {
        self.congestion.state().is_silent = true;
    }
}

impl State {
    fn charge(&mut self, share: &mut u64, in_flight: u64) {
        self.window.settle(share.saturating_sub(in_flight));
        self.in_flight = self.in_flight - std::mem::replace(share, in_flight) + in_flight;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.end_turn(0, Backlog::None, false);
    }
}

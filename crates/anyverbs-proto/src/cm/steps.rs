//! The steps that both halves of the state machine take: sending, and changing state.

use std::hash::Hash;
use std::time::Instant;

use super::exchange::{Event, Exchange, State, TIME_WAIT, pause};
use super::mad::{Mad, Message};
use super::manager::{Manager, WrongState};
use super::message::DisconnectReply;
use super::table::Name;

impl<R: Clone + Eq + Hash> Manager<R> {
    pub(super) fn state(&self, id: u32) -> State {
        self.table.get(id).map_or(State::Over, |exchange| exchange.state)
    }

    /// Returns the peer's ID, if the exchange is in `state`.
    pub(super) fn expect(&self, id: u32, state: State) -> Result<u32, WrongState> {
        match self.state(id) {
            actual if actual == state => Ok(self.table[id].remote_id),
            other => Err(WrongState(other)),
        }
    }

    pub(super) fn open(&mut self, route: R, state: State) -> u32 {
        let mut id = 0;
        while id == 0 || self.table.get(id).is_some() {
            id = (self.draw_id)();
        }
        self.table.insert(id, Exchange::new(route, state, u64::from(id) << 32));
        id
    }

    pub(super) fn enter(&mut self, now: Instant, id: u32, state: State) {
        let exchange = &mut self.table[id];
        (exchange.state, exchange.retries, exchange.mra_deadline) = (state, 0, None);
        let wait = match state {
            State::TimeWait if !exchange.is_closed => Some(TIME_WAIT),
            _ => state.awaits_answer().then(|| pause(0)),
        };
        let is_live = matches!(state, State::ReplySent | State::ReplyReceived | State::Established);
        if let Some(qp_num) = exchange.remote_qp.filter(|_| !is_live) {
            self.table.unname(id, Name::Qp(qp_num));
        }
        self.table.set_deadline(id, wait.map(|wait| now + wait));
    }

    /// Enters `state` and tells the program.
    pub(super) fn conclude(&mut self, now: Instant, id: u32, state: State, event: Event) {
        self.enter(now, id, state);
        if !self.table[id].is_closed {
            self.events.push_back((id, event));
        }
    }

    pub(super) fn end(&mut self, now: Instant, id: u32, timed_out: bool) {
        self.conclude(now, id, State::TimeWait, Event::Disconnected { timed_out });
    }

    pub(super) fn confirm_end(&mut self, now: Instant, local_id: u32) {
        let reply = DisconnectReply { local_id, remote_id: self.table[local_id].remote_id };
        self.send(now, local_id, State::TimeWait, reply, 0);
    }

    /// Enters `state` and tells the peer.
    pub(super) fn send(
        &mut self,
        now: Instant,
        id: u32,
        state: State,
        message: impl Into<Message>,
        modifier: u32,
    ) {
        self.enter(now, id, state);
        self.table[id].last = Some(Mad { modifier, ..self.table[id].wrap(message) });
        self.repeat(id);
    }

    pub(super) fn repeat(&mut self, id: u32) {
        let exchange = &self.table[id];
        self.outbox.extend(exchange.last.map(|mad| (exchange.route.clone(), mad)));
    }
}

//! The state machine's half that the program and the clock drive.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Instant;

use super::exchange::{Event, Exchange, RETRIES, SUSPENDED, State, pause};
use super::mad::{Mad, Message};
use super::message::*;
use super::table::Table;

/// A call that the exchange's state does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.describe())]
pub struct WrongState(pub(super) State);

/// All the exchanges of one endpoint. `R` is a route: what tells one peer from another, and says
/// where its messages go. The manager fills in the IDs of the messages that it is given.
pub struct Manager<R> {
    pub(super) table: Table<R>,
    pub(super) draw_id: Box<dyn FnMut() -> u32 + Send>,
    pub(super) outbox: VecDeque<(R, Mad)>,
    pub(super) events: VecDeque<(u32, Event)>,
}

impl<R: Clone + Eq + Hash> Manager<R> {
    /// `draw_id` proposes communication IDs, which others should be unable to guess.
    pub fn new(draw_id: impl FnMut() -> u32 + Send + 'static) -> Self {
        let (outbox, events) = Default::default();
        Self { table: Table::new(), draw_id: Box::new(draw_id), outbox, events }
    }

    /// The next message to send.
    pub fn next_message(&mut self) -> Option<(R, Mad)> {
        self.outbox.pop_front()
    }

    /// The next event, and the ID of its exchange.
    pub fn next_event(&mut self) -> Option<(u32, Event)> {
        self.events.pop_front()
    }

    /// When to call [`Self::expire`].
    pub fn next_deadline(&self) -> Option<Instant> {
        self.table.next_deadline().map(|(deadline, _)| deadline)
    }

    /// How many exchanges take memory, the closed ones included.
    pub fn footprint(&self) -> usize {
        self.table.len()
    }

    /// Whether the exchange has a message that it will send again.
    pub fn awaits_answer(&self, id: u32) -> bool {
        self.state(id).awaits_answer()
    }

    /// Whether the exchange's request or lookup has timed out without any answer, not even an MRA.
    pub fn is_unanswered(&self, id: u32) -> bool {
        self.table.get(id).is_some_and(|exchange| {
            // Asking again after "nobody listens" counts as a retry, but follows an answer.
            matches!(exchange.state, State::RequestSent | State::LookupSent)
                && exchange.mra_deadline.is_none()
                && exchange.retries > u8::from(exchange.refusals > 0)
        })
    }

    /// Ends an [unanswered](Self::is_unanswered) exchange whose peer's host says that the UDP port
    /// is closed. By then a server that starts late has had as long as a refusal would give it.
    pub fn port_closed(&mut self, now: Instant, id: u32) {
        if self.is_unanswered(id) {
            self.conclude(now, id, State::Over, Event::PortClosed);
        }
    }

    /// Asks for a connection, and returns the new exchange's ID.
    pub fn connect(&mut self, now: Instant, route: R, request: Request, modifier: u32) -> u32 {
        let local_id = self.open(route, State::RequestSent);
        self.table[local_id].local_qp = request.qp_num;
        self.send(now, local_id, State::RequestSent, Request { local_id, ..request }, modifier);
        local_id
    }

    /// Asks for a datagram service's queue pair, and returns the new exchange's ID.
    pub fn look_up(&mut self, now: Instant, route: R, lookup: Lookup) -> u32 {
        let local_id = self.open(route, State::LookupSent);
        self.send(now, local_id, State::LookupSent, Lookup { local_id, ..lookup }, 0);
        local_id
    }

    /// Fails unless the exchange has a request to accept.
    pub fn check_request(&self, id: u32) -> Result<(), WrongState> {
        self.expect(id, State::RequestReceived).map(drop)
    }

    /// Accepts a request.
    pub fn accept(
        &mut self,
        now: Instant,
        local_id: u32,
        reply: Reply,
        modifier: u32,
    ) -> Result<(), WrongState> {
        let remote_id = self.expect(local_id, State::RequestReceived)?;
        self.table[local_id].local_qp = reply.qp_num | reply.xrc_qp_num;
        let reply = Reply { local_id, remote_id, ..reply };
        self.send(now, local_id, State::ReplySent, reply, modifier);
        Ok(())
    }

    /// Answers a lookup (SIDR), with success or failure.
    pub fn answer(&mut self, now: Instant, id: u32, reply: LookupReply) -> Result<(), WrongState> {
        let remote_id = self.expect(id, State::LookupReceived)?;
        self.send(now, id, State::Over, LookupReply { remote_id, ..reply }, 0);
        Ok(())
    }

    /// Confirms the peer's reply.
    pub fn establish(&mut self, now: Instant, local_id: u32) -> Result<(), WrongState> {
        let remote_id = self.expect(local_id, State::ReplyReceived)?;
        self.send(now, local_id, State::Established, Ready { local_id, remote_id }, 0);
        Ok(())
    }

    /// Takes data from the peer as the confirmation of our reply. Returns whether that was news.
    pub fn notify(&mut self, now: Instant, id: u32) -> Result<bool, WrongState> {
        if self.state(id) == State::Established {
            return Ok(false);
        }
        self.expect(id, State::ReplySent)?;
        self.conclude(now, id, State::Established, Event::Established);
        Ok(true)
    }

    /// Refuses a request or a reply, or withdraws ours.
    pub fn reject(&mut self, now: Instant, id: u32, reject: Reject) -> Result<(), WrongState> {
        let subject = match self.state(id) {
            State::RequestReceived => 0,
            State::ReplyReceived => 1,
            State::RequestSent | State::ReplySent => 2,
            other => return Err(WrongState(other)),
        };
        let Exchange { remote_id, last, .. } = self.table[id];
        let mut reject = Reject { local_id: id, remote_id, subject, ..reject };
        // A peer whose ID we never learnt finds the request by our ID and our GUID.
        if let Some(Message::Request(request)) = last.map(|mad| mad.message)
            && reject.reason == Reject::TIMEOUT
        {
            reject.info[..8].copy_from_slice(&request.guid.to_be_bytes());
            reject.info_length = 8;
        }
        self.send(now, id, State::Over, reject, 0);
        Ok(())
    }

    /// Ends a connection, or confirms that the peer has. Doing it again is harmless.
    pub fn disconnect(&mut self, now: Instant, local_id: u32) -> Result<(), WrongState> {
        match self.state(local_id) {
            State::Established | State::ReplySent => {
                let Exchange { remote_id, remote_qp, .. } = self.table[local_id];
                let remote_qp_num = remote_qp.unwrap_or(0);
                self.table[local_id].transaction = u64::from(local_id) << 32 | 1;
                let request = DisconnectRequest { local_id, remote_id, remote_qp_num };
                self.send(now, local_id, State::DisconnectSent, request, 0);
            }
            State::DisconnectReceived => self.confirm_end(now, local_id),
            State::DisconnectSent | State::TimeWait | State::Over => {}
            other => return Err(WrongState(other)),
        }
        Ok(())
    }

    /// Closes an exchange, and sends the REJ, DREQ or DREP that its state calls for.
    pub fn close(&mut self, now: Instant, id: u32) {
        if self.table.get(id).is_none_or(|exchange| exchange.is_closed) {
            return;
        }
        self.table[id].is_closed = true;
        let because = |reason| Reject { reason, ..Reject::default() };
        let status = LookupReply::REJECTED;
        // Each call is made in a state that allows it.
        let _ = match self.state(id) {
            State::RequestSent => self.reject(now, id, because(Reject::TIMEOUT)),
            State::RequestReceived | State::ReplyReceived | State::ReplySent => {
                self.reject(now, id, because(Reject::CONSUMER))
            }
            State::LookupReceived => self.answer(now, id, LookupReply { status, ..<_>::default() }),
            _ => self.disconnect(now, id),
        };
        if self.state(id) != State::DisconnectSent {
            self.enter(now, id, State::Over);
        }
        self.table.keep_closed(now, id);
    }

    /// Ends an exchange whose peer is known to be dead.
    pub fn peer_died(&mut self, now: Instant, id: u32) {
        match self.state(id) {
            State::Established | State::DisconnectSent => self.end(now, id, false),
            State::DisconnectReceived => self.enter(now, id, State::TimeWait),
            State::TimeWait | State::Over => {}
            _ => self.conclude(now, id, State::Over, Event::Unreachable),
        }
    }

    /// Postpones each overdue request, reply or lookup whose destination is alive but not running.
    /// It is not sent again, and the time does not count. Call this before [`Self::expire`].
    pub fn wait_for_paused(&mut self, now: Instant, mut is_paused: impl FnMut(&R, &Mad) -> bool) {
        for (due, id) in self.table.overdue(now) {
            let exchange = &mut self.table[id];
            // A disconnection ends the same way with or without an answer.
            let is_opening =
                exchange.state.awaits_answer() && exchange.state != State::DisconnectSent;
            if is_opening && exchange.last.is_some_and(|mad| is_paused(&exchange.route, &mad)) {
                let next = now + pause(exchange.retries);
                exchange.extend_mra_deadline(next - due);
                self.table.set_deadline(id, Some(next));
            }
        }
    }

    /// Repeats or gives up on the messages whose answers are overdue. A call that comes very late
    /// shows that this process was suspended, and that time does not count against the peer.
    pub fn expire(&mut self, now: Instant) {
        while let Some((due, id)) = self.table.next_deadline().filter(|(due, _)| *due <= now) {
            let exchange = &mut self.table[id];
            exchange.extend_mra_deadline(now - due);
            exchange.retries += u8::from(now - due < SUSPENDED);
            match (exchange.state, exchange.retries) {
                (State::TimeWait, _) => self.conclude(now, id, State::Over, Event::TimeWaitOver),
                (_, retries @ ..=RETRIES) => {
                    self.table.set_deadline(id, Some(now + pause(retries)));
                    self.repeat(id);
                }
                (State::DisconnectSent, _) => self.end(now, id, true),
                _ => {
                    let withdrawal = Reject { reason: Reject::TIMEOUT, ..Reject::default() };
                    // A lookup cannot be withdrawn.
                    let _ = self.reject(now, id, withdrawal);
                    self.conclude(now, id, State::Over, Event::Unreachable);
                }
            }
        }
    }
}

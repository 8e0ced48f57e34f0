//! One side's state of a connection or a lookup, and its timers.

use std::time::{Duration, Instant};

use super::mad::{Mad, Message};

/// The code of the longest wait before a message is sent again: about a second.
pub const RESPONSE_TIMEOUT: u8 = 18;
/// How often a message is sent again. With the waits between, an exchange gives up after 16 s.
pub const RETRIES: u8 = 15;
/// The code of the time that a program may take to answer: 69 s.
pub(super) const SERVICE_TIMEOUT: u8 = 24;
/// How long packets of an ended connection may still be on their way.
pub(super) const TIME_WAIT: Duration = timeout(19);
/// A timer that is this late was held up by a suspension. The answer may be here, still unread.
pub(super) const SUSPENDED: Duration = Duration::from_millis(100);

/// The waits, in milliseconds, before asking again after "nobody listens". Programs tell their peer
/// to connect and only then listen, which works because a card takes milliseconds to connect.
pub(super) const GRACE: [u64; 6] = [2, 8, 20, 40, 80, 100];

pub(super) const fn timeout(code: u8) -> Duration {
    Duration::from_nanos(4096 << code)
}

/// The wait after `retries` repetitions. The first two are short, so that one loss costs little.
pub(super) fn pause(retries: u8) -> Duration {
    timeout(RESPONSE_TIMEOUT - 2 + retries.min(2))
}

/// What happened to an exchange.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The peer accepted, rejected or answered a lookup, with this message.
    Answered(Box<Mad>),
    /// The peer confirmed our reply.
    Established,
    /// No answer came to a request, a reply or a lookup.
    Unreachable,
    /// The peer's host has no connection manager to take a request or a lookup.
    PortClosed,
    /// The connection has ended.
    Disconnected {
        /// Whether the peer never confirmed that.
        timed_out: bool,
    },
    /// No packet of the ended connection is on its way any more.
    TimeWaitOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    LookupSent,
    LookupReceived,
    TimeWait,
    /// Kept only to answer duplicates.
    Over,
}

impl State {
    /// Whether the last message is repeated until it is answered.
    pub(super) fn awaits_answer(self) -> bool {
        matches!(
            self,
            Self::RequestSent | Self::ReplySent | Self::DisconnectSent | Self::LookupSent
        )
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::RequestSent | Self::ReplySent | Self::LookupSent => "it is waiting for the peer",
            Self::RequestReceived | Self::LookupReceived => "it has a request to accept or reject",
            Self::ReplyReceived => "it has a response that is not yet established",
            Self::Established => "it is connected",
            _ => "its connection or request has ended",
        }
    }
}

pub(super) struct Exchange<R> {
    pub(super) route: R,
    pub(super) state: State,
    pub(super) remote_id: u32,
    pub(super) transaction: u64,
    pub(super) local_qp: u32,
    pub(super) remote_qp: Option<u32>,
    /// What is sent again, after a pause or for a duplicate.
    pub(super) last: Option<Mad>,
    pub(super) retries: u8,
    /// How often the peer has said that nobody listens.
    pub(super) refusals: usize,
    /// Set by the peer's first MRA. Later MRAs extend the wait only until then.
    pub(super) mra_deadline: Option<Instant>,
    /// Whether the program has closed it, and so gets no more events.
    pub(super) is_closed: bool,
}

impl<R> Exchange<R> {
    pub(super) fn new(route: R, state: State, transaction: u64) -> Self {
        Self {
            route,
            state,
            remote_id: 0,
            transaction,
            local_qp: 0,
            remote_qp: None,
            last: None,
            retries: 0,
            refusals: 0,
            mra_deadline: None,
            is_closed: false,
        }
    }

    pub(super) fn extend_mra_deadline(&mut self, by: Duration) {
        self.mra_deadline = self.mra_deadline.map(|until| until + by);
    }

    pub(super) fn wrap(&self, message: impl Into<Message>) -> Mad {
        Mad { transaction: self.transaction, modifier: 0, message: message.into() }
    }
}

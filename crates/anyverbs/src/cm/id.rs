//! One id of the connection manager, and the state that its events have led to.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::{fmt, io, mem};

use anyverbs_proto::cm::Rejection;

use super::dispatcher::Registry;
use super::private_data::{REQUEST, take_no_writes_flag};
use crate::raw::{CmEvent, CmId, ConnParams, QpErrorHandle, Token};
use crate::sys::*;
use crate::{Error, ErrorKind, Result, lock};

/// How many requests wait for a listener's program. More are rejected.
pub(super) const BACKLOG: u16 = 4096;

// Reasons for a rejection, as the specification numbers them.
const TIMEOUT: i32 = 4;
const INVALID_SERVICE_ID: i32 = 8;
const CONSUMER_DEFINED: i32 = 28;

/// How far a handshake has come.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Phase {
    #[default]
    New,
    HasAddress,
    HasRoute,
    /// The peer has accepted our request, or confirmed our acceptance.
    Answered,
}

/// Why an id can no longer be used.
#[derive(Clone)]
pub(super) enum End {
    NoRoute(i32),
    NoAnswer,
    Rejected(i32, Vec<u8>),
    ByPeer,
    ByUs,
    Broken(String),
}

impl End {
    fn error(&self, action: impl fmt::Display) -> Error {
        let error = |kind, reason: &str| {
            let error = Error::new(kind, &action, reason);
            match (self, error.raw_os_error()) {
                (Self::ByPeer, _) => error.like_socket(libc::ECONNRESET),
                (_, Some(errno)) => error.like_socket(errno),
                (_, None) => error,
            }
        };
        match self {
            Self::NoRoute(status) => {
                let cause = io::Error::from_raw_os_error(status.saturating_abs());
                error(ErrorKind::Unreachable, &format!("the device has no route there ({cause})"))
            }
            Self::NoAnswer => error(
                ErrorKind::TimedOut,
                "the peer does not answer; check that it is running, and that no firewall is in the way",
            ),
            Self::Rejected(TIMEOUT, _) => {
                error(ErrorKind::ConnectionRefused, "the peer has given up")
            }
            Self::Rejected(INVALID_SERVICE_ID, _) => {
                error(ErrorKind::ConnectionRefused, "nothing listens there")
            }
            Self::Rejected(CONSUMER_DEFINED, data) => {
                error(ErrorKind::Rejected, "the peer's program rejected it").with_private_data(data)
            }
            Self::Rejected(reason, _) => {
                let reason = format!("the peer {}", Rejection(*reason as u16));
                error(ErrorKind::ConnectionRefused, &reason)
            }
            Self::ByPeer => error(ErrorKind::Disconnected, "the peer has disconnected"),
            Self::ByUs => error(ErrorKind::Disconnected, "this side has disconnected"),
            Self::Broken(reason) => error(ErrorKind::Other, reason),
        }
    }
}

/// A peer's connection request, which has a CM id of its own.
pub(super) struct IncomingRequest {
    pub(super) id: Id,
    pub(super) peer: SocketAddr,
    pub(super) params: ConnParams,
    pub(super) refuses_probes: bool,
}

#[derive(Default)]
struct State {
    /// `None` once the [`Id`] has been dropped.
    raw: Option<CmId>,
    phase: Phase,
    end: Option<End>,
    /// From the peer's reply (REP) to our request.
    params: ConnParams,
    requests: VecDeque<IncomingRequest>,
    /// Present from the end of the handshake to the end of the connection.
    error_handle: Option<QpErrorHandle>,
    /// Whether the peer's DREQ leaves the QP as it is, until the owner disconnects.
    lingers: bool,
    /// Whether our DREQ has left with the QP still working.
    is_leaving: bool,
    /// Whether the peer's DREQ or DREP has come.
    has_peer_left: bool,
    wakers: Vec<Waker>,
}

/// The state that an [`Id`] shares with the dispatcher's thread.
pub(super) struct Shared(Mutex<State>);

impl Shared {
    /// Wakes the waiters afterwards, and outside the lock.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.0);
        let (result, wakers) = (change(&mut state), mem::take(&mut state.wakers));
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    pub(super) fn handle_event(&self, CmEvent { kind, status, params, .. }: CmEvent) {
        let advance = |phase| self.change(|state| state.phase = phase);
        match kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => advance(Phase::HasAddress),
            RDMA_CM_EVENT_ROUTE_RESOLVED => advance(Phase::HasRoute),
            RDMA_CM_EVENT_CONNECT_RESPONSE => {
                self.change(|state| (state.phase, state.params) = (Phase::Answered, params));
            }
            RDMA_CM_EVENT_ESTABLISHED => advance(Phase::Answered),
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => self.end(End::NoRoute(status)),
            RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => self.end(End::NoAnswer),
            RDMA_CM_EVENT_REJECTED => self.end(End::Rejected(status, params.private_data)),
            RDMA_CM_EVENT_DISCONNECTED => self.change(|state| {
                state.has_peer_left = true;
                if !state.lingers {
                    state.disconnect();
                }
                state.end.get_or_insert(if state.is_leaving { End::ByUs } else { End::ByPeer });
            }),
            RDMA_CM_EVENT_DEVICE_REMOVAL => self.end(End::Broken("the device is gone".into())),
            _ => {}
        }
    }

    /// Disconnects. Only the first reason is kept.
    pub(super) fn end(&self, end: End) {
        self.change(|state| {
            state.disconnect();
            state.end.get_or_insert(end);
        });
    }

    pub(super) fn queue_request(&self, id: Id, peer: SocketAddr, mut params: ConnParams) {
        let refuses_probes = take_no_writes_flag(&mut params.private_data, REQUEST);
        let mut request = Some(IncomingRequest { id, peer, params, refuses_probes });
        self.change(|state| {
            if state.requests.len() >= BACKLOG.into() {
                state.requests.retain(|request| !request.id.has_ended());
            }
            if state.end.is_none() && state.requests.len() < BACKLOG.into() {
                state.requests.extend(request.take());
            }
        });
    }
}

/// Dropping it disconnects, or rejects a request that has had no answer.
pub(super) struct Id {
    registry: Arc<Registry>,
    token: Token,
    shared: Arc<Shared>,
}

impl Id {
    pub(super) fn new(registry: &Arc<Registry>, raw: CmId) -> Self {
        let token = raw.token;
        let shared = Arc::new(Shared(Mutex::new(State { raw: Some(raw), ..State::default() })));
        lock(&registry.ids).insert(token, Arc::clone(&shared));
        Self { registry: Arc::clone(registry), token, shared }
    }

    /// Runs `call` on the raw id, unless that has ended.
    pub(super) fn call<T>(&self, action: &str, call: impl FnOnce(&CmId) -> Result<T>) -> Result<T> {
        lock(&self.shared.0).raw(action).and_then(call)
    }

    /// Like [`call`](Self::call), to answer a message of the peer's with checked values. The call
    /// then fails with `EINVAL` only if the peer has withdrawn, and the event is yet to be read.
    pub(super) fn answer<T>(
        &self,
        action: &str,
        call: impl FnOnce(&CmId) -> Result<T>,
    ) -> Result<T> {
        self.call(action, call).map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) => End::Rejected(TIMEOUT, Vec::new()).error(action),
            _ => error,
        })
    }

    /// Has `error_handle` move the QP to Error when the connection ends, or now if it has ended.
    pub(super) fn set_error_on_end(&self, error_handle: QpErrorHandle) {
        lock(&self.shared.0).error_handle = Some(error_handle);
        if self.has_ended() {
            self.disconnect();
        }
    }

    pub(super) fn disconnect(&self) {
        self.shared.end(End::ByUs);
    }

    #[cfg(feature = "tokio")]
    pub(super) fn linger(&self) {
        lock(&self.shared.0).lingers = true;
    }

    /// Sends the DREQ, and leaves the QP as it is. Returns whether an answer is to be expected.
    #[cfg(feature = "tokio")]
    pub(super) fn send_disconnect(&self) -> bool {
        let mut state = lock(&self.shared.0);
        state.is_leaving = true;
        state.raw("disconnect").and_then(CmId::disconnect).is_ok()
    }

    #[cfg(feature = "tokio")]
    pub(super) fn has_peer_left(&self) -> bool {
        lock(&self.shared.0).has_peer_left
    }

    pub(super) fn has_ended(&self) -> bool {
        lock(&self.shared.0).end.is_some()
    }

    #[cfg(feature = "tokio")]
    pub(super) fn error(&self, action: &str) -> Error {
        lock(&self.shared.0).error(action)
    }

    /// Gives what `look` finds, or else why the id has ended. Otherwise the next change wakes
    /// `waker`.
    fn poll<T>(
        &self,
        action: &str,
        waker: &Waker,
        look: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<Result<T>> {
        let mut state = lock(&self.shared.0);
        if let Some(found) = look(&mut state) {
            return Poll::Ready(Ok(found));
        }
        state.raw(action)?;
        if !state.wakers.iter().any(|known| known.will_wake(waker)) {
            // Dropped futures leave their wakers here. Wake all: the live ones register again.
            let stale = match state.wakers.len() >= BACKLOG.into() {
                true => mem::take(&mut state.wakers),
                false => Vec::new(),
            };
            state.wakers.push(waker.clone());
            drop(state);
            stale.into_iter().for_each(Waker::wake);
        }
        Poll::Pending
    }

    pub(super) fn poll_phase(
        &self,
        action: &str,
        waker: &Waker,
        at: Phase,
    ) -> Poll<Result<ConnParams>> {
        self.poll(action, waker, |state| (state.phase >= at).then(|| mem::take(&mut state.params)))
    }

    pub(super) async fn wait_for_phase(&self, action: &str, phase: Phase) -> Result<ConnParams> {
        poll_fn(|context| self.poll_phase(action, context.waker(), phase)).await
    }

    pub(super) fn poll_end(&self, action: &str, waker: &Waker) -> Poll<Error> {
        self.poll(action, waker, |_| None::<std::convert::Infallible>).map(|Err(error)| error)
    }

    /// The oldest request whose sender has not given up.
    pub(super) async fn next_request(&self, action: &str) -> Result<IncomingRequest> {
        loop {
            let pop = |state: &mut State| state.requests.pop_front();
            let request = poll_fn(|context| self.poll(action, context.waker(), pop)).await?;
            if !request.id.has_ended() {
                return Ok(request);
            }
        }
    }
}

impl State {
    /// Moves the QP to Error, and sends the DREQ or DREP.
    fn disconnect(&mut self) {
        if let (Some(error_handle), Some(id)) = (self.error_handle.take(), &self.raw) {
            error_handle.set_error();
            // This fails only if the peer has gone already.
            let _ = id.disconnect();
        }
    }

    fn raw(&self, action: &str) -> Result<&CmId> {
        self.raw.as_ref().filter(|_| self.end.is_none()).ok_or_else(|| self.error(action))
    }

    fn error(&self, action: &str) -> Error {
        self.end.as_ref().unwrap_or(&End::ByUs).error(action)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.disconnect();
        lock(&self.registry.ids).remove(&self.token);
        // They are destroyed outside the lock.
        drop(self.shared.change(|state| (mem::take(&mut state.requests), state.raw.take())));
    }
}

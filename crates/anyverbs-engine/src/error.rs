//! Errors, each of which says what was attempted, with which peer, and what went wrong.

use std::net::SocketAddr;
use std::{fmt, io};

/// The result of an engine's operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
///
/// ```text
/// cannot write 32768 bytes to 10.0.0.2:7600: the ticket is stale, as the engine there has restarted
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    action: Option<String>,
    reason: String,
    peer: Option<SocketAddr>,
    rail: Option<String>,
    source: Option<anyverbs::Error>,
}

/// What a program can tell apart among [`Error`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A layout, a ticket's encoding or another value is wrong. Nothing has moved.
    InvalidInput,
    /// The peer did not issue this ticket.
    Forged,
    /// The ticket is from an engine that has been replaced by another at its address.
    Stale,
    /// The lease has been revoked.
    Revoked,
    /// The transfer was cancelled.
    Cancelled,
    /// The transfer's deadline has passed, or the peer has made no progress for too long.
    TimedOut,
    /// Nothing listens at the ticket's address.
    Unreachable,
    /// The peer answers, but none of our ports has reached one of its own in three tries.
    NoRail,
    /// The peer has too many unread notices.
    Full,
    /// The peer does not keep to this release's protocol.
    Protocol,
    /// A device has refused a registration, or the same transfer three times. The source says how.
    Device,
    /// The system has refused an address, a thread or a descriptor.
    System,
    /// The engine has been closed.
    Closed,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, reason: impl fmt::Display) -> Self {
        let reason = reason.to_string();
        Self(Box::new(Details { kind, action: None, reason, peer: None, rail: None, source: None }))
    }

    pub(crate) fn invalid(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, reason)
    }

    pub(crate) fn protocol(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, reason)
    }

    pub(crate) fn system(error: impl Into<io::Error>) -> Self {
        Self::new(ErrorKind::System, error.into())
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the engine is closed")
    }

    /// Makes the sentence "cannot `action`: reason".
    pub(crate) fn during(mut self, action: impl fmt::Display) -> Self {
        self.0.action = Some(action.to_string());
        self
    }

    pub(crate) fn with_peer(mut self, peer: SocketAddr) -> Self {
        self.0.peer = Some(peer);
        self
    }

    pub(crate) fn on_rail(mut self, rail: impl fmt::Display) -> Self {
        self.0.reason = format!("on the rail {rail}, {}", self.0.reason);
        self.0.rail = Some(rail.to_string());
        self
    }

    /// Makes this the cause of a failure of another `kind`.
    pub(crate) fn causing(mut self, kind: ErrorKind, effect: impl fmt::Display) -> Self {
        (self.0.kind, self.0.reason) = (kind, format!("{effect}; {}", self.0.reason));
        self
    }

    /// How a request has completed, if that is the failure.
    pub(crate) fn status(&self) -> Option<anyverbs::Status> {
        let anyverbs::ErrorKind::Completion(status) = self.0.source.as_ref()?.kind() else {
            return None;
        };
        Some(status)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The address of the engine that a transfer was with.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.0.peer
    }

    /// The rail that failed, as in `mlx5_0:1 -> mlx5_2:1`.
    pub fn rail(&self) -> Option<&str> {
        self.0.rail.as_deref()
    }
}

impl From<anyverbs::Error> for Error {
    fn from(source: anyverbs::Error) -> Self {
        let mut error = Self::new(ErrorKind::Device, &source);
        error.0.source = Some(source);
        error
    }
}

impl From<anyverbs::pools::Error> for Error {
    fn from(source: anyverbs::pools::Error) -> Self {
        anyverbs::Error::from(source).into()
    }
}

impl<T> From<anyverbs::Refused<T>> for Error {
    fn from(refused: anyverbs::Refused<T>) -> Self {
        refused.into_parts().0.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.action.iter().try_for_each(|action| write!(f, "cannot {action}: "))?;
        f.write_str(&self.0.reason)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref().map(|source| source as _)
    }
}

//! Errors, each of which is a sentence that says what was attempted and what is wrong.

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use crate::Status;

/// The result of a verb.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What is wrong with a value, before it is known what was attempted with it.
pub(crate) type Flaw = Box<dyn std::error::Error>;

/// A [`Flaw`] of a request that another device would take.
#[derive(Debug)]
pub(crate) struct Lack(pub(crate) &'static str);

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Lack {}

/// Why a verb or a request failed.
///
/// ```text
/// cannot create queue pair: max_inline_data is 1075060724, but soft0 allows at most 1024
/// ```
///
/// The sentence is complete. Its [`source`](std::error::Error::source), for programs to inspect, is
/// the system's error, a pool's, or the failure that ended the connection.
///
/// It converts to an [`io::Error`] that holds it, of the kind that a socket would give:
///
/// | Failure | [`io::ErrorKind`] |
/// |---|---|
/// | Nothing listens, or the listener says no | `ConnectionRefused` |
/// | The peer has disconnected or died | `ConnectionReset`, or `BrokenPipe` for a stream's write |
/// | This side has disconnected | `NotConnected` |
/// | The peer is silent, or posts no receive | `TimedOut` |
/// | A key does not allow the access | `PermissionDenied` |
/// | The peer breaks the protocol, or refuses the request | `InvalidData` |
/// | A request is flushed | `ConnectionAborted` |
/// | The queue is full | `WouldBlock` |
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    io_kind: io::ErrorKind,
    errno: Option<i32>,
    message: String,
    peer: Option<SocketAddr>,
    private_data: Option<Vec<u8>>,
    source: Option<Source>,
}

/// A source is never changed, so a panic cannot leave it half done.
type Source = Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>;

/// What a program can tell apart among [`Error`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value is out of range, or the object is in the wrong state.
    InvalidInput,
    /// The device lacks the feature.
    Unsupported,
    /// There is no such device, port or address.
    NotFound,
    /// The work queue has no room until completions are polled.
    QueueFull,
    /// Something still uses the object.
    Busy,
    /// Memory, descriptors or the device's own resources ran out.
    OutOfResources,
    /// Something else listens on the address, or has the UDP port.
    AddressInUse,
    /// Nothing listens at the address.
    ConnectionRefused,
    /// The peer's program rejected the connection. See [`Error::private_data`].
    Rejected,
    /// There is no route to the address.
    Unreachable,
    /// The peer did not answer in time.
    TimedOut,
    /// One side has ended the connection.
    Disconnected,
    /// The peer does not keep to the protocol of a stream.
    Protocol,
    /// A request completed with this status.
    Completion(Status),
    /// Anything else. See [`Error::raw_os_error`].
    Other,
}

impl ErrorKind {
    fn to_io(self, errno: Option<i32>) -> io::ErrorKind {
        use io::ErrorKind::*;
        match self {
            Self::NotFound if errno != Some(libc::EADDRNOTAVAIL) => NotFound,
            Self::QueueFull => WouldBlock,
            Self::Protocol => InvalidData,
            Self::Completion(status) => match status {
                Status::RetryExceeded | Status::RnrRetryExceeded => TimedOut,
                Status::RemoteAccess | Status::LocalProtection => PermissionDenied,
                Status::LocalLength
                | Status::LocalOperation
                | Status::LocalAccess
                | Status::BadResponse
                | Status::RemoteInvalidRequest => InvalidData,
                Status::RemoteOperation => ConnectionReset,
                Status::Flushed | Status::Fatal => ConnectionAborted,
                _ => Other,
            },
            _ => errno.map_or(Other, |errno| io::Error::from_raw_os_error(errno).kind()),
        }
    }
}

impl Error {
    fn bare(kind: ErrorKind, errno: Option<i32>, message: String) -> Self {
        let (io_kind, peer, private_data, source) = (kind.to_io(errno), None, None, None);
        Self(Box::new(Details { kind, io_kind, errno, message, peer, private_data, source }))
    }

    /// The error "cannot `action`: `reason`".
    #[cold]
    pub(crate) fn new(
        kind: ErrorKind,
        action: impl fmt::Display,
        reason: impl fmt::Display,
    ) -> Self {
        let errno = match kind {
            ErrorKind::InvalidInput => Some(libc::EINVAL),
            ErrorKind::Unsupported => Some(libc::EOPNOTSUPP),
            ErrorKind::NotFound => Some(libc::ENODEV),
            ErrorKind::QueueFull | ErrorKind::OutOfResources => Some(libc::ENOMEM),
            ErrorKind::Busy => Some(libc::EBUSY),
            ErrorKind::AddressInUse => Some(libc::EADDRINUSE),
            ErrorKind::ConnectionRefused | ErrorKind::Rejected => Some(libc::ECONNREFUSED),
            ErrorKind::Unreachable => Some(libc::EHOSTUNREACH),
            ErrorKind::TimedOut => Some(libc::ETIMEDOUT),
            ErrorKind::Disconnected => Some(libc::ENOTCONN),
            ErrorKind::Protocol => Some(libc::EPROTO),
            ErrorKind::Completion(_) | ErrorKind::Other => None,
        };
        Self::bare(kind, errno, format!("cannot {action}: {reason}"))
    }

    /// The error of an `action` that cannot be done because the connection had this failure.
    #[cfg(feature = "tokio")]
    pub(crate) fn preventing(&self, action: impl fmt::Display) -> Self {
        let message = format!("cannot {action}: the connection has failed: {self}");
        Self(Box::new(Details { message, ..*self.0.clone() })).with_source(self.clone())
    }

    /// Puts the peer's address in a sentence that lacks it.
    #[cfg(feature = "tokio")]
    pub(crate) fn naming(mut self, peer: SocketAddr) -> Self {
        if self.0.peer.replace(peer).is_none() {
            self.0.message += &format!(" (peer {peer})");
        }
        self
    }

    pub(crate) fn with_peer(mut self, peer: SocketAddr) -> Self {
        self.0.peer = Some(peer);
        self
    }

    pub(crate) fn with_source(
        mut self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.source = Some(Arc::new(AssertUnwindSafe(Box::new(source))));
        self
    }

    /// Gives it a socket's errno for the same event as its source, and as its [`io::ErrorKind`].
    pub(crate) fn like_socket(mut self, errno: i32) -> Self {
        let source = io::Error::from_raw_os_error(errno);
        self.0.io_kind = source.kind();
        self.with_source(source)
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn io_kind(&self) -> io::ErrorKind {
        self.0.io_kind
    }

    pub(crate) fn with_private_data(mut self, data: &[u8]) -> Self {
        self.0.private_data = Some(data.to_vec());
        self
    }

    pub(crate) fn invalid(action: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, action, reason)
    }

    pub(crate) fn flawed(action: &str, flaw: Flaw) -> Self {
        let kind = if flaw.is::<Lack>() { ErrorKind::Unsupported } else { ErrorKind::InvalidInput };
        Self::new(kind, action, flaw)
    }

    pub(crate) fn io(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::os(error.raw_os_error(), format!("cannot {action}: {error}")).with_source(error)
    }

    pub(crate) fn os(errno: Option<i32>, message: String) -> Self {
        let kind = match errno {
            Some(libc::EINVAL | libc::EFAULT) => ErrorKind::InvalidInput,
            Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT) => ErrorKind::Unsupported,
            Some(libc::ENODEV | libc::ENOENT | libc::EADDRNOTAVAIL) => ErrorKind::NotFound,
            Some(libc::EBUSY) => ErrorKind::Busy,
            Some(libc::ENOMEM | libc::ENOSPC | libc::EMFILE | libc::ENFILE) => {
                ErrorKind::OutOfResources
            }
            Some(libc::EADDRINUSE) => ErrorKind::AddressInUse,
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH) => ErrorKind::Unreachable,
            Some(libc::ETIMEDOUT) => ErrorKind::TimedOut,
            _ => ErrorKind::Other,
        };
        let error = Self::bare(kind, errno, message);
        match errno {
            Some(errno) => error.with_source(io::Error::from_raw_os_error(errno)),
            None => error,
        }
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The errno that a C program would have seen, if any.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// The peer's address, if the error is of a handshake by address, or of an async connection or
    /// stream.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer
    }

    /// What the peer [rejected](crate::ConnectRequest::reject) the connection with, which zeros
    /// may follow. It is present if the kind is [`ErrorKind::Rejected`].
    pub fn private_data(&self) -> Option<&[u8]> {
        self.0.private_data.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// The sentence, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.0.io_kind, error)
    }
}

/// An [`Error`], together with what the failed call had been given.
///
/// `?` turns it into the plain error, and drops the value.
pub struct Refused<T>(Box<(Error, T)>);

impl<T> Refused<T> {
    #[cold]
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self(Box::new((error, value)))
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// Why the call failed, and what it gives back.
    pub fn into_parts(self) -> (Error, T) {
        *self.0
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl<T> std::error::Error for Refused<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error().source()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.into_parts().0
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        Error::from(refused).into()
    }
}

//! Errors, each of which is a sentence that says what was attempted and what is wrong.

use std::{fmt, io};

use rustix::io::Errno;

/// The result of an operation on a pool or its memory.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
///
/// ```text
/// cannot create a pool on cuda:2: the index is 2, but the last CUDA GPU has 1
/// ```
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    /// What was attempted.
    pub(crate) action: Option<String>,
    pub(crate) reason: String,
}

/// What a program can tell apart among [`Error`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value is out of range, or a handle is not what it claims to be.
    InvalidInput,
    /// The device, its runtime or this build lacks the feature.
    Unsupported,
    /// There is no such GPU, or no runtime for it.
    NotFound,
    /// Memory or descriptors ran out.
    OutOfResources,
    /// The socket's timeout passed.
    TimedOut,
    /// The other side has closed the socket.
    Disconnected,
    /// Anything else.
    Other,
}

impl Error {
    /// A bare reason, which the public function completes with [`Context::context`].
    #[cold]
    pub(crate) fn new(kind: ErrorKind, reason: impl fmt::Display) -> Self {
        Self { kind, action: None, reason: reason.to_string() }
    }

    pub(crate) fn invalid(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, reason)
    }

    pub(crate) fn unsupported(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, reason)
    }

    pub(crate) fn os(errno: Errno) -> Self {
        let kind = match errno {
            Errno::NOMEM | Errno::NOSPC | Errno::MFILE | Errno::NFILE => ErrorKind::OutOfResources,
            Errno::PIPE | Errno::CONNRESET => ErrorKind::Disconnected,
            Errno::AGAIN => return Self::new(ErrorKind::TimedOut, "the socket timed out"),
            _ => ErrorKind::Other,
        };
        Self::new(kind, errno)
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

pub(crate) trait Context {
    /// Turns a reason into "cannot `action`: reason".
    fn context(self, action: impl fmt::Display) -> Self;
}

impl<T> Context for Result<T> {
    fn context(self, action: impl fmt::Display) -> Self {
        self.map_err(|error| Error {
            action: Some(action.to_string()),
            ..Error::new(error.kind, &error)
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Some(action) => write!(f, "cannot {action}: {}", self.reason),
            None => f.write_str(&self.reason),
        }
    }
}

/// The sentence, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::OutOfResources => io::ErrorKind::OutOfMemory,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Disconnected => io::ErrorKind::BrokenPipe,
            ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

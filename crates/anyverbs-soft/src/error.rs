//! Why a verb failed: an errno for C, and a sentence for people.

use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::io;
use std::sync::OnceLock;

use anyverbs_proto::limits::OutOfRange;
use anyverbs_proto::transition::BadTransition;
use rustix::io::Errno;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

type Listener = Box<dyn Fn(&CStr) + Send + Sync>;

/// The callback that gets every failure's message.
pub(crate) static LISTENER: OnceLock<Listener> = OnceLock::new();

/// Tells the listener of a failure that no verb returns.
#[cold]
pub(crate) fn announce(sentence: impl Display) {
    if let Some(listener) = LISTENER.get() {
        listener(&CString::new(sentence.to_string()).unwrap_or_default());
    }
}

/// Writes to stderr in one call, so that lines never mix.
pub(crate) fn say(text: impl Display) {
    let text = format!("anyverbs: {text}\n");
    let _ =
        rustix::io::retry_on_intr(|| rustix::io::write(rustix::stdio::stderr(), text.as_bytes()));
}

/// Why memory or a thread was refused, if `ulimit -l` bounds all that the process maps.
#[cold]
pub fn locked_memory_reason() -> Option<String> {
    crate::os::lock_limit().map(|limit| {
        format!(
            "after mlockall the process may lock only {limit} bytes of memory; raise `ulimit -l`"
        )
    })
}

/// Boxed, so that a successful result fits a register.
#[derive(Debug)]
pub(crate) struct Error(pub(crate) Box<Details>);

#[derive(Debug)]
pub(crate) struct Details {
    pub(crate) errno: Errno,
    pub(crate) reason: Box<str>,
    /// What was attempted, where the verb's name says too little.
    pub(crate) action: Option<Box<str>>,
    /// Whether correct programs get it all the time. The listener is then not called.
    pub(crate) is_routine: bool,
}

impl Error {
    #[cold]
    pub(crate) fn new(errno: Errno, reason: impl Display) -> Self {
        Self(Box::new(Details {
            errno,
            reason: reason.to_string().into(),
            action: None,
            is_routine: false,
        }))
    }

    #[cold]
    pub(crate) fn invalid(reason: impl Display) -> Self {
        Self::new(Errno::INVAL, reason)
    }

    /// `field` has a value that the verbs do not define.
    pub(crate) fn unknown(field: &str, value: impl Display) -> Self {
        Self::invalid(format_args!("{field} is {value}, which is unknown"))
    }

    pub(crate) fn unsupported(what: impl Display) -> Self {
        Self::new(Errno::OPNOTSUPP, format_args!("{} does not support {what}", crate::DEVICE_NAME))
    }

    /// The process has as many `things` as the device allows.
    pub(crate) fn exhausted(things: &str, limit: usize) -> Self {
        let device = crate::DEVICE_NAME;
        Self::new(Errno::NOMEM, format_args!("{device} allows a process at most {limit} {things}"))
    }

    /// Memory was refused. The sentence is `reason`, unless `mlockall` explains it.
    #[cold]
    pub(crate) fn out_of_memory(reason: impl Display) -> Self {
        Self::new(Errno::NOMEM, locked_memory_reason().unwrap_or_else(|| reason.to_string()))
    }

    /// One of the device's threads did not start.
    pub(crate) fn no_thread() -> Self {
        Self::out_of_memory("there is no memory for its threads, or `ulimit -u` is reached")
    }

    /// The process at the other end has refused us for lack of descriptors.
    pub(crate) fn peer_is_full() -> Self {
        let reason = "the peer's process is out of file descriptors; raise its `ulimit -n`";
        Self::new(Errno::MFILE, reason)
    }

    /// The end of a wait for an event. Only `EAGAIN` and `EINTR` are routine.
    pub(crate) fn of_wait(errno: Errno) -> Self {
        match errno {
            Errno::AGAIN | Errno::INTR => Self::from(errno).routine(),
            _ => errno.into(),
        }
    }

    pub(crate) fn routine(mut self) -> Self {
        self.0.is_routine = true;
        self
    }

    pub(crate) fn during(mut self, action: String) -> Self {
        self.0.action = Some(action.into());
        self
    }
}

/// Refuses the bits of `value` that are not in `known`.
#[inline]
pub(crate) fn known_bits<T: Into<u64>>(field: &str, value: T, known: T) -> Result<()> {
    match value.into() & !known.into() {
        0 => Ok(()),
        bits => Err(Error::invalid(format_args!("{field} has the unknown bits {bits:#x}"))),
    }
}

impl From<OutOfRange> for Error {
    fn from(error: OutOfRange) -> Self {
        Self::invalid(error)
    }
}

impl From<BadTransition> for Error {
    fn from(error: BadTransition) -> Self {
        Self::invalid(error)
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::MFILE => {
                Self::new(errno, "the process is out of file descriptors; raise `ulimit -n`")
            }
            Errno::NOMEM => Self::out_of_memory(errno),
            _ => Self::new(errno, errno),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(errno) => errno.into(),
            None if error.kind() == io::ErrorKind::OutOfMemory => Self::new(Errno::NOMEM, error),
            None => Self::new(Errno::IO, error),
        }
    }
}

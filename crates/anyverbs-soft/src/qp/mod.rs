//! What a QP is on every transport: its attributes, its queues, and the rules by which requests
//! are checked, placed and completed.

mod config;
mod core;
mod pacing;
mod path;
mod port_counters;
mod receive;
mod strict;
mod tagged;

use anyverbs_proto::Cause;
pub(crate) use config::QpConfig;
pub(crate) use pacing::{framing, now};
pub(crate) use receive::{MALFORMED, ResponderError, receive_completion};

pub(crate) use self::core::QpCore;

/// Why a QP cannot go on. A transport returns it, and the engine changes the QP's state.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    /// The oldest send request fails.
    Send(Cause),
    /// The oldest receive fails.
    Receive(Cause),
    /// The peer's request broke a rule, which raises an asynchronous event.
    Violation(Cause),
}
